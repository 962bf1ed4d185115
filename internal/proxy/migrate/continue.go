package migrate

import (
	"cmp"
	"errors"
	"slices"
	"strings"
	"unicode"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/proxy/dialect"
)

// A way is how another engine is brought to where the last one stopped. They are tried in this order.
type way uint8

const (
	// byText adds the reply to a completion's prompt, or to a chat as a message that is left open.
	byText way = iota
	// byTokens gives the chat route the tokens of the prompt and the reply.
	byTokens
	// byCompletion gives them to the completions route. That has no parsers, so it writes only
	// the rest of the reasoning, or of a text that no call can follow.
	byCompletion
	// byReplay sends the request again, and checks that the reply repeats what the client has.
	byReplay
	ways
)

// longestWord bounds the bytes that are written again to heal a cut.
const longestWord = 24

// An Origin is the request that a Stream answers, and what is known of the engine that failed it.
type Origin struct {
	Request *prompt.Request
	Engine  engine.Kind
	Rules   prompt.Rules
	// MaxContext is the most tokens that the model takes, or 0 if that is unknown.
	MaxContext int
	// Tokens tokenizes as the model does, or fails.
	Tokens func(*prompt.Request) ([]uint32, error)
	// PromptTokens is an estimate, for when Tokens fails.
	PromptTokens int
}

// A Sequel says how a stream goes on. It has one of Prompt and Ending.
type Sequel struct {
	// Prompt is a request with the prompt that the next engine will have, for routing.
	Prompt *prompt.Request
	// API is the route to which Body goes. The engine's events go through Stitch.
	API prompt.API
	// Ending is the events that close a stream which needs no more output.
	Ending []byte
	// Carried is the number of the reply's tokens that Prompt has, or that came before Ending.
	Carried int

	way     way
	first   engine.Kind
	request *prompt.Request
	fields  []prompt.Field // To be set in request.
	tokens  []uint32
	// answering says that the reasoning is over. Translated says that the client speaks another API.
	answering, translated bool
}

// Continue works out how the stream goes on, after Rewind. Its errors complete the sentence "the reply cannot be continued:".
func (s *Stream) Continue(o Origin) (Sequel, error) {
	if s.reply.Whole() {
		return Sequel{Ending: s.reply.End(nil, "", nil), Carried: s.reply.Pieces()}, nil
	}
	err := cmp.Or(s.barred, s.reply.Obstacle())
	if errors.Is(err, dialect.ErrFraming) && !s.repeatable { // Nothing was withheld if there was a greater obstacle.
		err = cmp.Or(s.limitation(), err)
	}
	if err != nil {
		return Sequel{}, err
	}
	if s.Length() > 0 {
		var sequel Sequel
		if sequel, err = s.extend(o); err == nil {
			return sequel, nil
		} else if !s.repeatable {
			return Sequel{}, err
		}
	}
	s.seam = newSeam(o.Request, byReplay, o.Request.API)
	for _, b := range s.reply.Blocks() {
		if len(b.Text) > 0 || b.Kind == dialect.Call {
			s.seam.expect(b.Kind, b.Name, string(b.Text))
		}
	}
	return Sequel{Prompt: o.Request, API: o.Request.API, way: byReplay, request: o.Request}, nil
}

// CanContinue reports whether Continue would succeed if the attempt failed now. It changes nothing.
func (s *Stream) CanContinue(o Origin) bool {
	trial := *s
	trial.reply = s.reply.Clone()
	trial.Rewind()
	_, err := trial.Continue(o)
	return err == nil
}

// A cut is the reply so far, as the next engine is to have it.
type cut struct {
	reasoning, text string
	// open is the kind that the engine goes on with. Healed is its end, which the engine is to write again.
	open   dialect.Kind
	healed string
}

// sent returns all that the client has of the open kind.
func (c *cut) sent() string {
	if c.open == dialect.Text {
		return c.text + c.healed
	}
	return c.reasoning + c.healed
}

// cut takes back the last word where that may not end with a token: parsers and stop strings
// hold some characters back, and white space joins with what follows.
func (s *Stream) cut(r *prompt.Request) cut {
	reasoning, text, _ := s.output()
	c := cut{reasoning: string(reasoning), text: string(text)}
	open := &c.text
	if c.text == "" && s.thought != s.Length() {
		c.open, open = dialect.Reasoning, &c.reasoning
	}
	doubtful := c.reasoning != "" || has(r, "tools") || s.engine.CutsWords && has(r, "stop", "stop_sequences") || trimEnd(*open) != *open
	if doubtful && s.unhealed != s.Length() && s.thought != s.Length() {
		kept := beforeLastWord(*open)
		*open, c.healed = kept, (*open)[len(kept):]
	}
	return c
}

func trimEnd(text string) string { return strings.TrimRightFunc(text, unicode.IsSpace) }

// beforeLastWord cuts text before its last word, if that is near the end. Some tool
// parsers take a leading bracket for a call, so a word that starts with one does not count.
func beforeLastWord(text string) string {
	rest := trimEnd(text)
	for rest != "" {
		start := strings.LastIndexAny(rest, " \t\n") + 1
		if len(text)-start > longestWord {
			return text
		}
		word := rest[start:]
		if rest = trimEnd(rest[:start]); word[0] != '{' && word[0] != '[' {
			return text[:max(len(rest), strings.LastIndexByte(text[:start], '\n')+1)] // A line's end may be one token with what it follows.
		}
	}
	return ""
}

// extend returns the sequel that has the reply so far in its prompt, and sets up the seam for it.
func (s *Stream) extend(o Origin) (Sequel, error) {
	if err := s.limitation(); err != nil {
		return Sequel{}, err
	}
	p := plan{tokenizer: tokenizer{Origin: o}, cut: s.cut(o.Request), failed: s.failed, closed: s.thought == s.Length()}
	choose := p.chat
	if o.Request.API == prompt.Completion {
		choose = func() (Sequel, error) { return p.completion(s.reply.Pieces()) }
	}
	sequel, err := choose()
	if (errors.Is(err, errTemplate) || errors.Is(err, errIgnored)) && p.healed != "" { // The template may not show what was left as it is.
		s.unhealed = s.Length()
		return s.extend(o)
	} else if err != nil {
		return Sequel{}, err
	}
	if limit := outputLimit(o); limit > 0 && sequel.Carried >= limit {
		usage := dialect.Counted(cmp.Or(len(p.before), o.PromptTokens), limit)
		usage.Reasoning = p.reasoningTokens
		return Sequel{Ending: s.reply.End(nil, dialect.Limited, &usage), Carried: limit}, nil
	}
	sequel.first, sequel.translated = o.Engine, sequel.API != o.Request.API
	sequel.fields = append(sequel.fields, budget(o, sequel.request, sequel.Carried)...)

	m := newSeam(o.Request, sequel.way, sequel.API)
	m.open, m.given, m.closing, m.lead, m.trims = p.open, p.text, p.closing, p.lead, p.trims
	m.answering = sequel.answering || p.closed && s.engine.CountsMarkers // Such an engine counts until it meets one.
	m.carried, m.carriedReasoning, m.promptTokens = sequel.Carried, p.reasoningTokens, cmp.Or(len(p.before), o.PromptTokens)
	m.counted = o.Request.API != prompt.Completion && !p.media
	if m.watchStops(sequel.request, p.sent()); p.healed != "" {
		m.expect(p.open, "", p.healed)
	}
	s.seam = m
	return sequel, nil
}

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
	if p.before, err = p.Tokens(p.Request); err != nil {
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
	if p.request, p.media, err = asChat(p.Request, p.Rules); err != nil {
		return sequel, errPrompt
	}
	if p.media && p.Request.API != prompt.Chat { // The chat has only their markers.
		return sequel, errMedia
	}
	if p.before, err = p.Tokens(p.Request); err != nil {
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
