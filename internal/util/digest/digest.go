// Package digest defines the checksum of a cache's contents, on which an agent
// and a router's index must agree. A cache's digest is the sum of Block over
// every block on every tier, so it does not depend on order.
package digest

import (
	"math/bits"

	"github.com/stoker-llm/stoker/kv"
)

// Block returns what one block on one tier adds to a digest.
func Block(id kv.EngineHash, contents kv.LocalHash, tier kv.Tier) uint64 {
	high, low := bits.Mul64(uint64(id)^0x9e3779b97f4a7c15, uint64(contents)^0xc2b2ae3d27d4eb4f)
	return (high ^ low) * (2*uint64(tier) + 1)
}
