package main

import (
	"context"
	"fmt"
	"slices"

	"github.com/stoker-llm/stoker/bench/internal/measure"
	"github.com/stoker-llm/stoker/internal/sim"
	"github.com/stoker-llm/stoker/internal/sim/model"
	"github.com/stoker-llm/stoker/internal/sim/report"
	"github.com/stoker-llm/stoker/internal/sim/workload"
	"github.com/stoker-llm/stoker/internal/store/pool"
)

const (
	// Shares of the mean TTFT with a host tier each: the most in a tight fleet of agents, and the most anywhere.
	tightShare, harmlessShare = 0.7, 1.03
	// rollShare is the most that a rollout may lose of the hit rate that it loses without sharing.
	rollShare = 0.25
	// A tight fleet's mean TTFT moves by several percent with the seed.
	sharingSeeds = 3
)

var linkSpeeds = []float64{100, 1000, 4000, 10_000, 20_000, 40_000, 1_000_000}

var sharingCases = []struct {
	source         string
	workers, cache int
	speedup        float64
	share          float64
	ttft, goodput  float64 // Further targets, unless 0.
}{
	{codingAgents, 5, 1 << 20, 1, tightShare, 0, 0.88},
	{codingAgents, 6, 512 << 10, 1, tightShare, 0, 0},
	{codingAgents, 7, 1 << 20, 1.7, tightShare, 0, 0},
	{codingAgents, 8, 1 << 20, 1, harmlessShare, 850, 0},
	{conversation, 8, 1 << 20, 2, harmlessShare, 680, 0},
	{codingAgents, 4, 512 << 10, 1, harmlessShare, 0, 0}, // It is overloaded, as is the next.
	{"agents", 4, 512 << 10, 1, harmlessShare, 0, 0},
	{"chat", 8, 1 << 20, 1, harmlessShare, 0, 0},
	{"rag", 8, 1 << 20, 1, harmlessShare, 0, 0},
	{"hot-prefix", 8, 1 << 20, 1, harmlessShare, 0, 0},
}

// sharing compares fleets whose host tiers fetch from each other with the same fleets when they do not.
func sharing(traces map[string]workload.Trace) (rows []measure.Row, err error) {
	for _, c := range sharingCases {
		var requests workload.Trace
		if requests, err = load(traces, c.source, workload.Params{Requests: 3000, Seed: 1}); err != nil {
			return nil, err
		}
		requests = requests.Faster(c.speedup)
		// run returns the means over the seeds.
		run := func(policy string, linkSpeed float64, roll bool) (mean report.Run) {
			config := defaults()
			config.Workers, config.CacheTokens, config.BlockSize = c.workers, []int{c.cache}, 512
			config.HostTokens, config.Eviction, config.Startup = 2<<20, pool.Learned, sim.DefaultStartup
			config.Policy, config.LinkSpeed, config.Roll = policy, linkSpeed, roll
			for config.Seed = 1; config.Seed <= sharingSeeds && err == nil; config.Seed++ {
				var r report.Run
				r, err = sim.Run(context.Background(), config, requests)
				mean.TTFT.Mean += r.TTFT.Mean / sharingSeeds
				mean.Goodput += r.Goodput / sharingSeeds
				mean.HitRate += r.HitRate / sharingSeeds
			}
			return mean
		}
		name := fmt.Sprintf("%s x%g, %d workers of %dKi: ", c.source, c.speedup, c.workers, c.cache>>10)
		cost := func(what, unit string, ours, peer, share float64) {
			rows = append(rows, measure.Cost(name+what, unit, measure.Samples{ours}, measure.Samples{peer}, 1/share))
		}
		apart, shared := run("predictive", 0, false), run("predictive", model.DefaultLinkSpeed, false)
		cost("mean TTFT v a tier each", "simulated ms", shared.TTFT.Mean, apart.TTFT.Mean, c.share)
		cost("mean TTFT v llm-d with its pulls", "simulated ms", shared.TTFT.Mean, run("llm-d", model.DefaultLinkSpeed, false).TTFT.Mean, harmlessShare)
		if c.ttft > 0 {
			cost("mean TTFT v a limit", "simulated ms", shared.TTFT.Mean, c.ttft, 1)
		}
		if c.goodput > 0 {
			rows = append(rows, measure.Rate(name+"goodput v a limit", "simulated share", measure.Samples{shared.Goodput}, measure.Samples{c.goodput}, 1))
		}
		var means []float64
		for _, speed := range linkSpeeds {
			means = append(means, run("predictive", speed, false).TTFT.Mean)
		}
		worst := slices.Index(means, slices.Max(means))
		cost(fmt.Sprintf("mean TTFT at the worst link speed, %.0f, v a tier each", linkSpeeds[worst]), "simulated ms", means[worst], apart.TTFT.Mean, harmlessShare)
		if traces[c.source] != nil {
			lost := func(calm report.Run, linkSpeed float64) float64 {
				return max(100*(calm.HitRate-run("predictive", linkSpeed, true).HitRate), 1e-3)
			}
			cost("hit rate lost in a rollout v a tier each", "simulated points", lost(shared, model.DefaultLinkSpeed), lost(apart, 0), rollShare)
		}
	}
	return rows, err
}
