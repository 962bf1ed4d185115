package route

import (
	"cmp"
	"slices"
	"time"
)

// An Objective is what a request should get. With a TTFT of zero the router
// refuses nothing short of MaxQueue, and with an ITL of zero it lets replies slow down freely.
type Objective struct {
	// TTFT is the time to the first token, and ITL a reply's mean time between tokens.
	TTFT, ITL time.Duration
	// These say that the operator chose the figure. A default is kept only in an overload that is beyond doubt.
	StrictTTFT, StrictITL bool
}

// SureBacklog is how long a backlog must have grown, and by how much, before a
// router without StrictTTFT takes it for an overload.
const SureBacklog = 20 * time.Second

const (
	// reviewSeconds is the least time between two reviews of a gate.
	reviewSeconds = 0.05
	// Where a typical request takes long by itself, others may wait slowTurns times that.
	slowTurns = 4
	// strictSeconds takes the place of SureBacklog's time under StrictTTFT.
	strictSeconds = 2
	// Growth is measured against what chance gives a fleet that is just full.
	sureDeviations, strictDeviations = 3, 1.5
)

// A gate decides whether some workers are overloaded by the requests of some pools.
// It begins to refuse when their backlog keeps growing (backlog.go), chooses whom
// (shed.go), and stops when fresh demand fits (rounds.go).
type gate struct {
	pools   []*pool
	workers []*Worker

	// objective is the tightest of those that were asked for. Only a pool's first gate notes those.
	objective Objective
	asked     asked

	reviewedAt float64
	// targets counts those that are in demand. A typical request takes one of
	// them work seconds of prefill, and overhead seconds besides.
	targets        int
	work, overhead float64
	allowed        float64 // Seconds that a request may take to its first token.
	sent, lost     tally   // All that have ever gone to a worker, and left the queue unserved.
	history

	overloaded  bool
	since       float64 // When the overload began.
	lostEarlier float64 // The count of lost requests then.
	refused     uint64  // By this router, since then.
	shedding
	rounds
}

func (g *gate) covers(p *pool) bool { return slices.Contains(p.gates, g) }

// review brings the pool's targets, their limits and its gates up to date.
func (r *Router) review(p *pool) {
	p.refresh()
	if r.config.Objective == (Objective{}) && !r.hasRules() {
		return
	}
	for _, g := range p.gates {
		if elapsed := r.now - g.reviewedAt; elapsed >= reviewSeconds {
			g.reviewedAt = r.now
			r.reviewGate(g, elapsed)
		}
	}
}

func (r *Router) reviewGate(g *gate, elapsed float64) {
	g.objective = r.tightest(g)
	waiting, backlogged := g.survey()
	if g.objective.TTFT <= 0 {
		g.overloaded = false
		return
	}
	g.allowed = max(g.objective.TTFT.Seconds(), slowTurns*(g.work+g.overhead))
	g.followPace(elapsed, waiting)
	g.overloaded = g.overloaded && elapsed < pauseSeconds // Otherwise nothing has come or waited for that long.
	switch {
	case g.overloaded:
		r.followRounds(g, waiting || backlogged)
	case !waiting && !backlogged:
		g.forget()
	case g.record(r.now, func() reading { return r.measure(g) }) && g.grows(r.proof(g)):
		r.beginOverload(g)
	}
}

// survey sets the limits of the gate's targets, and sums up those in demand: the
// ones that requests wait for, or all if none waits. It reports whether any request
// waits in the router, and whether any does in an engine.
func (g *gate) survey() (waiting, backlogged bool) {
	wanted := func(p *pool) bool { return p.waiting > 0 }
	waiting = slices.ContainsFunc(g.pools, wanted)
	targets, work, overhead := 0, 0.0, 0.0
	for _, w := range g.workers {
		inDemand := (w.standing.Routable || w.standing.Standby && w.inFlight > 0) && (!waiting || slices.ContainsFunc(w.pools, wanted))
		tight := w.tight()
		for _, t := range w.ranks {
			t.tight = tight
			t.setSlots()
			if inDemand {
				targets, work, overhead = targets+1, work+t.space.traffic.work*t.prefillPace.Factor, overhead+t.overheadSeconds()
				backlogged = backlogged || t.backlogged()
			}
		}
	}
	g.targets = max(targets, 1)
	g.work, g.overhead = work/float64(g.targets), overhead/float64(g.targets)
	return waiting, backlogged
}

// proof returns the growth of the gate's backlog that shows an overload.
func (r *Router) proof(g *gate) growth {
	targets, sure := float64(g.targets), SureBacklog.Seconds()
	if g.objective.StrictTTFT {
		return growth{strictSeconds, targets * g.allowed / 2, strictDeviations, targets * sure}
	}
	return growth{sure, targets * max(sure, g.allowed), sureDeviations, targets * sure}
}

func (r *Router) beginOverload(g *gate) {
	g.overloaded, g.since, g.lostEarlier, g.refused = true, r.now, g.lost.requests, 0
	if !g.objective.StrictTTFT { // The backlog has grown for too long to tell its requests to come back.
		g.keptUntil = r.now
	}
	g.excess, g.prompt, g.late = 0, 0, 0
	g.forget()
	r.resume(g)
}

func (p *pool) overloaded() bool {
	return slices.ContainsFunc(p.gates, func(g *gate) bool { return g.overloaded })
}

// tight reports whether the worker has the tighter limits of an overload.
func (w *Worker) tight() bool {
	tight := func(g *gate) bool { return g.overloaded && !g.loose }
	return w.gate != nil && tight(w.gate) || len(w.pools) > 1 && slices.ContainsFunc(w.pools, func(p *pool) bool { return tight(p.gates[1]) })
}

// join follows another router that has refused a request for the pool, or this one would take the room that the other leaves free.
func (r *Router) join(p *pool) {
	if r.tightest(p.gates[0]).TTFT > 0 && !p.overloaded() {
		r.beginOverload(p.gates[len(p.gates)-1])
	}
	for _, g := range p.gates {
		// Routers may differ by a round on whether demand fits, and must not undo each other's pauses in turn.
		if g.paused && g.round != g.pausedIn {
			g.away++
		}
	}
}

// An Overload describes workers that are sent more than they can serve.
type Overload struct {
	// Model is the one whose weights the first of the Workers runs, or else one of its names.
	Model   string
	Workers []string
	Since   time.Time
	// Refused counts the requests that this router has turned away since.
	Refused uint64
}

// Overloads lists those that last now.
func (r *Router) Overloads(now time.Time) (all []Overload) {
	r.lock(now)
	defer r.mu.Unlock()
	for _, p := range r.poolList {
		if !p.overloaded() {
			continue
		}
		r.review(p)
		i := slices.IndexFunc(p.gates, func(g *gate) bool { return g.overloaded })
		if i < 0 || p.gates[i].pools[0] != p {
			continue
		}
		g := p.gates[i]
		first := g.workers[0].config
		o := Overload{Model: cmp.Or(first.Space.Model, first.Models[0]), Since: r.clock(g.since), Refused: g.refused}
		for _, w := range g.workers {
			o.Workers = append(o.Workers, w.id)
		}
		all = append(all, o)
	}
	return all
}
