package index

import (
	"cmp"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/stoker-llm/stoker/kv"
)

// A cache mirrors the KV cache of one source. Events change its runs under its
// own lock, and settle then publishes the outcome to the tree, which is all
// that queries read.
type cache struct {
	source kv.Source
	index  *Index
	blocks atomic.Int64 // tally.held + tally.orphans, for readers without the lock
	// host and disk are those of tally, likewise.
	host, disk atomic.Int64

	mu      sync.Mutex
	closed  bool // it has left the index
	dir     directory
	orphans orphans
	dirty   []*run
	spare   spares[run]
	// The blocks that events last stored and removed. The next is usually beside them.
	storing, removing block

	tally   tally
	counted tally // the part of tally that is in the index's totals
}

// A tally holds the figures behind Stats.
type tally struct {
	held     int // blocks in runs that have a copy
	entries  int // blocks in runs, with the holes
	orphans  int
	runBytes int
	bytes    int

	host, disk int // the held blocks whose fastest copy is on that tier

	stored, removed, unknown, dropped, invalid uint64
}

// hold adds n, which may be negative, to the held blocks that have these copies.
func (t *tally) hold(c copies, n int) {
	switch {
	case c&anyTier == 0:
		return
	case c&upToTier[kv.Host] == 0:
		t.disk += n
	case c&onTier[kv.Device] == 0:
		t.host += n
	}
	t.held += n
}

// apply applies the leading events that are for this source, and returns the rest.
func (c *cache) apply(events []kv.Event) []kv.Event {
	for len(events) > 0 && events[0].Source == c.source {
		e, done := &events[0], 1
		switch {
		case e.Tier == kv.State:
			c.applyStates(e)
		case e.Tier > kv.State:
			c.tally.invalid++
		case e.Kind == kv.Removed && e.Tier == kv.Device:
			done = c.evict(events)
		case e.Kind == kv.Removed:
			c.remove(e.Blocks, e.Tier)
		case e.Kind == kv.Stored && len(e.Hashes) == 0:
			c.copyToTier(e)
		case e.Kind == kv.Stored && len(e.Hashes) == len(e.Blocks):
			c.store(e)
		case e.Kind == kv.Cleared && e.Tier == kv.Device:
			c.clear(onTier[kv.Device] | anyState)
		case e.Kind == kv.Cleared:
			c.clear(onTier[e.Tier])
		default:
			c.tally.invalid++
		}
		events = events[done:]
	}
	return events
}

// applyStates applies an event for states, and leaves the counts of blocks as they are. An
// engine with small blocks for its windows names many that the index never had.
func (c *cache) applyStates(e *kv.Event) {
	stored, removed, unknown := c.tally.stored, c.tally.removed, c.tally.unknown
	switch {
	case e.Kind == kv.Stored && len(e.Hashes) == 0:
		c.copyToTier(e)
	case e.Kind == kv.Removed:
		c.remove(e.Blocks, kv.State)
	default:
		c.tally.invalid++
	}
	c.tally.stored, c.tally.removed, c.tally.unknown = stored, removed, unknown
}

// seek moves the cursor for a purpose to a block with this hash and a copy
// within mask, and reports whether there is one.
func (c *cache) seek(why purpose, hash kv.EngineHash, mask copies) bool {
	cursor := &c.storing
	if why == toRemove {
		cursor = &c.removing
	}
	b := cursor.beside(hash, mask)
	if b.run == nil {
		b = c.dir.find(hash, why, func(b block) bool { return b.copies()&mask != 0 })
	}
	*cursor = b
	return b.run != nil
}

// setCopies changes the copies of a block or hole.
func (c *cache) setCopies(b block, now copies) {
	r, old := b.run, b.copies()
	if now == old {
		return
	}
	c.touch(r)
	c.tally.hold(old, -1)
	c.tally.hold(now, 1)
	if (now^old)&anyState != 0 {
		r.setState(b.offset, now&anyState != 0)
	}
	if now == 0 && int(b.offset) == len(r.blocks)-1 && int(b.offset) >= r.pinned() {
		c.cut(r, int(b.offset))
		return
	}
	r.countCopies()
	r.copies[b.offset] = now
	for tier, mask := range upToTier {
		if now&mask == 0 {
			r.reach[tier] = min(r.reach[tier], b.offset)
		}
	}
}

// cut keeps at most the first n blocks of r, and then drops the holes that lead
// to nothing any more. The caller corrects tally.held.
func (c *cache) cut(r *run, n int) {
	for len(r.blocks) > 0 {
		for pinned := r.pinned(); r.copies != nil && n > pinned && r.copies[n-1] == 0; {
			n--
		}
		if n == len(r.blocks) {
			return
		}
		c.tally.entries -= len(r.blocks) - n
		r.cut(n)
		c.removing = block{r, int32(n)}
		c.touch(r)
		if n > 0 {
			c.dir.moveEnd(r, toRemove)
			return
		}
		if r.parent == nil {
			return
		}
		i, _ := slices.BinarySearch(r.parent.forks, r.fork())
		c.removing = block{r, 0}.parent()
		r = r.parent
		r.forks = slices.Delete(r.forks, i, i+1)
		n = len(r.blocks)
	}
}

// touch notes that r has changed.
func (c *cache) touch(r *run) {
	r.sum, r.summed = 0, 0
	if !r.dirty {
		r.dirty = true
		c.dirty = append(c.dirty, r)
	}
}

// settle makes the tree agree with the runs that have changed.
func (c *cache) settle() {
	if len(c.dirty) == 0 {
		return
	}
	// Parents go first, so that a query never sees depths worked out from stale ones.
	if len(c.dirty) > 1 {
		slices.SortFunc(c.dirty, func(a, b *run) int { return cmp.Compare(a.start, b.start) })
	}
	c.index.tree.writer.Lock()
	c.publishDirty()
	c.index.tree.writer.Unlock()

	for i, r := range c.dirty {
		c.dirty[i] = nil
		c.dir.settle(r)
		if len(r.blocks) > 0 {
			r.shrink()
			r.dirty = false
			c.countBytes(r)
			continue
		}
		c.tally.runBytes -= int(r.size)
		recycle(r.blocks, nil)
		*r = run{} // A cursor may still point here, and goes by the hashes that it finds.
		c.spare.put(r)
	}
	c.dirty = c.dirty[:0]
}

func (c *cache) countBytes(r *run) {
	size := r.bytes()
	c.tally.runBytes += int(size - r.size)
	r.size = size
}

// publishDirty is the part of settle that needs the tree's writer lock.
func (c *cache) publishDirty() {
	t := &c.index.tree
	for _, r := range c.dirty {
		if r.states != nil {
			t.publishStates(c.source, r)
		}
		if len(r.blocks) > 0 {
			c.publish(r)
		} else {
			t.release(r.node, c.source, r.id)
		}
	}
}

// publish writes the depths of r to the tree, and those of the descendants that
// the change cuts off or revives. The caller holds the tree's writer lock.
func (c *cache) publish(r *run) {
	old := r.depth
	r.measure()
	c.hold(r, r.end(), nil)
	if len(r.forks) == 0 {
		return
	}

	low, high := r.end(), int32(0)
	for tier, now := range r.depth {
		if now != old[tier] {
			low, high = min(low, now, old[tier]), max(high, now, old[tier])
		}
	}
	i, _ := slices.BinarySearch(r.forks, forkAt(low+1))
	for ; i < len(r.forks) && r.forks[i].start() <= high; i++ {
		c.publish(c.dir.pages[r.forks[i].id()].run)
	}
}

func (c *cache) hold(r *run, end int32, grown []kv.LocalHash) {
	var h holder
	h.worker, h.rank, h.id, h.end = c.source.Worker, c.source.Rank, r.id, end
	h.depth[kv.Device], h.depth[kv.Host], h.depth[kv.Disk] = r.depth[kv.Device], r.depth[kv.Host], r.depth[kv.Disk]
	c.index.tree.hold(r.node, &h, grown)
}
