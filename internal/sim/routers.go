package sim

import (
	"bytes"
	"math/rand/v2"
	"time"

	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/route/replica"
	"github.com/stoker-llm/stoker/internal/sim/model"
)

const maxRouters = 64

// A router is one of those that stand before the fleet.
type router struct {
	*route.Router
	tick    time.Duration
	replica *replica.Replica // Nil unless it shares.
}

// submit returns the request's answer, unless it has to wait for ready.
func (r *router) submit(now time.Time, req *route.Request, ready func(*route.Reservation, error)) (res *route.Reservation, waits bool, err error) {
	if r.replica != nil && r.replica.Hold(now, req, ready) != nil {
		return nil, true, nil
	}
	res, waiter, err := r.Submit(now, req, ready)
	return res, waiter != nil, err
}

func (r *router) runTick(now time.Time) time.Time {
	if r.replica != nil {
		return r.replica.Tick(now)
	}
	return r.Tick(now)
}

// A tier is all the routers, and the bus between them.
type tier struct {
	routers  []*router
	balancer *rand.Rand
	news     line[*router] // Those with something to say.
	messages line[[]byte]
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
		r := &router{Router: own, tick: model.Never}
		if s.Routers > 1 && !s.NoSharing {
			r.replica = replica.New(own, i+1, func() { s.news.push(s.now, r) })
		}
		s.routers = append(s.routers, r)
	}
	return nil
}

// addWorker adds a worker to every router. All give it the same IndexID, as they
// add their workers in the same order.
func (s *simulation) addWorker(config route.WorkerConfig) (views []*route.Worker, err error) {
	for _, r := range s.routers {
		view, err := r.Add(config)
		if err != nil {
			return nil, err
		}
		view.SetRoutable(true)
		views = append(views, view)
	}
	return views, nil
}

// anyRouter stands for a load balancer that knows nothing of conversations.
func (s *simulation) anyRouter() *router { return s.routers[s.balancer.IntN(len(s.routers))] }

// tickRouters ticks the routers that are due, and the one that has just queued a request, if any.
func (s *simulation) tickRouters(queued *router) {
	s.tick = model.Never
	for _, r := range s.routers {
		if r == queued || r.tick <= s.now {
			r.tick = model.Never
			if next := r.runTick(s.clock()); !next.IsZero() {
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
	r.replica.Flush(func(message []byte) { s.messages.push(s.now+s.RouterLag, bytes.Clone(message)) })
}

func (s *simulation) deliver(message []byte) {
	for _, r := range s.routers {
		if err := r.replica.Receive(s.clock(), message); err != nil {
			panic("sim: " + err.Error())
		}
	}
}
