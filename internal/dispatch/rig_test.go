package dispatch

import (
	"errors"
	"fmt"
	"log/slog"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/route"
)

var (
	space    = route.Space{Model: "m", BlockSize: 16}
	errCause = errors.New("the cause")
	// light is a request that never waits for a slot.
	light = route.Request{Model: "m", Light: true}
)

// A rig is a real router, with workers that only note what they are told.
type rig struct {
	*Dispatcher
	t       *testing.T
	now     time.Time
	router  *route.Router
	workers map[string]*fakeWorker
	counts  map[string]int // Of the meter.
	reports int
	expects bool
}

type fakeWorker struct {
	*route.Worker
	life                                          Life
	heard, succeeded, missed, failed, unreachable int
}

func (w *fakeWorker) Heard(time.Time)              { w.heard++ }
func (w *fakeWorker) Succeeded(time.Time)          { w.succeeded++ }
func (w *fakeWorker) Missed(time.Time, uint32)     { w.missed++ }
func (w *fakeWorker) Failed(time.Time, error)      { w.failed++ }
func (w *fakeWorker) Unreachable(time.Time, error) { w.unreachable++ }

func (r *rig) Roomiest(string) string         { return fmt.Sprint("w", len(r.workers)-1) }
func (r *rig) Expects(time.Time, string) bool { return r.expects }
func (r *rig) FirstToken(time.Duration)       { r.counts["first token"]++ }
func (r *rig) Retried(reason string)          { r.counts[reason]++ }
func (r *rig) RetryRefused()                  { r.counts["refused"]++ }
func (r *rig) Migrated(continued bool)        { r.counts[fmt.Sprint("continued ", continued)]++ }

// newRig has workers of one slot each. The test fails if it leaves a request on any.
func newRig(t *testing.T, workers int, limits Limits) *rig {
	return newRigWith(t, route.Config{}, workers, limits)
}

func (r *rig) add(config route.WorkerConfig) {
	w := &fakeWorker{life: Life{ID: config.ID, Ready: true}}
	config.Models, config.Space, config.Owner = []string{"m"}, space, w
	var err error
	w.Worker, err = r.router.Add(config)
	if err != nil {
		r.t.Fatal(err)
	}
	w.SetRoutable(true)
	r.workers[config.ID] = w
}

func newRigWith(t *testing.T, config route.Config, workers int, limits Limits) *rig {
	router, err := route.New(config)
	if err != nil {
		t.Fatal(err)
	}
	r := &rig{t: t, now: time.Unix(1000, 0), router: router, workers: map[string]*fakeWorker{}, counts: map[string]int{}}
	for i := range workers {
		r.add(route.WorkerConfig{ID: fmt.Sprint("w", i), Slots: 1, MaxContext: 1000 + i})
	}
	r.Dispatcher = New(Config{
		Router: router, Catalog: r, Lives: r.lives, Limits: limits, Meter: r, Log: slog.New(slog.DiscardHandler), Observers: []func(*Report){func(*Report) { r.reports++ }},
	})
	t.Cleanup(func() {
		if held := r.held(); held != 0 || r.budget.running+r.budget.untried.Len()+len(r.watch.running) != 0 {
			t.Errorf("%d requests are left in the router, and %d in the budget", held, r.budget.running)
		}
	})
	return r
}

func (r *rig) lives(string) (lives []Life) {
	for _, w := range r.workers {
		lives = append(lives, w.life)
	}
	return lives
}

func (r *rig) held() int {
	held := r.router.Stats().Queued
	for _, w := range r.workers {
		held += w.Status().InFlight
	}
	return held
}

func prompt(tokens int) *route.Request {
	return &route.Request{Model: "m", Stream: true, Prompts: []route.Prompt{{Space: space, Tokens: tokens, Counted: true}}}
}

func (r *rig) begin(req *route.Request) *Call {
	call := r.Begin(r.now, "id", "route")
	call.Describe(req)
	return call
}

func (r *rig) reserve(call *Call) *Attempt {
	r.t.Helper()
	attempt, err := call.Reserve(r.now, func() {})
	if err != nil {
		r.t.Fatal(err)
	}
	return attempt
}

// failAll has every attempt fail as next says, and returns the workers that were tried.
func (r *rig) failAll(req *route.Request, next func(n int) Failure) (tried []string) {
	r.t.Helper()
	call := r.begin(req)
	defer call.End(r.now, 502)
	for attempt := r.reserve(call); len(tried) < 100; {
		tried = append(tried, attempt.WorkerID())
		f, again := next(len(tried)), false
		switch {
		case !attempt.Fail(r.now, f):
		case f.Begun:
			again = call.Continue(Sequel{Request: prompt(100), Carried: 1})
		default:
			again = call.Retry()
		}
		var err error
		if again {
			attempt, err = call.Reserve(r.now, func() {})
		}
		if err != nil && !errors.Is(err, ErrNoRetry) {
			r.t.Fatal(err)
		}
		if !again || err != nil {
			call.GiveUp()
			break
		}
	}
	return tried
}

func always(fault Fault) func(int) Failure {
	return func(int) Failure { return Failure{Fault: fault, Cause: errCause} }
}
