package replica

import (
	"errors"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/route"
)

// Routers that each got a request at the same moment would all choose the same
// idle worker. So a request enters its own router's queue only when its
// announcement comes back from the bus. Every router then sees all requests in
// about the same order, and works out the same choices.
//
// A request goes ahead after maxHold. The bus is then slow or down, so those of
// the next holdPause are announced and go ahead at once.
const maxHold, holdPause = 10 * time.Millisecond, time.Second

// holding is the requests that await their announcements.
type holding struct {
	held        []*Waiter // The oldest first.
	pausedUntil time.Time
}

// A Waiter is a request that is held for the bus, or is in the router's queue.
type Waiter struct {
	replica  *Replica
	req      route.Request
	ready    func(*route.Reservation, error)
	deadline time.Time
	queued   *route.Waiter // Guarded by the Replica's lock.
}

// Hold announces a request, and later submits it to the router. From then on it
// is as if the router's Submit had returned a Waiter, except that ready must not
// call the Replica. Call Tick after it.
//
// Hold returns nil if there is nothing to gain, or if the others could not work
// out the choice, as for a retry or an allow-list. The caller then submits the
// request itself, and the others hear of it once it has a worker.
func (r *Replica) Hold(now time.Time, req *route.Request, ready func(*route.Reservation, error)) *Waiter {
	if !r.out.heard.Load() || !r.router.Queues() || req.Light || req.Pin != "" || req.Resumed || len(req.Avoid) > 0 || req.Only != nil {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	w := &Waiter{replica: r, req: *req, ready: ready, deadline: now.Add(maxHold)}
	r.out.announce(&w.req)
	if w.req.ID == 0 {
		return nil
	}
	r.held = append(r.held, w)
	if now.Before(r.pausedUntil) {
		r.admit(now, len(r.held)-1)
	}
	return w
}

func (w *Waiter) answer(res *route.Reservation, err error) {
	if err != nil {
		full, forLoad := errors.AsType[*route.QueueFullError](err)
		w.replica.out.Released(w.req.ID, route.Outcome{Shed: forLoad && full.Overloaded, Failed: !forLoad})
	}
	w.ready(res, err)
}

// Cancel is as for the router's Waiter.
func (w *Waiter) Cancel() bool {
	r := w.replica
	r.mu.Lock()
	defer r.mu.Unlock()
	if i := slices.Index(r.held, w); i >= 0 {
		r.held = slices.Delete(r.held, i, i+1)
	} else if w.queued == nil || !w.queued.Cancel() {
		return false
	}
	r.out.Released(w.req.ID, route.Outcome{})
	return true
}

// echo lets in the requests that one of the router's own messages announces.
func (r *Replica) echo(now time.Time, notes []note) {
	for i := range notes {
		if n := &notes[i]; n.kind == arrived {
			if held := slices.IndexFunc(r.held, func(w *Waiter) bool { return w.req.ID == n.id }); held >= 0 {
				r.admit(now, held)
			}
		}
	}
}

func (r *Replica) admit(now time.Time, held int) {
	w := r.held[held]
	r.held = slices.Delete(r.held, held, held+1)
	res, queued, err := r.router.Submit(now, &w.req, w.answer)
	w.queued = queued
	if queued == nil {
		w.answer(res, err)
	}
}

// Tick takes the place of the router's, and has the same contract.
func (r *Replica) Tick(now time.Time) (next time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for len(r.held) > 0 && !now.Before(r.held[0].deadline) {
		r.stats.Late++
		r.pausedUntil = now.Add(holdPause)
		r.admit(now, 0)
	}
	next = r.router.Tick(now)
	if len(r.held) > 0 && (next.IsZero() || r.held[0].deadline.Before(next)) {
		next = r.held[0].deadline
	}
	return next
}
