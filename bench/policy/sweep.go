package main

import (
	"slices"

	"github.com/stoker-llm/stoker/bench/internal/measure"
	"github.com/stoker-llm/stoker/internal/sim"
	"github.com/stoker-llm/stoker/internal/sim/model"
	"github.com/stoker-llm/stoker/internal/sim/workload"
)

// A variation changes the eight reference workers, and the load for each of them.
type variation struct {
	name string
	load float64 // Times the workload's usual load.
	edit func(c *sim.Config, smallCache int)
}

func same(*sim.Config, int) {}

func workers(n int) func(*sim.Config, int) { return func(c *sim.Config, _ int) { c.Workers = n } }

func mocker(c *sim.Config, _ int) { c.Profile = model.DynamoMocker }

var variations = []variation{
	{"light load", 0.2, same},
	{"usual load", 1, same},
	{"heavy load", 1.7, same},
	{"overload", 2.5, same},
	{"4 workers", 1, workers(4)},
	{"16 workers", 1.4, workers(16)},
	{"64 workers", 1, workers(64)},
	{"64 workers, light load", 0.125, workers(64)},
	{"small caches", 0.7, func(c *sim.Config, small int) { c.CacheTokens = []int{small} }},
	{"large caches", 1, func(c *sim.Config, _ int) { c.CacheTokens = []int{4 << 20} }},
	{"unequal caches", 1, func(c *sim.Config, small int) { c.CacheTokens = []int{2 << 20, small} }},
	{"unequal speeds", 1, func(c *sim.Config, _ int) { c.Speeds = []float64{1.5, 0.5} }},
	{"dynamo-mocker", 1, mocker},
	{"dynamo-mocker, heavy load", 3.5, mocker},
	{"no events, no streams", 1, func(c *sim.Config, _ int) { c.NoEvents, c.NoStream = true, true }},
}

// sweep runs every workload under every variation.
func sweep(traces map[string]workload.Trace) (rows []measure.Row, err error) {
	workloads := workload.Workloads()
	if len(traces) > 0 {
		workloads = append(workloads, conversation, codingAgents)
	}
	for _, source := range workloads {
		for _, v := range variations {
			config, smallCache := defaults(), 96<<10
			if source == "agents" || traces[source] != nil {
				smallCache = 384 << 10 // Their longest requests would not fit otherwise.
			}
			v.edit(&config, smallCache)
			// A larger fleet gets more requests, or the run would be all warm-up.
			length, speedup := 2000*min(max(config.Workers/8, 1), 3), v.load*float64(config.Workers)/8
			requests := traces[source]
			if requests != nil {
				// The traces' ids cover 512 tokens, so smaller blocks only cost time.
				requests, config.BlockSize = requests[:min(2*length, len(requests))], 512
				if source == conversation {
					speedup *= 1.5
				}
			} else if requests, err = workload.Generate(source, workload.Params{Requests: length, Seed: 1}); err != nil {
				return nil, err
			}
			name, baselines := source+", "+v.name, peers
			if source == "no-reuse" {
				baselines = slices.Concat(peers, plain)
			}
			ours, theirs, err := compare(name, config, requests.Faster(speedup), baselines)
			if err != nil {
				return nil, err
			}
			rows = append(rows, against(name+": mean TTFT", meanTTFT, ours, theirs, 1.03))
		}
	}
	return rows, nil
}
