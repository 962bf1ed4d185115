package route

import (
	"math"
	"math/bits"
)

// A policy is a rule for choosing among the targets of a survey.
type policy struct {
	name string
	pick func(*choice) *target
	// queues lets Submit hold a request until its target is ready for it.
	queues bool
	// trustsEvents makes no prediction for a worker that publishes events.
	trustsEvents bool
	// guessSeconds, when set, ends such a prediction that long after the
	// decision, and not a TTL after the prefill.
	guessSeconds float64
	// pullTokens, when set, fetches from any peer that is so far ahead of the chosen worker, whatever that costs.
	pullTokens float64
}

// policies lists the default first.
var policies = []policy{
	{name: "predictive", pick: pickPredictive, queues: true},
	{name: "round-robin", pick: pickRoundRobin},
	{name: "random", pick: pickRandom},
	{name: "power-of-two", pick: pickPowerOfTwo},
	{name: "least-loaded", pick: pickLeastLoaded},
	{name: "dynamo", pick: pickDynamo, trustsEvents: true},
	{name: "llm-d", pick: pickLLMD, guessSeconds: 2, pullTokens: 2048},
	{name: "sglang", pick: pickSGLang, trustsEvents: true},
	{name: "lmetric", pick: pickLMetric, trustsEvents: true},
}

// Policies returns the names of the policies, the default first.
func Policies() []string {
	names := make([]string, len(policies))
	for i, p := range policies {
		names[i] = p.name
	}
	return names
}

// pick returns the target that is to compute the surveyed prompt, and sets the choice's decoder.
func (r *Router) pick(c *choice) (t *target) {
	if c.hasParts() {
		t = c.pickParts()
	} else {
		t = r.applyPolicy(c)
	}
	c.settleFetch(t)
	return t
}

// applyPolicy chooses among the targets. A request with one candidate draws no random number and takes no turn.
func (r *Router) applyPolicy(c *choice) *target {
	if len(c.targets) == 1 {
		return c.targets[0]
	}
	c.seed()
	return r.policy.pick(c)
}

// seed has a request's ID, if it has one, decide the draws that follow.
func (c *choice) seed() {
	if c.req.ID != 0 {
		c.router.random.Seed(c.req.ID, c.req.ID)
	}
}

func pickRoundRobin(c *choice) *target {
	t := c.targets[c.pool.cursor%len(c.targets)]
	c.pool.cursor++
	return t
}

func pickRandom(c *choice) *target { return c.targets[c.draw(len(c.targets))] }

func pickPowerOfTwo(c *choice) *target {
	n := len(c.targets)
	i := c.draw(n)
	a, b := c.targets[i], c.targets[(i+1+c.draw(n-1))%n]
	if b.requests() < a.requests() {
		return b
	}
	return a
}

func pickLeastLoaded(c *choice) *target {
	return c.least(func(t *target) float64 { return float64(t.requests()) })
}

// least returns the target with the lowest score. Ties are drawn uniformly.
func (c *choice) least(score func(*target) float64) *target {
	best, lowest, ties := c.targets[0], math.Inf(1), 0
	for _, t := range c.targets {
		switch s := score(t); {
		case s < lowest:
			best, lowest, ties = t, s, 1
		case s == lowest:
			ties++
			if c.draw(ties) == 0 {
				best = t
			}
		}
	}
	return best
}

// draw returns a random number below n.
func (c *choice) draw(n int) int {
	high, _ := bits.Mul64(c.router.random.Uint64(), uint64(n))
	return int(high)
}
