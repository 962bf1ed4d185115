package health

import (
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/route"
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
	if w.draining { // Its last requests may have broken off with an engine that has now been replaced.
		w.record.clear(now)
	}
	w.draining, w.drainBy = false, time.Time{}
	w.decide(now)
	return !w.removed
}

// A Duty is what the rules ask of whoever holds the worker's connections.
type Duty struct {
	Task Task
	// Worker is the one to Ask, which may be a peer. Rank is for Ask and Move.
	Worker *route.Worker
	Rank   uint32
	// Reason is what the requests of a Move or a Sweep are told. It goes on from the worker's name.
	Reason string
}

// A Task is a kind of Duty.
type Task uint8

// The tasks.
const (
	// Ask sends a canary, and gives the result to that worker's Answered.
	Ask Task = iota
	// Move breaks off, as stalled, each of the rank's requests that another worker can take over.
	Move
	// Sweep breaks off, as stalled, each request that has had nothing from the engine since the sweep before.
	Sweep
	// BreakOff breaks off every request, as drained.
	BreakOff
	// Leave means that the worker has been removed, and that nothing more is asked.
	Leave
)

// Tick applies the rules. It returns when to call it next, or the zero time if
// nothing waits. Call it also within Patience of sending the worker a request, and
// after any method of the worker but Heard, Succeeded and Missed.
func (w *Worker) Tick(now time.Time) (duties []Duty, next time.Time) {
	if w.draining && w.route.Status().Done() {
		w.Remove()
	}
	if w.removed {
		return []Duty{{Task: Leave}}, time.Time{}
	}
	w.duties, w.next = nil, time.Time{}
	w.decide(now)
	w.judgeSilences(now)
	if w.state == Ready {
		w.judgeRecord(now)
	}
	if w.state == Ejected {
		w.judgeEjection(now)
	}
	switch {
	case !w.drainBy.IsZero() && now.After(w.drainBy):
		w.duties = append(w.duties, Duty{Task: BreakOff})
	case w.sweepDue(now):
		reason := "has stopped answering, and has sent nothing for longer than --stream-idle-timeout"
		if w.has(gauge.Closed) {
			reason = "has closed its port, and has stopped sending"
		}
		w.duties, w.sweptAt = append(w.duties, Duty{Task: Sweep, Reason: reason}), now
	}
	switch {
	case w.draining:
		w.wakeBy(now.Add(drainTick))
	case !w.reported.Sound() || w.dialled.Fault != gauge.NoFault:
		w.wakeBy(now.Add(w.board.Interval))
	}
	return w.duties, w.next
}

// Leaving reports whether the worker is replaceable, and either drains against a deadline
// or fails its health checks, as an engine does that has been told to stop.
func (w *Worker) Leaving() bool {
	return (!w.drainBy.IsZero() || !w.reported.Sound()) && w.replaceable()
}

// Patience returns the board's, or its default.
func (w *Worker) Patience() time.Duration { return w.board.patience() }

func (w *Worker) wakeBy(t time.Time) {
	if w.next.IsZero() || t.Before(w.next) {
		w.next = t
	}
}

func (w *Worker) has(fault gauge.Fault) bool { return w.fault == fault || w.dialled.Fault == fault }

// sweepDue looks after the requests that hang on an engine that is frozen or stalled, or that
// has closed its port but not its connections, as vLLM does on SIGTERM. Such an
// engine may yet finish, so its requests are hurried only if they have somewhere to go.
func (w *Worker) sweepDue(now time.Time) bool {
	since := now.Sub(w.sweptAt)
	if w.has(gauge.Closed) && since >= closedSweep*w.board.Interval && w.route.Status().InFlight > 0 && w.replaceable() {
		return true
	}
	return w.Frozen() && w.board.FrozenTimeout > 0 && since >= w.board.FrozenTimeout
}

// Frozen reports whether a request that hears nothing from the engine may never do so.
func (w *Worker) Frozen() bool {
	return w.has(gauge.Closed) || w.has(gauge.Unresponsive) || w.stalled()
}
