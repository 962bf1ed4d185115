// Package health decides which workers get requests. One set of rules weighs
// three kinds of evidence: what the engine's monitor reports, whether it runs in
// this router or in an agent; whether this router can connect; and what it
// delivers. Where that leaves a doubt, a canary settles it: a request of the router's
// own for one token, which the worker fails while a peer serves it.
//
// It does no I/O and reads no clock. The fleet drives it with real engines, and
// the simulator with modelled ones. Apart from Heard, Succeeded, Missed and Failed, which
// any goroutine may call, the caller must keep all calls on one Board in sequence.
package health

import (
	"cmp"
	"fmt"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/route"
)

// A client that has had tokens from an engine within these times proves it alive,
// however slowly it answers health checks.
const (
	excusesSilence  = 2 * time.Second
	excusesTimeouts = 15 * time.Second
)

// slowStart is how many intervals a worker that is back takes to get its full share.
const slowStart = 10

// A State says whether a worker gets requests. Only a Ready one does, unless
// its model has none.
type State string

// The states.
const (
	Starting State = "starting" // It has never been ready.
	Ready    State = "ready"
	Down     State = "down"
	Ejected  State = "ejected"  // It has failed requests that others serve, or has stalled.
	Draining State = "draining" // It leaves when its requests have ended.
)

// A Board holds the workers of one router, which are judged beside each other.
type Board struct {
	// Interval is the monitors' time between readings. Ejections and slow starts last multiples of it.
	Interval time.Duration
	// FrozenTimeout is how long requests may wait in silence on an engine that
	// answers no probe either. It may take twice that. Zero means for ever.
	FrozenTimeout time.Duration
	// Patience is how long a rank may have requests and deliver nothing before it is asked a canary: 2 s by default.
	Patience time.Duration

	byModel map[string][]*Worker
}

// A Worker is the health of one engine, as one router sees it. It keeps the
// standing of its route.Worker up to date.
type Worker struct {
	board *Board
	route *route.Worker
	log   *slog.Logger

	// The evidence.
	pairing  gauge.Pairing
	models   []string
	admitted bool
	reported gauge.Health // By the monitor.
	dialled  gauge.Health // By this router's latest try to connect, after one has failed.
	unready  string       // Why its source of discovery says that it is not ready.
	heardAt  atomic.Int64 // When a client last had tokens from it, in Unix milliseconds.
	record   lockedRecord
	ranks    []*rank
	passed   canary // The latest that it has passed.
	ejection
	drain

	// What follows from it.
	fault    gauge.Fault // The reported one, unless clients know better.
	state    State
	standing route.Standing
	backAt   time.Time // When it last came back.
	sweptAt  time.Time

	// Scratch for Tick.
	silences []route.Silence
	duties   []Duty
	next     time.Time
}

// Add puts a worker on the board, in the state Starting.
func (b *Board) Add(worker *route.Worker, log *slog.Logger) *Worker {
	return &Worker{board: b, route: worker, log: log, state: Starting}
}

// Remove takes the worker off the board and out of the router. Its requests run on.
func (w *Worker) Remove() {
	if !w.removed {
		w.SetModels(nil)
		w.removed = true
		w.route.Remove()
	}
}

// Admit ends the state Starting: the worker is described, and its index is as whole as it will get.
func (w *Worker) Admit(now time.Time) {
	w.admitted = true
	w.decide(now)
}

// Report takes the monitor's latest word.
func (w *Worker) Report(now time.Time, health gauge.Health) {
	if w.state == Starting && health.Fault != gauge.NoFault && w.reported.Fault == gauge.NoFault {
		w.warnDown(health.Problem)
	}
	if health.Restarts > w.reported.Restarts {
		w.pardon()
	}
	w.reported = health
	w.decide(now)
}

// Dialled takes the result of a try to connect. From a failure until a success,
// no request is sent there, whatever the monitor says.
func (w *Worker) Dialled(now time.Time, fault gauge.Fault, problem string) {
	w.dialled = gauge.Health{Fault: fault, Problem: problem}
	w.decide(now)
}

// SetUnready takes the word of whatever listed the worker, such as a pod's readiness. Until it is
// called with "", the worker is down, but stays on standby and none of its requests is hurried.
func (w *Worker) SetUnready(now time.Time, why string) {
	w.unready = why
	w.decide(now)
}

// Heard notes that a client has had tokens from the engine. It is cheap enough for every chunk.
func (w *Worker) Heard(now time.Time) {
	const precision = 100 // Milliseconds. Most calls only read, so cores do not fight over the word.
	if at := now.UnixMilli(); at-w.heardAt.Load() > precision {
		w.heardAt.Store(at)
	}
}

func (w *Worker) heardWithin(now time.Time, d time.Duration) bool {
	at := w.heardAt.Load()
	return at != 0 && now.UnixMilli()-at < d.Milliseconds()
}

// Reported returns the monitor's latest word.
func (w *Worker) Reported() gauge.Health { return w.reported }

// weighFault decides whether the monitor's fault counts. Clients that hear from the engine
// can keep timeouts from counting, but once a fault does, only a check that passes ends it.
func (w *Worker) weighFault(now time.Time) {
	excused := w.fault == gauge.NoFault && w.reported.Fault == gauge.Unresponsive && w.heardWithin(now, excusesTimeouts)
	if !excused {
		w.fault = w.reported.Fault
	}
}

// decide works out the state from the evidence, and tells the router.
func (w *Worker) decide(now time.Time) {
	if w.removed {
		return
	}
	was := w.state
	w.weighFault(now)
	down := w.fault != gauge.NoFault || w.dialled.Fault != gauge.NoFault || w.unready != ""
	if down {
		w.pardon()
	}
	switch {
	case w.draining:
		w.state = Draining
	case !w.admitted:
		w.state = Starting
	case down:
		w.state = Down
	case !w.ejectedUntil.IsZero():
		w.state = Ejected
	default:
		w.state = Ready
	}
	if w.state == Down && (was == Ready || was == Ejected) {
		w.warnDown(w.problem())
	}
	if w.state == Ready && (was == Down || was == Ejected) {
		w.log.Info("worker is back, and its share of requests will rise", "was", was)
		w.backAt = now
		w.record.clear(now)
		for _, r := range w.ranks { // A rank that is still silent gets the time to show otherwise.
			if !r.doubtedAt.IsZero() {
				r.doubtedAt, r.stalled = now, false
			}
		}
		w.route.StartSlowly(now, slowStart*w.board.Interval)
	}

	// A worker stays on standby for as long as a request might succeed there, so
	// that neither probes nor ejections can leave a model with no worker.
	connects := w.reported.Fault != gauge.Closed && w.dialled.Fault == gauge.NoFault
	spare := w.fault != gauge.Asleep || !w.replaceable() // Requests wait for a sleeper only when its model has no other.
	standing := route.Standing{
		Routable: w.state == Ready,
		Standby:  w.state == Ejected || w.state == Down && connects && spare,
		Silent:   w.reported.Silent && !w.heardWithin(now, excusesSilence),
	}
	switch w.state {
	case Ejected:
		standing.Out = route.BarEjected
	case Draining:
		standing.Out = route.BarDraining
	}
	if standing.Silent && !w.standing.Silent {
		w.log.Warn("worker gives no sign of life; new requests avoid it")
	}
	if standing != w.standing {
		w.standing = standing
		w.route.SetStanding(standing)
	}
}

func (w *Worker) warnDown(problem string) {
	w.log.Warn("worker is down, and requests avoid it", "error", problem)
}

func (w *Worker) problem() string { return cmp.Or(w.reported.Problem, w.dialled.Problem, w.unready) }

func (w *Worker) recovering(now time.Time) bool {
	return w.state == Ready && now.Sub(w.backAt) < slowStart*w.board.Interval
}

// State returns the state as of the latest call that gave the time.
func (w *Worker) State() State { return w.state }

// Usable reports whether any request might be sent to the worker.
func (w *Worker) Usable() bool { return w.standing.Routable || w.standing.Standby }

// Status is a snapshot of a worker's health.
type Status struct {
	State State
	// Problem says why the worker, or one of its ranks, gets no requests.
	Problem string
	// Silent says that a health check is overdue with no other sign of life, or that a rank which delivers nothing is late with a canary.
	Silent bool
	// Recovering says that the worker is back, and does not yet get its full share.
	Recovering bool
	// Ejections counts the times that it was ejected.
	Ejections int
}

// Status returns the worker's health.
func (w *Worker) Status(now time.Time) Status {
	status := Status{State: w.state, Silent: w.standing.Silent, Recovering: w.recovering(now), Ejections: w.ejections}
	status.Silent = status.Silent || slices.ContainsFunc(w.ranks, func(r *rank) bool { return r.avoided })
	switch w.state {
	case Ready:
		if stalled := slices.IndexFunc(w.ranks, func(r *rank) bool { return r.stalled }); stalled >= 0 {
			status.Problem = fmt.Sprintf("rank %d delivers no tokens, and gets no requests until it serves a test request", stalled)
		}
	case Ejected:
		status.Problem = w.ejectedFor
	default:
		status.Problem = w.problem()
	}
	return status
}
