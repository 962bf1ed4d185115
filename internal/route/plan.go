package route

import (
	"container/heap"
	"errors"
	"math"
	"slices"
)

// A pass over the queue books time for at most lookAhead waiters of a model, and
// for fewer when that would take more than passCosts evaluations of a target.
// Beyond those it looks only at waiters whose own target has become ready, and
// gives up after minLookAhead of them have chosen to wait on. Waiters whose
// Request.Only leaves them no free target count toward neither limit.
const lookAhead, minLookAhead, passCosts = 32, 4, 4096

// poolQueue is the queue's state for one pool.
type poolQueue struct {
	waiting    int
	restricted int  // Those of waiting that have a Request.Only.
	changed    bool // The pool's workers have changed since the last pass.
	// spare says that the look-ahead at plannedAt left a target idle. Another
	// idle one then interests only the waiters that want it, until the next tick.
	spare     bool
	plannedAt float64

	// yielding counts the waiters that yield, which get no further look before spareAgainAt.
	yielding     int
	spareAgainAt float64

	inPass, looksAhead bool
	budget             int // Waiters left to book time for; negative beyond the look-ahead.
}

// serve plans a target for each waiter at the front of the queue, in order, as
// if those before it had been sent. It sends the ones whose target is ready.
func (r *Router) serve() {
	r.releaseHeld()
	q := &r.queue
	for _, l := range q.lanes {
		if p := l.pool; !p.inPass {
			r.review(p)
			p.beginPass(r.now)
			q.pools = append(q.pools, p)
		}
		l.next, l.planned = 0, l.served
		if l.findNext() {
			q.order = append(q.order, l)
		}
	}
	heap.Init(&q.order)
	for len(q.order) > 0 {
		l := q.order[0]
		if l.findNext() {
			r.plan(l.waiters[l.next])
		}
		if l.findNext() {
			heap.Fix(&q.order, 0)
		} else {
			heap.Pop(&q.order)
		}
	}
	for _, p := range q.pools {
		p.inPass = false
		if p.looksAhead {
			p.plannedAt = r.now
			p.spare = slices.ContainsFunc(p.targets, func(t *target) bool {
				return t.planned == 0 && len(t.prefilling) == 0 && t.ready(p, 0)
			})
		}
	}
	for _, t := range q.touched {
		t.planned = 0
	}
	q.pools, q.touched = q.pools[:0], q.touched[:0]
	if len(q.blocked) > 0 {
		clear(q.blocked)
	}
	r.serveSpare()
}

// beginPass decides how far the pass looks for the pool.
func (p *pool) beginPass(now float64) {
	p.inPass, p.looksAhead = true, false
	ready := func(t *target) bool { return t.ready(p, 0) }
	switch {
	case len(p.targets) == 0 || p.changed && p.restricted > 0:
		p.budget = math.MaxInt // All that have lost their workers must be told.
	case p.spare && now-p.plannedAt < tickSeconds:
		p.budget = 0
	case slices.ContainsFunc(p.targets, ready) || p.restricted > 0 && slices.ContainsFunc(p.standby, ready):
		p.budget, p.looksAhead = p.lookAhead(), true
	default:
		p.budget, p.spare = -minLookAhead, false
	}
	p.changed = false
}

// lookAhead returns how many waiters one pass may weigh.
func (p *pool) lookAhead() int {
	return min(max(passCosts/max(len(p.targets), 1), minLookAhead), lookAhead)
}

// findNext moves next to a waiter that the pass should plan for, if there is one.
func (l *lane) findNext() bool {
	if l.pool.budget <= -minLookAhead {
		return false
	}
	for ; l.next < len(l.waiters); l.next++ {
		if w := l.waiters[l.next]; l.pool.budget > 0 || w.wants.planned == 0 && w.wants.ready(l.pool, w.work) {
			return true
		}
	}
	return false
}

// plan sends the next waiter of a lane to its best target, or books time there for it.
func (r *Router) plan(w *Waiter) {
	q, l := &r.queue, w.lane
	if w.restricted() && l.pool.looksAhead && r.blocked(w) {
		q.book(w)
		return
	}
	c, err := r.surveyAfter(w.req, w.promised)
	if errors.Is(err, ErrUnknownModel) {
		err = ErrNoWorker // It was known when the request came.
	}
	if err != nil {
		q.finish(w, nil, err)
		return
	}
	if c.holds(w.arrived, w.wasHeld) {
		q.hold(w)
		return
	}
	t := r.pick(c)
	w.wants.wanted--
	t.wanted++
	w.wants, w.work = t, t.prefillSeconds()
	l.planned += t.turnSeconds()
	if c.sends(t) {
		r.sendWaiter(c, t, w)
		return
	}
	w.promised = c.prefetch(t)
	l.pool.budget--
	q.book(w)
}

// turnSeconds returns what the surveyed request counts for in its lane. Even a prompt that is all cached takes a turn.
func (t *target) turnSeconds() float64 { return t.prefillSeconds() + t.latency() }

// sendWaiter sends the surveyed request, which leaves the queue.
func (r *Router) sendWaiter(c *choice, t *target, w *Waiter) {
	l := w.lane
	l.served += t.turnSeconds()
	*l.clock = max(*l.clock, l.served)
	res := r.send(c, t)
	res.Computes().queued, res.queued = r.now-w.arrived, r.now-w.arrived
	r.queue.finish(w, res, nil)
}

// book passes over a waiter, and counts its work against the target that it wants.
func (q *queue) book(w *Waiter) {
	t := w.wants
	w.lane.next++
	t.planned += max(w.work, 1e-9)
	if t.full() {
		t.planned += t.space.traffic.seconds / float64(t.slots)
	}
	q.touched = append(q.touched, t)
}

// A laneHeap has on top the lane whose next waiter should go first.
type laneHeap []*lane

func (h laneHeap) Len() int      { return len(h) }
func (h laneHeap) Swap(i, j int) { h[i], h[j] = h[j], h[i] }
func (h *laneHeap) Push(x any)   { *h = append(*h, x.(*lane)) }

func (h laneHeap) Less(i, j int) bool {
	a, b := h[i], h[j]
	if a.priority != b.priority {
		return a.priority > b.priority
	}
	return a.planned+a.waiters[a.next].work < b.planned+b.waiters[b.next].work
}

func (h *laneHeap) Pop() any {
	last := len(*h) - 1
	l := (*h)[last]
	*h = (*h)[:last]
	return l
}

// sends reports whether the surveyed request should go to t now.
func (c *choice) sends(t *target) bool {
	return t.planned == 0 && t.ready(c.pool, t.prefillSeconds()) && (c.decoder == nil || !c.decoder.full())
}

// ready reports whether it is time to send the target a prefill of so many seconds.
// Sent early, it could not be overtaken by shorter ones, and it might lengthen
// the step that gives another its first token. Sent late, it costs the engine a
// step with no prefill in it, which matters more the busier it is and the more requests wait.
func (t *target) ready(p *pool, seconds float64) bool {
	if t.full() {
		return false
	}
	if len(t.prefilling) == 0 || t.overdue {
		return !t.saturated()
	}
	elapsed, latency := t.worker.router.now-t.headSince, t.latency()
	backlog := float64(p.waiting) / float64(p.waiting+len(p.targets)+1)
	lead := max(t.lead(), latency*t.worker.router.weights.Backlog*backlog)
	// Those that the engine has yet to start would share their step with this prompt, and wait for it.
	unstarted := len(t.prefilling)
	if elapsed > latency {
		unstarted--
	}
	return t.work*t.prefillPace.Factor-elapsed <= lead && float64(unstarted)*seconds <= 2*lead
}

// lead returns how many seconds before its prompts are done the target is sent another, while none waits.
func (t *target) lead() float64 {
	return t.latency() * (1 + t.worker.router.weights.Lead*float64(t.inFlight))
}
