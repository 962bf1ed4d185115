// Misses checks the router's sampled miss account against the simulator's exact
// one, and its estimates for larger caches against runs with those caches.
//
// It replays each trace through stoker serve before stoker mock, with stoker
// bench. Generated workloads go through the simulator with a router's history.
package main

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"math"
	"os"
	"path/filepath"

	"github.com/stoker-llm/stoker/bench/internal/measure"
	"github.com/stoker-llm/stoker/internal/observe/misses"
	"github.com/stoker-llm/stoker/internal/sim"
	"github.com/stoker-llm/stoker/internal/sim/report"
	"github.com/stoker-llm/stoker/internal/sim/workload"
)

const (
	workers, blockSize = 8, 64
	// tolerance is the error allowed, in points.
	tolerance = 2
	// Generated workloads are short, so they need smaller caches to have evictions.
	generatedRequests, generatedCache = 6000, 1 << 18
)

var (
	dir           = flag.String("traces", "", "folder with mooncake-conversation.jsonl and coding-agents.jsonl")
	file          = flag.String("trace", "", "check only the trace in this file")
	cacheTokens   = flag.Int("cache-tokens", 1<<20, "each worker's cache, for traces")
	live          = flag.Bool("live", true, "replay traces through real processes; if false, simulate them too")
	engineSpeedup = flag.Float64("engine-speedup", 10, "how much faster than real time the engines run")
)

func main() {
	flag.Parse()
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run() error {
	paths, generated := []string{*file}, []string(nil)
	if *file == "" {
		paths, generated = nil, workload.Workloads()
		if *dir != "" {
			paths = []string{filepath.Join(*dir, "mooncake-conversation.jsonl"), filepath.Join(*dir, "coding-agents.jsonl")}
		}
	}
	var rows []measure.Row
	for _, path := range paths {
		requests, err := workload.Open(path)
		if err != nil {
			return err
		}
		c := check{name: filepath.Base(path), requests: requests, cache: *cacheTokens}
		if *live {
			c.path = path
		}
		if rows, err = c.appendRows(rows); err != nil {
			return err
		}
	}
	for _, name := range generated {
		requests, err := workload.Generate(name, workload.Params{Requests: generatedRequests, Seed: 1})
		if err != nil {
			return err
		}
		c := check{name: "generated " + name, requests: requests, cache: cmp.Or(map[string]int{"agents": 2 * generatedCache}[name], generatedCache)}
		if rows, err = c.appendRows(rows); err != nil {
			return err
		}
	}
	return measure.Report("misses", rows)
}

// A check is one workload. It is replayed live if it has a path.
type check struct {
	name, path string
	requests   workload.Trace
	cache      int
}

func (c check) simulate(factor, history int) (report.Run, error) {
	return sim.Run(context.Background(), sim.Config{
		Workers: workers, CacheTokens: []int{factor * c.cache}, BlockSize: blockSize, History: history,
		EventLag: sim.DefaultEventLag, PredictedTTL: sim.DefaultPredictedTTL,
	}, c.requests)
}

// sampled returns the account that a router keeps, and how it was got.
func (c check) sampled() (_ *misses.Summary, how string, err error) {
	if c.path != "" {
		summary, err := replay(c.path, c.cache)
		return summary, "live", err
	}
	run, err := c.simulate(1, misses.Live)
	return run.Misses, "simulated", err
}

// appendRows prints each figure beside its exact value, and appends the worst errors.
func (c check) appendRows(rows []measure.Row) ([]measure.Row, error) {
	ours, how, err := c.sampled()
	if err != nil {
		return nil, err
	}
	exact, err := c.simulate(1, misses.Exact)
	if err != nil {
		return nil, err
	}
	fmt.Printf("%s, %d workers of %d tokens\n  %-16s %9s %9s\n", c.name, workers, c.cache, "", how, "exact")
	compare := func(name string, got, want float64) (points float64) {
		fmt.Printf("  %-16s %8.1f%% %8.1f%%\n", name, 100*got, 100*want)
		return 100 * math.Abs(got-want)
	}
	var account, larger float64
	for i, want := range exact.Misses.Parts() {
		account = max(account, compare(want.Label(), ours.Share(ours.Parts()[i].Tokens), exact.Misses.Share(want.Tokens)))
	}
	for _, e := range ours.LargerCache {
		run, err := c.simulate(e.Factor, 0)
		if err != nil {
			return nil, err
		}
		larger = max(larger, compare(fmt.Sprintf("hit at %dx cache", e.Factor), e.HitRate, run.HitRate))
	}
	row := func(what string, points float64) measure.Row {
		const least = 0.01 // A ratio needs an error above zero.
		return measure.Cost(fmt.Sprintf("%s, %s: worst error of %s", c.name, how, what), "points", measure.Samples{max(points, least)}, measure.Samples{tolerance}, 1)
	}
	return append(rows, row("the account", account), row("the estimates", larger)), nil
}
