// Package route chooses a worker for each request and keeps count of the load.
//
// It does no I/O, reads no clock and starts no goroutine: the proxy and the
// simulator pass in the time and what they saw. Inside the package, times are
// seconds since the first call.
//
// Locks are taken in this order: one Worker.feed, Router.mu, and then either the
// indexes' locks or an Observer's. A decision holds Router.mu and never takes a
// feed. A Waiter's ready function is called with none of them held. Package
// replica takes Replica.mu before all of these.
package route

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/stoker-llm/stoker/index"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
)

// By default so many requests may wait in the router, or so many for each rank if that is more.
// A fixed number would be only a few seconds of a large fleet's work.
const leastMaxQueue, maxQueuePerRank = 4096, 256

// defaultMaxIndexBlocks is package index's default, which ReplaceRank has to know.
const defaultMaxIndexBlocks = 1 << 25

// A Config sets up a Router. Zero values are defaults, except for PredictedTTL and MaxHold.
type Config struct {
	// Policy is one of Policies.
	Policy string
	Seed   uint64
	// Weights, unless nil, stand in for DefaultWeights, to show what each earns.
	Weights *Weights
	// PredictedTTL is how long after its prefill a routing decision stands in
	// for the engine's events. Zero switches prediction off.
	PredictedTTL time.Duration
	// MaxIndexBlocks and MaxPredictedBlocks cap each Space's two indexes.
	MaxIndexBlocks, MaxPredictedBlocks int
	// MaxQueue caps the requests that wait.
	MaxQueue int
	// Objective switches overload control on.
	Objective Objective
	// MaxHold is the longest that a request is held to keep other conversations' caches. With zero, none is.
	MaxHold time.Duration
	// Disaggregate is the rule for splitting requests between workers that have roles: SplitAuto by default.
	Disaggregate string
	// SplitTokens is for SplitThreshold.
	SplitTokens int
	// SplitObjective is what SplitAuto weighs first tokens against later ones by, and what a Job has. It is Objective by default, and DefaultObjective where that is 0.
	SplitObjective Objective
}

// A Router places the requests of every model. It is safe for concurrent use.
type Router struct {
	config  Config
	policy  policy
	weights Weights

	mu      sync.Mutex
	rules   Rules
	classes map[uint32]string // By ClassMark.
	epoch   time.Time
	started bool
	now     float64 // Never goes back, though callers' clocks may arrive out of order.
	random  rand.PCG
	workers map[string]*Worker
	slots   []slot // By the low half of the index id.
	added   uint64
	ranks   int // Of all workers.
	spaces  map[Space]*space
	stores  map[string]*store
	trust   map[string]trust // By model name.
	pools   map[string]*pool // By model name.
	// poolList has each pool once, the oldest first.
	poolList []*pool
	timers   timers
	queue    queue
	choice   choice // Scratch for the decision being made.

	// unplaced holds the mirrors that have been submitted, and whose own routers have yet to place or end them.
	unplaced map[*Mirror]struct{}

	observer  Observer
	overheard chan<- Prompt
	sized     bool // Demand has been called.
}

// New returns a Router with no workers.
func New(config Config) (*Router, error) {
	config.Policy = cmp.Or(config.Policy, policies[0].name)
	config.MaxIndexBlocks = cmp.Or(config.MaxIndexBlocks, defaultMaxIndexBlocks)
	config.Disaggregate, config.SplitObjective = cmp.Or(config.Disaggregate, SplitAuto), cmp.Or(config.SplitObjective, config.Objective)
	config.SplitObjective = config.SplitObjective.or(DefaultObjective)
	i := slices.IndexFunc(policies, func(p policy) bool { return p.name == config.Policy })
	switch {
	case i < 0:
		return nil, fmt.Errorf("unknown policy %q: choose from %s", config.Policy, strings.Join(Policies(), ", "))
	case !slices.Contains([]string{SplitAuto, SplitAlways, SplitNever, SplitThreshold}, config.Disaggregate):
		return nil, fmt.Errorf("unknown rule for disaggregation %q", config.Disaggregate)
	case config.PredictedTTL < 0:
		return nil, fmt.Errorf("the predicted TTL is negative: %v", config.PredictedTTL)
	case config.MaxHold < 0:
		return nil, fmt.Errorf("the longest hold is negative: %v", config.MaxHold)
	case min(config.MaxQueue, config.MaxIndexBlocks, config.MaxPredictedBlocks) < 0:
		return nil, fmt.Errorf("a limit is negative: queue %d, index %d, predictions %d",
			config.MaxQueue, config.MaxIndexBlocks, config.MaxPredictedBlocks)
	}
	return &Router{
		config:   config,
		policy:   policies[i],
		weights:  *cmp.Or(config.Weights, &DefaultWeights),
		random:   *rand.NewPCG(config.Seed, 0x53746f6b6572),
		workers:  map[string]*Worker{},
		trust:    map[string]trust{},
		stores:   map[string]*store{},
		spaces:   map[Space]*space{},
		unplaced: map[*Mirror]struct{}{},
		pools:    map[string]*pool{},
		queue:    queue{byKey: map[laneKey]*lane{}, blocked: map[restriction]bool{}},
	}, nil
}

// Reserve selects a worker and counts the request against it, as one step. It
// never waits. It fails with ErrUnknownModel, ErrUnknownPin, ErrPinNotRoutable,
// ErrNoWorker or ErrTooLong.
func (r *Router) Reserve(now time.Time, req *Request) (*Reservation, error) {
	r.lock(now)
	defer r.mu.Unlock()
	r.noteArrival(req)
	c, err := r.survey(req)
	if err != nil {
		return nil, err
	}
	c.arrive()
	return r.send(c, r.pick(c)), nil
}

// An Explanation shows how a request would be placed.
type Explanation struct {
	PromptTokens int
	// Chosen and ChosenRank name the candidate that Reserve would take.
	Chosen     string
	ChosenRank uint32
	// Prefiller, unless it is empty, would compute the prompt on PrefillerRank, and Chosen would then take TransferTokens from it.
	Prefiller      string
	PrefillerRank  uint32
	TransferTokens int
	Workers        []Candidate
}

// A Candidate is one rank of a worker that could serve a request.
type Candidate struct {
	ID       string
	Rank     uint32
	InFlight int
	Role     gauge.Role
	// CostMS is the predictive policy's cost of serving the request whole, whichever policy chooses.
	CostMS float64
	// In a pool with roles, PrefillMS is the cost of computing the prompt there for another worker, and DecodeMS
	// that of taking it from one and decoding. A pair costs about the sum. Each is 0 if the rank has no such role.
	PrefillMS, DecodeMS float64
	// Device is the prefix that events confirm, in tokens. Host and Disk are
	// the further tokens in those tiers. Predicted is the prefix that routing
	// decisions imply.
	Device, Host, Disk, Predicted int
	// Fetched is the further tokens that its store would fetch, from that of the worker FetchedFrom.
	Fetched     int
	FetchedFrom string
}

// Peek explains what Reserve would do. It changes no later choice.
func (r *Router) Peek(now time.Time, req *Request) (Explanation, error) {
	r.lock(now)
	defer r.mu.Unlock()
	c, err := r.survey(req)
	if err != nil {
		return Explanation{}, err
	}
	random, cursor := r.random, c.pool.cursor
	chosen := r.pick(c)
	r.random, c.pool.cursor = random, cursor

	e := Explanation{
		PromptTokens: chosen.prompt.Tokens,
		Chosen:       chosen.worker.id,
		ChosenRank:   chosen.source.Rank,
		Workers:      make([]Candidate, len(c.able)),
	}
	if d := c.decoder; d != nil {
		e.Prefiller, e.PrefillerRank, e.TransferTokens = e.Chosen, e.ChosenRank, d.transferTokens()
		e.Chosen, e.ChosenRank = d.worker.id, d.source.Rank
	}
	for i, t := range c.able {
		c.weigh(t)
		upTo := func(blocks int32) int { return t.prompt.upTo(int(blocks)) }
		device, host := upTo(t.device), upTo(t.device+t.host)
		prompt, reply, _ := c.cost(t)
		e.Workers[i] = Candidate{
			ID: t.worker.id, Rank: t.source.Rank, InFlight: t.inFlight, Role: t.role(), CostMS: 1000 * (prompt + reply),
			Device: device, Host: host - device, Disk: upTo(t.device+t.host+t.disk) - host, Predicted: upTo(t.predicted),
		}
		if c.hasParts() {
			c.explainParts(t, &e.Workers[i])
		}
		if held := upTo(t.ownBlocks()); upTo(t.reach) > held {
			e.Workers[i].Fetched, e.Workers[i].FetchedFrom = upTo(t.reach)-held, t.fetch.from.id
		}
	}
	return e, nil
}

// Stats counts what a Router holds and has done.
type Stats struct {
	// Queued is the number of requests that wait now.
	Queued int
	// Held counts the requests, of all routers, that wait so that other conversations keep their cache.
	Held int
	// Waited and Refused count the requests that ever entered the queue, and
	// those turned away because it was full.
	Waited, Refused uint64
	Spaces          []SpaceStats
}

// SpaceStats describes the two indexes of one Space.
type SpaceStats struct {
	Space              Space
	Index, Predictions index.Stats
}

// Stats returns the current counts, with the spaces in a fixed order.
func (r *Router) Stats() Stats {
	r.mu.Lock()
	defer r.mu.Unlock()
	stats := Stats{Queued: r.queue.all() + r.queue.spareLength - r.queue.mirrors(), Held: len(r.queue.held.waiters), Waited: r.queue.waited, Refused: r.queue.refused}
	for key, s := range r.spaces {
		stats.Spaces = append(stats.Spaces, SpaceStats{key, s.index.Stats(), s.predictions.Stats()})
	}
	slices.SortFunc(stats.Spaces, func(a, b SpaceStats) int {
		return cmp.Compare(fmt.Sprint(a.Space), fmt.Sprint(b.Space))
	})
	return stats
}

// lock takes the lock and brings the state up to now. Every call that is told
// the time starts here, so it makes no difference which call fires a timer.
func (r *Router) lock(now time.Time) {
	r.mu.Lock()
	if !r.started {
		r.epoch, r.started = now, true
	}
	until := max(r.now, now.Sub(r.epoch).Seconds())
	for len(r.timers) > 0 && r.timers[0].at <= until {
		t := r.timers[0]
		r.now = max(r.now, t.at)
		r.timers.stop(t)
		t.fire()
	}
	r.now = until
}

// clock converts seconds since the first call to the callers' time, rounding up.
func (r *Router) clock(seconds float64) time.Time {
	return r.epoch.Add(time.Duration(seconds*float64(time.Second)) + time.Microsecond)
}
