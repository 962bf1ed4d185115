package pool

import (
	"fmt"
	"time"

	"github.com/stoker-llm/stoker/kv"
)

// Eviction is the rule that chooses among a tier's inactive blocks. Either takes
// a prompt from its end. It reads and writes itself as text, so it can be the type of a flag.
type Eviction uint8

const (
	// LRU evicts the least recently used block.
	LRU Eviction = iota
	// Learned evicts the block with the fewest expected hits for its time in the
	// cache, going by how soon blocks like it were used again.
	Learned
)

var evictionNames = [...]string{LRU: "lru", Learned: "learned"}

// String returns "lru" or "learned".
func (e Eviction) String() string { return evictionNames[e] }

// MarshalText returns the rule's name.
func (e Eviction) MarshalText() ([]byte, error) { return []byte(e.String()), nil }

// UnmarshalText sets the rule from its name.
func (e *Eviction) UnmarshalText(text []byte) error {
	for i, name := range evictionNames {
		if name == string(text) {
			*e = Eviction(i)
			return nil
		}
	}
	return fmt.Errorf("unknown eviction %q: use lru or learned", text)
}

// Evict removes one inactive copy from a tier, with the blocks that follow it if
// it was the last. It reports false if none can go without taking an active block.
func (p *Pool[K, V]) Evict(now time.Duration, tier kv.Tier) bool {
	t := &p.tiers[tier]
	var spared []ID
	victim := None
	for victim == None && len(t.leaves) > 0 {
		victim = t.leaves[0]
		if p.learner != nil && !p.blocks[victim].spare {
			victim = p.leastUseful(now, t)
		}
		if p.blocks[victim].stored == 1<<tier && p.leadsToActive(victim) {
			p.withdraw(t, victim)
			spared, victim = append(spared, victim), None
		}
	}
	for _, id := range spared {
		p.offer(tier, id)
	}
	p.Remove(tier, victim)
	return victim != None
}

func (p *Pool[K, V]) leadsToActive(root ID) bool {
	id := p.after(root, root)
	for id != None && !p.Active(id) {
		id = p.after(id, root)
	}
	return id != None
}

// makeRoom evicts until a tier has so much empty space, and spares one block.
func (p *Pool[K, V]) makeRoom(now time.Duration, tier kv.Tier, size uint32, keep ID) bool {
	t, limit := &p.tiers[tier], p.config.Capacity[tier]-int64(size)
	if limit < 0 || t.places == nil {
		return false
	}
	if t.used > limit && keep != None {
		p.Hold(keep)
		defer p.Release(keep)
	}
	for t.used > limit {
		if !p.Evict(now, tier) {
			return false
		}
	}
	return true
}
