package diagnose

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/fleet/kube"
	"github.com/stoker-llm/stoker/internal/fleet/rules"
)

const (
	// Refusals for one cause are named when the latest polls have seen minRefused, and they were refusedShare of the requests.
	minRefused, refusedShare = 3, 0.1
	// maxDemands bounds the models whose requests are counted apart.
	maxDemands = 1024
	// mostKeys is how many of the keys that are over their limits are named.
	mostKeys = 4
)

// refusalCauses are those for which the operator has a cure.
var refusalCauses = [...]struct{ code, problem, cure string }{
	{dispatch.RefusedQueueFull, "every worker was busy and the queue was full", "Add workers or send less. To let more requests wait, raise --max-queue."},
	{dispatch.RefusedOverloaded, "the workers were overloaded", overloadCure},
	{dispatch.RefusedNoWorker, "no worker was ready for them", "Start a worker for the model, or find out from its log why it is not ready."},
	{dispatch.RefusedRouterFull, "the router was at its own limit of memory or connections", "Raise --max-body-memory or --max-connections, or add a router."},
	{dispatch.RefusedRateLimit, "their API keys were over their rate limits", "Have those clients send less, or raise their limits in the keys file."},
}

// explains has the code of the refusals that follow from a kind of finding.
var explains = map[string]string{
	Overloaded: dispatch.RefusedOverloaded,
	ModelDown:  dispatch.RefusedNoWorker, OtherFleet: dispatch.RefusedNoWorker, rules.AliasAbsent: dispatch.RefusedNoWorker,
	kube.Forbidden: dispatch.RefusedNoWorker, kube.NoPool: dispatch.RefusedNoWorker, kube.NoPods: dispatch.RefusedNoWorker,
}

// A demand counts requests, and their refusals by cause, for each of the latest polls.
type demand struct {
	polls [latelyPolls]tally
	keys  map[string]int // The poll at which each was last over its limit.
}

type tally struct {
	requests int
	refused  [len(refusalCauses)]int
}

// countDemand counts a request for the router, and for its model if that is known. A refusal counts for just one of them.
// The caller holds the lock.
func (d *Doctor) countDemand(r *dispatch.Report, known bool) {
	now, of := d.polls%latelyPolls, record(d.demand, "")
	of.polls[now].requests++
	if known && r.Model != "" && (len(d.demand) <= maxDemands || d.demand[r.Model] != nil) {
		of = record(d.demand, r.Model)
		of.polls[now].requests++
	}
	for i := range refusalCauses {
		if refusalCauses[i].code == r.Refusal {
			of.polls[now].refused[i]++
		}
	}
	if r.Refusal == dispatch.RefusedRateLimit && (len(of.keys) < mostKeys || of.keys[r.Key] != 0) {
		if of.keys == nil {
			of.keys = map[string]int{}
		}
		of.keys[r.Key] = d.polls + 1
	}
}

// nameRefusals adds the causes for which many requests are refused, unless another finding says the same. The caller holds the lock.
func (d *Doctor) nameRefusals(faults map[faultKey]Finding, all fleetView) {
	explained := map[[2]string]bool{} // By model and code.
	for key := range faults {
		if code := explains[key.kind]; code != "" {
			explained[[2]string{key.model, code}], explained[[2]string{"", code}] = true, true
		}
	}
	for model, of := range d.demand {
		of.polls[d.polls%latelyPolls] = tally{}
		maps.DeleteFunc(of.keys, func(_ string, at int) bool { return d.polls-at >= latelyPolls })
		base := ""
		if model != "" {
			base = d.fleet.Catalog.FamilyOf(model)
		}
		var sum tally
		for i := range of.polls {
			t := &of.polls[i]
			sum.requests += t.requests
			for n, cause := range refusalCauses {
				// They are forgotten, so as not to be named once the trouble is over.
				if explained[[2]string{base, cause.code}] || cause.code == dispatch.RefusedNoWorker && (len(all.ready[base]) > 0 || model == "" && len(all.ready) > 0) {
					t.refused[n] = 0
				}
				sum.refused[n] += t.refused[n]
			}
		}
		if sum.requests == 0 {
			delete(d.demand, model)
		}
		for n, cause := range refusalCauses {
			if refused := sum.refused[n]; refused >= minRefused && float64(refused) >= refusedShare*float64(sum.requests) {
				f := requestsRefused(model, refused, sum.requests, cause.problem, cause.cure)
				if cause.code == dispatch.RefusedRateLimit {
					f.Problem += fmt.Sprintf(" Among those keys: %.400s.", strings.Join(slices.Sorted(maps.Keys(of.keys)), ", "))
				}
				for _, c := range all.known[base] {
					f.Workers = append(f.Workers, c.worker.ID)
				}
				faults[faultKey{kind: RequestsRefused, model: model, worker: cause.code}] = f
			}
		}
	}
}

func requestsRefused(model string, refused, requests int, because, cure string) Finding {
	whose := ""
	if model != "" {
		whose = fmt.Sprintf(" for %.200s", model)
	}
	return Finding{
		Kind: RequestsRefused, Model: model, Cure: cure,
		Problem: fmt.Sprintf("The router has refused %s of the latest requests%s (%d of %d), because %s.", percent(float64(refused)/float64(requests)), whose, refused, requests, because),
	}
}
