package dispatch

import (
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/stoker-llm/stoker/internal/route"
)

// ErrQueued means that a request waits in the router's queue.
var ErrQueued = errors.New("the request is queued")

// A Leg is a call's way through the queue and its attempts, of which it has one at a time.
type Leg struct {
	call    *Call
	request *route.Request // As described.
	next    Sequel         // What the next attempt is for.
	ticket  *ticket        // Nil unless the request is queued.
	attempt *Attempt       // The latest, or nil.

	placed, firstToken time.Time
	served             bool
	recovery
	suspicion
}

// Describe says what the router is to place. The caller may go on changing it until Reserve.
func (l *Leg) Describe(req *route.Request) { l.request, l.next = req, Sequel{Request: req} }

// Request returns what Describe was given, or nil.
func (l *Leg) Request() *route.Request { return l.request }

// Reserve chooses a worker and counts the request against it. After a Retry it
// finds one that is worth trying, or fails with ErrNoRetry. Otherwise its errors
// are ErrPoison and those of route.Router.Submit.
//
// If the error is ErrQueued, wake is called once when there is an answer, and the
// caller then calls Reserve again to take it. That call of wake may come from any
// goroutine, even before Reserve has returned. It must not block or call the router.
func (l *Leg) Reserve(now time.Time, wake func()) (*Attempt, error) {
	if c := l.call; !c.begun {
		c.begun = true
		c.dispatcher.budget.begin(c)
	}
	for {
		reservation, err := l.place(now, wake)
		switch {
		case errors.Is(err, ErrQueued), err != nil && l.failed == nil:
			return nil, err
		case err != nil:
			return nil, ErrNoRetry
		}
		taken, more := false, true
		if l.failed == nil {
			taken = l.enter(now, reservation)
		} else {
			taken, more = l.move(now, reservation)
		}
		if taken {
			return l.begin(now, reservation), nil
		}
		withdraw(now, reservation)
		if !more {
			return nil, ErrNoRetry
		}
	}
}

// place submits the next request to the router, or takes the answer for which it was queued.
func (l *Leg) place(now time.Time, wake func()) (reservation *route.Reservation, err error) {
	if l.ticket == nil {
		t := &ticket{wake: wake}
		t.request, err = l.steer(now)
		if err != nil {
			return nil, err
		}
		l.ticket = t
		reservation, t.waiter, err = l.call.dispatcher.submit(now, t.request, t.answer)
		if t.waiter != nil {
			l.call.Enter(Queued)
			return nil, ErrQueued
		}
	} else if reservation, err = l.ticket.take(); errors.Is(err, ErrQueued) {
		return nil, err
	}
	req := l.ticket.request
	l.ticket = nil
	if err != nil {
		return l.call.dispatcher.fallBack(now, req, err)
	}
	return reservation, nil
}

// steer returns the next request, with what is known of where it should not go.
func (l *Leg) steer(now time.Time) (*route.Request, error) {
	due, avoid := l.lackers(now)
	if l.failed != nil {
		avoid = slices.Concat(due, avoid) // A request asks only one of them again.
	}
	only, apart := l.quarantine(now, slices.Concat(avoid, l.avoid))
	switch {
	case only != nil && len(only) == 0:
		return nil, ErrPoison
	case l.failed == nil && only == nil && len(avoid)+len(apart) == 0:
		return l.next.Request, nil
	}
	req := *l.next.Request
	req.Resumed, req.Avoid = l.failed != nil, slices.Concat(apart, avoid, l.avoid)
	if only != nil {
		req.Only = slices.DeleteFunc(only, func(id string) bool { return req.Only != nil && !slices.Contains(req.Only, id) })
	}
	return &req, nil
}

// answered is called when a worker has given a first token, or the complete reply.
func (l *Leg) answered(now time.Time, worker string, complete bool) {
	l.noteGaps(now, worker)
	if complete {
		l.clear(now)
		l.call.dispatcher.budget.served(now, l.call)
	}
}

func (l *Leg) begin(now time.Time, reservation *route.Reservation) *Attempt {
	if l.attempt != nil {
		l.attempt.Finish(now, false)
	}
	l.attempt = &Attempt{Reservation: reservation, Worker: reservation.Worker.Owner().(Worker), Carried: l.next.Carried, leg: l, usage: NoUsage}
	if half := reservation.Prefill; half != nil {
		l.attempt.Prefill = &Prefill{Worker: half.Worker.Owner().(Worker), Reservation: half, decode: reservation}
	}
	l.attempt.StaysUntil = now.Add(stayFactor * l.silence)
	if l.placed.IsZero() {
		l.placed = now
	}
	l.call.addTry(now)
	return l.attempt
}

// release takes the leg out of the queue, or off its worker.
func (l *Leg) release(now time.Time) {
	if t := l.ticket; t != nil && t.waiter != nil {
		t.cancel(now)
	}
	l.ticket = nil
	if l.attempt != nil {
		l.attempt.Finish(now, false)
	}
	l.leave(now, nil, noStrike)
}

// A ticket is a place in the queue. The answer comes on whichever goroutine frees a worker.
type ticket struct {
	request *route.Request
	waiter  waiter
	wake    func()

	mu          sync.Mutex
	answered    bool
	reservation *route.Reservation
	err         error
	cancelled   bool
	cancelledAt time.Time
}

func (t *ticket) answer(reservation *route.Reservation, err error) {
	t.mu.Lock()
	t.answered, t.reservation, t.err = true, reservation, err
	cancelled := t.cancelled
	t.mu.Unlock()
	if cancelled {
		withdraw(t.cancelledAt, reservation)
	} else {
		t.wake()
	}
}

func (t *ticket) take() (*route.Reservation, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.answered {
		return nil, ErrQueued
	}
	return t.reservation, t.err
}

// cancel leaves the queue. If that is too late, whichever of cancel and answer comes second releases the worker.
func (t *ticket) cancel(now time.Time) {
	if t.waiter.Cancel() {
		return
	}
	t.mu.Lock()
	t.cancelled, t.cancelledAt = true, now
	reservation := t.reservation
	t.mu.Unlock()
	withdraw(now, reservation)
}
