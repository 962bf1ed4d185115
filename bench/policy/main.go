// Command policy compares the predictive policy with the peers' in the
// simulator, and times the simulator and a routing decision.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/stoker-llm/stoker/bench/internal/measure"
	"github.com/stoker-llm/stoker/internal/sim/workload"
)

// The public traces, by the names that cases use.
const conversation, codingAgents = "conversation", "coding-agents"

var traceFiles = map[string]string{conversation: "mooncake-conversation.jsonl", codingAgents: "coding-agents.jsonl"}

func main() {
	dir := flag.String("traces", "", "folder with mooncake-conversation.jsonl and coding-agents.jsonl; without it, only generated workloads run")
	only := flag.String("only", "", "run one part: decision, replay, headline, holding, sharing, autoscale, split or sweep")
	flag.Parse()
	if err := run(*dir, *only); err != nil {
		fmt.Fprintln(os.Stderr, "policy:", err)
		os.Exit(1)
	}
}

type part struct {
	name        string
	needsTraces bool
	run         func(traces map[string]workload.Trace) ([]measure.Row, error)
}

func run(dir, only string) error {
	parts := []part{{"decision", false, decision}, {"replay", true, replay}, {"headline", true, headline}, {"holding", true, holding}, {"sharing", true, sharing}, {"autoscale", true, autoscale}, {"split", false, split}, {"sweep", false, sweep}}
	if only != "" {
		if parts = slices.DeleteFunc(parts, func(p part) bool { return p.name != only }); len(parts) == 0 {
			return fmt.Errorf("-only %q is not decision, replay, headline, holding, sharing, autoscale, split or sweep", only)
		}
	}
	traces := map[string]workload.Trace{}
	if dir != "" {
		for name, file := range traceFiles {
			var err error
			if traces[name], err = workload.Open(filepath.Join(dir, file)); err != nil {
				return err
			}
		}
	}
	var rows []measure.Row
	for _, p := range parts {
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
