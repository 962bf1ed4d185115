package prompt

import (
	"cmp"
	"slices"
	"strings"

	"github.com/stoker-llm/stoker/internal/prompt/jinja"
	"github.com/stoker-llm/stoker/internal/prompt/jsonscan"
	"github.com/stoker-llm/stoker/internal/prompt/tokenizer"
)

// A harmonyTurn is a message of a chat. Unlike a template, Harmony is given
// a call's arguments as the client wrote them, so they are never parsed.
type harmonyTurn struct {
	role, reasoning *jinja.Text
	content         []*jinja.Text
	calls           [][2]*jinja.Text // a name and arguments
	callID          string
}

// reset starts the next turn in the memory of the last.
func (t *harmonyTurn) reset(role *jinja.Text) {
	*t = harmonyTurn{role: role, content: t.content[:0], calls: t.calls[:0]}
}

var textBreak, emptyObject = jinja.NewText(tokenizer.Break), jinja.NewText("{}")

// joined returns nil if there are no texts.
func (w *harmonyWriter) joined(texts []*jinja.Text, separator *jinja.Text) (all *jinja.Text) {
	for _, text := range texts {
		all = w.join(all, separator, text)
	}
	return all
}

// texts appends a string, or the texts of a list of parts. A part of another kind has an empty text.
func (w *harmonyWriter) texts(dst []*jinja.Text, content jsonscan.Value) []*jinja.Text {
	if content.Kind() == jsonscan.String {
		return append(dst, w.JSONText(content))
	}
	for part := range content.Elements() {
		if part.Kind() == jsonscan.Object {
			part = part.Get("text")
		}
		dst = append(dst, w.JSONText(part))
	}
	return dst
}

// flat is the texts of content, joined.
func (w *harmonyWriter) flat(content jsonscan.Value, separator *jinja.Text) *jinja.Text {
	return w.joined(w.texts(make([]*jinja.Text, 0, 4), content), separator)
}

// turn writes the messages that one turn of a chat becomes.
func (w *harmonyWriter) turn(t *harmonyTurn) error {
	// Each part of a user's message or of an answer is tokenized alone. Python skips an answer whose first part is empty.
	separator := noText
	if t.role == roleUser || t.role == roleAssistant && len(t.calls) == 0 {
		separator = textBreak
	}
	content := w.joined(t.content, separator)
	switch t.role {
	case roleUser:
		w.say(w.user, content)
	case roleSystem, roleDeveloper:
		if content != nil {
			w.instruct(content)
		}
	case roleTool:
		w.result(t.callID, content)
	case roleAssistant:
		if len(t.calls) > 0 && !isBlank(content) {
			w.say(w.commentary, content)
		}
		if !isBlank(t.reasoning) {
			w.think(t.reasoning)
		}
		for _, call := range t.calls {
			w.callTool(call[0], call[1])
		}
		if len(t.calls) == 0 && !isBlank(content) && (w.rust || !isBlank(t.content[0])) {
			w.answer(content)
		}
	default:
		return errBadMessage
	}
	return nil
}

func (w *harmonyWriter) tool(name *jinja.Text, definition jsonscan.Value) harmonyTool {
	return harmonyTool{name, w.JSONText(definition.Get("description")), w.FromJSON(definition.Get("parameters"))}
}

// effort returns the reasoning effort. Only the Rust front end also looks among the template's options.
func (w *harmonyWriter) effort(body, given jsonscan.Value) string {
	if !w.rust || given.Present() {
		return given.Text()
	}
	return cmp.Or(body.Get("chat_template_kwargs").Get("reasoning_effort").Text(), w.defaults.Get("reasoning_effort").Text())
}

// content is texts for a message, without Claude Code's billing line if the engine drops that.
func (w *harmonyWriter) content(dst []*jinja.Text, role *jinja.Text, content jsonscan.Value) []*jinja.Text {
	dst = w.texts(dst, content)
	for i, text := range dst {
		if w.rust && role == roleSystem && text.HasPrefix(billingHeader) {
			_, rest, _ := strings.Cut(text.String(), "\n")
			dst[i] = w.Text(rest)
		}
	}
	return dst
}

// chatRequest writes a request of OpenAI's chat API.
func (w *harmonyWriter) chatRequest(r *Request) error {
	messages := r.body.Get("messages")
	if messages.Kind() != jsonscan.Array {
		return errNoMessages
	}
	w.generate = !w.rust || flag(r.body.Get("add_generation_prompt"), true)
	var tools []harmonyTool
	for tool := range r.body.Get("tools").Elements() {
		function := tool.Get("function")
		tools = append(tools, w.tool(w.JSONText(function.Get("name")), function))
	}
	for message := range messages.Elements() { // If ids repeat, the last call names every result.
		for call := range message.Get("tool_calls").Elements() {
			w.names[call.Get("id").Text()] = w.JSONText(call.Get("function").Get("name"))
		}
	}
	var t harmonyTurn
	var instructions *jinja.Text
	leader := messages.First()
	if instructs(w.role(leader.Get("role"))) {
		if err := w.readTurn(&t, leader); err != nil {
			return err
		}
		instructions = w.joined(t.content, noText)
	}
	err := w.preamble(w.effort(r.body, r.body.Get("reasoning_effort")), instructions, tools)
	for message := range messages.Elements() {
		if err == nil {
			err = w.readTurn(&t, message)
		}
		if err == nil && (message != leader || !instructs(t.role)) {
			err = w.turn(&t)
		}
	}
	return err
}

func (w *harmonyWriter) readTurn(t *harmonyTurn, message jsonscan.Value) error {
	t.reset(nil)
	var content, calls jsonscan.Value
	var olderReasoning *jinja.Text
	for key, member := range message.Members() {
		switch key {
		case "role":
			t.role = w.role(member)
		case "content":
			content = member
		case "tool_calls":
			calls = member
		case "tool_call_id":
			t.callID = member.Text()
		case "reasoning":
			t.reasoning = w.optionalText(member)
		case "reasoning_content":
			olderReasoning = w.optionalText(member)
		case "tools":
			if w.rust && member.First().Present() {
				return errUnknownField
			}
		}
	}
	t.content, t.reasoning = w.content(t.content, t.role, content), cmp.Or(t.reasoning, olderReasoning)
	for call := range calls.Elements() {
		function := call.Get("function")
		arguments := w.JSONText(function.Get("arguments"))
		if w.rust && isBlank(arguments) {
			arguments = emptyObject
		}
		t.calls = append(t.calls, [2]*jinja.Text{w.JSONText(function.Get("name")), arguments})
	}
	return nil
}

// anthropic writes a request of Anthropic's Messages API, which vLLM first turns into a chat.
func (w *harmonyWriter) anthropic(r *Request) error {
	w.keepsBilling = !w.rust
	if err := w.readExactly(r); err != nil {
		return err
	}
	messages := w.messages
	var instructions *jinja.Text
	if len(messages) > 0 && messages[0].role == roleSystem && (w.rust || !messages[0].inline) {
		instructions, messages = w.flatten(messages[0].parts, false), messages[1:]
	}
	if !w.rust {
		// vLLM tries the chat template on a late system message without the clock that it reads, so that always fails.
		messages = slices.DeleteFunc(messages, func(m message) bool {
			if m.role == roleSystem {
				instructions = w.join(instructions, noText, w.flatten(m.parts, false))
			}
			return m.role == roleSystem
		})
	}
	effort := w.effort(r.body, r.body.Get("output_config").Get("effort"))
	if w.thinkingOff {
		effort = "low"
	}
	var tools []harmonyTool
	if w.tools != nil {
		for _, tool := range w.tools.Items {
			function := entryOf(tool, "function")
			name, _ := entryOf(function, "name").(*jinja.Text)
			description, _ := entryOf(function, "description").(*jinja.Text)
			tools = append(tools, harmonyTool{cmp.Or(name, noText), cmp.Or(description, noText), entryOf(function, "parameters")})
		}
	}
	for i := range messages {
		for _, call := range messages[i].calls {
			w.names[cmp.Or(call.id, noText).String()] = call.name
		}
	}
	err := w.preamble(effort, instructions, tools)
	var t harmonyTurn
	for i := 0; i < len(messages) && err == nil; i++ {
		if err = w.fromMessage(&t, &messages[i]); err == nil {
			err = w.turn(&t)
		}
	}
	return err
}

func (w *harmonyWriter) fromMessage(t *harmonyTurn, m *message) (err error) {
	t.reset(m.role)
	t.reasoning, t.callID = m.reasoning, cmp.Or(m.callID, noText).String()
	for _, p := range m.parts {
		if p.kind != textPart {
			p.text = noText
		}
		t.content = append(t.content, p.text)
	}
	for _, call := range m.calls {
		if w.rust {
			w.text = w.json.append(w.text[:0], call.arguments)
			t.calls = append(t.calls, [2]*jinja.Text{call.name, w.Text(string(w.text))})
			continue
		}
		w.text, err = jinja.AppendJSON(w.text[:0], call.arguments)
		if err != nil {
			return err
		}
		t.calls = append(t.calls, [2]*jinja.Text{call.name, w.Text(escapeToASCII(w.text))})
	}
	return nil
}
