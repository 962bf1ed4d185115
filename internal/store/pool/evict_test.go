package pool

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/kv"
)

// A shelf is a pool of blocks of size 1 that notes which it frees.
type shelf struct {
	*Pool[uint64, struct{}]
	now   time.Duration
	freed []uint64
}

func newShelf(eviction Eviction, host, disk int64) *shelf {
	s := new(shelf)
	s.Pool = New[uint64, struct{}](Config[uint64]{
		Capacity: [...]int64{0, host, disk}, Eviction: eviction, Hash: spread,
		Freed: func(_ kv.Tier, id ID, _ bool) { s.freed = append(s.freed, s.Key(id)) },
	})
	return s
}

// serve matches a prompt, gives a tier those of its blocks that no tier has, and returns the hits.
func (s *shelf) serve(tier kv.Tier, keys ...uint64) (hits int) {
	ids := s.Match(s.now, keys, []ID{None})
	hits = len(ids) - 1
	for _, key := range keys[hits:] {
		id, err := s.Begin(s.now, tier, key, ids[len(ids)-1], 1)
		if err != nil {
			break
		}
		s.Commit(tier, id)
		ids = append(ids, id)
	}
	s.Release(ids[1:]...)
	return hits
}

func (s *shelf) wantFreed(t *testing.T, keys ...uint64) {
	t.Helper()
	if !slices.Equal(s.freed, keys) {
		t.Errorf("freed %v, want %v", s.freed, keys)
	}
	s.freed = nil
}

func TestLRUTakesTheOldestPromptFromItsEnd(t *testing.T) {
	s := newShelf(LRU, 6, 0)
	s.serve(kv.Host, 1, 2, 3)
	s.serve(kv.Host, 1, 4, 5)
	s.serve(kv.Host, 6)
	s.serve(kv.Host, 1, 2)
	s.serve(kv.Host, 7, 8, 9, 10, 11, 12, 13)
	s.wantFreed(t, 3, 5, 4, 6, 2, 1)
}

func TestPrefixMayLiveInAnotherTier(t *testing.T) {
	s := newShelf(LRU, 2, 4)
	s.serve(kv.Host, 1, 2)
	s.serve(kv.Disk, 1, 2, 3, 4)
	first, _ := s.Begin(0, kv.Disk, 1, None, 1)
	s.Commit(kv.Disk, first)
	s.Release(first)
	if hits := s.serve(kv.Disk, 1, 2, 3, 4); hits != 4 {
		t.Errorf("%d hits across tiers, want 4", hits)
	}
	last := s.Find(4)
	s.Hold(last)
	if inUse := s.ResetBlocks(kv.Host, []ID{s.Find(2)}); s.Evict(0, kv.Host) || !inUse[0] {
		t.Error("an active block lost its prefix")
	}
	s.Release(last)
	s.Evict(0, kv.Host)
	s.wantFreed(t, 4, 3, 2)
	if s.Evict(0, kv.Host); s.serve(kv.Host, 1) != 1 || s.Stored(kv.Host, first) {
		t.Error("the first block should be left, on disk alone")
	}
}

func TestBeginSaysWhyNot(t *testing.T) {
	s := newShelf(LRU, 3, 0)
	s.serve(kv.Host, 1)
	damaged := s.Match(0, []uint64{1}, nil)[0]
	s.serve(kv.Host, 2)
	s.Remove(kv.Host, damaged)
	if _, err := s.Begin(0, kv.Host, 3, None, 1); err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct {
		tier   kv.Tier
		key    uint64
		parent ID
		size   uint32
		want   error
	}{
		{kv.Host, 2, None, 1, ErrStored},
		{kv.Host, 3, None, 1, ErrBusy},
		{kv.Host, 4, damaged, 1, ErrOrphan},
		{kv.Host, 4, None, 4, ErrFull},
		{kv.Host, 4, s.Find(2), 1, ErrFull},
		{kv.Disk, 4, None, 1, ErrFull},
	} {
		if _, err := s.Begin(0, c.tier, c.key, c.parent, c.size); !errors.Is(err, c.want) {
			t.Errorf("%+v: got %v", c, err)
		}
	}
	s.wantFreed(t)
}

// Half the requests are prompts of one length that come back once, 100 requests
// later. The rest have another length and never do. Halfway, the lengths swap.
func TestLearnedEvictionFindsWhatComesBack(t *testing.T) {
	const rounds, delay = 10_000, 50
	lateHitRate := func(eviction Eviction, tick time.Duration) float64 {
		s, random := newShelf(eviction, 700, 0), rand.New(rand.NewPCG(1, 1))
		prompt := func(blocks int) (keys []uint64) {
			for range blocks {
				keys = append(keys, random.Uint64())
			}
			return keys
		}
		var waiting [][]uint64
		lengths, hits, asked := [2]int{4, 10}, 0, 0
		for i := range rounds {
			s.now, s.freed = s.now+tick, nil
			if i == rounds/2 {
				lengths[0], lengths[1] = lengths[1], lengths[0]
			}
			waiting = append(waiting, prompt(lengths[0]))
			s.serve(kv.Host, waiting[i]...)
			s.serve(kv.Host, prompt(lengths[1])...)
			if i >= delay {
				if n := s.serve(kv.Host, waiting[i-delay]...); i%(rounds/2) > rounds/4 {
					hits, asked = hits+n, asked+len(waiting[i-delay])
				}
			}
		}
		return float64(hits) / float64(asked)
	}
	if rate := lateHitRate(LRU, time.Second); rate > 0.05 {
		t.Errorf("LRU hits %.2f, so the workload tests nothing", rate)
	}
	for _, tick := range []time.Duration{time.Millisecond, time.Minute} {
		if rate := lateHitRate(Learned, tick); rate < 0.9 {
			t.Errorf("with a round every %v, learned eviction hits %.2f of what comes back", tick, rate)
		}
	}
}

func TestHistoryGrowsToItsBoundAndKeepsItsGhosts(t *testing.T) {
	var h history
	h.fit(1)
	for key := range uint64(1000) {
		h.put(spread(key), ghost{id: tagOf(spread(key)), used: ticks(key)}, 1000)
	}
	h.fit(20_000)
	if h.fit(1 << 30); len(h) != maxHistory {
		t.Errorf("%d entries, want %d", len(h), maxHistory)
	}
	for key := range uint64(2000) {
		if g, ok := h.take(spread(key)); ok != (key < 1000) || ok && g.used != ticks(key) {
			t.Fatalf("key %d: %+v, %v", key, g, ok)
		}
	}
}

func TestEvictionNames(t *testing.T) {
	var e Eviction
	if e.UnmarshalText([]byte("fifo")) == nil || e.UnmarshalText([]byte("learned")) != nil || e != Learned {
		t.Errorf("read %v", e)
	}
}
