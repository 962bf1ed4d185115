package mock

import (
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/prompt"
)

// These mark the parts of a turn. All but argumentsKey are single tokens.
const (
	thinkStart, thinkEnd = "<think>", "</think>"
	callStart, callEnd   = "<tool_call>", "</tool_call>"
	argumentsKey         = `, "arguments": `
	turnEnd              = "<|im_end|>"
)

type blockKind uint8

const (
	textBlock blockKind = iota
	reasoningBlock
	callBlock
)

// A block is a run of text or of reasoning, or one tool call with its arguments as text.
type block struct {
	kind           blockKind
	text, name, id string
}

// A delta is what one token adds to a block. Its text is ready to stand in a JSON string.
// The zero value is a token that the client hears nothing of.
type delta struct {
	kind  blockKind
	block int
	opens bool
	text  string
}

// A parsed is an output as an engine's parsers make it out.
type parsed struct {
	blocks          []block
	deltas          []delta // for each token
	reasoningTokens []int   // up to and with each token
}

// A parser finds reasoning and tool calls in an output, as vLLM's does for Qwen3.
type parser struct {
	parsed
	findsReasoning, findsCalls bool
	// trims drops the newlines round reasoning, which are otherwise passed on.
	trims bool
	// countsMarkers takes the tokens that open and close the reasoning for part of it, as SGLang does.
	countsMarkers bool

	state blockKind
	text  strings.Builder // of the last block
	// held is a call's opening, or white space that is dropped if a call follows.
	held        string
	inArguments bool
}

// newParser starts where the engine's would. vLLM looks at the prompt, and SGLang at the request.
func (s *Server) newParser(j *job, q *sequence) *parser {
	p := &parser{findsReasoning: j.request.API != prompt.Completion, trims: s.config.TrimReasoning, countsMarkers: s.config.Engine == SGLang}
	p.findsCalls = j.fields["tools"].Get("0").Exists() && j.fields["tool_choice"].Str != "none" && j.fields["tool_choice"].Get("type").Str != "none"
	written := string(s.author.tokenizer.AppendText(nil, q.tokens[q.turn:q.PromptTokens]))
	reasons := p.findsReasoning && strings.Contains(written, thinkStart) && !strings.Contains(written, thinkEnd)
	if s.config.Engine == SGLang && j.request.API == prompt.Chat {
		effort := j.fields["reasoning_effort"].Str
		p.findsReasoning = j.fields["separate_reasoning"].Type != gjson.False
		reasons = p.findsReasoning && (j.fields["chat_template_kwargs"].Get("enable_thinking").Bool() || effort != "" && effort != "none")
	}
	if reasons {
		p.state = reasoningBlock
	}
	return p
}

func (p *parser) parse(words []string) *parsed {
	count := 0
	for _, word := range words {
		marker := word == thinkStart || word == thinkEnd
		if marker && p.countsMarkers && p.findsReasoning || !marker && p.state == reasoningBlock {
			count++
		}
		p.deltas, p.reasoningTokens = append(p.deltas, p.take(word)), append(p.reasoningTokens, count)
	}
	return &p.parsed
}

func (p *parser) take(word string) delta {
	switch {
	case word == turnEnd:
	case p.findsReasoning && word == thinkStart:
		p.state = reasoningBlock
	case p.findsReasoning && word == thinkEnd:
		p.state = textBlock
	case p.findsCalls && word == callStart:
		p.state, p.held = callBlock, ""
	case p.state == callBlock:
		return p.takeCall(word)
	case p.trims && word == "\n":
	case p.findsCalls && p.state == textBlock && word == "\n":
		p.held += word
	default:
		word, p.held = p.held+word, ""
		return p.add(word, len(p.blocks) == 0 || p.blocks[len(p.blocks)-1].kind != p.state)
	}
	return delta{}
}

func (p *parser) takeCall(word string) delta {
	switch {
	case word == callEnd:
		p.state, p.held = textBlock, ""
	case p.inArguments:
		d := p.add(word, false)
		p.inArguments = word != "}" || !gjson.Valid(p.blocks[d.block].text)
		return d
	case strings.HasSuffix(p.held+word, argumentsKey):
		d := p.add("", true)
		p.blocks[d.block].name, p.blocks[d.block].id = gjson.Get(p.held, "name").Str, "chatcmpl-tool-"+newID()
		p.held, p.inArguments = "", true
		return d
	default:
		p.held += word
	}
	return delta{}
}

func (p *parser) add(text string, opens bool) delta {
	if opens {
		p.blocks = append(p.blocks, block{kind: p.state})
		p.text.Reset()
	}
	last, quoted := len(p.blocks)-1, appendJSON(nil, text)
	p.text.WriteString(text)
	p.blocks[last].text = p.text.String()
	return delta{p.state, last, opens, string(quoted[1 : len(quoted)-1])}
}

// delta returns what a token of the output adds to it.
func (q *sequence) delta(token int) delta {
	if q.parsed != nil {
		return q.parsed.deltas[token]
	}
	return delta{opens: token == 0, text: q.words[token]}
}

func (q *sequence) blocks() []block {
	if q.parsed != nil {
		return q.parsed.blocks
	}
	return []block{{text: strings.Join(q.words, "")}}
}

// reasoningTokens counts those among the first n tokens of the output.
func (q *sequence) reasoningTokens(n int) int {
	if q.parsed == nil || n == 0 {
		return 0
	}
	return q.parsed.reasoningTokens[n-1]
}

// ending returns one of an API's three words for why the output ended.
func (q *sequence) ending(cut, stopped, called string) string {
	switch {
	case q.cut:
		return cut
	case q.parsed != nil && slices.ContainsFunc(q.parsed.blocks, func(b block) bool { return b.kind == callBlock }):
		return called
	}
	return stopped
}
