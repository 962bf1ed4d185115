package main

import (
	"fmt"

	"github.com/stoker-llm/stoker/bench/internal/measure"
	"github.com/stoker-llm/stoker/internal/sim/model"
	"github.com/stoker-llm/stoker/internal/sim/workload"
)

// Fleets whose caches thrash should gain by holding conversations, and others should lose nothing.
const gains, losesNothing = 1.15, 0.99

var holdingCases = []struct {
	source         string
	workers, cache int
	speedup        float64
	profile        model.Profile
	target         float64
}{
	{codingAgents, 3, 512 << 10, 1, model.Reference, gains},
	{codingAgents, 4, 512 << 10, 1, model.Reference, gains},
	{codingAgents, 6, 512 << 10, 1, model.Reference, gains},
	{codingAgents, 6, 512 << 10, 2, model.Reference, gains},
	{codingAgents, 3, 512 << 10, 1, model.DynamoMocker, gains},
	{"agents", 8, 256 << 10, 1, model.Reference, gains},
	{codingAgents, 8, 1 << 20, 1, model.Reference, losesNothing},
	{conversation, 8, 1 << 20, 2.5, model.Reference, losesNothing},
	{"agents", 8, 1 << 20, 1, model.Reference, losesNothing},
	{"chat", 8, 1 << 20, 1, model.Reference, losesNothing},
	{"rag", 8, 1 << 20, 1, model.Reference, losesNothing},
	{"no-reuse", 8, 1 << 20, 1, model.Reference, losesNothing},
}

// holding compares the predictive policy with itself when it holds no conversation, in a closed loop.
func holding(traces map[string]workload.Trace) (rows []measure.Row, err error) {
	for _, c := range holdingCases {
		var requests workload.Trace
		if requests, err = load(traces, c.source, workload.Params{Requests: 5000, Seed: 1}); err != nil {
			return nil, err
		}
		name, config := fmt.Sprintf("%s x%g, %d %s workers of %dKi", c.source, c.speedup, c.workers, c.profile, c.cache>>10), defaults()
		config.Workers, config.CacheTokens, config.Profile, config.BlockSize, config.ClosedLoop = c.workers, []int{c.cache}, c.profile, 512, true
		held, _, err := compare(name, config, requests.Faster(c.speedup), nil)
		if err != nil {
			return nil, err
		}
		config.MaxHold = 0
		free, _, err := compare(name+", no holding", config, requests.Faster(c.speedup), nil)
		if err != nil {
			return nil, err
		}
		rows = append(rows,
			measure.Rate(name+": turns v no holding", "simulated an hour", measure.Samples{held.TurnsPerHour}, measure.Samples{free.TurnsPerHour}, c.target),
			measure.Cost(name+": mean TTFT v no holding", "simulated ms", measure.Samples{held.TTFT.Mean}, measure.Samples{free.TTFT.Mean}, losesNothing))
	}
	return rows, nil
}
