package prompt

import (
	"slices"
	"strings"
	"sync/atomic"
	"time"
)

const (
	// The pause between a shape's checks doubles from the shortest to the longest.
	shortestPause, longestPause = 250 * time.Millisecond, 30 * time.Second
	// maxSampleBytes bounds the copy that a check in the background works on.
	maxSampleBytes = 1 << 20
	// After this many agreements in a row, a shape that differed is trusted again.
	agreementsToRecover = 8
	// tailTokens is how much of a chat's end may differ from the engine's at no cost worth a round trip.
	// An engine's default for thinking shows only there, in the opening of the reply, which the next turn replaces.
	tailTokens = 16
)

// A verdict is what a comparison with the engine has found.
type verdict uint8

const (
	unchecked verdict = iota
	agrees
	endDiffers // Only the last tailTokens of a chat do.
	differs
)

// A comparison is our tokens for a request beside the engine's.
type comparison struct {
	verdict verdict
	// restated says that both sides tokenized our own reading of the request. An
	// agreement then vouches for the tokenizer and the template, but not for that reading.
	restated           bool
	ours, theirs, same int
}

// compare holds the codec to an engine's answer. The verdict is unchecked if the two cannot be compared.
func (c *Codec) compare(r *Request, answer Answer) comparison {
	if answer.Restated != nil {
		if !c.takesRestated() {
			return comparison{}
		}
		r = answer.Restated
	}
	ours, err := c.Tokens(nil, r)
	if err != nil || answer.Tokens == nil || slices.ContainsFunc(ours, IsMedia) {
		return comparison{}
	}
	found := comparison{verdict: differs, restated: answer.Restated != nil, ours: len(ours), theirs: len(answer.Tokens)}
	for found.same < min(found.ours, found.theirs) && ours[found.same] == answer.Tokens[found.same] {
		found.same++
	}
	switch rest := max(found.ours, found.theirs) - found.same; {
	case rest == 0:
		found.verdict = agrees
	case r.isChat() && rest <= min(tailTokens, found.same):
		found.verdict = endDiffers
	}
	return found
}

// takesRestated reports whether the engine's tokenize route writes a chat as its chat route does.
func (c *Codec) takesRestated() bool {
	_, isHarmony := c.encoder.(*harmony)
	return !isHarmony
}

type shapeState struct {
	verdict    atomic.Uint32
	agreements atomic.Int32 // in a row
	refusals   atomic.Int32 // in a row
	checks     backoff
	noRoute    backoff
	audits     [Bytes]audit // by Method
}

func (s *shapeState) is(v verdict) bool { return verdict(s.verdict.Load()) == v }

// sample checks a copy of r in the background, if its shape is due and no
// other check is running.
func (h *Hasher) sample(r *Request, s shape) {
	state := &h.shapes[s]
	if h.config.Remote == nil || !state.checks.over() || !state.noRoute.over() ||
		len(r.body.Raw()) > state.sampleBytes() || r.body.Get("truncate_prompt_tokens").Present() || !h.sampling.TryLock() {
		return
	}
	api, body := r.route, strings.Clone(r.body.Raw())
	go func() {
		defer h.sampling.Unlock()
		defer state.checks.take(shortestPause, longestPause)
		r, err := parse(api, body)
		if err != nil {
			return
		}
		if answer, err := h.call(h.life, r, s, checkTimeout); err == nil { // A failure is counted, and the next sample tries again.
			if found := h.config.Codec.compare(r, answer); h.record(s, found) {
				h.tellDifference(s.String(), found)
			}
		}
	}()
}

// sampleBytes returns the size of the longest request to check. A long one costs the
// engine most of a second, so it is checked only when there is cause for doubt.
func (s *shapeState) sampleBytes() int {
	if s.is(differs) || s.audits[Local].strikes.Load() > 0 {
		return maxSampleBytes
	}
	return longRequestBytes
}

func (h *Hasher) tellDifference(shapes string, found comparison) {
	h.config.Log.Warn("our tokens differ from the engine's, so it will be asked for them, which adds a round trip to each request",
		"model", h.config.Model, "requests", shapes, "ours", found.ours, "theirs", found.theirs, "first_difference", found.same, "fix", mend)
}

// record takes a comparison of a request of the shape, and reports whether the shape has begun to differ.
func (h *Hasher) record(s shape, found comparison) (fell bool) {
	if found.verdict == unchecked {
		return false
	}
	state := &h.shapes[s]
	h.config.Counters.checks.Add(1)
	switch {
	case found.verdict == differs:
		h.config.Counters.mismatches.Add(1)
		state.agreements.Store(0)
		fell = !state.is(differs)
	case !state.is(differs):
	case state.agreements.Add(1) < agreementsToRecover:
		return false
	default:
		h.config.Log.Info("our tokens agree with the engine's again", "model", h.config.Model, "requests", s.String())
	}
	state.verdict.Store(uint32(found.verdict))
	if found.verdict != differs && !found.restated {
		state.audits[Local].count(found.ours, found.theirs)
	}
	return fell
}
