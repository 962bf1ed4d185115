package fleet

import (
	"fmt"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/route"
)

// Times in poll intervals.
const (
	// An ejection lasts firstEjection, and twice as long each time up to
	// maxDoublings. A worker that then serves for cleanSlate starts afresh.
	firstEjection, maxDoublings, cleanSlate = 5, 6, 120
	// slowStart is how long a worker that is back takes to get its full share.
	slowStart = 10
	// closedSweep is the time between sweeps of an engine that has closed its port.
	closedSweep = 3
)

// A verdict is what probes and requests have shown of a worker, besides its state.
type verdict struct {
	refuses   bool // It is Down because it takes no connections, so no request could succeed.
	silent    bool
	offence   string // Why it was last ejected.
	ejections int
	doublings int
	backAt    time.Time // When it last came back.
}

// Replied notes that a client has heard from the engine, which is therefore
// alive however slowly it answers health checks. It is cheap enough for every chunk.
func (w *Worker) Replied() {
	if !w.replied.Load() || !w.stirred.Load() {
		w.replied.Store(true)
		w.stirred.Store(true)
	}
}

// Succeeded notes that the engine served a request to its end.
func (w *Worker) Succeeded() { w.conduct.add(time.Now(), false) }

// Failed notes that the engine broke off, stalled or failed a request. A worker
// that does so clearly more than the others of its model is ejected for a while.
func (w *Worker) Failed(cause error) {
	now := time.Now()
	w.conduct.add(now, true)
	w.change(func() {
		if own := w.conduct.get(); w.state == Ready && w.ctx.Err() == nil && own.suspect(now, w.recovering(now)) {
			if peers, ejected := w.peers(); own.blamed(now, peers, ejected) {
				w.eject(now, cause)
			}
		}
	})
}

// Unreachable takes the worker out of routing until it answers a probe.
func (w *Worker) Unreachable(cause error) {
	w.setDown(cause, true)
	select {
	case w.recheck <- struct{}{}:
	default:
	}
}

// peers describes the model's other workers. The caller holds the lock.
func (w *Worker) peers() (ready []tally, ejected int) {
	serves := func(model string) bool { return slices.Contains(w.config.Models, model) }
	for _, other := range w.fleet.workers {
		switch {
		case other == w || !slices.ContainsFunc(other.config.Models, serves):
		case other.state == Ready:
			ready = append(ready, other.conduct.get())
		case other.state == Ejected:
			ejected++
		}
	}
	return ready, ejected
}

// eject is called inside change.
func (w *Worker) eject(now time.Time, cause error) {
	poll := w.fleet.PollInterval
	if now.Sub(w.backAt) > cleanSlate*poll {
		w.doublings = 0
	}
	term := (firstEjection * poll) << w.doublings
	w.ejections++
	w.state, w.offence = Ejected, fmt.Sprintf("it fails requests that other workers serve, and is out for %v: %v", term, cause)
	w.log.Warn("worker ejected, because it fails requests that others serve", "for", term, "error", cause)
	ejection := w.ejections
	time.AfterFunc(term, func() {
		w.change(func() {
			// An ejection that a restart cut short was the dead process's, and makes the next no longer.
			if w.state == Ejected && w.ejections == ejection && w.ctx.Err() == nil {
				w.state, w.doublings = Ready, min(w.doublings+1, maxDoublings)
			}
		})
	})
}

// welcomeBack is called inside change, when a worker that was out becomes ready.
func (w *Worker) welcomeBack(now time.Time) {
	w.backAt = now
	w.conduct.clear()
	w.route.StartSlowly(now, slowStart*w.fleet.PollInterval)
}

func (w *Worker) recovering(now time.Time) bool {
	return w.state == Ready && now.Sub(w.backAt) < slowStart*w.fleet.PollInterval
}

func (w *Worker) setDown(cause error, refuses bool) {
	w.change(func() {
		up := w.state == Ready || w.state == Ejected
		if up || w.state == Starting && w.problem == "" {
			w.log.Warn("worker does not answer; it gets no requests until it does", "error", cause)
		}
		if up {
			w.state = Down
		}
		w.problem, w.refuses = cause.Error(), refuses
	})
}

// sweep is told why a probe failed. It breaks off the requests that hang on an engine
// that is frozen, or that has closed its port but not its connections, as vLLM
// does on SIGTERM. Such an engine may yet finish, so its requests are hurried
// only if they have somewhere to go.
func (w *Worker) sweep(probeErr error) {
	every := w.fleet.FrozenTimeout
	switch {
	case refused(probeErr) && w.replaceable():
		every = closedSweep * w.fleet.PollInterval
	case every == 0 || !refused(probeErr) && !timedOut(probeErr):
		return
	}
	if time.Since(w.swept) >= every {
		w.swept = time.Now()
		w.Conns.AbortSilent()
	}
}

// replaceable reports whether the worker has requests that another could take.
func (w *Worker) replaceable() bool {
	if w.route.Status().InFlight == 0 {
		return false
	}
	w.fleet.mu.Lock()
	defer w.fleet.mu.Unlock()
	ready, _ := w.peers()
	return len(ready) > 0
}

func (w *Worker) setSilent(silent bool) {
	w.change(func() {
		if silent && !w.silent {
			w.log.Warn("worker gives no sign of life; new requests avoid it")
		}
		w.silent = silent
	})
}

// routeStanding keeps a worker on standby for as long as a request might succeed
// there, so that neither probes nor ejections can leave a model with no worker.
func (w *Worker) routeStanding() route.Standing {
	return route.Standing{Routable: w.state == Ready, Standby: w.state == Ejected || w.state == Down && !w.refuses, Silent: w.silent}
}
