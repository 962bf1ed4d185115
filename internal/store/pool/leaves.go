package pool

import (
	"math"
	"time"

	"github.com/stoker-llm/stoker/kv"
)

// A tier evicts only its leaves: the inactive copies with no child in the tier.
// So a prompt goes from its end, and using one moves a single entry of the heap.
type tier struct {
	places       []place // by ID
	leaves       []ID    // a heap, by turn
	used         int64
	copies, held int
	// heir is the leaf that took the place of the last to go, having been used with it.
	heir ID
}

type place struct {
	children uint32 // present in this tier
	leaf     uint32 // 1 + the index in leaves, or 0
}

func (p *Pool[K, V]) isLeaf(tier kv.Tier, id ID) bool {
	b := &p.blocks[id]
	return b.holds == 0 && b.stored.has(tier) && p.tiers[tier].places[id].children == 0
}

// offer adds a block that is not among the leaves, if it has become one.
func (p *Pool[K, V]) offer(tier kv.Tier, id ID) {
	if t := &p.tiers[tier]; p.isLeaf(tier, id) {
		t.leaves = append(t.leaves, id)
		p.sift(t, len(t.leaves)-1, id)
	}
}

// withdraw takes a block from the leaves, if it is there.
func (p *Pool[K, V]) withdraw(t *tier, id ID) {
	i, last := int(t.places[id].leaf)-1, len(t.leaves)-1
	if i < 0 {
		return
	}
	moved := t.leaves[last]
	t.places[id].leaf, t.leaves = 0, t.leaves[:last]
	if i < last {
		p.sift(t, i, moved)
	}
	if t.heir == id {
		t.heir = None
	}
}

// leave stops counting a copy as a leaf, and as its parent's child.
func (p *Pool[K, V]) leave(tier kv.Tier, id ID) {
	t, b := &p.tiers[tier], &p.blocks[id]
	if b.parent != None {
		t.places[b.parent].children--
	}
	i := int(t.places[id].leaf) - 1
	if i < 0 || !p.isLeaf(tier, b.parent) {
		p.withdraw(t, id)
		p.offer(tier, b.parent)
		return
	}
	t.places[id].leaf = 0
	p.sift(t, i, b.parent)
	if t.heir == id {
		t.heir = None
		if p.blocks[b.parent].trait.class() == b.trait.class() && ticksOf(p.blocks[b.parent].used) <= ticksOf(b.used) {
			t.heir = b.parent
		}
	}
}

// turn orders the leaves: spare ones first, and then the least recently used.
func (p *Pool[K, V]) turn(id ID) time.Duration {
	b := &p.blocks[id]
	if b.spare {
		return b.used + math.MinInt64/2
	}
	return b.used
}

// sift puts id in the heap, whose entry i is vacant.
func (p *Pool[K, V]) sift(t *tier, i int, id ID) {
	turn := p.turn(id)
	fill := func(from int) {
		t.leaves[i] = t.leaves[from]
		t.places[t.leaves[i]].leaf = uint32(i + 1)
		i = from
	}
	for i > 0 && turn < p.turn(t.leaves[(i-1)/2]) {
		fill((i - 1) / 2)
	}
	for child := 2*i + 1; child < len(t.leaves); child = 2*i + 1 {
		if child+1 < len(t.leaves) && p.turn(t.leaves[child+1]) < p.turn(t.leaves[child]) {
			child++
		}
		if turn <= p.turn(t.leaves[child]) {
			break
		}
		fill(child)
	}
	t.leaves[i], t.places[id].leaf = id, uint32(i+1)
}
