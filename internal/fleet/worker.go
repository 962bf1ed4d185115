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
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/store/follow"
	"github.com/stoker-llm/stoker/internal/upstream"
	"github.com/stoker-llm/stoker/kv"
)

// predictionBlockSize cuts prompts for an engine that does not say how it does.
const predictionBlockSize = 16

// A State says whether a worker gets requests. Only a Ready one does.
type State string

// The states.
const (
	Starting State = "starting" // It has never answered.
	Ready    State = "ready"
	Down     State = "down"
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
	replied atomic.Bool   // A client's request got a reply since the last health check.
	recheck chan struct{} // Asks for a health check now.
	ctx     context.Context
	stop    context.CancelFunc
	gone    chan struct{}

	// Guarded by the fleet's lock.
	state   State
	problem string // Why it is not ready.
	info    engine.Info
	feed    *feed
	config  route.WorkerConfig // What the router was last told.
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

// Replied notes that the engine answered a client, and so is alive however
// slowly it answers health checks.
func (w *Worker) Replied() { w.replied.Store(true) }

// Succeeded notes that the engine served a request to its end.
func (w *Worker) Succeeded() {}

// Failed notes that the engine broke off, stalled or failed a request.
func (w *Worker) Failed(error) {}

// Unreachable takes the worker out of routing until it answers a probe.
func (w *Worker) Unreachable(cause error) {
	w.setDown(cause)
	select {
	case w.recheck <- struct{}{}:
	default:
	}
}

// Drain gives the worker no new requests, and removes it when those in flight
// have ended. The channel is closed once it has gone.
func (w *Worker) Drain() <-chan struct{} {
	w.change(func() {
		if w.state != Draining && w.ctx.Err() == nil {
			w.state = Draining
			w.fleet.tasks.Go(w.stopWhenIdle)
		}
	})
	return w.gone
}

func (w *Worker) stopWhenIdle() {
	for draining := true; draining; draining = draining && sleep(w.ctx, 20*time.Millisecond, nil) {
		w.fleet.mu.Lock() // Resume must not come between the check and the stop.
		if draining = w.state == Draining; draining && w.route.Status().InFlight == 0 {
			w.stop()
		}
		w.fleet.mu.Unlock()
	}
}

// Resume undoes Drain, and keeps what is known of the worker's cache. It
// reports false if the worker has gone or is about to.
func (w *Worker) Resume() (stays bool) {
	w.change(func() {
		switch stays = w.ctx.Err() == nil; {
		case !stays || w.state != Draining:
		case len(w.info.Models) == 0:
			w.state = Starting
		case w.problem != "":
			w.state = Down
		default:
			w.state = Ready
		}
	})
	return stays
}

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

func (w *Worker) setDown(cause error) {
	w.change(func() {
		if w.state == Ready || w.state == Starting && w.problem == "" {
			w.log.Warn("worker does not answer; it gets no requests until it does", "error", cause)
		}
		if w.state == Ready {
			w.state = Down
		}
		w.problem = cause.Error()
	})
}

// change makes an edit under the fleet's lock, and passes on what follows from
// it to the router and the catalog.
func (w *Worker) change(edit func()) {
	w.fleet.mu.Lock()
	defer w.fleet.mu.Unlock()
	was := w.state
	edit()
	config := w.routeConfig()
	if w.state == was && sameConfig(config, w.config) {
		return
	}
	reindexed := config.Space != w.config.Space || config.Ranks != w.config.Ranks
	w.config = config
	w.ranked.Store(config.Ranks > 1)
	w.route.Update(config)
	if reindexed {
		w.store.Describe(config.Space.Model, config.Ranks)
	}
	w.route.SetRoutable(w.state == Ready)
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
	Info    engine.Info
	Models  []string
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
		Models: w.config.Models, BlockSize: w.config.Space.BlockSize, Eagle: w.config.Space.Eagle, Events: w.config.Events,
	}
	streams := w.feed.streams
	w.fleet.mu.Unlock()
	status.WorkerStatus = w.route.Status()
	for _, stream := range streams {
		status.Streams = append(status.Streams, stream.Stats())
	}
	return status
}
