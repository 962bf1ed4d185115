package proxy

import (
	"errors"
	"os"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/stoker-llm/stoker/internal/engine/upstream"
	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/proxy/migrate"
	"github.com/stoker-llm/stoker/internal/route"
)

const (
	// maxBlameless bounds one request's moves from workers that it could not
	// connect to or that were drained. These count against no other limit.
	maxBlameless = 16
	// fruitfulBytes is the new text by which an attempt shows that the request is getting somewhere, and not just killing engines.
	fruitfulBytes = 256
)

// Recovery says how far a request is carried past failing workers. The zero value moves it only from those that refuse the connection.
type Recovery struct {
	// MaxRetries bounds the further attempts after failures in a row that gave the
	// client little or no new text. A request that crashes engines reaches one more than this many.
	MaxRetries int
	// RetryBudget is the share of a retry that each request earns.
	RetryBudget float64
	// MaxMigrations bounds the times that one stream goes on elsewhere after new text.
	MaxMigrations int
}

// recovery is what a request remembers from one attempt to the next.
type recovery struct {
	transcript *migrate.Stream // Nil unless the stream may be migrated.
	carried    int             // Tokens of the reply that the latest attempt got as prompt.
	length     int             // Of the transcript, when that attempt began.

	retries, migrations  int
	fruitless, blameless int // Failures in a row with little new text, and moves that cost nothing.
	avoid                []string
	// suspects answered with an error or fell silent. Whose fault that was shows only when another worker serves the request.
	suspects []suspect
}

// forward tries workers until the client has its reply.
func (x *exchange) forward() *failure {
	x.budget.begin()
	defer x.budget.end()
	var err error
	if x.reservation, x.worker, err = x.Fleet.Reserve(x.r.Context(), x.request); err != nil {
		return x.placementFailure(err)
	}
	x.placed = time.Now()
	for req, body := x.request, x.body.data; ; {
		s := x.attempt(body)
		if s == nil || errors.Is(s.cause, migrate.ErrEnded) {
			x.settle()
			return nil
		}
		x.reservation.Release(time.Now(), route.Outcome{})
		f, again := x.judge(s)
		if again && x.sent == someEvents {
			var why error
			if req, body, why = x.resume(); errors.Is(why, migrate.ErrEnded) {
				return nil
			} else if why != nil {
				again = false
				f.message += "; the reply cannot be continued: " + why.Error()
			}
		}
		if !again || !x.permit(s) || !x.move(req, s) {
			return x.giveUp(s, f)
		}
	}
}

// permit counts another attempt against the limits, and reports whether they allow it.
func (x *exchange) permit(s *setback) bool {
	gained := 0
	if x.transcript != nil {
		gained, x.length = x.transcript.Length()-x.length, x.transcript.Length()
	}
	if s.midStream = gained > 0; gained >= fruitfulBytes {
		x.fruitless = 0
	}
	switch {
	case x.request.Pin != "":
		return false
	case errors.Is(s.cause, migrate.ErrAgain): // It comes once at most.
		return true
	case errors.Is(s.cause, upstream.ErrUnreachable), s.drained():
		x.blameless++
		return x.blameless < maxBlameless
	case gained < fruitfulBytes:
		x.fruitless++
	}
	if s.midStream {
		return x.migrations < x.MaxMigrations && x.fruitless <= max(x.MaxRetries, 1)
	}
	s.costly = true
	return x.fruitless <= x.MaxRetries
}

// afford spends from the budget, once there is a worker to spend it on.
func (x *exchange) afford(s *setback) bool {
	if s.costly && !x.budget.spend(time.Now()) {
		x.recoveries.refused.Inc()
		return false
	}
	return true
}

// move reserves another worker than the one that has just failed.
func (x *exchange) move(req *route.Request, s *setback) bool {
	for range maxBlameless {
		next := *req
		next.Resumed, next.Avoid = true, x.avoid
		reservation, worker, err := x.Fleet.Reserve(x.r.Context(), &next)
		if err != nil {
			return false
		}
		worth := x.worthTrying(worker, s)
		if worth && x.afford(s) {
			x.countMove(s)
			x.reservation, x.worker, x.reader = reservation, worker, newReplyReader(x.api)
			if x.transcript != nil {
				x.transcript.GoesTo(worker.Kind())
			}
			return true
		}
		reservation.Release(time.Now(), route.Outcome{})
		if worth || slices.Contains(x.avoid, worker.ID) { // The budget is spent, or there is no other.
			return false
		}
		x.avoid = append(slices.Clip(x.avoid), worker.ID)
	}
	return false
}

func (x *exchange) worthTrying(worker *fleet.Worker, s *setback) bool {
	switch {
	case x.carried > 0 && worker.Kind() != x.worker.Kind() && !worker.Kind().Traits().Continues:
		return false // It might begin the reply afresh.
	case s.refusal != nil || s.words != nil:
		return !slices.Contains(x.avoid, worker.ID)
	}
	// One that broke off an earlier attempt may have restarted since.
	return worker != x.worker || errors.Is(s.cause, migrate.ErrAgain)
}

func (x *exchange) countMove(s *setback) {
	reason := "broken"
	switch {
	case errors.Is(s.cause, migrate.ErrAgain):
		return
	case errors.Is(s.cause, upstream.ErrUnreachable):
		reason = "unreachable"
	case s.refusal != nil || s.words != nil:
		reason = "error"
	case errors.Is(s.cause, os.ErrDeadlineExceeded):
		reason = "stalled"
	}
	if s.midStream {
		x.migrations++
		x.recoveries.migrations.WithLabelValues("continued").Inc()
		x.log().Info("continuing a stream on another worker", "worker", x.worker.ID, "error", s.cause)
		return
	}
	x.retries++
	x.recoveries.retries.WithLabelValues(reason).Inc()
	x.log().Info("trying another worker", "worker", x.worker.ID, "error", s.cause)
}

// giveUp returns the last word on a request that no worker served. The log gets the cause, which may name addresses.
func (x *exchange) giveUp(s *setback, f *failure) *failure {
	if x.r.Context().Err() != nil {
		return x.interrupted()
	}
	x.log().Warn("request failed", "worker", x.worker.ID, "error", s.cause)
	if x.sent == someEvents {
		x.recoveries.migrations.WithLabelValues("failed").Inc()
	}
	switch {
	case s.refusal != nil && x.sent == nothing:
		x.reader.failed = errors.Is(s.cause, errAborted)
		x.writeWhole(s.refusal.reply, s.refusal.body)
		return nil
	case errors.Is(s.cause, upstream.ErrUnreachable) && x.sent == nothing && x.request.Pin != "":
		return x.placementFailure(route.ErrPinNotRoutable)
	case errors.Is(s.cause, upstream.ErrUnreachable) && x.sent == nothing && x.fruitless == 0:
		return routingFailure(route.ErrNoWorker, x.request)
	}
	return f
}

type recoveryMetrics struct {
	retries, migrations *prometheus.CounterVec
	refused             prometheus.Counter
}

func newRecoveryMetrics(registry prometheus.Registerer) *recoveryMetrics {
	counters := func(name, help, label string, values ...string) *prometheus.CounterVec {
		vec := promauto.With(registry).NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, []string{label})
		for _, value := range values {
			vec.WithLabelValues(value)
		}
		return vec
	}
	return &recoveryMetrics{
		retries: counters("stoker_retries_total", "Requests sent on to another worker, by how the one before failed.",
			"reason", "unreachable", "broken", "stalled", "error"),
		migrations: counters("stoker_migrations_total", "Streams whose worker failed: continued on another, or ended with an error event.",
			"result", "continued", "failed"),
		refused: promauto.With(registry).NewCounter(prometheus.CounterOpts{Name: "stoker_retries_refused_total", Help: "Retries that --retry-budget did not allow."}),
	}
}
