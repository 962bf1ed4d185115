package index

import (
	"math/bits"
	"sync"

	"github.com/stoker-llm/stoker/kv"
)

// An engine evicts prompts from their ends, so removals from the device nearly always add up
// to truncating runs. This file does so without visiting each block, for runs that have no
// copies. What it cannot place goes to remove.

// evict applies the leading events that remove blocks from the device, and returns how many there are.
func (c *cache) evict(events []kv.Event) (done int) {
	for ; done < len(events) && c.evicts(&events[done]); done++ {
		blocks := events[done].Blocks
		for len(blocks) > 0 {
			b := c.removing.beside(blocks[0], onTier[kv.Device])
			if b.run == nil {
				b = c.dir.peek(blocks[0], onDevice)
			}
			if b.run != nil && b.run.copies != nil {
				c.removing = b
				c.remove(blocks[:1], kv.Device)
				blocks = blocks[1:]
				continue
			}
			if b.run == nil || int(b.offset) != len(b.run.blocks)-1 || int(b.offset) < b.run.pinned() {
				return done + 1 + c.evictUnordered(blocks, events[done+1:])
			}
			tail := b.run.blocks[b.run.pinned():]
			n := commonEnd(tail, blocks)
			if blocks = blocks[n:]; len(blocks) == 0 {
				more := c.evictSingles(tail[:len(tail)-n], events[done+1:])
				n, done = n+more, done+more
			}
			c.truncate(b.run, n)
		}
	}
	return done
}

func onDevice(b block) bool { return b.copies()&onTier[kv.Device] != 0 }

func (c *cache) evicts(e *kv.Event) bool {
	return e.Kind == kv.Removed && e.Tier == kv.Device && e.Source == c.source
}

// commonEnd counts the leading blocks that are those of tail, from its end backwards.
func commonEnd(tail, blocks []kv.EngineHash) (n int) {
	for n < min(len(tail), len(blocks)) && blocks[n] == tail[len(tail)-1-n] {
		n++
	}
	return n
}

// evictSingles is commonEnd for leading events that evict one block each, as vLLM's do.
func (c *cache) evictSingles(tail []kv.EngineHash, events []kv.Event) int {
	events, source := events[:min(len(events), len(tail))], c.source
	for i := range events {
		if e := &events[i]; len(e.Blocks) != 1 || e.Blocks[0] != tail[len(tail)-1-i] ||
			e.Kind != kv.Removed || e.Tier != kv.Device || e.Source != source {
			return i
		}
	}
	return len(events)
}

// truncate removes the last n blocks of a run that has no copies.
func (c *cache) truncate(r *run, n int) {
	c.tally.removed += uint64(n)
	c.tally.held -= n
	c.cut(r, len(r.blocks)-n)
}

// evictUnordered evicts the first blocks and those of the leading events that evict, as a set,
// and returns how many events that is. It finds the runs whose ends are in the set, and truncates
// them for as long as that holds.
func (c *cache) evictUnordered(first []kv.EngineHash, events []kv.Event) (done int) {
	set := removalSets.Get().(*removalSet)
	defer removalSets.Put(set)
	set.blocks = append(set.blocks[:0], first...)
	for ; done < len(events) && len(set.blocks) < maxRemovalSet && c.evicts(&events[done]); done++ {
		set.blocks = append(set.blocks, events[done].Blocks...)
	}
	set.index(c.dir.seed)

	c.truncateBy(set, c.removing.run)
	for i := 0; i < len(set.blocks) && set.left > 0; i++ {
		if !set.taken[i] {
			c.truncateBy(set, c.dir.peek(set.blocks[i], onDevice).run)
		}
	}
	for i := 0; i < len(set.blocks) && set.left > 0; i++ {
		if !set.taken[i] {
			c.remove(set.blocks[i:i+1], kv.Device)
		}
	}
	return done
}

// truncateBy takes the blocks of set off the end of r, which may be nil, and then off the ancestors that this bares.
func (c *cache) truncateBy(set *removalSet, r *run) {
	for ; r != nil && r.copies == nil; r = r.parent {
		n := set.takeEnd(r.blocks[r.pinned():])
		if n == 0 {
			return
		}
		if c.truncate(r, n); len(r.blocks) > 0 {
			return
		}
	}
}

// maxRemovalSet is the size from which a set takes no further event.
const maxRemovalSet = 1 << 17

// A removalSet holds blocks to remove, in which one may come several times.
type removalSet struct {
	blocks []kv.EngineHash
	taken  []bool // for each block
	left   int    // the blocks not taken

	// Blocks with the same bucket form a list. A link is an index plus 1, or 0 at the end.
	heads, next []int32
	seed        uint64
	shift       uint
}

var removalSets = sync.Pool{New: func() any { return new(removalSet) }}

// index makes the set ready, with none of its blocks taken.
func (s *removalSet) index(seed uint64) {
	n := len(s.blocks)
	width := bits.Len(uint(n)) + 2
	s.seed, s.shift, s.left = seed, uint(64-width), n
	s.taken, s.next, s.heads = zeroed(s.taken, n), zeroed(s.next, n), zeroed(s.heads, 1<<width)
	for i, hash := range s.blocks {
		head := s.head(hash)
		s.next[i], *head = *head, int32(i+1)
	}
}

func zeroed[T any](s []T, n int) []T { return append(s[:0], make([]T, n)...) }

func (s *removalSet) head(hash kv.EngineHash) *int32 {
	return &s.heads[mix(uint64(hash)^s.seed)>>(s.shift&63)]
}

// takeEnd takes the blocks of tail from its end backwards, for as long as the set has them, and counts them.
func (s *removalSet) takeEnd(tail []kv.EngineHash) (n int) {
	for ; n < len(tail); n++ {
		hash := tail[len(tail)-1-n]
		link := s.head(hash)
		for *link != 0 && s.blocks[*link-1] != hash {
			link = &s.next[*link-1]
		}
		if *link == 0 {
			break
		}
		s.taken[*link-1], *link = true, s.next[*link-1]
	}
	s.left -= n
	return n
}
