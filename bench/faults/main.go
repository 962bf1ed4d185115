// Faults runs real stoker processes through dying, hung and failing engines, rolling restarts, overload
// and a long soak. It fails if a request is lost or wrong, if goodput collapses, or if anything leaks.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/stoker-llm/stoker/bench/internal/measure"
)

const allRuns = "chaos,chaos-agents,chaos-split,chaos-both,chaos-push,chaos-sglang,rollout,rollout-agents,overload,soak"

var (
	binary   = flag.String("stoker", filepath.Join("bin", "stoker"), "the binary to run")
	only     = flag.String("only", allRuns, "the runs to make")
	seed     = flag.Uint64("seed", 1, "seed of the requests and the faults")
	requests = flag.Int("requests", 100_000, "least number of requests in each chaos run, or five times that of a disaggregated one")
	streams  = flag.Int("streams", 10_000, "least number of streams in each rollout")
	trialFor = flag.Duration("trial", 2*time.Minute, "length of each of the overload run's eight trials")
	soakFor  = flag.Duration("soak", 20*time.Minute, "length of the soak")
	_        = flag.String("traces", "", "unused")
)

func main() {
	flag.Parse()
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run() error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if err := os.MkdirAll(filepath.Join("bench", "out"), 0o755); err != nil {
		return err
	}
	logs, err := os.MkdirTemp(filepath.Join("bench", "out"), "faults-")
	if err != nil {
		return err
	}
	s := site{binary: *binary, logs: logs}
	var all []measure.Row
	var misses []error
	for name := range strings.SplitSeq(*only, ",") {
		fmt.Fprintf(os.Stderr, "running %s, with logs in %s\n", name, logs)
		var rows []measure.Row
		switch name {
		case "chaos", "chaos-agents":
			rows, err = (&chaos{site: s, seed: *seed, requests: *requests, clients: 64, faults: faults, longestFault: 30 * time.Second, viaAgents: name != "chaos"}).run(ctx)
		case "chaos-split", "chaos-both", "chaos-push", "chaos-sglang":
			rows, err = (&chaos{site: s, seed: *seed, requests: *requests / 5, clients: 64, faults: faults, longestFault: 30 * time.Second, split: splits[name]}).run(ctx)
		case "rollout", "rollout-agents":
			rows, err = (&rollout{site: s, seed: *seed, streams: *streams, clients: 192, movedShare: 0.1, viaAgents: name != "rollout"}).run(ctx)
		case "overload":
			rows, err = s.overload(ctx, *seed, *trialFor)
		case "soak":
			rows, err = s.soak(ctx, *seed, *soakFor)
		default:
			return fmt.Errorf("there is no run %q: choose from %s", name, allRuns)
		}
		all, misses = append(all, rows...), append(misses, err)
	}
	return errors.Join(append(misses, measure.Report("faults", all))...)
}

func figure[T int | int64 | float64](name, unit string, value T) measure.Row {
	return measure.Alone(name, unit, measure.Samples{float64(value)})
}
