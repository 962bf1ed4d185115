package mock

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/stoker-llm/stoker/internal/sim/model"
	"github.com/stoker-llm/stoker/kv"
)

// A sequence is one prompt and the output that the engine will give for it.
type sequence struct {
	model.Request
	tokens   []uint32 // prompt, then output
	words    []string // the output's text
	turn     int      // where an agent's turn starts among the tokens, or 0
	parsed   *parsed  // nil if the output is plain words
	cut      bool     // the output ends at a limit, not by itself
	adapter  adapter
	salt     string
	arrived  time.Duration // virtual, as is answered
	answered time.Duration

	// ready counts the output tokens that the handler may send. Once it is
	// positive, CachedTokens may be read too.
	ready atomic.Int64
	wake  chan<- struct{}
	// stopToken is the one of the request's stop_token_ids that ended the output, or 0.
	stopToken uint32
	// choice is which of a prompt's outputs this is, and limit the most tokens that it may have.
	choice, limit int

	// held is the tokens from which the prompt's blocks were computed. Only an engine with a role keeps it.
	held []uint32
	// leaseKey, if set, has the blocks leased under it after the last token.
	leaseKey string
	// toldCached, if set, is what the client is told in place of CachedTokens.
	toldCached *int
}

func (q *sequence) notify() {
	if q.ready.Swap(int64(q.Generated)) != int64(q.Generated) {
		select {
		case q.wake <- struct{}{}:
		default:
		}
	}
}

// A rank drives one engine by the wall clock. Virtual time is a fixed function
// of that clock, so a late timer delays only the delivery of the steps that it
// missed, and never the steps that follow.
type rank struct {
	config  *Config
	index   int
	log     *eventLog // nil without events
	metrics *histograms
	// engineID is the rank's name to NIXL.
	engineID string

	mu              *sync.Mutex // its Network's, if it has one
	engine          *model.Engine
	store           *store    // nil without a Network
	epoch           time.Time // the wall time of virtual time 0
	now             time.Duration
	paused          bool
	timer           *time.Timer
	flushAt         time.Duration // when streams next get their tokens
	cleared         []kv.Event    // held back by LateClear
	served, aborted int
	running         chan struct{} // closed unless paused

	counts Handovers
	leases map[*lease]struct{}
	pinned chan struct{} // closed and replaced when a lease starts
	rooms  map[int64]*room
	// poison holds what cached blocks were really computed from, where that is not what their names say.
	poison map[kv.SequenceHash][]uint32
}

func newRank(config *Config, index int, engine *model.Engine) *rank {
	r := &rank{config: config, index: index, engine: engine, epoch: time.Now(), metrics: newHistograms(config.Model, config.FirstRank+index)}
	r.mu, r.engineID, r.running, r.pinned = new(sync.Mutex), newID(), make(chan struct{}), make(chan struct{})
	r.leases, r.rooms, r.poison = map[*lease]struct{}{}, map[int64]*room{}, map[kv.SequenceHash][]uint32{}
	close(r.running)
	if config.Network != nil {
		r.mu, r.epoch = &config.Network.mu, config.Network.epoch
	}
	r.timer = time.AfterFunc(model.Never, func() { r.do(func() {}) })
	r.timer.Stop()
	return r
}

// do brings the engine up to date, calls change, and plans the next wake-up.
func (r *rank) do(change func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.update(change)
	if r.store != nil {
		r.config.Network.plan()
	}
}

// update is do for a caller that has the lock.
func (r *rank) update(change func()) {
	r.advance()
	change()
	if r.config.NoDelay {
		r.advance()
	}
	if r.store != nil {
		r.store.publish()
	}
	if r.paused || r.engine.Next() == model.Never {
		r.timer.Stop()
		return
	}
	r.engine.Interrupt(max(r.flushAt, r.now))
	r.timer.Reset(time.Until(r.epoch.Add(r.wall(r.engine.Next()) + 1))) // wall rounds down.
}

func (r *rank) wall(d time.Duration) time.Duration {
	return time.Duration(float64(d) / r.config.Speedup)
}

func (r *rank) virtual(d time.Duration) time.Duration {
	return time.Duration(float64(d) * r.config.Speedup)
}

func (r *rank) advance() {
	if r.paused {
		return
	}
	until := model.Never - 1
	if !r.config.NoDelay {
		r.now = max(r.now, r.virtual(time.Since(r.epoch)))
		until = r.now
	}
	var last time.Duration
	for r.engine.Next() <= until {
		step := r.engine.Step()
		last, r.now = step.End, max(r.now, step.End)
		r.deliver(step)
	}
	if last > 0 && last >= r.flushAt {
		r.flushAt = last + r.virtual(r.config.Coalesce)
		for _, request := range r.engine.Running() {
			request.Owner.(*sequence).notify()
		}
	}
}

func (r *rank) deliver(step *model.Step) {
	r.publish(r.cleared, nil)
	r.cleared = nil
	r.publish(step.Events, step.Origins)
	for _, request := range step.First {
		q := request.Owner.(*sequence)
		q.answered = step.End
		r.metrics.firstToken(r.wall(q.Started-q.arrived), r.wall(step.End-q.Started))
		q.notify()
	}
	for _, request := range step.Finished {
		q := request.Owner.(*sequence)
		r.served++
		if q.leaseKey != "" {
			r.pin(q)
		}
		r.metrics.finished(r.wall(step.End-q.arrived), r.wall(step.End-q.answered), q.Generated)
		q.notify()
	}
}

func (r *rank) publish(events []kv.Event, origins []model.Origin) {
	if r.log != nil && len(events) > 0 && !r.config.NoPrefixCache && !slices.Contains(r.config.SilentRanks, r.index) {
		r.log.add(encodeBatch(time.Now(), r.config.FirstRank+r.index, r.config, events, origins))
	}
}

// submit starts sequences, each of which fits the context.
func (r *rank) submit(sequences []*sequence) {
	r.do(func() {
		for _, q := range sequences {
			q.Owner, q.arrived = q, r.now
			if r.config.NoPrefixCache {
				q.Hashes = nil // The engine makes up blocks that match nothing.
			}
			if err := r.engine.Add(r.now, &q.Request); err != nil {
				panic(err) // The context is no longer than the cache.
			}
		}
	})
}

// abort drops those of the sequences that have not finished.
func (r *rank) abort(sequences []*sequence) {
	r.do(func() {
		for _, q := range sequences {
			if r.engine.Abort(r.now, &q.Request) {
				r.aborted++
			}
		}
	})
}

// reset empties the cache, unless a request runs or has blocks pinned.
func (r *rank) reset() (ok bool) {
	r.do(func() {
		if active, _, _ := r.engine.Blocks(); active > 0 {
			return
		}
		var cleared kv.Event
		if cleared, ok = r.engine.Reset(); ok && r.config.LateClear {
			r.cleared = []kv.Event{cleared}
		} else if ok {
			r.publish([]kv.Event{cleared}, nil)
		}
	})
	return ok
}

func (r *rank) setPaused(paused bool) {
	r.do(func() {
		if r.paused && !paused {
			r.epoch = time.Now().Add(-r.wall(r.now))
			close(r.running)
		} else if paused && !r.paused {
			r.running = make(chan struct{})
		}
		r.paused = paused
	})
}

// awake returns a channel that is closed once the rank is not paused.
func (r *rank) awake() <-chan struct{} {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.running
}

func (r *rank) stats() (stats model.Stats, served, aborted int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	stats = r.engine.Stats()
	stats.Waiting += r.counts.Awaiting
	return stats, r.served, r.aborted
}

func (r *rank) addStats(sum *Stats) {
	stats, served, aborted := r.stats()
	sum.Running += stats.Running
	sum.Waiting += stats.Waiting
	sum.Served += served
	sum.Aborted += aborted
	sum.PromptTokens += stats.PromptTokens
	sum.CachedTokens += stats.CachedTokens
	if r.log != nil {
		sum.Batches += int(r.log.head())
		sum.Subscribers += int(r.log.subscribers.Load())
	}
}
