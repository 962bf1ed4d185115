package rules

import (
	"cmp"
	"context"
	"sync/atomic"
	"time"

	"github.com/stoker-llm/stoker/internal/route"
)

// holder returns the one of the other models whose caches hold more of a request than those of the chosen
// model, or else the chosen one. Every router hears the same caches, so they agree without a word.
func (b *Book) holder(ctx context.Context, q Query, conversation uint64, chosen string, others []string) string {
	var best holding
	for _, model := range others {
		if h := b.held(ctx, q, model); h.share(0) > best.share(0) {
			best = h
		}
	}
	if best.tokens == 0 || b.held(ctx, q, chosen).share(1) > best.share(0) || b.forks.shared(best, conversation, !q.Request.Trial) {
		return chosen
	}
	return best.model
}

// A holding is the longest prefix of a prompt that a worker of a model has.
type holding struct {
	model  string
	prompt route.Prompt
	tokens int
}

// share returns the part of the prompt that is held, if there were more blocks. Models differ in their tokens, so counts cannot be compared.
func (h holding) share(more int) float64 {
	return float64(h.tokens+more*h.prompt.Space.BlockSize) / float64(max(h.prompt.Tokens, 1))
}

func (b *Book) held(ctx context.Context, q Query, model string) (h holding) {
	if !b.catalog.Serves(model) {
		return h
	}
	renamed, _, err := q.Request.Renamed(nil, model)
	if err != nil {
		return h
	}
	renamed.Trial, renamed.Salt = true, cmp.Or(q.Salt, renamed.Salt)
	req, err := b.catalog.Describe(ctx, renamed)
	if err != nil || len(req.Prompts) == 0 {
		return h
	}
	seen, err := b.router.Peek(time.Now(), req)
	if err != nil {
		return h
	}
	h.model, h.prompt = model, req.Prompts[0]
	for _, c := range seen.Workers {
		h.tokens = max(h.tokens, c.Device+c.Host+c.Disk, c.Predicted)
	}
	return h
}

// forks tells a conversation's history from a preamble that many prompts share, and that so far only one model
// has seen. It remembers which conversation last came to the end of a held prefix: one comes to the end of a history,
// and many to that of a preamble. Without it, the first model to cache a preamble would get all its prompts.
// Each slot has 32 bits of the prefix's hash, and 32 of the conversation's.
type forks [4096]atomic.Uint64

func (f *forks) shared(h holding, conversation uint64, remember bool) bool {
	var prefix uint64
	for _, hash := range h.prompt.Hashes[:min(h.tokens/max(h.prompt.Space.BlockSize, 1), len(h.prompt.Hashes))] {
		prefix = prefix*31 + uint64(hash)
	}
	slot, visit := &f[prefix%uint64(len(f))], prefix>>32<<32|conversation>>32
	last := slot.Load()
	if remember {
		slot.Store(visit)
	}
	return last>>32 == visit>>32 && last != visit
}
