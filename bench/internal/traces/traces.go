// Package traces finds the traffic that benchmarks play.
package traces

import (
	"fmt"
	"path/filepath"

	"github.com/stoker-llm/stoker/internal/sim/workload"
)

// Conversation returns Mooncake's conversation trace from a folder, or a generated chat if dir is empty.
func Conversation(dir string) (name string, requests workload.Trace, err error) {
	if dir == "" {
		requests, err = workload.Generate("chat", workload.Params{Requests: 10_000, Seed: 1})
		return "generated chat", requests, err
	}
	paths, _ := filepath.Glob(filepath.Join(dir, "*conversation*.jsonl*")) // A bad pattern matches nothing.
	if len(paths) == 0 {
		return "", nil, fmt.Errorf("%s has no *conversation*.jsonl trace", dir)
	}
	requests, err = workload.Open(paths[0])
	return filepath.Base(paths[0]), requests, err
}
