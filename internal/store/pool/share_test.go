package pool

import (
	"math"
	"slices"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/kv"
)

func (s *shelf) wantKeys(t *testing.T, what string, ids []ID, keys ...uint64) {
	t.Helper()
	var got []uint64
	for _, id := range ids {
		got = append(got, s.Key(id))
	}
	if !slices.Equal(got, keys) {
		t.Errorf("%s: %v, want %v", what, got, keys)
	}
}

// reply stores a block that no prompt has asked for.
func (s *shelf) reply(parent, key uint64) {
	id, _ := s.Begin(s.now, kv.Host, key, s.Find(parent), 1)
	s.Commit(kv.Host, id)
	s.Release(id)
}

func TestSpareBlocksGoFirstUntilTheyAreUsedAgain(t *testing.T) {
	for _, eviction := range []Eviction{LRU, Learned} {
		s := newShelf(eviction, 6, 0)
		s.serve(kv.Host, 1, 2)
		s.serve(kv.Host, 3, 4)
		s.serve(kv.Host, 5, 6)
		s.Spare(s.Find(4))
		s.Spare(s.Find(6))
		s.serve(kv.Host, 3, 4)
		s.serve(kv.Host, 7, 8)
		s.wantFreed(t, 6, 5)
	}
}

func TestAnUnusedReplyDoesNotKeepASparePrefix(t *testing.T) {
	s := newShelf(Learned, 6, 0)
	s.serve(kv.Host, 1, 2)
	s.serve(kv.Host, 3, 4)
	s.reply(4, 40)
	s.serve(kv.Host, 3, 4, 5)
	s.Spare(s.Find(5))
	s.serve(kv.Host, 6, 7, 8, 9)
	s.wantFreed(t, 40, 5, 4, 3)
}

func TestSoleAndHottestPrefixes(t *testing.T) {
	s := newShelf(Learned, 100, 0)
	for _, prompt := range [][]uint64{{1, 2, 3}, {1, 2, 4}, {1, 2, 5}, {6, 7}} {
		s.now += time.Minute
		s.serve(kv.Host, prompt...)
	}
	s.reply(7, 70)
	s.now += time.Minute
	s.serve(kv.Host, 6, 7, 8)
	s.reply(8, 80)
	s.Spare(s.Find(4))
	s.wantKeys(t, "sole", s.Sole(), 80, 5, 3)
	s.wantKeys(t, "hottest", s.Hottest(), 2)
	s.wantKeys(t, "prefix", s.Prefix(s.Find(80), nil), 6, 7, 8, 80)
}

func TestAFullTierWelcomesOnlyWhatIsYounger(t *testing.T) {
	from, to := newShelf(Learned, 2, 0), newShelf(Learned, 1, 0)
	from.serve(kv.Host, 1)
	from.now, to.now = time.Hour, time.Minute
	from.serve(kv.Host, 2)
	old, young := from.Past(from.now, from.Find(1)), from.Past(from.now, from.Find(2))
	roomy := to.Welcomes(to.now, kv.Host, 1, old)
	to.serve(kv.Host, 3)
	to.now += time.Minute
	if got := [...]bool{roomy, to.Welcomes(to.now, kv.Host, 1, old), to.Welcomes(to.now, kv.Host, 1, young)}; got != [...]bool{true, false, true} {
		t.Errorf("with room, and then an old and a young block: %v", got)
	}
	for past, want := range map[Past]Past{old: old, math.MaxUint64: Past(maxIdle.Milliseconds())<<16 | Past(traitOf(unasked, sharedForks))} {
		id := to.Find(3)
		to.Hold(id)
		to.Inherit(to.now, id, past)
		to.Release(id)
		if got := to.Past(to.now, id); got != want {
			t.Errorf("inherited %x as %x, want %x", past, got, want)
		}
	}
}

func TestSpareLeavesOtherConversationsThatWereFoundOnDisk(t *testing.T) {
	s := newShelf(Learned, 10, 0)
	s.reply(0, 1)
	s.reply(1, 2)
	s.reply(1, 3)
	s.Spare(s.Find(2))
	s.wantKeys(t, "sole", s.Sole(), 3)
	s.Keep(s.Find(2))
	s.wantKeys(t, "once it is given back", s.Sole(), 3, 2)
}
