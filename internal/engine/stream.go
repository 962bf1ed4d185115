package engine

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/zeebo/xxh3"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/engine/zmtp"
	"github.com/stoker-llm/stoker/kv"
)

// A Sink receives what a Stream reads. One stream's calls never overlap; those
// of different streams may.
type Sink interface {
	// Apply is given events in order. The slices are reused after it returns.
	Apply(events []kv.Event)
	// Reset says that what was applied for the rank can no longer be trusted:
	// the engine restarted, or events were lost for good.
	Reset(rank uint32)
	// Layout is called before the first Apply, and whenever the way in which the
	// engine cuts prompts into blocks, or keeps states for them, changes.
	Layout(blockSize int, eagle bool, hybrid gauge.Hybrid)
}

// StreamConfig configures a Stream. Threads and Log may be nil.
type StreamConfig struct {
	Worker  kv.WorkerID
	Source  EventSource
	Spec    Spec
	Sink    Sink
	Threads *Threads
	Log     *slog.Logger
}

// StreamStats says how a stream is doing. The counters only grow.
type StreamStats struct {
	Connected bool
	// Problem says why the stream is not connected, or is empty.
	Problem string

	Batches     uint64 // Batches decoded, live or replayed. A rank with none is silent.
	Blocks      uint64 // Blocks stored or removed by them.
	Ignored     uint64 // Events left out: further cache groups, partial blocks, unknown media or types.
	Undecodable uint64 // Messages skipped.
	Duplicates  uint64 // Batches that came again, and were not applied again.
	Gaps        uint64 // Times that batches were found to be missing.
	Losses      uint64 // Times that batches were, or may have been, lost for good.
	Replays     uint64 // Replays that brought new batches.
	Restarts    uint64 // Times that the publisher turned out to be a new process.
}

// timing holds a stream's intervals.
type timing struct {
	socket zmtp.Options
	// Until a live message proves that the subscription has taken effect, the
	// replay socket is polled at intervals that double from firstPoll to lastPoll.
	firstPoll, lastPoll time.Duration
	// replayWait is how long a replay may go without a reply.
	replayWait time.Duration
	// grace is how long a rank's blocks stay trusted with no connection, in the
	// hope that a replay will vouch for them.
	grace time.Duration
}

var defaultTiming = timing{firstPoll: 200 * time.Millisecond, lastPoll: 5 * time.Second, replayWait: 3 * time.Second, grace: 30 * time.Second}

// A Stream follows one publisher's events, and gives each batch to its sink
// once and in order. It has no queue: while it replays or waits for a thread,
// live messages stay in the socket's buffers, which the kernel and the
// publisher's high-water mark bound. What overflows them shows up as a gap.
type Stream struct {
	config StreamConfig
	timing timing
	log    *slog.Logger

	next     uint64     // The sequence number of the next batch to apply.
	liveNext uint64     // One past the last sequence number that came live.
	digests  [64]uint64 // Of the latest batches, by sequence number.
	shape    shape
	layout   layout            // As the sink last heard it,
	hybrid   gauge.Hybrid      // as is this.
	ids      map[uint32]uint64 // The last event id of each rank seen.
	first    bool              // Batch 0 has been applied, which whole does not say yet.
	applied  bool              // The sink has had events since its last reset.
	warned   map[string]time.Time
	whole    atomic.Bool

	mu    sync.Mutex // Also guards the settings that can change.
	stats StreamStats
}

// NewStream returns a stream that does nothing until Run.
func NewStream(config StreamConfig) *Stream {
	if config.Threads == nil {
		config.Threads = NewThreads(1)
	}
	s := &Stream{
		config: config, timing: defaultTiming, ids: map[uint32]uint64{}, warned: map[string]time.Time{},
		log: cmp.Or(config.Log, slog.New(slog.DiscardHandler)).With("rank", config.Source.Rank, "events", config.Source.Events.String()),
	}
	s.rewind()
	return s
}

// Stats may be called at any time, from any goroutine.
func (s *Stream) Stats() StreamStats {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.stats
}

// Whole reports whether it has read its publisher from the first batch on, and caught up. It may be called from any goroutine.
func (s *Stream) Whole() bool { return s.whole.Load() }

// Rank returns the rank whose socket it reads.
func (s *Stream) Rank() uint32 { return s.config.Source.Rank }

// SetReplay changes the replay socket. It may be called from any goroutine.
func (s *Stream) SetReplay(socket zmtp.Endpoint) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.config.Source.Replay = socket
}

// SetRepeats changes Spec.Repeats. It may be called from any goroutine.
func (s *Stream) SetRepeats(repeats bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.config.Spec.Repeats = repeats
}

func (s *Stream) replaySocket() zmtp.Endpoint {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.config.Source.Replay
}

// Run reads events, reconnecting as needed, until ctx ends. It is called once.
// When it returns, the sockets are closed and the sink will get no more calls.
func (s *Stream) Run(ctx context.Context) {
	subscriber := zmtp.Subscriber{Endpoint: s.config.Source.Events, Mode: s.config.Source.Mode, Options: s.timing.socket}
	defer subscriber.Close()
	var lost time.Time
	reported := false
	for ctx.Err() == nil {
		conn, err := subscriber.Next(ctx)
		if err == nil {
			s.count(func(n *StreamStats) { n.Connected, n.Problem = true, "" })
			err = s.follow(ctx, conn)
			conn.Close()
			lost, reported = time.Now(), false
		}
		if ctx.Err() != nil {
			break
		}
		if s.applied && (!s.canReplay() || time.Since(lost) > s.timing.grace) {
			s.lose("the connection is lost")
			if s.canReplay() {
				s.rewind()
			}
		}
		s.count(func(n *StreamStats) { n.Connected, n.Problem = false, err.Error() })
		switch {
		case reported:
		case lost.IsZero():
			s.warn("cache events are not arriving; still trying", "error", err, "hint", s.hint(err))
		default: // The address has worked, so it needs no hint.
			s.warn("cache events are not arriving; still trying", "error", err)
		}
		reported = true
	}
	s.count(func(n *StreamStats) { n.Connected = false })
}

func (s *Stream) hint(err error) string {
	switch {
	case errors.Is(err, zmtp.ErrTaken):
		return "an engine that connects serves one reader: give each engine its own port, or set its endpoint to tcp://*:PORT"
	case s.config.Source.Mode == zmtp.Connect:
		return "an engine whose endpoint has no * connects instead of binding, and needs events=bind:ADDRESS"
	}
	return "the engine must be able to reach this address"
}

func (s *Stream) canReplay() bool { return !s.replaySocket().IsZero() }

// follow reads one connection until it fails.
func (s *Stream) follow(ctx context.Context, conn *zmtp.Conn) error {
	var poll time.Time
	pause := s.timing.firstPoll
	if s.canReplay() {
		s.liveNext = 0
		if !s.catchUp(ctx) && s.next > 0 && ctx.Err() == nil {
			s.lose("no replay vouches for what was read before the connection was lost")
			s.rewind()
		}
		poll = time.Now().Add(pause)
	}
	for {
		if s.first {
			s.first = false
			s.whole.Store(true)
		}
		frames, err := conn.Recv(poll)
		switch {
		case errors.Is(err, zmtp.ErrIdle):
			s.catchUp(ctx)
			pause = min(2*pause, s.timing.lastPoll)
			poll = time.Now().Add(pause)
		case err != nil:
			return err
		case len(frames) != 3 || len(frames[1]) != 8:
			s.skip(errors.New("a message is not a topic, a sequence number and a payload"))
		default:
			poll = time.Time{}
			if err := s.live(ctx, binary.BigEndian.Uint64(frames[1]), frames[2]); err != nil {
				return err
			}
		}
	}
}

// live handles a message from the publisher. An error ends the connection.
func (s *Stream) live(ctx context.Context, sequence uint64, payload []byte) error {
	rising := sequence >= s.liveNext
	if sequence < s.next {
		// A replay can run ahead of the live messages. Numbers that fall back,
		// with other contents than before, are a new process's.
		if rising || s.remembers(sequence, payload) {
			s.liveNext = max(s.liveNext, sequence+1)
			s.count(func(n *StreamStats) { n.Duplicates++ })
			return nil
		}
		s.restart()
	}
	s.liveNext = sequence + 1
	if sequence > s.next {
		s.count(func(n *StreamStats) { n.Gaps++ })
		if s.canReplay() {
			if err := cmp.Or(s.fillGap(ctx, sequence, payload), ctx.Err()); err != nil {
				return err
			}
		}
		if sequence > s.next {
			s.lose("batches are missing and no replay has them")
		}
	}
	if sequence >= s.next {
		s.apply(sequence, payload)
	}
	return nil
}

// apply gives a batch to the sink and moves the cursor past it.
func (s *Stream) apply(sequence uint64, payload []byte) {
	s.next, s.first = sequence+1, s.first || sequence == 0
	s.digests[sequence%uint64(len(s.digests))] = digest(sequence, payload)

	d := s.config.Threads.acquire()
	defer s.config.Threads.release(d, len(payload))
	batch, err := d.decode(payload, s.shape)
	if err != nil {
		s.skip(err)
		return
	}
	s.shape = batch.shape
	if batch.void {
		s.reset()
	}
	blocks := 0
	if len(batch.events) > 0 && s.shape.blockSize > 0 { // Until the first store there is nothing to remove.
		if hybrid := s.shape.hybrid(); s.layout != s.shape.layout || s.hybrid != hybrid {
			s.layout, s.hybrid = s.shape.layout, hybrid
			s.config.Sink.Layout(s.layout.blockSize, s.layout.eagle, hybrid)
		}
		blocks = s.label(batch)
		s.config.Sink.Apply(batch.events)
		s.applied = true
	}
	s.count(func(n *StreamStats) {
		n.Batches++
		n.Blocks += uint64(blocks)
		n.Ignored += uint64(batch.ignored)
	})
}

// label gives a batch's events their source and ids, and returns their blocks.
func (s *Stream) label(batch *batch) (blocks int) {
	from := &s.config.Source
	source := kv.Source{Worker: s.config.Worker, Rank: from.Rank}
	if rank := batch.rank - int(from.FirstRank); rank >= 0 && rank < int(from.Ranks) {
		source.Rank = uint32(rank)
	}
	s.mu.Lock()
	id, repeats := s.ids[source.Rank], s.config.Spec.Repeats
	s.mu.Unlock()
	for i := range batch.events {
		event := &batch.events[i]
		id++
		event.Source, event.ID = source, id
		event.Repeat = repeats && event.Kind == kv.Stored
		blocks += len(event.Blocks)
	}
	s.ids[source.Rank] = id
	return blocks
}

// digest tells batches apart. A payload holds a timestamp, so no two processes send the same.
func digest(sequence uint64, payload []byte) uint64 { return xxh3.Hash(payload) + sequence }

// remembers reports whether this very batch is among the latest applied.
func (s *Stream) remembers(sequence uint64, payload []byte) bool {
	return s.digests[sequence%uint64(len(s.digests))] == digest(sequence, payload)
}

// restart starts afresh with a new process.
func (s *Stream) restart() {
	s.reset()
	s.rewind()
	s.count(func(n *StreamStats) { n.Restarts++ })
	s.log.Info("the engine has restarted, so its cache is empty")
}

// lose forgets what was applied, since removals may be among the lost batches.
func (s *Stream) lose(why string) {
	s.reset()
	s.count(func(n *StreamStats) { n.Losses++ })
	s.warn("cache events were lost, so blocks stored before now are unknown", "cause", why, "replay", s.replaySocket().String())
}

// reset takes back from the sink all that it was given.
func (s *Stream) reset() {
	if !s.applied {
		return
	}
	s.applied = false
	for _, rank := range slices.Sorted(maps.Keys(s.ids)) {
		s.config.Sink.Reset(rank)
	}
}

// rewind moves the cursor to before the publisher's first batch.
func (s *Stream) rewind() {
	s.next, s.liveNext = 0, 0
	clear(s.digests[:])
	probed := layout{s.config.Source.BlockSize, s.config.Source.Eagle}
	s.shape = shape{layout: probed, probed: probed, probedHybrid: s.config.Source.Hybrid}
}

func (s *Stream) skip(err error) {
	s.count(func(n *StreamStats) { n.Undecodable++ })
	s.warn("a batch of cache events cannot be decoded, and is skipped", "error", err)
}

func (s *Stream) count(change func(*StreamStats)) {
	s.mu.Lock()
	change(&s.stats)
	s.mu.Unlock()
}

// warn logs each message at most once a minute.
func (s *Stream) warn(message string, args ...any) {
	if time.Since(s.warned[message]) > time.Minute {
		s.warned[message] = time.Now()
		s.log.Warn(message, args...)
	}
}
