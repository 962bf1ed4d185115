package roster_test

import (
	"errors"
	"log/slog"
	"math/rand/v2"
	"slices"
	"sort"
	"time"

	"github.com/stoker-llm/stoker/internal/agent"
	"github.com/stoker-llm/stoker/internal/agent/wire"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/fleet/roster"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/kv"
)

const model = "m"

func registration(id string, ranks int) wire.Registration {
	return wire.Registration{
		ID: id, URL: "http://" + id + ".invalid", Ranks: ranks, BlockSize: 1, Events: true,
		Models: []wire.Model{{ID: model, Entry: []byte("{}")}},
	}
}

// A table is the part of a host that holds workers, in a real router.
type table struct {
	router  *route.Router
	workers map[string]*joined
	all     []*route.Worker // With those that have left.
}

func newTable() table {
	router, err := route.New(route.Config{PredictedTTL: time.Second})
	if err != nil {
		panic(err)
	}
	return table{router: router, workers: map[string]*joined{}}
}

type joined struct {
	*route.Worker
	table  *table
	health gauge.Health
	store  gauge.Store
	joins  int
	orphan bool
	parks  bool // It stays when it is withdrawn.
}

func (t *table) Join(_ wire.Instance, r *wire.Registration) (roster.Worker, error) {
	config := route.WorkerConfig{ID: r.ID, Models: []string{model}, Space: route.Space{Model: model, BlockSize: r.BlockSize}, Ranks: r.Ranks, Events: true}
	if w := t.workers[r.ID]; w != nil {
		w.Update(config)
		w.joins++
		return w, nil
	}
	added, err := t.router.Add(config)
	t.workers[r.ID], t.all = &joined{Worker: added, table: t, joins: 1}, append(t.all, added)
	return t.workers[r.ID], err
}

func (w *joined) Route() *route.Worker          { return w.Worker }
func (w *joined) Admit()                        { w.SetRoutable(true) }
func (w *joined) Report(health gauge.Health)    { w.health, w.orphan = health, false }
func (w *joined) ReportStore(store gauge.Store) { w.store = store }
func (w *joined) StandIn()                      {}
func (w *joined) Orphan()                       { w.orphan = true }
func (w *joined) Gone() bool                    { return w.table.workers[w.ID()] != w }
func (w *joined) Withdraw() {
	if w.parks {
		return
	}
	delete(w.table.workers, w.ID())
	w.Remove()
}

func request(prompt []kv.LocalHash) *route.Request {
	req := &route.Request{Model: model, MaxTokens: 1}
	for size := 1; size <= 2; size++ {
		req.Prompts = append(req.Prompts, route.Prompt{Space: route.Space{Model: model, BlockSize: size}, Tokens: size*len(prompt) + 1, Hashes: prompt, Exact: len(prompt)})
	}
	return req
}

// A world is engines, agents and routers on a faulty bus, in virtual time.
type world struct {
	*rand.Rand
	now     time.Time
	calm    time.Time // When the faults stop.
	agenda  []appointment
	engines []*simEngine
	routers []*simRouter
	prompts [][]kv.LocalHash
	err     error

	loss, repeats, delays float64
}

type appointment struct {
	at time.Time
	do func()
}

func (w *world) at(t time.Time, do func()) {
	i := sort.Search(len(w.agenda), func(i int) bool { return w.agenda[i].at.After(t) })
	w.agenda = slices.Insert(w.agenda, i, appointment{t, do})
}

// soon does something within a span, and before the faults stop.
func (w *world) soon(span time.Duration, do func()) {
	w.at(w.now.Add(min(time.Duration(w.Int64N(int64(span))), w.calm.Sub(w.now))), do)
}

func (w *world) run(until time.Time) {
	for len(w.agenda) > 0 && !w.agenda[0].at.After(until) {
		next := w.agenda[0]
		w.now, w.agenda = next.at, w.agenda[1:]
		next.do()
	}
	w.now = until
}

func (w *world) check(err error) {
	if w.err == nil {
		w.err = err
	}
}

// send carries a message.
func (w *world) send(deliver func()) {
	faulty := w.now.Before(w.calm)
	if faulty && w.Float64() < w.repeats {
		w.soon(3*time.Second, deliver)
	}
	switch {
	case faulty && w.Float64() < w.loss:
	case faulty && w.Float64() < w.delays:
		w.soon([]time.Duration{20 * time.Millisecond, time.Second, 10 * time.Second}[w.IntN(3)], deliver)
	default:
		w.at(w.now.Add(time.Millisecond), deliver)
	}
}

// A simEngine has its own account of its caches, and an agent unless that is down.
type simEngine struct {
	*world
	id        string
	blockSize int
	salt      uint64
	down      bool
	caches    []map[kv.EngineHash][3]int
	history   []kv.Event
	store     gauge.Store

	agent    *agent.Reporter
	instance wire.Instance
	started  int64
	cutOff   bool
	wake     time.Time
}

func (e *simEngine) hashes(prompt []kv.LocalHash) (hashes []kv.EngineHash) {
	for _, sequence := range kv.AppendSequence(nil, prompt) {
		hashes = append(hashes, kv.EngineHash(uint64(sequence)^e.salt))
	}
	return hashes
}

// work changes a cache in any way that an engine may.
func (e *simEngine) work() {
	if e.down {
		return
	}
	prompt := e.prompts[e.IntN(len(e.prompts))]
	from := e.IntN(len(prompt)) * e.IntN(2)
	to, hashes := from+1+e.IntN(len(prompt)-from), e.hashes(prompt)
	event := kv.Event{Source: kv.Source{Rank: uint32(e.IntN(len(e.caches)))}, Tier: kv.Tier(e.IntN(3) * e.IntN(2)), Blocks: hashes[from:to]}
	switch n := e.IntN(100); {
	case n < 40:
		event.Hashes, event.HasParent, event.Parent, event.Repeat = prompt[from:to], from > 0, hashes[max(from-1, 0)], n < 10
	case n < 50: // A copy to another tier.
	case n < 98:
		event.Kind = kv.Removed
		if n%2 == 0 {
			slices.Reverse(event.Blocks)
		}
	default:
		event.Kind, event.Blocks = kv.Cleared, nil
	}
	cache := e.caches[event.Rank]
	for _, hash := range event.Blocks {
		copies := cache[hash]
		switch n := &copies[event.Tier]; {
		case event.Kind == kv.Removed:
			*n = max(*n-1, 0)
		case len(event.Hashes) == 0 && copies == [3]int{}, event.Repeat && *n > 0:
		default:
			*n++
		}
		cache[hash] = copies
	}
	if event.Kind == kv.Cleared {
		for hash, copies := range cache {
			copies[event.Tier] = 0
			cache[hash] = copies
		}
	}
	e.history = append(e.history, event)
	e.tell(func(r *agent.Reporter) {
		r.Apply([]kv.Event{event})
		r.SetLoad(gauge.Load{Rank: event.Rank, Running: e.IntN(3)})
	})
}

// measure changes what the engine's store reports: by a little, by much, or because it has gone.
func (e *simEngine) measure() {
	e.store = []gauge.Store{{}, sharing(1000 + e.Float64()), sharing(1 + 1000*e.Float64())}[e.IntN(3)]
	e.tell(func(r *agent.Reporter) { r.SetStore(e.store) })
}

// overlap is the truth about a prompt, in tokens on each tier.
func (e *simEngine) overlap(rank uint32, prompt []kv.LocalHash) (tokens [3]int) {
	slowest := 0
	for _, hash := range e.hashes(prompt) {
		copies := e.caches[rank][hash]
		tier := slices.IndexFunc(copies[:], func(n int) bool { return n > 0 })
		if tier < 0 {
			break
		}
		slowest = max(slowest, tier)
		tokens[slowest] += e.blockSize
	}
	return tokens
}

// tell changes the agent, which then publishes a little later.
func (e *simEngine) tell(change func(*agent.Reporter)) {
	if e.agent != nil {
		change(e.agent)
		e.wakeAt(e.now.Add(10 * time.Millisecond))
	}
}

func (e *simEngine) wakeAt(t time.Time) {
	if e.wake.After(e.now) && !e.wake.After(t) {
		return
	}
	e.wake = t
	e.at(t, func() {
		if e.agent == nil || e.wake != t {
			return
		}
		reports, next := e.agent.Due(e.now)
		for _, report := range reports {
			for _, r := range e.routers {
				e.send(func() {
					if r.roster != nil && !r.cutOff && !e.cutOff {
						r.hear(e, report)
					}
				})
			}
		}
		e.wakeAt(next)
	})
}

func (e *simEngine) register(r *agent.Reporter) {
	if !e.down {
		about := registration(e.id, len(e.caches))
		about.BlockSize, about.Started = e.blockSize, e.started
		r.Register(about)
	}
}

// startAgent starts a new instance, which learns the cache from the engine's replay.
func (e *simEngine) startAgent() {
	e.instance, e.started = wire.Instance(e.Uint64()), e.started+1
	e.agent = agent.NewReporter(e.instance, 1<<e.IntN(10))
	e.tell(e.register)
	e.tell(func(r *agent.Reporter) { r.Apply(e.history) })
	if e.store.Serves {
		e.tell(func(r *agent.Reporter) { r.SetStore(e.store) })
	}
}

// boot starts the engine with an empty cache, perhaps of another shape.
func (e *simEngine) boot() {
	e.tell(func(r *agent.Reporter) {
		for rank := range e.caches {
			r.Reset(uint32(rank))
		}
	})
	e.down, e.salt, e.blockSize, e.caches, e.history = false, e.Uint64(), 1+e.IntN(2), nil, nil
	for range 1 + e.IntN(2) {
		e.caches = append(e.caches, map[kv.EngineHash][3]int{})
	}
	e.tell(e.register)
}

type simRouter struct {
	*world
	*table
	roster *roster.Roster // Nil while the router is down.
	cutOff bool
	totals []*roster.Roster
	lanes  map[*simEngine]*simLane
}

type simLane struct {
	*roster.Lane
	unfinished bool
}

func (l *simLane) finish() {
	if l.unfinished {
		l.unfinished = false
		l.Finish()
	}
}

// hear gives a report to its engine's lane. While there are faults, anything may come between its two halves.
func (r *simRouter) hear(e *simEngine, report []byte) {
	if r.lanes[e] == nil {
		r.lanes[e] = &simLane{Lane: r.roster.NewLane()}
	}
	lane, life := r.lanes[e], r.roster
	lane.finish()
	done, err := lane.Follow(r.now, report)
	r.check(err)
	lane.unfinished = !done
	if done || !r.now.Before(r.calm) {
		lane.finish()
		return
	}
	r.soon(2*roster.TickInterval, func() {
		if r.roster == life {
			lane.finish()
		}
	})
}

func (r *simRouter) start() {
	fresh := newTable()
	r.table = &fresh
	r.roster = roster.New(r, slog.New(slog.DiscardHandler))
	r.totals, r.lanes = append(r.totals, r.roster), map[*simEngine]*simLane{}
	r.hello()
}

func (r *simRouter) hello() {
	for _, e := range r.engines {
		r.send(func() { e.tell((*agent.Reporter).Greet) })
	}
}

func (r *simRouter) tick() {
	if r.roster != nil {
		r.roster.Tick(r.now, !r.cutOff)
	}
	r.at(r.now.Add(roster.TickInterval), r.tick)
}

func (r *simRouter) Ask(to wire.Instance, id uint64, query wire.Query) error {
	if r.cutOff {
		return errors.New("the bus is unreachable")
	}
	asker := r.roster
	reply := func(part []byte) {
		r.send(func() {
			if r.roster == asker && !r.cutOff {
				r.check(asker.Reply(r.now, id, part))
			}
		})
	}
	r.send(func() {
		for _, e := range r.engines {
			if e.agent != nil && e.instance == to && !e.cutOff {
				parts, err := e.agent.Answer(query.Append(nil))
				r.check(err)
				for _, part := range parts {
					reply(part)
				}
				return
			}
		}
		if to%2 == 0 { // The bus does not always know that an agent has gone.
			reply(nil)
		}
	})
	return nil
}

// serve runs a request through the router.
func (r *simRouter) serve() {
	if reservation, err := r.router.Reserve(r.now, request(r.prompts[r.IntN(len(r.prompts))])); err == nil {
		r.soon(3*time.Second, func() {
			reservation.Release(r.now, route.Outcome{Served: true})
		})
	}
}
