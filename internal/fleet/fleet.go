// Package fleet keeps the live set of workers. It joins each one's monitor, here
// or in an agent, to the router, the health rules and the catalog of models, and
// holds the connections to its engine.
//
// Locks are taken in this order: the roster's or a monitor's, the fleet's, and
// then those of package route. The replica's also comes before those of route.
package fleet

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/engine/monitor"
	"github.com/stoker-llm/stoker/internal/fleet/catalog"
	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/route"
)

// maxWorkers bounds the fleet.
const maxWorkers = 16384

// ErrDuplicate means that a worker's id is taken.
var ErrDuplicate = errors.New("two workers have one id")

// Config holds a Fleet's settings, any of which may be zero.
type Config struct {
	// Codecs, TemplateDefaults, PromptCacheBytes and Wake are as in catalog.Config.
	Codecs           map[string]*prompt.Codec
	TemplateDefaults map[string]string
	PromptCacheBytes int
	Wake             catalog.Wake
	// Agents returns what reaches a remote worker's agent for its engine's tokenizer.
	Agents func(worker string) catalog.Agent
	// EventThreads bounds how many event streams work at once.
	EventThreads int
	// PollInterval is the time between readings of an engine's load: a second
	// by default. Health and models are read half as often.
	PollInterval time.Duration
	// FrozenTimeout and Patience are as in health.Board.
	FrozenTimeout, Patience time.Duration
	// EngineTLS, if set, is used with engines whose URLs are https.
	EngineTLS *tls.Config
}

// A Fleet is safe for concurrent use.
type Fleet struct {
	Config
	Router *route.Router
	// Catalog has the models that the workers serve.
	Catalog *catalog.Catalog

	log     *slog.Logger
	client  *http.Client
	threads *engine.Threads
	ctx     context.Context
	stop    context.CancelFunc
	tasks   sync.WaitGroup
	lookUps lookUps
	sources atomic.Pointer[[]Source] // Never nil.

	mu        sync.Mutex // Also guards the changing fields of every Worker.
	workers   map[string]*Worker
	departed  []departure // The oldest first.
	takenOut  []takenOut  // Likewise.
	board     health.Board
	published time.Time // When the catalog was last made.
	size      int       // Of the last catalog.
	postponed bool
	// engineKey is as SetEngineKey last gave it, and formerEngineKey as it did before.
	engineKey, formerEngineKey string
}

// New returns an empty fleet, which works in the background until Close.
func New(cfg Config, router *route.Router, log *slog.Logger) *Fleet {
	cfg.PollInterval = cmp.Or(cfg.PollInterval, monitor.DefaultInterval)
	f := &Fleet{
		Config: cfg, Router: router, log: log,
		lookUps: lookUps{news: make(chan struct{}), wake: make(chan struct{}, 1)},
		client:  engine.NewHTTPClient(cfg.EngineTLS),
		threads: engine.NewThreads(cfg.EventThreads),
		workers: map[string]*Worker{},
		board:   health.Board{Interval: cfg.PollInterval, FrozenTimeout: cfg.FrozenTimeout, Patience: cfg.Patience},
	}
	f.sources.Store(new([]Source))
	f.Catalog = catalog.New(catalog.Config{
		Codecs: cfg.Codecs, TemplateDefaults: cfg.TemplateDefaults, PromptCacheBytes: cfg.PromptCacheBytes, Changed: f.republish, Log: log,
		LookUp: f.lookUp, Awaits: f.awaits, Blind: f.blind, Wake: cfg.Wake,
	})
	f.ctx, f.stop = context.WithCancel(context.Background())
	f.tasks.Go(f.runLookUps)
	return f
}

// Close stops all background work and waits for it.
func (f *Fleet) Close() {
	f.mu.Lock()
	f.stop()
	f.mu.Unlock()
	f.tasks.Wait()
	f.Catalog.Close()
	f.client.CloseIdleConnections()
}

// spawn runs a task that ends with the fleet, unless that has closed. The caller holds the lock.
func (f *Fleet) spawn(task func()) {
	if f.ctx.Err() == nil {
		f.tasks.Go(task)
	}
}

// An origin says how a worker came to the fleet.
type origin uint8

const (
	bySpec origin = iota // The operator wrote its spec, with any key.
	byPod
	byAgent // The only one whose monitor runs elsewhere.
)

func (f *Fleet) add(spec engine.Spec, from origin) (*Worker, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := f.ctx.Err(); err != nil {
		return nil, errors.New("the router is shutting down")
	}
	if other := f.workers[spec.ID]; other != nil && other.givesWay(spec, from) {
		other.remove()
	} else if other != nil {
		return nil, fmt.Errorf("%w: %s and %s are both %q; give one another with id=", ErrDuplicate, other.URL(), spec.URL, spec.ID)
	}
	if len(f.workers) == maxWorkers {
		return nil, fmt.Errorf("the fleet is at its limit of %d workers", maxWorkers)
	}
	w, err := newWorker(f, spec)
	if err != nil {
		return nil, err
	}
	f.workers[spec.ID], w.origin = w, from
	if from != bySpec { // Its engine may not have the latest key yet.
		w.client.SetSpec(spec.WithKey(f.formerEngineKey))
		w.client.SetSpec(spec.WithKey(f.engineKey))
	}
	if from != byAgent {
		w.watch()
	}
	f.publish()
	f.tasks.Go(func() {
		defer w.markGone()
		var watching sync.WaitGroup
		defer watching.Wait()
		if !w.remote() {
			watching.Go(func() { w.monitor.Run(w.ctx) })
		}
		w.upkeep()
	})
	return w, nil
}

// Worker returns the worker with this id, or nil.
func (f *Fleet) Worker(id string) *Worker {
	f.mu.Lock()
	defer f.mu.Unlock()
	if w := f.workers[id]; w != nil && !w.parked {
		return w
	}
	return nil
}

// Workers returns every worker, in order of id.
func (f *Fleet) Workers() []*Worker {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.sortedWorkers()
}

func (f *Fleet) sortedWorkers() []*Worker {
	workers := make([]*Worker, 0, len(f.workers))
	for _, id := range slices.Sorted(maps.Keys(f.workers)) {
		if w := f.workers[id]; !w.parked {
			workers = append(workers, w)
		}
	}
	return workers
}

// Ready reports whether any worker can serve, or can be woken.
func (f *Fleet) Ready() bool { return f.Catalog.Unready() == nil }
