// Package loadgen replays a trace against a live OpenAI-compatible endpoint.
package loadgen

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/stoker-llm/stoker/internal/sim/report"
	"github.com/stoker-llm/stoker/internal/sim/workload"
)

const (
	maxInFlight = 10_000 // a request that arrives beyond it fails at once
	maxCauses   = 100    // of failure that are told apart
)

// Config describes a replay. Zero values are defaults; only URL is required.
type Config struct {
	// URL is the endpoint's base, with or without a scheme or /v1.
	URL string
	// Model defaults to the first that the endpoint lists.
	Model  string
	APIKey string
	// Completions uses /v1/completions in place of /v1/chat/completions.
	Completions bool
	// AllowEOS leaves out ignore_eos, which makes engines give the whole output
	// length but which some endpoints refuse.
	AllowEOS bool
	// EngineSpeedup is for mock engines that run that many times too fast. The
	// trace is sent as much faster, and samples are scaled back to engine time.
	EngineSpeedup float64
	// Timeout bounds each request, in wall time: 30 minutes by default.
	Timeout time.Duration
	// Seed picks the prompts' words. By default it is random, so that a replay
	// never finds an earlier one's prompts in a cache.
	Seed uint64
	// Progress is called as each request ends, one call at a time.
	Progress func(ended, failed int)
}

// A Result is the outcome of a replay.
type Result struct {
	Model string
	// Samples has the requests that ended, in order of arrival.
	Samples []report.Sample
	// Unfinished counts those that were in flight or unsent when the context ended.
	Unfinished int
	// Failures counts failed requests by cause.
	Failures map[string]int
	// Unreported counts the replies that did not say how many tokens were cached.
	Unreported int
	// Late counts the requests that were sent over 50 ms of engine time late. The
	// delay is part of their times.
	Late int
}

// Run replays a trace open loop: each request is sent at its arrival time, whether
// or not earlier ones have ended, and is timed from then. When ctx ends, Run
// returns the requests that have ended. An error means that nothing was sent.
func Run(ctx context.Context, config Config, t workload.Trace) (*Result, error) {
	config.EngineSpeedup, config.Timeout = cmp.Or(config.EngineSpeedup, 1), cmp.Or(config.Timeout, 30*time.Minute)
	config.Seed = cmp.Or(config.Seed, rand.Uint64())
	c, err := connect(ctx, config)
	if err != nil {
		return nil, err
	}
	defer c.http.CloseIdleConnections()

	r := replay{Config: config, result: Result{Model: c.model, Failures: map[string]int{}}}
	var requests sync.WaitGroup
	slots, start := make(chan struct{}, maxInFlight), time.Now()
	for i := range t {
		body, due := c.body(&t[i]), start.Add(time.Duration(float64(t[i].Arrival)/config.EngineSpeedup))
		if !sleepUntil(ctx, due) {
			break
		}
		select {
		case slots <- struct{}{}:
			requests.Go(func() {
				defer func() { <-slots }()
				if answer, err := c.send(ctx, body); err == nil || ctx.Err() == nil {
					r.record(&t[i], due, answer, err)
				}
			})
		default:
			r.record(&t[i], due, answer{}, fmt.Errorf("over %d requests in flight", maxInFlight))
		}
	}
	requests.Wait()
	slices.SortStableFunc(r.result.Samples, func(a, b report.Sample) int { return cmp.Compare(a.Arrival, b.Arrival) })
	r.result.Unfinished = len(t) - len(r.result.Samples)
	return &r.result, nil
}

func sleepUntil(ctx context.Context, t time.Time) bool {
	select {
	case <-ctx.Done():
	case <-time.After(time.Until(t)):
	}
	return ctx.Err() == nil
}

type replay struct {
	Config
	mu     sync.Mutex
	result Result
	failed int
}

func (r *replay) record(request *workload.Request, due time.Time, a answer, err error) {
	since := func(t time.Time) time.Duration { return time.Duration(float64(t.Sub(due)) * r.EngineSpeedup) }
	sample := report.Sample{Arrival: request.Arrival, Failed: err != nil}
	r.mu.Lock()
	defer r.mu.Unlock()
	if err != nil {
		cause := err.Error()
		if r.result.Failures[cause] == 0 && len(r.result.Failures) >= maxCauses {
			cause = "other causes"
		}
		r.result.Failures[cause]++
		r.failed++
	} else {
		sample.TTFT, sample.E2E = since(a.first), since(a.last)
		sample.PromptTokens, sample.OutputTokens = cmp.Or(a.promptTokens, request.InputTokens), cmp.Or(a.outputTokens, a.chunks)
		sample.CachedTokens = a.cachedTokens
		if !a.reportsCache {
			r.result.Unreported++
		}
		if since(a.sent) > 50*time.Millisecond {
			r.result.Late++
		}
	}
	r.result.Samples = append(r.result.Samples, sample)
	if r.Progress != nil {
		r.Progress(len(r.result.Samples), r.failed)
	}
}

// Notes returns a sentence for each thing that a reader of the figures should know.
func (r *Result) Notes() (notes []string) {
	if r.Unfinished > 0 {
		notes = append(notes, fmt.Sprintf("Stopped early: %d requests that had not ended are left out, so the times are too good.", r.Unfinished))
	}
	for _, cause := range r.Causes()[:min(len(r.Failures), 3)] {
		notes = append(notes, fmt.Sprintf("%d failed: %s", r.Failures[cause], cause))
	}
	if r.Unreported > 0 {
		notes = append(notes, fmt.Sprintf(
			"%d replies had no cached_tokens and count as misses. vLLM reports it with --enable-prompt-tokens-details, SGLang with --enable-cache-report.", r.Unreported))
	}
	if r.Late*100 > len(r.Samples) {
		notes = append(notes, fmt.Sprintf("%d requests were sent over 50 ms late, which counts in their times: this machine could not keep up.", r.Late))
	}
	return notes
}

// Causes returns the keys of Failures, most frequent first.
func (r *Result) Causes() []string {
	return slices.SortedFunc(maps.Keys(r.Failures), func(a, b string) int {
		return cmp.Or(r.Failures[b]-r.Failures[a], cmp.Compare(a, b))
	})
}
