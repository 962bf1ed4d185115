package sim

import (
	"container/heap"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/engine/monitor"
	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/sim/model"
)

// A view is one router's record of a worker. It does for the health rules what a fleet.Worker does.
type view struct {
	*health.Worker
	simulation *simulation
	worker     *worker
	route      *route.Worker
	attempts   []*attempt // The router's open connections to the engine.

	upkeepAt   time.Duration
	redialling bool
	left       bool
}

// enlist makes a worker whose engine has started ready on every router.
func (s *simulation) enlist(w *worker) {
	heap.Push(&s.agenda, w)
	models, capacity := s.models, w.settings.CacheTokens
	for _, r := range s.routers {
		v := &view{simulation: s, worker: w, upkeepAt: model.Never}
		var err error
		v.route, err = r.Add(route.WorkerConfig{
			ID: w.id, Models: models, Space: s.space, CapacityTokens: capacity, MaxContext: w.maxContext, Slots: w.settings.Slots,
			Events: s.publishes(w), Hybrid: w.hybrid, Pairing: w.pairing, Owner: v,
			Prefetch: func(p gauge.Prefetch) { s.hints.push(s.now+hop, hint{w, p}) },
		})
		if err != nil {
			panic("sim: " + err.Error()) // No number is used twice.
		}
		v.Worker = r.board.Add(v.route, silent)
		v.SetModels(models)
		v.SetPairing(w.pairing)
		v.Admit(s.clock())
		w.views, r.views = append(w.views, v), append(r.views, v)
	}
	s.openStore(w)
}

func (v *view) Missed(now time.Time, rank uint32) {
	if v.Worker.Missed(now, rank) {
		v.upkeepBy(v.simulation.now)
	}
}

func (v *view) Failed(missedAt time.Time, cause error) {
	v.Worker.Failed(missedAt, cause)
	v.upkeepBy(v.simulation.now)
}

func (v *view) Unreachable(now time.Time, cause error) {
	v.Dialled(now, gauge.Closed, cause.Error())
	v.upkeepBy(v.simulation.now)
	if !v.redialling {
		v.redial()
	}
}

func (v *view) redial() {
	s := v.simulation
	v.redialling = true
	s.after(monitor.DefaultInterval, func() {
		if v.worker.closed && !v.left {
			v.redial()
			return
		}
		v.redialling = false
		v.Dialled(s.clock(), gauge.NoFault, "")
		v.upkeepBy(s.now)
	})
}

// upkeepBy has the health rules given the time no later than due.
func (v *view) upkeepBy(due time.Duration) {
	if due >= v.upkeepAt || v.left {
		return
	}
	v.upkeepAt = due
	v.simulation.at(due, func() {
		if v.upkeepAt == due {
			v.upkeepAt = model.Never
			v.upkeep()
		}
	})
}

func (v *view) upkeep() {
	if v.worker.givingAway && v.State() == health.Draining && v.route.Status().Done() {
		return // It stays a source.
	}
	duties, next := v.Tick(v.simulation.clock())
	if !next.IsZero() {
		v.upkeepBy(max(next.Sub(epoch), v.simulation.now+time.Millisecond))
	}
	for _, duty := range duties {
		v.do(duty)
	}
}

func (v *view) do(duty health.Duty) {
	s, w := v.simulation, v.worker
	switch duty.Task {
	case health.Ask:
		duty.Worker.Owner().(*view).sendCanary()
	case health.Move:
		for _, a := range slices.Clone(v.attempts) {
			if a.movable() && !s.clock().Before(a.StaysUntil) {
				w.wronged = w.wronged || !w.everFrozen && (a.pair == nil || w.refusal == nil) // A half that waits for the other shows nothing, and test requests fail.
				s.fail(a, dispatch.Failure{Fault: dispatch.Stalled, Cause: errStalled})
			}
		}
	case health.Sweep:
		for _, a := range slices.Clone(v.attempts) {
			// Tokens between the first and the last are not relayed here, but a stream has them unless its engine is frozen.
			if a.quiet && (w.frozen() || !a.streaming) {
				s.fail(a, dispatch.Failure{Fault: dispatch.Stalled, Cause: errStalled})
			}
			a.quiet = true
		}
	case health.BreakOff:
		for _, a := range slices.Clone(v.attempts) {
			s.fail(a, dispatch.Failure{Fault: dispatch.Drained, Cause: errDrained})
		}
	case health.Leave:
		v.left = true
		if !slices.ContainsFunc(w.views, func(other *view) bool { return !other.left }) {
			s.retire(w)
		}
	}
}

// A canary is the router's own request for one token.
type canary struct {
	view *view
	work model.Request
	over bool
}

func (v *view) sendCanary() {
	s, w, c := v.simulation, v.worker, &canary{view: v}
	c.work = model.Request{PromptTokens: 1, OutputTokens: 1, Owner: c}
	switch {
	case w.engine == nil || w.closed || w.refusal != nil && !w.frozen():
		s.after(2*hop, func() { c.end(gauge.Failed) })
		return
	case w.engine.Add(w.time(s.now), &c.work) == nil:
		s.reschedule(w)
	}
	s.after(s.routers[0].board.CanaryTimeout(), func() {
		if !c.over && w.engine != nil && w.engine.Abort(w.time(s.now), &c.work) {
			s.reschedule(w)
		}
		c.end(gauge.Unanswered)
	})
}

func (c *canary) end(verdict gauge.Verdict) {
	if s := c.view.simulation; !c.over {
		c.over = true
		c.view.Answered(s.clock(), 0, gauge.Canary{Verdict: verdict})
		c.view.upkeepBy(s.now)
	}
}

// watch runs the monitor's health checks, from the next that is due until the engine passes
// one. Those of a sound engine would change nothing, and are left out. The routers' checks are in step.
func (s *simulation) watch(w *worker) {
	if !w.checking {
		const period = monitor.CheckIntervals * monitor.DefaultInterval
		w.checking = true
		s.at(s.now.Truncate(period)+period, func() {
			w.checks.Begin()
			s.awaitCheck(w, 0)
		})
	}
}

// awaitCheck looks at a health check that was sent so long ago.
func (s *simulation) awaitCheck(w *worker, waited time.Duration) {
	checks := &w.checks
	switch {
	case w.engine == nil && !w.closed: // It has left.
		return
	case w.closed:
		checks.End(gauge.Closed, errRefused.Error())
	case w.answersChecks():
		checks.End(gauge.NoFault, "")
		checks.Restarts, checks.Suspended = w.restarts, w.suspended
	case waited >= monitor.CheckTimeout:
		checks.End(gauge.Unresponsive, errStalled.Error())
	default:
		if waited > 0 {
			checks.Waited()
		}
		wait := min(monitor.MaxSilence, monitor.CheckTimeout-waited)
		s.after(wait, func() { s.awaitCheck(w, waited+wait) })
		s.reportHealth(w)
		return
	}
	s.reportHealth(w)
	w.checking = false
	if w.closed || !w.answersChecks() || w.suspended != "" {
		s.watch(w)
	}
}

func (s *simulation) reportHealth(w *worker) {
	for _, v := range w.views {
		v.Report(s.clock(), w.checks.Found())
		v.upkeepBy(s.now)
	}
}
