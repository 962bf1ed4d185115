package index

import "github.com/stoker-llm/stoker/kv"

// removeTail is the fast path for an engine that evicts a prompt from its end,
// one block an event. It applies the leading events that do so to the run that
// the previous removal named, and returns how many there were.
func (c *cache) removeTail(events []kv.Event) int {
	r := c.removing.run
	if r == nil || r.copies != nil {
		return 0
	}
	tail, source, n := r.blocks[r.pinned():], c.source, 0
	for limit := min(len(events), len(tail)); n < limit; n++ {
		e := &events[n]
		if len(e.Blocks) != 1 || e.Blocks[0] != tail[len(tail)-1-n] ||
			e.Kind != kv.Removed || e.Tier != kv.Device || e.Source != source {
			break
		}
	}
	if n > 0 {
		c.tally.removed += uint64(n)
		c.tally.held -= n
		c.cut(r, len(r.blocks)-n)
	}
	return n
}

// remove takes one copy of each block out of a tier.
func (c *cache) remove(blocks []kv.EngineHash, tier kv.Tier) {
	for _, hash := range blocks {
		if c.seek(toRemove, hash, onTier[tier]) {
			c.setCopies(c.removing, c.removing.copies()-oneCopy[tier])
		} else if o := c.orphans.byHash[hash]; o != nil && o.copies&onTier[tier] != 0 {
			c.orphans.setCopies(o, o.copies-oneCopy[tier])
		} else {
			c.tally.unknown++
			continue
		}
		c.tally.removed++
	}
}

// clear takes away every copy within mask.
func (c *cache) clear(mask copies) {
	for _, o := range c.orphans.byHash {
		c.orphans.setCopies(o, o.copies&^mask)
	}
	for r := range c.dir.runs {
		if r.copies == nil && mask&onTier[kv.Device] == 0 {
			continue
		}
		r.countCopies()
		for i, old := range r.copies {
			r.copies[i] &^= mask
			c.tally.hold(old, -1)
			c.tally.hold(r.copies[i], 1)
		}
		if r.states != nil && mask&anyState != 0 {
			r.states.cut(0)
		}
		r.reach = [tiers]int32{}
		c.touch(r)
		c.cut(r, len(r.blocks))
	}
}
