// Package monitor watches one engine: what it serves, whether it is healthy, how
// loaded it is, and what its cache and its store hold. A router runs one for each
// worker that it was given directly, and an agent runs one for its own engine.
package monitor

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/store/follow"
	"github.com/stoker-llm/stoker/internal/util/pause"
	"github.com/stoker-llm/stoker/kv"
)

// predictionBlockSize cuts prompts for an engine that does not say how it does.
const predictionBlockSize = 16

// A Sink takes what a monitor learns. Its methods are called from several
// goroutines, but Describe and Health one at a time and in order. They may call
// Streams and Recheck.
type Sink interface {
	// Describe is called before the first sound Health, and then often, changed or not.
	Describe(Description)
	// Health is called whenever it has changed.
	Health(gauge.Health)
	Load(gauge.Load)
	// WantsLoad reports whether the load matters now, even to an engine that would rather sleep.
	WantsLoad() bool
	// Store gives what the engine's store has measured, and the zero value when that has gone.
	Store(gauge.Store)
	// Apply and Reset are as in engine.Sink.
	Apply(events []kv.Event)
	Reset(rank uint32)
}

// A Description is what an engine serves, and how its cache is followed.
type Description struct {
	Info engine.Info
	// BlockSize, Eagle and Hybrid are those in use, which events may have corrected.
	BlockSize int
	Eagle     bool
	Hybrid    gauge.Hybrid
	// Events is false when the engine must be routed by prediction alone.
	Events bool
}

// Config holds a Monitor's parts. Interval and Threads may be zero.
type Config struct {
	Client *engine.Client
	Sink   Sink
	// Worker is the id that the events will carry.
	Worker   kv.WorkerID
	Interval time.Duration
	Threads  *engine.Threads
	Log      *slog.Logger
}

// A Monitor is safe for concurrent use.
type Monitor struct {
	config   Config
	checker  checker
	store    atomic.Pointer[follow.Follower] // Nil unless the spec names a store.
	newStore chan struct{}
	streams  atomic.Pointer[[]*engine.Stream]
	// probed is the probe from which the description comes. It changes only while no poll runs.
	probed engine.Info
	// doubted is set when a poll has seen a sign that the description is out of date.
	doubted atomic.Bool

	// mu is held during Describe and Health, and so comes before the sink's own locks.
	mu     sync.Mutex
	info   engine.Info
	feed   *feed
	layout layout // As last described.
}

// A layout is what an index is keyed by. When it changes, the sink forgets the engine's blocks.
type layout struct {
	model            string
	ranks, blockSize int
	eagle            bool
}

// New returns a monitor that does nothing until Run.
func New(config Config) *Monitor {
	config.Interval = cmp.Or(config.Interval, DefaultInterval)
	m := &Monitor{config: config, feed: &feed{}, newStore: make(chan struct{}, 1)}
	m.checker = checker{client: config.Client, interval: config.Interval, report: config.Sink.Health, mu: &m.mu, recheck: make(chan struct{}, 1)}
	m.streams.Store(new([]*engine.Stream))
	return m
}

// Run watches the engine, which need not be up yet, until ctx ends. It is called
// once. When it returns, the sink gets no more calls.
func (m *Monitor) Run(ctx context.Context) {
	var store sync.WaitGroup
	store.Go(func() { m.followStore(ctx) })
	defer store.Wait()
	defer func() { m.feed.close() }()

	first := m.config.Interval / 10
	for delay := first; ctx.Err() == nil; {
		info, err := m.probe(ctx)
		if err == nil {
			m.watch(ctx, info)
			delay = first
		} else if ctx.Err() == nil {
			m.checker.fail(err)
			pause.For(ctx, delay)
			delay = min(2*delay, m.config.Interval)
		}
	}
}

// Recheck has the engine probed afresh, as after a failure to connect to it. It does not wait.
func (m *Monitor) Recheck() { pause.Wake(m.checker.recheck) }

// Prefetch passes a hint to the engine's store, as follow.Follower.Prefetch does.
func (m *Monitor) Prefetch(hint gauge.Prefetch) (gone <-chan struct{}) {
	return m.store.Load().Prefetch(hint)
}

// Streams describes each of the engine's event sockets.
func (m *Monitor) Streams() (stats []engine.StreamStats) {
	for _, stream := range *m.streams.Load() {
		stats = append(stats, stream.Stats())
	}
	return stats
}

// Whole reports whether a rank's events have been read from the engine's first on.
func (m *Monitor) Whole(rank uint32) bool {
	streams := *m.streams.Load()
	i, found := slices.BinarySearchFunc(streams, rank, func(s *engine.Stream, rank uint32) int { return cmp.Compare(s.Rank(), rank) })
	return found && streams[i].Whole()
}

// probe describes an engine that says it is healthy.
func (m *Monitor) probe(ctx context.Context) (engine.Info, error) {
	if err := m.checker.ask(ctx); err != nil {
		return engine.Info{}, err
	}
	return m.config.Client.Probe(ctx)
}

// watch follows an engine from a probe of it, and through its changes, until it must be probed again.
func (m *Monitor) watch(ctx context.Context, info engine.Info) {
	info = m.adopt(ctx, info, !info.Started.IsZero() && info.Started.Equal(m.probed.Started))
	m.config.Log.Info("worker ready", summary(&info)...)
	for changed := m.follow(ctx, info); changed != nil; changed = m.follow(ctx, info) {
		info = m.adopt(ctx, *changed, info.Started.IsZero() || changed.Started.Equal(info.Started))
		m.config.Log.Info("worker has changed", summary(&info)...)
	}
}

func summary(info *engine.Info) []any {
	facts := []any{"engine", info.Kind, "model", info.Models[0].ID, "block_size", info.BlockSize, "ranks", info.Ranks, "events", len(info.Sources) > 0}
	if role := info.Pairing.Role; role != gauge.NoRole {
		facts = append(facts, "role", role.String())
	}
	return facts
}

// adopt takes up the engine as a probe found it, and returns the description that now holds.
func (m *Monitor) adopt(ctx context.Context, found engine.Info, sameProcess bool) engine.Info {
	m.mu.Lock()
	old, next := m.info, m.feed
	m.mu.Unlock()
	if !sameProcess || !found.Lacks(&m.probed) { // What a page has said holds while it is broken.
		m.probed = found
	}
	info := m.probed
	info.Models, info.Broken = found.Models, found.Broken
	// Streams notice a restart by themselves, and exactly.
	keep := samePublishers(info.Sources, old.Sources) && (len(info.Sources) > 0 || sameProcess)
	if !keep {
		m.feed.close()
		for rank := range old.Ranks {
			m.resetRank(uint32(rank))
		}
		next = m.newFeed(info.Sources)
		m.streams.Store(&next.streams)
	}
	for i, stream := range next.streams {
		stream.SetReplay(info.Sources[i].Replay)
		stream.SetRepeats(m.config.Client.Spec().Repeats)
	}
	m.change(func() { m.info, m.feed = info, next })
	suspended, _ := m.suspended(ctx, &info)
	m.checker.update(func(c *Checks) {
		c.End(gauge.NoFault, "")
		c.Suspended = suspended
		if !old.Started.IsZero() && !sameProcess {
			c.Restarts++
		}
	})
	if !keep {
		next.start(ctx)
	}
	if !slices.Equal(info.Warnings, old.Warnings) {
		for _, warning := range info.Warnings {
			m.config.Log.Warn(warning)
		}
	}
	return info
}

// change makes an edit under the lock, and describes the engine anew.
func (m *Monitor) change(edit func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	edit()
	f := m.feed
	d := Description{
		Info: m.info, Events: f.live,
		BlockSize: cmp.Or(f.blockSize, m.info.BlockSize, predictionBlockSize), Eagle: f.eagle || f.blockSize == 0 && m.info.Eagle,
	}
	d.Hybrid = f.hybrid
	if f.blockSize == 0 && m.info.Hybrid.Layers != "" {
		d.Hybrid = m.info.Hybrid
	}
	m.config.Sink.Describe(d)
	if now := (layout{d.Info.BaseModel(), d.Info.Ranks, d.BlockSize, d.Eagle}); now != m.layout {
		m.layout = now
		m.store.Load().Describe(now.model, now.ranks)
	}
}

// resetRank forgets a rank's blocks. Those in a store are still there, and so are announced again.
func (m *Monitor) resetRank(rank uint32) {
	m.config.Sink.Reset(rank)
	m.store.Load().Resync()
}

// follow polls an engine until it must be probed again: it has failed, restarted, or come back
// from a silence in which it may have restarted. If it has only changed, follow returns what it is now.
func (m *Monitor) follow(ctx context.Context, info engine.Info) (changed *engine.Info) {
	ctx, stop := context.WithCancel(ctx)
	var polls sync.WaitGroup
	// A health check or a page can take seconds, and must not hold up the others.
	polls.Go(func() {
		defer stop()
		m.pollLoad(ctx, &info)
	})
	polls.Go(func() {
		defer stop()
		changed = m.pollFacts(ctx, len(info.Broken) > 0)
	})
	m.pollHealth(ctx)
	stop()
	polls.Wait()
	if m.checker.fault() != gauge.NoFault {
		return nil
	}
	return changed
}

// pollHealth goes on through timeouts, since the load of an engine that is merely busy is worth the most.
func (m *Monitor) pollHealth(ctx context.Context) {
	for m.checker.due(ctx) {
		err := m.checker.wait(ctx)
		fault, _ := Classify(err)
		if ctx.Err() != nil || fault == gauge.NoFault && m.checker.fault() != gauge.NoFault {
			return
		}
		m.checker.end(err)
		if fault != gauge.NoFault && fault != gauge.Unresponsive {
			return
		}
	}
}
