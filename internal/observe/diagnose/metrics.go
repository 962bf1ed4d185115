package diagnose

import (
	"strconv"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/stoker-llm/stoker/internal/observe/misses"
)

var (
	missDesc = prometheus.NewDesc("stoker_miss_tokens_total",
		"Prompt tokens by the miss account: hit, first_seen, evicted, elsewhere or mispredicted.", []string{"model", "cause"}, nil)
	fetchDesc = prometheus.NewDesc("stoker_fetch_tokens_total",
		"Prompt tokens that a store was asked to fetch from another: fetched, which are also hits, or unfetched, which also count as elsewhere.", []string{"model", "result"}, nil)
	largerDesc = prometheus.NewDesc("stoker_larger_cache_hit_ratio",
		"Estimated hit rate since the start, had the caches been this many times as large.", []string{"model", "factor"}, nil)
	findingsDesc = prometheus.NewDesc("stoker_findings", "Findings of the diagnosis that stand now.", []string{"kind"}, nil)
)

type collector struct{ *Doctor }

func (collector) Describe(out chan<- *prometheus.Desc) {
	out <- missDesc
	out <- fetchDesc
	out <- largerDesc
	out <- findingsDesc
}

func (c collector) Collect(out chan<- prometheus.Metric) {
	for _, m := range c.Misses().Models {
		if m.Model != misses.OtherModels && !c.fleet.Catalog.Serves(m.Model) {
			continue
		}
		model := strings.ToValidUTF8(m.Model, "\uFFFD")
		for _, part := range m.Parts() {
			out <- prometheus.MustNewConstMetric(missDesc, prometheus.CounterValue, float64(part.Tokens), model, part.Name)
		}
		for _, part := range m.Fetches() {
			out <- prometheus.MustNewConstMetric(fetchDesc, prometheus.CounterValue, float64(part.Tokens), model, part.Name)
		}
		for _, e := range m.LargerCache {
			out <- prometheus.MustNewConstMetric(largerDesc, prometheus.GaugeValue, e.HitRate, model, strconv.Itoa(e.Factor))
		}
	}
	counts := map[string]float64{}
	for _, f := range c.Findings() {
		counts[f.Kind]++
	}
	for _, kind := range kinds {
		out <- prometheus.MustNewConstMetric(findingsDesc, prometheus.GaugeValue, counts[kind], kind)
	}
}
