package dispatch

import (
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/stoker-llm/stoker/internal/route"
)

// ErrQueued means that a request waits in the router's queue.
var ErrQueued = errors.New("the request is queued")

// A Call is one request, from its arrival to its end. Only one goroutine at a
// time may use it and its attempts.
type Call struct {
	// ID names the request in logs and in its Report. TraceID, if the caller sets it, is logged too.
	ID, TraceID string
	Arrived     time.Time

	dispatcher *Dispatcher
	route      string
	request    *route.Request // As described.
	next       Sequel         // What the next attempt is for.
	ticket     *ticket        // Nil unless the request is queued.
	// attempts lists them all, oldest first. The Limits bound it.
	attempts           []*Attempt
	placed, firstToken time.Time
	begun, served      bool
	recovery
}

// Begin starts a call, which must be ended with End. Route names its kind, such as "POST /v1/completions".
func (d *Dispatcher) Begin(now time.Time, id, route string) *Call {
	return &Call{ID: id, Arrived: now, dispatcher: d, route: route}
}

// Describe says what the router is to place. The caller may go on changing it until Reserve.
func (c *Call) Describe(req *route.Request) { c.request, c.next = req, Sequel{Request: req} }

// Request returns what Describe was given, or nil.
func (c *Call) Request() *route.Request { return c.request }

// Log returns a logger whose lines name the request.
func (c *Call) Log() *slog.Logger {
	log := c.dispatcher.config.Log.With("request_id", c.ID)
	if c.TraceID != "" {
		log = log.With("trace_id", c.TraceID)
	}
	return log
}

// Reserve chooses a worker and counts the request against it. After a Retry it
// finds one that is worth trying, or fails with ErrNoRetry. Otherwise its errors
// are those of route.Router.Submit. An attempt that is still open stays so.
//
// If the error is ErrQueued, wake is called once when there is an answer, and the
// caller then calls Reserve again to take it. That call of wake may come from any
// goroutine, even before Reserve has returned. It must not block or call the router.
func (c *Call) Reserve(now time.Time, wake func()) (*Attempt, error) {
	if !c.begun {
		c.begun = true
		c.dispatcher.budget.begin()
	}
	for {
		reservation, err := c.place(now, wake)
		switch {
		case errors.Is(err, ErrQueued), err != nil && c.failed == nil:
			return nil, err
		case err != nil:
			return nil, ErrNoRetry
		case c.failed == nil:
			return c.begin(now, reservation), nil
		}
		taken, more := c.move(now, reservation)
		if taken {
			return c.begin(now, reservation), nil
		}
		reservation.Release(now, route.Outcome{})
		if !more {
			return nil, ErrNoRetry
		}
	}
}

// place submits the next request to the router, or takes the answer for which it was queued.
func (c *Call) place(now time.Time, wake func()) (reservation *route.Reservation, err error) {
	if c.ticket == nil {
		t := &ticket{request: c.next.Request, wake: wake}
		if c.failed != nil {
			t.request = new(*t.request)
			t.request.Resumed, t.request.Avoid = true, c.avoid
		}
		c.ticket = t
		reservation, t.waiter, err = c.dispatcher.submit(now, t.request, t.answer)
		if t.waiter != nil {
			return nil, ErrQueued
		}
	} else if reservation, err = c.ticket.take(); errors.Is(err, ErrQueued) {
		return nil, err
	}
	req := c.ticket.request
	c.ticket = nil
	if err != nil {
		return c.dispatcher.fallBack(now, req, err)
	}
	return reservation, nil
}

func (c *Call) begin(now time.Time, reservation *route.Reservation) *Attempt {
	a := &Attempt{
		Reservation: reservation, Worker: reservation.Worker.Owner().(Worker), Carried: c.next.Carried,
		call: c, usage: NoUsage,
	}
	if len(c.attempts) == 0 {
		c.placed = now
	}
	c.attempts = append(c.attempts, a)
	return a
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
		reservation.Release(t.cancelledAt, route.Outcome{})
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
	reservation.Release(now, route.Outcome{})
}

// Release takes the request out of the queue, and frees every worker that it still
// holds. End does so too; this is for a caller with something slow to do before.
func (c *Call) Release(now time.Time) {
	if t := c.ticket; t != nil && t.waiter != nil {
		t.cancel(now)
	}
	c.ticket = nil
	for _, a := range c.attempts {
		a.Finish(now, false)
	}
}

// End releases what is left, and gives the observers the Report, which it returns.
// It is called once, on every path. Status is the code that the client got.
func (c *Call) End(now time.Time, status int) *Report {
	c.Release(now)
	if c.begun {
		c.dispatcher.budget.end()
	}
	report := c.report(now, status)
	for _, observe := range c.dispatcher.config.Observers {
		observe(report)
	}
	return report
}
