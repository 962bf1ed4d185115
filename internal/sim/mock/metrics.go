package mock

import (
	"maps"
	"net/http"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/sim/model"
)

// histograms holds a rank's latencies, in wall time.
type histograms struct {
	labels                          prometheus.Labels
	queue, prefill, ttft, tpot, e2e prometheus.Histogram
	transferTime, transferBytes     prometheus.Histogram
}

func newHistograms(model string, rank int) *histograms {
	labels := prometheus.Labels{"model_name": model, "engine": strconv.Itoa(rank)}
	histogram := func(name, help string) prometheus.Histogram {
		return prometheus.NewHistogram(prometheus.HistogramOpts{
			Name: "vllm:" + name + "_seconds", Help: help, ConstLabels: labels, Buckets: prometheus.ExponentialBuckets(0.001, 4, 10),
		})
	}
	return &histograms{
		labels:  labels,
		queue:   histogram("request_queue_time", "Time that a request waited to join a batch."),
		prefill: histogram("request_prefill_time", "Time from joining a batch to the first token."),
		ttft:    histogram("time_to_first_token", "Time from arrival to the first token."),
		tpot:    histogram("request_time_per_output_token", "A request's mean time between tokens."),
		e2e:     histogram("e2e_request_latency", "Time from arrival to the last token."),

		transferTime: histogram("nixl_xfer_time", "Time that a transfer of blocks took."),
		transferBytes: prometheus.NewHistogram(prometheus.HistogramOpts{
			Name: "vllm:nixl_bytes_transferred", Help: "Size of a transfer of blocks.", ConstLabels: labels, Buckets: prometheus.ExponentialBuckets(2048, 4, 12),
		}),
	}
}

func (h *histograms) firstToken(queue, prefill time.Duration) {
	h.queue.Observe(queue.Seconds())
	h.prefill.Observe(prefill.Seconds())
	h.ttft.Observe((queue + prefill).Seconds())
}

func (h *histograms) finished(total, decode time.Duration, tokens int) {
	h.e2e.Observe(total.Seconds())
	if tokens > 1 {
		h.tpot.Observe(decode.Seconds() / float64(tokens-1))
	}
}

func (h *histograms) transferred(took time.Duration, bytes int) {
	h.transferTime.Observe(took.Seconds())
	h.transferBytes.Observe(float64(bytes))
}

func (s *Server) metricsHandler() http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(prometheus.NewGaugeFunc(
		prometheus.GaugeOpts{Name: "process_start_time_seconds", Help: "When the engine started."},
		func() float64 { return float64(s.started.UnixMilli()) / 1000 }))
	for _, r := range s.ranks {
		r.register(registry)
		if s.config.Role != gauge.NoRole {
			r.registerNIXL(registry)
		}
		for state, asleep := range map[string]bool{"awake": false, "weights_offloaded": true} {
			labels := maps.Clone(r.metrics.labels)
			labels["sleep_state"] = state
			registry.MustRegister(prometheus.NewGaugeFunc(
				prometheus.GaugeOpts{Name: "vllm:engine_sleep_state", Help: "1 for the engine's present state of sleep.", ConstLabels: labels},
				func() float64 {
					if s.troubled().asleep == asleep {
						return 1
					}
					return 0
				}))
		}
	}
	return promhttp.HandlerFor(registry, promhttp.HandlerOpts{DisableCompression: true})
}

func (r *rank) registerNIXL(registry *prometheus.Registry) {
	h := r.metrics
	counter := func(name, help string, field func(Handovers) int) prometheus.Collector {
		return prometheus.NewCounterFunc(prometheus.CounterOpts{Name: "vllm:nixl_num_" + name + "_total", Help: help, ConstLabels: h.labels},
			func() float64 { return float64(field(r.handovers())) })
	}
	registry.MustRegister(h.transferTime, h.transferBytes,
		counter("kv_expired_reqs", "Requests whose lease ran out.", func(h Handovers) int { return h.Expired }),
		counter("notifications_after_expiry", "Reads of blocks that had been freed.", func(h Handovers) int { return h.LateReads }),
		counter("failed_transfers", "Transfers that failed.", func(h Handovers) int { return h.Failed }),
	)
	if r.config.Role.Decodes() {
		labels := maps.Clone(h.labels)
		labels["stage"] = "in_progress"
		registry.MustRegister(prometheus.NewGaugeFunc(
			prometheus.GaugeOpts{Name: "vllm:num_requests_kv_fetch_by_stage", Help: "Requests that wait for their blocks.", ConstLabels: labels},
			func() float64 { return float64(r.handovers().Awaiting) }))
	}
}

func (r *rank) register(registry *prometheus.Registry) {
	type stats = model.Stats
	h := r.metrics
	read := func(field func(stats) float64) func() float64 {
		return func() float64 {
			s, _, _ := r.stats()
			return field(s)
		}
	}
	gauge := func(name, help string, labels prometheus.Labels, field func(stats) float64) prometheus.Collector {
		return prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: "vllm:" + name, Help: help, ConstLabels: labels}, read(field))
	}
	counter := func(name, help string, field func(stats) int) prometheus.Collector {
		return prometheus.NewCounterFunc(prometheus.CounterOpts{Name: "vllm:" + name + "_total", Help: help, ConstLabels: h.labels},
			read(func(s stats) float64 { return float64(field(s)) }))
	}
	engine := r.engine.Config()
	cache := maps.Clone(h.labels)
	delete(cache, "model_name")
	cache["block_size"], cache["enable_prefix_caching"] = strconv.Itoa(engine.BlockSize), "True"
	if r.config.NoPrefixCache {
		cache["enable_prefix_caching"] = "False"
	}
	cache["num_gpu_blocks"] = strconv.Itoa(engine.CacheTokens / engine.BlockSize)
	cache["kv_cache_size_tokens"] = strconv.Itoa(engine.CacheTokens)
	registry.MustRegister(h.queue, h.prefill, h.ttft, h.tpot, h.e2e,
		gauge("cache_config_info", "The KV cache's settings.", cache, func(stats) float64 { return 1 }),
		gauge("num_requests_running", "Requests in the batch.", h.labels, func(s stats) float64 { return float64(s.Running) }),
		gauge("num_requests_waiting", "Requests waiting to join it.", h.labels, func(s stats) float64 { return float64(s.Waiting) }),
		gauge("kv_cache_usage_perc", "Share of the cache that running requests hold.", h.labels, func(s stats) float64 { return s.KVUsage }),
		counter("prompt_tokens", "Prompt tokens, cached or not.", func(s stats) int { return s.PromptTokens }),
		counter("prefix_cache_queries", "Prompt tokens looked up in the cache.", func(s stats) int { return s.PromptTokens }),
		counter("prefix_cache_hits", "Prompt tokens found in the cache.", func(s stats) int { return s.CachedTokens }),
		counter("generation_tokens", "Output tokens.", func(s stats) int { return s.OutputTokens }),
		counter("num_preemptions", "Requests sent back to wait for lack of cache.", func(s stats) int { return s.Preemptions }),
	)
}
