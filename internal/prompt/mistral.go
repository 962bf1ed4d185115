package prompt

import (
	"cmp"
	"errors"
	"slices"
	"strings"

	"github.com/stoker-llm/stoker/internal/prompt/jinja"
	"github.com/stoker-llm/stoker/internal/prompt/jsonscan"
	"github.com/stoker-llm/stoker/internal/prompt/tokenizer"
)

// mistral writes chats as the mistral-common library does for vLLM. The version in tekken.json says how:
//
//	v3   the system prompt opens the last message of the user, and results are JSON
//	v7   system messages and results have tokens of their own
//	v11  so has each call, and results are put in the order of the calls
//	v13  the tools go before the user's first message and not the last, and ids are left out
//	v15  settings follow the tools, and a message's parts are joined with nothing
type mistral struct {
	version  int
	sealed   textTokenizer
	seals    map[string]string // of the special tokens, by name
	settings jsonscan.Value    // says which of them a prompt states
}

var errMistralChat = errors.New("a message has a role, or needs a special token, that this Mistral tokenizer lacks")

func mistralFor(c *Codec) encoder {
	t := c.model.tekken
	switch {
	case t == nil || c.rules.Server == LlamaCpp || c.rules.Server == VLLM && !c.model.mistralFormat:
		return nil
	case c.rules.Server == VLLMRust:
		return unknownEncoder{}
	}
	c.tokenizer = t.Tokenizer
	if !slices.Contains([]int{3, 7, 11, 13, 15}, t.Version) {
		return unknownEncoder{}
	}
	m := &mistral{version: t.Version, sealed: t.Sealed(), seals: map[string]string{}}
	m.settings, _ = jsonscan.Parse(t.Settings) // Most files have none.
	for name, id := range t.Special {
		m.seals[name] = tokenizer.Seal(id)
	}
	return m
}

// A mistralWriter writes one prompt into the workspace's pieces.
type mistralWriter struct {
	*workspace
	*mistral
	err error // the first that a method has met
}

func (m *mistral) render(w *workspace, r *Request) error {
	w.tokenizer, w.keepsBilling, w.forMistral = m.sealed, true, true
	if err := w.readExactly(r); err != nil {
		return err
	}
	if w.oddArguments || w.findsTools() || r.tokenLimit() > 0 || m.settings.Get("json_schema").Present() && demandsFormat(r) {
		return errUnknownField
	}
	p := mistralWriter{workspace: w, mistral: m}
	if w.rules.Server == SGLang {
		p.adaptForSGLang()
	} else {
		w.gatherInline()
	}
	turns, system := p.turns()
	isUser := func(turn []message) bool { return turn[0].role == roleUser }
	lastUser := lastIndex(turns, isUser)
	withTools := lastUser
	if m.version >= 13 {
		withTools = slices.IndexFunc(turns, isUser)
	}
	p.special("<s>")
	var calls []toolCall // that no result has followed yet
	for i, turn := range turns {
		if i == withTools {
			p.putTools()
			p.putSettings()
		}
		switch turn[0].role {
		case roleSystem:
			for j := range turn {
				p.special("[SYSTEM_PROMPT]")
				p.putChunks(p.chunks(turn[j : j+1]))
				p.special("[/SYSTEM_PROMPT]")
			}
		case roleUser:
			if p.special("[INST]"); i == lastUser && !isBlank(system) {
				p.putText(w.Concat(system, blankLine))
			}
			p.putChunks(imageFirst(p.chunks(turn)))
			p.special("[/INST]")
		case roleAssistant:
			calls = append(calls, p.putAnswer(turn)...)
			if !w.resume || i < len(turns)-1 {
				p.special("</s>")
			}
		case roleTool:
			p.putResults(turn, calls)
			calls = nil
		default:
			return errMistralChat
		}
	}
	return p.err
}

// adaptForSGLang makes the changes that SGLang makes to any chat before the library sees it.
func (p *mistralWriter) adaptForSGLang() {
	p.tools = p.chosenTools()
	p.messages = p.settleLastMessage(p.messages, true)
	for i := range p.messages {
		switch m := &p.messages[i]; {
		case m.role == roleTool && !slices.ContainsFunc(m.parts, part.isMedia):
			m.parts = p.addPart(nil, textPart, p.spaced(m.parts))
		case m.role == roleAssistant && len(m.calls) == 0 && strings.TrimSpace(p.spaced(m.parts).String()) == "":
			p.err = errUnknownField // It drops some answers that say nothing.
		}
	}
	p.resume = false
}

// demandsFormat reports whether r asks for its answer in JSON.
func demandsFormat(r *Request) bool {
	for _, format := range [...]jsonscan.Value{r.body.Get("response_format"), r.body.Get("text").Get("format"), r.body.Get("output_config").Get("format")} {
		if format.Present() && format.Get("type").Text() != "text" {
			return true
		}
	}
	return false
}

// turns returns the runs of messages that have one role. For v3 it takes out the system's, and joins their texts.
func (p *mistralWriter) turns() (turns [][]message, system *jinja.Text) {
	for i := range p.messages {
		if m := &p.messages[i]; m.role == roleDeveloper {
			m.role = roleSystem
		}
	}
	for rest := p.messages; len(rest) > 0; {
		size := 1
		for size < len(rest) && rest[size].role == rest[0].role {
			size++
		}
		if p.version > 3 || rest[0].role != roleSystem {
			turns = append(turns, rest[:size])
		} else if text := p.chunks(rest[:size]); len(text) > 0 {
			system = p.join(system, blankLine, text[0].text)
		}
		rest = rest[size:]
	}
	if len(turns) == 0 || p.version == 3 && turns[0][0].role != roleUser {
		turns = slices.Insert(turns, 0, []message{{role: roleUser}})
	}
	return turns, system
}

// chunks returns the content of messages, in which texts that meet are joined and empty ones left out.
func (p *mistralWriter) chunks(messages []message) (chunks []part) {
	for i := range messages {
		if reasoning := messages[i].reasoning; reasoning != nil {
			chunks = append(chunks, part{thinkingPart, reasoning})
		}
		separator := blankLine
		for _, next := range messages[i].parts {
			switch n := len(chunks) - 1; {
			case next.isText() && isBlank(next.text):
				continue
			case next.isText() && n >= 0 && chunks[n].isText():
				chunks[n].text = p.join(chunks[n].text, separator, next.text)
			default:
				chunks = append(chunks, next)
			}
			if next.isText() && p.version >= 15 {
				separator = noText
			}
		}
	}
	return chunks
}

// imageFirst swaps a text and the one image that follows it.
func imageFirst(chunks []part) []part {
	if len(chunks) == 2 && chunks[0].isText() && chunks[1].kind == "image" {
		slices.Reverse(chunks)
	}
	return chunks
}

func (p *mistralWriter) special(name string) {
	seal, ok := p.seals[name]
	if p.put(seal); !ok {
		p.err = cmp.Or(p.err, errMistralChat)
	}
}

func (p *mistralWriter) putJSON(v jinja.Value) {
	text, err := p.JSON(v)
	p.err = cmp.Or(p.err, err)
	p.putText(text)
}

func (p *mistralWriter) putChunks(chunks []part) {
	for _, chunk := range chunks {
		if chunk.kind != thinkingPart {
			p.putText(chunk.text)
			continue
		}
		p.special("[THINK]")
		p.putText(chunk.text)
		p.special("[/THINK]")
	}
}

func (p *mistralWriter) putTools() {
	functions := functionsOf(p.tools)
	if len(functions) == 0 {
		return
	}
	tools := p.List(len(functions))
	for _, given := range functions {
		function := p.dict("name", entryOf(given, "name"), "description", cmp.Or[jinja.Value](entryOf(given, "description"), noText))
		function.Set("parameters", cmp.Or[jinja.Value](entryOf(given, "parameters"), p.Dict(0)))
		tools.Items = append(tools.Items, p.dict("type", wordFunction, "function", function))
	}
	p.special("[AVAILABLE_TOOLS]")
	p.putJSON(tools)
	p.special("[/AVAILABLE_TOOLS]")
}

func (p *mistralWriter) putSettings() {
	setting := p.settings.Get("reasoning_effort")
	if !setting.Present() {
		return
	}
	effort := cmp.Or(stringOf(p.option("reasoning_effort")), setting.Get("default").Text())
	if p.thinkingOff {
		effort = "none"
	}
	p.special("[MODEL_SETTINGS]")
	p.put(`{"reasoning_effort": `, Quote(effort), "}")
	p.special("[/MODEL_SETTINGS]")
}

// putAnswer writes an assistant's turn up to its end, and returns its calls.
func (p *mistralWriter) putAnswer(turn []message) (calls []toolCall) {
	chunks := p.chunks(turn)
	if len(chunks) == 1 && chunks[0].isText() {
		chunks[0].text = p.WithoutTrailing(chunks[0].text, ' ')
	}
	p.putChunks(chunks)
	for i := range turn {
		calls = append(calls, turn[i].calls...)
	}
	list := p.List(len(calls))
	for _, call := range calls {
		id := p.shortID(call.id)
		hasID := id != "" && id != "null"
		if p.version < 11 {
			d := p.dict("name", call.name, "arguments", call.arguments)
			list.Items = append(list.Items, d)
			if hasID {
				d.Set("id", p.Text(id))
			}
			continue
		}
		p.special("[TOOL_CALLS]")
		if p.putText(call.name); p.version == 11 && hasID {
			p.special("[CALL_ID]")
			p.put(id)
		}
		p.special("[ARGS]")
		p.putJSON(call.arguments)
	}
	if len(list.Items) > 0 {
		p.special("[TOOL_CALLS]")
		p.putJSON(list)
	}
	return calls
}

// shortID returns the last nine characters of a call's id, which are all that vLLM keeps.
func (p *mistralWriter) shortID(id *jinja.Text) string {
	if p.rules.Server == SGLang {
		return stringOf(id)
	}
	runes := []rune(stringOf(id))
	return string(runes[max(len(runes)-9, 0):])
}

func (p *mistralWriter) putResults(results []message, calls []toolCall) {
	if p.version >= 11 && len(results) > 1 {
		places := make(map[string]int, len(calls)) // Below zero, so that a result with no call goes last.
		for i, call := range calls {
			places[p.shortID(call.id)] = i - len(calls)
		}
		slices.SortStableFunc(results, func(a, b message) int { return places[p.shortID(a.callID)] - places[p.shortID(b.callID)] })
	}
	for i := range results {
		chunks, id := p.chunks(results[i:i+1]), p.shortID(results[i].callID)
		switch p.special("[TOOL_RESULTS]"); {
		case p.version == 3:
			p.putJSON(p.dict("content", p.parsedResult(chunks), "call_id", p.Text(id)))
		case p.version < 13:
			p.put(id)
			p.special("[TOOL_CONTENT]")
			fallthrough
		default:
			p.putChunks(chunks)
		}
		p.special("[/TOOL_RESULTS]")
	}
}

// parsedResult returns the value that a result spells in JSON, or else its text.
func (p *mistralWriter) parsedResult(chunks []part) jinja.Value {
	if len(chunks) == 0 {
		return p.Dict(0)
	}
	text := chunks[0].text.String()
	if v, err := jsonscan.Parse(text); err == nil {
		value := p.FromJSON(v)
		if v.Partial() || p.Overflowed() {
			p.err = errTooMany
		}
		return value
	}
	// Python's JSON also has these words.
	if start := strings.TrimSpace(text); strings.IndexAny(start, "[{NI-") == 0 && (strings.Contains(text, "NaN") || strings.Contains(text, "Infinity")) {
		p.err = cmp.Or(p.err, errUnknownField)
	}
	return chunks[0].text
}
