package main

import (
	"errors"
	"io/fs"
	"path/filepath"

	"github.com/stoker-llm/stoker/internal/sim/workload"
)

// The public traces, by the names that cases use, and one workload that is generated here.
const (
	conversation, codingAgents, azureCode = "conversation", "coding-agents", "azure-code"

	shortPrompts = "short-prompts"
)

var traceFiles = map[string]string{conversation: "mooncake-conversation.jsonl", codingAgents: "coding-agents.jsonl", azureCode: "azure-code.csv"}

// openTraces reads the traces in a folder, which need not have Azure's.
func openTraces(dir string) (map[string]workload.Trace, error) {
	traces := map[string]workload.Trace{}
	if dir == "" {
		return traces, nil
	}
	for name, file := range traceFiles {
		trace, err := workload.Open(filepath.Join(dir, file))
		if err == nil {
			traces[name] = trace
		} else if name != azureCode || !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
	}
	return traces, nil
}

// load returns a trace, or generates a workload. The short prompts take only the seed of params.
func load(traces map[string]workload.Trace, source string, params workload.Params) (workload.Trace, error) {
	if trace := traces[source]; trace != nil {
		return trace, nil
	}
	if source != shortPrompts {
		return workload.Generate(source, params)
	}
	// About 1,200 tokens in and 200 out, with no reuse, at a rate whose peak nearly saturates eight reference workers.
	trace, err := workload.Generate("no-reuse", workload.Params{Requests: 12_000, Rate: 80, Scale: 0.25, Seed: params.Seed})
	for i := range trace {
		trace[i].OutputTokens = trace[i].OutputTokens * 16 / 5
	}
	return trace.Bent(func(x float64) float64 { return 1 + 2*x*(1-x) }), err
}
