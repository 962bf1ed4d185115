// Package discovery keeps a fleet in step with sources of workers. It has the source of those that
// are written down, in a file or as DNS names. When a source fails, its last good list stands.
package discovery

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/util/pause"
)

// retryInterval is the time between two tries of what a list asks and the fleet could not do yet.
const retryInterval = 500 * time.Millisecond

// A Source finds workers.
type Source interface {
	// Run sends a first list without waiting for the network, and then the whole list again at each
	// change, until ctx ends. Send keeps the list, and returns once the fleet has taken it.
	Run(ctx context.Context, send func(List))
}

// A List is all that a source knows now.
type List struct {
	Workers []Worker
	// Incomplete says that more is about to be found, so that none of the source's workers drains yet.
	Incomplete bool
	// Blind says that the source has never been read.
	Blind bool
	// Failing counts the parts of the source for which their last good list stands in.
	Failing int
	// Awaited names the latest thing that is expected to become a worker, or is empty.
	// For a while after AwaitedSince, no model is said to be unknown.
	Awaited      string
	AwaitedSince time.Time
}

// A Worker is one that a source lists.
type Worker struct {
	Spec engine.Spec
	// InPod has it added with Fleet.AddPod.
	InPod bool
	// Unready says why it should get no requests for now, or is empty.
	Unready string
}

// A Watcher adds the workers that its sources list, and drains them when they
// are no longer listed. It leaves the fleet's other workers alone.
type Watcher struct {
	fleet *fleet.Fleet
	log   *slog.Logger
	stop  context.CancelFunc
	tasks sync.WaitGroup
	taken []atomic.Pointer[List] // The latest of each source that the fleet has taken. None is nil.

	mu      sync.Mutex // It comes before the fleet's.
	lists   []List
	members map[string]*member // By id.
}

// Start adds the workers of the sources' first lists, and follows the sources until Close.
// Of two workers with one id, that of the earlier source counts.
func Start(sources []Source, workers *fleet.Fleet, log *slog.Logger) *Watcher {
	ctx, stop := context.WithCancel(context.Background())
	w := &Watcher{
		fleet: workers, log: log, stop: stop, members: map[string]*member{},
		lists: make([]List, len(sources)), taken: make([]atomic.Pointer[List], len(sources)),
	}
	for i, source := range sources {
		first := make(chan struct{}, 1)
		w.tasks.Go(func() {
			source.Run(ctx, func(list List) {
				w.take(i, list)
				pause.Wake(first)
			})
		})
		<-first
	}
	workers.AddSource(fleet.Source{Awaits: w.awaits, Blind: w.blind})
	w.tasks.Go(func() {
		for pause.For(ctx, retryInterval) {
			w.mu.Lock()
			w.reconcile()
			w.mu.Unlock()
		}
	})
	return w
}

// Close stops the sources, and leaves the fleet as it is.
func (w *Watcher) Close() {
	w.stop()
	w.tasks.Wait()
}

// Metrics returns the watcher's metrics.
func (w *Watcher) Metrics() prometheus.Collector {
	return prometheus.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "stoker_discovery_failing_sources", Help: "Sources of workers, such as files, DNS names and the Kubernetes API, that cannot be read now, so that their last good list is in use.",
	}, func() float64 {
		failing := 0
		for i := range w.taken {
			failing += w.taken[i].Load().Failing
		}
		return float64(failing)
	})
}

func (w *Watcher) take(source int, list List) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.lists[source] = list
	w.reconcile()
	w.taken[source].Store(&list) // A worker is awaited until it is in the fleet.
}

func (w *Watcher) blind() bool {
	for i := range w.taken {
		if w.taken[i].Load().Blind {
			return true
		}
	}
	return false
}

func (w *Watcher) awaits(after time.Time) string {
	for i := range w.taken {
		if list := w.taken[i].Load(); list.Awaited != "" && list.AwaitedSince.After(after) {
			return list.Awaited
		}
	}
	return ""
}
