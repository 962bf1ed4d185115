package prompt

import (
	"errors"
	"slices"
	"sync"

	"github.com/stoker-llm/stoker/internal/prompt/jinja"
	"github.com/stoker-llm/stoker/internal/prompt/jsonscan"
)

// A chat is a conversation of any API, in the terms of OpenAI's chat API.
type chat struct {
	messages []message
	tools    *jinja.List   // as the engine dumps them, or nil
	options  []jinja.Entry // further variables for the template; of two with one name the later counts
	// generate is add_generation_prompt, and resume is continue_final_message.
	generate, resume bool
	thinkingOff      bool // an Anthropic request disables thinking
	hasMedia         bool
	// Some call's arguments are no JSON object, but other text or else none.
	oddArguments, noArguments bool
	toolChoice                toolChoice
	reply                     *jinja.Text // the start of a reply that SGLang appends to the prompt, or nil
	keepsBilling              bool        // set before reading, for an encoder that is shown billing headers
	forMistral                bool        // likewise, for Mistral's library, which tells thinking parts from text
}

type message struct {
	role      *jinja.Text
	parts     []part // nil if there is no content at all
	calls     []toolCall
	reasoning *jinja.Text // or nil, as are the next two
	callID    *jinja.Text
	name      *jinja.Text
	inline    bool // a system message among an Anthropic request's turns
	listed    bool // SGLang holds its content as a list, not as a string
	phase     string
	source    jsonscan.Value // as the client wrote it, if that was in the chat API's form
}

// A part is text, thinking, a tool's name, or the marker of an image, a sound or a video.
type part struct {
	kind string
	text *jinja.Text
}

const (
	textPart      = "text"
	referencePart = "tool_reference"
	thinkingPart  = "thinking"
)

func (p part) isText() bool { return p.kind == textPart }

func (p part) isMedia() bool {
	return p.kind != textPart && p.kind != referencePart && p.kind != thinkingPart
}

type toolCall struct {
	id, name  *jinja.Text
	arguments *jinja.Dict
}

var (
	roleSystem    = jinja.NewText("system")
	roleDeveloper = jinja.NewText("developer")
	roleUser      = jinja.NewText("user")
	roleAssistant = jinja.NewText("assistant")
	roleTool      = jinja.NewText("tool")
	noText        = jinja.NewText("")
	newline       = jinja.NewText("\n")
	blankLine     = jinja.NewText("\n\n")
	oneSpace      = jinja.NewText(" ")
	wordFunction  = jinja.NewText("function")
)

func instructs(role *jinja.Text) bool { return role == roleSystem || role == roleDeveloper }

// A workspace holds everything made for one request. It is recycled, so
// nothing that it refers to may outlive release.
type workspace struct {
	jinja.Arena
	chat
	rules        Rules
	defaults     jsonscan.Value // rules.Defaults
	templated    *model         // the model whose template writes this chat, or nil if an encoder does
	inlineSystem bool           // SGLang is taken to leave system messages where they stand, whatever the template
	// showTools, if an encoder sets it, returns the variables that give a template the tools.
	showTools      func(tools *jinja.List) ([]jinja.Entry, error)
	tokenizer      textTokenizer
	parts          []part // the store behind the messages' parts
	variables      []jinja.Entry
	pieces, chunks []jinja.Piece
	keys           []uint64
	ends           []int
	text           []byte
	tokens         []uint32
}

var workspaces = sync.Pool{New: func() any { return new(workspace) }}

func newWorkspace() *workspace { return workspaces.Get().(*workspace) }

// release drops every reference to the request, and every buffer that a huge
// one has stretched.
func (w *workspace) release() {
	const mostItems, mostTokens = 1 << 13, 1 << 18
	w.Reset()
	*w = workspace{
		Arena:     w.Arena,
		chat:      chat{messages: wiped(w.messages, mostItems)},
		parts:     wiped(w.parts, mostItems),
		variables: wiped(w.variables, mostItems),
		pieces:    wiped(w.pieces, mostItems),
		chunks:    wiped(w.chunks, mostItems),
		keys:      kept(w.keys, mostItems),
		ends:      kept(w.ends, mostItems),
		text:      kept(w.text, bytesPerToken*mostTokens),
		tokens:    kept(w.tokens, mostTokens),
	}
	workspaces.Put(w)
}

func kept[T any](s []T, most int) []T {
	if cap(s) > most {
		return nil
	}
	return s[:0]
}

// wiped is kept for a slice with pointers, of which none may lie past its length.
func wiped[T any](s []T, most int) []T {
	clear(s)
	return kept(s, most)
}

// Errors of the readers. They are logged, so they never quote the request.
var (
	errNoPrompt   = errors.New(`the request has no "prompt" of text or token ids`)
	errNoMessages = errors.New("the request has no list of messages")
	errBadIDs     = errors.New("a token id is not a whole number from 0 to 4294967295")
	errBadMessage = errors.New("a message has no role, or content of an unknown type")
	errBadTool    = errors.New("a tool or a tool call is of an unknown type")
	errTooMany    = errors.New("the request holds more than a million JSON values")
)

// read fills w.chat from a request of which isChat is true.
func (w *workspace) read(r *Request) (err error) {
	switch {
	case r.body.Partial():
		return errTooMany
	case w.rules.Server == SGLang:
		err = w.readSGLang(r)
	case r.API == Responses:
		err = w.readResponses(r.body)
	case r.API == Messages:
		err = w.readAnthropic(r.body)
	default:
		err = w.readChat(r.body, r.API != Embeddings)
	}
	if w.Overflowed() {
		return errTooMany
	}
	return err
}

// readExactly is read, but declines what an engine changes in ways that we do not follow.
// SGLang rounds some huge integers, and the Rust front end spells out the tools that a search has found.
func (w *workspace) readExactly(r *Request) error {
	err := w.read(r)
	if err == nil && (w.rules.Server == SGLang && w.SawHugeInt() || w.rules.Server == VLLMRust && w.findsTools()) {
		return errUnknownField
	}
	return err
}

func (w *workspace) role(v jsonscan.Value) *jinja.Text {
	name := v.Text()
	for _, role := range [...]*jinja.Text{roleUser, roleAssistant, roleTool, roleSystem, roleDeveloper} {
		if role.Data == name {
			return role
		}
	}
	return w.Text(name)
}

// optionalText returns nil if v is no string.
func (w *workspace) optionalText(v jsonscan.Value) *jinja.Text {
	if v.Kind() != jsonscan.String {
		return nil
	}
	return w.JSONText(v)
}

// addPart appends to parts, which must be nil or the last result of addPart.
func (w *workspace) addPart(parts []part, kind string, text *jinja.Text) []part {
	w.parts = append(w.parts, part{kind, text})
	end := len(w.parts)
	return w.parts[end-len(parts)-1 : end : end]
}

func (w *workspace) addMessage(role, text *jinja.Text) *message {
	w.messages = append(w.messages, message{role: role, parts: w.addPart(nil, textPart, text)})
	return &w.messages[len(w.messages)-1]
}

// join appends text to joined, after a separator unless joined is nil.
func (w *workspace) join(joined, separator, text *jinja.Text) *jinja.Text {
	if joined == nil {
		return text
	}
	return w.Concat(w.Concat(joined, separator), text)
}

func (w *workspace) put(texts ...string) {
	for _, text := range texts {
		w.pieces = append(w.pieces, jinja.Piece{Data: text})
	}
}

// putText takes nil for no text.
func (w *workspace) putText(text *jinja.Text) {
	if !isBlank(text) {
		w.pieces = text.AppendPieces(w.pieces)
	}
}

// findsTools reports whether a message holds the result of a search for tools.
func (w *workspace) findsTools() bool {
	return slices.ContainsFunc(w.messages, func(m message) bool {
		return slices.ContainsFunc(m.parts, func(p part) bool { return p.kind == referencePart })
	})
}

// arguments reads a tool call's arguments: an object, or one written in a
// string. The engine takes anything else for an empty object.
func (w *workspace) arguments(v jsonscan.Value) *jinja.Dict {
	if encoded, _ := v.Encoded(); !v.Present() || v.Kind() == jsonscan.String && encoded == "" {
		w.noArguments = true
		return w.Dict(0)
	}
	if v.Kind() == jsonscan.String {
		v, _ = jsonscan.Parse(w.Decode(v)) // After a fault v is missing.
	}
	if d, ok := w.FromJSON(v).(*jinja.Dict); ok {
		return d
	}
	w.oddArguments = true
	return w.Dict(0)
}

// addTool adds a function in the shape that vLLM gives templates: these keys
// in this order, with nulls for no description and no parameters.
func (w *workspace) addTool(name *jinja.Text, definition jsonscan.Value, parameters jinja.Value) *jinja.Dict {
	function := w.dict("name", name, "description", w.FromJSON(definition.Get("description")))
	function.Set("parameters", parameters)
	for _, key := range [...]string{"strict", "defer_loading"} {
		if v := definition.Get(key); v.Present() {
			function.Set(key, flag(v, false))
		}
	}
	tool := w.dict("type", wordFunction, "function", function)
	w.tools.Items = append(w.tools.Items, tool)
	return tool
}

// dict makes a dict of two entries, with room for one more.
func (w *workspace) dict(key1 string, value1 jinja.Value, key2 string, value2 jinja.Value) *jinja.Dict {
	d := w.Dict(3)
	d.Set(key1, value1)
	d.Set(key2, value2)
	return d
}

// addOptions appends an object's members to w.options, but for those that mean nothing.
func (w *workspace) addOptions(object jsonscan.Value, unset func(jinja.Entry) bool) {
	if d, ok := w.FromJSON(object).(*jinja.Dict); ok {
		for _, option := range d.Entries() {
			if unset == nil || !unset(option) {
				w.options = append(w.options, option)
			}
		}
	}
}

// option returns the value that counts among w.options, or nil.
func (w *workspace) option(key string) jinja.Value {
	for _, option := range slices.Backward(w.options) {
		if option.Key == key {
			return option.Value
		}
	}
	return nil
}

// readOptions takes vLLM's defaults, then chat_template_kwargs and a reasoning effort.
func (w *workspace) readOptions(body, effort jsonscan.Value) {
	w.addOptions(w.defaults, nil)
	name := effort.Text()
	if name != "" || w.thinkingOff {
		w.options = append(w.options, jinja.Entry{Key: "enable_thinking", Value: name != "" && name != "none"})
	}
	w.addOptions(body.Get("chat_template_kwargs"), func(option jinja.Entry) bool {
		text, isText := option.Value.(*jinja.Text)
		return option.Value == nil || isText && text.String() == "auto"
	})
	if name != "" {
		w.options = append(w.options, jinja.Entry{Key: "reasoning_effort", Value: w.Text(name)})
	}
}

// withEffort adds a reasoning effort, which also turns thinking on or off
// unless the request has done so.
func withEffort(options []jinja.Entry, effort string) []jinja.Entry {
	all := append([]jinja.Entry{{Key: "enable_thinking", Value: effort != "none"}}, options...)
	return append(all, jinja.Entry{Key: "reasoning_effort", Value: jinja.NewText(effort)})
}
