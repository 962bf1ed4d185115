package index

import (
	"maps"
	"slices"

	"github.com/stoker-llm/stoker/internal/util/digest"
	"github.com/stoker-llm/stoker/kv"
)

// A model is the naive index that the real one must equal.
type model map[kv.Source]map[kv.EngineHash]*modelBlock

type modelBlock struct {
	hasParent bool
	parent    kv.EngineHash
	contents  kv.LocalHash
	copies    [tiers]int
}

func (m model) apply(e kv.Event) {
	if m[e.Source] == nil {
		m[e.Source] = map[kv.EngineHash]*modelBlock{}
	}
	blocks := m[e.Source]
	switch e.Kind {
	case kv.Stored:
		hasParent, parent := e.HasParent, e.Parent
		for i, hash := range e.Blocks {
			if blocks[hash] == nil && len(e.Hashes) > 0 {
				blocks[hash] = &modelBlock{hasParent: hasParent, parent: parent, contents: e.Hashes[i]}
			}
			if b := blocks[hash]; b != nil && (!e.Repeat || b.copies[e.Tier] == 0) {
				b.copies[e.Tier]++
			}
			hasParent, parent = true, hash
		}
	case kv.Removed:
		for _, hash := range e.Blocks {
			if b := blocks[hash]; b != nil && b.copies[e.Tier] > 0 {
				if b.copies[e.Tier]--; b.copies == [tiers]int{} {
					delete(blocks, hash)
				}
			}
		}
	case kv.Cleared:
		maps.DeleteFunc(blocks, func(_ kv.EngineHash, b *modelBlock) bool {
			b.copies[e.Tier] = 0
			return b.copies == [tiers]int{}
		})
	}
}

func (m model) applyAll(events []kv.Event) []kv.Event {
	for _, e := range events {
		m.apply(e)
	}
	return events
}

func (m model) digest(source kv.Source) (sum uint64) {
	for hash, b := range m[source] {
		for tier, n := range b.copies {
			if n > 0 {
				sum += digest.Block(hash, b.contents, kv.Tier(tier))
			}
		}
	}
	return sum
}

func (m model) match(prompt []kv.LocalHash) []Match {
	var matches []Match
	for _, source := range slices.SortedFunc(maps.Keys(m), compareSources) {
		var first []kv.EngineHash
		children := map[kv.EngineHash][]kv.EngineHash{}
		for hash, b := range m[source] {
			if b.hasParent {
				children[b.parent] = append(children[b.parent], hash)
			} else {
				first = append(first, hash)
			}
		}
		var longest func(candidates []kv.EngineHash, prompt []kv.LocalHash, slowest kv.Tier) int
		longest = func(candidates []kv.EngineHash, prompt []kv.LocalHash, slowest kv.Tier) (n int) {
			for _, hash := range candidates {
				if b := m[source][hash]; len(prompt) > 0 && b.contents == prompt[0] && slices.Max(b.copies[:slowest+1]) > 0 {
					n = max(n, 1+longest(children[hash], prompt[1:], slowest))
				}
			}
			return n
		}
		device, host, disk := longest(first, prompt, kv.Device), longest(first, prompt, kv.Host), longest(first, prompt, kv.Disk)
		if disk > 0 {
			matches = append(matches, Match{source, device, host - device, disk - host})
		}
	}
	return matches
}
