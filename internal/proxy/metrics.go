package proxy

import (
	"strconv"
	"time"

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

func (m *metrics) finished(x *exchange) {
	m.requests.WithLabelValues(x.pattern, strconv.Itoa(x.status)).Inc()
	if !x.served() {
		return
	}
	m.duration.Observe(time.Since(x.arrived).Seconds())
	add := func(kind string, n int) { m.tokens.WithLabelValues(x.request.Model, kind).Add(float64(n)) }
	add("prompt", x.reservation.PromptTokens)
	add("predicted", x.reservation.PredictedTokens)
	add("output", x.reader.outputTokens())
	if x.reader.prompt >= 0 && x.reader.cached >= 0 {
		add("reported_prompt", x.reader.prompt)
		add("reported_cached", x.reader.cached)
	}
}
