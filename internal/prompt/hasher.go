package prompt

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"

	"github.com/stoker-llm/stoker/internal/prompt/jsonscan"
	"github.com/stoker-llm/stoker/kv"
)

// HasherConfig configures a Hasher. Every field may be zero.
type HasherConfig struct {
	// Model is the name by which the engines know the model.
	Model string
	// Server is the program that they are.
	Server Server
	// Without a Codec the Hasher asks the engine, or else hashes bytes.
	Codec    *Codec
	Remote   Remote
	Cache    *Cache
	Counters *Counters
	Log      *slog.Logger
}

// A Hasher turns requests into block hashes for engines that all read them
// alike, by the best Method that works for each. It is safe for concurrent use.
type Hasher struct {
	config      HasherConfig
	shapes      [shapeCount]shapeState
	short, long outage
	images      imageLengths

	served          [Faults]atomic.Uint64
	templateFailure atomic.Value // of string
	told            sync.Map     // of notice
	// sampling is locked while a check runs in the background, and for good by Close.
	sampling sync.Mutex
	life     context.Context
	end      func()
}

// Counters counts what the Hashers that share it have done.
type Counters struct {
	byMethod                         [Bytes + 1]atomic.Uint64
	checks, mismatches               atomic.Uint64
	templateFailures, engineFailures atomic.Uint64
}

// HasherStats is a reading of Counters.
type HasherStats struct {
	// Local, Engine and Bytes count prompts by Method.
	Local, Engine, Bytes uint64
	// Checks counts comparisons with the engine, and Mismatches those that differed.
	Checks, Mismatches uint64
	// TemplateFailures counts requests that could not be rendered here, and
	// EngineFailures calls to the engine that brought no tokens.
	TemplateFailures, EngineFailures uint64
}

// Stats returns the counts so far.
func (c *Counters) Stats() HasherStats {
	return HasherStats{
		Local: c.byMethod[Local].Load(), Engine: c.byMethod[Engine].Load(), Bytes: c.byMethod[Bytes].Load(),
		Checks: c.checks.Load(), Mismatches: c.mismatches.Load(),
		TemplateFailures: c.templateFailures.Load(), EngineFailures: c.engineFailures.Load(),
	}
}

// NewHasher returns a Hasher that is usable at once.
func NewHasher(config HasherConfig) *Hasher {
	config.Log, config.Counters = cmp.Or(config.Log, slog.New(slog.DiscardHandler)), cmp.Or(config.Counters, new(Counters))
	life, cancel := context.WithCancel(context.Background())
	h := &Hasher{config: config, life: life}
	h.end = sync.OnceFunc(func() {
		cancel()
		h.sampling.Lock()
	})
	return h
}

// Close stops the checks in the background and waits for the one that may be
// running. Blocks goes on working. Without Close, a check ends by its own time limit.
func (h *Hasher) Close() { h.end() }

// Blocks returns the hashes of r's prompt, with the block size, EAGLE mode and
// adapter of layout and the salt of r. It never fails, and waits for the engine
// only when local tokens will not do. Once it returns, the body may be reused.
//
// There are no hashes for an Other request, a batch of chats, a generate route's media,
// one that continues a stored response, or if the block size is not positive.
func (h *Hasher) Blocks(ctx context.Context, r *Request, layout kv.Hasher) Blocks {
	return h.blocks(ctx, r, layout, true)
}

// BlocksAtOnce is Blocks for a request that must not wait for the engine.
func (h *Hasher) BlocksAtOnce(ctx context.Context, r *Request, layout kv.Hasher) Blocks {
	return h.blocks(ctx, r, layout, false)
}

func (h *Hasher) blocks(ctx context.Context, r *Request, layout kv.Hasher, mayAsk bool) Blocks {
	if r.API >= Other || r.PreviousResponseID != "" || layout.BlockSize <= 0 {
		return Blocks{Tokens: len(r.body.Raw()) / bytesPerToken, Method: Bytes}
	}
	if r.opaque {
		return r.opaqueBlocks()
	}
	layout.Salt = r.Salt
	s := shapeOf(r)
	b, localErr := h.ownBlocks(ctx, r, s, layout)
	b.Receipt = &Receipt{hasher: h}
	engineErr := errNotAsked
	fell := localErr != nil && !isBadRequest(localErr) // The engine will refuse a bad request: nothing is lost.
	if fell {
		b.Receipt.fault = h.faultOf(r, localErr)
	}
	if fell && mayAsk {
		engineErr = h.engineBlocks(ctx, r, s, layout, &b)
	}
	h.vouch(r, s, layout, &b)
	if r.Trial {
		return b
	}
	h.config.Counters.byMethod[b.Method].Add(1)
	if fell && ctx.Err() == nil {
		h.tell(s, b, localErr, engineErr)
	}
	if !r.hasIDs() && len(b.images) == 0 && (b.Method == Local || errors.Is(localErr, errDiffers)) {
		h.sample(r, s)
	}
	return b
}

func isBadRequest(err error) bool {
	return errors.Is(err, errNoPrompt) || errors.Is(err, errNoMessages) || errors.Is(err, errBadIDs)
}

func (h *Hasher) localBlocks(r *Request, s shape, layout kv.Hasher) (Blocks, error) {
	w := newWorkspace()
	defer w.release()
	switch {
	case r.hasIDs():
		var ok bool
		w.tokens, ok = r.prompt.AppendUint32s(w.tokens)
		if !ok {
			return Blocks{}, errBadIDs
		}
		b := blocksOf(h.config.Server.truncate(r, w.tokens, 0, 0), layout, Local)
		b.counted = true
		return b, nil
	case h.config.Codec == nil:
		return Blocks{}, errNoCodec
	case h.shapes[s].is(differs):
		return Blocks{}, errDiffers
	case r.Trial:
		return h.config.Codec.uncachedBlocks(w, r, layout)
	}
	return h.config.Codec.blocks(w, r, layout, h.config.Cache)
}

// engineBlocks replaces the hashes of b with those of the engine's tokens.
func (h *Hasher) engineBlocks(ctx context.Context, r *Request, s shape, layout kv.Hasher, b *Blocks) (err error) {
	var answer Answer
	switch {
	case len(b.images) > 0:
		return errMedia
	case r.Trial:
		answer, err = h.answer(ctx, r, r.engineTimeout())
	default:
		answer, err = h.ask(ctx, r, s)
	}
	if err == nil {
		receipt := b.Receipt
		*b = blocksOf(h.config.Server.truncate(r, answer.Tokens, 0, 0), layout, Engine)
		b.Receipt, b.counted = receipt, answer.Restated == nil
	}
	return err
}

// vouch settles how far b may be relied on, from what engines have made of requests like it.
func (h *Hasher) vouch(r *Request, s shape, layout kv.Hasher, b *Blocks) {
	receipt, known := b.Receipt, r.lengthIsKnown()
	if known {
		receipt.tokens = b.Tokens
	}
	switch {
	case len(b.images) > 0:
		receipt.images = b.images
		h.images.stretch(b, layout)
	case b.Method != Bytes && !r.hasIDs() && known:
		a := &h.shapes[s].audits[b.Method]
		receipt.audit, receipt.blocks = a, layout.Blocks(max(b.Tokens-tailTokens, 0))
		b.counted = b.counted || a.trust.Load() > 0
		if a.doubted() { // The router then keeps its own prediction, whatever events confirm.
			receipt.fault, b.Exact = cmp.Or(receipt.fault, Unconfirmed), max(b.Exact-1, 0)
		}
	}
	b.counted = b.counted && known
	if r.batch.Present() {
		b.Tokens = max(b.Tokens, r.batchTokens())
	}
}

// batchTokens estimates the tokens of all prompts of a batch.
func (r *Request) batchTokens() (tokens int) {
	for prompt := range r.batch.Elements() {
		tokens += estimateTokens(prompt)
	}
	return tokens
}

// estimateTokens takes a text or a list of ids.
func estimateTokens(prompt jsonscan.Value) (tokens int) {
	for range prompt.Elements() {
		tokens++
	}
	text, _ := prompt.Encoded()
	return tokens + (len(text)+bytesPerToken-1)/bytesPerToken
}
