// Package sim replays a trace in virtual time through the product's router,
// against modelled engines.
//
// The router gets the calls that the proxy would make and nothing more. It is
// told neither a reply's length before its end nor the engine's count of cached
// tokens, which a live stream seldom carries.
package sim

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/observe/misses"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/sim/model"
	"github.com/stoker-llm/stoker/internal/sim/report"
	"github.com/stoker-llm/stoker/internal/sim/workload"
	"github.com/stoker-llm/stoker/internal/store/pool"
	"github.com/stoker-llm/stoker/kv"
)

const (
	// maxWorkers bounds a fleet, and maxBlocks its caches, which take about 100
	// bytes a block in the engines and the index.
	maxWorkers = 4096
	maxBlocks  = 1 << 26

	// DefaultEventLag and DefaultPredictedTTL are the defaults of the command's flags.
	DefaultEventLag     = 5 * time.Millisecond
	DefaultPredictedTTL = 5 * time.Second

	// hop is the time between router and engine, each way. Without it, holding
	// a request until the last moment would look free.
	hop = 500 * time.Microsecond
	// pollInterval is how often the router reads the engines' metrics.
	pollInterval = time.Second
	modelName    = "model"
)

// A Config describes a fleet and its router.
type Config struct {
	Policy  string
	Workers int
	// CacheTokens and Speeds are dealt to the workers in turn. Either may be
	// empty, for the engine's default.
	CacheTokens []int
	Speeds      []float64
	BlockSize   int
	Profile     model.Profile
	// HostTokens, Eviction and HostSpeed describe each worker's host tier, as in model.Config.
	HostTokens int
	Eviction   pool.Eviction
	HostSpeed  float64
	// EventLag is how long cache events take to reach the router.
	EventLag, PredictedTTL time.Duration
	// NoEvents makes the engines publish nothing, and NoStream makes each reply
	// reach the router in one piece. TTFT is then still the engine's.
	NoEvents, NoStream bool
	// Routers is how many routers share the requests at random; 0 means 1. Their
	// messages to each other take RouterLag, or with NoSharing they send none.
	Routers   int
	RouterLag time.Duration
	NoSharing bool
	Seed      uint64
	Objective report.Objective
	// Shed has the routers keep to the Objective and refuse overload, as live ones do.
	Shed bool
	// History is as for misses.New. With 0 the run has no miss account.
	History int
}

// A simulation is one run. Everything that is on its way somewhere takes a
// fixed time, so each kind waits in a plain first-in, first-out line.
type simulation struct {
	Config
	tier
	space   route.Space
	ledger  *misses.Ledger // Nil without History.
	workers agenda
	now     time.Duration
	tick    time.Duration
	poll    time.Duration

	requests line[*request]
	replies  line[reply]
	batches  line[*batch]
	spare    []*batch
}

type request struct {
	model.Request
	res    *route.Reservation
	placed time.Time
	sample *report.Sample
}

type reply struct {
	*request
	first, last bool
}

// A batch is a copy of one step's events.
type batch struct {
	from   *worker
	events []kv.Event
	blocks []kv.EngineHash
}

// Run replays the trace. One Config gives one result.
func Run(ctx context.Context, config Config, requests workload.Trace) (report.Run, error) {
	s, err := newSimulation(config)
	if err != nil {
		return report.Run{}, err
	}
	samples := make([]report.Sample, len(requests))
	for arrived, steps := 0, 0; ; steps++ {
		if steps%4096 == 0 && ctx.Err() != nil {
			return report.Run{}, ctx.Err()
		}
		arrival, step := model.Never, s.workers[0].next
		if arrived < len(requests) {
			arrival = requests[arrived].Arrival
		}
		s.now = min(step, s.requests.due(), s.batches.due(), s.replies.due(), s.news.due(), s.messages.due(), s.tick, arrival)
		if s.now != model.Never && s.poll < s.now {
			s.pollLoads()
			continue
		}
		switch s.now {
		case model.Never:
			run := report.Summarize(config.Policy, samples, config.Objective)
			if run.Simulated = true; s.ledger != nil {
				run.Misses = new(s.ledger.Summary())
			}
			return run, nil
		case step:
			s.step(s.workers[0])
		case s.requests.due():
			s.start(s.requests.pop())
		case s.batches.due():
			b := s.batches.pop()
			for _, view := range b.from.views {
				view.Apply(s.clock(), b.events)
			}
			s.spare = append(s.spare, b)
		case s.replies.due():
			s.relay(s.replies.pop())
		case s.news.due():
			s.publish(s.news.pop())
		case s.messages.due():
			s.deliver(s.messages.pop())
		case s.tick:
			s.tickRouters(nil)
		default:
			s.submit(&requests[arrived], &samples[arrived])
			arrived++
		}
	}
}

// Check reports what is wrong with the settings, if anything.
func (c Config) Check() error {
	switch {
	case c.Workers < 1 || c.Workers > maxWorkers:
		return fmt.Errorf("a fleet has 1 to %d workers, not %d", maxWorkers, c.Workers)
	case c.BlockSize < 1:
		return fmt.Errorf("block size %d is not positive", c.BlockSize)
	case c.EventLag < 0 || c.EventLag > time.Hour:
		return fmt.Errorf("the event lag is from 0 to 1h, not %v", c.EventLag)
	case c.Routers < 0 || c.Routers > maxRouters:
		return fmt.Errorf("a fleet has 1 to %d routers, not %d", maxRouters, c.Routers)
	case c.RouterLag < 0 || c.RouterLag > time.Hour:
		return fmt.Errorf("the router lag is from 0 to 1h, not %v", c.RouterLag)
	case c.Routers > 1 && c.FleetTokens()/c.BlockSize > maxBlocks/c.Routers:
		return fmt.Errorf("%d routers can be simulated with at most %d blocks of cache in all", c.Routers, maxBlocks/c.Routers)
	case c.FleetTokens()/c.BlockSize > maxBlocks:
		return fmt.Errorf("the fleet's caches have %d blocks in all, and at most %d can be simulated", c.FleetTokens()/c.BlockSize, maxBlocks)
	}
	for _, speed := range c.Speeds {
		if !(speed >= 1e-3 && speed <= 1e3) {
			return fmt.Errorf("a worker's speed is from 0.001 to 1000, not %v", speed)
		}
	}
	_, err := c.newRouter()
	return err
}

func (c Config) newRouter() (*route.Router, error) {
	config := route.Config{Policy: c.Policy, Seed: c.Seed, PredictedTTL: c.PredictedTTL, MaxIndexBlocks: maxBlocks}
	if c.Shed {
		config.Objective = route.Objective(c.Objective)
	}
	return route.New(config)
}

func newSimulation(config Config) (*simulation, error) {
	if err := config.Check(); err != nil {
		return nil, err
	}
	s := &simulation{Config: config, space: route.Space{Model: modelName, BlockSize: config.BlockSize}, tick: model.Never}
	if config.History > 0 {
		s.ledger = misses.New(config.History)
		s.ledger.SetCapacity(modelName, config.FleetTokens())
	}
	err := s.startRouters()
	if err != nil {
		return nil, err
	}
	for i := range config.Workers {
		w := &worker{next: model.Never, place: i}
		capacity := dealt(config.CacheTokens, i, model.DefaultCacheTokens)
		if w.views, err = s.addWorker(route.WorkerConfig{
			ID: strconv.Itoa(i), Models: []string{modelName}, Space: s.space, CapacityTokens: capacity, MaxContext: capacity, Events: !config.NoEvents, Owner: w,
		}); err != nil {
			return nil, err
		}
		if w.engine, err = model.New(model.Config{
			Profile: config.Profile, BlockSize: config.BlockSize, CacheTokens: capacity, Speed: dealt(config.Speeds, i, 1),
			HostTokens: config.HostTokens, Eviction: config.Eviction, HostSpeed: config.HostSpeed,
			Source: kv.Source{Worker: w.views[0].IndexID()}, Seed: uint64(i),
		}); err != nil {
			return nil, err
		}
		s.workers = append(s.workers, w)
	}
	return s, nil
}

// FleetTokens returns the size of all the caches together.
func (c Config) FleetTokens() (tokens int) {
	for i := range c.Workers {
		tokens += dealt(c.CacheTokens, i, model.DefaultCacheTokens) + c.HostTokens
	}
	return tokens
}

func dealt[T any](values []T, i int, otherwise T) T {
	if len(values) == 0 {
		return otherwise
	}
	return values[i%len(values)]
}

var epoch = time.Unix(0, 0)

func (s *simulation) clock() time.Time { return epoch.Add(s.now) }

// submit brings a request to the router.
func (s *simulation) submit(line *workload.Request, sample *report.Sample) {
	*sample = report.Sample{Arrival: s.now, PromptTokens: line.InputTokens, OutputTokens: line.OutputTokens}
	hashes := line.AppendHashes(nil, s.BlockSize)
	r := &request{sample: sample}
	r.Request = model.Request{PromptTokens: line.InputTokens, OutputTokens: line.OutputTokens, Hashes: hashes, Owner: r}
	send := func(res *route.Reservation, err error) {
		if sample.Failed = err != nil; err == nil {
			r.res, r.placed = res, s.clock()
			s.requests.push(s.now+hop, r)
		}
	}
	router := s.anyRouter()
	res, waits, err := router.submit(s.clock(), &route.Request{
		Model: modelName, Stream: !s.NoStream,
		Prompts: []route.Prompt{{Space: s.space, Tokens: line.InputTokens, Counted: true, Hashes: hashes, Exact: len(hashes)}},
	}, send)
	if !waits {
		send(res, err)
	} else {
		s.tickRouters(router)
	}
}

// pollLoads reports what each engine's metrics show. It skips the polls of a
// long pause, which would all find the same.
func (s *simulation) pollLoads() {
	next := s.now
	s.now, s.poll = s.poll, max(s.poll+pollInterval, next.Truncate(pollInterval))
	for _, w := range s.workers {
		stats := w.engine.Stats()
		for _, view := range w.views {
			view.ReportLoad(s.clock(), gauge.Load{Running: stats.Running, Waiting: stats.Waiting, KVUsage: stats.KVUsage})
		}
	}
	s.beat()
}

// start brings a request to its engine.
func (s *simulation) start(r *request) {
	w := r.res.Worker.Owner().(*worker)
	if err := w.engine.Add(s.now, &r.Request); errors.Is(err, model.ErrTooLong) {
		r.sample.Failed = true
		s.replies.push(s.now+hop, reply{request: r, last: true})
	}
	s.workers.reschedule(w)
}

func (s *simulation) step(w *worker) {
	step := w.engine.Step()
	if len(step.Events) > 0 && !s.NoEvents {
		s.batches.push(s.now+s.EventLag, s.copyEvents(w, step.Events))
	}
	for _, r := range step.First {
		s.replies.push(s.now+hop, reply{request: r.Owner.(*request), first: true})
	}
	for _, r := range step.Finished {
		s.replies.push(s.now+hop, reply{request: r.Owner.(*request), last: true})
	}
	s.workers.reschedule(w)
}

// copyEvents copies events out of the engine's buffers, joining each run of removals.
func (s *simulation) copyEvents(w *worker, events []kv.Event) *batch {
	b := new(batch)
	if last := len(s.spare) - 1; last >= 0 {
		b, s.spare = s.spare[last], s.spare[:last]
	}
	b.from, b.events, b.blocks = w, b.events[:0], b.blocks[:0]
	start := 0
	for i := range events {
		if i == 0 || events[i].Kind != kv.Removed || events[i-1].Kind != kv.Removed || events[i].Tier != events[i-1].Tier {
			b.events, start = append(b.events, events[i]), len(b.blocks)
		}
		b.blocks = append(b.blocks, events[i].Blocks...)
		b.events[len(b.events)-1].Blocks = b.blocks[start:]
	}
	return b
}

// relay brings the start or the end of a reply back to the router.
func (s *simulation) relay(r reply) {
	if r.first {
		r.sample.TTFT, r.sample.CachedTokens = s.now-r.sample.Arrival, r.CachedTokens
		if !s.NoStream {
			r.res.FirstToken(s.clock())
		}
	}
	if r.last {
		r.sample.E2E = s.now - r.sample.Arrival
		r.res.Release(s.clock(), route.Outcome{Served: !r.sample.Failed, OutputTokens: r.Generated})
		if s.ledger != nil && !r.sample.Failed {
			served := misses.NewRequest(modelName, r.res)
			served.Placed, served.Ended, served.CachedTokens = r.placed, s.clock(), r.CachedTokens
			s.ledger.Add(&served)
		}
	}
}
