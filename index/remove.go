package index

import "github.com/stoker-llm/stoker/kv"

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
