package route

import (
	"slices"
	"time"
)

// firstShare is the part of its full share with which a slow start begins.
const firstShare = 0.1

// A Standing says which requests a worker may be given. The zero value is none.
type Standing struct {
	Routable bool
	// Standby makes a worker that is not Routable so for any request that has
	// no other choice but workers that it avoids.
	Standby bool
	// Silent has every request avoid the worker, as if Request.Avoid named it.
	Silent bool
	// Out says why a worker is not Routable. It is the zero value for one that is.
	Out Bar
}

// SetRoutable says whether the worker may be given new requests.
func (w *Worker) SetRoutable(routable bool) { w.SetStanding(Standing{Routable: routable}) }

// SetStanding is SetRoutable with more to choose from.
func (w *Worker) SetStanding(standing Standing) {
	w.router.mu.Lock()
	defer w.router.serveAndUnlock()
	if !w.removed && w.standing != standing {
		w.standing = standing
		w.stalePools()
	}
}

// A slowStart raises a worker's share of the requests evenly. It counts the
// requests sent and not those in flight, because a worker that is empty, or
// that fails at once, looks the best to every policy.
type slowStart struct {
	since, seconds float64
	first          float64 // The part of its full share with which it begins.
	allowance      float64 // Requests that the worker may be sent now.
	end            timer   // Runs for as long as the slow start does.
}

// StartSlowly limits the worker to a share of the requests that grows to the full one over d.
func (w *Worker) StartSlowly(now time.Time, d time.Duration) { w.HoldBack(now, 0, d) }

// HoldBack is StartSlowly from a given part of the full share, or from the least.
func (w *Worker) HoldBack(now time.Time, part float64, d time.Duration) {
	r := w.router
	r.lock(now)
	defer r.mu.Unlock()
	if w.removed {
		return
	}
	s := &w.slowStart
	if !w.startsSlowly() {
		s.allowance, s.end.fire = 1, w.stalePools
		w.stalePools()
	}
	s.since, s.seconds, s.first = r.now, d.Seconds(), max(part, firstShare)
	r.timers.set(&s.end, r.now+s.seconds)
}

func (w *Worker) startsSlowly() bool { return w.slowStart.end.place != 0 }

// send reserves what pick has chosen.
func (r *Router) send(c *choice, t *target) *Reservation {
	c.bookSlowStarts(t)
	if c.decoder != nil {
		return r.reservePair(c, t, c.decoder)
	}
	return r.reserve(c, t, Whole)
}

// bookSlowStarts counts a request that goes to t.
func (c *choice) bookSlowStarts(t *target) {
	r := c.router
	for _, w := range c.pool.starting {
		s := &w.slowStart
		share := s.first + (1-s.first)*(r.now-s.since)/s.seconds
		if w == t.worker || c.decoder != nil && w == c.decoder.worker {
			s.allowance = max(s.allowance-1, 0)
		}
		s.allowance = min(s.allowance+share*float64(len(w.ranks))/float64(len(c.pool.targets)), 2)
	}
}

func (req *Request) trusts(t *target) bool {
	return !t.silent() && !slices.Contains(req.Avoid, t.worker.id)
}

// narrow leaves out the candidates that the request had better not go to, the
// worst kind first, for as long as another is left.
func (c *choice) narrow() {
	p := c.pool
	avoid := c.req.Avoid // The latest failure says the most.
	if last := len(avoid) - 1; last >= 0 {
		c.without(func(t *target) bool { return t.worker.id == avoid[last] })
	}
	if p.silent {
		c.without(func(t *target) bool { return t.worker.standing.Silent || t.avoided && !t.worker.standing.Routable })
	}
	for _, id := range slices.Backward(avoid) {
		c.without(func(t *target) bool { return t.worker.id == id })
	}
	if p.silent { // A rank that is late may only be busy, so it is better than one that has failed the request.
		c.without(func(t *target) bool { return t.avoided })
	}
	// A backlog means that the others cannot keep up.
	if len(p.starting) > 0 && p.waiting <= len(p.targets) {
		c.without(func(t *target) bool { return t.worker.startsSlowly() && t.worker.slowStart.allowance < 1 })
	}
	if p.cordoned {
		c.without(c.spares)
	}
}

func (c *choice) without(unwanted func(*target) bool) {
	if slices.ContainsFunc(c.targets, func(t *target) bool { return !unwanted(t) }) {
		c.wanted = slices.DeleteFunc(append(c.wanted[:0], c.targets...), unwanted)
		c.targets = c.wanted
	}
}
