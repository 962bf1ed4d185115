package fleet

import (
	"context"
	"log/slog"
	"net/url"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/engine/monitor"
	"github.com/stoker-llm/stoker/internal/engine/upstream"
	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/util/pause"
)

// describedWithin is how soon after an agent says that its engine is back the router has its new description.
const describedWithin = 2 * time.Second

// A Worker is one engine. Its exported fields never change.
type Worker struct {
	ID string
	// Conns carries clients' requests to the engine.
	Conns *upstream.Pool

	fleet   *Fleet
	origin  origin
	client  *engine.Client
	route   *route.Worker
	monitor *monitor.Monitor // Nil if an agent runs it.
	log     *slog.Logger
	// described is written under the fleet's lock, and is never nil.
	described atomic.Pointer[monitor.Description]
	changed   chan struct{} // Wakes upkeep.
	ctx       context.Context
	stop      context.CancelFunc
	gone      chan struct{}
	markGone  func() // Closes gone, once.
	// sourceOnly says that it has been removed, in all but that peers may fetch from its store.
	sourceOnly atomic.Bool
	added      time.Time
	store      storeState

	// Guarded by the fleet's lock.
	health         *health.Worker
	config         route.WorkerConfig  // What the router was last told.
	reported       monitor.Description // What its monitor last said.
	found          []engine.Model      // Models that a look-up has seen before the monitor, which count until foundUntil.
	foundUntil     time.Time
	listed         engine.Spec        // The spec that it was last given, which may wait to take effect.
	stopMove       context.CancelFunc // Ends that wait.
	parkUntil      time.Time          // Zero unless its agent has withdrawn it, or it is sourceOnly.
	parked, orphan bool
	downAt         time.Time // When it was last down, unless its models have changed since.
	outage         outage
	sortedModels   []string
	redialling     bool
	keeper         Keeper
	stopStandIn    context.CancelFunc // Ends the checks that StandIn began, if it did.
}

// newWorker is called with the fleet's lock held.
func newWorker(f *Fleet, spec engine.Spec) (*Worker, error) {
	base, err := url.Parse(spec.URL)
	if err != nil {
		return nil, err
	}
	w := &Worker{
		ID: spec.ID, listed: spec, added: time.Now(), Conns: upstream.NewPool(base, f.EngineTLS),
		fleet: f, client: engine.NewClient(spec, f.client), log: f.log.With("worker", spec.ID),
		changed: make(chan struct{}, 1), gone: make(chan struct{}), stopStandIn: func() {}, stopMove: func() {},
	}
	w.markGone = sync.OnceFunc(func() { close(w.gone) })
	w.config = route.WorkerConfig{ID: spec.ID, Owner: w}
	w.route, err = f.Router.Add(w.config)
	if err != nil {
		return nil, err
	}
	w.described.Store(new(monitor.Description))
	w.health = f.board.Add(w.route, w.log)
	w.ctx, w.stop = context.WithCancel(f.ctx)
	return w, nil
}

// Kind returns the family of the worker's engine, or "" if it has never answered.
func (w *Worker) Kind() engine.Kind { return w.described.Load().Info.Kind }

// Rules returns how the worker's engine makes prompts.
func (w *Worker) Rules() prompt.Rules { return w.described.Load().Info.Rules }

// Pairing returns how the worker takes part in split requests. It takes no lock.
func (w *Worker) Pairing() gauge.Pairing { return w.described.Load().Info.Pairing }

// Bootstrap returns where an SGLang prefiller's decoders find it. The port is 0 if it is unknown.
func (w *Worker) Bootstrap() (host string, port int) {
	return w.client.Spec().AdvertisedHost(), w.described.Load().Info.BootstrapPort
}

// MaxContext returns the most tokens that a request may have on the worker, or 0 if that is unknown.
func (w *Worker) MaxContext() int {
	w.fleet.mu.Lock()
	defer w.fleet.mu.Unlock()
	return w.config.MaxContext
}

// HeaderRank returns the number by which a request names one of the worker's ranks, or -1 if it names none.
func (w *Worker) HeaderRank(rank uint32) int {
	if info := &w.described.Load().Info; info.Ranks > 1 {
		return info.HeaderRank + int(rank)
	}
	return -1
}

// Route returns the router's record of the worker.
func (w *Worker) Route() *route.Worker { return w.route }

// change gives the health rules new evidence, and then has upkeep look at the worker.
func (w *Worker) change(edit func(now time.Time)) {
	w.apply(edit)
	pause.Wake(w.changed)
}

// apply makes an edit under the fleet's lock, and keeps the catalog in step with the worker's state.
func (w *Worker) apply(edit func(now time.Time)) {
	w.fleet.mu.Lock()
	defer w.fleet.mu.Unlock()
	state, usable, down := w.health.State(), w.health.Usable(), w.mayBeRestarting()
	now := time.Now()
	edit(now)
	if down {
		w.downAt = now
	}
	w.noteOutage(now, state)
	if state != w.health.State() || usable != w.health.Usable() {
		w.fleet.publish()
	}
}

func (w *Worker) mayBeRestarting() bool {
	return w.health.State() == health.Down && w.health.Reported().Fault != gauge.Asleep
}

// describe takes what the engine's monitor has found.
func (w *Worker) describe(d monitor.Description) {
	w.fleet.mu.Lock()
	defer w.fleet.mu.Unlock()
	w.adopt(d)
}

// adopt is describe for a caller that holds the fleet's lock.
func (w *Worker) adopt(d monitor.Description) {
	old := &w.reported.Info
	if d.Info.BaseModel() != old.BaseModel() {
		w.found = nil
	} else if now := time.Now(); len(d.Info.Models) != len(old.Models) {
		// An engine comes back without the adapters that were loaded as it ran.
		if restarted(old.Started, d.Info.Started) || w.mayBeRestarting() || now.Sub(w.downAt) < describedWithin {
			w.fleet.Catalog.ExpectBack(now, w.config.Models)
		}
		w.downAt = time.Time{}
	}
	w.reported = d
	w.update()
}

// update passes on what the engine serves to the router and the catalog. The caller holds the fleet's lock.
func (w *Worker) update() {
	d := w.reported
	w.found = w.unreported()
	d.Info.Models = d.Info.Kind.Named(append(slices.Clip(d.Info.Models), w.found...))
	config := route.WorkerConfig{
		ID: w.ID, Owner: w, Events: d.Events, Ranks: d.Info.Ranks, CapacityTokens: d.Info.CapacityTokens, Slots: d.Info.Slots,
		Space: route.Space{Model: d.Info.BaseModel(), BlockSize: d.BlockSize, Eagle: d.Eagle}, Hybrid: d.Hybrid,
		RecallTokens: d.Info.RecallTokens, ResponsesAnyRank: d.Info.ResponsesAnyRank(), Prefetch: w.prefetch, Pairing: d.Info.Pairing,
	}
	for _, model := range d.Info.Models {
		config.Models = append(append(config.Models, model.ID), model.Aliases...)
		config.MaxContext = max(config.MaxContext, model.MaxContext)
	}
	if w.parked {
		config.Models = nil
	}
	config.Dialect = w.config.Dialect
	if old := w.described.Swap(&d); !sameConfig(config, w.config) || !samePrompts(&d.Info, &old.Info) {
		w.config = config
		if len(config.Models) > 0 { // One that is withdrawn still answers for what it served.
			w.sortedModels = slices.Sorted(slices.Values(config.Models))
		}
		w.route.Update(config)
		w.health.SetModels(d.Info.BaseNames())
		w.health.SetPairing(config.Pairing)
		w.fleet.publish()
	}
}

func sameConfig(a, b route.WorkerConfig) bool {
	return slices.Equal(a.Models, b.Models) && a.Space == b.Space && a.Events == b.Events && a.Hybrid == b.Hybrid &&
		a.Ranks == b.Ranks && a.CapacityTokens == b.CapacityTokens && a.MaxContext == b.MaxContext && a.Slots == b.Slots &&
		a.RecallTokens == b.RecallTokens && a.ResponsesAnyRank == b.ResponsesAnyRank && a.Pairing == b.Pairing
}

// samePrompts reports whether the engine is the same process, and says the same of its weights and of how it makes prompts.
func samePrompts(a, b *engine.Info) bool {
	return a.Started.Equal(b.Started) && a.Kind == b.Kind && a.Tokenizer == b.Tokenizer && a.Rules == b.Rules && a.Template == b.Template &&
		slices.EqualFunc(a.Models, b.Models, engine.Model.Same)
}

// Report takes the health that the engine's monitor has found.
func (w *Worker) Report(found gauge.Health) {
	w.change(func(now time.Time) {
		w.stopStandIn()
		w.orphan = false
		w.health.Report(now, found)
	})
}

// Status is a snapshot of a worker.
type Status struct {
	route.WorkerStatus
	health.Status
	monitor.Description
	// Models lists every name that it answers to.
	Models  []string
	Streams []engine.StreamStats
	Store   gauge.Store
}

// Status returns the worker as it is now.
func (w *Worker) Status() Status {
	w.fleet.mu.Lock()
	status := Status{Status: w.health.Status(time.Now()), Description: *w.described.Load(), Models: w.config.Models, Store: w.Store()}
	w.fleet.mu.Unlock()
	status.WorkerStatus = w.route.Status()
	if w.monitor != nil {
		status.Streams = w.monitor.Streams()
	}
	return status
}

// BaseModels returns the one set of weights that the worker runs, or each of several.
func (s *Status) BaseModels() []string {
	if base := s.Info.BaseModel(); base != "" {
		return []string{base}
	}
	return s.Models
}
