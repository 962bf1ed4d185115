package migrate

import (
	"cmp"
	"errors"
	"slices"
	"strings"

	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/proxy/dialect"
)

// A plan chooses among the ways to extend a prompt.
type plan struct {
	tokenizer
	cut
	failed [ways]bool
	closed bool // The reasoning has ended, though no text has come.

	media bool
	// reasoningTokens is how many of the reply's tokens count as reasoning, and closing is those that end it.
	reasoningTokens int
	closing         []uint32
	// lead is white space that ends the prompt, and that the client would have had at the start of its text.
	lead string
	// trims says that the engine's parser takes the white space off the reasoning.
	trims bool
}

// completion needs no check, since the text follows the prompt directly. With no tokenizer, each of its pieces counts as a token.
func (p *plan) completion(pieces int) (sequel Sequel, err error) {
	if !p.Engine.Traits().Continues && p.Request.MaxTokens == 0 { // Its default limit is unknown.
		return sequel, errEngine
	}
	p.before, err = p.Tokens(p.Request)
	if err != nil {
		p.before, p.text, p.healed = nil, p.sent(), ""
	}
	r, err := p.longerCompletion(p.text)
	if err != nil {
		return sequel, err
	}
	if after, err := p.Tokens(r); err == nil && p.before != nil {
		pieces = max(len(after)-len(p.before), 0)
	}
	return Sequel{Prompt: r, API: prompt.Completion, Carried: pieces, request: r}, nil
}

func (p *plan) chat() (sequel Sequel, err error) {
	p.request, p.media, err = asChat(p.Request, p.Rules)
	if err != nil {
		return sequel, errPrompt
	}
	if p.media && p.Request.API != prompt.Chat { // The chat has only their markers.
		return sequel, errMedia
	}
	p.before, err = p.Tokens(p.Request)
	if err != nil {
		return sequel, errTokenizer
	}
	if p.spellsSpecial(p.reasoning + p.text) {
		return sequel, errSpecial
	}
	if p.isHarmony() {
		return p.harmony()
	}
	reply, err := p.replyTokens()
	if err != nil {
		return sequel, err
	}
	reasons := p.reasoning != "" || p.open == dialect.Reasoning
	sequel = Sequel{API: prompt.Chat, Carried: len(reply), answering: reasons && p.open == dialect.Text}
	if p.open == dialect.Text && !p.failed[byText] {
		if r, growth, ok := p.openMessage(reply); ok {
			sequel.Prompt, sequel.request, sequel.Carried = r, r, growth
			return sequel, nil
		}
	}
	if !reasons && !p.textComesFirst(reply) {
		return sequel, errTemplate
	}
	// vLLM takes tokens on its chat route only if it is told to, from some release on.
	if sequel, err = p.exactly(sequel, byTokens, reply); !errors.Is(err, errIgnored) {
		return sequel, err
	}
	if p.open == dialect.Text && has(p.request, "tools") || p.open == dialect.Reasoning && len(p.closing) != 1 {
		return sequel, err
	}
	return p.exactly(sequel, byCompletion, reply)
}

// exactly completes a sequel that gives the engine its prompt as tokens.
func (p *plan) exactly(sequel Sequel, by way, reply []uint32) (Sequel, error) {
	limit := cmp.Or(p.request.MaxTokens, max(p.MaxContext-len(p.before), 0)) // A chat needs none, but a completion would get 16.
	switch {
	case p.failed[by]:
		return sequel, errIgnored
	case by == byCompletion && limit <= len(reply) && p.request.MaxTokens == 0:
		return sequel, errPrompt
	case p.media:
		return sequel, errMedia
	case p.Engine.Traits().TokensField == nil || has(p.Request, "kv_transfer_params"):
		return sequel, errTemplate
	}
	sequel.way, sequel.tokens, sequel.Carried = by, slices.Concat(p.before, reply), len(reply)
	r, err := asCompletion(p.request, sequel.tokens, limit)
	sequel.Prompt, sequel.request = r, p.request
	if by == byCompletion {
		sequel.API, sequel.request = prompt.Completion, r
		if p.open == dialect.Reasoning {
			sequel.fields = []prompt.Field{{Name: "stop_token_ids", Value: tokenList(p.closing)}}
		}
	}
	return sequel, err
}

// harmony goes on with a reply of gpt-oss's, which is a message of reasoning and then one of text, or a call.
func (p *plan) harmony() (Sequel, error) {
	const analysis, next, final = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"
	written := ""
	if p.reasoning != "" || p.open == dialect.Reasoning {
		written = analysis + p.reasoning
	}
	switch {
	case p.open == dialect.Reasoning:
	case p.closed && (!p.failed[byTokens] || has(p.request, "tools")):
		written += next
	case has(p.request, "tools"):
		return Sequel{}, errPreamble
	case written == "":
		written = final + p.text
	default:
		written += next + final + p.text
	}
	reply, err := p.textTokens(written)
	thinking, err2 := p.textTokens(p.reasoning)
	end, err3 := p.textTokens("<|end|>")
	if cmp.Or(err, err2, err3) != nil {
		return Sequel{}, errTokenizer
	}
	p.reasoningTokens, p.closing = len(thinking), end
	if strings.HasSuffix(written, next) { // The engine's parsers can start only between two messages.
		return p.exactly(Sequel{API: prompt.Chat}, byTokens, reply)
	}
	return p.exactly(Sequel{}, byCompletion, reply)
}
