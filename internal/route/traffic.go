package route

import (
	"iter"
	"math"

	"github.com/stoker-llm/stoker/internal/route/speed"
)

const (
	// Means cover about the last meanMemory requests.
	meanMemory = 256
	// A period of traffic is returnMemory times as long as a request. Forks are
	// remembered for forkMemory requests a target.
	returnMemory, forkMemory = 4, 64
	// decayStep is the least decay worth a pass over the fleet.
	decayStep = 0.02
	forkBits  = 12
	// maxChurn, in means, keeps the first prompts of an empty fleet from counting many times over.
	maxChurn = 2
	// typicalOutput stands for a reply's length until some have ended.
	typicalOutput = 256
)

// traffic sums up the recent requests of a space.
type traffic struct {
	promptTokens float64 // The mean length of a prompt.
	outputTokens float64 // The mean length of a reply.
	capacity     float64 // The mean size of the cache that a request goes to.
	seconds      float64 // The mean time from sending a request to its end.
	work         float64 // The mean seconds of prefill.
	lead         float64 // The mean of the chosen targets' leads.
	blocked      float64 // The share of arrivals that found every target prefilling.
	churn        float64 // The sum of the targets' churn.
	meanChurn    float64

	admitted, finished   int
	decayedAt, churnOwed float64

	// forks counts the requests that lately left the known prefixes at each
	// point. A conversation leaves at a new point every turn; a system prompt
	// is left at the same point again and again.
	forks [1 << forkBits]fork
}

type fork struct {
	key  uint64
	uses float64
	at   int // The count of admitted requests when uses was right.
}

// A target's share of the traffic.
type share struct {
	// churn is the new tokens that the target took while the fleet last filled
	// its caches once, in caches. The higher it is, the younger the blocks that
	// the target evicts.
	churn float64
	// returns is the rate of requests that came for what only this target held.
	returns float64
}

// arrive notes that the surveyed request has come.
func (c *choice) arrive() {
	c.noteObjective()
	if c.req.Pin == "" && !c.req.Light && !c.router.yields(c.req) {
		f := &c.holder.space.traffic
		f.blocked *= 1 - 1.0/meanMemory
		if c.blocked {
			f.blocked += 1.0 / meanMemory
		}
		f.useFork(c.fork, len(c.pool.targets))
	}
}

// admit notes that the surveyed request goes to t.
func (s *space) admit(c *choice, t *target) {
	f, targets, tokens := &s.traffic, float64(len(c.pool.targets)), float64(t.prompt.Tokens)
	f.admitted++
	s.batchCost.addMaxTokens(c.req.MaxTokens)
	for _, g := range c.pool.gates {
		g.sentAt = c.router.now
		g.sent.add(t.prefillSeconds() + g.overhead)
	}
	f.promptTokens += (tokens - f.promptTokens) / float64(min(f.admitted, meanMemory))
	f.capacity += (t.capacity - f.capacity) / float64(min(f.admitted, meanMemory))
	f.lead += (t.lead() - f.lead) / float64(min(f.admitted, meanMemory))
	f.work += (t.speed.Prefill(t.credit, tokens) - f.work) / float64(min(f.admitted, meanMemory))

	memory := returnMemory * f.seconds
	if owed := (c.router.now - f.decayedAt) / memory; owed > decayStep || f.churnOwed > decayStep {
		returns, churn := math.Exp(-owed), math.Exp(-f.churnOwed)
		f.decayedAt, f.churnOwed, f.churn = c.router.now, 0, 0
		for _, w := range s.workers {
			for _, t := range w.ranks {
				t.returns, t.prefillShare, t.churn = t.returns*returns, t.prefillShare*returns, t.churn*churn
				f.churn += t.churn
				t.prefillPace.Age(min(owed, 1))
				t.decodePace.Age(min(owed, 1))
			}
		}
		s.transfers.age(owed)
		for role := range s.speeds {
			if m := &s.speeds[role]; m.Samples > 0 {
				m.Centre(s.paces(m, func(t *target) *speed.Pace { return &t.prefillPace }), speed.PerRequest, speed.PerPair)
				m.Centre(s.paces(m, func(t *target) *speed.Pace { return &t.decodePace }), speed.PerStep, speed.PerStepContext)
			}
		}
	}
	t.prefillShare += t.prefillSeconds() / memory
	if extra := t.credit - c.meanCredit; extra > 0 {
		t.returns += extra / tokens / memory
	}
	churn := min((tokens-t.credit)/t.capacity, 1)
	t.churn, f.churn, f.churnOwed = t.churn+churn, f.churn+churn, f.churnOwed+churn/targets
	f.meanChurn = f.churn / targets
}

// paces yields one pace of each routable target that has this model.
func (s *space) paces(m *speed.Model, of func(*target) *speed.Pace) iter.Seq[*speed.Pace] {
	return func(yield func(*speed.Pace) bool) {
		for _, w := range s.workers {
			for _, t := range w.ranks {
				if w.standing.Routable && t.speed == m && !yield(of(t)) {
					return
				}
			}
		}
	}
}

// evictionPrice returns what a second of prefill on the target costs in the blocks that it pushes out.
// The surveyed prompt counts on both sides, so that a few tokens on an empty fleet tell no workers apart.
func (t *target) evictionPrice() float64 {
	f := &t.space.traffic
	own := f.ownChurn(t.prompt)
	return t.worker.router.weights.Eviction * min((t.churn+own)/(f.meanChurn+own), maxChurn)
}

// ownChurn returns the share of a typical cache that a prompt would take.
func (f *traffic) ownChurn(p *surveyed) float64 { return float64(p.Tokens+1) / f.capacity }

// finish notes a request that was served.
func (f *traffic) finish(outputTokens int, seconds float64) {
	f.finished++
	weight := 1 / float64(min(f.finished, meanMemory))
	f.seconds += (max(seconds, 1e-3) - f.seconds) * weight
	if outputTokens > 0 {
		f.outputTokens += (float64(outputTokens) - f.outputTokens) * weight
	}
}

// forkUses returns how many recent requests forked at key.
func (f *traffic) forkUses(key uint64, targets int) float64 {
	e := &f.forks[key>>(64-forkBits)]
	if e.key != key {
		return 0
	}
	return e.uses * math.Exp(-float64(f.admitted-e.at)/(forkMemory*float64(targets)))
}

// useFork counts a use of key. Where two keys want one entry, each use of the
// newcomer wears the other down by one, so a popular fork keeps its place.
func (f *traffic) useFork(key uint64, targets int) {
	if key == 0 {
		return
	}
	e := &f.forks[key>>(64-forkBits)]
	if uses := f.forkUses(e.key, targets); e.key != key && uses > 2 {
		*e = fork{e.key, uses - 1, f.admitted}
	} else {
		*e = fork{key, f.forkUses(key, targets) + 1, f.admitted}
	}
}
