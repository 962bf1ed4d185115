package index_test

import (
	"testing"

	"github.com/stoker-llm/stoker/index"
	"github.com/stoker-llm/stoker/kv"
)

func TestDigest(t *testing.T) {
	digest := func(config index.Config, events ...kv.Event) (uint64, bool) {
		x := index.New(config)
		x.Apply(events)
		return x.Digest(kv.Source{})
	}
	whole := kv.Event{Blocks: []kv.EngineHash{1, 2, 3}, Hashes: []kv.LocalHash{7, 8, 9}}
	head := kv.Event{Blocks: whole.Blocks[:1], Hashes: whole.Hashes[:1]}
	tail := kv.Event{HasParent: true, Parent: 1, Blocks: whole.Blocks[1:], Hashes: whole.Hashes[1:]}
	want, _ := digest(index.Config{}, whole)
	for name, c := range map[string]struct {
		same   bool
		events []kv.Event
	}{
		"another order":  {true, []kv.Event{tail, head}},
		"two copies":     {true, []kv.Event{whole, whole}},
		"nothing":        {false, nil},
		"a hole":         {false, []kv.Event{whole, {Kind: kv.Removed, Blocks: []kv.EngineHash{2}}}},
		"a further tier": {false, []kv.Event{whole, {Tier: kv.Disk, Blocks: []kv.EngineHash{2}}}},
		"other contents": {false, []kv.Event{{Blocks: whole.Blocks, Hashes: []kv.LocalHash{7, 9, 8}}}},
	} {
		if got, complete := digest(index.Config{}, c.events...); (got == want) != c.same || !complete {
			t.Errorf("%s: digest %x against %x, complete %v", name, got, want, complete)
		}
	}
	if _, complete := digest(index.Config{MaxBlocks: 2}, whole); complete {
		t.Error("an index at its cap is complete")
	}
}
