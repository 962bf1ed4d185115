// Package dispatch is the life of a request, whoever carries its bytes: finding
// it a worker, following its progress, judging a failure, trying again, and
// reporting the end. It knows nothing of HTTP, reads no clock and starts no
// goroutine. The proxy and the simulator both drive it, like this:
//
//	call := dispatcher.Begin(now, id, route)
//	call.Describe(request)
//	for {
//		attempt, err := call.Reserve(now, wake) // After ErrQueued, again once wake is called.
//		// If there is an attempt.Prefill, send the prompt to its worker, and call its Done.
//		// Send the request to attempt.Worker, and pass on what comes back:
//		attempt.FirstToken(now)
//		attempt.Progress(now, usage)
//		attempt.Finish(now, served) // Or:
//		if !attempt.Fail(now, failure) || !call.Retry() {
//			break
//		}
//	}
//	report := call.End(now, status)
//
// Package realtime does the waiting for callers that live by the wall clock.
package dispatch

import (
	"errors"
	"log/slog"
	"time"

	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/route/replica"
)

// A Worker is the Owner of a route.Worker. It is told what requests meet there.
type Worker interface {
	// Heard says that the engine has sent tokens. It is called for every chunk.
	Heard(now time.Time)
	// Succeeded and Missed count a request for or against the worker, whoever was at fault.
	// Failed follows a miss that has proved to be the worker's fault.
	Succeeded(now time.Time)
	Missed(now time.Time, rank uint32)
	Failed(missedAt time.Time, cause error)
	// Unreachable says that no connection could be made.
	Unreachable(now time.Time, cause error)
}

// A Catalog knows more of the models than the router does.
type Catalog interface {
	// Roomiest returns the id of the model's ready worker with the longest context, or "".
	Roomiest(model string) string
	// Expects reports whether a model has a worker, or had one lately.
	Expects(now time.Time, model string) bool
}

// A Meter counts what happens before a request ends, and so cannot wait for its Report.
type Meter interface {
	// FirstToken gives the time from a request's arrival to its first token.
	FirstToken(wait time.Duration)
	// Retried gives one of RetryReasons. RetryRefused says that the budget did not allow a retry.
	Retried(reason string)
	RetryRefused()
	// Migrated says that a stream's worker failed, and whether the stream went on from another.
	Migrated(continued bool)
}

// Config holds a Dispatcher's parts. Replica, Peers and Observers may be nil, and so may Lives if no call is identified.
type Config struct {
	Router *route.Router
	// Replica shares the Router's queue with other routers.
	Replica *replica.Replica
	Peers   Peers
	Catalog Catalog
	// Lives describes the workers of a model.
	Lives func(model string) []Life
	Limits
	Meter Meter
	// Observers get the Report of every request, on its goroutine. They must be quick, and not keep it.
	Observers []func(*Report)
	Log       *slog.Logger
}

// A Dispatcher holds what one router's requests share. It is safe for concurrent use.
type Dispatcher struct {
	config Config
	budget budget
	gaps   gaps
	watch  watch
}

// New returns a dispatcher with no requests.
func New(config Config) *Dispatcher {
	return &Dispatcher{
		config: config, budget: budget{share: config.RetryBudget}, gaps: gaps{table: map[service]*gap{}},
		watch: watch{reach: max(minReach, config.MaxRetries+1), peers: config.Peers, running: map[uint64]*history{}, failing: map[uint64]*history{}},
	}
}

// Limits returns those that it was made with.
func (d *Dispatcher) Limits() Limits { return d.config.Limits }

// Tick sends on the waiting requests that time alone has made ready. It returns when to
// call it next, or the zero time when nothing waits. Call it also after each ErrQueued.
func (d *Dispatcher) Tick(now time.Time) (next time.Time) {
	if d.config.Replica != nil {
		return d.config.Replica.Tick(now)
	}
	return d.config.Router.Tick(now)
}

// A waiter is a request in the router's queue, or on its way there over the bus.
type waiter interface{ Cancel() bool }

// submit is the router's Submit, by way of the other routers if there are any.
func (d *Dispatcher) submit(now time.Time, req *route.Request, ready func(*route.Reservation, error)) (*route.Reservation, waiter, error) {
	if d.config.Replica != nil {
		if held := d.config.Replica.Hold(now, req, ready); held != nil {
			return nil, held, nil
		}
	}
	reservation, queued, err := d.config.Router.Submit(now, req, ready)
	if queued == nil {
		return reservation, nil, err
	}
	return nil, queued, nil
}

// fallBack has the last word on a request for which the router found no worker.
// A prompt that fits none goes to the one with the longest context, so that the
// client gets the engine's own refusal.
func (d *Dispatcher) fallBack(now time.Time, req *route.Request, err error) (reservation *route.Reservation, _ error) {
	if errors.Is(err, route.ErrTooLong) {
		light := route.Request{Model: req.Model, Light: true, Pin: req.Pin, PinRank: req.PinRank, Only: req.Only}
		if light.Pin == "" && light.Only == nil {
			light.Pin = d.config.Catalog.Roomiest(req.Model)
		}
		reservation, err = d.config.Router.Reserve(now, &light)
	}
	if errors.Is(err, route.ErrUnknownModel) && d.config.Catalog.Expects(now, req.Model) { // Its last worker has just left.
		err = route.ErrNoWorker
	}
	return reservation, err
}
