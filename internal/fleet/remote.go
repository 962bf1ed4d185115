package fleet

import (
	"context"
	"fmt"
	"time"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/engine/monitor"
)

// AddRemote adds a worker whose monitor runs in an agent, so that the fleet neither probes nor
// polls it. It gets no requests until Admit. If such a worker has the id already, it is updated
// and stops draining. It keeps its index unless the engine is another process.
func (f *Fleet) AddRemote(spec engine.Spec, d monitor.Description) (*Worker, error) {
	f.mu.Lock()
	w := f.workers[spec.ID]
	f.mu.Unlock()
	if w != nil && w.origin == bySpec && w.URL() == spec.URL { // Another id would count the engine twice.
		return nil, fmt.Errorf("this router already watches %s itself; to use the agent, remove that worker", spec.URL)
	}
	if w != nil && w.remote() && w.rejoin(spec, d) {
		return w, nil
	}
	w, err := f.add(spec, byAgent)
	if err == nil {
		w.describe(d)
	}
	return w, err
}

// rejoin reports false if the worker has gone.
func (w *Worker) rejoin(spec engine.Spec, d monitor.Description) (stays bool) {
	w.change(func(now time.Time) {
		if stays = w.fleet.workers[w.ID] == w && !w.Gone(); !stays {
			return
		}
		old := w.reported
		sameProcess := !d.Info.Started.IsZero() && d.Info.Started.Equal(old.Info.Started)
		if restarted(old.Info.Started, d.Info.Started) || spec.URL != w.URL() && !sameProcess {
			w.forgetCache()
		} else if d.Info.BlockSize == 0 && old.Info.BlockSize != 0 { // Only events tell, and a new agent has had none.
			d.Info.BlockSize, d.BlockSize, d.Eagle, d.Hybrid, d.Events = old.BlockSize, old.BlockSize, old.Eagle, old.Hybrid, d.Events || old.Events
		}
		if spec.URL != w.URL() {
			w.take(spec.WithKey(w.fleet.engineKey))
		}
		w.parked, w.parkUntil = false, time.Time{}
		w.adopt(d)
		stays = w.health.Resume(now)
	})
	return stays
}

func (w *Worker) forgetCache() {
	for rank := range uint32(w.config.Ranks) {
		w.route.ResetRank(rank)
	}
}

func (w *Worker) remote() bool { return w.monitor == nil }

// Admit lets a new worker have requests.
func (w *Worker) Admit() { w.change(w.health.Admit) }

// Gone reports whether the worker has been removed.
func (w *Worker) Gone() bool { return w.ctx.Err() != nil || w.sourceOnly.Load() }

// StandIn has the router check the engine's health in its agent's place, until the next Report.
func (w *Worker) StandIn() { w.apply(func(time.Time) { w.standIn() }) }

// standIn returns a context that ends with the checks. The caller holds the fleet's lock.
func (w *Worker) standIn() (ctx context.Context) {
	w.stopStandIn()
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
	return ctx
}
