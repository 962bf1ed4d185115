package fleet

import "time"

// Drain gives the worker no new requests, and removes it when those in flight
// have ended. The channel is closed once it has gone.
func (w *Worker) Drain() <-chan struct{} {
	w.change(w.beginDrain)
	return w.gone
}

// DrainWithin is Drain, except that the requests left after grace are broken
// off, so that they move to other workers. The earliest deadline counts.
func (w *Worker) DrainWithin(grace time.Duration) {
	w.change(func() {
		w.beginDrain()
		if by := time.Now().Add(grace); w.drainBy.IsZero() || by.Before(w.drainBy) {
			w.drainBy = by
		}
	})
}

func (w *Worker) beginDrain() {
	if w.state != Draining && w.ctx.Err() == nil {
		w.state, w.drainBy = Draining, time.Time{}
		w.fleet.tasks.Go(w.stopWhenIdle)
	}
}

func (w *Worker) stopWhenIdle() {
	for draining := true; draining; draining = draining && sleep(w.ctx, 20*time.Millisecond, nil) {
		w.fleet.mu.Lock() // Resume must not come between the check and the stop.
		if draining = w.state == Draining; draining && w.route.Status().InFlight == 0 {
			w.stop()
		}
		overdue := draining && !w.drainBy.IsZero() && time.Now().After(w.drainBy)
		w.fleet.mu.Unlock()
		if overdue {
			w.Conns.Abort()
		}
	}
}

// Resume undoes Drain, and keeps what is known of the worker's cache. It
// reports false if the worker has gone or is about to.
func (w *Worker) Resume() (stays bool) {
	w.change(func() {
		switch stays = w.ctx.Err() == nil; {
		case !stays || w.state != Draining:
		case len(w.info.Models) == 0:
			w.state = Starting
		case w.problem != "":
			w.state = Down
		default:
			w.state = Ready
		}
	})
	return stays
}
