package follow

import (
	"slices"
	"testing"

	"github.com/stoker-llm/stoker/index"
	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/store/wire"
	"github.com/stoker-llm/stoker/kv"
)

// FuzzChanges checks that joining changes into runs loses none, and alters none.
func FuzzChanges(f *testing.F) {
	var body []byte
	for _, c := range []wire.Change{
		{Tier: kv.Host, Local: 1, Sequence: 10},
		{Tier: kv.Host, Local: 2, Sequence: 20, HasParent: true, Parent: 10},
		{Tier: kv.Host, Local: 3, Sequence: 30, HasParent: true, Parent: 10},
		{Tier: kv.Disk, Local: 4, Sequence: 40, HasParent: true, Parent: 30},
		{Tier: kv.Disk, Sequence: 40, Removed: true},
		{Tier: kv.Disk, Sequence: 30, Removed: true},
	} {
		body = c.Append(body)
	}
	f.Add(body)
	f.Add(body[:40])
	f.Fuzz(func(t *testing.T, body []byte) {
		var follower Follower
		if follower.decode(body) != nil {
			return
		}
		var got, want []wire.Change
		for _, e := range follower.events {
			c := wire.Change{Removed: e.Kind == kv.Removed, Tier: e.Tier, HasParent: e.HasParent, Parent: kv.SequenceHash(e.Parent)}
			for i, hash := range e.Blocks {
				c.Sequence = kv.SequenceHash(hash)
				if c.Removed {
					got = append(got, c)
					continue
				}
				c.Local = e.Hashes[i]
				got = append(got, c)
				c.HasParent, c.Parent = true, c.Sequence
			}
		}
		for b := range slices.Chunk(body, wire.ChangeSize) {
			c, _ := wire.DecodeChange(b)
			if c.Removed {
				c = wire.Change{Removed: true, Tier: c.Tier, Sequence: c.Sequence}
			}
			want = append(want, c)
		}
		if !slices.Equal(got, want) {
			t.Errorf("got %v, want %v", got, want)
		}
	})
}

func TestEveryRankOfTheViewGetsTheBlocks(t *testing.T) {
	x := index.New(index.Config{})
	f := New(engine.Spec{Store: "unused"}, 7, x.Apply, nil)
	f.Describe("m", 4)
	for _, frame := range []wire.Frame{
		{Type: wire.Watch, Body: []byte(`{"ranks":[4,6]}`)}, // This server has ranks 4 to 7.
		{Type: wire.Changes, Body: wire.Change{Tier: kv.Disk, Local: 1, Sequence: 1}.Append(nil)},
	} {
		if err := f.handle(frame); err != nil {
			t.Fatal(err)
		}
	}
	want := []index.Match{{Source: kv.Source{Worker: 7}, Disk: 1}, {Source: kv.Source{Worker: 7, Rank: 2}, Disk: 1}}
	if got := x.Match(nil, []kv.LocalHash{1}); !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
