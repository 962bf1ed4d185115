package index

import (
	"github.com/stoker-llm/stoker/internal/util/digest"
	"github.com/stoker-llm/stoker/kv"
)

// Digest returns a checksum of which blocks a source has, with their contents
// and tiers. Orphans, states, the number of copies and the order of events make no
// difference, and no blocks give 0. It reads the prompts that have changed since the last call.
//
// Complete is false if a bound of the index has dropped some of the source's blocks.
func (x *Index) Digest(source kv.Source) (sum uint64, complete bool) {
	c := x.lookup(source)
	if c == nil {
		return 0, true
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for r := range c.dir.runs {
		if int(r.summed) < len(r.blocks) {
			x.tree.readers.RLock()
			r.sumRest()
			x.tree.readers.RUnlock()
		}
		sum += r.sum
	}
	return sum, c.tally.dropped == 0
}

// sumRest adds to r.sum the blocks that it lacks.
func (r *run) sumRest() {
	contents, sum := r.node.hashes[r.start-r.node.start():][:len(r.blocks)], r.sum
	for i := int(r.summed); i < len(r.blocks); i++ {
		if r.copies == nil {
			sum += digest.Block(r.blocks[i], contents[i], kv.Device)
			continue
		}
		for tier, mask := range onTier[:tiers] {
			if r.copies[i]&mask != 0 {
				sum += digest.Block(r.blocks[i], contents[i], kv.Tier(tier))
			}
		}
	}
	r.sum, r.summed = sum, int32(len(r.blocks))
}
