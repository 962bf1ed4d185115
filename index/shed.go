package index

import (
	"cmp"
	"slices"
)

// maxOrphans bounds the orphans of all sources. An orphan takes several times
// the memory of another block, and most never find their ancestor.
func (x *Index) maxOrphans() int { return min(x.maxBlocks/4, 1<<18) }

// shed brings the index back within its bounds. The caller holds no lock.
func (x *Index) shed() {
	x.shedding.Lock()
	defer x.shedding.Unlock()
	for {
		switch t := x.totals(); {
		case t.orphans > x.maxOrphans():
			x.shedOrphans()
		case t.entries+t.orphans > x.maxBlocks:
			// Going a sixteenth under the cap spreads the cost of looking at every run.
			x.shedRuns(t.entries + t.orphans - x.maxBlocks + x.maxBlocks/16)
		default:
			return
		}
	}
}

// shedOrphans drops the older orphans of the source that has most.
func (x *Index) shedOrphans() {
	var worst *cache
	most := 0
	for _, c := range x.all() {
		c.mu.Lock()
		if c.tally.orphans > most {
			worst, most = c, c.tally.orphans
		}
		c.mu.Unlock()
	}
	if worst != nil {
		x.update(worst, func() { worst.tally.dropped += uint64(worst.orphans.dropOldest()) })
	}
}

// A victim is a run that may be dropped.
type victim struct {
	cache *cache
	run   *run
	node  *node
	age   int32 // ticks since the run or a descendant was used
	start int32
}

// shedRuns drops up to n entries, the least recently used first and children before parents.
func (x *Index) shedRuns(n int) {
	var victims []victim
	for _, c := range x.all() {
		victims = c.appendVictims(victims, x.clock.Load())
	}
	slices.SortStableFunc(victims, func(a, b victim) int {
		return cmp.Or(cmp.Compare(b.age, a.age), cmp.Compare(b.start, a.start))
	})
	for _, v := range victims {
		if n <= 0 {
			return
		}
		x.update(v.cache, func() {
			if v.run.node == v.node { // Else it has gone, and its record may serve another.
				n -= v.cache.drop(v.run, n)
			}
		})
	}
}

func (c *cache) appendVictims(victims []victim, now uint32) []victim {
	c.mu.Lock()
	defer c.mu.Unlock()
	var visit func(r *run) int32
	visit = func(r *run) int32 {
		age := int32(now - r.node.used.Load())
		for _, f := range r.forks {
			age = min(age, visit(c.dir.pages[f.id()].run))
		}
		victims = append(victims, victim{c, r, r.node, age, r.start})
		return age
	}
	for r := range c.dir.runs {
		if r.parent == nil {
			visit(r)
		}
	}
	return victims
}

// drop forgets up to n blocks from the end of r, and returns how many entries that freed.
func (c *cache) drop(r *run, n int) int {
	entries, keep := c.tally.entries, max(len(r.blocks)-n, r.pinned())
	for i := keep; i < len(r.blocks); i++ {
		if held := (block{r, int32(i)}).copies(); held&anyTier != 0 {
			c.tally.hold(held, -1)
			c.tally.dropped++
		}
	}
	c.cut(r, keep)
	return entries - c.tally.entries
}
