// Command policy compares the predictive policy with the peers' in the
// simulator, and times the simulator and a routing decision.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/stoker-llm/stoker/bench/internal/measure"
	"github.com/stoker-llm/stoker/internal/sim/workload"
)

func main() {
	dir := flag.String("traces", "", "folder with mooncake-conversation.jsonl, coding-agents.jsonl and perhaps azure-code.csv; without it, only generated workloads run")
	only := flag.String("only", "", "run one part: "+partNames())
	profile := flag.String("profile", "", "write a CPU profile to this file")
	flag.Parse()
	if err := run(*dir, *only, *profile); err != nil {
		fmt.Fprintln(os.Stderr, "policy:", err)
		os.Exit(1)
	}
}

type part struct {
	name        string
	needsTraces bool
	run         func(traces map[string]workload.Trace) ([]measure.Row, error)
}

var parts = []part{
	{"decision", false, decision}, {"replay", true, replay}, {"workers", true, workersNeeded}, {"headline", true, headline}, {"saturation", false, saturation},
	{"ablation", false, ablation}, {"holding", true, holding}, {"sharing", true, sharing}, {"autoscale", true, autoscale}, {"split", false, split}, {"sweep", false, sweep},
}

func partNames() string {
	var names []string
	for _, p := range parts {
		names = append(names, p.name)
	}
	return strings.Join(names, ", ")
}

func run(dir, only, profile string) error {
	stop, err := measure.Profile(profile)
	if err != nil {
		return err
	}
	defer stop()
	chosen := parts
	if only != "" {
		i := slices.IndexFunc(parts, func(p part) bool { return p.name == only })
		if i < 0 {
			return fmt.Errorf("-only %q is not one of %s", only, partNames())
		}
		chosen = parts[i : i+1]
	}
	traces, err := openTraces(dir)
	if err != nil {
		return err
	}
	var rows []measure.Row
	for _, p := range chosen {
		if p.needsTraces && dir == "" {
			fmt.Fprintf(os.Stderr, "policy: skipping %s, which needs -traces\n", p.name)
			continue
		}
		more, err := p.run(traces)
		if err != nil {
			return err
		}
		rows = append(rows, more...)
	}
	if len(rows) == 0 {
		return errors.New("nothing ran")
	}
	return measure.Report("policy", rows)
}
