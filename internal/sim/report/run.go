// Package report sums up the requests of a simulated or live run, and presents
// runs as a table, as JSON and as an HTML page.
package report

import (
	"math"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/observe/misses"
)

// A Sample is the outcome of one request.
type Sample struct {
	// Arrival counts from the start of the run.
	Arrival time.Duration
	// TTFT and E2E count from Arrival to the first token and to the last.
	TTFT, E2E                                time.Duration
	PromptTokens, CachedTokens, OutputTokens int
	// Failed marks a request that was refused or broke off. Only its Arrival counts.
	Failed bool
	// Split says that one worker computed its prompt and another decoded.
	Split bool
}

// ITL returns the mean time between tokens, or 0 for a single token.
func (s Sample) ITL() time.Duration {
	if s.OutputTokens < 2 {
		return 0
	}
	return (s.E2E - s.TTFT) / time.Duration(s.OutputTokens-1)
}

// An Objective is what a request must meet to count towards goodput. Embedded
// in a command, it gives the flags --slo-ttft and --slo-itl.
type Objective struct {
	TTFT time.Duration `name:"slo-ttft" default:"2s" help:"Objective for the time to first token."`
	ITL  time.Duration `name:"slo-itl" default:"100ms" help:"Objective for a request's mean time between tokens."`
}

// DefaultObjective equals the flags' defaults.
var DefaultObjective = Objective{TTFT: 2 * time.Second, ITL: 100 * time.Millisecond}

// Met reports whether a request succeeded inside the objective.
func (o Objective) Met(s Sample) bool {
	return !s.Failed && s.TTFT <= o.TTFT && s.ITL() <= o.ITL
}

// Latency describes times in milliseconds. Percentiles are by nearest rank.
type Latency struct {
	Mean float64 `json:"mean"`
	P50  float64 `json:"p50"`
	P90  float64 `json:"p90"`
	P99  float64 `json:"p99"`
}

// A Run sums up one policy on one workload. Latencies and the hit rate cover the
// requests that succeeded; goodput is a share of all of them.
type Run struct {
	Policy   string  `json:"policy"`
	Requests int     `json:"requests"`
	Errors   int     `json:"errors"`
	HitRate  float64 `json:"hit_rate"`
	TTFT     Latency `json:"ttft_ms"`
	E2E      Latency `json:"e2e_ms"`
	ITL      Latency `json:"itl_ms"`
	Goodput  float64 `json:"goodput"`
	// Rate is the offered load in requests a second, or 0 if all came at once.
	Rate float64 `json:"requests_per_s"`
	// TurnsPerHour is the requests that were served, over the time until the last of them ended.
	TurnsPerHour float64 `json:"turns_per_hour"`
	// WorkerHours sums the time for which each worker was there, starting and draining too. Only a simulation knows it.
	WorkerHours float64 `json:"worker_hours,omitzero"`
	// Refused counts those of Errors that got 429. WouldRefuse is what it would have been with
	// a live router's overload control, in a run without that. Only a simulation knows them.
	Refused     int `json:"refused,omitzero"`
	WouldRefuse int `json:"would_refuse,omitzero"`
	// Split counts the served requests that were disaggregated, and Unpaired the handovers that were given up. Only a simulation knows them.
	Unpaired int `json:"unpaired,omitzero"`
	Split    int `json:"split,omitzero"`
	// Autoscale is the rule that sized a simulated fleet, and Sizes has each size that it set.
	Autoscale string `json:"autoscale,omitzero"`
	Sizes     []Size `json:"sizes,omitzero"`
	// Replaced counts the workers that a simulated roll had replaced by the end.
	Replaced int `json:"-"`
	// Workers is a simulated fleet's size at the start, and TooLong counts those of Errors that were longer than any worker takes.
	Workers int `json:"-"`
	TooLong int `json:"-"`
	// Simulated is for the caller to set when the engines were not real ones.
	Simulated bool `json:"simulated"`
	// Misses is for the caller to set when it has the router's miss account.
	Misses *misses.Summary `json:"misses,omitempty"`

	objective Objective
	samples   []Sample
}

// A Size is a fleet's from some second of a run on. It has the workers that are starting, and not those that drain.
type Size struct {
	Seconds float64 `json:"seconds"`
	Workers int     `json:"workers"`
}

// Name returns the policy, with the rule for scaling if there is one.
func (run *Run) Name() string {
	if run.Autoscale != "" {
		return run.Policy + " scaled by " + run.Autoscale
	}
	return run.Policy
}

// Delayed counts the requests whose first token came over so long after their arrival, or
// whose whole reply took that much longer than the objective's time between tokens allows.
func (run *Run) Delayed(by time.Duration) (n int) {
	for _, s := range run.samples {
		if s.Failed || s.TTFT > by || s.E2E > by+time.Duration(s.OutputTokens)*run.objective.ITL {
			n++
		}
	}
	return n
}

// Summarize returns the run that these samples, in any order, make up. The run
// keeps the slice for its plots.
func Summarize(policy string, samples []Sample, objective Objective) Run {
	run := Run{Policy: policy, Requests: len(samples), objective: objective, samples: samples}
	var prompt, cached, good int
	var ttft, e2e, itl []time.Duration
	first, last, end := time.Duration(math.MaxInt64), time.Duration(0), time.Duration(0)
	for _, s := range samples {
		first, last = min(first, s.Arrival), max(last, s.Arrival)
		if s.Failed {
			run.Errors++
			continue
		}
		end = max(end, s.Arrival+s.E2E)
		prompt, cached = prompt+s.PromptTokens, cached+s.CachedTokens
		ttft, e2e = append(ttft, s.TTFT), append(e2e, s.E2E)
		if s.OutputTokens > 1 {
			itl = append(itl, s.ITL())
		}
		if s.Split {
			run.Split++
		}
		if objective.Met(s) {
			good++
		}
	}
	run.HitRate, run.Goodput = share(cached, prompt), share(good, len(samples))
	run.TTFT, run.E2E, run.ITL = latency(ttft), latency(e2e), latency(itl)
	if end > first {
		run.TurnsPerHour = float64(len(e2e)) / (end - first).Hours()
	}
	if last > first {
		run.Rate = float64(len(samples)-1) / (last - first).Seconds()
	}
	return run
}

func share(part, whole int) float64 { return float64(part) / float64(max(whole, 1)) }

func millis(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }

func latency(times []time.Duration) Latency {
	if len(times) == 0 {
		return Latency{}
	}
	slices.Sort(times)
	sum := 0.0
	for _, t := range times {
		sum += millis(t)
	}
	percentile := func(p int) float64 { return millis(times[(len(times)*p+99)/100-1]) }
	return Latency{sum / float64(len(times)), percentile(50), percentile(90), percentile(99)}
}
