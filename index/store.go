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

func (ch chain) slice(from, to int) chain {
	return chain{ch.blocks[from:to], ch.hashes[from:to], ch.copies, ch.repeat}
}

func (ch chain) from(i int) chain { return ch.slice(i, len(ch.blocks)) }

// store applies a Stored event that gives its blocks' contents.
func (c *cache) store(e *kv.Event) {
	c.tally.stored += uint64(len(e.Blocks))
	ch := chain{e.Blocks, e.Hashes, oneCopy[e.Tier], e.Repeat}
	var parent block
	if e.HasParent {
		if c.seek(toStore, e.Parent, anyTier) {
			parent = c.storing
		} else if parent = c.dir.find(e.Parent, toStore, func(block) bool { return true }); parent.run == nil { // Not even a hole.
			c.orphans.add(e.Parent, ch)
			return
		}
	}
	// Orphans join as soon as their parent has, since the event may name them again.
	for len(ch.blocks) > 0 {
		n := c.orphans.untilAwaited(ch.blocks)
		if parent = c.attach(parent, ch.slice(0, n)); parent.run == nil {
			c.tally.dropped += uint64(len(ch.blocks) - n)
			return
		}
		c.adopt(parent)
		ch = ch.from(n)
	}
	c.storing = parent
}

// attach stores a chain after parent, and returns its last block. It returns
// the zero block if the table has no room.
func (c *cache) attach(parent block, ch chain) block {
	for len(ch.blocks) > 0 {
		first, n := c.known(parent, ch)
		if n == 0 {
			break // A block that has no place yet has no descendant with one.
		}
		for i := range int32(n) {
			parent = block{first.run, first.offset + i}
			c.setCopies(parent, parent.copies().plus(ch.copies, ch.repeat))
		}
		ch = ch.from(n)
	}
	for len(ch.blocks) > 0 {
		if !c.dir.canAdd(len(ch.blocks)) {
			c.tally.dropped += uint64(len(ch.blocks))
			return block{}
		}
		r, n := c.place(parent, ch.hashes)
		r.push(ch.blocks[:n], ch.copies)
		c.tally.hold(ch.copies, n)
		c.tally.entries += n
		c.dir.add(r, n, c.tally.entries)
		parent, ch = block{r, int32(len(r.blocks) - 1)}, ch.from(n)
	}
	return parent
}

// known returns the first block of a chain, and how many of the chain's blocks
// its run already has. Parent and contents must agree as well as the hash, so
// an engine that gives a removed block's hash to another revives nothing.
func (c *cache) known(parent block, ch chain) (first block, n int) {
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
	if first = (block{parent.run, parent.offset + 1}); !first.is(ch.blocks[0]) || !continues(first) {
		first = c.dir.lookup(ch.blocks[0], continues)
	}
	return first, n
}

// place puts new blocks in the tree after parent. It returns the run that the
// first n of them must be pushed on.
func (c *cache) place(parent block, hashes []kv.LocalHash) (r *run, n int) {
	// The tree must not be left with a stale end for a run, or with a child of a node that is gone.
	c.settle()
	t, at := &c.index.tree, parent.next()
	node := &t.root
	if r = parent.run; r != nil {
		node = r.node
	}

	t.writer.Lock()
	defer t.writer.Unlock()
	node, n = t.place(node, at, hashes)
	if r == nil || r.node != node || r.end() != at {
		r = &run{parent: r, node: node, start: at}
		r.id = c.dir.newPage(r, 0)
		if p := r.parent; p != nil {
			i, _ := slices.BinarySearch(p.forks, r.fork())
			p.forks = slices.Insert(p.forks, i, r.fork())
		}
	}
	t.hold(node, c.holder(r, at+int32(n)))
	node.used.Store(c.index.clock.Load())
	c.touch(r)
	return r, n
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
			if b := c.attach(parent, ch); b.run != nil {
				parents = append(parents, b)
			}
		}
	}
}
