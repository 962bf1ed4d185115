package catalog

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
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
func (c *Catalog) Describe(ctx context.Context, parsed *prompt.Request) (*route.Request, error) {
	s := c.current.Load()
	req := &route.Request{
		Model: parsed.Model, MaxTokens: parsed.MaxTokens, Choices: parsed.Choices, Stream: parsed.Stream,
		Light: parsed.API == prompt.Other || parsed.API == prompt.Embeddings,
	}
	if req.Model == "" && len(s.hashers) == 1 {
		req.Model = s.models[0].ID
	}
	req.Model, s = c.resolve(ctx, s, req.Model, parsed.Adapter)
	offer := s.names[req.Model]
	switch {
	case len(s.names) == 0:
		return nil, route.ErrNoWorker
	case req.Model == "":
		return nil, ErrNoModel
	case offer == nil && c.Expects(time.Now(), req.Model):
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

// Tokens returns the tokens that a model's engines make of a request. If it
// must ask one, it passes over the workers in avoid.
func (c *Catalog) Tokens(ctx context.Context, model string, r *prompt.Request, avoid []string) ([]uint32, error) {
	s := c.current.Load()
	offer := s.names[model]
	if offer == nil {
		return nil, route.ErrUnknownModel
	}
	v := offer.views[0]
	servers := slices.DeleteFunc(slices.Clone(s.servers[v.base]), func(w *Worker) bool { return slices.Contains(avoid, w.Config.ID) })
	var remote prompt.Remote
	if len(servers) > 0 {
		w := servers[rand.IntN(len(servers))]
		remote = w.Info.Kind.Remote(w.Post)
	}
	return v.hasher.Tokens(ctx, r, remote)
}
