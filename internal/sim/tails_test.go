package sim

import (
	"testing"

	"github.com/stoker-llm/stoker/internal/sim/report"
	"github.com/stoker-llm/stoker/internal/sim/workload"
)

func keepsUp(t *testing.T, config Config, requests workload.Trace, figure func(report.Run) float64, share float64) {
	t.Helper()
	config.BlockSize = 1024 // Smaller blocks only take longer.
	ours := figure(mustRun(t, config, requests))
	for _, config.Policy = range []string{"lmetric", "least-loaded"} {
		if theirs := figure(mustRun(t, config, requests)); ours > share*theirs {
			t.Errorf("got %.0f ms, and %s %.0f", ours, config.Policy, theirs)
		}
	}
}

func TestSlowWorkersTakeTheirShareOfReplies(t *testing.T) {
	requests, err := workload.Generate("no-reuse", workload.Params{Requests: 1200, Rate: 3.4, Scale: 2.5, Seed: 7})
	if err != nil {
		t.Fatal(err)
	}
	config := fleet("predictive", 6)
	config.Speeds = []float64{1, 1, 0.4}
	keepsUp(t, config, requests, func(r report.Run) float64 { return r.E2E.Mean }, 1.05)
}

func TestShortPromptsKeepTheirTailNearSaturation(t *testing.T) {
	requests, err := workload.Generate("no-reuse", workload.Params{Requests: 4000, Rate: 47, Scale: 0.25, Seed: 7})
	if err != nil {
		t.Fatal(err)
	}
	for i := range requests {
		requests[i].OutputTokens *= 3
	}
	keepsUp(t, fleet("predictive", 4), requests, func(r report.Run) float64 { return r.TTFT.P99 }, 1.1)
}

// The queue must gain by letting short prompts pass, and at the very limit must not leave engines steps without prefill.
func TestTheQueuePaysWhereRepliesAreShort(t *testing.T) {
	for rate, share := range map[float64]float64{58: 0.92, 62: 1.2} {
		requests, err := workload.Generate("no-reuse", workload.Params{Requests: 3000, Rate: rate, Scale: 0.25, Seed: 7})
		if err != nil {
			t.Fatal(err)
		}
		for i := range requests {
			requests[i].OutputTokens = requests[i].OutputTokens/4 + 1
		}
		keepsUp(t, fleet("predictive", 4), requests, func(r report.Run) float64 { return r.TTFT.Mean }, share)
	}
}
