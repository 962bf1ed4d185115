package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/stoker-llm/stoker/bench/internal/measure"
	"github.com/stoker-llm/stoker/internal/sim/report"
)

const (
	// At three times capacity, keptShare of the peak goodput must be left, and
	// nine refusals in ten must come within quickRefusal.
	keptShare    = 0.9
	quickRefusal = 500 * time.Millisecond
)

// A bottleneck is a workload, and two engines that it runs short of one thing.
// All its requests are alike, so that the router cannot gain by picking cheap ones.
type bottleneck struct {
	name           string
	prompt, output int
	engineFlags    string
	// rates are requests a second, on both sides of the peak.
	rates []float64
}

var bottlenecks = []bottleneck{
	{"prefill", 2000, 100, "", []float64{13, 15, 17}},
	{"decode", 500, 500, "--cache-tokens 40k", []float64{14, 17, 20}},
}

// A trial is the result of one rate.
type trial struct {
	goodput  float64         // Requests a second that met the objective.
	refusals []time.Duration // How long each took, in rising order.
	heap     []float64
}

// overload finds the peak goodput, and then offers three times that. Each trial starts a
// new router, whose prompt cache is small so that its filling is not taken for growth.
func (s site) overload(ctx context.Context, seed uint64, length time.Duration) (rows []measure.Row, err error) {
	var misses []error
	for _, b := range bottlenecks {
		name, peak := "overload, "+b.name, 0.0
		for _, rate := range b.rates {
			t, err := s.try(ctx, b, seed, rate, length)
			if err != nil {
				return rows, err
			}
			peak = max(peak, t.goodput)
			rows = append(rows, figure(fmt.Sprintf("%s: goodput at %v/s", name, rate), "1/s", t.goodput))
		}
		t, err := s.try(ctx, b, seed, 3*peak, length)
		if err != nil {
			return rows, err
		}
		if len(t.refusals) == 0 {
			return rows, fmt.Errorf("%s: nothing was refused at %.0f requests a second", name, 3*peak)
		}
		rows = append(rows, measure.Rate(fmt.Sprintf("%s: goodput at %.0f/s, against the peak", name, 3*peak), "1/s",
			measure.Samples{t.goodput}, measure.Samples{peak}, keptShare))
		percentile := func(p int) time.Duration { return t.refusals[(len(t.refusals)-1)*p/100] }
		for _, p := range []int{50, 90, 99} {
			rows = append(rows, figure(fmt.Sprintf("%s: p%d time to a 429", name, p), "ms", 1000*percentile(p).Seconds()))
		}
		heap, err := flat(name, t.heap)
		rows, misses = append(rows, heap...), append(misses, err)
		if t.goodput < keptShare*peak || percentile(90) > quickRefusal {
			misses = append(misses, fmt.Errorf("%s: goodput is %.1f/s of a peak of %.1f/s, and the p90 of refusals is %v", name, t.goodput, peak, percentile(90)))
		}
	}
	return rows, errors.Join(misses...)
}

// try offers one rate. Any outcome but a whole reply, or a 429 with Retry-After, is an error.
func (s site) try(ctx context.Context, b bottleneck, seed uint64, rate float64, length time.Duration) (t trial, err error) {
	r, err := s.start(ctx, layout{name: "overload", engines: 2, routers: 1, engineFlags: "--coalesce 100ms " + b.engineFlags, routerFlags: "--prompt-cache 1MiB --slo-ttft 2s"})
	if err != nil {
		return t, err
	}
	defer r.close()
	load, stop := context.WithTimeout(ctx, length)
	defer stop()
	heap := make(chan []float64)
	go func() { heap <- r.routers[0].watchHeap(load) }()
	client := newClient()
	defer client.CloseIdleConnections()
	var mu sync.Mutex
	arrivals(load, seed, rate, func(random *rand.Rand, due time.Time) {
		a, failure := question{prompt: words(random.Uint64(), b.prompt), tokens: b.output, chat: true, stream: true}.ask(ctx, client, r.routers[0].address)
		mu.Lock()
		defer mu.Unlock()
		switch refused, ok := errors.AsType[*refusal](failure); {
		case ok && refused.status == http.StatusTooManyRequests && refused.retryAfter != "":
			t.refusals = append(t.refusals, time.Since(due))
		case failure != nil:
			err = failure
		case report.DefaultObjective.Met(report.Sample{TTFT: a.first.Sub(due), E2E: a.last.Sub(due), OutputTokens: b.output}):
			t.goodput += 1 / length.Seconds()
		}
	})
	t.heap = <-heap
	slices.Sort(t.refusals)
	return t, err
}
