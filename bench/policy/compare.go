package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"runtime"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/stoker-llm/stoker/bench/internal/measure"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/sim"
	"github.com/stoker-llm/stoker/internal/sim/model"
	"github.com/stoker-llm/stoker/internal/sim/report"
	"github.com/stoker-llm/stoker/internal/sim/workload"
)

// The policies that know about caches. The plain ones join them in the sweep
// only where there is nothing to reuse, for elsewhere they are far behind.
var (
	peers = []string{"dynamo", "llm-d", "sglang", "lmetric"}
	plain = []string{"round-robin", "power-of-two", "least-loaded"}
)

func defaults() sim.Config {
	return sim.Config{
		Workers: 8, BlockSize: model.DefaultBlockSize, Seed: 1,
		EventLag: sim.DefaultEventLag, PredictedTTL: sim.DefaultPredictedTTL, MaxHold: route.DefaultMaxHold, Objective: report.DefaultObjective,
	}
}

// compare simulates the predictive policy and the baselines. A refusal would
// flatter the mean, so it is an error.
func compare(name string, config sim.Config, requests workload.Trace, baselines []string) (ours report.Run, theirs []report.Run, err error) {
	fmt.Fprintln(os.Stderr, "simulating", name)
	runs := make([]report.Run, 1+len(baselines))
	var group errgroup.Group
	group.SetLimit(runtime.GOMAXPROCS(0))
	for i, policy := range append([]string{"predictive"}, baselines...) {
		config := config
		config.Policy = policy
		group.Go(func() (err error) {
			if runs[i], err = sim.Run(context.Background(), config, requests); err == nil && runs[i].Errors > 0 {
				err = fmt.Errorf("%s: %s failed %d requests", name, policy, runs[i].Errors)
			}
			return err
		})
	}
	err = group.Wait()
	return runs[0], runs[1:], err
}

func meanTTFT(r report.Run) float64 { return r.TTFT.Mean }
func p99TTFT(r report.Run) float64  { return r.TTFT.P99 }
func meanE2E(r report.Run) float64  { return r.E2E.Mean }

// against makes a row that sets ours beside the best of theirs, of which it may be a share limit.
func against(name string, figure func(report.Run) float64, ours report.Run, theirs []report.Run, limit float64) measure.Row {
	best := slices.MinFunc(theirs, func(a, b report.Run) int { return cmp.Compare(figure(a), figure(b)) })
	return measure.Cost(name+" v "+best.Policy, "simulated ms", measure.Samples{figure(ours)}, measure.Samples{figure(best)}, 1/limit)
}

// headline runs the public traces on eight reference workers.
func headline(traces map[string]workload.Trace) (rows []measure.Row, err error) {
	for _, c := range []struct {
		trace   string
		speedup float64
	}{{conversation, 2}, {conversation, 2.5}, {codingAgents, 1}} {
		name, config := fmt.Sprintf("%s x%g", c.trace, c.speedup), defaults()
		ours, theirs, err := compare(name, config, traces[c.trace].Faster(c.speedup), peers)
		if err != nil {
			return nil, err
		}
		pooled := traces[c.trace].PooledHitRate(config.FleetTokens(), config.BlockSize)
		rows = append(rows,
			against(name+": mean TTFT", meanTTFT, ours, theirs[:1], 0.65),
			against(name+": mean TTFT", meanTTFT, ours, theirs[1:], 0.85),
			against(name+": p99 TTFT", p99TTFT, ours, theirs, 1.05),
			against(name+": mean latency", meanE2E, ours, theirs, 1.05),
			measure.Rate(name+": hit rate v one pooled LRU", "simulated share", measure.Samples{ours.HitRate}, measure.Samples{pooled}, 0.93))
	}
	name, config := conversation+" x2, speeds 1, 1 and 0.4", defaults()
	unequalSpeeds(&config)
	ours, theirs, err := compare(name, config, traces[conversation].Faster(2), peers)
	return append(rows, against(name+": mean TTFT", meanTTFT, ours, theirs, 0.85), against(name+": mean latency", meanE2E, ours, theirs, 1.05)), err
}
