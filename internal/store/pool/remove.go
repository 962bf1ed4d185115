package pool

import (
	"slices"

	"github.com/stoker-llm/stoker/kv"
)

// Remove takes a stored copy away even if it is active, as for a damaged one. If
// it was the block's last, the blocks that follow go too. They all stop matching
// at once, and those that are held keep their space until they are released.
func (p *Pool[K, V]) Remove(tier kv.Tier, id ID) {
	switch b := &p.blocks[id]; {
	case b.stored == 1<<tier:
		p.prune(id)
	case b.stored.has(tier):
		b.stored &^= 1 << tier
		if b.holds == 0 {
			p.free(tier, id)
		}
	}
}

// Reset empties a tier. If the tier has active blocks, it does nothing and reports false.
func (p *Pool[K, V]) Reset(tier kv.Tier) bool {
	if p.tiers[tier].held > 0 {
		return false
	}
	for _, id := range slices.Backward(slices.Collect(p.All(tier))) {
		p.Remove(tier, id)
	}
	return true
}

// ResetBlocks removes stored copies from a tier, as Remove does, except those in
// use: the block is active, or an active block would go with it. It reports for
// each whether it was in use.
func (p *Pool[K, V]) ResetBlocks(tier kv.Tier, ids []ID) (inUse []bool) {
	// The blocks of one long prompt would each walk the rest of it, so mark from the active ones up.
	needed := make([]bool, len(p.blocks))
	for id := range p.blocks {
		if p.blocks[id].holds > 0 {
			for up := ID(id); up != None && !needed[up]; up = p.blocks[up].parent {
				needed[up] = true
			}
		}
	}
	inUse = make([]bool, len(ids))
	for i, id := range ids {
		if inUse[i] = p.Active(id) || needed[id] && p.blocks[id].stored == 1<<tier; !inUse[i] {
			p.Remove(tier, id)
		}
	}
	return inUse
}

// prune removes a block and all that follow it, children first.
func (p *Pool[K, V]) prune(root ID) {
	for id := root; ; {
		for p.blocks[id].child != None {
			id = p.blocks[id].child
		}
		parent := p.blocks[id].parent
		p.unlink(id)
		if p.blocks[id].holds == 0 {
			p.sweep(id)
		}
		if id == root {
			return
		}
		id = parent
	}
}

// sweep frees the removed copies of a block that nobody holds, and its ID if it is gone.
func (p *Pool[K, V]) sweep(id ID) {
	b := &p.blocks[id]
	for tier := range tierCount {
		if (b.present &^ b.stored).has(tier) {
			p.free(tier, id)
		}
	}
	if b.gone {
		b.chain, p.unused = p.unused, id
	}
}

// free gives up the space of a copy that is not stored.
func (p *Pool[K, V]) free(tier kv.Tier, id ID) {
	b, t := &p.blocks[id], &p.tiers[tier]
	if !b.gone {
		p.leave(tier, id)
	}
	committed := !b.writing.has(tier)
	b.present &^= 1 << tier
	b.writing &^= 1 << tier
	t.used -= int64(b.size)
	t.copies--
	if b.holds > 0 {
		t.held--
	}
	if p.config.Freed != nil {
		p.config.Freed(tier, id, committed)
	}
}
