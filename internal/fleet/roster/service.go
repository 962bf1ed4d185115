package roster

import (
	"context"
	"log/slog"
	"math/rand/v2"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/stoker-llm/stoker/internal/agent/wire"
	"github.com/stoker-llm/stoker/internal/bus"
	"github.com/stoker-llm/stoker/internal/fleet"
)

// rollCall is how long after a router's start the agents that are up may take to be heard. They may first have to find its bus.
const rollCall = 2 * wire.Heartbeat

const (
	// maxLanes bounds the threads that follow reports. More would only wait for the index's lock.
	maxLanes = 8
	// laneQueue bounds the reports that wait for one lane. Further ones wait in their subscription.
	laneQueue = 32
)

// A Service runs a Roster between a bus and a fleet. It is safe for concurrent use.
type Service struct {
	stop          context.CancelFunc
	tasks         sync.WaitGroup
	subscriptions []*nats.Subscription

	// mu is held for reading by the lanes while they follow, and for writing by all else.
	mu     sync.RWMutex
	roster *Roster
	closed bool
}

// Start adds the workers that agents register to the fleet, until Close.
func Start(b *bus.Bus, f *fleet.Fleet, log *slog.Logger) (*Service, error) {
	h := host{bus: b, fleet: f, inbox: b.Subject("reply", strconv.FormatUint(rand.Uint64(), 36)) + "."}
	h.courier = newCourier(b, h.inbox+"hint.")
	s := new(Service)
	h.keeper = s.undrain
	s.roster = New(h, log)
	var ctx context.Context
	ctx, s.stop = context.WithCancel(context.Background())
	s.roster.Tick(time.Now(), true)
	var joined atomic.Bool
	b.OnConnect(func() { joined.Store(true) })
	f.AddSource(fleet.Source{Settled: time.Now().Add(rollCall), Awaits: s.awaits, Blind: func() bool { return !joined.Load() }})

	deal := s.startLanes(ctx, b)
	err := s.subscribe(b, h.inbox+"*", func(m bus.Message) error {
		id, err := strconv.ParseUint(strings.TrimPrefix(m.Subject, h.inbox), 10, 64)
		if err == nil {
			s.alone(func() { err = s.roster.Reply(time.Now(), id, m.Payload) })
		}
		return err
	})
	for _, subject := range []string{wire.SpeedsSubject, wire.HealthSubject, wire.ReportSubject} {
		if err == nil {
			err = s.subscribe(b, b.Subject(subject), deal)
		}
	}
	if err != nil {
		s.Close()
		return nil, err
	}
	receipts, err := b.Subscribe(h.courier.inbox+"*", h.courier.receive) // They must not wait for the roster's lock.
	if err != nil {
		s.Close()
		return nil, err
	}
	s.subscriptions = append(s.subscriptions, receipts)
	b.OnConnect(func() { _ = b.Publish(b.Subject(wire.HelloSubject), nil) }) // If it is lost, the next beats do as well.
	s.tasks.Go(func() { h.courier.queue.Run(ctx) })
	s.tasks.Go(func() {
		ticker := time.NewTicker(TickInterval)
		defer ticker.Stop()
		for {
			select {
			case <-ctx.Done():
				return
			case <-ticker.C:
				connected := b.Connected()
				s.alone(func() { s.roster.Tick(time.Now(), connected) })
			}
		}
	})
	return s, nil
}

// startLanes returns a handler that deals reports to the lanes' threads, by their instance.
func (s *Service) startLanes(ctx context.Context, b *bus.Bus) func(bus.Message) error {
	queues := make([]chan bus.Message, min(runtime.GOMAXPROCS(0), maxLanes))
	for i := range queues {
		lane, queue := s.roster.NewLane(), make(chan bus.Message, laneQueue)
		queues[i] = queue
		s.tasks.Go(func() {
			for {
				select {
				case <-ctx.Done():
					return
				case m := <-queue:
					if err := s.follow(lane, m.Payload); err != nil {
						b.Reject(m, err)
					}
				}
			}
		})
	}
	return func(m bus.Message) error {
		select {
		case <-ctx.Done():
		case queues[uint64(wire.InstanceOf(m.Payload))%uint64(len(queues))] <- m:
		}
		return nil
	}
}

func (s *Service) follow(lane *Lane, report []byte) (err error) {
	done := true
	s.mu.RLock()
	if !s.closed {
		done, err = lane.Follow(time.Now(), report)
	}
	s.mu.RUnlock()
	if !done {
		s.alone(lane.Finish)
	}
	return err
}

// alone runs change with every lane stopped, unless the service has closed.
func (s *Service) alone(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.closed {
		change()
	}
}

func (s *Service) subscribe(b *bus.Bus, subject string, handle func(bus.Message) error) error {
	subscription, err := b.Subscribe(subject, handle)
	if err == nil {
		s.subscriptions = append(s.subscriptions, subscription)
	}
	return err
}

// Close stops the service, and leaves the fleet's workers as they are.
func (s *Service) Close() {
	s.mu.Lock()
	s.closed = true
	s.mu.Unlock()
	for _, subscription := range s.subscriptions {
		_ = subscription.Unsubscribe() // It fails only if the bus has closed.
	}
	s.stop()
	s.tasks.Wait()
}

func (s *Service) awaits(after time.Time) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.roster.Waiting(after) {
		return "an agent's engine"
	}
	return ""
}

func (s *Service) undrain(id string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.roster.Rejoin(id)
}

// Stats returns the roster's figures.
func (s *Service) Stats() Stats {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.roster.Stats()
}

type host struct {
	bus     *bus.Bus
	fleet   *fleet.Fleet
	inbox   string
	courier *courier
	keeper  fleet.Keeper
}

func (h host) Ask(to wire.Instance, id uint64, query wire.Query) error {
	return h.bus.Ask(h.bus.Subject(wire.QuerySubject, to.String()), h.inbox+strconv.FormatUint(id, 10), query.Append(nil))
}

func (h host) Join(from wire.Instance, r *wire.Registration) (Worker, error) {
	spec, err := r.Spec()
	if err != nil {
		return nil, err
	}
	w, err := h.fleet.AddRemote(spec, r.Described())
	if err != nil {
		return nil, err
	}
	w.SetKeeper(h.keeper)
	w.SetHintPath(h.courier.pathTo(from))
	return w, nil
}
