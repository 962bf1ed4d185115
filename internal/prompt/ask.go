package prompt

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"
)

const (
	// A request waits this long for the engine's tokens, and as long again for each MiB.
	engineTimeout = 2 * time.Second
	// checkTimeout replaces engineTimeout where no request is waiting, or where one would fail without the tokens.
	checkTimeout = 10 * time.Second
	// The backoff that a failing engine is given doubles from the shortest to the longest.
	shortestBackoff, longestBackoff = 2 * time.Second, time.Minute
	// After this many refusals in a row, the engine is taken not to know a shape.
	maxRefusals = 8
	// After this many failures in a row, it is given a backoff.
	maxFailures = 3
	// Requests from this size have an outage of their own, since they may fail merely by being long.
	longRequestBytes = 32 << 10
)

// An outage counts the calls that have failed in a row.
type outage struct {
	failures atomic.Int32
	backoff
}

var errResting = errors.New("the engine failed to tokenize a moment ago")

func (r *Request) engineTimeout() time.Duration {
	return engineTimeout * time.Duration(1+len(r.body.Raw())>>20)
}

// ask gets the engine's tokens for a request that is waiting.
func (h *Hasher) ask(ctx context.Context, r *Request, s shape) (Answer, error) {
	if h.config.Remote == nil || !h.shapes[s].noRoute.over() {
		return Answer{}, ErrNoRemote
	}
	o, timeout := &h.short, r.engineTimeout()
	if len(r.body.Raw()) >= longRequestBytes {
		o = &h.long
	}
	if !o.admit(timeout) {
		return Answer{}, errResting
	}
	answer, err := h.call(ctx, r, s, timeout)
	switch {
	case ctx.Err() != nil:
	case !isOutage(err):
		o.failures.Store(0)
		o.end()
	case o.failures.Add(1) >= maxFailures:
		o.take(shortestBackoff, longestBackoff)
	}
	return answer, err
}

func isOutage(err error) bool {
	return err != nil && !errors.Is(err, ErrNoRemote) && !errors.Is(err, ErrRefused)
}

// call calls the engine, and notes whether it knows the shape.
func (h *Hasher) call(ctx context.Context, r *Request, s shape, timeout time.Duration) (Answer, error) {
	answer, err := h.answer(ctx, r, timeout)
	switch state := &h.shapes[s]; {
	case err == nil:
		state.refusals.Store(0)
		state.noRoute.end()
		return answer, nil
	case ctx.Err() != nil:
		return Answer{}, err
	case errors.Is(err, ErrNoRemote), errors.Is(err, ErrRefused) && state.refusals.Add(1) >= maxRefusals:
		state.noRoute.take(shortestBackoff, longestBackoff)
	}
	if !errors.Is(err, errOtherFormat) {
		h.config.Counters.engineFailures.Add(1)
	}
	return Answer{}, err
}

var errOtherFormat = fmt.Errorf("%w in the format by which it serves this model", ErrNoRemote)

func (h *Hasher) answer(ctx context.Context, r *Request, timeout time.Duration) (Answer, error) {
	return h.trusted(h.config.Remote.within(ctx, r, timeout))
}

// trusted returns an engine's tokens, unless they are known to be other than those that it serves by.
func (h *Hasher) trusted(answer Answer, err error) (Answer, error) {
	if codec := h.config.Codec; err == nil && answer.Restated != nil && codec != nil && !codec.takesRestated() {
		return Answer{}, errOtherFormat
	}
	return answer, err
}

// within is a call with a time limit. A nil Remote has no route.
func (remote Remote) within(ctx context.Context, r *Request, timeout time.Duration) (Answer, error) {
	if remote == nil {
		return Answer{}, ErrNoRemote
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return remote(ctx, r)
}
