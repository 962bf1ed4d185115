package dispatch

import (
	"log/slog"
	"time"
)

// A Call is one request, from its arrival to its end. Only one goroutine at a
// time may use it and its attempts, but for Prefill.Done.
type Call struct {
	// ID names the request in logs and in its Report. TraceID, if the caller sets it, is logged too.
	ID, TraceID string
	Arrived     time.Time
	// Origin is for the caller to fill in.
	Origin Origin
	// Model and Refusal are as in the Report, and for the caller to fill in too.
	Model, Refusal string

	dispatcher *Dispatcher
	route      string
	Leg
	begun   bool
	account account
	pace    Pace
	trail   trail
}

// Begin starts a call, which must be ended with End. Route names its kind, such as "POST /v1/completions".
func (d *Dispatcher) Begin(now time.Time, id, route string) *Call {
	c := &Call{ID: id, Arrived: now, dispatcher: d, route: route}
	c.call = c
	c.trail.shown.Tries = c.trail.first[:0]
	c.describe(&c.trail.shown, Reading)
	return c
}

// Log returns a logger whose lines name the request.
func (c *Call) Log() *slog.Logger {
	log := c.dispatcher.config.Log.With("request_id", c.ID)
	if c.TraceID != "" {
		log = log.With("trace_id", c.TraceID)
	}
	return log
}

// Release takes the request out of the queue, and frees every worker that it still
// holds. End does so too; this is for a caller with something slow to do before.
func (c *Call) Release(now time.Time) { c.release(now) }

// End releases what is left, and gives the observers the Report, which it returns.
// It is called once, on every path. Status is the code that the client got.
func (c *Call) End(now time.Time, status int) *Report {
	c.Release(now)
	if c.begun {
		c.dispatcher.budget.end(c)
	}
	if c.history != nil {
		c.dispatcher.watch.end(c.history)
	}
	report := c.report(now, status)
	for _, observe := range c.dispatcher.config.Observers {
		observe(report)
	}
	return report
}
