// Live puts Stoker, smg and vllm-router in turn before the same fleet of mock
// engines, replays the public traces through each as `stoker bench` does, and
// checks Stoker's result against the simulator's.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/stoker-llm/stoker/bench/internal/measure"
	"github.com/stoker-llm/stoker/bench/internal/routers"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/sim"
	"github.com/stoker-llm/stoker/internal/sim/loadgen"
	"github.com/stoker-llm/stoker/internal/sim/mock"
	"github.com/stoker-llm/stoker/internal/sim/report"
	"github.com/stoker-llm/stoker/internal/sim/workload"
)

const engines, cacheTokens, blockSize = 8, 1 << 20, 64

var (
	dir       = flag.String("traces", "", "folder with mooncake-conversation.jsonl and coding-agents.jsonl")
	speedup   = flag.Float64("engine-speedup", 6, "how much faster than real time the engines run; a router's own delays count that many times")
	onlyTrace = flag.String("trace", "", "replay one trace: conversation or agents")
	only      = flag.String("only", strings.Join([]string{routers.Stoker, routers.SMG, routers.VLLMRouter, routers.VLLMRouterKV}, ","), "routers to run")
)

func main() {
	flag.Parse()
	routers.Main(run)
}

func run() error {
	if *dir == "" {
		return errors.New("this part needs the public traces: give TRACES=folder")
	}
	var rows []measure.Row
	for _, c := range []struct {
		name, file string
		speedup    float64
		duration   time.Duration // Of the part that is replayed, in engine time.
	}{{"conversation", "mooncake-conversation.jsonl", 2, 6 * time.Minute}, {"agents", "coding-agents.jsonl", 1, 10 * time.Minute}} {
		if *onlyTrace != "" && *onlyTrace != c.name {
			continue
		}
		requests, err := workload.Open(filepath.Join(*dir, c.file))
		if err != nil {
			return err
		}
		for requests = requests.Faster(c.speedup); requests.Duration() > c.duration; {
			requests = requests[:len(requests)-1]
		}
		result, err := compare(requests, *speedup)
		if err != nil {
			return err
		}
		result.Title = fmt.Sprintf("The first %d requests of the %s trace at speed-up %v", len(requests), c.name, c.speedup)
		if err := result.WriteTable(os.Stdout); err != nil {
			return err
		}
		ours := result.Runs[1]
		for _, other := range append(result.Runs[:1:1], result.Runs[2:]...) {
			rows = append(rows,
				measure.Cost(c.name+": mean TTFT, against "+other.Policy, "ms", measure.Samples{ours.TTFT.Mean}, measure.Samples{other.TTFT.Mean}, 0),
				measure.Rate(c.name+": hit rate, against "+other.Policy, "share", measure.Samples{ours.HitRate}, measure.Samples{other.HitRate}, 0))
		}
	}
	return measure.Report("live", rows)
}

// compare returns the simulator's run, and then each router's.
func compare(requests workload.Trace, speedup float64) (*report.Report, error) {
	simulated, err := sim.Run(context.Background(), sim.Config{
		Policy: "predictive", Workers: engines, CacheTokens: []int{cacheTokens}, BlockSize: blockSize,
		EventLag: sim.DefaultEventLag, PredictedTTL: sim.DefaultPredictedTTL, MaxHold: route.DefaultMaxHold, Objective: report.DefaultObjective,
	}, requests)
	if err != nil {
		return nil, err
	}
	simulated.Policy = "stoker sim"
	result := &report.Report{Runs: []report.Run{simulated}}
	for name := range strings.SplitSeq(*only, ",") {
		fmt.Fprintln(os.Stderr, "replaying through", name)
		r, err := routers.Start(name, engines, mock.Config{BlockSize: blockSize, CacheTokens: cacheTokens, Speedup: speedup, Coalesce: 100 * time.Millisecond})
		if err != nil {
			return nil, err
		}
		replayed, err := loadgen.Run(context.Background(), loadgen.Config{URL: r.URL, Model: routers.Model, EngineSpeedup: speedup, Seed: 1}, requests)
		r.Close()
		if err != nil {
			return nil, err
		}
		run := report.Summarize(name, replayed.Samples, report.DefaultObjective)
		run.Simulated = true
		result.Runs = append(result.Runs, run)
		for _, note := range replayed.Notes() {
			result.Notes = append(result.Notes, name+": "+note)
		}
	}
	return result, nil
}
