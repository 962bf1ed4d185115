package metrics

import (
	"maps"
	"strings"
	"sync"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/stoker-llm/stoker/internal/dispatch"
)

var tokensDesc = prometheus.NewDesc("stoker_tokens_total",
	"Tokens of served requests: prompt, predicted and output; transferred from prefillers to decoders; reported_prompt and reported_cached from replies that count cached tokens.", []string{"model", "kind"}, nil)

// minPruned is the fewest models for which the table is pruned between scrapes.
const minPruned = 1024

// tokens counts those of each model and adapter, for as long as the fleet serves it.
type tokens struct {
	serves func(model string) bool

	mu     sync.Mutex
	models map[string]*tokenCounts
	kept   int // By the last pruning.
}

type tokenCounts struct {
	prompt, predicted, output      int
	transferred                    int
	reportedPrompt, reportedCached int
	reported                       bool
}

func (t *tokens) observe(r *dispatch.Report) {
	t.mu.Lock()
	defer t.mu.Unlock()
	n := t.models[r.Request.Model]
	if n == nil {
		if len(t.models) >= max(2*t.kept, minPruned) { // Nobody may be scraping.
			t.prune()
		}
		n = new(tokenCounts)
		t.models[strings.Clone(r.Request.Model)] = n
	}
	res := r.Reservation.Computes()
	n.prompt += res.PromptTokens
	n.predicted += res.ExpectedTokens()
	n.transferred += r.Reservation.TransferTokens
	n.output += max(r.OutputTokens, 0)
	if r.PromptTokens >= 0 && r.CachedTokens >= 0 {
		n.reportedPrompt, n.reportedCached, n.reported = n.reportedPrompt+r.PromptTokens, n.reportedCached+r.CachedTokens, true
	}
}

// prune is called with the lock held.
func (t *tokens) prune() {
	maps.DeleteFunc(t.models, func(model string, _ *tokenCounts) bool { return !t.serves(model) })
	t.kept = len(t.models)
}

func (t *tokens) Describe(out chan<- *prometheus.Desc) { out <- tokensDesc }

func (t *tokens) Collect(out chan<- prometheus.Metric) {
	t.mu.Lock()
	t.prune()
	models := make(map[string]tokenCounts, len(t.models))
	for model, n := range t.models {
		models[model] = *n
	}
	t.mu.Unlock()
	for model, n := range models {
		count := func(kind string, tokens int) {
			out <- prometheus.MustNewConstMetric(tokensDesc, prometheus.CounterValue, float64(tokens), strings.ToValidUTF8(model, "\uFFFD"), kind)
		}
		count("prompt", n.prompt)
		count("predicted", n.predicted)
		count("output", n.output)
		if n.transferred > 0 {
			count("transferred", n.transferred)
		}
		if n.reported {
			count("reported_prompt", n.reportedPrompt)
			count("reported_cached", n.reportedCached)
		}
	}
}
