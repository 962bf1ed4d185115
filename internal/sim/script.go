package sim

import (
	"container/heap"
	"maps"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/sim/model"
)

// An Event is something that befalls the fleet during a run.
type Event struct {
	At     time.Duration
	Action Action
	// Worker is a number: the first workers count from 0, and those that join go on
	// from there. An event for one that has not started, or has left, does nothing.
	Worker int
	// Grace is for Drain. Zero means that requests take as long as they need.
	Grace time.Duration
}

// An Action is a kind of Event. A new kind of fault is a new Action, and a case in perform.
type Action uint8

// The actions.
const (
	// Join adds an empty worker like Worker, which is ready after Config.Startup.
	Join Action = iota
	// Drain has every router drain the worker, which then leaves with its caches.
	Drain
	// Kill ends the engine's process, and Restart starts a new one with empty caches, killing any that runs.
	Kill
	Restart
	// Freeze stops the engine with its sockets open. ClosePort also closes its port, as vLLM does on SIGTERM.
	Freeze
	ClosePort
	// Hang stops the engine's core, while its health checks and metrics answer. After Sleep it also says so.
	Hang
	Sleep
	// Err has the engine answer new requests at once with status 500, while it passes its health
	// checks. Decline does so with 429, and Reject with 400, which is not retried.
	Err
	Decline
	Reject
	// Recover undoes all from Freeze on, except that a closed port stays closed.
	Recover
	// HangUp has the client of an open request leave. Worker chooses which.
	HangUp

	actions
)

func (s *simulation) perform(e Event) {
	switch {
	case e.Action == Join:
		s.join(e.Worker, func() {})
		return
	case e.Action == HangUp:
		if open := slices.Sorted(maps.Keys(s.open)); len(open) > 0 {
			s.end(s.open[open[e.Worker%len(open)]], statusHungUp)
		}
		return
	case e.Worker >= len(s.workers) || s.workers[e.Worker].views == nil || s.workers[e.Worker].leftAt != model.Never:
		return
	}
	w := s.workers[e.Worker]
	switch e.Action {
	case Drain:
		s.drain(w, e.Grace)
		return
	case Kill:
		s.kill(w)
	case Restart:
		s.kill(w)
		w.engine, _ = model.New(w.settings) // These settings have made one before.
		w.closed = false
		s.openStore(w)
		w.restarts++
		s.batches.push(s.now+s.EventLag, &batch{from: w})
	case Freeze, ClosePort:
		s.freeze(w)
		w.closed, w.hung = w.closed || e.Action == ClosePort, false
	case Hang, Sleep:
		s.freeze(w)
		w.hung = true
		if e.Action == Sleep {
			w.suspended = "the engine is asleep"
		}
	case Err:
		w.refusal = &reply{kind: failed, failure: dispatch.Failure{Fault: dispatch.Errored, Cause: errErrored}}
	case Decline:
		w.refusal = &reply{kind: failed, failure: dispatch.Failure{Fault: dispatch.Declined, Cause: errErrored}}
	case Reject:
		w.refusal = &reply{kind: badRequest}
	case Recover:
		w.lost, w.frozenAt, w.refusal, w.suspended = s.now-w.time(s.now), model.Never, nil, ""
	}
	s.reschedule(w)
	s.watch(w)
}

// join starts a worker like the one at this place in the first fleet, and calls ready when it is, unless it has left by then.
func (s *simulation) join(place int, ready func()) *worker {
	w, _ := s.newWorker(place % s.Workers) // These settings have made one before.
	s.after(s.Startup, func() {
		if w.leftAt == model.Never {
			s.enlist(w)
			ready()
		}
	})
	return w
}

func (s *simulation) drain(w *worker, grace time.Duration) {
	var deadline time.Time
	if grace > 0 {
		deadline = s.clock().Add(grace)
	}
	for _, v := range w.views {
		v.Drain(s.clock(), deadline)
		v.upkeepBy(s.now)
	}
	s.drainStore(w)
}

// retire is called when the last router has removed a worker.
func (s *simulation) retire(w *worker) {
	s.closeStore(w)
	heap.Remove(&s.agenda, w.place)
	w.engine, w.closed, w.leftAt = nil, false, s.now
	if w.onLeave != nil {
		w.onLeave()
	}
}

// roll replaces the first fleet's workers, one at a time from this one on.
func (s *simulation) roll(place int) {
	if place == s.Workers {
		return
	}
	s.join(place, func() {
		old := s.workers[place]
		old.onLeave = func() {
			s.replaced++
			s.roll(place + 1)
		}
		if old.leftAt == model.Never {
			s.drain(old, 0)
		} else {
			old.onLeave()
		}
	})
}

func (s *simulation) kill(w *worker) {
	s.closeStore(w)
	w.engine, w.closed, w.refusal, w.suspended, w.frozenAt, w.lost = nil, true, nil, "", model.Never, 0
	for _, v := range w.views {
		for _, a := range v.attempts {
			s.failLater(a, dispatch.Broken, errBroken)
		}
	}
}

// freeze also keeps the proxy's time limit for streams that stall.
func (s *simulation) freeze(w *worker) {
	if w.frozen() {
		return
	}
	since := s.now
	w.frozenAt, w.everFrozen = since, true
	s.after(s.idleTimeout(), func() {
		for _, v := range w.views {
			for _, a := range slices.Clone(v.attempts) {
				if w.frozenAt == since && a.streaming {
					s.fail(a, dispatch.Failure{Fault: dispatch.Stalled, Cause: errStalled})
				}
			}
		}
	})
}
