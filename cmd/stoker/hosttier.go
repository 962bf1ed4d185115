package main

import (
	"errors"

	"github.com/stoker-llm/stoker/internal/store/pool"
)

// hostFlags describe the host tier of a simulated engine.
type hostFlags struct {
	HostTokens hostTokens    `placeholder:"TOKENS" help:"Give each KV cache a host tier of this size, as stoker store would."`
	Eviction   pool.Eviction `default:"learned" help:"The host tier's eviction: lru or learned. The device's is always LRU, as an engine's is."`
	HostSpeed  tokenCount    `default:"200k" help:"Tokens a second that the host tier loads onto the device."`
	DiskTokens hostTokens    `placeholder:"TOKENS" help:"Give each host tier a disk tier of this size."`
	DiskSpeed  tokenCount    `default:"40k" help:"Tokens a second that a disk tier reads."`
	ShareCache bool          `help:"Host tiers fetch blocks from each other, as stores that are peers do."`
	LinkSpeed  tokenCount    `default:"80k" help:"Tokens a second that each machine's link carries, in each direction."`
}

func (f *hostFlags) check() error {
	switch {
	case f.HostTokens == 0 && f.ShareCache:
		return errors.New("--share-cache needs --host-tokens, since it is the host tiers that share")
	case f.HostTokens == 0 && f.DiskTokens != 0:
		return errors.New("--disk-tokens needs --host-tokens")
	}
	return nil
}

// sharedSpeed returns the speed of the links, or 0 if nothing is shared.
func (f *hostFlags) sharedSpeed() float64 {
	if !f.ShareCache {
		return 0
	}
	return float64(f.LinkSpeed)
}

// hostTokens is a tokenCount that may be 0.
type hostTokens tokenCount

func (n *hostTokens) UnmarshalText(text []byte) error {
	if *n = 0; string(text) == "0" {
		return nil
	}
	return (*tokenCount)(n).UnmarshalText(text)
}
