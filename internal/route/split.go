package route

import (
	"math"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/route/speed"
)

// DefaultObjective is a router's, unless its operator says otherwise.
var DefaultObjective = Objective{TTFT: 2 * time.Second, ITL: 100 * time.Millisecond}

// A split buys smooth replies with a later first token, so the two are priced against each other by the objective.
const (
	// A delay to the replies of others counts for othersShare of one to the request's own.
	othersShare = 1.0 / 3
	// A reply is taken to have at least leastSlack of the time between its tokens to spare.
	leastSlack = 0.125
	// Missing the objective for the first token costs latePrice times that objective. Estimates are off by about lateSpread of it.
	latePrice, lateSpread = 2, 0.15
	// A block that a decoder takes in evicts others. It pays copyShare of what a computed one does for that.
	copyShare = 0.25
)

// pickParts is pick for a pool that has roles. It returns where the prompt is computed, and sets the choice's decoder.
func (c *choice) pickParts() *target {
	config := &c.router.config
	if config.Disaggregate == SplitAuto && c.router.policy.queues && slices.ContainsFunc(c.targets, (*target).hasPartner) {
		return c.pickInSeconds()
	}
	// A prefiller is a first choice only where the request has no way but to be split.
	first := func(t *target) bool { return t.whole || t.needsPair() }
	if config.Disaggregate == SplitAlways || !slices.ContainsFunc(c.targets, first) {
		first = func(*target) bool { return true }
	}
	local := c.pickAmong(first)
	if !local.whole {
		c.decoder = local.partner
		return local
	}
	helps := func(t *target) bool {
		return t.partner != nil && t.pairsWith(local) && !t.worker.estranged(local.worker.id)
	}
	if !slices.ContainsFunc(c.targets, helps) {
		return local
	}
	t := c.pickAmong(helps)
	if config.Disaggregate == SplitThreshold && local.uncached() < config.SplitTokens ||
		config.Disaggregate == SplitAuto && !c.gains(local, t) {
		return local
	}
	c.decoder = local
	return t
}

func (t *target) hasPartner() bool { return t.partner != nil }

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
	c.seed()
	start, lowest := c.draw(len(c.targets)), math.Inf(1)
	for i := range c.targets {
		t := c.targets[(start+i)%len(c.targets)]
		place, seconds := c.placeCost(t)
		if t.whole {
			if cost := place + c.replyCost(t) + c.lateCost(seconds); best == nil || cost < lowest {
				best, lowest, c.decoder = t, cost, nil
			}
		}
		if d := t.partner; d != nil {
			if cost := place + d.asDecoder + c.lateCost(d.firstTokenAfter(seconds)); best == nil || cost < lowest {
				best, lowest, c.decoder = t, cost, d
			}
		}
	}
	return best
}

// gains reports whether a decoder had better have another compute the surveyed prompt.
func (c *choice) gains(d, prefiller *target) bool {
	local, localSeconds := c.placeCost(d)
	remote, remoteSeconds := c.placeCost(prefiller)
	return remote+c.decoderCost(d)+c.lateCost(d.firstTokenAfter(remoteSeconds)) < local+c.replyCost(d)+c.lateCost(localSeconds)
}

// placeCost returns what computing the surveyed prompt on t would cost it and others, and the seconds until that is done.
func (c *choice) placeCost(t *target) (cost, seconds float64) {
	cost, _, wait := c.cost(t)
	prefill := t.prefillSeconds()
	return cost + othersShare*c.delayPrice(t)*t.replies()*prefill, wait + t.delay + prefill + t.latency()
}

// replyCost returns what decoding the reply on t would cost it and others. It lengthens their steps, and is itself
// stalled by the prompts that t computes. So replies gather where few prompts go, and prompts where few replies are.
func (c *choice) replyCost(t *target) float64 {
	steps := c.replySteps(t.space)
	added := t.speed.Seconds[speed.PerStepContext] * float64(t.prompt.Tokens) * t.decodePace.Factor
	_, usual, _ := c.cost(t)
	return usual + c.delayPrice(t)*steps*(othersShare*added*t.replies()+t.prefillShare*c.aim().ITL.Seconds())
}

// decoderCost is replyCost for a prompt that another worker computes.
func (c *choice) decoderCost(t *target) float64 {
	cached := float64(t.cached())
	evicted := copyShare * t.evictionPrice() * t.speed.Prefill(cached, float64(t.prompt.Tokens))
	return c.replyCost(t) + t.slotWait(c.router.now) + t.memoryWait(cached) + t.firstTokenAfter(0) + evicted
}

// delayPrice returns what a second lost by one reply on the target costs, in seconds before a first token.
// It is the ratio of the time that the objective allows for a first token to the time that a reply can spare.
func (c *choice) delayPrice(t *target) float64 {
	o := c.aim()
	step := t.step(0)
	// An engine too slow for the objective is held to what it can do, as its slots are.
	itl := max(o.ITL.Seconds(), 2*t.shortestStep())
	return o.TTFT.Seconds() / (max(itl-step, leastSlack*itl) * c.typicalSteps(t.space))
}

// lateCost returns the price of the chance that a first token, expected after so many seconds, misses the objective.
func (c *choice) lateCost(seconds float64) float64 {
	ttft := c.aim().TTFT.Seconds()
	return latePrice * ttft / (1 + math.Exp((1-seconds/ttft)/lateSpread))
}

// replies returns how many of the target's requests decode there, or will.
func (t *target) replies() float64 { return float64(t.requests() - t.prefillHalves) }

func (c *choice) explainParts(t *target, into *Candidate) {
	place, seconds := c.placeCost(t)
	into.CostMS = 1000 * (place + c.replyCost(t) + c.lateCost(seconds))
	if t.role().Prefills() {
		into.PrefillMS = 1000 * (place + c.lateCost(seconds))
	}
	if t.role().Decodes() {
		into.DecodeMS = 1000 * c.decoderCost(t)
	}
}
