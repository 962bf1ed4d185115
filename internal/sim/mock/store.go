package mock

import (
	"context"
	"encoding/json/v2"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/sim/model"
	"github.com/stoker-llm/stoker/internal/store/wire"
	"github.com/stoker-llm/stoker/kv"
)

const (
	// maxUnsent bounds the frames that wait for a watcher, which beyond it is cut off and starts over.
	maxUnsent      = 4096
	changesInFrame = 4096
	// reportInterval keeps a router believing the store's speeds.
	reportInterval = 30 * time.Second
)

// A Network joins the host tiers of mock engines that have one Speedup, and drives their transfers by the wall clock.
type Network struct {
	// mu is also the lock of its engines' ranks.
	mu      sync.Mutex
	model   model.Network
	epoch   time.Time
	speedup float64
	timer   *time.Timer
}

// NewNetwork returns one whose links carry so many tokens a second before the speed-up. With 0, stores only read their disks.
func NewNetwork(linkSpeed, speedup float64) *Network {
	n := &Network{epoch: time.Now(), speedup: speedup}
	n.model = model.Network{LinkSpeed: linkSpeed, Clock: func() time.Duration { return time.Duration(float64(time.Since(n.epoch)) * speedup) }}
	n.timer = time.AfterFunc(model.Never, func() {
		n.mu.Lock()
		defer n.mu.Unlock()
		for n.model.Next() <= n.model.Clock() {
			n.model.Step()
		}
		n.plan()
	})
	return n
}

// plan sets the next wake-up. The caller holds mu.
func (n *Network) plan() {
	if next := n.model.Next(); next == model.Never {
		n.timer.Stop()
	} else {
		n.timer.Reset(time.Until(n.epoch.Add(time.Duration(float64(next)/n.speedup) + 1)))
	}
}

// A store serves a rank's model.Store to routers and agents, as stoker store does to its watchers.
type store struct {
	*model.Store
	rank     *rank
	watchers []*watcher // Guarded by the rank's lock.
}

type watcher struct {
	conn   net.Conn
	frames chan wire.Frame
}

func (s *Server) startStore(ctx context.Context, r *rank) error {
	listener, err := net.Listen("unix", s.config.StoreSocket)
	if err != nil {
		return err
	}
	network := &s.config.Network.model
	r.do(func() {
		r.store = &store{Store: r.engine.Store(), rank: r}
		r.store.Changed = func() {
			r.update(func() {
				if !r.paused {
					r.engine.Wake(r.now)
				}
			})
		}
		network.Join(r.store.Store)
		r.store.Warm()
	})
	context.AfterFunc(ctx, func() { listener.Close() })
	s.tasks.Go(func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			s.tasks.Go(func() { r.store.watch(ctx, conn) })
		}
		r.do(func() { network.Leave(r.store.Store) })
	})
	return nil
}

// watch sends all that the store holds, and then its changes, and takes hints.
func (s *store) watch(ctx context.Context, conn net.Conn) {
	var sending sync.WaitGroup
	defer sending.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(ctx, func() { conn.Close() })
	var frame wire.Frame
	if frame.Read(conn, wire.MaxGreeting) != nil || frame.Type != wire.Watch {
		return
	}
	w := &watcher{conn, make(chan wire.Frame, maxUnsent)}
	var listing []wire.Frame
	s.rank.do(func() {
		s.publish()
		listing, s.watchers = changes(s.Listing()), append(s.watchers, w)
	})
	defer s.rank.do(func() { s.watchers = slices.DeleteFunc(s.watchers, func(other *watcher) bool { return other == w }) })
	sending.Go(func() { w.send(ctx, listing, jsonFrame(wire.Speeds, s.report())) })
	for frame.Read(conn, wire.MaxGreeting) == nil {
		if hint, err := gauge.ParsePrefetch(frame.Body); err == nil && frame.Type == wire.Prefetch {
			speedup := s.rank.config.Speedup
			hint.Wait, hint.Worth = hint.Wait*speedup, hint.Worth*speedup
			s.rank.do(func() { s.Prefetch(hint) })
		}
	}
}

// report gives the store's speeds by the wall clock.
func (s *store) report() gauge.Store {
	report, speedup := s.Report(), s.rank.config.Speedup
	report.Host, report.Disk = report.Host*speedup, report.Disk*speedup
	report.Link.Speed, report.Link.Latency = report.Link.Speed*speedup, report.Link.Latency/speedup
	return report
}

// send writes until ctx ends. The reader finds out if the connection has broken.
func (w *watcher) send(ctx context.Context, listing []wire.Frame, report wire.Frame) {
	write := func(frame wire.Frame) { _, _ = w.conn.Write(frame.Encode()) }
	for _, frame := range slices.Concat([]wire.Frame{jsonFrame(wire.Watch, wire.View{Ranks: []uint32{0}}), report}, listing) {
		write(frame)
	}
	for reports := time.Tick(reportInterval); ; {
		select {
		case <-ctx.Done():
			return
		case frame := <-w.frames:
			write(frame)
		case <-reports:
			write(report)
		}
	}
}

// publish queues the store's latest changes for its watchers. The caller holds the rank's lock.
func (s *store) publish() {
	for _, frame := range changes(s.Events()) {
		for _, w := range s.watchers {
			select {
			case w.frames <- frame:
			default:
				w.conn.Close()
			}
		}
	}
}

func changes(events []kv.Event) (frames []wire.Frame) {
	var body []byte
	for _, event := range events {
		change := wire.Change{Removed: event.Kind == kv.Removed, Tier: event.Tier, HasParent: event.HasParent, Parent: kv.SequenceHash(event.Parent)}
		for i, block := range event.Blocks {
			change.Sequence = kv.SequenceHash(block)
			if !change.Removed {
				change.Local = event.Hashes[i]
			}
			body = change.Append(body)
			change.HasParent, change.Parent = true, change.Sequence
		}
	}
	for part := range slices.Chunk(body, changesInFrame*wire.ChangeSize) {
		frames = append(frames, wire.Frame{Type: wire.Changes, Body: part})
	}
	return frames
}

func jsonFrame(kind wire.Type, value any) wire.Frame {
	body, _ := json.Marshal(value) // It holds nothing that could fail.
	return wire.Frame{Type: kind, Body: body}
}
