package sim

import (
	"bytes"
	"log/slog"
	"math/rand/v2"
	"time"

	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/engine/monitor"
	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/route/replica"
	"github.com/stoker-llm/stoker/internal/sim/model"
)

const maxRouters = 64

// A router is one of those that stand before the fleet.
type router struct {
	*route.Router
	dispatcher *dispatch.Dispatcher
	replica    *replica.Replica // Nil unless it shares.
	board      health.Board
	views      []*view
	tick       time.Duration
}

// Roomiest and Expects make a router its own dispatch.Catalog.
func (r *router) Roomiest(string) (id string) {
	most := 0
	for _, v := range r.views {
		if tokens := v.worker.settings.CacheTokens; v.State() == health.Ready && tokens > most {
			id, most = v.worker.id, tokens
		}
	}
	return id
}

func (r *router) Expects(time.Time, string) bool { return true }

// A run is summed up from its samples, so its routers need neither a log nor a meter.
var silent = slog.New(slog.DiscardHandler)

type noMeter struct{}

func (noMeter) FirstToken(time.Duration) {}
func (noMeter) Retried(string)           {}
func (noMeter) RetryRefused()            {}
func (noMeter) Migrated(bool)            {}

// A tier is all the routers, and the bus between them.
type tier struct {
	routers  []*router
	balancer *rand.Rand
	news     line[*router] // Those with something to say.
	messages line[[]byte]
	// busFreeAt is when the latest message arrives. None overtakes another.
	busFreeAt time.Duration

	woken   []*request // Those that have had their answer from a queue, and not yet taken it.
	placing bool
	// observe, if a test sets it, gets the report of every request.
	observe func(*dispatch.Report)
}

func (s *simulation) startRouters() error {
	s.balancer = rand.New(rand.NewPCG(s.Seed, 0))
	for i := range uint64(max(s.Routers, 1)) {
		config := s.Config
		config.Seed += i << 32
		own, err := config.newRouter()
		if err != nil {
			return err
		}
		own.SetRules(s.Rules)
		r := &router{Router: own, tick: model.Never, board: health.Board{Interval: monitor.DefaultInterval, FrozenTimeout: s.idleTimeout()}}
		if s.Routers > 1 && !s.NoSharing {
			r.replica = replica.New(own, i+1, func() { s.news.push(s.now, r) })
		}
		r.dispatcher = dispatch.New(dispatch.Config{Router: own, Replica: r.replica, Catalog: r, Limits: dispatch.DefaultLimits, Meter: noMeter{}, Log: silent})
		s.routers = append(s.routers, r)
	}
	return nil
}

// anyRouter stands for a load balancer that knows nothing of conversations.
func (s *simulation) anyRouter() *router { return s.routers[s.balancer.IntN(len(s.routers))] }

// tickRouters ticks the routers that are due, and the one that has just queued a request, if any.
func (s *simulation) tickRouters(queued *router) {
	s.tick = model.Never
	for _, r := range s.routers {
		if r == queued || r.tick <= s.now {
			r.tick = model.Never
			if next := r.dispatcher.Tick(s.clock()); !next.IsZero() {
				r.tick = next.Sub(epoch)
			}
		}
		s.tick = min(s.tick, r.tick)
	}
}

// beat sends the routers' heartbeats.
func (s *simulation) beat() {
	for _, r := range s.routers {
		if r.replica != nil {
			r.replica.Beat(s.clock())
		}
	}
}

// publish puts a router's news on the bus.
func (s *simulation) publish(r *router) {
	r.replica.Flush(func(message []byte) {
		const stallsOneIn = 50
		s.busFreeAt = max(s.busFreeAt, s.now+s.RouterLag)
		if s.RouterJitter > 0 && s.balancer.IntN(stallsOneIn) == 0 {
			s.busFreeAt = max(s.busFreeAt, s.now+s.RouterLag+time.Duration(s.balancer.Int64N(int64(s.RouterJitter))))
		}
		s.messages.push(s.busFreeAt, bytes.Clone(message))
	})
}

func (s *simulation) deliver(message []byte) {
	for _, r := range s.routers {
		if err := r.replica.Receive(s.clock(), message); err != nil {
			panic("sim: " + err.Error())
		}
	}
}
