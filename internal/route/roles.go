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

// A cast is the parts that a choice's workers may play. It is valid in a pool that has roles.
type cast struct {
	decoders []*target
	builds   []likeDecoders
	places   []*target // Scratch for targets.
	// decoder is that of the latest pick, or nil if that serves the request whole.
	decoder *target
}

// A part is what one target may do for the surveyed request.
type part struct {
	whole bool
	// partner is the best decoder if the target may compute the prompt for another, and otherwise nil.
	partner *target
	// asDecoder is the cost of its decoding a prompt that another has computed.
	asDecoder float64
}

// likeDecoders holds the two best decoders, of different workers, among those that are built alike.
type likeDecoders struct {
	*gauge.Build
	first, second *target
}

func (t *target) role() gauge.Role { return t.worker.config.Pairing.Role }

// needsPair reports whether the target's engine cannot serve a request alone.
func (t *target) needsPair() bool { return t.role() != gauge.NoRole && t.worker.config.Pairing.AtOnce }

// hasParts reports whether roles matter to the surveyed request.
func (c *choice) hasParts() bool { return c.pool.roles && !c.req.Light }

// splits reports whether the router is free to split the surveyed request.
func (c *choice) splits() bool {
	req := c.req
	return c.router.config.Disaggregate != SplitNever && !req.Whole && !req.Resumed && req.Pin == ""
}

// castParts takes the place of narrow in a pool that has roles.
func (c *choice) castParts() error {
	p, able := c.pool, c.able
	prefills := func(t *target) bool { return t.role().Prefills() }
	decodes := func(t *target) bool { return t.role().Decodes() }
	// A pin or a list need name only one half of a pair, and the last of a role is used even on standby.
	if slices.ContainsFunc(able, (*target).needsPair) {
		for _, plays := range [...]func(*target) bool{prefills, decodes} {
			for _, others := range [...][]*target{p.targets, p.standby} {
				if !slices.ContainsFunc(able, func(t *target) bool { return plays(t) && (c.req.trusts(t) || t.worker.id == c.req.Pin) }) &&
					(c.req.Pin == "" && c.req.Only == nil || !slices.ContainsFunc(c.able, plays)) {
					able = append(slices.Clip(able), slices.DeleteFunc(slices.Clone(others), func(t *target) bool {
						return !plays(t) || !t.needsPair() || slices.Contains(able, t)
					})...)
				}
			}
		}
	}
	c.able = able

	splits := c.splits()
	c.decoders = c.keep(c.decoders[:0], func(t *target) bool { return decodes(t) && (splits || t.needsPair()) })
	c.rankDecoders(c.narrowed(c.decoders))
	rule, paired := c.router.config.Disaggregate, false
	for _, t := range able {
		t.partner = nil
		if prefills(t) && (splits || t.needsPair()) {
			t.partner = c.partnerFor(t)
		}
		// A decoder that the request would rather avoid is better than none only for an engine that needs one.
		if t.partner != nil && !t.needsPair() && !c.req.trusts(t.partner) {
			t.partner = nil
		}
		paired = paired || t.partner != nil && c.req.trusts(t)
	}
	for _, t := range able {
		switch role := t.role(); {
		case t.needsPair():
			t.whole = false
		case role == gauge.NoRole || rule == SplitNever:
			t.whole = true
		case rule == SplitAlways && paired:
			t.whole = t.partner == nil && role.Decodes() && !slices.ContainsFunc(able, func(other *target) bool { return other.pairsWith(t) })
		default:
			t.whole = role.Decodes()
		}
	}
	if !slices.ContainsFunc(able, func(t *target) bool { return (t.whole || t.partner != nil) && c.req.trusts(t) }) {
		for _, t := range able { // A prefiller serves requests whole while it has no decoder.
			t.whole = !t.needsPair()
		}
	}
	c.places = c.keep(c.places[:0], func(t *target) bool { return t.whole || t.partner != nil })
	if len(c.places) == 0 {
		return ErrNoWorker
	}
	c.targets = c.narrowed(c.places)
	return nil
}

// keep appends the able targets that are wanted.
func (c *choice) keep(dst []*target, wanted func(*target) bool) []*target {
	for _, t := range c.able {
		if wanted(t) {
			dst = append(dst, t)
		}
	}
	return dst
}

// narrowed applies narrow to a list, in place.
func (c *choice) narrowed(list []*target) []*target {
	c.targets = list
	c.narrow()
	return append(list[:0], c.targets...)
}

// rankDecoders prices each decoder, so that finding a prefiller's partner takes no pass over them.
func (c *choice) rankDecoders(decoders []*target) {
	c.decoders, c.builds = decoders, c.builds[:0]
	for i := range decoders {
		// Ties go to a place that the request decides, so that every look at it, on every router, finds the same.
		t := decoders[(i+int(c.req.ID%uint64(len(decoders))))%len(decoders)]
		t.asDecoder = c.decoderCost(t)
		made := &t.worker.config.Pairing.Build
		at := slices.IndexFunc(c.builds, func(b likeDecoders) bool { return *b.Build == *made })
		if at < 0 {
			at, c.builds = len(c.builds), append(c.builds, likeDecoders{Build: made})
		}
		switch b := &c.builds[at]; {
		case t.beats(b.first):
			if b.first != nil && b.first.worker != t.worker {
				b.second = b.first
			}
			b.first = t
		case t.worker != b.first.worker && t.beats(b.second):
			b.second = t
		}
	}
}

func (t *target) beats(other *target) bool { return other == nil || t.asDecoder < other.asDecoder }

// partnerFor returns the best decoder for a prefiller, or nil.
func (c *choice) partnerFor(t *target) (best *target) {
	if len(t.worker.mishaps) > 0 {
		for _, d := range c.decoders {
			if t.pairsWith(d) && d.beats(best) {
				best = d
			}
		}
		if best != nil || !t.needsPair() {
			return best
		}
	}
	for _, b := range c.builds {
		d := b.first
		if d.worker == t.worker {
			d = b.second
		}
		if d != nil && d.beats(best) && t.worker.config.Pairing.Conflict(b.Build) == "" {
			best = d
		}
	}
	return best
}

// pairsWith reports whether the target may compute a prompt for a decoder.
func (t *target) pairsWith(d *target) bool {
	w := t.worker
	return t.role().Prefills() && w != d.worker && w.config.Pairing.Conflict(&d.worker.config.Pairing.Build) == "" && !w.estranged(d.worker.id)
}
