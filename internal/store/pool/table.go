package pool

import (
	"math/bits"
	"time"
)

// Grow makes room in the tables for n more blocks. It only saves time and memory.
func (p *Pool[K, V]) Grow(n int) {
	n += len(p.blocks)
	if n <= cap(p.blocks) {
		return
	}
	p.blocks = append(make([]block[K, V], 0, n), p.blocks...)
	for i, capacity := range p.config.Capacity {
		if t := &p.tiers[i]; capacity > 0 {
			t.places = append(make([]place, 0, n), t.places...)[:n]
		}
	}
	if p.learner != nil {
		p.learner.history.fit(n)
	}
	if n <= len(p.buckets) {
		return
	}
	// Small tables can afford shorter chains.
	p.buckets = make([]ID, 1<<bits.Len(uint(max(n, min(4*n, 1<<18))-1)))
	for id := 1; id < len(p.blocks); id++ {
		if b := &p.blocks[id]; !b.gone {
			bucket := p.bucket(b.key)
			b.chain, *bucket = *bucket, ID(id)
		}
	}
}

func (p *Pool[K, V]) bucket(key K) *ID {
	return &p.buckets[p.config.Hash(key)&uint64(len(p.buckets)-1)]
}

// insert enters a block with no copy in the table and the tree. First blocks are the children of None.
func (p *Pool[K, V]) insert(now time.Duration, key K, parent ID, size uint32) ID {
	id := p.unused
	if id != None {
		p.unused = p.blocks[id].chain
	} else {
		if n := len(p.blocks); n == cap(p.blocks) {
			p.Grow(max(n/8, min(n, 4096)))
		}
		id = ID(len(p.blocks))
		p.blocks = p.blocks[:id+1]
	}
	bucket, above, b := p.bucket(key), &p.blocks[parent], &p.blocks[id]
	*b = block[K, V]{key: key, used: p.tick(now), chain: *bucket, parent: parent, next: above.child, size: size}
	if b.next != None {
		p.blocks[b.next].prev = id
	}
	*bucket, above.child = id, id
	if p.learner != nil {
		b.trait = p.learner.recall(p.config.Hash(key))
	}
	return id
}

// unlink takes a block with no children out of the table and the tree.
func (p *Pool[K, V]) unlink(id ID) {
	b := &p.blocks[id]
	link := p.bucket(b.key)
	for *link != id {
		link = &p.blocks[*link].chain
	}
	*link = b.chain
	if b.prev == None {
		p.blocks[b.parent].child = b.next
	} else {
		p.blocks[b.prev].next = b.next
	}
	if b.next != None {
		p.blocks[b.next].prev = b.prev
	}
	for tier := range tierCount {
		if b.present.has(tier) {
			p.leave(tier, id)
		}
	}
	b.parent, b.stored, b.gone = None, 0, true
	if p.learner != nil {
		p.learner.remember(p.config.Hash(b.key), b.trait, ticksOf(b.used), ticksOf(p.clock))
	}
}

// after returns the next block in a walk of the tree under root, parents first, or None.
func (p *Pool[K, V]) after(id, root ID) ID {
	if child := p.blocks[id].child; child != None {
		return child
	}
	for ; id != root; id = p.blocks[id].parent {
		if next := p.blocks[id].next; next != None {
			return next
		}
	}
	return None
}
