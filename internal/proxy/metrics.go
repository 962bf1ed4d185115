package proxy

import (
	"strconv"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// No label holds a client's text: routes come from our list, and models from the engines'.
type metrics struct {
	requests             *prometheus.CounterVec
	tokens               *prometheus.CounterVec
	firstToken, duration prometheus.Histogram
}

func newMetrics(registry prometheus.Registerer) *metrics {
	auto := promauto.With(registry)
	seconds := func(name, help string) prometheus.Histogram {
		return auto.NewHistogram(prometheus.HistogramOpts{Name: name, Help: help, Buckets: prometheus.ExponentialBuckets(0.005, 2, 17)})
	}
	return &metrics{
		requests: auto.NewCounterVec(prometheus.CounterOpts{
			Name: "stoker_requests_total",
			Help: "Finished requests. The code is 499 when the client left, and 502 or 504 when a stream broke.",
		}, []string{"route", "code"}),
		tokens: auto.NewCounterVec(prometheus.CounterOpts{
			Name: "stoker_tokens_total",
			Help: "Tokens of served requests: prompt, predicted and output; reported_prompt and reported_cached from replies that count cached tokens.",
		}, []string{"model", "kind"}),
		firstToken: seconds("stoker_time_to_first_token_seconds", "Time from arrival to the first token of a streamed reply."),
		duration:   seconds("stoker_request_duration_seconds", "Time from arrival to the end of a served request."),
	}
}

func (m *metrics) finished(r *Report) {
	m.requests.WithLabelValues(r.Route, strconv.Itoa(r.Status)).Inc()
	if !r.Served {
		return
	}
	m.duration.Observe(r.Ended.Sub(r.Arrived).Seconds())
	add := func(kind string, n int) { m.tokens.WithLabelValues(r.Request.Model, kind).Add(float64(n)) }
	add("prompt", r.Reservation.PromptTokens)
	add("predicted", r.Reservation.PredictedTokens)
	add("output", r.OutputTokens)
	if r.PromptTokens >= 0 && r.CachedTokens >= 0 {
		add("reported_prompt", r.PromptTokens)
		add("reported_cached", r.CachedTokens)
	}
}
