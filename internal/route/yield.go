package route

import (
	"cmp"
	"slices"

	"github.com/stoker-llm/stoker/internal/route/speed"
)

// A request that yields takes only what others leave. It waits apart from them, so it is no backlog and
// starts no overload. It is sent only where the next request of any other kind would still be served well.
const (
	// Such requests may slow a worker to spareITLShare of the time that its objective allows between tokens.
	spareITLShare = 0.4
	// They may fill spareShare of its memory, and of its slots. An engine that has named no limit is taken to have assumedSlots.
	spareShare, assumedSlots = 0.75, 128
	// A worker is taken to spare leastDuty of its time for prefill, and owes at most mostRestSeconds for earlier prompts.
	leastDuty, mostRestSeconds = 0.1, 10
	// Their prompts may push out the histories of spareLoss of the other requests. So that they never starve, they can always have leastCache of the caches.
	spareLoss, leastCache = 0.01, 1.0 / 16
	// Unless the operator has set MaxQueue, spareQueues times its default may wait.
	spareQueues = 4
)

// UsableCache is the share of a fleet's caches that keeps histories. The rest goes to copies, replies and uneven filling.
const UsableCache = 0.7

// yielding is the queue's state for requests that yield.
type yielding struct {
	spareLanes  []*lane
	spareLength int
}

// A leeway is what a rank keeps about requests that yield.
type leeway struct {
	// restUntil is when it may next take one.
	restUntil float64
	// passedAt is when it first had room for one that waited for another's cache, since the last that it took. It is 0 if it has not.
	passedAt float64
}

func (t *target) leeway() *leeway { return &t.worker.leeways[t.source.Rank] }

// longestSpareStep returns the mean time between tokens to which they may slow the target.
func (t *target) longestSpareStep() float64 {
	itl := t.worker.objective().or(DefaultObjective).ITL
	return spareITLShare * max(itl.Seconds(), slowSteps*t.shortestStep())
}

// step returns the seconds of a decoding step, with so many more tokens to attend to.
func (t *target) step(more float64) float64 {
	return t.shortestStep() + t.speed.Seconds[speed.PerStepContext]*(t.context+t.foreignHeld+more)*t.decodePace.Factor
}

// oweRest is called as the target is sent the surveyed prompt. Replies stand still while it is computed,
// so the target must then decode for long enough to make that up before it takes a prompt that yields.
func (t *target) oweRest() {
	now, restUntil := t.worker.router.now, &t.leeway().restUntil
	duty := max(1-t.step(0)/t.longestSpareStep(), leastDuty)
	*restUntil = min(max(*restUntil, now), now+mostRestSeconds) + t.prefillSeconds()/duty
}

// sparesTime reports whether the target could start on a prompt that yields.
func (t *target) sparesTime(p *pool) bool {
	if !t.ready(p, 0) || t.wanted > 0 {
		return false
	}
	return !p.gates[0].asked.any() || len(t.prefilling) == 0 && (t.requests() == 0 || t.worker.router.now >= t.leeway().restUntil)
}

// sparesRoom reports whether the target could run a request that yields, with a prompt of so many tokens.
func (t *target) sparesRoom(tokens float64) bool {
	requests := float64(t.requests())
	memory := t.held + t.foreignHeld + tokens + (requests+1)*t.space.traffic.outputTokens
	return requests == 0 || requests+1 <= spareShare*float64(cmp.Or(t.slots, assumedSlots)) &&
		memory <= spareShare*t.capacity && t.step(tokens) <= t.longestSpareStep()
}

// sparesCache reports whether the pool's caches can take more prompts that yield, and still keep others' conversations between their turns.
func (p *pool) sparesCache() bool {
	f, capacity := &p.targets[0].space.conversations.footprint, 0.0
	f.advance(p.workers[0].router.now)
	from := f.horizon(spareLoss)
	if from == f.latest {
		return true
	}
	for _, t := range p.targets {
		capacity += t.cacheTokens()
	}
	return f.since(from) < UsableCache*capacity || f.sum(&f.yielded, from) < leastCache*capacity
}

// pickSpare returns the target for a surveyed request that yields, or nil if it has to wait.
func (c *choice) pickSpare() *target {
	r := c.router
	best := r.pick(c)
	// Like any request, it waits for the worker that has its prefix. But another that has been passed over for
	// as long as it needs to compute that prefix may do so, or a job with one preamble would keep to one worker.
	limit := 2 * best.turnSeconds()
	c.roomy = slices.DeleteFunc(append(c.roomy[:0], c.targets...), func(t *target) bool {
		if !t.sparesTime(c.pool) || !t.sparesRoom(float64(t.prompt.Tokens)) {
			return true
		}
		excess, l := t.prefillSeconds()-limit*t.prefillPace.Factor/best.prefillPace.Factor, t.leeway()
		if excess > 0 && l.passedAt == 0 {
			l.passedAt = r.now
		}
		return excess > r.now-l.passedAt
	})
	if len(c.roomy) == 0 {
		return nil
	}
	if !slices.Contains(c.roomy, best) {
		c.targets = c.roomy
		c.assess()
		best = r.pick(c)
	}
	if d := c.decoder; d != nil && !d.sparesRoom(float64(d.prompt.Tokens)) {
		return nil
	}
	best.leeway().passedAt = 0
	return best
}

// serveSpare sends the requests that yield to any targets that can take them.
func (r *Router) serveSpare() {
	if r.queue.spareLength == 0 {
		return
	}
	for _, p := range r.poolList {
		for p.yielding > 0 && r.now >= p.spareAgainAt && r.spares(p) {
			if len(p.targets) > 0 && !p.sparesCache() || !r.sendSpare(p) {
				p.spareAgainAt = r.now + tickSeconds
			}
		}
	}
}

// spares reports whether the pool may have an answer for a request that yields.
func (r *Router) spares(p *pool) bool {
	r.review(p)
	return len(p.targets) == 0 || p.waiting <= len(p.targets) && slices.ContainsFunc(p.targets, func(t *target) bool { return t.sparesTime(p) && t.sparesRoom(0) })
}

// sendSpare takes one of the pool's first few such waiters out of the queue if it can, and reports whether it did. Their lanes take turns as the others' do.
func (r *Router) sendSpare(p *pool) bool {
	q, looks := &r.queue, 0
	lanes := slices.DeleteFunc(slices.Clone(q.spareLanes), func(l *lane) bool { return l.pool != p })
	slices.SortStableFunc(lanes, func(a, b *lane) int {
		return cmp.Or(cmp.Compare(b.priority, a.priority), cmp.Compare(a.served, b.served))
	})
	for _, l := range lanes {
		for _, w := range l.waiters {
			if looks++; looks > p.lookAhead() {
				return false
			}
			c, err := r.survey(w.req)
			if err != nil {
				q.finish(w, nil, err)
				return true
			}
			if t := c.pickSpare(); t != nil {
				r.sendWaiter(c, t, w)
				return true
			}
		}
	}
	return false
}

// submitSpare is the rest of Submit for a surveyed request that yields. Such requests have a MaxQueue of their own.
func (r *Router) submitSpare(c *choice, key laneKey) *Waiter {
	q := &r.queue
	w := &Waiter{router: r, req: c.req, arrived: r.now, due: r.now, work: c.holder.prefillSeconds(), wants: c.holder}
	q.push(w, key)
	r.serve()
	if q.spareLength > cmp.Or(r.config.MaxQueue, spareQueues*r.maxQueue()) {
		worst := slices.MaxFunc(q.spareLanes, func(a, b *lane) int {
			return cmp.Or(cmp.Compare(b.priority, a.priority), cmp.Compare(len(a.waiters), len(b.waiters)))
		})
		victim := worst.waiters[len(worst.waiters)-1]
		victim.req.countLocal(&q.refused)
		q.finish(victim, nil, &QueueFullError{RetryAfter: worst.pool.drainTime(q.spareLanes)})
	}
	return w
}
