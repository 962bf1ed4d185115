package index

import (
	"math/rand/v2"

	"github.com/stoker-llm/stoker/kv"
)

// A directory finds one source's blocks by engine hash.
//
// Entering a block in a hash table costs a cache miss, and most blocks are
// never looked up: an event names the end of a run, and then its neighbours. So
// only a run's first block, its last and its joint are entered at once. The rest
// wait in a backlog, which is searched when the table has no answer.
//
// Each block that waits earns the credit that entering it would have cost, and
// searches spend it. When none is left, the whole backlog is entered. So no
// order of events costs much over twice what entering every block would.
type directory struct {
	table
	// The backlog is a list of the runs with blocks that are not entered.
	oldest, newest *run
	credit         int
	// moving has the runs that last grew and last shrank. They will likely go on, so
	// their ends are entered only when other runs take their places.
	moving [purposes]*run
	// A chat template may write the end of a prompt anew in the next turn. While searches find
	// that it does, margin blocks before each joint are entered with it, for marginLife more joints.
	margin, marginLife int32
}

// Costs, in blocks searched.
const (
	enterCost = 24
	visitCost = 64 // of going on to another run
)

const (
	maxMargin = 8
	// A margin lasts for this many joints for each page, which spreads the cost of the rebuilds that widen it.
	marginJoints = 4
)

func newDirectory() directory { return directory{table: table{seed: rand.Uint64()}} }

// A purpose says why a block is wanted, and so where it probably is.
type purpose uint8

const (
	toStore  purpose = iota // in a new run
	toRemove                // in an old one
	purposes
)

// peek is find without a search, so it may miss any block but the first and last of a run.
func (d *directory) peek(hash kv.EngineHash, accept func(block) bool) block {
	for _, r := range d.moving {
		if r != nil {
			if b := (block{r, int32(len(r.blocks) - 1)}); b.is(hash) && accept(b) {
				return b
			}
		}
	}
	return d.lookup(hash, accept)
}

// find returns a block or hole with this hash that is accepted, or the zero block.
func (d *directory) find(hash kv.EngineHash, why purpose, accept func(block) bool) block {
	if b := d.peek(hash, accept); b.run != nil {
		return b
	}
	for r := range d.backlog(why) {
		waiting := r.blocks[r.entered:]
		if d.credit -= visitCost + len(waiting); d.credit < 0 {
			for d.oldest != nil {
				d.enterRun(d.oldest)
			}
			d.credit = 0
			return d.lookup(hash, accept)
		}
		for i := lastIndex(waiting, hash); i >= 0; i = lastIndex(waiting[:i], hash) {
			b := block{r, r.entered + int32(i)}
			if !accept(b) {
				continue
			}
			if why == toRemove {
				d.enterRun(r) // It is being evicted in some other order than from its end.
			} else {
				d.widen(r.joint - 1 - b.offset)
				d.enterJoint(b) // Where one prompt forks, others will.
			}
			return b
		}
	}
	return block{}
}

// backlog yields the runs to search, the likeliest first.
func (d *directory) backlog(why purpose) func(yield func(*run) bool) {
	return func(yield func(*run) bool) {
		if why == toRemove {
			for r := d.oldest; r != nil && yield(r); {
				r = r.newer
			}
		} else {
			for r := d.newest; r != nil && yield(r); {
				r = r.older
			}
		}
	}
}

// add takes in the last n blocks of r. With them, the source has total entries.
func (d *directory) add(r *run, n, total int) {
	d.addPages(r)
	d.credit = min(d.credit+n*enterCost, total*enterCost)
	if d.newest != r {
		d.unlink(r)
		if r.backlogged, r.older = true, d.newest; r.older != nil {
			r.older.newer = r
		} else {
			d.oldest = r
		}
		d.newest = r
	}
	if n == len(r.blocks) {
		d.enterOne(block{r, 0})
	}
	if n > 1 { // A prompt ends here. Its reply comes a block at a time, and the next turn may leave that out.
		d.enterJoint(block{r, int32(len(r.blocks) - 1)})
	} else {
		d.moveEnd(r, toStore)
	}
}

// moveEnd notes that r has a new last block.
func (d *directory) moveEnd(r *run, why purpose) {
	if last := d.moving[why]; last != r && last != nil {
		if n := int32(len(last.blocks)); n > max(last.entered, 1) && n != last.joint {
			d.enterOne(block{last, n - 1})
		}
	}
	d.moving[why] = r
}

// settle gives up what r no longer needs.
func (d *directory) settle(r *run) {
	d.freePages(r)
	if int32(len(r.blocks)) == r.entered {
		d.unlink(r)
	}
}

func (d *directory) unlink(r *run) {
	if !r.backlogged {
		return
	}
	if r.older != nil {
		r.older.newer = r.newer
	} else {
		d.oldest = r.newer
	}
	if r.newer != nil {
		r.newer.older = r.older
	} else {
		d.newest = r.older
	}
	r.backlogged, r.older, r.newer = false, nil, nil
}

func (d *directory) enterOne(b block) { d.enterSome(b.run, b.offset, b.offset+1) }

func (d *directory) enterJoint(b block) {
	if d.marginLife = max(d.marginLife-1, 0); d.marginLife == 0 {
		d.margin = 0
	}
	d.enterSome(b.run, max(b.offset-d.margin, 0), b.offset+1)
	b.run.joint = b.offset + 1
}

// widen takes note that a search found a parent this many blocks short of its run's joint.
func (d *directory) widen(short int32) {
	if short > d.margin && short <= maxMargin {
		d.margin, d.marginLife = short, marginJoints*int32(len(d.pages))
		d.rebuild()
	}
}

// enterSome enters a few blocks, for which a rebuild always leaves room.
func (d *directory) enterSome(r *run, from, to int32) {
	if d.room < int(to-from) {
		d.rebuild()
	}
	d.enter(r, from, to)
}

func (d *directory) enterRun(r *run) {
	from := r.entered
	r.entered = int32(len(r.blocks))
	d.unlink(r)
	if int(r.entered-from) > d.room {
		d.rebuild()
	} else {
		d.enter(r, from, r.entered)
	}
}

// shrink gives back memory that a source with total entries no longer needs.
func (d *directory) shrink(total int) {
	if total == 0 {
		*d = newDirectory()
	} else if len(d.groups) > 2*total+len(d.pages)+64 {
		d.rebuild()
	}
}

// rebuild rids the table of stale entries, and makes room.
func (d *directory) rebuild() {
	// A rebuild visits every page, so they all lengthen the time to the next.
	entries := len(d.pages)
	for r := range d.runs {
		entries += int(r.entered+d.margin) + 3
	}
	d.reset(entries)
	for r := range d.runs {
		n := int32(len(r.blocks))
		first := min(max(r.entered, 1), n)
		d.enter(r, 0, first)
		d.enter(r, max(first, n-1), n)
		d.enter(r, min(max(first, r.joint-1-d.margin), r.joint), min(r.joint, n-1))
	}
}
