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
	p.buckets = make([]ID, 1<<bits.Len(uint(n-1)))
	for id := 1; id < len(p.blocks); id++ {
		if b := &p.blocks[id]; b.listed {
			p.list(ID(id))
		}
	}
}

func (p *Pool[K, V]) bucket(key K) *ID {
	return &p.buckets[p.config.Hash(key)&uint64(len(p.buckets)-1)]
}

func (p *Pool[K, V]) search(key K) ID {
	id := *p.bucket(key)
	for id != None && p.blocks[id].key != key {
		id = p.blocks[id].chain
	}
	return id
}

// list enters a block in the table.
func (p *Pool[K, V]) list(id ID) {
	b := &p.blocks[id]
	bucket := p.bucket(b.key)
	b.chain, *bucket, b.listed = *bucket, id, true
}

// insert enters a block with no copy in the table and the tree. First blocks are the children of None.
func (p *Pool[K, V]) insert(now time.Duration, key K, parent ID, size uint32) ID {
	id := p.unused
	if id != None {
		p.unused = p.blocks[id].chain
	} else {
		if n := len(p.blocks); n == cap(p.blocks) {
			p.Grow(max(n/16, min(n, 4096)))
		}
		id = ID(len(p.blocks))
		p.blocks = p.blocks[:id+1]
	}
	above, b := &p.blocks[parent], &p.blocks[id]
	*b = block[K, V]{key: key, used: p.tick(now), parent: parent, size: size}
	// A block goes behind its eldest sibling, which alone may be missing from the table.
	b.prev = above.child
	if b.prev == None {
		above.child = id
	} else {
		b.next, p.blocks[b.prev].next = p.blocks[b.prev].next, id
		if b.next != None {
			p.blocks[b.next].prev = id
		}
	}
	if b.prev != None || !p.config.Chained {
		p.list(id)
	}
	if p.learner != nil {
		b.trait = p.learner.recall(p.config.Hash(key))
	}
	return id
}

// unlink takes a block with no children out of the table and the tree.
func (p *Pool[K, V]) unlink(id ID) {
	for _, c := range p.cursors {
		if c.next == id {
			c.Next()
		}
	}
	b := &p.blocks[id]
	if b.listed {
		link := p.bucket(b.key)
		for *link != id {
			link = &p.blocks[*link].chain
		}
		*link, b.listed = b.chain, false
	}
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
