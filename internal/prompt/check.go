package prompt

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// A request waits this long for the engine's tokens, and as long again for each MiB.
	engineTimeout = 2 * time.Second
	// checkTimeout replaces engineTimeout where no request is waiting.
	checkTimeout = 10 * time.Second
	// The pause between a shape's checks doubles from the shortest to the longest.
	shortestPause, longestPause = 250 * time.Millisecond, 30 * time.Second
	// So does the backoff that a failing engine is given.
	shortestBackoff, longestBackoff = 2 * time.Second, time.Minute
	// maxSampleBytes bounds the copy that a check in the background works on.
	maxSampleBytes = 1 << 20
	// After this many refusals in a row, the engine is taken not to know a shape.
	maxRefusals = 8
	// After this many agreements in a row, a shape that differed is trusted again.
	agreementsToRecover = 8
)

// A shape is a kind of request that is trusted or distrusted as a whole: an
// API, with tools or not, with options for the template or not.
type shape uint8

const (
	withTools shape = 1 << iota
	withOptions
	shapesPerAPI
	shapeCount = shape(Other) * shapesPerAPI
)

func shapeOf(r *Request) shape {
	s := shape(r.API) * shapesPerAPI
	for name, v := range r.body.Members() {
		switch name {
		case "tools":
			if v.First().Present() {
				s |= withTools
			}
		case "chat_template", "chat_template_kwargs", "documents", "continue_final_message", "add_generation_prompt",
			"reasoning_effort", "reasoning", "thinking", "output_config":
			if v.Present() {
				s |= withOptions
			}
		}
	}
	return s
}

func (s shape) String() string {
	return API(s/shapesPerAPI).String() + [...]string{"", " with tools", " with template options", " with tools and template options"}[s%shapesPerAPI]
}

// What the checks have found for a shape.
const (
	unchecked int32 = iota
	agrees
	differs
)

type shapeState struct {
	verdict    atomic.Int32
	agreements atomic.Int32 // in a row
	refusals   atomic.Int32 // in a row
	checks     backoff
	noRoute    backoff
}

// A backoff is a pause that doubles each time it is taken.
type backoff struct {
	until atomic.Int64 // Unix nanoseconds, or 0
	mu    sync.Mutex
	began time.Time
	last  time.Duration
}

func (b *backoff) over() bool {
	until := b.until.Load()
	return until == 0 || time.Now().UnixNano() >= until
}

// admit reports whether the backoff is over, and if there was one lets no other
// caller in for a while: one trial at a time is enough.
func (b *backoff) admit(trial time.Duration) bool {
	until := b.until.Load()
	return until == 0 || b.over() && b.until.CompareAndSwap(until, time.Now().Add(trial).UnixNano())
}

func (b *backoff) take(shortest, longest time.Duration) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if now := time.Now(); now.Sub(b.began) >= b.last { // Failures that come together count as one.
		b.began, b.last = now, min(max(2*b.last, shortest), longest)
	}
	b.until.Store(b.began.Add(b.last).UnixNano())
}

func (b *backoff) end() {
	if b.until.Load() != 0 {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.last = 0
		b.until.Store(0)
	}
}

var errResting = errors.New("the engine failed to tokenize a moment ago")

// ask gets the engine's tokens for a request that is waiting.
func (h *Hasher) ask(ctx context.Context, r *Request, s shape) ([]uint32, error) {
	if h.config.Remote == nil || !h.shapes[s].noRoute.over() {
		return nil, ErrNoRemote
	}
	timeout := r.engineTimeout()
	if !h.outage.admit(timeout) {
		return nil, errResting
	}
	tokens, err := h.call(ctx, r, s, timeout)
	if isOutage(err) && ctx.Err() == nil {
		h.outage.take(shortestBackoff, longestBackoff)
	} else if ctx.Err() == nil {
		h.outage.end()
	}
	return tokens, err
}

func isOutage(err error) bool {
	return err != nil && !errors.Is(err, ErrNoRemote) && !errors.Is(err, ErrRefused)
}

// call calls the engine, and notes whether it knows the shape.
func (h *Hasher) call(ctx context.Context, r *Request, s shape, timeout time.Duration) ([]uint32, error) {
	limited, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	tokens, err := h.config.Remote(limited, r)
	switch state := &h.shapes[s]; {
	case err == nil:
		state.refusals.Store(0)
		state.noRoute.end()
		return tokens, nil
	case ctx.Err() != nil:
		return nil, err
	case errors.Is(err, ErrNoRemote), errors.Is(err, ErrRefused) && state.refusals.Add(1) >= maxRefusals:
		state.noRoute.take(shortestBackoff, longestBackoff)
	}
	h.engineFailures.Add(1)
	return nil, err
}

// check compares our tokens with the engine's. It returns unchecked if either side has none.
func (h *Hasher) check(ctx context.Context, codec *Codec, r *Request) (verdict int32, err error) {
	ours, err := codec.Tokens(nil, r)
	if err != nil || slices.ContainsFunc(ours, IsMedia) {
		return unchecked, nil
	}
	s := shapeOf(r)
	theirs, err := h.call(ctx, r, s, checkTimeout)
	if err != nil {
		return unchecked, err
	}
	h.checks.Add(1)
	if slices.Equal(ours, theirs) {
		return agrees, nil
	}
	h.mismatches.Add(1)
	if h.shapes[s].verdict.Load() != differs {
		same := 0
		for same < min(len(ours), len(theirs)) && ours[same] == theirs[same] {
			same++
		}
		h.config.Log.Warn("our tokens differ from the engine's, so it will be asked for them, which adds a round trip to each request",
			"model", h.config.Model, "requests", s.String(), "ours", len(ours), "theirs", len(theirs), "first_difference", same,
			"fix", mend)
	}
	return differs, nil
}

// Adopt compares codec with the engine on a request of each shape, and then
// uses it for every shape but those that differ. If the engine cannot answer,
// the codec is used on trust, and live requests are checked once it can.
func (h *Hasher) Adopt(ctx context.Context, codec *Codec) {
	var verdicts [shapeCount]int32
	if h.config.Remote != nil {
		for _, r := range probes(h.config.Model) {
			verdict, err := h.check(ctx, codec, r)
			if isOutage(err) {
				break
			}
			s := shapeOf(r)
			if verdicts[s] = verdict; verdict == differs {
				verdicts[s|withOptions] = differs
			}
		}
	}
	for s, verdict := range verdicts {
		h.shapes[s].verdict.Store(verdict)
		h.shapes[s].agreements.Store(0)
		h.shapes[s].checks.end()
	}
	h.codec.Store(codec)
}

// sample checks a copy of r in the background, if its shape is due and no
// other check is running.
func (h *Hasher) sample(codec *Codec, r *Request, s shape) {
	state := &h.shapes[s]
	if h.config.Remote == nil || !state.checks.over() || !state.noRoute.over() ||
		len(r.body.Raw()) > maxSampleBytes || r.body.Get("truncate_prompt_tokens").Present() || !h.sampling.TryLock() {
		return
	}
	api, body := r.API, strings.Clone(r.body.Raw())
	go func() {
		defer h.sampling.Unlock()
		r, err := parse(api, body)
		if err != nil {
			return
		}
		verdict, _ := h.check(h.life, codec, r) // A failure is counted, and the next sample tries again.
		if h.codec.Load() == codec {
			h.record(s, verdict)
		}
		state.checks.take(shortestPause, longestPause)
	}()
}

func (h *Hasher) record(s shape, verdict int32) {
	switch state := &h.shapes[s]; {
	case verdict == differs:
		state.agreements.Store(0)
		state.verdict.Store(differs)
	case verdict == agrees && state.verdict.Load() != differs:
		state.verdict.Store(agrees)
	case verdict == agrees && state.agreements.Add(1) >= agreementsToRecover:
		state.verdict.Store(agrees)
		h.config.Log.Info("our tokens agree with the engine's again", "model", h.config.Model, "requests", s.String())
	}
}

func (r *Request) engineTimeout() time.Duration {
	return engineTimeout * time.Duration(1+len(r.body.Raw())>>20)
}
