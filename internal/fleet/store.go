package fleet

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
)

// hintPatience is the longest that a request waits for its hint to leave. That takes microseconds, unless the store or the bus has stalled.
const hintPatience = 5 * time.Millisecond

// A HintPath takes a hint towards a worker's store, as follow.Hints.Put does.
type HintPath func(gauge.Prefetch) (gone <-chan struct{})

// storeState is what a worker knows of its store. Each field is nil until it is first set.
type storeState struct {
	report atomic.Pointer[gauge.Store]
	path   atomic.Pointer[HintPath]
	// leaving is closed when the latest hint has left.
	leaving atomic.Pointer[<-chan struct{}]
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
		if gone := (*path)(hint); gone != nil {
			w.store.leaving.Store(&gone)
		}
	}
}

// awaitHints lets the hints so far go ahead of a request, so that the engine's lookup finds their fetches begun.
func (w *Worker) awaitHints(ctx context.Context) {
	gone := w.store.leaving.Load()
	if gone == nil {
		return
	}
	select {
	case <-*gone:
	case <-ctx.Done():
		return
	case <-time.After(hintPatience):
	}
	w.store.leaving.CompareAndSwap(gone, nil)
}
