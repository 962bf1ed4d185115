package diagnose

import (
	"cmp"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/fleet/catalog"
	"github.com/stoker-llm/stoker/internal/fleet/health"
)

// failing raises worker_failing. Its share is of attempts.
var failing = threshold{bad: 3, share: 0.05, clean: 50}

// Setbacks counts a worker's failed attempts, and the requests that have left it to be retried or migrated.
type Setbacks struct{ Errors, Retries, Migrations int }

// conduct is how a worker has served its requests.
type conduct struct {
	Setbacks
	fails indicator
	// outAt is when a poll last found it out of service. What it failed before then has been named already.
	outAt time.Time
}

// Setbacks returns those of a worker since it joined.
func (d *Doctor) Setbacks(worker string) Setbacks {
	d.mu.Lock()
	defer d.mu.Unlock()
	if p := d.workers[worker]; p != nil {
		return p.Setbacks
	}
	return Setbacks{}
}

// Asleep returns the models that have no worker until a request wakes one, or nil if models may not sleep.
func (d *Doctor) Asleep() []string {
	if d.fleet.Wake.Timeout == 0 {
		return nil
	}
	asleep := []string{}
	for _, model := range d.fleet.Catalog.Models() {
		if !d.fleet.Catalog.Serves(model.ID) {
			asleep = append(asleep, model.ID)
		}
	}
	return asleep
}

// observeTrouble takes every finished request, served or not.
func (d *Doctor) observeTrouble(r *dispatch.Report) {
	// Any other name may be a client's own text.
	known := r.Attempts > 0 || d.fleet.Catalog.Expects(r.Ended, r.Model) || r.Refusal == dispatch.RefusedNoWorker && slices.Contains(d.Asleep(), r.Model)
	d.mu.Lock()
	defer d.mu.Unlock()
	d.countDemand(r, known)
	for i := range r.Tries {
		t := &r.Tries[i]
		p, erred := d.workerRecord(t.Culprit()), isError(t, r)
		p.Errors, p.Retries, p.Migrations = p.Errors+int(one(erred)), p.Retries+int(one(t.Retried)), p.Migrations+int(one(t.Migrated))
		// A worker that cannot be reached is down at once, and that is another finding.
		if t.Result == dispatch.Served || erred && t.Fault != dispatch.Unreachable && r.Arrived.Add(t.Ended).After(p.outAt) {
			p.fails.observe(failing, one(erred), 1)
		}
	}
}

// isError reports whether an attempt failed by its worker's doing.
func isError(t *dispatch.Try, r *dispatch.Report) bool {
	if t.Result != dispatch.Failed {
		return false
	}
	switch t.Fault {
	case dispatch.Broken, dispatch.Unreachable, dispatch.Stalled, dispatch.Errored, dispatch.Aborted:
		return true
	case dispatch.Declined, dispatch.Refused: // A 4xx may be about the client, unless another worker serves it.
		return r.Served || t.Status >= http.StatusInternalServerError
	}
	return false
}

// lostModels returns, by model, the workers that were its last and have left after an outage. An agent withdraws a dead engine so.
func (d *Doctor) lostModels(all fleetView) map[string][]string {
	if d.fleet.Wake.Timeout > 0 { // They cannot be told from those that were scaled away.
		return nil
	}
	d.mu.Lock()
	absent := slices.DeleteFunc(slices.Collect(maps.Keys(d.models)), func(model string) bool { return all.models[model] })
	d.mu.Unlock()
	lost := map[string][]string{}
	for _, model := range absent {
		for _, life := range d.fleet.Lives(model) {
			if time.Since(life.OutAt) < catalog.MaxAbsence {
				lost[model] = append(lost[model], life.ID)
			}
		}
		slices.Sort(lost[model])
	}
	return lost
}

// nameOutages adds the models and workers that do not serve. The caller holds the lock.
func (d *Doctor) nameOutages(faults map[faultKey]Finding, all fleetView, lost map[string][]string) {
	for model, workers := range lost {
		faults[faultKey{kind: ModelDown, model: model}] = modelLost(model, workers)
	}
	named := map[string]bool{} // A worker may have several models.
	for _, model := range slices.Sorted(maps.Keys(all.known)) {
		var out []*workerView
		for _, c := range all.known[model] {
			if c.isOut() {
				out = append(out, c)
			}
		}
		if len(out) > 0 && len(all.ready[model]) == 0 {
			faults[faultKey{kind: ModelDown, model: model}] = modelDown(model, out)
		}
		for _, c := range all.known[model] {
			id := c.worker.ID
			if named[id] {
				continue
			}
			named[id] = true
			if f, faulty := d.checkConduct(c); faulty && len(all.ready[model]) > 0 {
				f.Model, f.Workers = model, []string{id}
				faults[faultKey{kind: f.Kind, model: model, worker: id}] = f
			}
		}
	}
}

func (d *Doctor) checkConduct(c *workerView) (_ Finding, faulty bool) {
	p, id := d.workerRecord(c.worker.ID), c.worker.ID
	switch {
	case c.State != health.Ready:
		p.fails, p.outAt = indicator{}, time.Now()
		return workerDown(c), c.isOut()
	case c.Silent || c.Problem != "":
		return workerSilent(id, c.Problem), true
	case p.fails.shows(failing):
		return workerFailing(id, p.fails.share()), true
	}
	return Finding{}, false
}

const restartCure = "Look in the engine's log for the cause, and restart or wake it. It gets requests again as soon as it is sound."

func modelDown(model string, out []*workerView) Finding {
	f := Finding{
		Kind: ModelDown, Model: model,
		Problem: fmt.Sprintf("No worker of %.200s is ready, so its requests are likely to fail. %s", model, outage(out[0])),
		Cure:    "Look in the engines' logs for the cause and restart them, or add a worker for the model. Each gets requests again as soon as it is sound.",
	}
	for _, c := range out {
		f.Workers = append(f.Workers, c.worker.ID)
	}
	return f
}

func modelLost(model string, workers []string) Finding {
	return Finding{
		Kind: ModelDown, Model: model, Workers: workers,
		Problem: fmt.Sprintf("The last worker of %.200s has stopped and left the fleet, so its requests get 503.", model),
		Cure:    fmt.Sprintf("Start its engines and their agents again. If the model was retired, this clears %.0f minutes after it left.", catalog.MaxAbsence.Minutes()),
	}
}

func workerDown(c *workerView) Finding {
	return Finding{Kind: WorkerDown, Problem: outage(c) + " The model's other workers take its requests.", Cure: restartCure}
}

func outage(c *workerView) string {
	return fmt.Sprintf("%s is %s: %.400s.", c.worker.ID, c.State, cmp.Or(c.Problem, "it fails its health checks"))
}

func workerSilent(worker, problem string) Finding {
	return Finding{
		Kind:    WorkerSilent,
		Problem: fmt.Sprintf("%s may be frozen: %s.", worker, cmp.Or(problem, "it is late with a health check or a test request, so new requests avoid it")),
		Cure:    "See whether the engine hangs, or its machine is short of CPU or cut off, and restart it if it stays so.",
	}
}

func workerFailing(worker string, share float64) Finding {
	return Finding{
		Kind:    WorkerFailing,
		Problem: fmt.Sprintf("%s has failed %s of its recent requests.", worker, percent(share)),
		Cure:    "Look up one of them under Failed or retried on the dashboard, search the engine's log for its id, and restart or drain the worker.",
	}
}

// isOut reports whether the worker has failed. One that is cordoned is about to leave anyway.
func (c *workerView) isOut() bool {
	return (c.State == health.Down || c.State == health.Ejected) && !c.Cordoned
}
