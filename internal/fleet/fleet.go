// Package fleet keeps the live set of workers. It probes each engine, watches
// its health and load, feeds its events to the router, and knows how to hash a
// request for every model.
package fleet

import (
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
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/route/replica"
)

// maxWorkers bounds the fleet.
const maxWorkers = 16384

// ErrDuplicate means that a worker's id is taken.
var ErrDuplicate = errors.New("two workers have one id")

// Config holds a Fleet's parts. Only Router and Log are required.
type Config struct {
	Router *route.Router
	Log    *slog.Logger
	// Codecs holds the tokenizers that the operator chose, by model. The one
	// under "" serves every other model. Without one, a model's tokenizer is
	// loaded from where its engine says that it came.
	Codecs map[string]*prompt.Codec
	// EventThreads bounds how many event streams work at once.
	EventThreads int
	// PromptCacheBytes bounds what is remembered of recent prompts.
	PromptCacheBytes int
	// PollInterval is the time between readings of an engine's load: a second
	// by default. Health and models are read half as often.
	PollInterval time.Duration
	// FrozenTimeout is how long requests may wait in silence on an engine that
	// answers no probe either. It may take twice that. Zero means for ever.
	FrozenTimeout time.Duration
	// EngineTLS, if set, is used with engines whose URLs are https.
	EngineTLS *tls.Config
	// Relay, if set, gets the engines' events and loads in place of the Router.
	Relay Relay
	// Replica, if set, shares the Router's queue with other routers.
	Replica *replica.Replica
}

// A Fleet is safe for concurrent use.
type Fleet struct {
	Config
	client  *http.Client
	threads *engine.Threads
	cache   *prompt.Cache
	catalog atomic.Pointer[catalog]
	queued  chan struct{} // Wakes the clock when a request starts to wait.

	ctx   context.Context
	stop  context.CancelFunc
	tasks sync.WaitGroup

	mu      sync.Mutex // Also guards the changing fields of every Worker.
	workers map[string]*Worker
	hashers map[string]*prompt.Hasher // By base model.
	absent  map[string]time.Time      // When an agent's worker of each model last left.

	unusedCodecs map[string]bool
	published    time.Time // When the catalog was last made.
	postponed    bool
}

// New returns an empty fleet, which works in the background until Close.
func New(cfg Config) *Fleet {
	if cfg.PollInterval == 0 {
		cfg.PollInterval = time.Second
	}
	f := &Fleet{
		Config: cfg,
		client: &http.Client{
			// Engines are reached directly, as the proxy reaches them, whatever HTTP_PROXY says.
			Transport:     &http.Transport{MaxIdleConnsPerHost: 16, IdleConnTimeout: 4 * time.Second, TLSClientConfig: cfg.EngineTLS},
			CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		},
		threads: engine.NewThreads(cfg.EventThreads),
		cache:   prompt.NewCache(cfg.PromptCacheBytes),
		queued:  make(chan struct{}, 1),
		workers: map[string]*Worker{},
		hashers: map[string]*prompt.Hasher{},
		absent:  map[string]time.Time{},

		unusedCodecs: map[string]bool{},
	}
	f.ctx, f.stop = context.WithCancel(context.Background())
	f.catalog.Store(&catalog{})
	f.tasks.Go(f.runClock)
	return f
}

// Close stops all background work and waits for it.
func (f *Fleet) Close() {
	f.mu.Lock()
	f.stop()
	f.mu.Unlock()
	f.tasks.Wait()
	for _, hasher := range f.hashers {
		hasher.Close()
	}
	f.client.CloseIdleConnections()
}

// Add starts to watch an engine, which need not be up yet.
func (f *Fleet) Add(spec engine.Spec) (*Worker, error) { return f.add(spec, false) }

func (f *Fleet) add(spec engine.Spec, remote bool) (*Worker, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := f.ctx.Err(); err != nil {
		return nil, errors.New("the router is shutting down")
	}
	if other := f.workers[spec.ID]; other != nil {
		return nil, fmt.Errorf("%w: %s and %s are both %q; give one another with id=", ErrDuplicate, other.URL, spec.URL, spec.ID)
	}
	if len(f.workers) == maxWorkers {
		return nil, fmt.Errorf("the fleet is at its limit of %d workers", maxWorkers)
	}
	w, err := newWorker(f, spec)
	if err != nil {
		return nil, err
	}
	f.workers[spec.ID] = w
	if w.remote = remote; remote {
		f.tasks.Go(w.attend)
	} else {
		f.tasks.Go(w.watch)
	}
	f.tasks.Go(func() { w.store.Run(w.ctx) })
	return w, nil
}

// Worker returns the worker with this id, or nil.
func (f *Fleet) Worker(id string) *Worker {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.workers[id]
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
		workers = append(workers, f.workers[id])
	}
	return workers
}

// Ready reports whether any worker can serve.
func (f *Fleet) Ready() bool { return f.catalog.Load().ready }
