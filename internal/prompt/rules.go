package prompt

import (
	"errors"
	"math/rand/v2"
	"strconv"
	"strings"

	"github.com/stoker-llm/stoker/internal/prompt/jsonscan"
)

// A Server is a program that turns requests into prompts in a way of its own.
type Server uint8

// The servers. One of which nothing is known is taken to read requests as vLLM does.
const (
	VLLM Server = iota
	VLLMRust
	SGLang
	LlamaCpp
)

// Rules is what decides an engine's prompts, beside its model's files. The zero
// value stands for the newest vLLM, started with no options.
type Rules struct {
	Server Server
	// Release is the server's version as it gives it, such as "0.32.0+cpu".
	Release string
	// Defaults is a JSON object of the chat_template_kwargs that apply unless a request gives its own.
	Defaults string
	// ToolParser and ReasoningParser are SGLang's tool_call_parser and reasoning_parser, on which its prompts depend.
	ToolParser, ReasoningParser string
}

// Before reports whether the release is older than 0.minor. One that cannot be read is the newest.
func (r Rules) Before(minor int) bool {
	first, rest, _ := strings.Cut(r.Release, ".")
	second, _, _ := strings.Cut(rest, ".")
	a, errA := strconv.Atoi(first)
	b, errB := strconv.Atoi(second)
	return errA == nil && errB == nil && a == 0 && b < minor
}

// An encoder writes the prompts of a model whose engine does so in code, and not by a chat template.
type encoder interface {
	// render reads a request of which isChat is true, and leaves its text in w.pieces.
	render(w *workspace, r *Request) error
}

// An encoder declines what it cannot be sure of, so that the engine is asked.
var (
	errUnknownField = errors.New("the request has a field whose effect on this model's prompt is not known")
	errUnknownRules = errors.New("it is not known how this engine writes this model's chats")
)

// An unknownEncoder stands for one that an engine has and we lack.
type unknownEncoder struct{}

func (unknownEncoder) render(*workspace, *Request) error { return errUnknownRules }

// encoders has a function for each such family of models. It returns nil unless the
// engine would use that encoder for c's model under c.rules, and may replace c.tokenizer.
var encoders = []func(c *Codec) encoder{harmonyFor, deepSeekFor, kimiFor, mistralFor}

// Under returns the Codec of an engine that runs c's files under these rules. It is cheap, as the two share their tables.
func (c *Codec) Under(rules Rules) *Codec {
	under := c.model.codec(rules)
	for _, encoderFor := range encoders {
		under.encoder = encoderFor(under)
		if under.encoder != nil {
			break
		}
	}
	return under
}

// codec returns a Codec that renders every chat with the model's template.
func (m *model) codec(rules Rules) *Codec {
	defaults, _ := jsonscan.Parse(rules.Defaults) // After a fault there are none.
	return &Codec{defaults: defaults, model: m, tokenizer: m.tokenizer, rules: rules, id: rand.Uint64()}
}
