package route

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/route/speed"
	"github.com/stoker-llm/stoker/kv"
)

// A WorkerConfig describes an engine. A number is 0 when it is unknown.
type WorkerConfig struct {
	ID string
	// Models lists every name that the worker answers to, adapters too.
	Models []string
	Space  Space
	// Dialect selects its Prompt of a request. A change keeps the worker's blocks.
	Dialect Dialect
	// Ranks is the number of data-parallel ranks, each with a cache of
	// CapacityTokens and room for Slots requests at once.
	Ranks, CapacityTokens, MaxContext, Slots int
	// Events says that the engine publishes its cache's changes.
	Events bool
	Hybrid gauge.Hybrid
	// RecallTokens, if it is more than CapacityTokens, is how much a rank can reuse, as it keeps idle prompts elsewhere.
	RecallTokens int
	// ResponsesAnyRank says that the engine serves a Responses request on a rank of its own choice.
	ResponsesAnyRank bool
	// Pairing says how it takes part in split requests.
	Pairing gauge.Pairing
	// Prefetch, if set, takes a hint for the worker's store. It is called with the router's lock held, and must not block.
	Prefetch func(gauge.Prefetch)
	// Owner is the caller's own value, which Worker.Owner returns.
	Owner any
}

// A Worker is the router's record of one engine. Once it is removed, its
// methods change nothing, and its reservations can still be released.
type Worker struct {
	router  *Router
	id      string
	indexID kv.WorkerID
	owner   atomic.Pointer[any]

	// feed is held for reading while events enter the index, and for writing
	// while whole ranks enter or leave it. No decision takes it. The fields
	// below change only with both it and the router's lock held.
	feed    sync.RWMutex
	config  WorkerConfig
	space   *space
	prompt  *surveyed
	ranks   []*target
	removed bool

	pools     []*pool
	gate      *gate // The one that its pools share.
	retention retention
	report    gauge.Store // Its store's latest.
	store     *store      // Nil unless that takes hints.
	standing  Standing
	slowStart slowStart
	cordoned  bool
	leeways   []leeway // For each rank.
	inFlight  int
	leased    int  // As in WorkerStatus.
	mirrored  int  // Those of inFlight that other routers sent.
	listed    bool // Scratch: it is in the list being made.
	// abandoned counts the requests whose clients gave up while they waited on the engine.
	abandoned tally
	// The tallies are for a profile.
	prefillTally, decodeTally speed.Tally
	mishaps                   map[string]mishap // By the decoder's id.
	met                       []kv.WorkerID     // The prefillers that it has taken blocks from.
}

// Add registers a worker, which is not routable until SetRoutable says so.
func (r *Router) Add(config WorkerConfig) (*Worker, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if config.ID == "" {
		return nil, errors.New("a worker needs an id")
	}
	if r.workers[config.ID] != nil {
		return nil, fmt.Errorf("two workers have the id %q", config.ID)
	}
	free := slices.IndexFunc(r.slots, func(s slot) bool { return s.id == 0 })
	if free < 0 {
		free, r.slots = len(r.slots), append(r.slots, slot{})
	}
	r.added++
	w := &Worker{router: r, id: config.ID, indexID: kv.WorkerID(r.added<<32 | uint64(free))}
	r.workers[w.id] = w
	w.configure(config)
	return w, nil
}

// ID returns the id that the worker was added with.
func (w *Worker) ID() string { return w.id }

// IndexID returns the id that the worker's events must carry.
func (w *Worker) IndexID() kv.WorkerID { return w.indexID }

// Owner returns the Owner of the worker's latest configuration. It takes no lock.
func (w *Worker) Owner() any { return *w.owner.Load() }

// Update replaces the worker's configuration, except for its ID. A new Space
// forgets the worker's blocks.
func (w *Worker) Update(config WorkerConfig) {
	w.change(func() {
		s, ranks := w.space, slices.Clone(w.ranks)
		w.router.mu.Lock()
		w.configure(config)
		w.router.mu.Unlock()
		if w.space != s {
			s.removeBlocks(w)
			return
		}
		for _, t := range ranks[min(len(w.ranks), len(ranks)):] {
			s.index.RemoveRank(t.indexed())
		}
	})
}

// Remove forgets the worker and its blocks, and frees its id.
func (w *Worker) Remove() {
	w.change(func() {
		r := w.router
		r.mu.Lock()
		w.setModels(nil)
		w.leaveSpace()
		w.joinStore("")
		delete(r.workers, w.id)
		r.ranks -= len(w.ranks)
		r.slots[uint32(w.indexID)] = slot{}
		r.timers.stop(&w.slowStart.end)
		w.removed, w.standing = true, Standing{}
		r.mu.Unlock()
		w.space.removeBlocks(w)
	})
}

// change runs edit with feed held, unless the worker is removed, and then serves
// the queue. An edit takes the router's lock for what decisions can see, and
// must not hold it while it adds blocks to the index or removes them.
func (w *Worker) change(edit func()) {
	w.feed.Lock()
	if !w.removed {
		edit()
	}
	w.feed.Unlock()
	w.router.mu.Lock()
	w.router.serveAndUnlock()
}

// ReportLoad tells the router of requests that it did not send itself.
func (w *Worker) ReportLoad(now time.Time, load gauge.Load) {
	w.router.lock(now)
	if t := w.rank(load.Rank); t != nil {
		t.report(load)
	}
	w.router.serveAndUnlock()
}

// rank returns the target for a rank, or nil when there is none.
func (w *Worker) rank(rank uint32) *target {
	if w.removed || uint64(rank) >= uint64(len(w.ranks)) {
		return nil
	}
	return w.ranks[rank]
}

func (w *Worker) configure(config WorkerConfig) {
	r := w.router
	w.setModels(config.Models)
	config.Models = w.config.Models
	startsEvents := config.Events && !w.config.Events
	w.config, w.retention = config, newRetention(config.Hybrid, config.Space.BlockSize)
	w.owner.Store(&config.Owner)

	if w.space == nil || w.space.key != config.Space {
		w.leaveSpace()
		if r.spaces[config.Space] == nil {
			r.spaces[config.Space] = newSpace(config.Space, r.config)
		}
		w.space = r.spaces[config.Space]
		w.space.workers = append(w.space.workers, w)
	}
	w.prompt = w.space.scratchFor(config.Dialect)
	ranks := min(max(config.Ranks, 1), gauge.MaxRanks)
	r.ranks += ranks - len(w.ranks)
	for len(w.ranks) > ranks {
		last := len(w.ranks) - 1
		w.ranks[last].resetPredictions()
		w.space.running.RemoveRank(w.ranks[last].source)
		w.ranks = w.ranks[:last]
	}
	for len(w.ranks) < ranks {
		w.ranks = append(w.ranks, newTarget(w, uint32(len(w.ranks))))
	}
	w.leeways = append(w.leeways, make([]leeway, max(ranks-len(w.leeways), 0))...)
	r.slots[uint32(w.indexID)] = slot{w.indexID, w.ranks[0], w.ranks}
	for _, t := range w.ranks {
		t.configure()
		if startsEvents {
			t.dropPredictions()
		}
	}
}

// leaveSpace leaves the worker's confirmed blocks behind, for removeBlocks.
func (w *Worker) leaveSpace() {
	s := w.space
	if s == nil {
		return
	}
	for _, t := range w.ranks {
		t.resetPredictions()
	}
	s.predictions.RemoveWorker(w.indexID)
	s.states.RemoveWorker(w.indexID)
	s.states.RemoveWorker(w.indexID | bufferBit)
	s.running.RemoveWorker(w.indexID)
	s.workers = remove(s.workers, w)
	if len(s.workers) == 0 {
		delete(w.router.spaces, s.key)
	}
}
