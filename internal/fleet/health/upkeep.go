package health

import (
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
)

const (
	// drainTick is how often a draining worker is looked at.
	drainTick = 20 * time.Millisecond
	// closedSweep is how many intervals pass between sweeps of an engine that has closed its port.
	closedSweep = 3
)

type drain struct {
	draining bool
	drainBy  time.Time // When what is left is broken off, or zero.
	removed  bool
}

// Drain gives the worker no new requests, and has it removed when those in flight
// have ended. Unless deadline is zero, those left then are broken off, so that
// they move to other workers. The earliest deadline counts.
func (w *Worker) Drain(now, deadline time.Time) {
	if !deadline.IsZero() && (w.drainBy.IsZero() || deadline.Before(w.drainBy)) {
		w.drainBy = deadline
	}
	w.draining = true
	w.decide(now)
}

// Resume undoes Drain. It reports false if the worker has been removed.
func (w *Worker) Resume(now time.Time) bool {
	w.draining, w.drainBy = false, time.Time{}
	w.decide(now)
	return !w.removed
}

// A Duty is what the rules ask of whoever holds the worker's connections.
type Duty uint8

// The duties.
const (
	NoDuty Duty = iota
	// Sweep breaks off, as stalled, each request that has had nothing from the engine since the sweep before.
	Sweep
	// BreakOff breaks off every request, as drained.
	BreakOff
	// Leave means that the worker has been removed, and that nothing more is asked.
	Leave
)

// Tick applies the rules that wait for time to pass. It returns when to call it
// next, or the zero time if nothing waits. Call it also after any method of the
// worker but Heard and Succeeded.
func (w *Worker) Tick(now time.Time) (duty Duty, next time.Time) {
	if w.draining && w.route.Status().InFlight == 0 {
		w.Remove()
	}
	if w.removed {
		return Leave, time.Time{}
	}
	w.decide(now)
	switch {
	case !w.drainBy.IsZero() && now.After(w.drainBy):
		duty = BreakOff
	case w.sweepDue(now):
		duty, w.sweptAt = Sweep, now
	}
	switch {
	case w.draining:
		next = now.Add(drainTick)
	case !w.reported.Sound() || w.dialled.Fault != gauge.NoFault:
		next = now.Add(w.board.Interval)
	case w.state == Ejected:
		next = w.ejectedUntil
	}
	return duty, next
}

// sweepDue looks after the requests that hang on an engine that is frozen, or that
// has closed its port but not its connections, as vLLM does on SIGTERM. Such an
// engine may yet finish, so its requests are hurried only if they have somewhere to go.
func (w *Worker) sweepDue(now time.Time) bool {
	has := func(fault gauge.Fault) bool { return w.fault == fault || w.dialled.Fault == fault }
	since := now.Sub(w.sweptAt)
	if has(gauge.Closed) && since >= closedSweep*w.board.Interval && w.replaceable() {
		return true
	}
	return (has(gauge.Closed) || has(gauge.Unresponsive)) && w.board.FrozenTimeout > 0 && since >= w.board.FrozenTimeout
}

// replaceable reports whether the worker has requests that another could take.
func (w *Worker) replaceable() bool {
	if w.route.Status().InFlight == 0 {
		return false
	}
	ready, _ := w.peers()
	return len(ready) > 0
}
