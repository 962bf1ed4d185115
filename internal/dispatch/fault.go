package dispatch

import (
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/route"
)

// A Fault is the way in which an attempt failed.
type Fault uint8

// The faults.
const (
	// Broken means that the connection or the reply broke off.
	Broken Fault = iota
	// Unreachable means that no connection could be made, so the engine saw nothing.
	Unreachable
	// Stalled means that the engine sent nothing for too long.
	Stalled
	// Errored means that the engine answered with an error of its own, as a status or an event.
	Errored
	// Declined means that the engine answered that it would not serve the request now.
	Declined
	// Refused means that the engine answered with a redirect, or with a 4xx that may be about itself or the client, such as 401.
	Refused
	// Lacking means that the engine answered that it has no such route, model or adapter.
	Lacking
	// Aborted means that the engine ended a stream because it was told to, as at a shutdown.
	Aborted
	// Drained means that the attempt ended with a worker that was known to be leaving, as at the end of its grace.
	Drained
	// Reworded means that the engine did not write a cut word as the last had begun it.
	// The stream can be continued again from the cut, which happens once at most.
	Reworded
	// Unpaired means that a split attempt failed, and that neither worker is known to be at fault:
	// the decoder could not get the prompt, or the prefiller would not compute it for another.
	Unpaired
	// Abandoned means that the client left after the engine had been silent for a while.
	Abandoned
	// Hopeless means that no worker would do better: the client has left, the router is out of
	// sockets, or a continued stream was refused or does not fit what the client has.
	Hopeless
)

// A Failure says why an attempt did not bring the whole reply.
type Failure struct {
	Fault Fault
	Cause error
	// Status is the one that the engine's answer had or stood for, or 0 if it gave none.
	Status int
	// Prefiller says that it was the prefill half that failed. The decoder is then held to no account.
	Prefiller bool
	// Begun says that the client has some of a stream, and TextBytes is the length of its output at the furthest that any attempt has got.
	Begun     bool
	TextBytes int
}

// A rule says what follows from a fault.
type rule struct {
	// blamed says that the fault is the worker's if another then serves the request. Until then it may be the
	// request's. A worker that is only full, or lacks one route, is never blamed, though its misses count.
	blamed bool
	// free says that the move counts against neither MaxRetries nor the budget.
	free bool
	// answered says that the engine is alive and has said no, so the request never returns to a
	// worker that has failed it. After other faults it may, as that worker may have restarted since.
	answered bool
	strike   strike
	reason   string
}

var rules = [...]rule{
	Broken:      {blamed: true, strike: crash, reason: "broken"},
	Unreachable: {free: true, reason: "unreachable"},
	Stalled:     {blamed: true, strike: hang, reason: "stalled"},
	Errored:     {blamed: true, strike: crash, answered: true, reason: "error"},
	Declined:    {answered: true, reason: "error"},
	Refused:     {blamed: true, answered: true, reason: "error"},
	Lacking:     {free: true, answered: true, reason: "error"},
	Aborted:     {reason: "broken"},
	Drained:     {free: true, reason: "broken"},
	Reworded:    {},
	Unpaired:    {reason: "unpaired"},
	Abandoned:   {strike: hang},
	Hopeless:    {},
}

// RetryReasons lists what a Meter may be told.
var RetryReasons = []string{"unreachable", "broken", "stalled", "error", "unpaired"}

// A suspect is a failure that is held against its worker, or its pair, once another has served the request.
type suspect struct {
	reservation *route.Reservation
	pair        bool
	at          time.Time
	cause       error
}

func (s suspect) convict(now time.Time) {
	if s.pair {
		s.reservation.Unpaired(now)
	} else {
		s.reservation.Worker.Owner().(Worker).Failed(s.at, s.cause)
	}
}

// Fail ends the attempt, and holds the failure against the worker if it is the worker's
// fault. It reports whether another worker might do better. The caller then calls Retry or
// Continue, or Complete, or GiveUp.
func (a *Attempt) Fail(now time.Time, f Failure) (hope bool) {
	if a.ended {
		return false
	}
	l, culprit := a.leg, a.Reservation
	if f.Prefiller {
		culprit = a.Prefill.Reservation
	}
	worker := culprit.Worker.ID()
	if f.Fault == Stalled {
		l.silence = culprit.OwnSilence(now)
	}
	a.failed = f.Fault != Abandoned && f.Fault != Hopeless
	a.release(now, false)
	l.call.editTry(func(t *Try) {
		t.Ended, t.Result, t.Fault, t.Status, t.PrefillerFailed = now.Sub(l.call.Arrived), Failed, f.Fault, f.Status, f.Prefiller
	})
	l.call.Enter(Recovering)
	l.failed, l.failure, l.culprit = a, f, culprit.Worker
	l.leave(now, culprit, l.strikeFor(now, f))
	if f.Fault == Lacking || f.Fault == Refused {
		l.noteRefusal(now, worker, f.Fault)
	}
	switch {
	case f.Fault == Hopeless:
		return false
	case f.Fault == Abandoned:
		miss(now, culprit)
		return false
	case f.Fault == Reworded:
		return true
	case f.Fault == Unpaired:
		a.unpaired(now)
		return true
	case f.Fault == Unreachable:
		culprit.Worker.Owner().(Worker).Unreachable(now, f.Cause)
	case rules[f.Fault].blamed:
		l.suspects = append(l.suspects, suspect{reservation: culprit, at: now, cause: f.Cause})
	}
	if f.Fault != Unreachable && f.Fault != Drained {
		miss(now, culprit)
	}
	l.shun(worker)
	return true
}

// unpaired notes a failed handover. Where a plain request can follow, that shows whether the request was at fault.
// Otherwise nothing may ever serve it, so it counts at once, and the next attempt had better meet neither worker.
func (a *Attempt) unpaired(now time.Time) {
	l := a.leg
	if a.optional() {
		l.suspects = append(l.suspects, suspect{reservation: a.Reservation, pair: true})
		return
	}
	a.Reservation.Unpaired(now)
	for _, id := range [...]string{a.Prefill.WorkerID(), a.WorkerID()} {
		innocent := !l.hasFailed(id)
		if l.shun(id); innocent {
			l.innocent = append(l.innocent, id)
		}
	}
}

// shun puts a worker last in the list to avoid, where it counts most. The router may still hold the old list.
func (l *Leg) shun(worker string) {
	l.avoid = append(slices.DeleteFunc(slices.Clone(l.avoid), func(id string) bool { return id == worker }), worker)
	l.innocent = slices.DeleteFunc(l.innocent, func(id string) bool { return id == worker })
}

func (l *Leg) hasFailed(worker string) bool {
	return slices.Contains(l.avoid, worker) && !slices.Contains(l.innocent, worker)
}

// Avoided lists the workers that have failed the request. The caller must not change it.
func (l *Leg) Avoided() []string { return l.avoid }
