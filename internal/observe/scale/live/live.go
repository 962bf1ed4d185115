package live

import (
	"cmp"
	"context"
	"log/slog"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/stoker-llm/stoker/internal/bus"
	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/fleet/kube"
	"github.com/stoker-llm/stoker/internal/observe/scale"
	"github.com/stoker-llm/stoker/internal/util/pause"
)

const (
	minute = intervals(time.Minute / scale.Interval)
	hour   = 60 * minute
	// After a round the service rests for leastRest, or for restFactor times as long as the round took, up to an interval.
	leastRest, restFactor = 10 * time.Millisecond, 20
)

type intervals int64

// Pods is what a kube.Watcher does for scaling.
type Pods interface {
	Pods() []kube.Pod
	MarkLeaving(workerIDs []string)
}

// Config holds a Service's settings, any of which may be zero.
type Config struct {
	// Interval is scale.Interval by default.
	Interval time.Duration
	// Cordon keeps new conversations off the workers that should leave, and has their pods marked.
	Cordon bool
	Pods   Pods
	// Advise takes the place of the sizing rule.
	Advise func(now time.Time, supply func(scale.Group) scale.Supply) []scale.Advice
}

// A Service is safe for concurrent use.
type Service struct {
	config  Config
	fleet   *fleet.Fleet
	log     *slog.Logger
	id      uint64
	started time.Time
	wake    chan struct{}
	stop    context.CancelFunc
	running sync.WaitGroup
	// outbox has the latest message that is yet to be sent, and is nil without a bus.
	outbox chan []byte

	mu        sync.Mutex
	models    map[string]*model
	strangers map[string]*stranger
	peers     map[uint64]*peer
	supply    supply
	rows      []row
	cordoned  []string
	// told is what the latest message said. greet says that some router has yet to hear it.
	told  gist
	greet bool
}

// Start advises until Close. The bus may be nil.
func Start(config Config, f *fleet.Fleet, b *bus.Bus, log *slog.Logger) (*Service, error) {
	config.Interval = cmp.Or(config.Interval, scale.Interval)
	if config.Advise == nil {
		config.Advise = scale.New(f.Router).Advise
	}
	if config.Pods == nil {
		config.Pods = (*kube.Watcher)(nil)
	}
	ctx, stop := context.WithCancel(context.Background())
	s := &Service{
		config: config, fleet: f, log: log, id: rand.Uint64(), started: time.Now(), wake: make(chan struct{}, 1), stop: stop,
		models: map[string]*model{}, strangers: map[string]*stranger{}, peers: map[uint64]*peer{},
	}
	if b != nil {
		if err := s.join(ctx, b); err != nil {
			stop()
			return nil, err
		}
	}
	s.running.Go(func() { s.run(ctx) })
	return s, nil
}

// Close tells the other routers that this one has gone. Call it before the bus's Close.
func (s *Service) Close() {
	s.stop()
	s.running.Wait()
}

func (s *Service) span(n intervals) time.Duration { return time.Duration(n) * s.config.Interval }

// mayIdle reports whether a model may have no workers.
func (s *Service) mayIdle() bool { return s.fleet.Wake.Timeout > 0 }

// run makes a round in each interval, and another whenever there is news.
func (s *Service) run(ctx context.Context) {
	for ticks := time.Tick(s.config.Interval); ; {
		due := false
		select {
		case <-ticks:
			due = true
		case <-s.wake:
		case <-s.fleet.Catalog.News():
		case <-ctx.Done():
			return
		}
		now := time.Now()
		s.round(now, due)
		if !due {
			pause.For(ctx, min(max(leastRest, restFactor*time.Since(now)), s.config.Interval/2))
		}
	}
}

// round brings the answer up to date. The sizing rule is asked only when that is due.
func (s *Service) round(now time.Time, due bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.survey(now)
	for name, at := range s.fleet.Catalog.Calls(now) {
		s.noteUse(name, at, 0)
	}
	if due {
		s.advise(now)
	}
	s.forget(now)
	leader := s.leader(now)
	s.answer(now, due, leader)
	s.cordon()
	s.remember()
	s.tell(now, leader == nil, due)
}
