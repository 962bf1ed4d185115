// Command eviction compares learned eviction with LRU, in one pooled cache and
// in a simulated fleet, and measures the pool's own time and memory.
package main

import (
	"context"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/stoker-llm/stoker/bench/internal/measure"
	"github.com/stoker-llm/stoker/internal/sim"
	"github.com/stoker-llm/stoker/internal/sim/workload"
	"github.com/stoker-llm/stoker/internal/store/pool"
)

func main() {
	dir := flag.String("traces", "", "folder with mooncake-conversation.jsonl and coding-agents.jsonl; without it, only generated workloads run")
	flag.Parse()
	if err := run(*dir); err != nil {
		fmt.Fprintln(os.Stderr, "eviction:", err)
		os.Exit(1)
	}
}

func run(dir string) error {
	rows := bookkeeping()
	if dir != "" {
		chats, err := workload.Open(filepath.Join(dir, "mooncake-conversation.jsonl"))
		if err != nil {
			return err
		}
		agents, err := workload.Open(filepath.Join(dir, "coding-agents.jsonl"))
		if err != nil {
			return err
		}
		row, err := fleet(chats)
		if err != nil {
			return err
		}
		conversation := newWorkload("conversation", chats, 512)
		rows = append(rows, row, conversation.compare(4000, 1.6), newWorkload("conversation", chats, 16).compare(128_000, 0.98))
		rows = slices.Concat(rows, conversation.sweep(), newWorkload("coding-agents", agents, 512).sweep())
	}
	var shifting workload.Trace
	for _, name := range workload.Workloads() {
		requests, err := workload.Generate(name, workload.Params{Requests: 4000, Seed: 7})
		if err != nil {
			return err
		}
		if name != "no-reuse" { // Neither rule has a hit there.
			rows = append(rows, newWorkload(name, requests, 256).sweep()...)
		}
		start := shifting.Duration()
		for _, r := range requests {
			r.Arrival += start
			shifting = append(shifting, r)
		}
	}
	return measure.Report("eviction", append(rows, newWorkload("all in turn", shifting, 256).sweep()...))
}

// fleet compares the rules in the host tiers of a simulated fleet.
func fleet(requests workload.Trace) (measure.Row, error) {
	var rates [2]measure.Samples
	for i, eviction := range []pool.Eviction{pool.Learned, pool.LRU} {
		run, err := sim.Run(context.Background(), sim.Config{
			Policy: "predictive", Workers: 4, CacheTokens: []int{262_144}, HostTokens: 524_288, Eviction: eviction, BlockSize: 64,
			EventLag: sim.DefaultEventLag, PredictedTTL: sim.DefaultPredictedTTL,
		}, requests.Faster(0.5))
		if err != nil {
			return measure.Row{}, err
		}
		rates[i] = measure.Samples{100 * run.HitRate}
	}
	return measure.Rate("conversation, simulated fleet with host tiers", "% hit", rates[0], rates[1], 1.15), nil
}
