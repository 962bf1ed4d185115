package route

import (
	"math"

	"github.com/stoker-llm/stoker/internal/route/speed"
)

// asFast is how much longer a prefill may take and still count as a tie.
const asFast = 1.01

// pickPredictive sends a request where it costs the fewest seconds: its own
// wait and prefill, and the delay that it brings on others. Weights has the prices.
func pickPredictive(c *choice) *target {
	if c.req.Light {
		return pickLeastLoaded(c)
	}
	best := c.cheapest(math.Inf(1), false)
	// A request waits only for a target that will prefill it faster than any free one.
	if !c.sends(best) {
		if free := c.cheapest(asFast*(best.prefillSeconds()+best.delay), true); free != nil {
			return free
		}
	}
	return best
}

// cheapest returns the target of least cost among those that would prefill the
// prompt within limit seconds and, if onlyFree is set, could start on it now.
func (c *choice) cheapest(limit float64, onlyFree bool) (best *target) {
	// The holder goes first, as it often rules out the rest at a glance. They
	// start at a random place, which settles ties.
	start, lowest := c.draw(len(c.targets)), math.Inf(1)
	first := [1]*target{c.targets[start]}
	if c.holders == 1 {
		first[0] = c.holder
	}
	like := first[0]
	floor := c.floorLike(like)
	for _, part := range [...][]*target{first[:], c.targets[start:], c.targets[:start]} {
		for _, t := range part {
			if t.credit != like.credit || t.prompt != like.prompt || t.speed != like.speed || t.blocks != like.blocks {
				like, floor = t, c.floorLike(t)
			}
			least := floor.of(t)
			if least >= lowest || len(t.prefilling) > 0 && (onlyFree || least+t.latency() >= lowest) || onlyFree && t.prefillSeconds()+t.delay > limit {
				continue
			}
			if prompt, reply, wait := c.cost(t); prompt+reply < lowest && (wait == 0 || !onlyFree) {
				best, lowest = t, prompt+reply
			}
		}
	}
	return best
}

// A floor is a quick lower bound on the cost of the targets that hold as much of a
// prompt as each other, which in a large fleet is nearly all. It has the price of each figure in which they differ.
type floor struct {
	fixed, perPace, perChurn, mostChurn, perContext, perRequest float64
}

// floorLike returns the floor of the targets that have t's prompt, speed model, credit and blocks.
func (c *choice) floorLike(t *target) floor {
	w, f, work := &c.router.weights, &t.space.traffic, c.charged(t)
	own, seconds := f.ownChurn(t.prompt), &t.speed.Seconds
	perChurn := work * w.Eviction / (f.meanChurn + own)
	return floor{
		fixed: work*w.Blocking*f.blocked + perChurn*own, perPace: work,
		perChurn: perChurn, mostChurn: maxChurn*(f.meanChurn+own) - own,
		perContext: c.output * w.Context * seconds[speed.PerStepContext], perRequest: c.output * w.Batch * seconds[speed.PerStep],
	}
}

func (f *floor) of(t *target) float64 {
	cost := f.fixed + f.perPace*t.prefillPace.Factor + f.perContext*t.context + f.perRequest*float64(t.inFlight)
	if t.churn > f.mostChurn {
		return cost + f.perChurn*f.mostChurn
	}
	return cost + f.perChurn*t.churn
}
