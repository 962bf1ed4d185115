package metrics

import (
	"maps"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil"

	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/route"
)

// A fleet has the ready workers of each base model, whose adapters are named BASE:ADAPTER.
type fleet map[string]int

func (f fleet) Base(model string) string {
	if base, _, _ := strings.Cut(model, ":"); f[base] > 0 {
		return base
	}
	return ""
}
func (f fleet) Expects(_ time.Time, model string) bool { return f.Base(model) != "" }
func (f fleet) ReadyWorkers() map[string]int           { return maps.Clone(f) }

func TestSeriesAreBoundedAndGoWithTheirModelOrClass(t *testing.T) {
	router, err := route.New(route.Config{Policy: route.Policies()[0], Objective: route.DefaultObjective})
	if err != nil {
		t.Fatal(err)
	}
	router.SetRules(route.Rules{
		Models: map[string]route.Terms{"a": {TTFT: new(10 * time.Second)}}, Classes: map[string]route.Terms{"batch": {TTFT: new(time.Duration(0))}},
	})
	served := fleet{"a": 1}
	m := NewModels(served, router)
	observe := func(model, class string, status int) {
		r := &dispatch.Report{Model: model, Status: status}
		r.Class = class
		m.Observe(r)
	}
	want := func(name string, n int) {
		t.Helper()
		if got := testutil.CollectAndCount(m, "stoker_model_"+name); got != n {
			t.Errorf("%s has %d series, want %d", name, got, n)
		}
	}
	for i := range 1000 {
		observe("a:"+strconv.Itoa(i), "", 200)
		observe("a", "batch", 200)
		observe("unknown"+strconv.Itoa(i), "", 404)
	}
	want("requests_total", 3)
	if err := testutil.CollectAndCompare(m, strings.NewReader(`
# HELP stoker_model_ttft_objective_seconds The slo-ttft that applies, or 0 if there is none.
# TYPE stoker_model_ttft_objective_seconds gauge
stoker_model_ttft_objective_seconds{class="batch",model="a"} 0
stoker_model_ttft_objective_seconds{class="none",model="a"} 10
`), "stoker_model_ttft_objective_seconds"); err != nil {
		t.Error(err)
	}
	router.SetRules(route.Rules{})
	want("wait_seconds", 1)
	for status := 400; status < 600; status++ {
		observe("a", "", status)
	}
	want("requests_total", 1+maxCodes+1) // The unknown names' 404, and a's 500.
	for i := range 2 * maxCohorts {
		served[strconv.Itoa(i)] = 1
		observe(strconv.Itoa(i), "", 200)
	}
	want("queue_requests", maxCohorts-1)
	clear(served)
	want("queue_requests", 0)
	want("ready_workers", 0)
}
