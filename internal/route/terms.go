package route

import (
	"cmp"
	"hash/crc32"
	"slices"
	"time"
)

// Terms change the figures of an Objective that are not nil, and make them strict.
type Terms struct{ TTFT, ITL *time.Duration }

// Waits reports whether the terms let a request wait however long it takes.
func (t Terms) Waits() bool { return t.TTFT != nil && *t.TTFT <= 0 }

// Rules give models and classes objectives of their own. Each is by name. A request has its
// class's terms, then those of its model, then those of that model's base, and then Config.Objective.
type Rules struct{ Models, Classes map[string]Terms }

// SetRules replaces the rules. The router keeps the maps, which must not change.
func (r *Router) SetRules(rules Rules) {
	r.mu.Lock()
	defer r.serveAndUnlock()
	r.rules, r.classes = rules, map[uint32]string{}
	for name := range rules.Classes {
		r.classes[ClassMark(name)] = name
	}
	for _, p := range r.poolList {
		p.gates[0].asked = asked{}
	}
}

// ClassMark returns the number of 22 bits by which routers name a class to each other. It is 0 for no class.
func ClassMark(name string) uint32 {
	if name == "" {
		return 0
	}
	return 1 + crc32.ChecksumIEEE([]byte(name))%(1<<22-1)
}

func (r *Router) hasRules() bool { return len(r.rules.Models)+len(r.rules.Classes) > 0 }

func (o Objective) with(terms Terms) Objective {
	if terms.TTFT != nil {
		o.TTFT, o.StrictTTFT = *terms.TTFT, true
	}
	if terms.ITL != nil {
		o.ITL, o.StrictITL = *terms.ITL, true
	}
	return o
}

// or fills in the figures that are 0.
func (o Objective) or(other Objective) Objective {
	o.TTFT, o.ITL = cmp.Or(max(o.TTFT, 0), other.TTFT), cmp.Or(max(o.ITL, 0), other.ITL)
	return o
}

// apply returns an objective as the rules change it for a request to some workers.
func (r *Router) apply(o Objective, p *pool, req *Request) Objective {
	if !r.hasRules() {
		return o
	}
	return o.with(r.rules.Models[p.workers[0].config.Space.Model]).with(r.rules.Models[req.Model]).with(r.rules.Classes[req.Class])
}

// objective returns what the surveyed request should get.
func (c *choice) objective() Objective {
	return c.router.apply(c.router.config.Objective, c.pool, c.req)
}

// aim is objective for weighing one kind of delay against another, so it has both figures even where none is enforced.
func (c *choice) aim() Objective {
	o := c.router.config.SplitObjective
	return c.router.apply(o, c.pool, c.req).or(o)
}

// yields reports whether a request takes only what others leave: its class waits, and its priority is below the usual.
func (r *Router) yields(req *Request) bool {
	if req.Class == "" || req.Priority >= 0 || req.Resumed || req.Light || req.Pin != "" {
		return false
	}
	return r.rules.Classes[req.Class].Waits()
}

// askedSeconds is the least time for which a request's objective binds its workers. The most is twice that.
const askedSeconds = 60

// asked holds the objectives of a gate's recent requests, but for those that yield.
type asked struct {
	young, old []Objective
	youngSince float64
}

func (a *asked) age(now float64) {
	if elapsed := now - a.youngSince; elapsed > 2*askedSeconds {
		*a = asked{youngSince: now}
	} else if elapsed > askedSeconds {
		*a = asked{old: a.young, youngSince: a.youngSince + askedSeconds}
	}
}

func (a *asked) any() bool { return len(a.young)+len(a.old) > 0 }

// noteObjective takes in the surveyed request's.
func (c *choice) noteObjective() {
	if r := c.router; r.hasRules() && !c.req.Light && !r.yields(c.req) {
		a, o := &c.pool.gates[0].asked, c.objective()
		if a.age(r.now); !slices.Contains(a.young, o) {
			a.young = append(a.young, o)
		}
	}
}

// tightest returns the objective that a gate's workers keep to: of each figure, the
// least that their recent requests have asked for. One that the operator chose beats a default.
func (r *Router) tightest(g *gate) (o Objective) {
	if !r.hasRules() {
		return r.config.Objective
	}
	a := &g.pools[0].gates[0].asked
	if a.age(r.now); !a.any() {
		return r.config.Objective.with(r.rules.Models[g.workers[0].config.Space.Model])
	}
	tighten := func(have *time.Duration, strict *bool, other time.Duration, otherStrict bool) {
		if *have <= 0 || other > 0 && (otherStrict && !*strict || otherStrict == *strict && other < *have) {
			*have, *strict = other, otherStrict
		}
	}
	for _, list := range [...][]Objective{a.old, a.young} {
		for _, other := range list {
			tighten(&o.TTFT, &o.StrictTTFT, other.TTFT, other.StrictTTFT)
			tighten(&o.ITL, &o.StrictITL, other.ITL, other.StrictITL)
		}
	}
	return o
}

// objective returns what the worker keeps to.
func (w *Worker) objective() *Objective {
	if w.gate == nil || !w.router.hasRules() {
		return &w.router.config.Objective
	}
	return &w.gate.objective
}

// patience returns how many times as long as the gate allows a request with this objective may wait, or 0 if it is never refused.
func (g *gate) patience(o Objective) float64 {
	switch {
	case o.TTFT <= 0:
		return 0
	case g.objective.StrictTTFT && !o.StrictTTFT: // Another's choice must not make a default refuse sooner.
		o.TTFT = max(o.TTFT, SureBacklog)
	}
	return max(o.TTFT.Seconds()/g.allowed, 1)
}
