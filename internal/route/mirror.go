package route

import (
	"slices"
	"strings"
	"time"

	"github.com/stoker-llm/stoker/index"
)

// guessTTL is the seconds for which a guess at another router's choice stands
// unconfirmed. That router may look at its queue a whole tick after this one.
const guessTTL = 2.5 * tickSeconds

// An Observer is told of a router's own reservations, in order. It is called
// with the router locked, so it must be quick and must not call the router.
type Observer interface {
	// Reserved returns the id for the later calls, or 0 to have none.
	Reserved(req *Request, worker string, rank uint32, half Half) (id uint64)
	FirstToken(id uint64)
	// Released is given the OutputTokens of one choice, so a Mirror needs no Choices.
	Released(id uint64, outcome Outcome)
}

// Observe has the observer told of every later reservation that is not a mirror's.
func (r *Router) Observe(observer Observer) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.observer = observer
}

// Overhear has the prompt of each request that another router has had served
// sent to a channel, unless that is full.
func (r *Router) Overhear(prompts chan<- Prompt) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.overheard = prompts
}

// align orders a pool's workers as other routers do, whatever the order in which
// each heard of them, so that all settle a tie alike.
func (r *Router) align(p *pool) {
	if r.observer != nil {
		slices.SortFunc(p.workers, func(a, b *Worker) int { return strings.Compare(a.id, b.id) })
	}
}

// Unseen says that another router has placed a request which waited unknown to this one. Its
// queue comes into view as such requests are replaced, and that must not be taken for growth.
func (r *Router) Unseen() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, p := range r.poolList {
		for _, g := range p.gates {
			g.forget()
		}
	}
}

// Queues reports whether the policy may hold a request in the queue.
func (r *Router) Queues() bool { return r.policy.queues }

// A sharing ties a reservation to other routers.
type sharing struct {
	mirrored bool   // It is a Mirror's.
	sharedAs uint64 // The observer's id for it, or 0.
}

// announce is called for each new reservation.
func (res *Reservation) announce(req *Request) {
	r := res.Worker.router
	if m := req.mirror; m != nil {
		m.res, res.mirrored = res, true
		res.Worker.mirrored++
		r.timers.set(&m.guess, r.now+guessTTL)
	} else if r.observer != nil {
		res.sharedAs = r.observer.Reserved(req, res.Worker.id, res.Rank, res.half)
	}
}

func (res *Reservation) announceFirstToken() {
	if res.sharedAs != 0 {
		res.Worker.router.observer.FirstToken(res.sharedAs)
	}
}

func (res *Reservation) announceRelease(outcome Outcome) {
	if res.mirrored {
		res.Worker.mirrored--
		if outcome.Served && !res.light && res.half != DecodeHalf {
			select {
			case res.Worker.router.overheard <- res.prompt:
			default:
			}
		}
	} else if res.sharedAs != 0 {
		res.Worker.router.observer.Released(res.sharedAs, outcome)
	}
}

// mirrors counts the waiters that are other routers'.
func (q *queue) mirrors() (n int) {
	for _, l := range append(slices.Concat(q.lanes, q.spareLanes), &q.held) {
		for _, w := range l.waiters {
			if w.req.mirror != nil {
				n++
			}
		}
	}
	return n
}

// countLocal adds the request to a counter, unless it is another router's.
func (req *Request) countLocal(counter *uint64) {
	if req.mirror == nil {
		*counter++
	}
}

// A Mirror stands for another router's request, which this router treats as its
// own in all but sending it: as a place in the queue, as load that engines'
// reports then do not add again, as a prediction, and as a lesson in speed.
// Only one goroutine at a time may use it.
type Mirror struct {
	router            *Router
	req               Request
	submitted, placed bool

	// Guarded by the router's lock.
	waiter *Waiter
	res    *Reservation
	guess  timer // Runs while res is only a guess.
}

// Mirror returns a Mirror that counts for nothing yet.
func (r *Router) Mirror(req Request) *Mirror {
	m := &Mirror{router: r, req: req}
	m.req.mirror, m.guess.fire = m, m.withdraw
	if req.ClassMark != 0 {
		r.mu.Lock()
		defer r.mu.Unlock()
		m.req.Class = r.classes[req.ClassMark]
	}
	return m
}

// Submit puts the request through the queue and the policy, as its own router is
// doing at about this moment. The result is a guess at that router's choice,
// which keeps the next request off the same worker until Place confirms it.
func (m *Mirror) Submit(now time.Time) {
	m.submitted = true
	m.router.mu.Lock()
	m.router.unplaced[m] = struct{}{}
	m.router.mu.Unlock()
	// A request that fails here is left to Place.
	_, _, _ = m.router.Submit(now, &m.req, func(*Reservation, error) {})
}

// Place says where the request was sent, or one half of it. It reports whether that rank is routable
// here, and whether it had been guessed.
func (m *Mirror) Place(now time.Time, worker string, rank uint32, half Half) (placed, guessed bool) {
	r := m.router
	r.lock(now)
	defer r.serveAndUnlock()
	defer r.timers.stop(&m.guess)
	delete(r.unplaced, m)
	if m.res != nil && m.res.Worker.id == worker && m.res.Rank == rank && m.res.half == half {
		m.placed = true
		return true, true
	}
	m.withdraw()
	var promised promise
	if m.waiter != nil {
		promised = m.waiter.promised
	}
	w := r.workers[worker]
	c, err := r.surveyAfter(&m.req, promised)
	if err != nil || w == nil || !slices.Contains(c.able, w.rank(rank)) {
		return false, false
	}
	if !m.submitted && half != DecodeHalf {
		r.noteArrival(&m.req)
		c.arrive()
	}
	t := w.rank(rank)
	c.weigh(t) // It may be one that this router would have avoided.
	c.bookSlowStarts(t)
	r.reserve(c, t, half)
	m.placed = true
	return true, false
}

// withdraw takes the request out of the queue, or off its worker.
func (m *Mirror) withdraw() { m.end(Outcome{}) }

func (m *Mirror) end(outcome Outcome) {
	r := m.router
	r.timers.stop(&m.guess)
	if m.res != nil {
		m.res.release(outcome)
		m.res = nil
	} else if m.waiter != nil && m.waiter.lane != nil {
		r.queue.remove(m.waiter)
	}
}

// FirstToken marks the end of a placed request's prefill.
func (m *Mirror) FirstToken(now time.Time) { m.res.FirstToken(now) }

// MissedFirstToken is FirstToken for one that came at an unknown time, and so
// teaches nothing.
func (m *Mirror) MissedFirstToken(now time.Time) {
	m.router.lock(now)
	m.res.contended = true
	m.res.target.endPrefill(m.res)
	m.router.serveAndUnlock()
}

// Release ends the request, whether or not it was placed.
func (m *Mirror) Release(now time.Time, outcome Outcome) {
	m.router.lock(now)
	delete(m.router.unplaced, m)
	lost := !m.placed && !m.req.Light && !outcome.Served && !outcome.Failed && !m.router.yields(&m.req)
	outcome.Served = outcome.Served && m.placed
	if p := m.router.pools[m.req.Model]; p != nil && lost {
		work := p.gates[0].work
		if m.waiter != nil {
			work = m.waiter.work
		}
		p.lose(work)
		if outcome.Shed {
			m.router.noteRefusal(&m.req)
			m.router.join(p)
		}
	}
	if m.placed {
		m.res.noteAbandoned(outcome)
	}
	m.end(outcome)
	m.router.serveAndUnlock()
}

// Abandon is Release for a request that ended at an unknown time, and so teaches
// nothing. Its prediction stands if its prompt is thought to have been computed.
func (m *Mirror) Abandon(now time.Time) {
	m.router.lock(now)
	delete(m.router.unplaced, m)
	if res := m.res; res != nil && m.placed && !res.light && !res.prefilling {
		res.settlePrediction(true)
		res.ticket, res.states = index.Ticket{}, nil // So that they are not withdrawn.
	}
	m.withdraw()
	m.router.serveAndUnlock()
}
