package sim

import (
	"context"
	"errors"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/sim/report"
	"github.com/stoker-llm/stoker/internal/sim/workload"
)

func fleet(policy string, workers int) Config {
	return Config{
		Policy: policy, Workers: workers, BlockSize: 256, Seed: 1,
		EventLag: DefaultEventLag, PredictedTTL: DefaultPredictedTTL, MaxHold: route.DefaultMaxHold, Objective: report.DefaultObjective,
	}
}

func generate(t *testing.T, name string, requests int, rate float64) workload.Trace {
	t.Helper()
	generated, err := workload.Generate(name, workload.Params{Requests: requests, Rate: rate, Seed: 7})
	if err != nil {
		t.Fatal(err)
	}
	return generated
}

func mustRun(t *testing.T, config Config, requests workload.Trace) report.Run {
	t.Helper()
	run, err := Run(t.Context(), config, requests)
	if err != nil {
		t.Fatal(err)
	}
	return run
}

func lone(arrival time.Duration, id uint64, input, output int) workload.Request {
	return workload.Request{Arrival: arrival, InputTokens: input, OutputTokens: output, IDs: []uint64{id}, TokensPerID: input}
}

func TestTimesFollowTheProfile(t *testing.T) {
	run := mustRun(t, fleet("predictive", 1), workload.Trace{lone(0, 1, 1000, 2), lone(1000*time.Hour, 1, 1000, 2)})
	const hops, decode = 1, 6 + 0.05 + 1001*4e-5
	cold, warm := hops+6+1000*(0.05+500e-6), hops+6+232*(0.05+884e-6)
	for name, pair := range map[string][2]float64{
		"the cold TTFT": {run.TTFT.P99, cold}, "the warm TTFT": {run.TTFT.P50, warm},
		"the cold latency": {run.E2E.P99, cold + decode}, "the hit rate": {run.HitRate, 768.0 / 2000},
	} {
		if math.Abs(pair[0]-pair[1]) > 1e-3 {
			t.Errorf("%s is %v, want %v", name, pair[0], pair[1])
		}
	}
}

func TestTTFTIncludesTheWaitInTheRouter(t *testing.T) {
	run := mustRun(t, fleet("predictive", 1), workload.Trace{lone(0, 1, 8000, 1), lone(0, 2, 8000, 1)})
	if run.TTFT.P99 < 1.99*run.TTFT.P50 {
		t.Errorf("the second of two equal requests took %v ms, and the first %v", run.TTFT.P99, run.TTFT.P50)
	}
}

func TestOneSeedGivesOneResult(t *testing.T) {
	requests := generate(t, "chat", 300, 40)
	for _, policy := range route.Policies() {
		a, b := mustRun(t, fleet(policy, 4), requests), mustRun(t, fleet(policy, 4), requests)
		if a.TTFT != b.TTFT || a.E2E != b.E2E || a.HitRate != b.HitRate || a.Errors != 0 || !a.Simulated {
			t.Errorf("%s gave %+v and then %+v, with %d errors", policy, a.TTFT, b.TTFT, a.Errors)
		}
	}
	other := fleet("random", 4)
	other.Seed++
	if mustRun(t, other, requests).TTFT == mustRun(t, fleet("random", 4), requests).TTFT {
		t.Error("the seed changes nothing")
	}
}

// Replies that outlast all the first tokens can be made longer, by different
// amounts, without the router being able to tell.
func TestPolicyCannotSeeOutputLengths(t *testing.T) {
	requests := generate(t, "rag", 60, 20)
	var results []report.Latency
	for _, spread := range []int{0, 97} {
		for i := range requests {
			requests[i].OutputTokens = 2000 + i*spread%1000
		}
		results = append(results, mustRun(t, fleet("predictive", 4), requests).TTFT)
	}
	if results[0] != results[1] {
		t.Errorf("TTFT went from %+v to %+v", results[0], results[1])
	}
}

func TestPredictionCoversEventLag(t *testing.T) {
	requests := generate(t, "chat", 300, 40)
	config := fleet("predictive", 4)
	prompt := mustRun(t, config, requests).HitRate
	config.EventLag = 4 * time.Second
	late := mustRun(t, config, requests).HitRate
	config.PredictedTTL = 0
	blind := mustRun(t, config, requests).HitRate
	if late < 0.97*prompt || blind > 0.8*prompt {
		t.Errorf("hit rates: %.3f with prompt events, %.3f with late ones, %.3f with no prediction either", prompt, late, blind)
	}
}

func TestPredictiveKeepsUpWithEveryBaseline(t *testing.T) {
	for name, c := range map[string]struct {
		workload string
		rate     float64
		edit     func(*Config)
		share    float64 // Of the best baseline's mean TTFT.
	}{
		"agents":         {"agents", 3, func(*Config) {}, 1},
		"a hot prefix":   {"hot-prefix", 20, func(*Config) {}, 1.1},
		"overload":       {"no-reuse", 18, func(*Config) {}, 0.9},
		"unequal speeds": {"rag", 5, func(c *Config) { c.Speeds = []float64{1.5, 0.5} }, 0.9},
		"slow engines":   {"agents", 0.3, func(c *Config) { c.Speeds = []float64{0.1} }, 1},
		"no signals":     {"agents", 3, func(c *Config) { c.NoEvents, c.NoStream = true, true }, 1},
	} {
		requests, config := generate(t, c.workload, 400, c.rate), fleet("predictive", 4)
		config.BlockSize = 1024 // Smaller blocks only take longer.
		c.edit(&config)
		ours := mustRun(t, config, requests)
		for _, config.Policy = range []string{"dynamo", "llm-d", "sglang", "lmetric"} {
			if theirs := mustRun(t, config, requests); ours.Errors > 0 || ours.TTFT.Mean > c.share*theirs.TTFT.Mean {
				t.Errorf("%s: %.0f ms with %d errors, against %.0f ms for %s", name, ours.TTFT.Mean, ours.Errors, theirs.TTFT.Mean, config.Policy)
			}
		}
	}
}

func TestRequestLargerThanTheCacheIsAnError(t *testing.T) {
	config := fleet("predictive", 2)
	config.CacheTokens = []int{2048}
	run := mustRun(t, config, workload.Trace{lone(0, 1, 4000, 1), lone(0, 2, 2000, 100), lone(0, 3, 1000, 1)})
	if run.Errors != 2 || math.Abs(run.Goodput-1.0/3) > 1e-3 {
		t.Errorf("%d errors, goodput %v", run.Errors, run.Goodput)
	}
}

func TestRequestAvoidsACacheThatIsTooSmall(t *testing.T) {
	config := fleet("round-robin", 2)
	config.CacheTokens = []int{2048, 1 << 20}
	if run := mustRun(t, config, workload.Trace{lone(0, 1, 4000, 1), lone(0, 2, 4000, 1)}); run.Errors != 0 {
		t.Errorf("%d errors", run.Errors)
	}
}

func TestBadConfigNamesTheCause(t *testing.T) {
	for want, edit := range map[string]func(*Config){
		"workers, not 0": func(c *Config) { c.Workers = 0 },
		"block size":     func(c *Config) { c.BlockSize = 0 },
		"event lag":      func(c *Config) { c.EventLag = -1 },
		"not NaN":        func(c *Config) { c.Speeds = []float64{1, math.NaN()} },
		"in all":         func(c *Config) { c.CacheTokens = []int{1 << 40} },
		"5 tokens":       func(c *Config) { c.CacheTokens = []int{5} },
		`"best"`:         func(c *Config) { c.Policy = "best" },
	} {
		config := fleet("predictive", 2)
		edit(&config)
		if _, err := Run(t.Context(), config, nil); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %s", err, want)
		}
	}
}

func TestRunStopsWhenCancelled(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := Run(ctx, fleet("predictive", 1), generate(t, "chat", 10, 1)); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}

func TestHighestRate(t *testing.T) {
	requests, config := generate(t, "no-reuse", 200, 1), fleet("least-loaded", 2)
	s, err := HighestRate(t.Context(), config, requests, 0.9)
	if err != nil || !s.Found || s.AtLimit || math.Abs(s.Rate/requests.Rate()/s.Speedup-1) > 0.01 {
		t.Fatalf("got %+v, %v", s, err)
	}
	at, above := mustRun(t, config, requests.Faster(s.Speedup)), mustRun(t, config, requests.Faster(1.2*s.Speedup))
	if at.Goodput < 0.9 || above.Goodput >= 0.9 {
		t.Errorf("goodput is %v at the answer and %v above it", at.Goodput, above.Goodput)
	}
	if s, _ := HighestRate(t.Context(), config, requests[:2], 0.9); !s.AtLimit {
		t.Errorf("two requests filled the fleet at speed-up %v", s.Speedup)
	}
	if _, err := HighestRate(t.Context(), config, requests[:1], 0.9); err == nil {
		t.Error("one request has a rate")
	}
}

func TestFewestWorkers(t *testing.T) {
	requests := generate(t, "no-reuse", 200, 20)
	var answers []int
	for _, start := range []int{1, 20} {
		s, err := FewestWorkers(t.Context(), fleet("least-loaded", start), requests, 0.9)
		if err != nil || !s.Found {
			t.Fatalf("got %+v, %v", s, err)
		}
		answers = append(answers, s.Workers)
	}
	n := slices.Min(answers)
	if at, below := mustRun(t, fleet("least-loaded", n), requests), mustRun(t, fleet("least-loaded", n-1), requests); at.Goodput < 0.9 || below.Goodput >= 0.9 || slices.Max(answers) != n {
		t.Errorf("answers %v: goodput is %v, and %v with one fewer", answers, at.Goodput, below.Goodput)
	}

	config := fleet("least-loaded", 1)
	config.Objective.TTFT = time.Millisecond
	if s, err := FewestWorkers(t.Context(), config, requests[:10], 0.9); err != nil || s.Found || s.Workers != 10 {
		t.Errorf("an impossible objective gave %+v, %v", s, err)
	}
	if _, err := FewestWorkers(t.Context(), config, requests, 90); err == nil {
		t.Error("a goodput of 90 was accepted")
	}
}
