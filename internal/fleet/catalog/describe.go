package catalog

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/kv"
)

// ErrNoModel means that a request must name its model, as the fleet has several.
var ErrNoModel = errors.New(`the request needs a string in "model"`)

// Describe hashes a request for the router. One that names no model is for the
// fleet's model, if it has just one. The error is ErrNoModel, or one of Missing.
func (c *Catalog) Describe(ctx context.Context, parsed *prompt.Request) (*route.Request, error) {
	s := c.current.Load()
	req := &route.Request{
		Model: parsed.Model, MaxTokens: parsed.MaxTokens, Choices: parsed.Choices, Stream: parsed.Stream, Whole: parsed.Whole(),
		Light: parsed.API == prompt.Other || parsed.API == prompt.Embeddings,
	}
	if req.Model == "" && len(s.members) == 1 {
		req.Model = s.models[0].ID
	}
	req.Model, s = c.resolve(ctx, s, req.Model, parsed.Adapter)
	offer := s.names[req.Model]
	switch {
	case req.Model == "" && len(s.names) == 0 && !c.waking.rulesOut(s, ""):
		return nil, route.ErrNoWorker
	case req.Model == "":
		return nil, ErrNoModel
	case offer == nil:
		return nil, c.Missing(time.Now(), req.Model)
	case parsed.API == prompt.Other:
		return req, nil
	}
	if offer.first != nil && !offer.examined {
		offer.first.await(ctx)
		offer = cmp.Or(c.current.Load().names[req.Model], offer)
	}
	req.Prompts = make([]route.Prompt, len(offer.views))
	var others sync.WaitGroup // Each may have to wait for an engine.
	for i := 1; i < len(offer.views); i++ {
		others.Go(func() { req.Prompts[i] = offer.prompt(ctx, parsed, i) })
	}
	req.Prompts[0] = offer.prompt(ctx, parsed, 0)
	others.Wait()
	return req, nil
}

// prompt hashes a request for one of the offer's views.
func (o *offer) prompt(ctx context.Context, parsed *prompt.Request, i int) route.Prompt {
	v := &o.views[i]
	hash := v.dialect.hasher.Blocks
	if !v.isLocal() && slices.ContainsFunc(o.views, view.isLocal) { // One odd worker must not delay the requests of all.
		hash = v.dialect.hasher.BlocksAtOnce
	}
	blocks := hash(ctx, parsed, kv.Hasher{BlockSize: v.space.BlockSize, Eagle: v.space.Eagle, Adapter: v.adapter})
	p := route.Prompt{Space: v.space, Tokens: blocks.Tokens, Counted: blocks.Counted(), Hashes: blocks.Hashes, Exact: blocks.Exact, Media: blocks.HasMedia(), Owner: blocks.Receipt}
	for _, unhashed := range blocks.Unhashed {
		p.Unhashed = append(p.Unhashed, route.Unhashed(unhashed))
	}
	if slices.ContainsFunc(o.views, func(other view) bool { return other.space == v.space && other.dialect != v.dialect }) {
		p.Dialect = v.dialect.id
	}
	return p
}

func (v view) isLocal() bool { return v.dialect.hasher.Standing() == prompt.NoFault }

// Audit holds the hashes of a served request to what its engine counted and stored.
func Audit(report *dispatch.Report) {
	if !report.Served || report.Reservation == nil || report.Request.Light || report.Migrations > 0 {
		return
	}
	res := report.Reservation.Computes()
	if receipt, _ := res.Prompt().Owner.(*prompt.Receipt); receipt != nil {
		receipt.Served(report.PromptTokens, res.Stored)
	}
}

// Replicated reports whether a model's weights are on several workers, or have been since it last had none.
func (c *Catalog) Replicated(model string) bool {
	s := c.current.Load()
	offer := s.names[model]
	return offer != nil && s.replicated[offer.views[0].base]
}

// maxTokenizers bounds the workers that are asked for one request's tokens.
const maxTokenizers = 3

// Tokens returns the tokens that one of a model's workers makes of a request. It does not ask those in avoid.
func (c *Catalog) Tokens(ctx context.Context, model string, r *prompt.Request, avoid []string) ([]uint32, error) {
	s := c.current.Load()
	offer := s.names[model]
	if offer == nil {
		return nil, route.ErrUnknownModel
	}
	members := s.members[offer.views[0].base]
	servers := slices.DeleteFunc(slices.Clone(members), func(m served) bool { return !m.Answers || slices.Contains(avoid, m.Config.ID) })
	if len(servers) == 0 { // An ejected worker is better than none.
		servers = slices.DeleteFunc(slices.Clone(members), func(m served) bool { return !m.Usable || slices.Contains(avoid, m.Config.ID) })
	}
	if len(servers) == 0 {
		return offer.views[0].dialect.hasher.Tokens(ctx, r, nil)
	}
	// The calls for one stream are compared with each other, so they must all be of one dialect: that of the worker it left, if possible.
	first := servers[0].dialect
	for _, m := range members {
		if slices.Contains(avoid, m.Config.ID) && slices.ContainsFunc(servers, func(other served) bool { return other.dialect == m.dialect }) {
			first = m.dialect
		}
	}
	servers = slices.DeleteFunc(servers, func(m served) bool { return m.dialect != first })
	for at, tries := rand.IntN(len(servers)), 1; ; at, tries = at+1, tries+1 { // In a rollout, the one that is asked may be the next to go.
		m := servers[at%len(servers)]
		tokens, err := first.hasher.Tokens(ctx, r, m.Info.Kind.Remote(m.Post, m.Info.Rules))
		if err == nil || errors.Is(err, prompt.ErrRefused) || tries == min(len(servers), maxTokenizers) {
			return tokens, err
		}
	}
}
