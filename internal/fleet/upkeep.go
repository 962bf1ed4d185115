package fleet

import (
	"context"
	"time"

	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/util/pause"
)

// pruneInterval is the longest between two looks for idle connections to close.
const pruneInterval = 5 * time.Second

// upkeep gives the health rules the time, and does what they ask, for the worker's whole life.
func (w *Worker) upkeep() {
	defer w.Conns.Close()
	longest := min(pruneInterval, w.health.Patience())
	for wait := longest; pause.OrWake(w.ctx, wait, w.changed); {
		var duties []health.Duty
		var next time.Time
		w.apply(func(now time.Time) {
			w.dropFound(now)
			if w.park(now) {
				return
			}
			duties, next = w.health.Tick(now)
			for _, duty := range duties {
				switch duty.Task {
				case health.Leave:
					w.remove()
				case health.Ask:
					w.fleet.spawn(func() { duty.Worker.Owner().(*Worker).sendCanary(duty.Rank) })
				}
			}
		})
		for _, duty := range duties { // Closing a connection may block, and so cannot be done under the lock.
			switch duty.Task {
			case health.Move:
				w.Conns.AbortMovable(duty.Rank, duty.Reason)
			case health.Sweep:
				w.Conns.AbortSilent(duty.Reason)
			case health.BreakOff:
				w.Conns.Abort()
			}
		}
		w.Conns.Prune()
		wait = longest
		if !next.IsZero() {
			wait = min(wait, time.Until(next))
		}
	}
}

func (w *Worker) sendCanary(rank uint32) {
	ctx, cancel := context.WithTimeout(w.ctx, w.fleet.board.CanaryTimeout())
	defer cancel()
	result := w.client.Canary(ctx, &w.described.Load().Info, rank)
	w.change(func(now time.Time) { w.health.Answered(now, rank, result) })
}

// remove frees the worker's id, and stops its background work. Its requests run
// on. The caller holds the fleet's lock.
func (w *Worker) remove() {
	f := w.fleet
	if f.workers[w.ID] != w {
		return
	}
	f.Catalog.ExpectBack(time.Now(), w.config.Models)
	w.noteDeparture()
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

// Leaving reports whether the worker's requests may be broken off at any time, and have another worker to go to.
func (w *Worker) Leaving() bool {
	w.fleet.mu.Lock()
	defer w.fleet.mu.Unlock()
	return w.health.Leaving()
}

// Frozen is as in package health.
func (w *Worker) Frozen() bool {
	w.fleet.mu.Lock()
	defer w.fleet.mu.Unlock()
	return w.health.Frozen()
}

// Resume undoes Drain, and keeps what is known of the worker's cache. It
// reports false if the worker has gone.
func (w *Worker) Resume() (stays bool) {
	w.change(func(now time.Time) { stays = !w.Gone() && w.health.Resume(now) })
	return stays
}
