package route

import (
	"fmt"
	"slices"
	"unique"
)

// allowed returns the targets that the request's Only leaves it, in the list's
// order. They are valid until the next call.
func (c *choice) allowed() []*target {
	c.listed = c.listed[:0]
	c.list(func(s Standing) bool { return s.Routable })
	if !slices.ContainsFunc(c.listed, c.req.trusts) {
		c.list(func(s Standing) bool { return s.Standby })
	}
	for _, t := range c.listed {
		t.worker.listed = false
	}
	return c.listed
}

// list adds the ranks of the allowed workers of a standing, each worker once.
func (c *choice) list(wanted func(Standing) bool) {
	for _, id := range c.req.Only {
		if w := c.router.workers[id]; w != nil && !w.listed && wanted(w.standing) && w.serves(c.req.Model) {
			w.listed = true
			c.listed = append(c.listed, w.ranks...)
		}
	}
}

// A restriction is equal for requests that have the same candidates because of
// their Only. The zero value is that of a request without one.
type restriction unique.Handle[string]

func (req *Request) restriction() restriction {
	if req.Only == nil {
		return restriction{}
	}
	return restriction(unique.Make(fmt.Sprintf("%q%q%q", req.Model, req.Only, req.Avoid)))
}

func (w *Waiter) restricted() bool { return w.restriction != restriction{} }

// blocked reports whether a restricted waiter has candidates, and all are busy or
// booked. That then holds for the rest of the pass, and for all waiters like it.
func (r *Router) blocked(w *Waiter) bool {
	q, c := &r.queue, &r.choice
	if q.blocked[w.restriction] {
		return true
	}
	c.router, c.req, c.pool = r, w.req, w.lane.pool
	c.targets = c.allowed()
	c.narrow()
	if len(c.targets) == 0 || slices.ContainsFunc(c.targets, func(t *target) bool { return t.planned == 0 && t.ready(c.pool, 0) }) {
		return false
	}
	q.blocked[w.restriction] = true
	return true
}
