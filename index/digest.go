package index

import (
	"github.com/stoker-llm/stoker/internal/util/digest"
	"github.com/stoker-llm/stoker/kv"
)

// Digest returns a checksum of which blocks a source has, with their contents
// and tiers. Orphans, states, the number of copies and the order of events make no
// difference, and no blocks give 0. It reads every block of the source.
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
		x.tree.readers.RLock()
		sum += r.digest()
		x.tree.readers.RUnlock()
	}
	return sum, c.tally.dropped == 0
}

func (r *run) digest() (sum uint64) {
	contents := r.node.hashes[r.start-r.node.start():][:len(r.blocks)]
	if r.copies == nil {
		for i, hash := range r.blocks {
			sum += digest.Block(hash, contents[i], kv.Device)
		}
		return sum
	}
	for i, hash := range r.blocks {
		for tier, mask := range onTier[:tiers] {
			if r.copies[i]&mask != 0 {
				sum += digest.Block(hash, contents[i], kv.Tier(tier))
			}
		}
	}
	return sum
}
