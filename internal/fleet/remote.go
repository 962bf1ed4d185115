package fleet

import (
	"context"
	"fmt"
	"time"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/engine/monitor"
)

// AddRemote adds a worker whose monitor runs in an agent, so that the fleet neither
// probes nor polls it. It gets no requests until Admit. If such a worker has the
// id already, it is updated and stops draining, or is replaced if it has another URL.
func (f *Fleet) AddRemote(spec engine.Spec, d monitor.Description) (*Worker, error) {
	w := f.Worker(spec.ID)
	if w != nil && !w.remote() && w.URL() == spec.URL { // Another id would count the engine twice.
		return nil, fmt.Errorf("this router already watches %s itself; to use the agent, remove that worker", spec.URL)
	}
	if w != nil && w.remote() && (w.URL() != spec.URL || !w.Resume()) {
		w.apply(func(time.Time) { w.remove() })
		w = nil
	}
	if w == nil || !w.remote() {
		var err error
		if w, err = f.add(spec, nil); err != nil {
			return nil, err
		}
	}
	w.describe(d)
	return w, nil
}

func (w *Worker) remote() bool { return w.monitor == nil }

// Admit lets a new worker have requests.
func (w *Worker) Admit() { w.change(w.health.Admit) }

// Withdraw drains a worker whose agent has left. The engine may have frozen or be
// shutting down, so its health is checked for as long as requests are there.
func (w *Worker) Withdraw() {
	w.Drain()
	w.StandIn()
}

// StandIn has the router check the engine's health in its agent's place, until the next Report.
func (w *Worker) StandIn() {
	w.apply(func(time.Time) {
		w.stopStandIn()
		var ctx context.Context
		ctx, w.stopStandIn = context.WithCancel(w.ctx)
		last := w.health.Reported()
		w.fleet.spawn(func() {
			monitor.WatchHealth(ctx, w.client, w.fleet.PollInterval, last, func(found gauge.Health) {
				w.change(func(now time.Time) {
					if ctx.Err() == nil { // Or the agent is back, and its word counts.
						w.health.Report(now, found)
					}
				})
			})
		})
	})
}
