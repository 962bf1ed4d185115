package route

import (
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/route/speed"
)

// DefaultObjective is a router's, unless its operator says otherwise.
var DefaultObjective = Objective{TTFT: 2 * time.Second, ITL: 100 * time.Millisecond}

// pickParts is pick for a pool that has roles. It returns where the prompt is computed, and sets the choice's decoder.
func (c *choice) pickParts() *target {
	config := &c.router.config
	if config.Disaggregate == SplitAuto && c.router.policy.queues && slices.ContainsFunc(c.targets, (*target).hasPartner) {
		return c.pickInSeconds()
	}
	if config.Disaggregate == SplitAlways || !slices.ContainsFunc(c.targets, (*target).servesWhole) {
		t := c.pickAmong(func(*target) bool { return true })
		c.decoder = t.partner
		return t
	}
	local := c.pickAmong((*target).servesWhole)
	helps := func(t *target) bool { return t.partner != nil && t.pairsWith(local) }
	if !local.role().Decodes() || !slices.ContainsFunc(c.targets, helps) {
		return local
	}
	t := c.pickAmong(helps)
	if config.Disaggregate == SplitThreshold && local.uncached() < config.SplitTokens ||
		config.Disaggregate == SplitAuto && c.wholeCost(local) <= c.placeCost(t)+c.decoderCost(local) {
		return local
	}
	c.decoder = local
	return t
}

func (t *target) hasPartner() bool  { return t.partner != nil }
func (t *target) servesWhole() bool { return t.whole }

// pickAmong applies the policy to some of the targets.
func (c *choice) pickAmong(wanted func(*target) bool) *target {
	all := c.targets
	c.some = slices.DeleteFunc(append(c.some[:0], all...), func(t *target) bool { return !wanted(t) })
	if len(c.some) == len(all) {
		return c.router.applyPolicy(c)
	}
	outlook := c.outlook
	c.targets = c.some
	c.assess()
	t := c.router.applyPolicy(c)
	c.targets, c.outlook = all, outlook
	return t
}

// pickInSeconds weighs each target both as the request's only worker and as its prefiller.
func (c *choice) pickInSeconds() (best *target) {
	if c.req.ID != 0 {
		c.router.random.Seed(c.req.ID, c.req.ID)
	}
	start, lowest := c.draw(len(c.targets)), math.Inf(1)
	for i := range c.targets {
		t := c.targets[(start+i)%len(c.targets)]
		place := c.placeCost(t)
		if t.whole {
			if cost := place + c.replyCost(t); best == nil || cost < lowest {
				best, lowest, c.decoder = t, cost, nil
			}
		}
		if d := t.partner; d != nil {
			if cost := place + d.asDecoder; best == nil || cost < lowest {
				best, lowest, c.decoder = t, cost, d
			}
		}
	}
	return best
}

// stallPrice returns what a second lost by one reply on the target costs, in seconds before a first token.
func (c *choice) stallPrice(t *target) float64 {
	o := &c.router.config.SplitObjective
	ttft, itl := cmp.Or(o.TTFT, DefaultObjective.TTFT).Seconds(), cmp.Or(o.ITL, DefaultObjective.ITL).Seconds()
	return ttft / (max(itl-t.stepSeconds(), itl/8) * min(t.space.traffic.outputTokens, pricedSteps))
}

// stepSeconds returns how long one of the target's decoding steps takes now.
func (t *target) stepSeconds() float64 {
	return t.shortestStep() + t.speed.Seconds[speed.PerStepContext]*(t.context+t.foreignHeld)*t.decodePace.Factor
}

// replies returns how many of the target's requests decode there, or will.
func (t *target) replies() float64 { return float64(t.requests() - t.prefillHalves) }

func (c *choice) wholeCost(t *target) float64 { return c.placeCost(t) + c.replyCost(t) }

// placeCost returns the seconds that computing the surveyed prompt on t would cost it and others.
func (c *choice) placeCost(t *target) float64 {
	cost, _ := c.prefillCost(t)
	return cost + c.stallPrice(t)*t.replies()*t.prefillSeconds()
}

// replyCost returns the seconds that decoding the reply on t would cost it and others.
func (c *choice) replyCost(t *target) float64 {
	mine := t.speed.Seconds[speed.PerStepContext] * float64(t.prompt.Tokens) * t.decodePace.Factor
	return c.stallPrice(t) * c.steps(t) * (t.stepSeconds() + mine*t.replies())
}

// decoderCost is replyCost for a prompt that another worker computes.
func (c *choice) decoderCost(t *target) float64 {
	backlog, _ := t.backlog(c.router.now)
	return c.replyCost(t) + c.roomWait(t, float64(t.cached())) + backlog + t.transferSeconds()
}

// steps returns those of the reply that are priced.
func (c *choice) steps(t *target) float64 {
	steps := min(t.space.traffic.outputTokens, pricedSteps)
	if c.req.MaxTokens > 0 {
		return min(steps, float64(c.req.MaxTokens))
	}
	return steps
}

func (c *choice) explainParts(t *target, into *Candidate) {
	into.CostMS = 1000 * c.wholeCost(t)
	if t.role().Prefills() {
		into.PrefillMS = 1000 * c.placeCost(t)
	}
	if t.role().Decodes() {
		into.DecodeMS = 1000 * c.decoderCost(t)
	}
}
