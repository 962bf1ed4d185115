package main

import "github.com/stoker-llm/stoker/internal/store/pool"

// hostFlags describe the host tier of a simulated engine.
type hostFlags struct {
	HostTokens hostTokens    `placeholder:"TOKENS" help:"Give each KV cache a host tier of this size, as stoker store would."`
	Eviction   pool.Eviction `default:"learned" help:"The host tier's eviction: lru or learned. The device's is always LRU, as an engine's is."`
	HostSpeed  tokenCount    `default:"200k" help:"Tokens a second that the host tier loads onto the device."`
}

// hostTokens is a tokenCount that may be 0.
type hostTokens tokenCount

func (n *hostTokens) UnmarshalText(text []byte) error {
	if *n = 0; string(text) == "0" {
		return nil
	}
	return (*tokenCount)(n).UnmarshalText(text)
}
