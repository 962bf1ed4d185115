package fleet

import (
	"context"
	"errors"
	"time"

	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/kv"
)

// ErrNoModel means that a request must name its model, as the fleet has several.
var ErrNoModel = errors.New(`the request needs a string in "model"`)

// Describe hashes a request for the router. One that names no model is for the
// fleet's model, if it has just one. The error is ErrNoModel,
// route.ErrUnknownModel, or route.ErrNoWorker while no engine has answered yet
// or the model's workers are expected back.
func (f *Fleet) Describe(ctx context.Context, parsed *prompt.Request) (*route.Request, error) {
	c := f.catalog.Load()
	req := &route.Request{
		Model: parsed.Model, MaxTokens: parsed.MaxTokens, Stream: parsed.Stream,
		Light: parsed.API == prompt.Other || parsed.API == prompt.Embeddings,
	}
	if req.Model == "" && len(c.hashers) == 1 {
		req.Model = c.models[0].ID
	}
	offer := c.names[req.Model]
	switch {
	case len(c.names) == 0:
		return nil, route.ErrNoWorker
	case req.Model == "":
		return nil, ErrNoModel
	case offer == nil && f.expects(req.Model):
		return nil, route.ErrNoWorker
	case offer == nil:
		return nil, route.ErrUnknownModel
	case parsed.API == prompt.Other:
		return req, nil
	}
	for _, v := range offer.views {
		blocks := v.hasher.Blocks(ctx, parsed, kv.Hasher{BlockSize: v.space.BlockSize, Eagle: v.space.Eagle, Adapter: v.adapter})
		req.Prompts = append(req.Prompts, route.Prompt{
			Space: v.space, Tokens: blocks.Tokens, Counted: blocks.Counted(), Hashes: blocks.Hashes, Exact: blocks.Exact,
		})
	}
	return req, nil
}

// Reserve chooses a worker and counts the request against it. It waits while
// the policy holds the request in its queue, or until ctx ends.
//
// A prompt that fits no worker goes to the one with the longest context, so
// that the client gets the engine's own refusal.
func (f *Fleet) Reserve(ctx context.Context, req *route.Request) (*route.Reservation, *Worker, error) {
	reservation, err := f.submit(ctx, req)
	if errors.Is(err, route.ErrTooLong) {
		pinned := route.Request{Model: req.Model, Light: true, Pin: req.Pin, PinRank: req.PinRank}
		if offer := f.catalog.Load().names[req.Model]; req.Pin == "" && offer != nil && offer.roomiest != nil {
			pinned.Pin = offer.roomiest.ID
		}
		reservation, err = f.Router.Reserve(time.Now(), &pinned)
	}
	if errors.Is(err, route.ErrUnknownModel) && f.expects(req.Model) { // Its last worker left after Describe.
		err = route.ErrNoWorker
	}
	if err != nil {
		return nil, nil, err
	}
	return reservation, reservation.Worker.Owner().(*Worker), nil
}

func (f *Fleet) submit(ctx context.Context, req *route.Request) (*route.Reservation, error) {
	type result struct {
		reservation *route.Reservation
		err         error
	}
	ready := make(chan result, 1)
	reservation, waiter, err := f.enqueue(req, func(r *route.Reservation, err error) { ready <- result{r, err} })
	if waiter == nil {
		return reservation, err
	}
	select {
	case f.queued <- struct{}{}:
	default:
	}
	select {
	case r := <-ready:
		return r.reservation, r.err
	case <-ctx.Done():
		if !waiter.Cancel() {
			(<-ready).reservation.Release(time.Now(), route.Outcome{})
		}
		return nil, ctx.Err()
	}
}

// runClock gives the router the time whenever its queue wants it.
func (f *Fleet) runClock() {
	for wait := time.Hour; sleep(f.ctx, wait, f.queued); {
		wait = time.Hour
		if next := f.tick(); !next.IsZero() {
			wait = time.Until(next)
		}
	}
}
