package route

import (
	"slices"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
)

// A request may be split: one worker computes its prompt, and another takes the blocks and decodes.
// A choice's targets are then the places where the prompt may be computed, so that the queue and the
// policies treat a prefiller as they treat any worker. Its decoder is reserved at the same moment.

// The rules for Config.Disaggregate.
const (
	// SplitAuto splits a request if that costs fewer seconds.
	SplitAuto = "auto"
	// SplitAlways splits every request that has a pair.
	SplitAlways = "always"
	// SplitNever splits only for engines that cannot serve a request alone.
	SplitNever = "never"
	// SplitThreshold is llm-d's rule: it picks a decoder, and splits if that lacks Config.SplitTokens of the prompt.
	SplitThreshold = "threshold"
)

// A demerit sums up why a request had better not go some way. Only the ways with the least are weighed.
type demerit uint16

// The demerits, from the least. Most are what narrow goes by in a pool without roles.
const (
	overShare demerit = 1 << iota // A slow start has had its share.
	offRule                       // It is not split, though the rule is SplitAlways.
	offRole                       // A prefiller serves it whole.
	lateRank
	onStandby
	estranged
	hasFailed
	isSilent
	failedLast

	noWay = ^demerit(0)
)

// A cast is the parts that a choice's workers may play. It is valid in a pool that has roles.
type cast struct {
	kin             []kin
	offered, places []*target // Scratch for able and targets.
	// decoder is that of the latest pick, or nil if that serves the request whole.
	decoder *target
}

// A part is what one target may do for the surveyed request.
type part struct {
	demerit demerit
	whole   bool
	// partner is the best decoder if the target may compute the prompt for another, and otherwise nil.
	partner *target
	// asDecoder is the cost of its decoding a prompt that another has computed, or 0 if it may not.
	asDecoder float64
}

// A kin is decoders that are alike in all that decides whom they pair with. It holds the two best, of different workers.
type kin struct {
	first, second *target
	// agrees says whether they make the same tokens of the request as the workers whose prompt is compared.
	compared *surveyed
	agrees   bool
}

func (t *target) role() gauge.Role    { return t.worker.config.Pairing.Role }
func (t *target) build() *gauge.Build { return &t.worker.config.Pairing.Build }

// needsPair reports whether the target's engine cannot serve a request alone.
func (t *target) needsPair() bool { return t.role() != gauge.NoRole && t.build().AtOnce }

// hasParts reports whether roles matter to the surveyed request.
func (c *choice) hasParts() bool { return c.pool.roles && !c.req.Light }

// mayPair reports whether the surveyed request may be split on the target.
func (c *choice) mayPair(t *target) bool {
	req := c.req
	return t.needsPair() || c.router.config.Disaggregate != SplitNever && !req.Whole && !req.Resumed && req.Pin == ""
}

// castParts takes the place of narrow in a pool that has roles.
func (c *choice) castParts() error {
	c.completePairs()
	c.kin = c.kin[:0]
	for i := range c.able {
		// Ties go to a place that the request decides, so that every look at it, on every router, finds the same.
		t := c.able[(i+int(c.req.ID%uint64(len(c.able))))%len(c.able)]
		t.part = part{demerit: c.demeritOf(t)}
		if t.role().Decodes() && c.mayPair(t) && (c.router.config.Disaggregate != SplitAuto || t.needsPair() || !t.space.transfers.onTrial()) {
			c.rankDecoder(t)
		}
	}
	least := noWay
	for _, t := range c.able {
		if t.role().Prefills() && c.mayPair(t) {
			t.partner = c.partnerFor(t)
		}
		least = min(least, c.wholeDemerit(t), t.pairDemerit(t.partner))
	}
	if least == noWay {
		return ErrNoWorker
	}
	c.places = c.places[:0]
	for _, t := range c.able {
		if t.pairDemerit(t.partner) > least {
			t.partner = nil
		}
		t.whole = c.wholeDemerit(t) == least
		if t.whole || t.partner != nil {
			c.places = append(c.places, t)
		}
	}
	c.targets = c.places
	return nil
}

// completePairs adds to able what engines that need a pair may lack there: the ranks that are on
// standby, or those of the other role if the request's pin or list names workers of only one.
func (c *choice) completePairs() {
	named := c.req.Only
	if c.req.Pin != "" {
		named = []string{c.req.Pin}
	}
	var has [gauge.Roles]bool
	for _, id := range named {
		if w := c.router.workers[id]; w != nil && w.config.Pairing.AtOnce {
			has[w.config.Pairing.Role] = true
		}
	}
	c.offered = c.offered[:0]
	offer := func(targets []*target, wanted func(*target) bool) {
		for _, t := range targets {
			if limit := t.worker.config.MaxContext; t.needsPair() && wanted(t) && (limit <= 0 || !t.prompt.Counted || t.prompt.Tokens <= limit) {
				c.offered = append(c.offered, t)
			}
		}
	}
	if named == nil {
		offer(c.pool.standby, func(t *target) bool { return !slices.Contains(c.able, t) })
	} else if has[gauge.Prefill] != has[gauge.Decode] {
		other := func(t *target) bool { return !has[t.role()] }
		offer(c.pool.targets, other)
		offer(c.pool.standby, other)
	}
	if len(c.offered) > 0 {
		c.offered = append(c.offered, c.able...)
		c.able = c.offered
	}
}

func (c *choice) demeritOf(t *target) demerit {
	w, avoid := t.worker, c.req.Avoid
	mark := func(d demerit, is bool) demerit {
		if is {
			return d
		}
		return 0
	}
	return mark(overShare, w.startsSlowly() && w.slowStart.allowance < 1 && c.pool.waiting <= len(c.pool.targets) || c.spares(t)) |
		mark(lateRank, t.avoided) | mark(onStandby, !w.standing.Routable) | mark(hasFailed, slices.Contains(avoid, w.id)) |
		mark(isSilent, w.standing.Silent || t.avoided && !w.standing.Routable) | mark(failedLast, len(avoid) > 0 && avoid[len(avoid)-1] == w.id)
}

// wholeDemerit returns that of the target's serving the request alone.
func (c *choice) wholeDemerit(t *target) demerit {
	switch rule := c.router.config.Disaggregate; {
	case t.needsPair():
		return noWay
	case t.role() == gauge.Prefill && rule != SplitNever:
		return t.demerit | offRole
	case t.role() != gauge.NoRole && rule == SplitAlways && c.mayPair(t):
		return t.demerit | offRule
	}
	return t.demerit
}

// pairDemerit returns that of the target's computing the prompt for a decoder, which may be nil.
func (t *target) pairDemerit(d *target) demerit {
	switch {
	case d == nil:
		return noWay
	case t.worker.estranged(d.worker.id):
		return t.demerit | d.demerit | estranged
	}
	return t.demerit | d.demerit
}

// rankDecoder prices a decoder and files it with its kin, so that finding a prefiller's partner takes no pass over all.
func (c *choice) rankDecoder(t *target) {
	t.asDecoder = c.decoderCost(t)
	at := slices.IndexFunc(c.kin, func(k kin) bool { return k.first.prompt == t.prompt && *k.first.build() == *t.build() })
	if at < 0 {
		c.kin = append(c.kin, kin{first: t})
		return
	}
	switch k := &c.kin[at]; {
	case t.beats(k.first):
		if k.first.worker != t.worker {
			k.second = k.first
		}
		k.first = t
	case t.worker != k.first.worker && t.beats(k.second):
		k.second = t
	}
}

func (t *target) beats(other *target) bool {
	return other == nil || t.demerit < other.demerit || t.demerit == other.demerit && t.asDecoder < other.asDecoder
}

// partnerFor returns the best decoder for a prefiller, or nil.
func (c *choice) partnerFor(t *target) (best *target) {
	for i := range c.kin {
		k := &c.kin[i]
		if k.compared != t.prompt {
			k.compared, k.agrees = t.prompt, t.prompt.agreesWith(k.first.prompt)
		}
		d := k.first
		if d.worker == t.worker {
			d = k.second
		}
		if d != nil && k.agrees && d.beats(best) && t.build().Conflict(d.build()) == "" {
			best = d
		}
	}
	if best == nil || !t.worker.estranged(best.worker.id) {
		return best
	}
	for _, d := range c.able {
		if demerit := t.pairDemerit(d); (demerit < t.pairDemerit(best) || demerit == t.pairDemerit(best) && d.beats(best)) && d.asDecoder > 0 && t.pairsWith(d) {
			best = d
		}
	}
	return best
}

// pairsWith reports whether the target is able to compute the surveyed prompt for another.
func (t *target) pairsWith(d *target) bool {
	return d.role().Decodes() && t.worker != d.worker && t.build().Conflict(d.build()) == "" && t.prompt.agreesWith(d.prompt)
}

// agreesWith reports false if two workers are known to make different tokens of the request. A decoder takes any blocks for its own prompt's.
func (p *surveyed) agreesWith(other *surveyed) bool {
	if p == other || p.Exact == 0 || other.Exact == 0 {
		return true
	}
	exact := min(p.Exact, other.Exact)
	sameLength := !p.Counted || !other.Counted || p.Exact < len(p.Hashes) || other.Exact < len(other.Hashes) || p.Tokens == other.Tokens
	return sameLength && (p.Space != other.Space || slices.Equal(p.Hashes[:exact], other.Hashes[:exact]))
}
