package prompt

import (
	"errors"

	"github.com/stoker-llm/stoker/internal/prompt/jinja"
)

// A Fault is why a prompt was not hashed exactly from our own tokens.
type Fault uint8

// The faults.
const (
	NoFault          Fault = iota
	NoTokenizer            // There is no codec.
	TokenizerDiffers       // The engine makes other tokens of plain text.
	TemplateDiffers        // It does so only of a chat.
	TemplateFails          // The request could not be rendered here.
	Unconfirmed            // The engine's counts or events show that it read such requests otherwise.
	// Faults is their number.
	Faults
)

var (
	errNoCodec  = errors.New("no tokenizer is loaded")
	errDiffers  = errors.New("our tokens differ from the engine's")
	errMedia    = errors.New("the engine is not asked about images")
	errNotAsked = errors.New("requests do not wait for it while other workers of the model need no round trip")
)

// faultOf names the fault behind an error of localBlocks.
func (h *Hasher) faultOf(r *Request, err error) Fault {
	switch {
	case errors.Is(err, errNoCodec):
		return NoTokenizer
	case !errors.Is(err, errDiffers):
		return TemplateFails
	case !r.isChat() || h.Standing() == TokenizerDiffers:
		return TokenizerDiffers
	}
	return TemplateDiffers
}

// Standing returns the fault that even the plainest requests meet, if there is one.
func (h *Hasher) Standing() Fault {
	switch {
	case h.config.Codec == nil:
		return NoTokenizer
	case h.shapes[shape(Completion)*shapesPerAPI].is(differs):
		return TokenizerDiffers
	case h.shapes[shape(Chat)*shapesPerAPI].is(differs):
		return TemplateDiffers
	}
	return NoFault
}

// Served counts the prompts that engines have served, by their Fault.
func (h *Hasher) Served() (counts [Faults]uint64) {
	for fault := range counts {
		counts[fault] = h.served[fault].Load()
	}
	return counts
}

// TemplateFailure says why a request last could not be rendered. It quotes no prompt.
func (h *Hasher) TemplateFailure() string {
	cause, _ := h.templateFailure.Load().(string)
	return cause
}

// mend is the advice that goes with every fall from local tokens.
const mend = "give --tokenizer a folder with the tokenizer.json and chat template that the engine runs, and --chat-template-kwargs its defaults"

// A notice is something that is logged once.
type notice struct {
	shape   shape
	method  Method
	noCodec bool
}

// tell logs the first fall of a shape to each method.
func (h *Hasher) tell(s shape, b Blocks, localErr, engineErr error) {
	cause, fault := localErr.Error(), b.Receipt.fault
	if _, raised := errors.AsType[*jinja.RaisedError](localErr); raised {
		cause = "the chat template refuses the request" // Its message may quote the prompt.
	}
	n := notice{s, b.Method, fault == NoTokenizer}
	switch {
	case fault == TemplateFails:
		h.config.Counters.templateFailures.Add(1)
		h.templateFailure.Store(cause)
	case b.Method == Engine:
		return // The check has said so, or whoever found no codec.
	case n.noCodec:
		n.shape = 0 // Every shape suffers alike.
	}
	if _, told := h.told.LoadOrStore(n, true); told {
		return
	}
	log := h.config.Log.With("model", h.config.Model, "requests", s.String(), "cause", cause)
	if b.Method == Engine {
		log.Warn("asking the engine for tokens, which adds a round trip to each request", "fix", mend)
	} else {
		log.Warn("routing on the bytes of requests: conversations still stick, but the engines' cache events go unused",
			"engine", engineErr.Error(), "fix", mend)
	}
}
