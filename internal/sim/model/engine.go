// Package model models one rank of an LLM engine that schedules as vLLM
// does: continuous batching with running requests first, chunked prefill, a
// prefix cache with LRU eviction, and preemption by recomputing. It may have a
// host tier below that cache.
//
// It has no clock and does no I/O. Times are durations since any fixed moment,
// and the caller moves time forward, in order:
//
//	for engine.Next() <= arrival {
//		step := engine.Step()
//		// At step.End: publish step.Events, then answer step.First and step.Finished.
//	}
//	err := engine.Add(arrival, request)
//
// Next may change with every call to Step, Add, Abort, Unpin or Interrupt.
package model

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/store/pool"
	"github.com/stoker-llm/stoker/kv"
)

// Never is what Next returns when the engine is idle.
const Never = time.Duration(math.MaxInt64)

// Defaults for the zero values of Config.
const (
	DefaultBlockSize   = 64
	DefaultCacheTokens = 1 << 20
	// DefaultHostSpeed is illustrative: about 26 GB/s for a model with 128 KiB of KV a token.
	DefaultHostSpeed = 200_000
)

const (
	stepTokens   = 8192 // the most tokens that one step computes
	defaultSlots = 256
	maxBlocks    = 1 << 25 // of each tier: about 2.5 GB of tables
)

// ErrTooLong means that a request would not fit in the cache even if it ran alone.
var ErrTooLong = errors.New("the request is longer than the engine's KV cache")

// Config describes an engine. Zero values are defaults.
type Config struct {
	Profile     Profile
	BlockSize   int
	CacheTokens int
	// Slots is the most requests in one batch.
	Slots int
	// Speed divides the time of every step: 2 is an engine twice as fast.
	Speed float64
	// HostTokens is the size of the host tier, which is absent by default. Eviction
	// is its rule, and HostSpeed the tokens a second that it loads onto the device.
	HostTokens int
	Eviction   pool.Eviction
	HostSpeed  float64
	// Network, if set, makes the host tier a Store with this ID. It may then have a
	// disk tier of DiskTokens, which reads DiskSpeed tokens a second.
	Network    *Network
	StoreID    string
	DiskTokens int
	DiskSpeed  float64
	// StateWindow makes the model a hybrid, whose prompts can be resumed only after so many
	// blocks with a state. States is how many the engine keeps: one for each block by default.
	StateWindow, States int
	// Source is copied into every event.
	Source kv.Source
	// Seed makes the engine's block hashes differ from other engines'.
	Seed uint64
}

// A Request is one sequence to generate. The caller sets the fields up to Owner,
// and changes nothing from Add until the request finishes or is aborted.
type Request struct {
	// PromptTokens and OutputTokens are at least 1.
	PromptTokens, OutputTokens int
	// Hashes holds the prompt's whole blocks, and may go on into the output.
	// Blocks past its end get contents that match nothing: the engine then sets
	// the field to a longer copy. The caller's slice is only read.
	Hashes []kv.LocalHash
	// Pinned has the engine keep its blocks after its last token, for another engine to read, until Unpin.
	// Received says that the blocks of its prompt have come from such an engine, so that only the last token is computed.
	Pinned, Received bool
	// Owner is for the caller's use.
	Owner any

	// CachedTokens is how much of the prompt the cache held, or loaded from the host
	// tier, when the request first ran. The last prompt token is always computed again.
	CachedTokens int
	// Generated counts the output tokens given by the steps returned so far.
	Generated int
	// Started is when the request first joined a batch.
	Started time.Duration

	blocks    []pool.ID     // the full blocks that it holds on the device
	blank     int           // and how many more, which are not yet full
	saved     int           // leading blocks that the host tier has had
	savedTip  pool.ID       // the last of those,
	savedHash kv.EngineHash // if that ID still has this hash
	fork      int           // blocks that the device had of it, with states or without
	computed  int           // tokens whose KV is on the device
	scheduled int           // tokens that the step in progress computes
	preempted bool
	// read says that it has asked its store's disk for blocks, and looked that it waits for none.
	read, looked bool
}

func (r *Request) tokens() int { return r.PromptTokens + r.Generated }

// A Step is what the engine did up to End. It covers one forward pass, or a run
// of passes in which requests only decode and the cache does not change.
type Step struct {
	End time.Duration
	// Events are the changes to the cache, as vLLM publishes them: a Removed
	// for each evicted block, child first, then a Stored for the blocks that a
	// request filled. The host tier's changes are among them, and states come before their blocks.
	Events []kv.Event
	// Origins has one entry for each Stored event, in order.
	Origins []Origin
	// First lists the requests that got their first token at End, and Finished
	// those that got their last. A request may be in both.
	First, Finished []*Request

	blocks []kv.EngineHash // backs the events' Blocks
}

// An Origin says that a Stored event covers a request's blocks from Block up to End.
// One for states names only those of them that have one.
type Origin struct {
	Request    *Request
	Block, End int
}

// Stats is what an engine's metrics would show.
type Stats struct {
	Running, Waiting int
	// KVUsage is the share of the cache that running requests hold.
	KVUsage float64
	// The rest are totals. A prompt counts when it first runs.
	PromptTokens, CachedTokens, OutputTokens, Preemptions int
}

// An Engine is not safe for concurrent use.
type Engine struct {
	config  Config
	device  *cache
	host    *cache        // nil if absent
	store   *Store        // nil if the host tier is on no Network
	states  *states       // nil unless the model is a hybrid
	blank   int           // the device's blocks that are held and not yet full, and so not in its cache
	root    kv.EngineHash // stands for the parent of first blocks
	now     time.Duration // of the latest call of schedule
	running []*Request    // oldest first
	waiting []*Request
	totals  Stats
	eventID uint64
	madeUp  uint64    // blocks whose contents the engine invented
	ids     []pool.ID // scratch, as is keys
	keys    []kv.EngineHash

	// The work in progress: ends has the end of each pass, and is empty when idle.
	ends []time.Duration
	// Step returns done while the next step's events gather in open.
	open, done *Step
}

// New returns an idle engine with an empty cache.
func New(config Config) (*Engine, error) {
	config.BlockSize = cmp.Or(config.BlockSize, DefaultBlockSize)
	config.CacheTokens = cmp.Or(config.CacheTokens, DefaultCacheTokens)
	config.Slots = cmp.Or(config.Slots, defaultSlots)
	config.Speed = cmp.Or(config.Speed, 1)
	config.HostSpeed = cmp.Or(config.HostSpeed, DefaultHostSpeed)
	config.DiskSpeed = cmp.Or(config.DiskSpeed, DefaultDiskSpeed)
	blocks := config.CacheTokens / config.BlockSize
	switch {
	case config.BlockSize < 0:
		return nil, fmt.Errorf("block size %d is not positive", config.BlockSize)
	case blocks < 1 || blocks > maxBlocks:
		return nil, fmt.Errorf("a cache of %d tokens has %d blocks of %d: it needs 1 to %d",
			config.CacheTokens, blocks, config.BlockSize, maxBlocks)
	case config.HostTokens != 0 && (config.HostTokens < config.BlockSize || config.HostTokens/config.BlockSize > maxBlocks):
		return nil, fmt.Errorf("a host tier of %d tokens has %d blocks of %d: it needs 1 to %d",
			config.HostTokens, config.HostTokens/config.BlockSize, config.BlockSize, maxBlocks)
	case config.Network != nil && config.HostTokens == 0:
		return nil, errors.New("a shared cache and a disk tier need a host tier")
	case config.DiskTokens != 0 && (config.DiskTokens < config.BlockSize || config.DiskTokens/config.BlockSize > maxBlocks):
		return nil, fmt.Errorf("a disk tier of %d tokens has %d blocks of %d: it needs 1 to %d",
			config.DiskTokens, config.DiskTokens/config.BlockSize, config.BlockSize, maxBlocks)
	case !(config.HostSpeed >= 1):
		return nil, fmt.Errorf("a host tier's speed is at least 1 token a second, not %v", config.HostSpeed)
	case !(config.Speed >= 1e-3):
		return nil, fmt.Errorf("engine speed %v is below 0.001", config.Speed)
	}
	config.CacheTokens, config.States = blocks*config.BlockSize, max(cmp.Or(config.States, blocks), 2*config.StateWindow)
	e := &Engine{config: config, root: kv.EngineHash(mix(config.Seed + 1)), open: new(Step), done: new(Step)}
	e.device = e.newCache(kv.Device, config.CacheTokens, pool.LRU)
	e.clearStates()
	if config.Network != nil {
		e.store = e.newStore()
		e.host = e.store.blocks
	} else if config.HostTokens > 0 {
		e.host = e.newCache(kv.Host, config.HostTokens, config.Eviction)
	}
	return e, nil
}

// Config returns the engine's settings, with defaults filled in and CacheTokens
// rounded down to whole blocks.
func (e *Engine) Config() Config { return e.config }

// Add queues a request that arrives at now, which is no later than Next and no
// earlier than the last Step's End. An idle engine starts on it at once; a busy
// one considers it when the pass in progress ends. The only error is ErrTooLong.
func (e *Engine) Add(now time.Duration, r *Request) error {
	if r.PromptTokens < 1 || r.OutputTokens < 1 {
		panic("model: a request needs a prompt and an output")
	}
	if r.OutputTokens > e.config.CacheTokens-r.PromptTokens {
		return ErrTooLong
	}
	e.waiting = append(e.waiting, r)
	e.Wake(now)
	return nil
}

// Wake has the engine look again at the requests that wait, as for blocks that its Store fetches. The time is as for Add.
func (e *Engine) Wake(now time.Duration) {
	switch {
	case len(e.waiting) == 0:
	case len(e.ends) == 0:
		e.schedule(now)
	default:
		e.Interrupt(now)
	}
}

// Abort drops a request and frees its blocks, which stay cached. The pass in
// progress takes no less time. It reports false if the request is not here.
func (e *Engine) Abort(now time.Duration, r *Request) bool {
	if i := slices.Index(e.running, r); i >= 0 {
		e.running = slices.Delete(e.running, i, i+1)
		e.release(r)
	} else if i := slices.Index(e.waiting, r); i >= 0 {
		e.waiting = slices.Delete(e.waiting, i, i+1)
	} else {
		return false
	}
	e.Interrupt(now)
	return true
}

// Unpin frees the blocks of a Pinned request that has finished. A second call does nothing.
func (e *Engine) Unpin(now time.Duration, r *Request) {
	e.release(r)
	e.Wake(now)
}

// Cached returns how many tokens of a request that has not been added are on the device now.
func (e *Engine) Cached(r *Request) int {
	e.match(r)
	return len(e.ids) * e.config.BlockSize
}

// Next returns the End of the next Step, or Never.
func (e *Engine) Next() time.Duration {
	if len(e.ends) == 0 {
		return Never
	}
	return e.ends[len(e.ends)-1]
}

// Interrupt makes the next Step stop with the first pass that ends at or after
// t. It changes no outcome: it is for a caller that wants to see Generated grow.
func (e *Engine) Interrupt(t time.Duration) {
	if i, _ := slices.BinarySearch(e.ends, t); i < len(e.ends) {
		e.ends = e.ends[:i+1]
	}
}

// Step moves the engine, which must not be idle, to Next and starts its next
// pass. The result and its slices are valid until the next call of Step.
func (e *Engine) Step() *Step {
	step, passes := e.open, len(e.ends)
	step.End = e.ends[passes-1]
	e.running = slices.DeleteFunc(e.running, func(r *Request) bool {
		r.computed += r.scheduled * passes
		if e.store != nil && r.saved < len(r.blocks) {
			e.save(r) // Only now, since a peer could fetch the blocks at once.
		}
		if r.computed < r.tokens() {
			return false
		}
		if r.Generated == 0 {
			step.First = append(step.First, r)
		}
		r.Generated += passes
		e.totals.OutputTokens += passes
		if r.Generated < r.OutputTokens {
			return false
		}
		step.Finished = append(step.Finished, r)
		if !r.Pinned {
			e.release(r)
		}
		return true
	})
	next := e.done
	*next = Step{
		Events: next.Events[:0], Origins: next.Origins[:0], blocks: next.blocks[:0],
		First: next.First[:0], Finished: next.Finished[:0],
	}
	e.open, e.done = next, step
	e.schedule(step.End)
	return step
}

// Running returns the requests in the batch. The slice is valid until the
// engine next changes.
func (e *Engine) Running() []*Request { return e.running }

// Stats returns the engine's load and totals.
func (e *Engine) Stats() Stats {
	stats := e.totals
	stats.Running, stats.Waiting, stats.KVUsage = len(e.running), len(e.waiting), e.usage()
	return stats
}

func (e *Engine) event(kind kv.EventKind, tier kv.Tier) kv.Event {
	e.eventID++
	return kv.Event{Source: e.config.Source, ID: e.eventID, Kind: kind, Tier: tier}
}
