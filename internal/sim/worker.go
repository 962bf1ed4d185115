package sim

import (
	"errors"
	"slices"
	"strconv"
	"time"

	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/engine/monitor"
	"github.com/stoker-llm/stoker/internal/sim/model"
	"github.com/stoker-llm/stoker/kv"
)

// A worker is an engine and the routers' views of it.
type worker struct {
	id         string
	settings   model.Config
	pairing    gauge.Pairing
	hybrid     gauge.Hybrid
	maxContext int
	engine     *model.Engine // Nil while it is dead, and once it has left.
	store      *model.Store  // Nil unless its host tier is on the network.
	views      []*view       // One for each router, once its engine has started.
	// joinedAt and leftAt bound the time for which it is paid for.
	joinedAt, leftAt   time.Duration
	onLeave            func()
	givingAway         bool // Its store is draining.
	sending, receiving int  // Transfers between the halves of pairs.

	next  time.Duration // When its step ends.
	place int           // In the agenda.

	// What is wrong with it.
	closed    bool
	refusal   *reply        // What it gives every new request, or nil.
	hung      bool          // Only its core is frozen.
	suspended string        // What it says of that.
	frozenAt  time.Duration // Never unless it is frozen.
	lost      time.Duration // The time for which it has been frozen before.
	restarts  int

	computed uint64 // Stands for its counter of tokens.
	// wronged says that requests were moved off it for a stall, though it had never stopped.
	wronged, everFrozen bool

	checks   monitor.Checks
	checking bool
}

var (
	errRefused = errors.New("connection refused")
	errBroken  = errors.New("the connection broke")
	errErrored = errors.New("the engine answered with an error")
	errStalled = errors.New("the engine sent nothing")
	errDrained = errors.New("the worker's grace has ended")
)

// newWorker adds one that no router knows of yet. It gets the cache and the speed that are dealt to this place in the fleet.
func (s *simulation) newWorker(place int) (w *worker, err error) {
	number, engine := len(s.workers), s.engine(place)
	w = &worker{id: strconv.Itoa(number), pairing: s.pairing(place), maxContext: engine.MaxContext, joinedAt: s.now, leftAt: model.Never, next: model.Never, frozenAt: model.Never}
	w.settings = model.Config{
		Profile: engine.Profile, BlockSize: s.BlockSize, CacheTokens: engine.CacheTokens, Slots: engine.Slots, Speed: dealt(s.Speeds, place, 1),
		HostTokens: s.HostTokens, Eviction: s.Eviction, HostSpeed: s.HostSpeed, Seed: uint64(number),
	}
	if s.Hybrid {
		w.settings.StateWindow, w.hybrid = 1, gauge.Hybrid{Layers: gauge.Linear, Grain: s.BlockSize, Reported: true}
	}
	if s.HostTokens > 0 {
		w.settings.Network, w.settings.StoreID, w.settings.DiskTokens, w.settings.DiskSpeed = &s.network, w.id, s.DiskTokens, s.DiskSpeed
	}
	w.engine, err = model.New(w.settings)
	s.workers = append(s.workers, w)
	return w, err
}

func (w *worker) frozen() bool { return w.frozenAt != model.Never }

func (w *worker) answersChecks() bool { return !w.frozen() || w.hung }

// time returns what the engine's own clock shows, which stands still while it is frozen.
func (w *worker) time(now time.Duration) time.Duration { return min(now, w.frozenAt) - w.lost }

// reschedule is called whenever the engine may have changed.
func (s *simulation) reschedule(w *worker) {
	w.next = model.Never
	if w.engine != nil && !w.frozen() && w.engine.Next() != model.Never {
		w.next = w.engine.Next() + w.lost
	}
	s.agenda.fix(w)
}

// start brings a request to its engine.
func (s *simulation) start(a *attempt) {
	w := a.view.worker
	a.view.upkeepBy(s.now + a.view.Patience())
	switch {
	case !a.current():
	case w.closed:
		s.failLater(a, dispatch.Unreachable, errRefused)
	case w.refusal != nil && !w.frozen():
		s.replies.push(s.now+hop, reply{attempt: a, kind: w.refusal.kind, failure: w.refusal.failure})
	case a.pair != nil:
		s.startHalf(a)
	default:
		s.run(a)
	}
}

// run puts a request in its engine's queue.
func (s *simulation) run(a *attempt) {
	w := a.view.worker
	if err := w.engine.Add(w.time(s.now), &a.work); errors.Is(err, model.ErrTooLong) {
		s.replies.push(s.now+hop, reply{attempt: a, kind: badRequest})
	}
	s.reschedule(w)
}

// publishes reports whether the engine publishes events. A decoder that keeps no prefix has none.
func (s *simulation) publishes(w *worker) bool {
	return !s.NoEvents && (!s.AtOnce || w.pairing.Role != gauge.Decode)
}

// failLater has a failure reach the router after a hop.
func (s *simulation) failLater(a *attempt, fault dispatch.Fault, cause error) {
	s.replies.push(s.now+hop, reply{attempt: a, kind: failed, failure: dispatch.Failure{Fault: fault, Cause: cause}})
}

func (s *simulation) step(w *worker) {
	step := w.engine.Step()
	if len(step.Events) > 0 && s.publishes(w) {
		s.batches.push(s.now+s.EventLag, s.copyEvents(w, step.Events))
	}
	s.publishStore(w)
	for _, r := range step.First {
		w.computed++
		if a, ok := r.Owner.(*attempt); ok && !a.prefills() {
			s.replies.push(s.now+hop, reply{attempt: a, kind: firstToken})
		}
	}
	for _, r := range step.Finished {
		switch owner := r.Owner.(type) {
		case *attempt:
			if owner.prefills() {
				s.computed(owner.pair)
			} else {
				s.replies.push(s.now+hop, reply{attempt: owner, kind: lastToken})
			}
		case *canary:
			s.after(hop, func() { owner.end(gauge.Passed) })
		}
	}
	s.reschedule(w)
}

// A batch is a copy of one step's events. One with none says that the engine has restarted.
type batch struct {
	from   *worker
	events []kv.Event
	blocks []kv.EngineHash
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

func (s *simulation) applyBatch(b *batch) {
	for _, v := range b.from.views {
		if len(b.events) == 0 {
			v.route.ResetRank(0)
		}
		for i := range b.events {
			b.events[i].Worker = v.route.IndexID()
		}
		v.route.Apply(s.clock(), b.events)
	}
	s.spare = append(s.spare, b)
}

// decoding reports whether the engine is giving some request tokens, which its steps show only at their end.
func (w *worker) decoding() bool {
	return !w.frozen() && slices.ContainsFunc(w.views, func(v *view) bool {
		return slices.ContainsFunc(v.attempts, func(a *attempt) bool { return a.work.Generated > 0 })
	})
}

// pollLoads reports what each engine's metrics show. It skips the polls of the
// pause before the next event, which would all find the same.
func (s *simulation) pollLoads(next time.Duration) {
	const interval = monitor.DefaultInterval
	s.now, s.poll = s.poll, max(s.poll+interval, next.Truncate(interval))
	for _, w := range s.agenda {
		s.reportStore(w)
		if w.closed || !w.answersChecks() {
			continue
		}
		if w.decoding() {
			w.computed++
		}
		stats := w.engine.Stats()
		for _, v := range w.views {
			stats.Waiting += v.awaiting()
		}
		for _, v := range w.views {
			v.route.ReportLoad(s.clock(), gauge.Load{Running: stats.Running, Waiting: stats.Waiting, KVUsage: stats.KVUsage, Computed: 1 + w.computed})
		}
	}
	s.beat()
}
