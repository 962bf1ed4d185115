package prompt

import (
	"cmp"
	"compress/zlib"
	"encoding/base64"
	"errors"
	"io"
	"slices"
	"strings"

	"github.com/stoker-llm/stoker/internal/prompt/jinja"
	"github.com/stoker-llm/stoker/internal/prompt/jsonscan"
)

// readSGLangResponses reads a request of OpenAI's Responses API.
func (w *workspace) readSGLangResponses(body jsonscan.Value) error {
	if instructions := w.JSONText(body.Get("instructions")); instructions.Size() > 0 {
		w.addMessage(roleSystem, instructions)
	}
	input := body.Get("input")
	if input.Kind() == jsonscan.String {
		w.addMessage(roleUser, w.JSONText(input))
	} else if input.Kind() != jsonscan.Array {
		return errNoMessages
	}
	room := maxUnpackedBytes
	for item := range input.Elements() {
		m, err := w.sglangItem(item, &room)
		if err != nil {
			return err
		}
		if n := len(w.messages); m.role != nil && (n == 0 || !w.merge(&w.messages[n-1], m)) {
			w.messages = append(w.messages, m)
		}
	}
	if !w.keepsInlineSystem() {
		w.hoistSystem()
	}
	for tool := range body.Get("tools").Elements() {
		w.readSGLangResponsesTool(tool)
	}
	choice := body.Get("tool_choice")
	w.toolChoice.none = choice.Text() == "none"
	if kind := choice.Get("type").Text(); kind == "function" || kind == "custom" {
		w.toolChoice.name = cmp.Or(choice.Get("name").Text(), choice.Get("function").Get("name").Text())
	}
	var effort, thinks jinja.Value
	if given := body.Get("reasoning").Get("effort"); given.Present() {
		effort, thinks = w.FromJSON(given), given.Text() != "none"
	} else if given.Kind() == jsonscan.Missing && body.Get("reasoning").Present() {
		effort, thinks = w.Text("medium"), true
	}
	w.readSGLangOptions(body.Get("chat_template_kwargs"), effort, thinks)
	return nil
}

// sglangItem returns a message with no role for an item that leaves no trace.
func (w *workspace) sglangItem(item jsonscan.Value, room *int) (m message, err error) {
	call := func(arguments *jinja.Dict) []toolCall {
		return []toolCall{{cmp.Or(w.optionalText(item.Get("call_id")), w.optionalText(item.Get("id"))), w.JSONText(item.Get("name")), arguments}}
	}
	switch item.Get("type").Text() {
	case "function_call":
		return message{role: roleAssistant, calls: call(w.arguments(item.Get("arguments")))}, nil
	case "custom_tool_call":
		return message{role: roleAssistant, calls: call(w.customArguments(item))}, nil
	case "function_call_output", "custom_tool_call_output":
		return w.sglangOutput(item), nil
	case "reasoning":
		m.reasoning = cmp.Or(w.joinTexts(item.Get("summary"), w.JSONText), w.joinTexts(item.Get("content"), w.JSONText))
		if m.reasoning == nil {
			m.reasoning, err = w.unpackReasoning(item.Get("encrypted_content").Text(), room)
		}
		if m.reasoning != nil {
			m.role = roleAssistant
		}
		return m, err
	}
	if m, err = w.sglangMessage(item); m.role == roleDeveloper {
		const label = "Developer instructions:"
		m.role = roleSystem
		if i := slices.IndexFunc(m.parts, part.isText); i >= 0 {
			m.parts[i].text = w.Concat(w.Text(label+"\n"), m.parts[i].text)
		} else if m.listed {
			m.parts = append([]part{{textPart, w.Text(label)}}, m.parts...)
		}
	}
	return m, err
}

// sglangOutput reads what a tool returned. Neighbouring texts become one.
func (w *workspace) sglangOutput(item jsonscan.Value) message {
	output := item.Get("output")
	m := message{role: roleTool, callID: w.optionalText(item.Get("call_id"))}
	for p := range output.Elements() {
		if last := len(m.parts) - 1; p.Get("image_url").Present() {
			m.parts, m.listed = w.addMedia(m.parts, "image", p), true
		} else if last >= 0 && m.parts[last].isText() {
			m.parts[last].text = w.Concat(m.parts[last].text, w.JSONText(p.Get("text")))
		} else {
			m.parts = w.addPart(m.parts, textPart, w.JSONText(p.Get("text")))
		}
	}
	if m.parts == nil {
		m.parts = w.addPart(nil, textPart, w.JSONText(output))
	}
	return m
}

// maxUnpackedBytes bounds the packed reasoning of one request. It is more than any context holds.
const maxUnpackedBytes = 16 << 20

var errTooMuchReasoning = errors.New("the request's encrypted_content unpacks to more than 16 MiB")

// unpackReasoning reads the encrypted_content that SGLang gave out, which is only
// compressed, and takes its size from room. It returns nil for any other.
func (w *workspace) unpackReasoning(packed string, room *int) (*jinja.Text, error) {
	const setUpCost = 1 << 10 // This bounds the number of items too.
	packed, ok := strings.CutPrefix(packed, "sglang-reasoning-v1.")
	if !ok {
		return nil, nil
	}
	var text []byte
	reader, err := zlib.NewReader(base64.NewDecoder(base64.URLEncoding, strings.NewReader(packed)))
	if err == nil {
		text, err = io.ReadAll(io.LimitReader(reader, int64(*room)))
	}
	if *room -= max(len(text), setUpCost); *room <= 0 {
		return nil, errTooMuchReasoning
	}
	if err == nil && len(text) > 0 {
		return w.Text(string(text)), nil
	}
	return nil, nil
}

// merge makes m a part of the turn before it, if both are the assistant's and of one phase.
func (w *workspace) merge(turn *message, m message) bool {
	onlyReasoning := turn.reasoning != nil && turn.parts == nil && turn.calls == nil && turn.phase == ""
	onlyCalls := m.calls != nil && m.parts == nil && m.phase == ""
	if turn.role != roleAssistant || m.role != roleAssistant || turn.phase != m.phase && !onlyReasoning && (turn.phase != "commentary" || !onlyCalls) {
		return false
	}
	isEmpty := func(m *message) bool { return !m.listed && (m.parts == nil || m.parts[0].text.Size() == 0) }
	switch {
	case isEmpty(&m):
	case isEmpty(turn):
		turn.parts, turn.listed = m.parts, m.listed
	case turn.listed || m.listed:
		turn.parts, turn.listed = append(turn.parts, m.parts...), true
	default:
		turn.parts[0].text = w.join(turn.parts[0].text, blankLine, m.parts[0].text)
	}
	if m.reasoning != nil {
		turn.reasoning = w.join(turn.reasoning, newline, m.reasoning)
	}
	turn.phase, turn.calls = cmp.Or(m.phase, turn.phase), append(turn.calls, m.calls...)
	return true
}

// hoistSystem joins every text of every system message into one at the start.
func (w *workspace) hoistSystem() {
	var joined *jinja.Text
	for _, m := range w.messages {
		for _, p := range m.parts {
			if m.role == roleSystem && p.isText() {
				joined = w.join(joined, blankLine, p.text)
			}
		}
	}
	w.messages = slices.DeleteFunc(w.messages, func(m message) bool { return m.role == roleSystem })
	if joined != nil {
		w.messages = slices.Insert(w.messages, 0, message{role: roleSystem, parts: w.addPart(nil, textPart, joined)})
	}
}

// readSGLangResponsesTool skips hosted tools and namespaces, which the model is not shown.
func (w *workspace) readSGLangResponsesTool(tool jsonscan.Value) {
	description, parameters := w.FromJSON(tool.Get("description")), tool.Get("parameters")
	switch tool.Get("type").Text() {
	case "function":
	case "custom":
		var text *jinja.Text
		if description, parameters = nil, customToolSchema; tool.Get("description").Text() != "" {
			text = w.JSONText(tool.Get("description"))
		}
		if format := tool.Get("format"); format.Get("type").Text() == "grammar" {
			rule := "The payload must conform to this " + cmp.Or(format.Get("syntax").Text(), "lark") + " grammar:\n"
			text = w.join(text, blankLine, w.Concat(w.Text(rule), w.JSONText(format.Get("definition"))))
		}
		if text != nil {
			description = text
		}
	default:
		return
	}
	function := w.dict("name", w.JSONText(tool.Get("name")), "description", description)
	function.Set("parameters", w.FromJSON(parameters))
	function.Set("strict", flag(tool.Get("strict"), false))
	w.addSGLangTool(function, jsonscan.Value{})
}
