package route

import (
	"cmp"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/route/speed"
)

// An engine treats the blocks of a conversation between two turns as free space. With too many
// conversations, each turn evicts another's history, and all are slow. So while caches thrash, a
// request that would bring a history to a worker is held until one has room for it.

// DefaultMaxHold is a router's MaxHold. Shorter ones gain much less, and Node's HTTP client gives up after five minutes.
const DefaultMaxHold = 4 * time.Minute

// Held requests get a fresh look every holdTickSeconds.
const holdTickSeconds = 0.1

// holding is the queue's state for held requests. They are in no lane, so they
// book no worker's time and take no place in a short queue. None is ever refused.
type holding struct {
	held     lane // It has no key, and is not among the lanes.
	lookedAt float64
}

// holds reports whether the surveyed request, which came at the given time, should be
// held. If not, it may leave out the candidates that have no room for it.
func (c *choice) holds(arrived float64, wasHeld bool) bool {
	r, req := c.router, c.req
	c.waited = r.now - arrived
	if r.now >= c.holder.space.conversations.thrashUntil || r.mustRelease(arrived) || !c.mayHold() {
		return false
	}
	if !wasHeld && c.pool.overloaded() { // It had better be refused now than served far too late.
		return false
	}
	c.roomy = slices.DeleteFunc(append(c.roomy[:0], c.targets...), func(t *target) bool { return !t.hasRoom(req) })
	if len(c.roomy) > 0 && len(c.roomy) < len(c.targets) {
		c.targets = c.roomy
		c.assess()
	}
	return len(c.roomy) == 0
}

// mayHold reports whether the surveyed request may ever be held. A TTFT that the operator chose rules it out.
func (c *choice) mayHold() bool {
	o, req := c.objective(), c.req
	return c.router.policy.queues && (!o.StrictTTFT || o.TTFT <= 0) &&
		!req.Light && !req.Resumed && req.Pin == "" && req.Only == nil
}

// mustRelease reports whether a request that came at the given time may be held no longer.
// Once half of MaxQueue is taken none may, so holding never fills the queue.
func (r *Router) mustRelease(arrived float64) bool {
	return r.now >= arrived+r.config.MaxHold.Seconds() || 2*r.queue.all() > r.maxQueue()
}

// hasRoom reports whether the target should take the surveyed request while caches thrash.
func (t *target) hasRoom(req *Request) bool {
	tokens, seconds := float64(t.prompt.Tokens), &t.speed.Seconds
	adds := tokens - t.saving() // A history that is fetched takes room as one that is computed does.
	return adds <= max(tokens/2, t.capacity/smallShare) ||
		// Most of each step is its fixed cost, so the engine has time to spare.
		t.context*seconds[speed.PerStepContext] <= seconds[speed.PerStep] ||
		t.activeTokens(req)+adds <= t.capacity
}

// StopHolding lets all held requests go, and holds no more.
func (r *Router) StopHolding() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.config.MaxHold = 0
}

// all counts the requests that wait, held or not.
func (q *queue) all() int { return q.length + len(q.held.waiters) }

// hold takes a waiter out of its lane.
func (q *queue) hold(w *Waiter) {
	q.remove(w)
	i, _ := slices.BinarySearchFunc(q.held.waiters, w.due, func(other *Waiter, due float64) int {
		return cmp.Or(cmp.Compare(other.due, due), -1)
	})
	w.lane, w.wasHeld, q.held.waiters = &q.held, true, slices.Insert(q.held.waiters, i, w)
}

// releaseHeld puts the held requests that may go back in their places in the lanes. Those that could
// still be held go a few at a time, as the first may take the room, and a rush would look like overload.
func (r *Router) releaseHeld() {
	q := &r.queue
	if len(q.held.waiters) == 0 || r.now < q.lookedAt+holdTickSeconds && 2*q.all() <= r.maxQueue() {
		return
	}
	q.lookedAt = r.now
	looks, released := map[*pool]int{}, q.released()
	for _, w := range slices.Clone(q.held.waiters) {
		p := r.pools[w.req.Model]
		if p == nil {
			q.finish(w, nil, ErrNoWorker)
			continue
		}
		p.refresh()
		if !r.mustRelease(w.arrived) && len(p.targets) > 0 {
			if released[p] >= len(p.targets) || looks[p] >= p.lookAhead() {
				continue
			}
			looks[p]++
			if c, err := r.survey(w.req); err == nil && c.holds(w.arrived, true) {
				continue
			}
		}
		released[p]++
		q.remove(w)
		key := r.laneFor(p, w.req)
		key.yields = false // It did not when it came.
		q.push(w, key)
	}
}

// released counts each pool's waiters that were held and are now in a lane.
func (q *queue) released() map[*pool]int {
	counts := map[*pool]int{}
	for _, l := range q.lanes {
		for _, w := range l.waiters {
			if w.wasHeld {
				counts[l.pool]++
			}
		}
	}
	return counts
}
