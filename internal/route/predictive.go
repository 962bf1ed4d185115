package route

import (
	"math"

	"github.com/stoker-llm/stoker/internal/route/speed"
)

// The predictive policy sends a request where it costs the fewest seconds: its
// own wait and prefill, and the delay that it brings on others. The prices below
// are ratios of times, so they hold on an engine of any speed.
const (
	// A second of prefill costs later requests basePrice on an idle fleet, and
	// up to blockedPrice more as the chance grows that they find no worker free.
	basePrice, blockedPrice = 0.25, 10
	// It evicts blocks, which are worth the reuse that a computed token has lately
	// had, up to maxEvictionPrice, and more the younger they are. Before any cache
	// is full, spreadPrice keeps them filling evenly.
	maxEvictionPrice, spreadPrice = 2, 0.125
	// It holds up the requests that come back for this target's cache meanwhile,
	// though some will go elsewhere instead.
	returnPrice = 0.5
	// Seconds lost by replies that are already flowing count for less than
	// seconds before a first token: those that a prefill stalls them, those that
	// this reply adds to their steps, and those that they add to its steps.
	stallPrice, batchPrice, decodePrice = 0.03, 0.05, 0.15
	// Only a reply's first pricedSteps count, or long replies would outweigh every first token.
	pricedSteps = 256
	// stepShare is what one more request adds to a step, its context aside.
	stepShare = 0.02
	// A conversation stays with a target that has up to affinityRequests more
	// requests like it than another, however little it would have to recompute there.
	affinityRequests = 2

	// A prefix is hot once more than hotUses recent requests have forked from it;
	// fewer may be one burst. Each further one for a holder promises sharers more
	// to share the cost of a copy, and at freeUses the copy costs nothing, so that
	// conversations do not all settle where it started. Past eagerCopies holders,
	// a copy is shared by no more than sharers, and so waits until load asks for it.
	hotUses, sharers, freeUses, eagerCopies = 7, 14, 18, 4

	// A hybrid model's engine that has a prefix's blocks but not its state computes it again,
	// and then keeps the state. Later requests are expected to pay forkRebate of that back.
	forkRebate = 0.5

	// slackPerWaiter is how many latencies earlier a target is sent its next
	// request, for each waiter a target, up to maxSlack.
	slackPerWaiter, maxSlack = 3, 8
)

// An outlook is what a choice's candidates have in common.
type outlook struct {
	blocked    bool // All of them are prefilling.
	meanCredit float64
	holder     *target // The first of those with the most credit.
	holders    float64 // How many have that much.
	fork       uint64  // Names the point where the holder's prefix ends; 0 if it has none.
	// rebate is the share of the cost of copying that prefix that later requests
	// are expected to pay back. private says that it is one conversation's own.
	rebate  float64
	hot     float64 // Tokens of the prefix, which no candidate's prompt is shorter than.
	private bool
	output  float64 // Steps of the reply to price.
}

// assess works out each candidate's credit, and the outlook, which goes by their own caches alone.
func (c *choice) assess() {
	holder := c.targets[0]
	blocked := true
	var most, holders, sum float64
	for _, t := range c.targets {
		t.credit, t.reach, t.delay = t.saving(), 0, 0
		sum += t.credit
		if t.credit > most {
			holder, most, holders = t, t.credit, 1
		} else if t.credit == most {
			holders++
		}
		blocked = blocked && len(t.prefilling) > 0
	}
	s, n := holder.space, float64(len(c.targets))
	c.outlook = outlook{holder: holder, holders: holders, blocked: blocked, meanCredit: sum / n, output: c.replySteps(s)}
	c.assessFork(most)
	if len(c.router.stores) > 0 {
		c.weighFetches()
	}
}

// replySteps returns how many steps of the surveyed request's reply are priced in a space.
func (c *choice) replySteps(s *space) float64 {
	if c.req.MaxTokens > 0 {
		return min(s.traffic.pricedSteps(), float64(c.req.MaxTokens))
	}
	return s.traffic.pricedSteps()
}

// weigh works out the credit of a target that assess may have left out.
func (c *choice) weigh(t *target) {
	t.credit, t.reach, t.delay = t.saving(), 0, 0
	c.settleFetch(t)
}

// assessFork works out what the outlook says of the holder's prefix, which saves it so many tokens.
func (c *choice) assessFork(most float64) {
	if most == 0 {
		return
	}
	holder, holders, s := c.holder, c.holders, c.holder.space
	hashes, blocks := holder.prompt.Hashes, int(max(holder.device+holder.host+holder.disk, holder.predicted))
	c.fork = (uint64(hashes[0])*31 + uint64(hashes[blocks-1]) + uint64(blocks)) * 0x9e3779b97f4a7c15
	c.hot = most
	for _, prompt := range c.pool.prompts {
		c.hot = min(c.hot, float64(prompt.Tokens))
	}
	switch uses := s.traffic.forkUses(c.fork, len(c.pool.targets)); {
	case uses >= freeUses*holders && holders < eagerCopies && blocks < len(hashes):
		c.rebate = 1
	case uses > hotUses:
		further := (uses - hotUses) / holders
		if holders >= eagerCopies {
			further = min(further, 1)
		}
		c.rebate = 1 - 1/(1+sharers*further)
	default:
		c.private = holders == 1 && uses <= 1
	}
}

func pickPredictive(c *choice) *target {
	if c.req.Light {
		return pickLeastLoaded(c)
	}
	best := c.cheapest(math.Inf(1), false)
	// A request waits only for a target that will prefill it faster than any free one.
	if !c.sends(best) {
		if free := c.cheapest(1.01*(best.prefillSeconds()+best.delay), true); free != nil {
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
	for _, part := range [...][]*target{first[:], c.targets[start:], c.targets[:start]} {
		for _, t := range part {
			if onlyFree && (len(t.prefilling) > 0 || t.prefillSeconds()+t.delay > limit) || c.floor(t) >= lowest {
				continue
			}
			if prompt, reply, wait := c.cost(t); prompt+reply < lowest && (wait == 0 || !onlyFree) {
				best, lowest = t, prompt+reply
			}
		}
	}
	return best
}

// floor returns a quick lower bound on t's cost.
func (c *choice) floor(t *target) float64 {
	s := t.space
	floor := c.charged(t) * t.prefillPace.Factor * (s.traffic.price + stallPrice*float64(t.inFlight))
	if len(t.prefilling) > 0 {
		floor += t.speed.Seconds[speed.PerRequest]
	}
	if !c.private {
		floor += decodePrice * t.speed.Seconds[speed.PerStepContext] * t.context * c.output * t.decodePace.Factor
	}
	return floor
}

// charged returns the seconds of a typical worker's prefill that the surveyed
// request has to answer for on t.
func (c *choice) charged(t *target) float64 {
	learned := t.speed
	seconds := learned.Prefill(t.credit, float64(t.prompt.Tokens)) - c.rebate*learned.Prefill(t.credit, max(t.credit, c.hot))
	if t.blocks > 0 {
		seconds -= forkRebate * (1 - c.rebate) * learned.Prefill(t.credit, max(t.credit, float64(t.prompt.upTo(int(t.blocks)))))
	}
	return seconds
}

// prefillSeconds returns the seconds that the target would take to compute the surveyed prompt.
func (t *target) prefillSeconds() float64 {
	return t.speed.Prefill(t.credit, float64(t.prompt.Tokens)) * t.prefillPace.Factor
}

// cost returns the seconds that sending the surveyed request to t would cost it and others,
// for its prompt and for its reply. Of the first, wait would pass before its prefill.
func (c *choice) cost(t *target) (prompt, reply, wait float64) {
	f, seconds := &t.space.traffic, &t.speed.Seconds
	tokens, requests := float64(t.prompt.Tokens), float64(t.requests())

	wait, slowness := c.wait(t)
	charged := c.charged(t) * slowness
	spread := t.churn * f.perMeanChurn
	if spread > 2 {
		spread = 2
	}
	price := f.price + f.evictionPrice*t.churn + spreadPrice*spread +
		returnPrice*t.returns*(wait+charged/2) + stallPrice*requests

	mine := seconds[speed.PerStepContext] * tokens
	each := decodePrice*stepShare*seconds[speed.PerStep] + batchPrice*mine
	step := each*requests + decodePrice*seconds[speed.PerStepContext]*(t.context+t.foreignHeld)
	if c.private && t == c.holder {
		step = max(0, step-affinityRequests*(each+decodePrice*mine))
	}
	decode := step * c.output
	if requests > 0 {
		decode += seconds[speed.PerStep] / 2 // The rest of the step in progress.
	}
	return wait + (1-c.rebate)*t.delay + charged*price, decode * t.decodePace.Factor, wait
}

// wait returns the seconds before t could start on the surveyed request, and how much longer than a typical worker it seems to take.
func (c *choice) wait(t *target) (wait, slowness float64) {
	wait, slowness = t.backlog(c.router.now)
	wait += t.planned + float64(t.foreignWaiting)*t.space.traffic.work*slowness
	return wait + t.slotWait(c.router.now) + t.memoryWait(t.credit), slowness
}

// slotWait returns the seconds before the target has a free slot. The longer none has come free, the longer the next is likely to take.
func (t *target) slotWait(now float64) float64 {
	if t.slots == 0 || t.requests() < t.slots {
		return 0
	}
	return float64(t.requests()-t.slots+1) * max(t.space.traffic.seconds/float64(t.slots), (now-t.changedAt)/2)
}

// memoryWait returns the seconds before the target has memory for the surveyed request, of which it holds so many tokens.
func (t *target) memoryWait(held float64) float64 {
	if over := t.held + t.foreignHeld + float64(t.prompt.Tokens) - held - t.capacity; over > 0 && t.requests() > 0 {
		return over / t.capacity * t.space.traffic.seconds
	}
	return 0
}

// sends reports whether the surveyed request should go to t now.
func (c *choice) sends(t *target) bool {
	return t.planned == 0 && t.ready(c.pool, t.prefillSeconds()) && (c.decoder == nil || !c.decoder.full())
}

// ready reports whether it is time to send the target a prefill of so many seconds.
// Sent early, it could not be overtaken by shorter ones, and it might lengthen
// the step that gives another its first token. Sent late, it costs the engine a
// step with no prefill in it, which matters more the more requests wait.
func (t *target) ready(p *pool, seconds float64) bool {
	if t.full() {
		return false
	}
	if len(t.prefilling) == 0 || t.overdue {
		return !t.saturated()
	}
	elapsed, latency := t.worker.router.now-t.headSince, t.latency()
	slack := latency * (1 + min(slackPerWaiter*float64(p.waiting)/float64(max(len(p.targets), 1)), maxSlack))
	unstarted := len(t.prefilling)
	if elapsed > latency {
		unstarted--
	}
	return t.work*t.prefillPace.Factor-elapsed <= slack && float64(unstarted)*seconds <= 2*slack
}
