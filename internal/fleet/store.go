package fleet

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/util/pause"
)

// A hint takes microseconds to reach a store, or a round trip of the bus. If it is lost or held
// up, requests wait for it for this share of what it would save, and at most for maxHintWait.
const hintShare, maxHintWait = 0.05, 250 * time.Millisecond

// A HintPath takes a hint towards a worker's store, and never blocks. It returns a
// channel that is closed when the hint has arrived, or nil if it has dropped the hint.
type HintPath func(gauge.Prefetch) (arrived <-chan struct{})

// A sentHint is one that requests wait for.
type sentHint struct {
	arrived  <-chan struct{}
	deadline time.Time
}

// storeState is what a worker knows of its store. Each field is nil until it is first set.
type storeState struct {
	report atomic.Pointer[gauge.Store]
	path   atomic.Pointer[HintPath]
	latest atomic.Pointer[sentHint]
}

// ReportStore takes what the worker's store has measured, and keeps its slices. The zero value says that the store has gone.
func (w *Worker) ReportStore(store gauge.Store) {
	w.store.report.Store(&store)
	w.route.ReportStore(time.Now(), store)
}

// Store returns the latest report of the worker's store, which must not be changed.
func (w *Worker) Store() gauge.Store {
	if report := w.store.report.Load(); report != nil {
		return *report
	}
	return gauge.Store{}
}

// SetHintPath says how hints reach the worker's store.
func (w *Worker) SetHintPath(path HintPath) { w.store.path.Store(&path) }

// prefetch is called with the router's lock held.
func (w *Worker) prefetch(hint gauge.Prefetch) {
	if path := w.store.path.Load(); path != nil {
		if arrived := (*path)(hint); arrived != nil {
			patience := min(hintShare*hint.Worth, maxHintWait.Seconds())
			w.store.latest.Store(&sentHint{arrived, time.Now().Add(time.Duration(patience * float64(time.Second)))})
		}
	}
}

// AwaitHints lets the hints so far go ahead of a request, so that the engine's lookup finds their fetches begun.
func (w *Worker) AwaitHints(ctx context.Context) {
	if hint := w.store.latest.Load(); hint != nil && pause.OrWake(ctx, time.Until(hint.deadline), hint.arrived) {
		w.store.latest.CompareAndSwap(hint, nil)
	}
}
