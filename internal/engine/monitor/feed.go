package monitor

import (
	"cmp"
	"context"
	"sync"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/kv"
)

const (
	// maxDisconnectedPolls is how many polls in a row may find an event socket unconnected.
	// When that holds for every rank, the worker is routed by prediction.
	maxDisconnectedPolls = 3
	// incidentPolls is how long a lost or undecodable batch counts against a feed's health.
	incidentPolls = 30
)

// A feed carries an engine's events to the sink. The zero feed has no streams.
type feed struct {
	monitor *Monitor
	streams []*engine.Stream
	stop    context.CancelFunc
	running sync.WaitGroup

	// Guarded by the monitor's lock.
	live      bool // Events can be expected.
	blockSize int  // What the events have shown, or 0.
	eagle     bool
	hybrid    gauge.Hybrid
	past      []streamPast // By stream.
}

// A streamPast is what earlier polls found of a stream.
type streamPast struct {
	engine.StreamStats
	disconnectedPolls int
	// The polls for which the last incident of each kind still counts.
	undecodable, lost int
}

func (m *Monitor) newFeed(sources []engine.EventSource) *feed {
	f := &feed{monitor: m, live: len(sources) > 0, past: make([]streamPast, len(sources))}
	for _, source := range sources {
		f.streams = append(f.streams, engine.NewStream(engine.StreamConfig{
			Worker: m.config.Worker, Source: source, Spec: m.config.Client.Spec(), Sink: f, Threads: m.config.Threads, Log: m.config.Log,
		}))
	}
	return f
}

func (f *feed) start(ctx context.Context) {
	ctx, f.stop = context.WithCancel(ctx)
	for _, stream := range f.streams {
		f.running.Go(func() { stream.Run(ctx) })
	}
}

func (f *feed) close() {
	if f.stop != nil {
		f.stop()
	}
	f.running.Wait()
}

func (f *feed) Apply(events []kv.Event) { f.monitor.config.Sink.Apply(events) }

func (f *feed) Reset(rank uint32) { f.monitor.resetRank(rank) }

func (f *feed) Layout(blockSize int, eagle bool, hybrid gauge.Hybrid) {
	f.monitor.change(func() { f.blockSize, f.eagle, f.hybrid = blockSize, eagle, hybrid })
}

// checkFeed switches between events and prediction as the sockets come and go,
// and keeps the feed's health up to date.
func (m *Monitor) checkFeed() {
	if f := m.feed; len(f.streams) > 0 {
		m.change(func() {
			m.info.Feed = f.examine(&m.info)
			f.live = len(m.info.Feed.Unreachable) < m.info.Ranks
		})
	}
}

// examine is called at each poll, with the monitor's lock held.
func (f *feed) examine(info *engine.Info) engine.FeedHealth {
	health := engine.FeedHealth{NoReplay: info.Feed.NoReplay, Elsewhere: info.Feed.Elsewhere}
	readable := make([]bool, info.Ranks)
	for i, stream := range f.streams {
		stats, past := stream.Stats(), &f.past[i]
		past.disconnectedPolls, past.undecodable, past.lost = past.disconnectedPolls+1, max(past.undecodable-1, 0), max(past.lost-1, 0)
		if stats.Connected {
			past.disconnectedPolls = 0
		}
		if stats.Undecodable > past.Undecodable || stats.Undecodable > 0 && stats.Batches == 0 {
			past.undecodable = incidentPolls
		}
		if stats.Losses > past.Losses && stats.Gaps > past.Gaps { // Without a gap, it was a restart or a reconnection.
			past.lost = incidentPolls
		}
		if stats.Losses > past.Losses || stats.Replays > past.Replays {
			past.Gaps = stats.Gaps
		}
		past.Undecodable, past.Losses, past.Replays = stats.Undecodable, stats.Losses, stats.Replays
		health.Undecodable, health.Lost = health.Undecodable || past.undecodable > 0, health.Lost || past.lost > 0
		readable[info.Sources[i].Rank] = past.disconnectedPolls < maxDisconnectedPolls
		if past.disconnectedPolls >= maxDisconnectedPolls {
			health.Cause = cmp.Or(stats.Problem, "nothing has connected on "+info.Sources[i].Events.String())
		}
	}
	for rank, ok := range readable {
		if !ok {
			health.Unreachable = append(health.Unreachable, uint32(rank))
		}
	}
	if len(health.Unreachable) > 0 { // The first cause stands, or an agent would register anew at each try.
		health.Cause = cmp.Or(info.Feed.Cause, health.Cause)
	}
	if f.blockSize != 0 && f.blockSize != info.BlockSize {
		health.StatedBlockSize = info.BlockSize
	}
	return health
}
