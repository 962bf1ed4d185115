package prompt

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"

	"github.com/stoker-llm/stoker/internal/prompt/jinja"
	"github.com/stoker-llm/stoker/kv"
)

// HasherConfig configures a Hasher. Every field may be zero.
type HasherConfig struct {
	// Model is the name by which the engines know the model.
	Model  string
	Remote Remote
	Cache  *Cache
	Log    *slog.Logger
}

// A Hasher turns one model's requests into block hashes, by the best Method
// that works for each. It is safe for concurrent use.
type Hasher struct {
	config HasherConfig
	codec  atomic.Pointer[Codec]
	shapes [shapeCount]shapeState
	outage backoff // of the engine's routes as a whole

	byMethod                         [Bytes + 1]atomic.Uint64
	checks, mismatches               atomic.Uint64
	templateFailures, engineFailures atomic.Uint64
	told                             sync.Map // of notice
	// sampling is locked while a check runs in the background, and for good by Close.
	sampling sync.Mutex
	life     context.Context
	end      func()
}

// HasherStats counts what a Hasher has done.
type HasherStats struct {
	// Local, Engine and Bytes count prompts by Method.
	Local, Engine, Bytes uint64
	// Checks counts comparisons with the engine, and Mismatches those that differed.
	Checks, Mismatches uint64
	// TemplateFailures counts requests that could not be rendered here, and
	// EngineFailures calls to the engine that brought no tokens.
	TemplateFailures, EngineFailures uint64
}

// NewHasher returns a Hasher that is usable at once: until Adopt gives it a
// Codec it asks the engine, or else hashes bytes.
func NewHasher(config HasherConfig) *Hasher {
	if config.Log == nil {
		config.Log = slog.New(slog.DiscardHandler)
	}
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

// Stats returns the counts so far.
func (h *Hasher) Stats() HasherStats {
	return HasherStats{
		Local: h.byMethod[Local].Load(), Engine: h.byMethod[Engine].Load(), Bytes: h.byMethod[Bytes].Load(),
		Checks: h.checks.Load(), Mismatches: h.mismatches.Load(),
		TemplateFailures: h.templateFailures.Load(), EngineFailures: h.engineFailures.Load(),
	}
}

// Blocks returns the hashes of r's prompt, with the block size, EAGLE mode and
// adapter of layout and the salt of r. It never fails, and waits for the engine
// only when local tokens will not do. Once it returns, the body may be reused.
//
// There are no hashes for an Other request, for one that continues a stored
// response, or if the block size is not positive.
func (h *Hasher) Blocks(ctx context.Context, r *Request, layout kv.Hasher) Blocks {
	if r.API >= Other || r.PreviousResponseID != "" || layout.BlockSize <= 0 {
		return Blocks{Tokens: len(r.body.Raw()) / bytesPerToken, Method: Bytes}
	}
	layout.Salt = r.Salt
	b := h.blocks(ctx, r, layout)
	h.byMethod[b.Method].Add(1)
	b.counted = b.counted && r.lengthIsKnown()
	if r.batch.Present() {
		b.Tokens = max(b.Tokens, r.batchTokens())
	}
	return b
}

// batchTokens estimates the tokens of all prompts of a batch.
func (r *Request) batchTokens() (tokens int) {
	for prompt := range r.batch.Elements() {
		text, _ := prompt.Encoded()
		tokens += (len(text) + bytesPerToken - 1) / bytesPerToken
		for range prompt.Elements() {
			tokens++
		}
	}
	return tokens
}

var (
	errNoCodec = errors.New("no tokenizer is loaded")
	errDiffers = errors.New("our tokens differ from the engine's")
	errMedia   = errors.New("the engine is not asked about images")
)

func (h *Hasher) blocks(ctx context.Context, r *Request, layout kv.Hasher) Blocks {
	s := shapeOf(r)
	b, hasMedia, localErr := h.ownBlocks(ctx, r, s, layout)
	if localErr == nil {
		return b
	}
	if isBadRequest(localErr) {
		return b // The engine will refuse it: nothing is lost.
	}
	engineErr := errMedia
	if !hasMedia {
		var tokens []uint32
		if tokens, engineErr = h.ask(ctx, r, s); engineErr == nil {
			b = blocksOf(r.truncate(tokens, 0, 0), layout, Engine)
			b.counted = true
		}
	}
	if ctx.Err() == nil {
		h.tell(s, b.Method, localErr, engineErr)
	}
	return b
}

func isBadRequest(err error) bool {
	return errors.Is(err, errNoPrompt) || errors.Is(err, errNoMessages) || errors.Is(err, errBadIDs)
}

func (h *Hasher) localBlocks(r *Request, s shape, layout kv.Hasher) (Blocks, error) {
	w := newWorkspace()
	defer w.release()
	if r.hasIDs() {
		var ok bool
		w.tokens, ok = r.prompt.AppendUint32s(w.tokens)
		if !ok {
			return Blocks{}, errBadIDs
		}
		b := blocksOf(r.truncate(w.tokens, 0, 0), layout, Local)
		b.counted = true
		return b, nil
	}
	codec := h.codec.Load()
	if codec == nil {
		return Blocks{}, errNoCodec
	}
	verdict := h.shapes[s].verdict.Load()
	if verdict == differs {
		h.sample(codec, r, s)
		return Blocks{}, errDiffers
	}
	b, err := codec.blocks(w, r, layout, h.config.Cache)
	if err != nil {
		if !isBadRequest(err) {
			h.templateFailures.Add(1)
		}
		return Blocks{}, err
	}
	if !w.hasMedia {
		b.counted = verdict == agrees
		h.sample(codec, r, s)
	}
	return b, nil
}

// mend is the advice that goes with every fall from local tokens.
const mend = "give --tokenizer a folder with the tokenizer.json and chat template that the engine runs"

// A notice is something that is logged once.
type notice struct {
	shape   shape
	method  Method
	noCodec bool
}

// tell logs the first fall of a shape to each method.
func (h *Hasher) tell(s shape, method Method, localErr, engineErr error) {
	n := notice{s, method, errors.Is(localErr, errNoCodec)}
	if n.noCodec {
		n.shape = 0 // Every shape suffers alike.
	}
	if method == Engine && (n.noCodec || errors.Is(localErr, errDiffers)) {
		return // The check has said so, or the caller will if no codec turns up.
	}
	if _, told := h.told.LoadOrStore(n, true); told {
		return
	}
	cause := localErr.Error()
	if _, raised := errors.AsType[*jinja.RaisedError](localErr); raised {
		cause = "the chat template refuses the request" // Its message may quote the prompt.
	}
	log := h.config.Log.With("model", h.config.Model, "requests", s.String(), "cause", cause)
	if method == Engine {
		log.Warn("asking the engine for tokens, which adds a round trip to each request", "fix", mend)
	} else {
		log.Warn("routing on the bytes of requests: conversations still stick, but the engines' cache events go unused",
			"engine", engineErr.Error(), "fix", mend)
	}
}
