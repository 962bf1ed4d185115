package dispatch

import (
	"time"

	"github.com/stoker-llm/stoker/internal/route"
)

// An Attempt is one worker's try at a request. It holds one reservation, and a second if it
// is split. Finish or Fail releases them. After either, its methods do nothing.
type Attempt struct {
	Worker      Worker
	Reservation *route.Reservation
	// Prefill is nil unless another worker computes the prompt.
	Prefill *Prefill
	// Carried is the number of the reply's tokens that this attempt gets as prompt.
	Carried int
	// StaysUntil is the time before which the request is not to be moved off a silent worker.
	StaysUntil time.Time

	leg      *Leg
	usage    Usage
	decoding bool
	failed   bool // By the worker's doing, and not the client's.
	ended    bool
	diverted bool // Its start was not seen, so its timing must teach nothing.
}

// Usage counts an attempt's tokens so far.
type Usage struct {
	// Prompt and Cached are the engine's counts, or -1 until it gives them.
	Prompt, Cached int
	// Output is the engine's count, or until it gives one the number of chunks.
	Output int
}

// NoUsage is that of a reply which has not begun.
var NoUsage = Usage{Prompt: -1, Cached: -1}

// WorkerID returns the id of the attempt's worker.
func (a *Attempt) WorkerID() string { return a.Reservation.Worker.ID() }

// FirstToken marks the end of the prefill. Only a streamed reply with status 200 shows one.
func (a *Attempt) FirstToken(now time.Time) {
	if a.decoding || a.ended {
		return
	}
	a.decoding = true
	if a.Prefill != nil {
		a.Prefill.Done(now, -1)
	}
	if !a.diverted {
		a.Reservation.FirstToken(now)
	}
	a.leg.answered(now, a.WorkerID(), false)
	if l, c := a.leg, a.leg.call; l.firstToken.IsZero() {
		l.firstToken = now
		c.dispatcher.config.Meter.FirstToken(now.Sub(c.Arrived))
	}
	a.leg.call.Enter(Streaming)
}

// Progress says that the engine has sent something, and how far the reply has come. It takes no lock.
func (a *Attempt) Progress(now time.Time, usage Usage) {
	if !a.ended {
		if a.decoding && usage.Output > a.usage.Output { // Only tokens show that the engine serves.
			a.Worker.Heard(now)
			if usage.Output > 1 {
				a.Reservation.Delivered(now)
			}
		}
		a.usage = usage
		a.leg.call.trail.output.Store(int64(usage.Output + a.Carried))
		if !a.diverted {
			a.Reservation.Progress(usage.Output)
		}
	}
}

// Rejected says that the engine called the request the client's mistake, as with status 400.
// Call it before Finish.
func (a *Attempt) Rejected(now time.Time) {
	if !a.ended {
		a.failed = true
		miss(now, a.Reservation)
	}
}

// miss counts the request against the worker, unless there are no others to compare it with.
func miss(now time.Time, res *route.Reservation) {
	if !res.Alone {
		res.Worker.Owner().(Worker).Missed(now, res.Rank)
	}
}

// Movable reports whether the request would be tried on another worker if it were broken off before any output.
func (a *Attempt) Movable() bool { return a.movable(a.Reservation) }

// PrefillMovable is Movable for the prefill half.
func (a *Attempt) PrefillMovable() bool { return a.optional() || a.movable(a.Prefill.Reservation) }

func (a *Attempt) movable(res *route.Reservation) bool {
	return !res.Alone && a.leg.fruitless < a.leg.call.dispatcher.config.MaxRetries
}

// optional reports whether the attempt is split although its engines can serve a request alone.
func (a *Attempt) optional() bool { return a.Prefill != nil && !a.Reservation.AtOnce }

// Finish ends an attempt after which nothing is tried again. Served is false if the
// client left, or got the engine's refusal of its own mistake. Call it before the client
// can learn of the end, so that its next turn does not find the worker still counted busy.
func (a *Attempt) Finish(now time.Time, served bool) {
	if a.ended {
		return
	}
	a.release(now, served)
	l := a.leg
	if !served {
		l.call.endTry(now, Unserved)
		return
	}
	l.call.endTry(now, Served)
	l.served = true
	l.answered(now, a.WorkerID(), true)
	for _, s := range l.suspects {
		s.convict(now)
	}
	l.suspects = nil
	if !l.request.Clerical {
		a.Worker.Succeeded(now)
	}
}

func (a *Attempt) release(now time.Time, served bool) {
	a.ended = true
	if a.Prefill != nil {
		a.Prefill.end(now, route.Outcome{Served: served, Failed: a.failed && !served})
	}
	a.Reservation.Release(now, route.Outcome{Served: served, Failed: a.failed && !served, CachedTokens: max(a.usage.Cached, 0), HasCached: a.usage.Cached >= 0})
}
