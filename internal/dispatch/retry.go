package dispatch

import (
	"errors"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/route"
)

const (
	// maxFreeMoves bounds one request's moves that count against no other limit,
	// and the workers that one retry may pass over.
	maxFreeMoves = 16
	// progressBytes is the new text by which an attempt shows that the request is getting somewhere, and not just killing engines.
	progressBytes = 256
)

// ErrNoRetry means that no other worker is worth trying, or that the budget is spent.
var ErrNoRetry = errors.New("the request cannot be tried again")

// Limits says how far a request is carried past failing workers. The zero value moves it only from those that it cannot reach or that are drained.
type Limits struct {
	// MaxRetries bounds the further attempts after failures in a row that gave the
	// client little or no new text. A request that crashes engines reaches one more than this many.
	MaxRetries int
	// RetryBudget is the share of a retry that each request earns.
	RetryBudget float64
	// MaxMigrations bounds the times that one stream goes on elsewhere after new text.
	MaxMigrations int
}

// DefaultLimits are a router's, unless its operator says otherwise.
var DefaultLimits = Limits{MaxRetries: 3, RetryBudget: 0.2, MaxMigrations: 8}

// DefaultIdleTimeout is how long a stream may stall before its attempt fails as Stalled. Whoever carries it keeps the time.
const DefaultIdleTimeout = 2 * time.Minute

// A Sequel is the request that goes on with a stream of which the client has a part.
type Sequel struct {
	Request *route.Request
	// Carried is the number of the reply's tokens that Request has in its prompt.
	Carried int
	// Suits, unless it is nil, says whether a worker can go on with the stream.
	Suits func(Worker) bool
}

// recovery is what a request remembers from one attempt to the next.
type recovery struct {
	// failed is the attempt whose failure is being made good, or nil.
	failed  *Attempt
	failure Failure
	// migrating says that it failed after new text, and budgeted that its retry comes out of the budget.
	migrating, budgeted bool
	passedOver          int

	textBytes           int // When the last failure came.
	retries, migrations int
	fruitless           int // Failures in a row with little new text.
	freeMoves           int
	completedWith       int // The reply's tokens, if Complete was called.
	avoid               []string
	suspects            []suspect
}

// Retry counts another attempt at the same request against the limits, and
// reports whether they allow it. If so, Reserve finds its worker.
func (c *Call) Retry() bool {
	limits, fault := c.dispatcher.config.Limits, c.failure.Fault
	gained := c.failure.TextBytes - c.textBytes
	c.textBytes, c.migrating, c.budgeted, c.passedOver = c.failure.TextBytes, gained > 0, false, 0
	if gained >= progressBytes {
		c.fruitless = 0
	}
	switch {
	case c.request.Pin != "":
		return false
	case fault == Reworded:
		return true
	case rules[fault].free:
		c.freeMoves++
		return c.freeMoves < maxFreeMoves
	case gained < progressBytes:
		c.fruitless++
	}
	if c.migrating {
		return c.migrations < limits.MaxMigrations && c.fruitless <= max(limits.MaxRetries, 1)
	}
	c.budgeted = true
	return c.fruitless <= limits.MaxRetries
}

// Continue is Retry for a stream that has begun. The sequel keeps the first request's priority, tenant and list of workers.
func (c *Call) Continue(sequel Sequel) bool {
	next, first := sequel.Request, c.request
	next.Priority, next.Tenant, next.Only = first.Priority, first.Tenant, first.Only
	c.next = sequel
	return c.Retry()
}

// Complete says that the failed attempt had given all of the reply's text, in so
// many tokens, and that the caller has closed the stream itself.
func (c *Call) Complete(outputTokens int) {
	c.served, c.completedWith, c.failed = true, outputTokens, nil
}

// GiveUp says that the client is told of the failure. It reports whether any engine
// failed the request, as opposed to none that could be reached. The log gets the cause, which may name addresses.
func (c *Call) GiveUp() (reached bool) {
	c.Log().Warn("request failed", "worker", c.failed.WorkerID(), "error", c.failure.Cause)
	if c.failure.Begun {
		c.dispatcher.config.Meter.Migrated(false)
	}
	return c.failure.Fault != Unreachable || c.fruitless > 0
}

// move decides whether a retry goes to the worker that the router has offered. If
// not, more says whether the router may have a better one.
func (c *Call) move(now time.Time, offer *route.Reservation) (taken, more bool) {
	meter, id := c.dispatcher.config.Meter, offer.Worker.ID()
	if !c.worthTrying(offer.Worker) {
		c.passedOver++
		more = !slices.Contains(c.avoid, id) && c.passedOver < maxFreeMoves
		c.shun(id)
		return false, more
	}
	// The budget is spent only once there is a worker to spend it on.
	if c.budgeted && !c.dispatcher.budget.spend(now) {
		meter.RetryRefused()
		return false, false
	}
	switch from := c.failed.WorkerID(); {
	case c.failure.Fault == Reworded:
	case c.migrating:
		c.migrations++
		meter.Migrated(true)
		c.Log().Info("continuing a stream on another worker", "worker", from, "error", c.failure.Cause)
	default:
		c.retries++
		meter.Retried(rules[c.failure.Fault].reason)
		c.Log().Info("trying another worker", "worker", from, "error", c.failure.Cause)
	}
	c.failed = nil
	return true, false
}

func (c *Call) worthTrying(worker *route.Worker) bool {
	switch fault := c.failure.Fault; {
	case c.next.Suits != nil && !c.next.Suits(worker.Owner().(Worker)):
		return false
	case rules[fault].answered:
		return !slices.Contains(c.avoid, worker.ID())
	default:
		return worker != c.failed.Reservation.Worker || fault == Reworded
	}
}
