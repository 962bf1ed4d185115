package route

import "time"

// Usable returns the workers of a model that are routable, and those that are on standby.
func (r *Router) Usable(model string) (routable, standby []*Worker) {
	r.mu.Lock()
	defer r.mu.Unlock()
	p := r.pools[model]
	if p == nil {
		return nil, nil
	}
	routable = make([]*Worker, 0, len(p.workers))
	for _, w := range p.workers {
		if w.standing.Routable {
			routable = append(routable, w)
		} else if w.standing.Standby {
			standby = append(standby, w)
		}
	}
	return routable, standby
}

// Divert releases the reservation of a request that has turned out to be on another worker, and returns one
// there, or nil if that worker could not have had it. Its start was not seen, so the caller
// gives the new one no FirstToken and no Progress, and it then teaches no router any speed.
func (res *Reservation) Divert(now time.Time, req *Request, worker string) *Reservation {
	r := res.Worker.router
	r.lock(now)
	defer r.serveAndUnlock()
	res.release(Outcome{Failed: true})
	there := *req
	there.Pin, there.PinRank, there.Only, there.Stream, there.ID = worker, nil, nil, false, 0
	c, err := r.survey(&there)
	w := r.workers[worker]
	if err != nil || w == nil {
		return nil
	}
	t := w.rank(res.Rank) // The request still names that rank.
	if t == nil {
		t = w.ranks[0]
	}
	c.weigh(t)
	next := r.reserve(c, t, Whole)
	// Events may show the request's own blocks by now. Before it came, the worker held no more than the best of the others.
	most := res.ElsewhereTokens
	next.ConfirmedTokens, next.HeldTokens, next.FetchedTokens = min(next.ConfirmedTokens, most), min(next.HeldTokens, most), 0
	next.PredictedTokens, next.ElsewhereTokens = min(next.PredictedTokens, most), max(res.HeldTokens, most)
	next.Barred = Barred{}
	return next
}
