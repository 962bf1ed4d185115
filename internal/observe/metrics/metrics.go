// Package metrics counts requests for Prometheus, whichever front door they came by.
package metrics

import (
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/stoker-llm/stoker/internal/dispatch"
)

// Requests is a dispatch.Meter, and an observer of reports.
// No label holds a client's text: routes come from our list, and models from the engines'.
type Requests struct {
	requests              *prometheus.CounterVec
	tokens                *tokens
	firstToken, duration  prometheus.Histogram
	retries, migrations   *prometheus.CounterVec
	retriesRefused, split prometheus.Counter
}

// New registers the metrics. A model has series for as long as serves reports true of it.
func New(registry prometheus.Registerer, serves func(model string) bool) *Requests {
	counts := &tokens{serves: serves, models: map[string]*tokenCounts{}}
	registry.MustRegister(counts)
	auto := promauto.With(registry)
	seconds := func(name, help string) prometheus.Histogram {
		return auto.NewHistogram(prometheus.HistogramOpts{Name: name, Help: help, Buckets: prometheus.ExponentialBuckets(0.005, 2, 17)})
	}
	counters := func(name, help, label string, values ...string) *prometheus.CounterVec {
		vec := auto.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, []string{label})
		for _, value := range values {
			vec.WithLabelValues(value)
		}
		return vec
	}
	return &Requests{
		retries: counters("stoker_retries_total", "Requests sent to another worker because the last was unreachable, broken or stalled, or gave an error.", "reason", dispatch.RetryReasons...),
		migrations: counters("stoker_migrations_total", "Streams whose worker failed: continued on another, or failed.",
			"result", "continued", "failed"),
		retriesRefused: auto.NewCounter(prometheus.CounterOpts{Name: "stoker_retries_refused_total", Help: "Retries that --retry-budget did not allow."}),
		split:          auto.NewCounter(prometheus.CounterOpts{Name: "stoker_split_requests_total", Help: "Served requests whose prompt one worker computed for another."}),
		requests: auto.NewCounterVec(prometheus.CounterOpts{
			Name: "stoker_requests_total",
			Help: "Finished requests. The code is 499 when the client left, and 502 or 504 when a stream broke.",
		}, []string{"route", "code"}),
		tokens:     counts,
		firstToken: seconds("stoker_time_to_first_token_seconds", "Time from arrival to the first token of a streamed reply."),
		duration:   seconds("stoker_request_duration_seconds", "Time from arrival to the end of a served request."),
	}
}

// FirstToken counts the wait for a stream's first token.
func (m *Requests) FirstToken(wait time.Duration) { m.firstToken.Observe(wait.Seconds()) }

// Retried counts a retry.
func (m *Requests) Retried(reason string) { m.retries.WithLabelValues(reason).Inc() }

// RetryRefused counts a retry that the budget did not allow.
func (m *Requests) RetryRefused() { m.retriesRefused.Inc() }

// Migrated counts a stream whose worker failed.
func (m *Requests) Migrated(continued bool) {
	result := "failed"
	if continued {
		result = "continued"
	}
	m.migrations.WithLabelValues(result).Inc()
}

// Observe counts a request that has ended.
func (m *Requests) Observe(r *dispatch.Report) {
	m.requests.WithLabelValues(r.Route, strconv.Itoa(r.Status)).Inc()
	if !r.Served {
		return
	}
	m.duration.Observe(r.Ended.Sub(r.Arrived).Seconds())
	m.tokens.observe(r)
	if r.PrefillWorker != "" {
		m.split.Inc()
	}
}
