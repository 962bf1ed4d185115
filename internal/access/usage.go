package access

import (
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// A Result is how a key's request ended.
type Result uint8

// The results.
const (
	Served      Result = iota
	RateLimited        // By the key's own limit.
	Failed             // For any other cause, a hang-up included.
)

var resultNames = [...]string{"served", "limited", "failed"}

// Tokens are what one request used. Cached is a part of Prompt. None is negative.
type Tokens struct{ Prompt, Cached, Output int }

type usage struct {
	requests               [len(resultNames)]atomic.Uint64
	prompt, cached, output atomic.Uint64
}

// Account records a finished request, and counts its tokens against the key's limit.
func (c *Client) Account(now time.Time, result Result, used Tokens) {
	c.usage.requests[result].Add(1)
	c.usage.prompt.Add(uint64(used.Prompt))
	c.usage.cached.Add(uint64(used.Cached))
	c.usage.output.Add(uint64(used.Output))
	c.spend(now, used.Prompt)
	c.spend(now, used.Output)
}

var (
	keysDesc     = prometheus.NewDesc("stoker_api_keys", "API keys that are valid now.", nil, nil)
	requestsDesc = prometheus.NewDesc("stoker_key_requests_total",
		"Finished requests by the name of their API key: served, limited by the key's rate limit, or failed.", []string{"key", "result"}, nil)
	tokensDesc = prometheus.NewDesc("stoker_key_tokens_total",
		"Tokens by the name of their API key: prompt, cached (a part of prompt) and output.", []string{"key", "kind"}, nil)
)

// Describe is part of prometheus.Collector.
func (r *Keyring) Describe(out chan<- *prometheus.Desc) {
	out <- keysDesc
	out <- requestsDesc
	out <- tokensDesc
}

// Collect is part of prometheus.Collector. A key has series from its first request until it is removed.
func (r *Keyring) Collect(out chan<- prometheus.Metric) {
	valid := r.valid.Load()
	out <- prometheus.MustNewConstMetric(keysDesc, prometheus.GaugeValue, float64(len(valid.clients)))
	for label, u := range valid.usage {
		if u.requests[Served].Load()+u.requests[RateLimited].Load()+u.requests[Failed].Load() == 0 {
			continue
		}
		count := func(desc *prometheus.Desc, kind string, n *atomic.Uint64) {
			out <- prometheus.MustNewConstMetric(desc, prometheus.CounterValue, float64(n.Load()), label, kind)
		}
		for result, name := range resultNames {
			count(requestsDesc, name, &u.requests[result])
		}
		count(tokensDesc, "prompt", &u.prompt)
		count(tokensDesc, "cached", &u.cached)
		count(tokensDesc, "output", &u.output)
	}
}
