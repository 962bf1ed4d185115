package route

import (
	"cmp"
	"math"
	"slices"
	"time"
)

const (
	// tickSeconds is the longest that a waiting request goes without a fresh look.
	tickSeconds = 0.02
	// resumedPriority is above any that a client can ask for.
	resumedPriority = math.MaxInt
)

// A Waiter is a request in the queue.
type Waiter struct {
	router      *Router
	req         *Request
	ready       func(*Reservation, error)
	lane        *lane // Nil once it has left the queue.
	arrived     float64
	due         float64 // Orders a lane.
	work        float64 // Seconds of prefill on the target that it wants.
	wants       *target
	restriction restriction
	wasHeld     bool
	promised    promise

	res *Reservation
	err error
}

// A lane holds the waiters of one tenant and class at one priority for one pool.
type lane struct {
	laneKey
	waiters []*Waiter // By due.
	// served counts the seconds of prefill sent from the lane. It starts at clock,
	// the most that any lane with the same workers and priority has reached.
	served float64
	clock  *float64

	next    int     // Scratch: the first waiter that this pass has not planned for.
	planned float64 // Scratch: served, with the work that this pass has planned.
}

type laneKey struct {
	pool          *pool
	tenant, class string
	priority      int
	// objective is its requests', and yields says that it is among the spareLanes.
	objective Objective
	yields    bool
}

// laneFor returns the key of the lane for a request.
func (r *Router) laneFor(p *pool, req *Request) laneKey {
	key := laneKey{p, req.Tenant, req.Class, req.Priority, r.apply(r.config.Objective, p, req), r.yields(req)}
	if req.Resumed {
		key.priority = resumedPriority
	}
	return key
}

// A queue holds requests until a worker is ready for them. Higher priorities go
// first, tenants of one priority share by weighted fair queueing, and one
// tenant's short prompts go before its long ones.
type queue struct {
	lanes           []*lane
	byKey           map[laneKey]*lane
	length          int
	waited, refused uint64
	holding
	yielding

	// Scratch for a pass.
	order   laneHeap
	pools   []*pool
	touched []*target
	blocked map[restriction]bool

	done []*Waiter // Those to call once the lock is free.
}

// Submit is Reserve, except that a policy with a queue may hold the request
// until a worker is ready for it. It then returns a Waiter, and later calls
// ready exactly once, unless the Waiter is cancelled. That call comes from
// inside some other method of the router, with no lock held, and must not block.
// Besides the errors of Reserve, either may report a *QueueFullError.
func (r *Router) Submit(now time.Time, req *Request, ready func(*Reservation, error)) (*Reservation, *Waiter, error) {
	r.lock(now)
	r.noteArrival(req)
	q := &r.queue
	c, err := r.survey(req)
	if err != nil {
		r.mu.Unlock()
		return nil, nil, err
	}
	c.arrive()
	p, mayWait := c.pool, !req.Light && req.Pin == ""
	r.review(p)
	key := r.laneFor(p, req)
	if key.yields {
		return r.await(r.submitSpare(c, key), ready)
	}
	held := c.holds(r.now, false)
	t := r.pick(c)
	if !req.Resumed && mayWait && r.rejectsAtOnce(key, t) {
		defer r.mu.Unlock()
		return nil, nil, r.refuse(p, req, t.prefillSeconds())
	}
	passesNobody := q.length == 0 || t.wanted == 0 && (p.waiting == 0 || p.spare)
	// In overload any policy needs the queue, since a request that an engine has can no longer be refused.
	queues := r.policy.queues || p.waiting > 0 || p.overloaded()
	if !queues || !mayWait || !held && passesNobody && c.sends(t) {
		defer r.mu.Unlock()
		return r.send(c, t), nil, nil
	}
	w := &Waiter{router: r, req: req, arrived: r.now, work: t.prefillSeconds(), wants: t, restriction: req.restriction()}
	w.due = r.now + r.weights.ShortFirst*t.longPart(w.work)
	q.push(w, key)
	if held {
		q.hold(w)
	} else if p.waiting <= len(p.targets) {
		w.promised = c.prefetch(t)
	}
	r.serve()
	r.shed(p, w)
	if q.length > r.maxQueue() {
		if victim := q.overflowVictim(w); !victim.req.Resumed {
			r.turnAway(victim.lane.pool, victim.req, victim.work)
			q.finish(victim, nil, &QueueFullError{RetryAfter: victim.lane.pool.drainTime(q.lanes)})
		}
	}
	return r.await(w, ready)
}

// await ends a Submit whose request has been in the queue, and frees the lock.
func (r *Router) await(w *Waiter, ready func(*Reservation, error)) (*Reservation, *Waiter, error) {
	if w.lane == nil {
		r.unlock()
		return w.res, nil, w.err
	}
	w.req.countLocal(&r.queue.waited)
	w.ready = ready
	r.unlock()
	return nil, w, nil
}

func (r *Router) maxQueue() int {
	return cmp.Or(r.config.MaxQueue, max(leastMaxQueue, maxQueuePerRank*r.ranks))
}

// Cancel takes the request out of the queue. It returns false when it is too
// late: ready has been called or is about to be.
func (w *Waiter) Cancel() bool {
	w.router.mu.Lock()
	defer w.router.mu.Unlock()
	if w.lane == nil {
		return false
	}
	if !w.wasHeld && !w.lane.yields {
		w.lane.pool.lose(w.work)
	}
	w.router.queue.remove(w)
	return true
}

// Tick sends on the waiting requests that time alone has made ready. It returns
// when to call it next, or the zero time when nothing waits. Call it also after
// a Submit that returned a Waiter.
func (r *Router) Tick(now time.Time) (next time.Time) {
	r.lock(now)
	defer r.unlock()
	r.serve()
	for _, p := range r.poolList {
		if p.waiting > 0 {
			r.shed(p, nil)
		}
	}
	if r.queue.all()+r.queue.spareLength == 0 {
		return time.Time{}
	}
	return r.clock(r.now + tickSeconds)
}

func (r *Router) serveAndUnlock() {
	r.serve()
	r.unlock()
}

// unlock frees the lock, and then tells the waiters that have left the queue.
func (r *Router) unlock() {
	done := r.queue.done
	r.queue.done = nil
	r.mu.Unlock()
	for _, w := range done {
		w.ready(w.res, w.err)
	}
}

// lanesOf returns the list that a lane belongs in.
func (q *queue) lanesOf(key laneKey) *[]*lane {
	if key.yields {
		return &q.spareLanes
	}
	return &q.lanes
}

// count adds a waiter to the counts of those in lanes, or takes one away.
func (q *queue) count(w *Waiter, l *lane, change int) {
	if l.yields {
		q.spareLength += change
		l.pool.yielding += change
		return
	}
	q.length += change
	l.pool.waiting += change
	w.wants.wanted += change
	if w.restricted() {
		l.pool.restricted += change
	}
}

func (q *queue) push(w *Waiter, key laneKey) {
	if w.req.mirror != nil {
		w.req.mirror.waiter = w
	}
	l, lanes := q.byKey[key], q.lanesOf(key)
	if l == nil {
		l = &lane{laneKey: key, clock: new(float64)}
		if i := slices.IndexFunc(*lanes, func(l *lane) bool { return l.pool.gates[0] == key.pool.gates[0] && l.priority == key.priority }); i >= 0 {
			l.clock, l.served = (*lanes)[i].clock, *(*lanes)[i].clock
		}
		q.byKey[key], *lanes = l, append(*lanes, l)
	}
	i, _ := slices.BinarySearchFunc(l.waiters, w.due, func(other *Waiter, due float64) int {
		return cmp.Or(cmp.Compare(other.due, due), -1)
	})
	w.lane, l.waiters = l, slices.Insert(l.waiters, i, w)
	q.count(w, l, 1)
}

func (q *queue) remove(w *Waiter) {
	l := w.lane
	i := slices.Index(l.waiters, w)
	w.lane, l.waiters = nil, slices.Delete(l.waiters, i, i+1)
	if l == &q.held {
		return
	}
	q.count(w, l, -1)
	if len(l.waiters) == 0 {
		delete(q.byKey, l.laneKey)
		lanes := q.lanesOf(l.laneKey)
		*lanes = remove(*lanes, l)
	}
}

// finish takes a waiter out of the queue with its answer.
func (q *queue) finish(w *Waiter, res *Reservation, err error) {
	q.remove(w)
	w.res, w.err = res, err
	if w.ready != nil { // Otherwise its Submit is still running, and returns the answer.
		q.done = append(q.done, w)
	}
}

// overflowVictim returns the waiter to turn away from a full queue: the
// newcomer, unless that would let a lower priority or one tenant keep it full.
func (q *queue) overflowVictim(newcomer *Waiter) *Waiter {
	if worst := q.worstLane(newcomer, func(*lane) bool { return true }); worst != newcomer.lane {
		return worst.waiters[len(worst.waiters)-1]
	}
	return newcomer
}

// worstLane returns the longest lane of the lowest priority among those that
// count, or nil. That of the newcomer, if there is one, loses a tie.
func (q *queue) worstLane(newcomer *Waiter, counts func(*lane) bool) (worst *lane) {
	if newcomer != nil && newcomer.lane != nil && newcomer.lane != &q.held && counts(newcomer.lane) {
		worst = newcomer.lane
	}
	for _, l := range q.lanes {
		if (worst == nil || l.priority < worst.priority || l.priority == worst.priority && len(l.waiters) > len(worst.waiters)) && counts(l) {
			worst = l
		}
	}
	return worst
}

// refile moves each waiter whose model has changed pools, and ends those whose model has none.
func (q *queue) refile(pools map[string]*pool) {
	var moved []*Waiter
	for _, l := range slices.Concat(q.lanes, q.spareLanes) {
		for _, w := range l.waiters {
			if pools[w.req.Model] != l.pool {
				moved = append(moved, w)
			}
		}
	}
	for _, w := range moved {
		key := w.lane.laneKey
		key.pool = pools[w.req.Model]
		if key.pool == nil {
			q.finish(w, nil, ErrNoWorker)
			continue
		}
		q.remove(w)
		q.push(w, key)
	}
}

// drainTime estimates how long the pool needs for the requests that wait for it in some lanes.
func (p *pool) drainTime(lanes []*lane) time.Duration {
	work := 0.0
	for _, l := range lanes {
		if l.pool == p {
			for _, w := range l.waiters {
				work += w.work
			}
		}
	}
	seconds := min(max(work/float64(max(len(p.targets), 1)), 1), 60)
	return time.Duration(seconds+0.5) * time.Second
}
