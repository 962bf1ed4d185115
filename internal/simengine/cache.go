package simengine

import (
	"math/bits"

	"github.com/stoker-llm/stoker/kv"
)

// A slot is the place of one block in a cache. Slot 0 holds no block: it is
// the head of the free list and the end of every hash chain.
type slot int32

type block struct {
	hash       kv.EngineHash
	prev, next slot // in the free list, while holders is 0
	chain      slot // the next stored block in the same bucket
	holders    int32
	stored     bool // full, and findable by its hash
}

// A cache is a fixed pool of blocks. A block that no request holds stays
// findable until its slot is taken again, least recently released first. As in
// vLLM, two slots may hold the same hash.
type cache struct {
	blocks  []block
	buckets []slot
	free    int // slots that nobody holds, stored or not
}

func newCache(blocks int) *cache {
	c := &cache{blocks: make([]block, blocks+1), buckets: make([]slot, 2<<bits.Len(uint(blocks-1)))}
	c.clear()
	return c
}

// clear forgets every block. None may be held.
func (c *cache) clear() {
	clear(c.buckets)
	n := len(c.blocks)
	for i := range n {
		c.blocks[i] = block{prev: slot((i + n - 1) % n), next: slot((i + 1) % n)}
	}
	c.free = c.capacity()
}

func (c *cache) capacity() int { return len(c.blocks) - 1 }

func (c *cache) usage() float64 { return 1 - float64(c.free)/float64(c.capacity()) }

func (c *cache) bucket(hash kv.EngineHash) *slot {
	return &c.buckets[uint64(hash)&uint64(len(c.buckets)-1)]
}

// find returns a slot that stores hash, or 0, and whether a request holds it.
func (c *cache) find(hash kv.EngineHash) (s slot, held bool) {
	s = *c.bucket(hash)
	for s != 0 && c.blocks[s].hash != hash {
		s = c.blocks[s].chain
	}
	return s, c.blocks[s].holders > 0
}

// hold keeps a block that find returned from being evicted.
func (c *cache) hold(s slot) {
	b := &c.blocks[s]
	if b.holders == 0 {
		c.blocks[b.prev].next, c.blocks[b.next].prev = b.next, b.prev
		c.free--
	}
	b.holders++
}

// take holds an empty slot, and names the block that it evicted for it, if any.
// There must be a free slot.
func (c *cache) take() (s slot, victim kv.EngineHash, evicted bool) {
	s = c.blocks[0].next
	c.hold(s)
	b := &c.blocks[s]
	if !b.stored {
		return s, 0, false
	}
	link := c.bucket(b.hash)
	for *link != s {
		link = &c.blocks[*link].chain
	}
	*link, b.stored = b.chain, false
	return s, b.hash, true
}

// store makes a slot from take findable. It goes last in its chain, so that
// find keeps to the oldest copy and a later one can age out.
func (c *cache) store(s slot, hash kv.EngineHash) {
	link := c.bucket(hash)
	for *link != 0 {
		link = &c.blocks[*link].chain
	}
	*link = s
	b := &c.blocks[s]
	b.hash, b.stored, b.chain = hash, true, 0
}

// release gives up a request's blocks so that the last is evicted first. Slots
// with nothing stored are used again before any block is evicted.
func (c *cache) release(slots []slot) {
	for i := len(slots) - 1; i >= 0; i-- {
		s := slots[i]
		b := &c.blocks[s]
		if b.holders--; b.holders > 0 {
			continue
		}
		if b.stored {
			b.prev, b.next = c.blocks[0].prev, 0
		} else {
			b.prev, b.next = 0, c.blocks[0].next
		}
		c.blocks[b.prev].next, c.blocks[b.next].prev = s, s
		c.free++
	}
}
