package index

import (
	"math/rand/v2"

	"github.com/stoker-llm/stoker/kv"
)

// A directory finds one source's blocks by engine hash.
//
// Entering a block in a hash table costs a cache miss, and most blocks are
// never looked up: an event names the end of a run, and then its neighbours. So
// only the first and last block of a run are entered at once. The rest wait in
// a backlog, which is searched when the table has no answer.
//
// Each block that waits earns the credit that entering it would have cost, and
// searches spend it. When none is left, the whole backlog is entered. So no
// order of events costs much over twice what entering every block would.
type directory struct {
	table
	// The backlog is a list of the runs with blocks that are not entered.
	oldest, newest *run
	credit         int
}

// Costs, in blocks searched.
const (
	enterCost = 24
	visitCost = 64 // of going on to another run
)

func newDirectory() directory { return directory{table: table{seed: rand.Uint64()}} }

// A purpose says why a block is wanted, and so where it probably is.
type purpose bool

const (
	toStore  purpose = false // in a new run
	toRemove purpose = true  // in an old one
)

// find returns a block or hole with this hash that is accepted, or the zero block.
func (d *directory) find(hash kv.EngineHash, why purpose, accept func(block) bool) block {
	if b := d.lookup(hash, accept); b.run != nil {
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
				d.enterOne(b) // Where one prompt forks, others will.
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
	d.unlink(r)
	if r.backlogged, r.older = true, d.newest; r.older != nil {
		r.older.newer = r
	} else {
		d.oldest = r
	}
	d.newest = r
	if n == len(r.blocks) {
		d.enterOne(block{r, 0})
	}
}

// settle takes note of the new length of r.
func (d *directory) settle(r *run) {
	d.freePages(r)
	n := int32(len(r.blocks))
	if n == r.entered {
		d.unlink(r)
	} else if n != r.tail && n > 1 {
		d.enterOne(block{r, n - 1})
	}
	r.tail = n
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

func (d *directory) enterOne(b block) {
	if d.room == 0 {
		d.rebuild()
	}
	d.enter(b.run, b.offset, b.offset+1)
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
		entries += int(r.entered) + 2
	}
	d.reset(entries)
	for r := range d.runs {
		n := int32(len(r.blocks))
		first := min(max(r.entered, 1), n)
		d.enter(r, 0, first)
		d.enter(r, max(first, n-1), n)
	}
}
