package migrate

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/proxy/dialect"
)

// A tokenizer works out the tokens that the model has written. Clients get those as text, without
// the markers round the reasoning, so it learns the markers from the chat template.
type tokenizer struct {
	Origin
	request *prompt.Request // The origin's, as a chat.
	before  []uint32        // The first prompt.
	anchors map[string][]uint32
	spaces  map[uint32]string
}

// textTokens returns the tokens of text in the middle of a prompt. Some
// tokenizers treat the start specially, so it goes after an anchor that it does not join.
func (t *tokenizer) textTokens(text string) ([]uint32, error) {
	if text == "" {
		return nil, nil
	}
	tokenize := func(text string) ([]uint32, error) {
		body := fmt.Appendf(nil, `{"model":%s,"prompt":%s,"add_special_tokens":false}`, prompt.Quote(t.Request.Model), prompt.Quote(text))
		r, err := prompt.Parse(prompt.Completion, body)
		if err != nil {
			return nil, err
		}
		return t.Tokens(r)
	}
	if t.anchors == nil {
		t.anchors = map[string][]uint32{}
	}
	for _, anchor := range []string{"0", "a\n"} {
		if t.anchors[anchor] == nil {
			alone, err := tokenize(anchor)
			if err != nil {
				return nil, errTokenizer
			}
			t.anchors[anchor] = alone
		}
		if both, err := tokenize(anchor + text); err != nil {
			return nil, errTokenizer
		} else if alone := t.anchors[anchor]; hasPrefix(both, alone) {
			return both[len(alone):], nil
		}
	}
	return nil, errPrompt
}

func hasPrefix(tokens, prefix []uint32) bool {
	return len(tokens) >= len(prefix) && slices.Equal(tokens[:len(prefix)], prefix)
}

// specialForm matches the names that most models give their special tokens.
var specialForm = regexp.MustCompile(`<[|｜][^<>\s]{1,40}[|｜]>|</?(s|(start|end)_of_turn)>`)

// spellsSpecial reports whether text has what a tokenizer would take for a special token. The model may have written it in pieces.
func (t *tokenizer) spellsSpecial(text string) bool {
	const mostChecked = 8
	names := specialForm.FindAllString(text, -1)
	slices.Sort(names)
	names = slices.Compact(names)
	return len(names) > mostChecked || slices.ContainsFunc(names, func(name string) bool {
		tokens, _ := t.textTokens(name)
		return len(tokens) == 1
	})
}

// isHarmony reports whether the prompt ends as one in gpt-oss's format does.
func (t *tokenizer) isHarmony() bool {
	end, _ := t.textTokens("<|start|>assistant")
	return len(end) == 2 && len(t.before) >= 2 && slices.Equal(t.before[len(t.before)-2:], end)
}

// The template is asked about a reply whose reasoning and text are these. Digits join no marker.
const probeReasoning, probeText = "7", "8"

// probe returns what the template puts before each of the words, in a reply that has them.
// The reply follows a short prompt with the request's own options.
func (t *tokenizer) probe(reply string, words ...string) (leads [][]uint32, err error) {
	const question = `[{"role":"user","content":"Hello"}`
	render := func(messages string, open bool) ([]uint32, error) {
		fields := append(continuing(messages, open), prompt.Field{Name: "tools", Value: "null"}, prompt.Field{Name: "tool_choice", Value: `"none"`})
		r, err := prompt.Parse(prompt.Chat, t.request.AppendWith(nil, fields...))
		if err != nil {
			return nil, err
		}
		return t.Tokens(r)
	}
	asked, err := render(question+"]", false)
	if err != nil || len(asked) == 0 || len(t.before) == 0 || asked[len(asked)-1] != t.before[len(t.before)-1] {
		return nil, errTemplate
	}
	// Some engines leave the reasoning out of the last message.
	for _, after := range []string{"", `,{"role":"assistant","content":"."}`} {
		rest, err := render(question+","+reply+after+"]", true)
		if err != nil || !hasPrefix(rest, asked) {
			continue
		}
		rest, leads = rest[len(asked):], nil
		for _, word := range words {
			if token, _ := t.textTokens(word); len(token) == 1 && slices.Contains(rest, token[0]) {
				at := slices.Index(rest, token[0])
				leads, rest = append(leads, rest[:at]), rest[at+1:]
			}
		}
		if len(leads) == len(words) {
			return leads, nil
		}
	}
	return nil, errTemplate
}

// A marker is tokens that a parser takes out of a reply, with the white space round them, which it may or may not.
type marker struct {
	before, after string
	tokens        []uint32
}

func (t *tokenizer) marker(tokens []uint32) (m marker) {
	if t.spaces == nil {
		t.spaces = map[uint32]string{}
		for _, space := range []string{"\n", "\n\n", " "} {
			if token, _ := t.textTokens(space); len(token) == 1 {
				t.spaces[token[0]] = space
			}
		}
	}
	for n := len(tokens) - 1; n >= 0 && t.spaces[tokens[n]] != ""; n-- {
		m.after, tokens = t.spaces[tokens[n]]+m.after, tokens[:n]
	}
	for len(tokens) > 0 && t.spaces[tokens[0]] != "" {
		m.before, tokens = m.before+t.spaces[tokens[0]], tokens[1:]
	}
	m.tokens = tokens
	return m
}

// spaceBefore returns the template's white space, unless the parser has left the model's own at the start of text.
func spaceBefore(text, space string) string {
	if space == "" || strings.HasPrefix(text, space[:1]) {
		return ""
	}
	return space
}

// replyTokens returns the tokens with which the model wrote the reply, up to the cut.
func (p *plan) replyTokens() ([]uint32, error) {
	if p.reasoning == "" && p.open == dialect.Text {
		return p.textTokens(p.text)
	}
	if _, prefilled := p.prefill(); prefilled {
		return nil, errPrompt
	}
	leads, err := p.probe(assistant(probeReasoning, probeText), probeReasoning, probeText)
	if err != nil {
		return nil, err
	}
	start, end := p.marker(leads[0]), p.marker(leads[1])
	p.closing = end.tokens
	if len(p.closing) == 0 {
		return nil, errTemplate
	}
	opening, err := p.textTokens(start.before)
	opening = append(opening, start.tokens...)
	p.trims = spaceBefore(p.reasoning+p.healed, start.after) != ""
	reasoning, text, closing := p.reasoning, "", []uint32(nil)
	if p.open == dialect.Reasoning {
		reasoning = spaceBefore(p.sent(), start.after) + reasoning
	} else {
		if end.before != "" && !strings.HasSuffix(reasoning, end.before[:1]) {
			reasoning += end.before
		}
		reasoning, text, closing = spaceBefore(reasoning, start.after)+reasoning, spaceBefore(p.sent(), end.after)+p.text, end.tokens
		if p.closed && start.after != "" && !p.trims {
			p.lead = end.after
		}
	}
	thinking, err2 := p.textTokens(reasoning)
	answer, err3 := p.textTokens(text)
	if len(p.closing) == 1 && slices.Contains(thinking, end.tokens[0]) {
		return nil, errSpecial
	}
	p.reasoningTokens = len(thinking)
	if p.Engine.Traits().CountsMarkers {
		p.reasoningTokens += len(opening) + len(closing)
	} else if space, _ := p.textTokens(start.after); p.trims {
		p.reasoningTokens -= len(space)
	}
	return slices.Concat(opening, thinking, closing, answer), cmp.Or(err, err2, err3)
}

// textComesFirst reports whether a reply with no reasoning can have been written with nothing before its text.
// Where the template has markers there, it can only if they are in the text, since the engine has no parser for them.
func (p *plan) textComesFirst(reply []uint32) bool {
	if _, prefilled := p.prefill(); prefilled || len(reply) == 0 {
		return true
	}
	leads, err := p.probe(assistant("", probeText), probeText)
	if err != nil {
		return false
	}
	lead := p.marker(leads[0]).tokens
	return len(lead) == 0 || lead[0] == reply[0]
}

// openMessage returns the chat with the reply as its last message, and by how many tokens that has grown.
// It reports false unless that gives the model its first prompt and then the reply's own tokens, with nothing after them.
func (p *plan) openMessage(reply []uint32) (r *prompt.Request, growth int, ok bool) {
	if len(reply) == 0 {
		return p.request, 0, p.Request.API == prompt.Chat || p.gives(p.request, p.before)
	}
	r, err := p.longerChat(p.reasoning, p.text)
	if err != nil {
		return nil, 0, false
	}
	after, err := p.Tokens(r)
	if err != nil {
		return nil, 0, false
	}
	growth = max(len(after)-len(p.before), 0)
	if slices.Equal(after, slices.Concat(p.before, reply)) {
		return r, growth, true
	}
	if p.reasoning != "" || len(p.before) == 0 {
		return nil, 0, false
	}
	// Two changes at the reply's start do no harm: its first token may join the prompt's last, and a template may trim it.
	kept := len(p.before) - 1
	if growth == len(reply)-1 && hasPrefix(after, p.before[:kept]) && len(after) > kept && slices.Equal(after[kept+1:], reply[1:]) && after[kept] != p.before[kept] {
		return r, growth, true
	}
	trimmed, err := p.textTokens(strings.TrimLeftFunc(p.text, unicode.IsSpace))
	return r, growth, err == nil && len(trimmed) > 0 && slices.Equal(after, slices.Concat(p.before, trimmed))
}

func (t *tokenizer) gives(r *prompt.Request, want []uint32) bool {
	tokens, err := t.Tokens(r)
	return err == nil && slices.Equal(tokens, want)
}
