package prompt

import (
	"cmp"
	"slices"

	"github.com/stoker-llm/stoker/internal/prompt/jinja"
	"github.com/stoker-llm/stoker/internal/prompt/jsonscan"
)

// readSGLang fills w.chat as SGLang would its ChatCompletionRequest. The tools
// are all that the request has: w.toolChoice says which of them a prompt shows.
func (w *workspace) readSGLang(r *Request) error {
	w.generate = true
	switch r.API {
	case Responses:
		return w.readSGLangResponses(r.body)
	case Messages:
		return w.readSGLangMessages(r.body)
	}
	return w.readSGLangChat(r.body)
}

func (w *workspace) readSGLangChat(body jsonscan.Value) error {
	messages := body.Get("messages")
	if messages.Kind() != jsonscan.Array {
		return errNoMessages
	}
	for v := range messages.Elements() {
		m, err := w.sglangMessage(v)
		if err != nil {
			return err
		}
		w.messages = append(w.messages, m)
	}
	for tool := range body.Get("tools").Elements() {
		given, ok := w.FromJSON(tool.Get("function")).(*jinja.Dict)
		if !ok {
			return errBadTool
		}
		function := w.Dict(5) // It keeps the client's order of keys.
		for _, e := range given.Entries() {
			switch e.Key {
			case "name", "description", "parameters":
				function.Set(e.Key, e.Value)
			case "strict", "defer_loading":
				if e.Value != nil {
					function.Set(e.Key, flag(tool.Get("function").Get(e.Key), false))
				}
			}
		}
		w.addSGLangTool(function, tool.Get("defer_loading"))
	}
	w.mendSchemas()
	choice := body.Get("tool_choice")
	w.toolChoice = toolChoice{choice.Text() == "none", choice.Get("function").Get("name").Text()}
	w.resume = flag(body.Get("continue_final_message"), false)
	effort, thinks := w.sglangThinking(body)
	w.readSGLangOptions(body.Get("chat_template_kwargs"), effort, thinks)
	return nil
}

func (w *workspace) sglangMessage(v jsonscan.Value) (m message, err error) {
	m.source = v
	var content, calls, otherReasoning jsonscan.Value
	for key, member := range v.Members() {
		switch key {
		case "role":
			m.role = w.role(member)
		case "content":
			content = member
		case "tool_calls":
			calls = member
		case "tool_call_id":
			m.callID = w.optionalText(member)
		case "name":
			m.name = w.optionalText(member)
		case "phase":
			m.phase = member.Text()
		case "reasoning_content":
			m.reasoning = w.optionalText(member)
		case "reasoning":
			otherReasoning = member
		}
	}
	switch m.role {
	case nil:
		return m, errBadMessage
	case roleUser:
		m, calls = message{role: roleUser, source: v}, jsonscan.Value{}
	case roleAssistant:
		m.reasoning = cmp.Or(m.reasoning, w.optionalText(otherReasoning))
	}
	if calls.Present() {
		m.calls = []toolCall{} // Templates can tell an empty list from none.
	}
	for call := range calls.Elements() {
		function := call.Get("function")
		if function.Kind() != jsonscan.Object {
			return m, errBadTool
		}
		m.calls = append(m.calls, toolCall{w.optionalText(call.Get("id")), w.JSONText(function.Get("name")), w.arguments(function.Get("arguments"))})
	}
	m.listed = content.Kind() == jsonscan.Array
	if !m.listed {
		m.parts, err = w.readContent(content)
		return m, err
	}
	var thinking *jinja.Text
	for p := range content.Elements() {
		if kind := p.Get("type").Text(); kind == "thinking" || kind == "reasoning" {
			thinking = w.join(thinking, noText, w.Concat(w.JSONText(p.Get("thinking")), w.JSONText(p.Get("text"))))
			continue
		}
		m.parts, err = w.readPart(m.parts, p)
		if err != nil {
			return m, err
		}
	}
	m.reasoning = cmp.Or(m.reasoning, thinking)
	return m, nil
}

// addSGLangTool adds a function, after giving it the keys that it lacks.
func (w *workspace) addSGLangTool(function *jinja.Dict, deferred jsonscan.Value) {
	for _, key := range [...]string{"description", "parameters"} {
		if _, given := function.Get(key); !given {
			function.Set(key, nil)
		}
	}
	tool := w.dict("type", wordFunction, "function", function)
	if deferred.Present() {
		tool.Set("defer_loading", flag(deferred, false))
		if _, given := function.Get("defer_loading"); !given {
			function.Set("defer_loading", flag(deferred, false))
		}
	}
	if w.tools == nil {
		w.tools = w.List(8)
	}
	w.tools.Items = append(w.tools.Items, tool)
}

// A toolChoice hides every tool from SGLang's prompts, or all but one.
type toolChoice struct {
	none bool
	name string
}

// chosenTools returns the tools that w.toolChoice leaves, or nil.
func (w *workspace) chosenTools() *jinja.List {
	if w.tools == nil || w.toolChoice.none {
		return nil
	}
	if w.toolChoice.name == "" {
		return w.tools
	}
	chosen := w.List(1)
	for _, tool := range w.tools.Items {
		if name, ok := entryOf(entryOf(tool, "function"), "name").(*jinja.Text); ok && name.String() == w.toolChoice.name {
			chosen.Items = append(chosen.Items, tool)
		}
	}
	return chosen
}

// sglangThinking reads a chat's several ways to set an effort, and to turn thinking on or off. Each result may be nil.
func (w *workspace) sglangThinking(body jsonscan.Value) (effort, thinks jinja.Value) {
	reasoning, thinking := body.Get("reasoning"), body.Get("thinking")
	if flag(reasoning.Get("enabled"), flag(reasoning.Get("enable"), false)) || thinking.Kind() == jsonscan.Object {
		thinks = true
	}
	efforts := []jsonscan.Value{thinking.Get("effort"), reasoning.Get("effort"), reasoning.Get("reasoning_effort"), body.Get("reasoning_effort")}
	if i := slices.IndexFunc(efforts, jsonscan.Value.Present); i >= 0 {
		effort, thinks = w.FromJSON(efforts[i]), true
		if name := efforts[i].Text(); name == "none" || name == "off" {
			effort, thinks = w.Text("none"), false
		}
	}
	if kind := thinking.Get("type"); kind.Present() {
		thinks = kind.Text() != "disabled"
	}
	return effort, thinks
}

// readSGLangOptions fills w.options, of which the later count.
func (w *workspace) readSGLangOptions(given jsonscan.Value, effort, thinks jinja.Value) {
	w.addOptions(w.defaults, nil)
	if effort != nil {
		at := len(w.options)
		if w.templated != nil { // For a template, the engine's default outranks the request's effort.
			at = 0
		}
		w.options = slices.Insert(w.options, at, jinja.Entry{Key: "reasoning_effort", Value: effort})
	}
	if thinks != nil {
		w.options = append(w.options, jinja.Entry{Key: "thinking", Value: thinks}, jinja.Entry{Key: "enable_thinking", Value: thinks})
	}
	w.addOptions(given, func(e jinja.Entry) bool { return e.Key == "reasoning_effort" && e.Value == nil })
}
