package metrics

import (
	"cmp"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/route"
)

const (
	// maxCohorts bounds the pairs of a model and a class that have series, of which each has about 85. The rest count as having neither.
	maxCohorts = 512
	// maxCodes bounds the statuses of one cohort, which are the engines' to choose. The rest count under their hundreds.
	maxCodes = 32
	noClass  = "none"
)

func cohortDesc(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("stoker_model_"+name, help, append([]string{"model", "class"}, labels...), nil)
}

var (
	readyDesc = prometheus.NewDesc("stoker_model_ready_workers",
		"Workers of a base model that get requests. It stays, at 0, for 15 minutes after the last has left.", []string{"model"}, nil)
	requestsDesc   = cohortDesc("requests_total", "Finished requests, with codes as in stoker_requests_total. The model is empty if it was unknown or not yet read.", "code")
	queuedDesc     = cohortDesc("queue_requests", "Requests that wait at the router now.")
	objectiveDesc  = cohortDesc("ttft_objective_seconds", "The slo-ttft that applies, or 0 if there is none.")
	waitDesc       = cohortDesc("wait_seconds", "Time from arrival until a request was given a worker.")
	firstTokenDesc = cohortDesc("time_to_first_token_seconds", "Time from arrival to the first token of a streamed reply, counted when the reply ends.")
	durationDesc   = cohortDesc("request_duration_seconds", "Time from arrival to the end of a served request.")
	paceDesc       = cohortDesc("time_between_tokens_seconds", "Time from one read of a stream that brought tokens to the next, counted when the reply ends.")
)

// latencyEdges are those of the histograms of Requests.
var latencyEdges = func() (edges [17]time.Duration) {
	for i := range edges {
		edges[i] = 5 * time.Millisecond << i
	}
	return edges
}()

// A Catalog knows the fleet's models.
type Catalog interface {
	// Base returns the weights that serve a name, or "".
	Base(model string) string
	// Expects reports whether a model has a worker, or had one lately.
	Expects(now time.Time, model string) bool
	// ReadyWorkers has every base model that has a worker.
	ReadyWorkers() map[string]int
}

// Models counts requests by base model and class. An adapter counts as its base, so that a thousand of them add no series.
// These are metrics of their own because a further label would change the results of queries on those of Requests.
type Models struct {
	catalog Catalog
	router  *route.Router

	mu      sync.Mutex
	bases   map[string]bool // Those that have been seen, and are expected still.
	cohorts map[route.Cohort]*cohort
}

type cohort struct {
	codes                            map[int]uint64
	wait, firstToken, duration, pace histogram
}

type histogram struct {
	counts [max(len(latencyEdges), len(dispatch.PaceEdges)) + 1]uint64
	sum    float64
}

func (h *histogram) observe(d time.Duration) {
	i, _ := slices.BinarySearch(latencyEdges[:], d)
	h.counts[i]++
	h.sum += d.Seconds()
}

func (h *histogram) metric(desc *prometheus.Desc, edges []time.Duration, labels []string) prometheus.Metric {
	buckets, total := make(map[float64]uint64, len(edges)), uint64(0)
	for i, count := range h.counts {
		if total += count; i < len(edges) {
			buckets[float64(edges[i])/float64(time.Second)] = total
		}
	}
	return prometheus.MustNewConstHistogram(desc, total, h.sum, buckets, labels...)
}

// NewModels returns a collector, whose Observe is to get every report.
func NewModels(catalog Catalog, router *route.Router) *Models {
	return &Models{catalog: catalog, router: router, bases: map[string]bool{}, cohorts: map[route.Cohort]*cohort{}}
}

// find returns the cohort that counts a request. Only the fleet's own names get into it. The caller holds the lock.
func (m *Models) find(model, class string) (route.Cohort, *cohort) {
	key := route.Cohort{Model: m.catalog.Base(model), Class: class}
	if key.Model == "" && m.bases[model] {
		key.Model = strings.Clone(model)
	}
	if class == noClass {
		key.Class = ""
	}
	if m.cohorts[key] == nil && len(m.cohorts) >= maxCohorts {
		key = route.Cohort{}
	}
	c := m.cohorts[key]
	if c == nil {
		c = &cohort{codes: map[int]uint64{}}
		m.cohorts[key], m.bases[key.Model] = c, true
	}
	return key, c
}

// Observe counts a request that has ended.
func (m *Models) Observe(r *dispatch.Report) {
	m.mu.Lock()
	defer m.mu.Unlock()
	_, c := m.find(r.Model, r.Class)
	if len(c.codes) < maxCodes || c.codes[r.Status] > 0 {
		c.codes[r.Status]++
	} else {
		c.codes[r.Status/100*100]++
	}
	if !r.Placed.IsZero() {
		c.wait.observe(r.Placed.Sub(r.Arrived))
	}
	if r.Served {
		c.duration.observe(r.Ended.Sub(r.Arrived))
	}
	if r.FirstToken.IsZero() {
		return
	}
	c.firstToken.observe(r.FirstToken.Sub(r.Arrived))
	for i, count := range r.Pace.Counts {
		c.pace.counts[i] += uint64(count)
	}
	c.pace.sum += r.Pace.Sum().Seconds()
}

// Describe is part of prometheus.Collector.
func (m *Models) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{readyDesc, requestsDesc, queuedDesc, objectiveDesc, waitDesc, firstTokenDesc, durationDesc, paceDesc} {
		out <- desc
	}
}

// Collect is part of prometheus.Collector. It also drops the series of the models and classes that have gone.
func (m *Models) Collect(out chan<- prometheus.Metric) {
	ready := m.catalog.ReadyWorkers()
	cohorts, queued := m.snapshot(ready, m.router.Waiting())
	for model, n := range ready {
		out <- prometheus.MustNewConstMetric(readyDesc, prometheus.GaugeValue, float64(n), strings.ToValidUTF8(model, "\uFFFD"))
	}
	for key, c := range cohorts {
		objective, exists := m.router.PromisedTTFT(key)
		if !exists {
			m.mu.Lock()
			delete(m.cohorts, key)
			m.mu.Unlock()
			continue
		}
		labels := []string{strings.ToValidUTF8(key.Model, "\uFFFD"), cmp.Or(key.Class, noClass)}
		for code, n := range c.codes {
			out <- prometheus.MustNewConstMetric(requestsDesc, prometheus.CounterValue, float64(n), append(labels, strconv.Itoa(code))...)
		}
		if key.Model == "" && c.wait == (histogram{}) && queued[key] == 0 {
			continue
		}
		out <- prometheus.MustNewConstMetric(queuedDesc, prometheus.GaugeValue, float64(queued[key]), labels...)
		out <- prometheus.MustNewConstMetric(objectiveDesc, prometheus.GaugeValue, objective.Seconds(), labels...)
		out <- c.wait.metric(waitDesc, latencyEdges[:], labels)
		out <- c.firstToken.metric(firstTokenDesc, latencyEdges[:], labels)
		out <- c.duration.metric(durationDesc, latencyEdges[:], labels)
		out <- c.pace.metric(paceDesc, dispatch.PaceEdges[:], labels)
	}
}

// snapshot copies the cohorts of the models that are expected, and sums their waiting requests. It adds to ready those that have no worker.
func (m *Models) snapshot(ready map[string]int, waiting map[route.Cohort]int) (map[route.Cohort]cohort, map[route.Cohort]int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for model := range ready {
		m.bases[model] = true
	}
	now := time.Now()
	maps.DeleteFunc(m.bases, func(model string, _ bool) bool { return !m.catalog.Expects(now, model) })
	maps.DeleteFunc(m.cohorts, func(key route.Cohort, _ *cohort) bool { return key.Model != "" && !m.bases[key.Model] })
	for model := range m.bases {
		if _, known := ready[model]; !known && m.catalog.Base(model) == "" { // Or it has become another model's name.
			ready[model] = 0
		}
	}
	queued := map[route.Cohort]int{}
	for asked, n := range waiting {
		key, _ := m.find(asked.Model, asked.Class)
		queued[key] += n
	}
	cohorts := make(map[route.Cohort]cohort, len(m.cohorts))
	for key, c := range m.cohorts {
		copied := *c
		copied.codes = maps.Clone(c.codes)
		cohorts[key] = copied
	}
	return cohorts, queued
}
