package fleet

import (
	"context"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/engine/monitor"
	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/util/pause"
)

// An engine can outlive its agent. One that the agent has withdrawn gets no requests, but is parked,
// so that the next agent finds its index. One whose agent has fallen silent is an orphan, and serves on.
const (
	// parkPolls is for how many poll intervals a withdrawn worker is parked, if its engine goes on answering or its store serves peers.
	parkPolls = 300
	// orphanPatience is for how many an orphan may fail its health checks, unless it refuses connections.
	orphanPatience = 30
)

// Withdraw drains a worker whose agent has left. The engine may have frozen or be
// shutting down, so its health is checked for as long as the worker is held.
func (w *Worker) Withdraw() {
	w.change(func(now time.Time) {
		w.parkUntil = now.Add(parkPolls * w.fleet.PollInterval)
		w.health.Drain(now, time.Time{})
		w.standIn()
	})
}

// park reports whether a worker has drained and is still to be held: it was withdrawn, or its store serves
// peers. It is then as good as removed, except that it has its index. The caller holds the fleet's lock.
func (w *Worker) park(now time.Time) bool {
	if w.parkUntil.IsZero() && w.Store().Serves && w.health.State() == health.Draining && w.route.Status().Done() {
		w.parkUntil = now.Add(parkPolls * w.fleet.PollInterval)
		w.sourceOnly.Store(true)
		defer w.markGone()
	}
	useful := w.health.Reported().Fault == gauge.NoFault && !w.sourceOnly.Load() || w.Store().Serves
	if !now.Before(w.parkUntil) || !useful || w.route.Status().InFlight > 0 {
		return false
	}
	if !w.parked {
		w.fleet.Catalog.ExpectBack(now, w.config.Models)
		w.parked, w.found = true, nil
		w.update()
		w.log.Info("worker removed; its index is kept for a while, for its store's peers or an agent that comes back")
	}
	return true
}

// Orphan has the router watch the engine of a silent agent itself, until the next
// Report. The worker drains when its engine stops answering.
func (w *Worker) Orphan() {
	w.apply(func(time.Time) {
		w.orphan = true
		ctx := w.standIn()
		w.fleet.spawn(func() { w.watchOrphan(ctx) })
		w.fleet.spawn(func() { w.pollOrphan(ctx) })
	})
}

func (w *Worker) watchOrphan(ctx context.Context) {
	interval := w.fleet.PollInterval
	for failing := 0; pause.For(ctx, interval); {
		w.fleet.mu.Lock()
		fault := w.health.Reported().Fault
		w.fleet.mu.Unlock()
		if failing++; fault == gauge.NoFault {
			failing = 0
		}
		if fault == gauge.Closed || failing > orphanPatience {
			w.dropOrphan(ctx, "its engine has stopped answering")
			return
		}
	}
}

func (w *Worker) dropOrphan(ctx context.Context, cause string) {
	w.change(func(now time.Time) {
		if ctx.Err() == nil {
			w.log.Warn("a worker with no agent is leaving", "cause", cause)
			w.health.Drain(now, time.Time{})
		}
	})
}

// pollOrphan reads the engine's load, and sees to it that another process at its address gets no credit for this one's cache.
func (w *Worker) pollOrphan(ctx context.Context) {
	known := w.described.Load().Info
	for pause.For(ctx, w.fleet.PollInterval) {
		info, err := w.client.Probe(ctx)
		switch {
		case err != nil: // The health checks judge that.
			continue
		case info.BaseModel() != known.BaseModel():
			w.dropOrphan(ctx, "its address serves another model")
			return
		case restarted(known.Started, info.Started):
			w.apply(func(time.Time) {
				if ctx.Err() == nil {
					w.forgetCache()
				}
			})
		}
		if info.Naps { // It would take the readings for work.
			return
		}
		if info.Started.IsZero() && !known.Started.IsZero() { // The probe may have met a restart.
			continue
		}
		known = info
		w.readLoads(ctx, info.Started)
	}
}

// readLoads returns when ctx ends, or a reading shows a new process.
func (w *Worker) readLoads(ctx context.Context, started time.Time) {
	for pause.For(ctx, w.fleet.PollInterval) {
		reading, cancel := context.WithTimeout(ctx, monitor.CheckTimeout)
		loads, _ := w.client.Loads(reading) // Without them, the router's own counts serve.
		cancel()
		for _, load := range loads {
			if restarted(started, load.Started) {
				return
			}
			w.route.ReportLoad(time.Now(), load)
		}
	}
}

// restarted reports whether two times of an engine's start, each of which may be unknown, show different processes.
func restarted(before, now time.Time) bool {
	return !before.IsZero() && !now.IsZero() && !before.Equal(now)
}
