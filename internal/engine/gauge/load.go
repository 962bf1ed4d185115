// Package gauge holds the readings of an engine: its load and its health. It
// imports nothing of Stoker's, so a reading keeps one type from the engine,
// across the bus, to the router's decision.
package gauge

import "time"

// MaxRanks bounds the data-parallel ranks of one worker, and so what an engine's
// description of itself can make a router or an agent allocate.
const MaxRanks = 1024

// A Load is what one rank is doing now, for all of its clients. The JSON names
// are those of the agent's /load route. A total is 0 when it is unknown.
type Load struct {
	Rank uint32 `json:"rank"`
	// Running is the number of requests in the batch, which has room for Slots.
	Running int `json:"active_slots"`
	Slots   int `json:"total_slots"`
	// ActiveBlocks is the number of cache blocks that running requests hold, of TotalBlocks.
	ActiveBlocks int `json:"active_blocks"`
	TotalBlocks  int `json:"total_blocks"`
	Waiting      int `json:"waiting"`
	// KVUsage is the share of the cache that running requests hold, from 0 to 1, or -1 if unknown.
	KVUsage float64 `json:"cache_usage"`
	// HitRate is the share of prompt tokens that the cache has held, or 0 if unknown.
	HitRate float64 `json:"prefix_hit_rate"`

	// Computed changes whenever the engine computes tokens, and is 0 if it does not say. It does not cross the bus.
	Computed uint64 `json:"-"`
	// Started changes when the engine's process restarts. It does not cross the bus.
	Started time.Time `json:"-"`
	// Role is the one that the engine has now, if it says. It does not cross the bus.
	Role Role `json:"-"`
	// Reading is an agent's count of the times that it measured the load, changed or not.
	Reading uint64 `json:"-"`
}
