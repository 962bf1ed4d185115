package route

import (
	"math"
	"slices"
)

const (
	// In overload the queue holds what will be sent in queueShare of the time allowed,
	// or up to maxQueueShare if requests come in waves and it runs empty between them.
	queueShare, maxQueueShare = 0.25, 0.85
	// A request that has waited for promptSeconds is refused only once it is too late for the objective,
	// and only while there have been promptPerLate refusals within that time for each one after it.
	promptSeconds, promptPerLate = 0.4, 10
	// The queue has stalled when nothing was sent for that long, and for stallTurns times as long as usual.
	stallTurns = 3
)

// shedding is what a gate needs to choose whom to refuse.
type shedding struct {
	recent  float64 // Requests sent in about the last 2×allowed seconds.
	queued  float64 // The share of that time in which any waited.
	counted float64 // All requests sent, as of the last review.
	sentAt  float64 // When the latest was.
	// No request that had come by keptUntil is refused. Any other that had come by resumedAt may be, whatever its wait.
	keptUntil, resumedAt float64
	prompt, late         int     // The overload's refusals within promptSeconds, and after.
	lastShed             laneKey // Of the latest waiter that was refused.
}

// followPace learns how fast the queue moves.
func (g *gate) followPace(elapsed float64, waiting bool) {
	memory := 2 * g.allowed
	kept := math.Exp(-elapsed / memory)
	g.recent, g.queued, g.counted = (g.recent+g.sent.requests-g.counted)*kept, g.queued*kept, g.sent.requests
	if waiting {
		g.queued += min(elapsed, 2*reviewSeconds) / memory // After a longer gap, nothing waited.
	}
}

// queueLimit returns how many requests may wait while the gate refuses.
func (g *gate) queueLimit() int {
	share := min(queueShare+1.5*max(1-g.queued, 0), maxQueueShare)
	return max(int(share*g.recent/2/max(g.queued, 0.5)), g.targets)
}

// shed refuses waiters until the queue is short enough for each of the pool's gates. Newcomer may be nil.
func (r *Router) shed(p *pool, newcomer *Waiter) {
	for _, g := range p.gates {
		if g.sheds() {
			r.shedAt(g, newcomer)
		}
	}
}

func (g *gate) sheds() bool { return g.overloaded && !g.paused }

func (r *Router) shedAt(g *gate, newcomer *Waiter) {
	q := &r.queue
	young := func(w *Waiter) bool { return r.now-w.arrived < promptSeconds }
	tooLate := func(w *Waiter) bool {
		allowed := g.allowed * g.patience(w.lane.objective)
		return r.now-w.arrived > max(allowed-w.work, allowed/2)-allowed/8
	}
	mayGo := func(w *Waiter) bool {
		late := w.arrived <= g.since || g.prompt >= promptPerLate*(g.late+1) && (tooLate(w) || w.arrived <= g.resumedAt)
		return !w.wasHeld && w.arrived > g.keptUntil && (young(w) || late)
	}
	// When workers come free in waves, only the latest arrivals are worth keeping for the next.
	stalled := r.now-g.sentAt > max(promptSeconds, stallTurns*2*g.allowed/g.recent)
	for limit := g.queueLimit(); ; {
		l := q.worstLane(newcomer, func(l *lane) bool {
			if !g.covers(l.pool) || l.priority == resumedPriority {
				return false
			}
			// Requests that may wait longer than the gate allows have a longer queue.
			patience := g.patience(l.objective)
			return (patience == 1 || patience > 1 && float64(q.ahead(g, l)) > patience*float64(limit)) && slices.ContainsFunc(l.waiters, mayGo)
		})
		if l == nil {
			return
		}
		// One that is too late for the objective loses least. Otherwise it is the last in line.
		var victim *Waiter
		over := q.ahead(g, l) > limit
		for _, w := range l.waiters {
			if !mayGo(w) {
				continue
			}
			if over {
				victim = w
			}
			if over && tooLate(w) || stalled && r.now-w.arrived > promptSeconds/2 {
				victim = w
				break
			}
		}
		if victim == nil {
			return
		}
		g.lastShed = l.laneKey
		if young(victim) {
			g.prompt++
		} else {
			g.late++
		}
		q.finish(victim, nil, r.refuse(l.pool, victim.req, victim.work))
	}
}

// ahead counts the gate's waiters that will be sent no later than the last of a lane.
func (q *queue) ahead(g *gate, last *lane) (n int) {
	for _, l := range q.lanes {
		switch {
		case !g.covers(l.pool):
		case l.priority > last.priority:
			n += len(l.waiters)
		case l.priority == last.priority:
			n += min(len(l.waiters), len(last.waiters))
		}
	}
	return n
}

// rejectsAtOnce reports whether the surveyed request is refused with no wait.
func (r *Router) rejectsAtOnce(key laneKey, t *target) bool {
	return slices.ContainsFunc(key.pool.gates, func(g *gate) bool {
		// It would miss the objective, make others miss it, and has no claim by priority or tenant.
		rejects := g.sheds() && key == g.lastShed && t.prefillSeconds() > max(key.objective.TTFT.Seconds(), g.objective.TTFT.Seconds(), 2*g.work) && (key.objective.StrictTTFT || !g.objective.StrictTTFT)
		if rejects {
			g.prompt++
		}
		return rejects
	})
}

// refuse turns away a request of so many seconds of prefill because of overload.
func (r *Router) refuse(p *pool, req *Request, work float64) error {
	r.turnAway(p, req, work)
	for _, g := range p.gates {
		req.countLocal(&g.refused)
	}
	return &QueueFullError{Overloaded: true, RetryAfter: r.retryAfter()}
}

// turnAway counts a refusal. Another router's request counts when that router says what became of it.
func (r *Router) turnAway(p *pool, req *Request, work float64) {
	if req.mirror == nil {
		r.queue.refused++
		r.noteRefusal(req)
		p.lose(work)
	}
}

// saturated reports whether first tokens are late on a target in overload. For an
// engine that reports no load, that is the only sign that it is full.
func (t *target) saturated() bool {
	r := t.worker.router
	return t.tight && len(t.prefilling) > 1 && t.prefilling[0].stream &&
		r.now-t.prefilling[0].sentAt > queueShare*t.worker.objective().TTFT.Seconds()
}
