package sim

import (
	"math"
	"testing"

	"github.com/stoker-llm/stoker/internal/observe/misses"
	"github.com/stoker-llm/stoker/internal/sim/report"
	"github.com/stoker-llm/stoker/internal/sim/workload"
)

func TestEstimatesAgreeWithLargerCaches(t *testing.T) {
	requests, err := workload.Generate("rag", workload.Params{Requests: 1000, Rate: 4, Scale: 0.25, Seed: 1})
	if err != nil {
		t.Fatal(err)
	}
	simulate := func(factor, history int) report.Run {
		run, err := Run(t.Context(), Config{
			Workers: 2, CacheTokens: []int{factor << 15}, BlockSize: 64, History: history, EventLag: DefaultEventLag, PredictedTTL: DefaultPredictedTTL,
		}, requests)
		if err != nil {
			t.Fatal(err)
		}
		return run
	}
	const tolerance = 0.02
	exact, sampled := simulate(1, misses.Exact).Misses, simulate(1, 1<<14).Misses
	if off := exact.Share(sampled.Evicted - exact.Evicted); off == 0 || math.Abs(off) > tolerance || exact.Share(exact.Evicted) < 5*tolerance {
		t.Errorf("the sample has %+v, and the exact account %+v", sampled.Account, exact.Account)
	}
	for _, e := range sampled.LargerCache {
		if got := simulate(e.Factor, 0).HitRate; math.Abs(got-e.HitRate) > tolerance {
			t.Errorf("%d times the cache hits %.3f, and was estimated at %.3f", e.Factor, got, e.HitRate)
		}
	}
}
