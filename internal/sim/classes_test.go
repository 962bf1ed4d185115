package sim

import (
	"cmp"
	"flag"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/sim/report"
	"github.com/stoker-llm/stoker/internal/sim/workload"
)

var floodTraces = flag.String("flood-traces", "", "also flood larger fleets, and those that serve the public traces in this folder")

// Requests of the second class are known by this id.
const otherID = 1 << 63

// withOthers adds requests of a second class, which share nothing, at a rate.
func withOthers(own workload.Trace, rate float64, prompt, output int) workload.Trace {
	all := slices.Clone(own)
	for i := range int(rate * own.Duration().Seconds()) {
		r := lone(time.Duration(float64(i)/rate*float64(time.Second)), uint64(i), prompt, output)
		r.IDs = append(r.IDs, otherID)
		all = append(all, r)
	}
	slices.SortStableFunc(all, func(a, b workload.Request) int { return cmp.Compare(a.Arrival, b.Arrival) })
	return all
}

func isOther(r *workload.Request) bool { return r.IDs[len(r.IDs)-1] == otherID }

// twoClasses runs a trace whose second class has these terms and this priority, and sums up each class.
// It also returns how many of the second were served a second, until the last request came.
func twoClasses(t *testing.T, config Config, requests workload.Trace, own, other route.Terms, priority int) (ours, others report.Run, beside float64) {
	t.Helper()
	config.Shed, config.Rules = true, route.Rules{Classes: map[string]route.Terms{"own": own, "other": other}}
	config.Classify = func(r *workload.Request) (string, int) {
		if isOther(r) {
			return "other", priority
		}
		return "own", 0
	}
	s, err := newSimulation(config, requests)
	if err != nil {
		t.Fatal(err)
	}
	for !s.done() && s.advance() {
	}
	if !s.done() {
		t.Fatalf("%d requests never ended", len(requests)-s.ended)
	}
	samples := map[bool][]report.Sample{}
	for i, sample := range s.samples {
		samples[isOther(&requests[i])] = append(samples[isOther(&requests[i])], sample)
		if isOther(&requests[i]) && !sample.Failed && sample.Arrival+sample.E2E < requests.Duration() {
			beside += 1 / requests.Duration().Seconds()
		}
	}
	return report.Summarize("", samples[false], config.Objective), report.Summarize("", samples[true], config.Objective), beside
}

func TestAFloodThatWaitsLeavesOthersAlone(t *testing.T) {
	t.Parallel()
	type flood struct {
		name           string
		workers        int
		own            workload.Trace
		rate           float64
		prompt, output int
		change         func(*Config)
	}
	chat := generate(t, "chat", 360, 6)
	floods := []flood{
		{"chat, bound by prefill", 2, chat, 15, 4000, 20, nil},
		{"chat, bound by the batch", 2, chat, 25, 200, 1000, nil},
		{"chat, bound by memory", 2, chat, 10, 2000, 600, func(c *Config) { c.CacheTokens = []int{200_000} }},
		{"chat on two routers", 2, chat, 15, 2000, 200, func(c *Config) { c.Routers, c.RouterLag = 2, time.Millisecond }},
	}
	if *floodTraces != "" {
		floods = append(floods,
			flood{"chat at 25 ms", 8, generate(t, "chat", 2000, 16), 30, 2000, 300, func(c *Config) { c.Objective.ITL, c.StrictITL = 25*time.Millisecond, true }},
			flood{"chat near capacity", 2, generate(t, "chat", 1500, 11), 15, 2000, 200, nil},
			flood{"chat, not streamed", 2, chat, 15, 2000, 200, func(c *Config) { c.NoStream = true }},
			flood{"chat by round-robin", 2, chat, 15, 2000, 200, func(c *Config) { c.Policy = "round-robin" }},
			flood{"chat, split", 4, chat, 30, 2000, 200, func(c *Config) { c.PrefillWorkers, c.Disaggregate = 2, route.SplitAuto }},
			flood{"rag", 8, generate(t, "rag", 1000, 10), 30, 8000, 200, nil},
			flood{"agents", 8, generate(t, "agents", 1200, 4), 13, 16000, 200, nil})
		for _, file := range []string{"mooncake-conversation.jsonl", "coding-agents.jsonl"} {
			own, err := workload.Open(filepath.Join(*floodTraces, file))
			if err != nil {
				t.Fatal(err)
			}
			batch := func(c *Config) { c.BlockSize = 512 }
			floods = append(floods, flood{file, 8, own, 8, 12000, 200, batch}, flood{file + ", short", 8, own, 20, 2000, 200, batch})
		}
	}
	for _, f := range floods {
		config := fleet("predictive", f.workers)
		config.MaxQueue = 1 << 20
		if f.change != nil {
			f.change(&config)
		}
		waits := route.Terms{TTFT: new(time.Duration(0))}
		alone, _, _ := twoClasses(t, config, f.own, route.Terms{}, waits, -50)
		requests := withOthers(f.own, f.rate, f.prompt, f.output)
		own, batch, served := twoClasses(t, config, requests, route.Terms{}, waits, -50)
		t.Logf("%s: goodput %.3f alone and %.3f in the flood, hit rate %.2f and %.2f; the batch had %.2f/s of %.0f, after a median of %.0f s", f.name, alone.Goodput, own.Goodput, alone.HitRate, own.HitRate, served, f.rate, batch.TTFT.P50/1000)
		if own.Goodput < alone.Goodput-0.03 || own.Errors+batch.Errors > alone.Errors {
			t.Errorf("%s: goodput fell from %.3f to %.3f, and %d and %d failed", f.name, alone.Goodput, own.Goodput, own.Errors, batch.Errors)
		}
		if batch.TTFT.P50 < 10_000 || served < f.rate/20 {
			t.Errorf("%s: the batch must be a flood, and must not starve", f.name)
		}
	}
}

func TestAJobWithOnePreambleUsesEveryWorker(t *testing.T) {
	t.Parallel()
	var job workload.Trace
	for i := range 200 {
		job = append(job, workload.Request{
			Arrival:     5 * time.Second * time.Duration(min(i, 1)), // The first leaves the preamble on one worker.
			InputTokens: 17*512 + 1, OutputTokens: 20, TokensPerID: 512, IDs: append(slices.Repeat([]uint64{1}, 16), uint64(i+2), otherID),
		})
	}
	last := func(priority int) float64 {
		_, run, _ := twoClasses(t, fleet("predictive", 4), job, route.Terms{}, route.Terms{TTFT: new(time.Duration(0))}, priority)
		return run.E2E.P99
	}
	if usual, yielding := last(0), last(-50); yielding > 1.5*usual {
		t.Errorf("on an idle fleet it took %.0f ms, and %.0f ms when it did not yield", yielding, usual)
	}
}

// Two workers can serve 15 of these requests a second, and are sent 3 of one class and 21 of another.
// At one priority they share the overload, but the smaller loses far less than its 4 in 10.
func TestEachClassIsRefusedByItsOwnObjective(t *testing.T) {
	t.Parallel()
	var own workload.Trace
	for i := range 120 {
		own = append(own, lone(time.Duration(i)*time.Second/3, uint64(1e6+i), 2000, 100))
	}
	requests, quick := withOthers(own, 21, 2000, 100), route.Terms{TTFT: new(time.Second)}
	within := func(d time.Duration) report.Run {
		ours, others, _ := twoClasses(t, fleet("predictive", 2), requests, quick, route.Terms{TTFT: &d}, 0)
		if ours.Errors > len(own)/8 || ours.TTFT.P90 > 1000 {
			t.Errorf("beside a class with %v, the smaller one lost %d requests, and its p90 is %.0f ms", d, ours.Errors, ours.TTFT.P90)
		}
		return others
	}
	alike, longer, never := within(time.Second), within(10*time.Second), within(0)
	if alike.Errors < 200 || alike.TTFT.P50 > 1000 {
		t.Errorf("with 1s, %d were refused, and the median is %.0f ms", alike.Errors, alike.TTFT.P50)
	}
	if longer.Errors == 0 || longer.Errors >= alike.Errors || longer.TTFT.P50 < 2000 || longer.TTFT.P99 > 10_000 {
		t.Errorf("with 10s, %d were refused, and TTFT is %+v", longer.Errors, longer.TTFT)
	}
	if never.Errors > 0 {
		t.Errorf("%d were refused in a class that waits", never.Errors)
	}
}

func TestAModelsObjectiveIsAsItsFlagsWouldBe(t *testing.T) {
	t.Parallel()
	requests := generate(t, "no-reuse", 600, 20)
	flags, rules := fleet("predictive", 2), fleet("predictive", 2)
	flags.Shed, flags.StrictTTFT, flags.StrictITL, flags.Objective = true, true, true, report.Objective{TTFT: 3 * time.Second, ITL: 50 * time.Millisecond}
	rules.Shed, rules.Rules.Models = true, map[string]route.Terms{modelName: {TTFT: &flags.Objective.TTFT, ITL: &flags.Objective.ITL}}
	want, got := mustRun(t, flags, requests), mustRun(t, rules, requests)
	if want.Refused == 0 || got.Refused != want.Refused || got.TTFT != want.TTFT || got.ITL != want.ITL {
		t.Errorf("by rules %d were refused, with TTFT %+v; by flags %d, with %+v", got.Refused, got.TTFT, want.Refused, want.TTFT)
	}
	rules.Rules.Models = map[string]route.Terms{"another": rules.Rules.Models[modelName]}
	if other := mustRun(t, rules, requests); other.TTFT == want.TTFT {
		t.Error("another model's objective was applied")
	}
}
