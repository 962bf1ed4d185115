package dispatch

import (
	"errors"
	"log/slog"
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
	// A request that may have caused the silence for which it was moved stays stayFactor times as
	// long on its next worker. Work that nobody foresaw is thus not cut over and over.
	stayFactor = 4
)

// ErrNoRetry means that no other worker is worth trying, or that the budget is spent.
var ErrNoRetry = errors.New("the request cannot be tried again")

// Limits says how far a request is carried past failing workers. The zero value moves it only from those that it cannot reach, that are drained or that lack its route or model.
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
	culprit *route.Worker // The one of its workers that failed.
	// migrating says that it failed after new text, and budgeted that its retry comes out of the budget.
	migrating, budgeted bool
	passedOver          int
	// silence is how long a worker was silent, if the request stalled there and may have been the cause.
	silence time.Duration

	textBytes           int // When the last failure came.
	retries, migrations int
	fruitless           int // Failures in a row with little new text.
	freeMoves           int
	completedWith       int // The reply's tokens, if Complete was called.
	avoid               []string
	innocent            []string // Those of avoid that were only in a pair which failed.
	suspects            []suspect
	// retriedFrom lists the workers whose failures have cost a retry.
	retriedFrom []*route.Worker

	// lacking lists the workers that have denied having the request's service. Refusals counts those
	// and other answers that may be about the request, and askedEnough says that no more are needed.
	lacking     []string
	refusals    int
	refusedAt   time.Time
	askedEnough bool
}

// Retry counts another attempt at the same request against the limits, and
// reports whether they allow it. If so, Reserve finds its worker.
func (l *Leg) Retry() bool {
	limits, fault := l.call.dispatcher.config.Limits, l.failure.Fault
	gained := l.failure.TextBytes - l.textBytes
	l.textBytes, l.migrating, l.budgeted, l.passedOver = l.failure.TextBytes, gained > 0, false, 0
	if gained >= progressBytes {
		l.fruitless = 0
	}
	switch {
	case l.askedEnough, l.request.Pin != "" && !l.routersHalfFailed():
		return false
	case fault == Reworded:
		return true
	case fault == Lacking:
		return len(l.lacking) < maxAsked
	case rules[fault].free, l.failed.optional() && !l.failure.Begun: // The split was the router's doing.
		l.freeMoves++
		return l.freeMoves < maxFreeMoves
	case gained < progressBytes:
		l.fruitless++
	}
	if l.migrating {
		return l.migrations < limits.MaxMigrations && l.fruitless <= max(limits.MaxRetries, 1)
	}
	l.budgeted = true
	return l.fruitless <= limits.MaxRetries
}

// routersHalfFailed reports whether a pinned request was split, and may do better with another partner or room.
func (l *Leg) routersHalfFailed() bool {
	return l.failed.Prefill != nil && !l.failure.Begun && (l.failure.Fault == Unpaired || l.culprit.ID() != l.request.Pin)
}

// Continue is Retry for a stream that has begun. The sequel keeps the first request's priority, tenant and list of workers.
func (l *Leg) Continue(sequel Sequel) bool {
	next, first := sequel.Request, l.request
	next.Priority, next.Class, next.Tenant, next.Only = first.Priority, first.Class, first.Tenant, first.Only
	l.next = sequel
	return l.Retry()
}

// Complete says that the failed attempt had given all of the reply's text, in so
// many tokens, and that the caller has closed the stream itself.
func (l *Leg) Complete(outputTokens int) {
	l.served, l.completedWith, l.failed = true, outputTokens, nil
}

// GiveUp says that the client is told of the failure. It reports whether any engine
// failed the request, as opposed to none that could be reached. The log gets the cause, which may name addresses.
func (l *Leg) GiveUp() (reached bool) {
	l.failureLog().Warn("request failed", "worker", l.culprit.ID(), "error", l.failure.Cause)
	l.noteUnanimous()
	if l.failure.Begun {
		l.call.dispatcher.config.Meter.Migrated(false)
	}
	return l.failure.Fault != Unreachable || l.fruitless > 0
}

// failureLog names the prefiller too, if it may have been either half that failed.
func (l *Leg) failureLog() *slog.Logger {
	if l.failure.Fault == Unpaired {
		return l.call.Log().With("prefill_worker", l.attempt.Prefill.WorkerID())
	}
	return l.call.Log()
}

// move decides whether a retry goes to the worker that the router has offered. If
// not, more says whether the router may have a better one.
func (l *Leg) move(now time.Time, offer *route.Reservation) (taken, more bool) {
	meter := l.call.dispatcher.config.Meter
	// A worker may have been found to lack the service while the request waited for this offer.
	_, lackers := l.lackers(now)
	for half := offer; half != nil; half = half.Prefill {
		if id := half.Worker.ID(); slices.Contains(lackers, id) || !l.worthTrying(half.Worker) {
			l.passedOver++
			more = !slices.Contains(l.avoid, id) && l.passedOver < maxFreeMoves
			l.shun(id)
			return false, more
		}
	}
	if !l.enter(now, offer) {
		return false, true
	}
	// The budget is spent only once there is a worker to spend it on.
	if l.budgeted && !l.spend(now) {
		l.leave(now, nil, noStrike)
		meter.RetryRefused()
		return false, false
	}
	switch from := l.culprit.ID(); {
	case l.failure.Fault == Reworded:
	case l.migrating:
		l.migrations++
		l.call.editTry(func(t *Try) { t.Migrated = true })
		meter.Migrated(true)
		l.call.Log().Info("continuing a stream on another worker", "worker", from, "error", l.failure.Cause)
	default:
		l.retries++
		l.call.editTry(func(t *Try) { t.Retried = true })
		meter.Retried(rules[l.failure.Fault].reason)
		l.failureLog().Info("trying another worker", "worker", from, "error", l.failure.Cause)
	}
	l.failed = nil
	return true, false
}

// spend reports whether the budget allows a retry. One from a worker that has since gone
// out of service was that worker's fault, so the next still counts as the first.
func (l *Leg) spend(now time.Time) bool {
	first := !slices.ContainsFunc(l.retriedFrom, func(w *route.Worker) bool { return w.Status().Routable })
	l.retriedFrom = append(l.retriedFrom, l.culprit)
	return l.call.dispatcher.budget.spend(now, l.call, first)
}

func (l *Leg) worthTrying(worker *route.Worker) bool {
	switch fault := l.failure.Fault; {
	case l.next.Suits != nil && !l.next.Suits(worker.Owner().(Worker)):
		return false
	case rules[fault].answered:
		return !l.hasFailed(worker.ID())
	case fault == Broken && l.failed.Reservation.AtOnce && l.fruitless == 1: // A half is never sent twice, even over a stale connection.
		return true
	default:
		return worker != l.culprit || fault == Reworded || fault == Unpaired
	}
}
