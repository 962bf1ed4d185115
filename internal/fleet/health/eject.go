package health

import (
	"fmt"
	"slices"
	"time"
)

// An ejection lasts firstEjection intervals, and twice as long each time up to
// maxDoublings. A worker that then serves for cleanSlate intervals starts afresh.
const firstEjection, maxDoublings, cleanSlate = 5, 6, 120

type ejection struct {
	ejectedUntil time.Time // Zero unless an ejection is running.
	ejectedFor   string
	ejections    int
	doublings    int
}

// Succeeded notes that the engine served a request to its end.
func (w *Worker) Succeeded(now time.Time) { w.failures.add(now, false) }

// Failed notes that the engine broke off, stalled or failed a request. A worker
// that does so clearly more than the others of its model is ejected for a while.
func (w *Worker) Failed(now time.Time, cause error) {
	w.failures.add(now, true)
	own := w.failures.get()
	if w.removed || w.state != Ready || !own.suspect(now, w.recovering(now)) {
		return
	}
	if peers, ejected := w.peers(); own.blamed(now, peers, ejected) {
		w.eject(now, cause)
	}
}

// peers describes the other workers of the worker's models.
func (w *Worker) peers() (ready []failureStats, ejected int) {
	serves := func(model string) bool { return slices.Contains(w.models, model) }
	for _, other := range w.board.workers {
		switch {
		case other == w || !slices.ContainsFunc(other.models, serves):
		case other.state == Ready:
			ready = append(ready, other.failures.get())
		case other.state == Ejected:
			ejected++
		}
	}
	return ready, ejected
}

func (w *Worker) eject(now time.Time, cause error) {
	if now.Sub(w.backAt) > cleanSlate*w.board.Interval {
		w.doublings = 0
	}
	term := (firstEjection * w.board.Interval) << w.doublings
	w.ejections++
	w.ejectedUntil = now.Add(term)
	w.ejectedFor = fmt.Sprintf("it fails requests that other workers serve, and is out for %v: %v", term, cause)
	w.log.Warn("worker ejected, because it fails requests that others serve", "for", term, "error", cause)
	w.decide(now)
}

// stillEjected ends an ejection that has run its term, which makes the next one longer.
func (e *ejection) stillEjected(now time.Time) bool {
	if !e.ejectedUntil.IsZero() && !now.Before(e.ejectedUntil) {
		e.ejectedUntil, e.doublings = time.Time{}, min(e.doublings+1, maxDoublings)
	}
	return !e.ejectedUntil.IsZero()
}

// pardon ends an ejection early. It was a dead process's, and so makes the next no longer.
func (e *ejection) pardon() { e.ejectedUntil = time.Time{} }
