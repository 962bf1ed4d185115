package fleet

import (
	"cmp"
	"context"
	"log/slog"
	"net/url"
	"slices"
	"sync/atomic"
	"time"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/engine/upstream"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/store/follow"
	"github.com/stoker-llm/stoker/kv"
)

// predictionBlockSize cuts prompts for an engine that does not say how it does.
const predictionBlockSize = 16

// A State says whether a worker gets requests. Only a Ready one does, unless
// its model has none.
type State string

// The states.
const (
	Starting State = "starting" // It has never answered.
	Ready    State = "ready"
	Down     State = "down"
	Ejected  State = "ejected"  // It has failed requests that others serve.
	Draining State = "draining" // It leaves when its requests have ended.
)

// A Worker is one engine. Its exported fields never change.
type Worker struct {
	ID, URL string
	// Authorization is the header that the engine needs, or empty.
	Authorization string
	// Conns carries clients' requests to the engine.
	Conns *upstream.Pool

	fleet   *Fleet
	spec    engine.Spec
	client  *engine.Client
	route   record
	remote  bool             // An agent reports on it.
	store   *follow.Follower // Nil unless the spec names a store.
	log     *slog.Logger
	ranked  atomic.Bool
	replied atomic.Bool // A client has heard from the engine since the last health check.
	stirred atomic.Bool // It has given any sign of life since the last health check began.
	conduct conduct
	swept   time.Time     // When sweep last acted. Only the watching goroutine uses it.
	recheck chan struct{} // Asks for a health check now.
	ctx     context.Context
	stop    context.CancelFunc
	gone    chan struct{}

	// Guarded by the fleet's lock.
	state   State
	problem string // Why it is not ready.
	info    engine.Info
	feed    *feed
	verdict
	drainBy time.Time // When a drain breaks off what is left, or zero.
	// What the router was last told.
	config   route.WorkerConfig
	standing route.Standing
}

func newWorker(f *Fleet, spec engine.Spec) (*Worker, error) {
	base, err := url.Parse(spec.URL)
	if err != nil {
		return nil, err
	}
	w := &Worker{
		ID: spec.ID, URL: spec.URL, Authorization: spec.Authorization(), Conns: upstream.NewPool(base, f.EngineTLS),
		fleet: f, spec: spec, client: engine.NewClient(spec, f.client), log: f.Log.With("worker", spec.ID),
		recheck: make(chan struct{}, 1), gone: make(chan struct{}), state: Starting, feed: &feed{},
	}
	w.route.relay = f.Relay
	if w.route.Worker, err = f.Router.Add(route.WorkerConfig{ID: spec.ID, Owner: w}); err != nil {
		return nil, err
	}
	w.store = follow.New(spec, w.route.IndexID(), func(events []kv.Event) { w.route.Apply(time.Now(), events) }, w.log)
	w.store.OnSpeeds(func(host, disk float64) { w.route.ReportLoadSpeeds(time.Now(), host, disk) })
	w.ctx, w.stop = context.WithCancel(f.ctx)
	return w, nil
}

// Ranked reports whether requests must name a data-parallel rank.
func (w *Worker) Ranked() bool { return w.ranked.Load() }

// leave removes a worker whose background work has stopped.
func (w *Worker) leave() {
	w.Conns.Close()
	w.change(func() {
		if w.state == Draining {
			if w.remote {
				w.fleet.expectBack(time.Now(), w.config.Models)
			}
			delete(w.fleet.workers, w.ID)
			w.route.Remove()
			w.fleet.publish()
			w.log.Info("worker removed")
		}
	})
	close(w.gone)
}

// change makes an edit under the fleet's lock, and passes on what follows from
// it to the router and the catalog.
func (w *Worker) change(edit func()) {
	w.fleet.mu.Lock()
	defer w.fleet.mu.Unlock()
	was := w.state
	edit()
	if w.state == Ready && (was == Down || was == Ejected) {
		w.welcomeBack(time.Now())
	}
	config, standing := w.routeConfig(), w.routeStanding()
	if w.state == was && standing == w.standing && sameConfig(config, w.config) {
		return
	}
	reindexed := config.Space != w.config.Space || config.Ranks != w.config.Ranks
	w.config, w.standing = config, standing
	w.ranked.Store(config.Ranks > 1)
	w.route.Update(config)
	if reindexed {
		w.store.Describe(config.Space.Model, config.Ranks)
	}
	w.route.SetStanding(standing)
	w.fleet.publish()
}

func (w *Worker) routeConfig() route.WorkerConfig {
	config := route.WorkerConfig{
		ID: w.ID, Owner: w, Events: w.feed.live,
		Ranks: w.info.Ranks, CapacityTokens: w.info.CapacityTokens, Slots: w.info.Slots,
		Space: route.Space{
			Model:     baseModel(w.info),
			BlockSize: cmp.Or(w.feed.blockSize, w.info.BlockSize, predictionBlockSize),
			Eagle:     w.feed.eagle || w.feed.blockSize == 0 && w.info.Eagle,
		},
	}
	for _, model := range w.info.Models {
		config.Models = append(append(config.Models, model.ID), model.Aliases...)
		config.MaxContext = max(config.MaxContext, model.MaxContext)
	}
	return config
}

func sameConfig(a, b route.WorkerConfig) bool {
	return slices.Equal(a.Models, b.Models) && a.Space == b.Space && a.Events == b.Events &&
		a.Ranks == b.Ranks && a.CapacityTokens == b.CapacityTokens && a.MaxContext == b.MaxContext && a.Slots == b.Slots
}

// baseModel returns the name of the one set of weights that an engine runs, or
// "" for a server such as Ollama that runs several.
func baseModel(info engine.Info) string {
	var base *engine.Model
	for i, model := range info.Models {
		switch {
		case model.Parent != "":
		case base == nil:
			base = &info.Models[i]
		case model.Root == "" || model.Root != base.Root:
			return ""
		}
	}
	if base == nil {
		return ""
	}
	return base.ID
}

// Status is a snapshot of a worker.
type Status struct {
	route.WorkerStatus
	State State
	// Problem says why the worker is not ready.
	Problem string
	// Silent says that a health check is overdue, with no other sign of life.
	Silent bool
	// Recovering says that the worker is back, and does not yet get its full share.
	Recovering bool
	// Ejections counts the times that it was ejected.
	Ejections int
	Info      engine.Info
	Models    []string
	// BlockSize is the one in use, which events may have corrected.
	BlockSize int
	Eagle     bool
	// Events is false when the worker is routed by prediction alone.
	Events  bool
	Streams []engine.StreamStats
}

// Status returns the worker as it is now.
func (w *Worker) Status() Status {
	w.fleet.mu.Lock()
	status := Status{
		State: w.state, Problem: w.problem, Info: w.info,
		Silent: w.silent, Recovering: w.recovering(time.Now()), Ejections: w.ejections,
		Models: w.config.Models, BlockSize: w.config.Space.BlockSize, Eagle: w.config.Space.Eagle, Events: w.config.Events,
	}
	if w.state == Ejected {
		status.Problem = w.offence
	}
	streams := w.feed.streams
	w.fleet.mu.Unlock()
	status.WorkerStatus = w.route.Status()
	for _, stream := range streams {
		status.Streams = append(status.Streams, stream.Stats())
	}
	return status
}
