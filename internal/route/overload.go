package route

import (
	"math"
	"time"

	"github.com/stoker-llm/stoker/internal/route/speed"
)

// An Objective is what a request should get. With a TTFT of zero the router
// refuses nothing short of MaxQueue, and with an ITL of zero it lets replies slow down freely.
type Objective struct {
	// TTFT is the time to the first token, and ITL a reply's mean time between tokens.
	TTFT, ITL time.Duration
}

const (
	// reviewSeconds is the least time between two reviews of a pool.
	reviewSeconds = 0.05
	// Where a typical request takes long by itself, others may wait slowTurns times that.
	slowTurns = 4
	// minBacklog is the backlog for each target that is never too much.
	minBacklog = 4
	// A backlog is an overload once the pool's requests have grown by growthShare beyond the first burst.
	growthShare = 0.125
	// In overload the queue holds what will be sent in queueShare of the time allowed,
	// or up to maxQueueShare if requests come in waves and it runs empty between them.
	queueShare, maxQueueShare = 0.25, 0.85
	// Overload ends after overloadCooldown times the time allowed with no refusal.
	overloadCooldown = 5
)

// pressure tells a pool's overload from a burst, and from a fixed number of
// clients that each wait for an answer. All three make a backlog, but only in
// overload does it go on growing.
type pressure struct {
	reviewedAt float64
	allowed    float64 // Seconds that a request may take to its first token.
	sent       float64 // Requests sent in about the last 2×allowed seconds.
	queued     float64 // The share of that time in which any waited.

	backlogged      bool
	since           float64
	burst           float64 // The most requests, waiting or in flight, at the start of the backlog.
	overloadedUntil float64
	lastShed        laneKey // Of the latest waiter that was refused.
}

// review brings the pool's limits and its pressure up to date.
func (r *Router) review(p *pool) {
	elapsed := r.now - p.reviewedAt
	if elapsed < reviewSeconds || r.config.Objective == (Objective{}) || len(p.targets) == 0 {
		return
	}
	p.reviewedAt = r.now
	requests, backlog, turn, learned := p.waiting, float64(p.waiting), 0.0, false
	for _, t := range p.targets {
		t.setSlots()
		requests, backlog = requests+t.inFlight, backlog+float64(t.excess())
		turn, learned = turn+t.turnSeconds(), learned || t.space.speed.Samples+t.space.traffic.finished+t.periodPrompts > 0
	}
	if r.config.Objective.TTFT <= 0 {
		return
	}
	p.allowed = max(r.config.Objective.TTFT.Seconds(), slowTurns*turn/float64(len(p.targets)))
	kept := math.Exp(-elapsed / (2 * p.allowed))
	p.sent, p.queued = p.sent*kept, p.queued*kept
	if p.waiting > 0 {
		p.queued += min(elapsed, 2*reviewSeconds) / (2 * p.allowed) // After a longer gap, nothing waited.
	}

	tolerable := max(p.sent/2, minBacklog*float64(len(p.targets)))
	switch {
	case !p.backlogged && backlog > tolerable/2:
		p.backlogged, p.since, p.burst = true, r.now, float64(requests)
	case !p.backlogged || backlog < tolerable/4:
		p.backlogged = false
	case r.now < p.since+p.allowed || !learned:
		p.burst = max(p.burst, float64(requests))
	case backlog > tolerable && float64(requests) > p.burst+max(tolerable/2, growthShare*backlog):
		r.overload(p)
	default:
		p.burst = min(p.burst, float64(requests)+backlog) // A burst that has drained excuses no later growth.
	}
}

// excess counts the requests that the target has been sent and is not ready for.
func (t *target) excess() (n int) {
	if t.slots > 0 {
		n = max(t.inFlight-t.slots, 0)
	}
	if t.overdue || !t.worker.router.policy.queues {
		n = max(n, len(t.prefilling)-1)
	}
	return n
}

// saturated reports whether first tokens are late on a target in overload. For an
// engine that reports no load, that is the only sign that it is full.
func (t *target) saturated() bool {
	r := t.worker.router
	return r.now < t.space.overloadedUntil && len(t.prefilling) > 1 && t.prefilling[0].stream &&
		r.now-t.prefilling[0].sentAt > queueShare*r.config.Objective.TTFT.Seconds()
}

// turnSeconds returns how long a typical request keeps the next from starting on the target.
func (t *target) turnSeconds() float64 {
	f := &t.space.traffic
	turn := f.work*t.prefillPace.Factor + t.space.speed.Seconds[speed.PerRequest]
	if t.slots > 0 {
		turn = max(turn, f.outputTokens*t.shortestStep()/float64(t.slots))
	}
	return turn
}

func (r *Router) overload(p *pool) {
	p.overloadedUntil = r.now + overloadCooldown*p.allowed
	for _, s := range p.spaces {
		s.overloadedUntil = p.overloadedUntil
	}
}

// queueLimit returns how many requests may wait for the pool.
func (r *Router) queueLimit(p *pool) int {
	if r.now >= p.overloadedUntil {
		return math.MaxInt
	}
	share := min(queueShare+1.5*max(1-p.queued, 0), maxQueueShare)
	return max(int(share*p.sent/2/max(p.queued, 0.5)), len(p.targets))
}

// shed refuses waiters until an overloaded pool's queue is short enough.
func (r *Router) shed(p *pool, newcomer *Waiter) {
	q := &r.queue
	for limit := r.queueLimit(p); p.waiting > limit; {
		l := q.worstLane(newcomer, p)
		if l.priority == resumedPriority {
			return
		}
		// One that is too late for the objective loses least. Otherwise it is the last in line.
		victim := l.waiters[len(l.waiters)-1]
		for _, w := range l.waiters {
			if r.now-w.arrived > max(p.allowed-w.work, p.allowed/2)-p.allowed/8 {
				victim = w
				break
			}
		}
		p.lastShed = l.laneKey
		r.overload(p)
		q.finish(victim, nil, r.refuse(p, victim.req))
	}
}

// rejectsAtOnce reports whether an overloaded pool refuses the surveyed request with no wait.
func (r *Router) rejectsAtOnce(key laneKey, t *target) bool {
	p := key.pool
	if r.now >= p.overloadedUntil {
		return false
	}
	if !r.policy.queues {
		wait, _ := t.backlog(r.now)
		full := t.slots > 0 && t.inFlight >= t.slots || wait > 2*queueShare*p.allowed
		if full {
			r.overload(p)
		}
		return full
	}
	// It would miss the objective, make others miss it, and has no claim by priority or tenant.
	return key == p.lastShed && t.prefillSeconds() > max(r.config.Objective.TTFT.Seconds(), 2*t.space.traffic.work*t.prefillPace.Factor)
}

// refuse counts a request that an overloaded pool turns away.
func (r *Router) refuse(p *pool, req *Request) error {
	req.countLocal(&r.queue.refused)
	return &QueueFullError{Overloaded: true, RetryAfter: time.Duration(min(math.Ceil(p.allowed), 60)) * time.Second}
}
