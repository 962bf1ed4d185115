package fleet

import (
	"time"

	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/util/pause"
)

// pruneInterval is the longest between two looks for idle connections to close.
const pruneInterval = 5 * time.Second

// upkeep gives the health rules the time, and does what they ask, for the worker's whole life.
func (w *Worker) upkeep() {
	defer w.Conns.Close()
	for wait := pruneInterval; pause.OrWake(w.ctx, wait, w.changed); {
		var duty health.Duty
		var next time.Time
		w.apply(func(now time.Time) {
			w.dropFound(now)
			if w.park(now) {
				return
			}
			if duty, next = w.health.Tick(now); duty == health.Leave {
				w.remove()
			}
		})
		switch duty {
		case health.Sweep:
			w.Conns.AbortSilent()
		case health.BreakOff:
			w.Conns.Abort()
		}
		w.Conns.Prune()
		wait = pruneInterval
		if !next.IsZero() {
			wait = min(wait, time.Until(next))
		}
	}
}

// remove frees the worker's id, and stops its background work. Its requests run
// on. The caller holds the fleet's lock.
func (w *Worker) remove() {
	f := w.fleet
	if f.workers[w.ID] != w {
		return
	}
	f.Catalog.ExpectBack(time.Now(), w.config.Models)
	w.health.Remove()
	w.stop()
	delete(f.workers, w.ID)
	f.publish()
	w.log.Info("worker removed")
}

// Drain gives the worker no new requests, and removes it when those in flight
// have ended. The channel is closed once it has gone.
func (w *Worker) Drain() <-chan struct{} {
	w.change(func(now time.Time) { w.health.Drain(now, time.Time{}) })
	return w.gone
}

// DrainWithin is Drain, except that the requests left after grace are broken
// off, so that they move to other workers. The earliest deadline counts.
func (w *Worker) DrainWithin(grace time.Duration) {
	w.change(func(now time.Time) { w.health.Drain(now, now.Add(grace)) })
}

// Resume undoes Drain, and keeps what is known of the worker's cache. It
// reports false if the worker has gone.
func (w *Worker) Resume() (stays bool) {
	w.change(func(now time.Time) { stays = w.health.Resume(now) })
	return stays
}
