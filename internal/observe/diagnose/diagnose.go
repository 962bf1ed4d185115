// Package diagnose names the silent faults that lower a fleet's hit rate, and what keeps it from serving. It
// also keeps the router's miss account.
//
// Finished requests leave indicators (traffic.go, drift.go, outages.go, refusals.go). Once a poll, those and
// the workers' states are turned into findings (detect.go), whose wording is in
// findings.go.
package diagnose

import (
	"cmp"
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/fleet/kube"
	"github.com/stoker-llm/stoker/internal/fleet/rules"
	"github.com/stoker-llm/stoker/internal/observe/misses"
	"github.com/stoker-llm/stoker/internal/route"
)

// steadyPolls is how many polls in a row must find a fault, or find it gone, before that is said.
const steadyPolls = 3

// maxOverheard bounds the prompts of other routers that wait to enter the history.
const maxOverheard = 256

// A Doctor is safe for concurrent use.
type Doctor struct {
	fleet    *fleet.Fleet
	ledger   *misses.Ledger
	log      *slog.Logger
	findings atomic.Pointer[[]Finding]

	ctx   context.Context
	stop  context.CancelFunc
	tasks sync.WaitGroup

	mu      sync.Mutex
	polls   int
	workers map[string]*workerRecord
	models  map[string]*modelRecord
	demand  map[string]*demand // By the model that requests named, and under "" for all.
	lacks   []dispatch.Lack
	fleets  fleetNames
	// podProblems is nil unless pods are followed.
	podProblems  func() []kube.Problem
	ruleProblems []rules.Problem

	tracked map[faultKey]*trackedFault // Only the polling goroutine uses it.
}

// A faultKey names one fault of one worker, or of a model if worker is empty.
type faultKey struct{ kind, model, worker string }

type trackedFault struct {
	Finding
	present, absent int // Polls in a row.
	raised          bool
}

// Start follows the fleet until Close.
func Start(f *fleet.Fleet, metrics prometheus.Registerer, log *slog.Logger) *Doctor {
	d := &Doctor{
		fleet: f, ledger: misses.New(misses.Live), log: log,
		workers: map[string]*workerRecord{}, models: map[string]*modelRecord{}, demand: map[string]*demand{}, tracked: map[faultKey]*trackedFault{},
	}
	d.ctx, d.stop = context.WithCancel(context.Background())
	d.findings.Store(&[]Finding{})
	metrics.MustRegister(collector{d})
	d.every(f.PollInterval, func() { d.publish(d.detect()) })
	d.tasks.Go(d.overhear)
	return d
}

// overhear keeps the history whole when other routers share the traffic.
func (d *Doctor) overhear() {
	prompts := make(chan route.Prompt, maxOverheard)
	d.fleet.Router.Overhear(prompts)
	for {
		select {
		case <-d.ctx.Done():
			return
		case prompt := <-prompts:
			d.ledger.Overhear(time.Now(), prompt)
		}
	}
}

// every runs work in the background, after each pause.
func (d *Doctor) every(pause time.Duration, work func()) {
	d.tasks.Go(func() {
		for {
			select {
			case <-d.ctx.Done():
				return
			case <-time.After(pause):
				work()
			}
		}
	})
}

// Close stops the background work.
func (d *Doctor) Close() {
	d.stop()
	d.tasks.Wait()
}

// Polls returns how often the fleet has been looked at.
func (d *Doctor) Polls() int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.polls
}

// Total returns the miss account of all requests so far.
func (d *Doctor) Total() misses.Account { return d.ledger.Total() }

// Misses returns the miss accounts so far.
func (d *Doctor) Misses() misses.Summary { return d.ledger.Summary() }

// Findings returns the faults that stand now, most severe first. The caller must not change them.
func (d *Doctor) Findings() []Finding { return *d.findings.Load() }

// publish takes one poll's faults. It lists those that have lasted, with
// workers that need the same cure together, and logs what has changed.
func (d *Doctor) publish(faults map[faultKey]Finding) {
	var raised, cleared, standing []Finding
	for key := range faults {
		d.tracked[key] = cmp.Or(d.tracked[key], &trackedFault{})
	}
	for _, key := range slices.SortedFunc(maps.Keys(d.tracked), faultKey.compare) {
		c := d.tracked[key]
		if finding, present := faults[key]; present {
			c.Finding, c.present, c.absent = finding, c.present+1, 0
		} else {
			c.present, c.absent = 0, c.absent+1
		}
		switch {
		case c.absent >= steadyPolls:
			delete(d.tracked, key)
			if c.raised {
				cleared = gather(cleared, c.Finding)
			}
			continue
		case c.present >= steadyPolls && !c.raised:
			c.raised, raised = true, gather(raised, c.Finding)
		}
		if c.raised {
			standing = gather(standing, c.Finding)
		}
	}
	for _, f := range raised {
		if f.Kind != rules.FileRefused { // Its reader has logged that.
			d.log.Warn(f.Problem, append(f.subject(), "cure", f.Cure, "flag", f.Flag)...)
		}
	}
	for _, f := range cleared {
		if f.Kind == Overloaded {
			d.log.Info("the overload has ended", append(f.subject(), "was", f.Problem)...)
		} else {
			d.log.Info("a finding has cleared", f.subject()...)
		}
	}
	d.findings.Store(new(append([]Finding{}, standing...)))
}

func (a faultKey) compare(b faultKey) int {
	return cmp.Or(cmp.Compare(slices.Index(kinds, a.kind), slices.Index(kinds, b.kind)), cmp.Compare(a.model, b.model), cmp.Compare(a.worker, b.worker))
}

// gather adds a finding to a list, or its workers to one that has the same cure.
func gather(list []Finding, f Finding) []Finding {
	for i, other := range slices.Backward(list) {
		if other.Kind == f.Kind && other.Model == f.Model && other.Cure == f.Cure && other.Flag == f.Flag {
			list[i].Workers = append(other.Workers, f.Workers...)
			return list
		}
	}
	f.Workers = append([]string{}, f.Workers...)
	return append(list, f)
}

// subject returns the attributes by which a log line names the finding.
func (f Finding) subject() []any {
	const mostNamed = 16
	return []any{"finding", f.Kind, "model", f.Model, "workers", f.Workers[:min(len(f.Workers), mostNamed)]}
}
