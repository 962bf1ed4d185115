package index

import (
	"slices"

	"github.com/stoker-llm/stoker/kv"
)

// A chain is consecutive blocks to store, and the copies to add to each.
type chain struct {
	blocks []kv.EngineHash
	hashes []kv.LocalHash
	copies copies
	repeat bool
}

func (ch *chain) skip(n int) { ch.blocks, ch.hashes = ch.blocks[n:], ch.hashes[n:] }

// store applies a Stored event that gives its blocks' contents.
func (c *cache) store(e *kv.Event) {
	c.tally.stored += uint64(len(e.Blocks))
	var ch chain // Filled in place, since copying a literal stalls the processor.
	ch.blocks, ch.hashes, ch.copies, ch.repeat = e.Blocks, e.Hashes, oneCopy[e.Tier], e.Repeat
	var parent block
	if e.HasParent {
		if c.seek(toStore, e.Parent, anyTier) {
			parent = c.storing
		} else if parent = c.dir.find(e.Parent, toStore, func(block) bool { return true }); parent.run == nil { // Not even a hole.
			c.orphans.add(e.Parent, &ch)
			return
		}
	}
	// Orphans join as soon as their parent has, since the event may name them again.
	for done := 0; done < len(e.Blocks); {
		end := done + c.orphans.untilAwaited(e.Blocks[done:])
		ch.blocks, ch.hashes, done = e.Blocks[done:end], e.Hashes[done:end], end
		if parent = c.attach(parent, &ch); parent.run == nil {
			c.tally.dropped += uint64(len(e.Blocks) - done)
			return
		}
		c.adopt(parent)
	}
	c.storing = parent
}

// attach stores a chain after parent, which uses the chain up, and returns its
// last block. It returns the zero block if the table has no room.
func (c *cache) attach(parent block, ch *chain) block {
	for len(ch.blocks) > 0 && parent.mayHaveChild() {
		first, n := c.known(parent, ch)
		if n == 0 {
			break // A block that has no place yet has no descendant with one.
		}
		for i := range int32(n) {
			parent = block{first.run, first.offset + i}
			c.setCopies(parent, parent.copies().plus(ch.copies, ch.repeat))
		}
		ch.skip(n)
	}
	for len(ch.blocks) > 0 {
		if !c.dir.canAdd(len(ch.blocks)) {
			c.tally.dropped += uint64(len(ch.blocks))
			return block{}
		}
		// The tree must not be left with a stale end for a run, or with a child of a node that is gone.
		c.settle()
		c.index.tree.writer.Lock()
		r, n := c.place(parent, ch.hashes, ch.copies)
		c.index.tree.writer.Unlock()
		r.push(ch.blocks[:n], ch.copies)
		c.countBytes(r)
		c.tally.hold(ch.copies, n)
		c.tally.entries += n
		c.dir.add(r, n, c.tally.entries)
		parent = block{r, int32(len(r.blocks) - 1)}
		ch.skip(n)
	}
	return parent
}

// known returns the first block of a chain, and how many of the chain's blocks
// its run already has. Parent and contents must agree as well as the hash, so
// an engine that gives a removed block's hash to another revives nothing.
func (c *cache) known(parent block, ch *chain) (first block, n int) {
	continues := func(b block) bool {
		if b.parent() != parent {
			return false
		}
		n = commonPrefix(b.run.blocks[b.offset:], ch.blocks)
		t, node := &c.index.tree, b.run.node
		t.readers.RLock()
		defer t.readers.RUnlock()
		n = commonPrefix(node.hashes[parent.next()-node.start():], ch.hashes[:n])
		return n > 0
	}
	// A child is next in its parent's run, or else starts a run and so is in the table.
	if first = (block{parent.run, parent.offset + 1}); first.is(ch.blocks[0]) && continues(first) {
		return first, n
	}
	if parent.run == nil || int(parent.offset) < parent.run.pinned() {
		first = c.dir.lookup(ch.blocks[0], continues)
	}
	return first, n
}

// place puts new blocks in the tree after parent. It returns the run that the
// first n of them must be pushed on, with these copies each. The caller holds the tree's writer lock.
func (c *cache) place(parent block, hashes []kv.LocalHash, each copies) (r *run, n int) {
	t, at := &c.index.tree, parent.next()
	node := &t.root
	if r = parent.run; r != nil {
		node = r.node
	}

	node, n, grown := t.place(node, at, hashes)
	if r == nil || r.node != node || r.end() != at {
		r = c.newRun(r, node, at)
	}
	if r.copies == nil && each == oneCopy[kv.Device] {
		r.measurePlain(int32(len(r.blocks) + n)) // This leaves nothing to settle.
	} else {
		c.touch(r)
	}
	node.use(c.index.clock.Load())
	c.hold(r, at+int32(n), grown)
	return r, n
}

func (c *cache) newRun(parent *run, n *node, start int32) *run {
	r := c.spare.take()
	r.parent, r.node, r.start = parent, n, start
	r.id = c.dir.newPage(r, 0)
	if parent != nil {
		i, _ := slices.BinarySearch(parent.forks, r.fork())
		parent.forks = slices.Insert(parent.forks, i, r.fork())
	}
	return r
}

// copyToTier applies a Stored event that names its blocks by engine hash alone.
func (c *cache) copyToTier(e *kv.Event) {
	for _, hash := range e.Blocks {
		if c.seek(toStore, hash, anyTier) {
			c.setCopies(c.storing, c.storing.copies().plus(oneCopy[e.Tier], e.Repeat))
		} else if o := c.orphans.byHash[hash]; o != nil && o.copies&anyTier != 0 {
			o.copies = o.copies.plus(oneCopy[e.Tier], e.Repeat)
		} else {
			c.tally.unknown++
			continue
		}
		c.tally.stored++
	}
}

// adopt gives a place to every orphan that descends from parent.
func (c *cache) adopt(parent block) {
	if len(c.orphans.byHash) == 0 {
		return
	}
	for parents := []block{parent}; len(parents) > 0; {
		parent, parents = parents[len(parents)-1], parents[:len(parents)-1]
		for hash := parent.run.blocks[parent.offset]; c.orphans.byParent[hash] != nil; {
			o := c.orphans.byParent[hash]
			c.orphans.delete(o)
			ch := chain{blocks: []kv.EngineHash{o.hash}, hashes: []kv.LocalHash{o.contents}, copies: o.copies}
			if b := c.attach(parent, &ch); b.run != nil {
				parents = append(parents, b)
			}
		}
	}
}
