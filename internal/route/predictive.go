package route

import "math"

// traffic sums up the recent requests of a space.
type traffic struct {
	outputTokens float64 // The mean length of a reply.
	seconds      float64 // The mean time from sending a request to its end.
	work         float64 // The mean seconds of prefill.
	admitted     int
	finished     int
}

func newTraffic() traffic { return traffic{outputTokens: 256, seconds: 4} }

const trafficMemory = 256

func (f *traffic) admit(c *choice, t *target) {
	f.admitted++
	f.work += (t.space.speed.prefill(float64(t.cached()), float64(t.uncached())) - f.work) / float64(min(f.admitted, trafficMemory))
	share := float64(t.uncached()) / t.capacity
	t.churn += share
	keep := math.Exp(-share / float64(len(c.pool.targets)))
	for _, other := range c.pool.targets {
		other.churn *= keep
	}
}

func (f *traffic) finish(outputTokens int, seconds float64) {
	f.finished++
	weight := 1 / float64(min(f.finished, trafficMemory))
	f.seconds += (seconds - f.seconds) * weight
	if outputTokens > 0 {
		f.outputTokens += (float64(outputTokens) - f.outputTokens) * weight
	}
}

func pickPredictive(c *choice) *target {
	if c.req.Light {
		return pickLeastLoaded(c)
	}
	return c.least(c.cost)
}

// own returns the seconds that the target would take to compute the surveyed prompt.
func (t *target) own() float64 {
	return t.space.speed.prefill(float64(t.cached()), float64(t.uncached())) * t.prefillPace.factor
}

// cost returns the seconds that sending the surveyed request to t would cost it and others.
func (c *choice) cost(t *target) float64 {
	s := t.space
	wait, slowness := t.backlog(c.router.now)
	own := s.speed.prefill(float64(t.cached()), float64(t.uncached())) * slowness
	wait += t.planned + float64(t.foreignWaiting)*s.traffic.work*slowness
	if t.slots > 0 && t.requests() >= t.slots {
		wait += float64(t.requests()-t.slots+1) * s.traffic.seconds / float64(t.slots)
	}
	if over := t.held + t.foreignHeld + float64(t.uncached()) - t.capacity; over > 0 && t.requests() > 0 {
		wait += over / t.capacity * s.traffic.seconds
	}
	decode := (s.speed.seconds[perStepContext]*t.context + s.speed.seconds[perStep]*0.02*float64(t.requests())) * t.decodePace.factor
	return wait + own*(3+0.3*t.churn) + decode*s.traffic.outputTokens*0.02
}

// ready reports whether a request sent to the target now would start at once.
func (t *target) ready(now float64) bool {
	if t.slots > 0 && t.inFlight >= t.slots {
		return false
	}
	if len(t.prefilling) == 0 || t.overdue {
		return true
	}
	return t.work*t.prefillPace.factor-(now-t.headSince) <= t.space.speed.seconds[perRequest]
}
