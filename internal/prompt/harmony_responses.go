package prompt

import (
	"cmp"
	"slices"
	"strings"

	"github.com/stoker-llm/stoker/internal/prompt/jinja"
	"github.com/stoker-llm/stoker/internal/prompt/jsonscan"
)

func itemType(item jsonscan.Value) string { return cmp.Or(item.Get("type").Text(), "message") }

// functions returns the functions of a Responses request. It declines hosted
// tools, which are shown to the model only by an engine that has a server for them.
func (w *harmonyWriter) functions(body jsonscan.Value) (tools []harmonyTool, err error) {
	places := map[string]int{}
	add := func(name *jinja.Text, definition jsonscan.Value, replaces bool) {
		if i, ok := places[name.String()]; ok && replaces {
			tools[i] = w.tool(name, definition)
			return
		}
		places[name.String()] = len(tools)
		tools = append(tools, w.tool(name, definition))
	}
	addAll := func(list jsonscan.Value, replaces bool) {
		for tool := range list.Elements() {
			switch itemType(tool) {
			case "function":
				add(w.JSONText(tool.Get("name")), tool, replaces)
			case "web_search", "web_search_preview", "code_interpreter", "container", "mcp":
				err = errUnknownField
			}
			for inner := range tool.Get("tools").Elements() {
				if w.rust && itemType(inner) == "function" {
					add(w.flatName(tool.Get("name"), inner.Get("name")), inner, replaces)
				}
			}
		}
	}
	addAll(body.Get("tools"), false)
	for item := range body.Get("input").Elements() {
		if itemType(item) == "additional_tools" {
			if addAll(item.Get("tools"), true); w.rules.Server != SGLang && w.rules.Before(36) {
				err = errUnknownField
			}
		}
	}
	return tools, err
}

// openResponses writes vLLM's preamble, and an input that is a string. It returns
// the item that it has taken for the instructions, if any.
func (w *harmonyWriter) openResponses(body jsonscan.Value) (leader jsonscan.Value, err error) {
	input, instructions := body.Get("input"), w.joined(w.content(nil, roleSystem, body.Get("instructions")), noText)
	if input.Kind() != jsonscan.String && input.Kind() != jsonscan.Array {
		return leader, errNoMessages
	}
	if body.Get("previous_input_messages").First().Present() {
		return leader, errUnknownField
	}
	if w.rust && body.Get("instructions").Text() == "" {
		instructions = nil
	}
	for item := range input.Elements() {
		if itemType(item) == "additional_tools" {
			continue
		}
		if role := w.role(item.Get("role")); instructions == nil && instructs(role) {
			leader, instructions = item, w.joined(w.content(nil, role, item.Get("content")), noText)
		}
		break
	}
	tools, err := w.functions(body)
	err = cmp.Or(err, w.preamble(w.effort(body, body.Get("reasoning").Get("effort")), instructions, tools))
	if input.Kind() == jsonscan.String {
		w.say(w.user, w.JSONText(input))
	}
	return leader, err
}

// responses writes a request of the Responses API as vLLM does, with a message for each item.
func (w *harmonyWriter) responses(body jsonscan.Value) error {
	leader, err := w.openResponses(body)
	if err != nil {
		return err
	}
	for item := range body.Get("input").Elements() {
		content := item.Get("content")
		switch kind, role := itemType(item), w.role(item.Get("role")); {
		case item == leader || kind == "additional_tools":
		case kind == "message" && instructs(role):
			if text := w.flat(content, noText); !isBlank(text) {
				w.instruct(text)
			}
		case kind == "message" && role == roleUser:
			w.say(w.user, w.flat(content, textBreak))
		case kind == "message" && role == roleAssistant:
			w.answer(w.flat(content, textBreak))
		case kind == "reasoning" && content.First().Present():
			w.think(w.flat(content, newline))
		case kind == "reasoning":
			if !w.rules.Before(34) {
				w.say(w.plain, nil)
			}
		case kind == "function_call":
			w.callItem(item, w.JSONText(item.Get("arguments")))
		case kind == "function_call_output":
			w.resultItem(item)
		default:
			return errBadMessage
		}
	}
	return nil
}

func (w *harmonyWriter) callItem(item jsonscan.Value, arguments *jinja.Text) {
	name := w.JSONText(item.Get("name"))
	w.names[item.Get("call_id").Text()] = name
	w.callTool(name, arguments)
}

func (w *harmonyWriter) resultItem(item jsonscan.Value) {
	w.result(item.Get("call_id").Text(), w.flat(item.Get("output"), noText))
}

// rustResponses follows the Rust front end, which first gathers the items into the turns of a chat.
func (w *harmonyWriter) rustResponses(body jsonscan.Value) error {
	for item := range body.Get("input").Elements() { // If ids repeat, the last call names every result.
		if itemType(item) == "function_call" {
			w.names[item.Get("call_id").Text()] = w.flatName(item.Get("namespace"), item.Get("name"))
		}
	}
	leader, err := w.openResponses(body)
	t := harmonyTurn{role: roleAssistant}
	next := func(role *jinja.Text) {
		err = cmp.Or(err, w.turn(&t))
		t.reset(role)
	}
	assistant := func(hasRoom bool) {
		if t.role != roleAssistant || !hasRoom {
			next(roleAssistant)
		}
	}
	for item := range body.Get("input").Elements() {
		content := item.Get("content")
		switch kind, role := itemType(item), w.role(item.Get("role")); {
		case item == leader || kind == "additional_tools":
		case kind == "message" && role == roleAssistant:
			assistant(len(t.content) == 0)
			t.content = w.texts(t.content, content)
		case kind == "message":
			next(role)
			t.content = w.content(t.content, role, content)
		case kind == "reasoning":
			if !content.First().Present() {
				content = item.Get("summary")
			}
			assistant(t.reasoning == nil)
			t.reasoning = w.optionalText(content.First().Get("text"))
		case kind == "function_call":
			assistant(true)
			name := w.flatName(item.Get("namespace"), item.Get("name"))
			t.calls = append(t.calls, [2]*jinja.Text{name, w.JSONText(item.Get("arguments"))})
		case kind == "function_call_output":
			next(roleTool)
			t.content, t.callID = w.texts(t.content, item.Get("output")), item.Get("call_id").Text()
		default:
			return errBadMessage
		}
	}
	next(nil)
	return err
}

// sglangEfforts are the efforts that SGLang does not take for medium.
var sglangEfforts = map[string]string{"minimal": "low", "low": "low", "high": "high", "xhigh": "high", "max": "high"}

// sglangResponses follows SGLang. It drops reasoning only if the assistant's last
// message is final, and then only what comes before the first that is.
func (w *harmonyWriter) sglangResponses(body jsonscan.Value) error {
	input, effort := body.Get("input"), sglangEfforts[body.Get("reasoning").Get("effort").Text()]
	tools, err := w.functions(body)
	if err = cmp.Or(err, w.preamble(effort, w.optionalText(body.Get("instructions")), tools)); err != nil {
		return err
	}
	if input.Kind() == jsonscan.String {
		w.say(w.user, w.JSONText(input))
	} else if input.Kind() != jsonscan.Array {
		return errNoMessages
	}
	beforeFinal, endsFinal := -1, false
	for item := range input.Elements() {
		switch kind := itemType(item); kind {
		case "message":
			header := w.sglangHeader(item)
			if header == "" {
				return errBadMessage
			}
			w.say(header, w.sglangContent(item))
			if header == w.final && beforeFinal < 0 {
				beforeFinal = len(w.thoughts)
			}
			endsFinal = header == w.final || endsFinal && (header == w.user || header == w.developer)
		case "function_call_output", "custom_tool_call_output":
			w.resultItem(item)
		case "reasoning":
			text := w.flat(item.Get("summary"), newline)
			if isBlank(text) {
				text = w.flat(item.Get("content"), newline)
			}
			if isBlank(text) && strings.HasPrefix(item.Get("encrypted_content").Text(), "sglang-reasoning-") {
				return errUnknownField
			}
			w.think(text)
			endsFinal = false
		case "function_call", "custom_tool_call":
			w.callItem(item, w.sglangArguments(item))
			endsFinal = false
		default:
			return errBadMessage
		}
	}
	if endsFinal {
		w.thoughts = w.thoughts[:beforeFinal]
		w.forget()
	}
	return nil
}

// sglangHeader returns "" for an unknown role.
func (w *harmonyWriter) sglangHeader(item jsonscan.Value) string {
	switch role, phase := w.role(item.Get("role")), item.Get("phase"); {
	case instructs(role):
		return w.developer
	case role == roleUser:
		return w.user
	case role != roleAssistant:
		return ""
	case !phase.Present():
		return w.plain
	case phase.Text() == "final_answer":
		return w.final
	}
	return w.commentary
}

func (w *harmonyWriter) sglangContent(item jsonscan.Value) *jinja.Text {
	content := item.Get("content")
	text := w.optionalText(content)
	for part := range content.Elements() {
		if slices.Contains([]string{"text", "input_text", "output_text"}, part.Get("type").Text()) {
			text = w.join(text, textBreak, w.JSONText(part.Get("text")))
		}
	}
	if text != nil && item.Get("role").Text() == "system" {
		return w.Concat(w.Text("Instructions:\n"), text)
	}
	return text
}

func (w *harmonyWriter) sglangArguments(item jsonscan.Value) *jinja.Text {
	arguments := item.Get("arguments")
	switch {
	case itemType(item) == "custom_tool_call":
		return w.Text(`{"input": ` + Quote(item.Get("input").Text()) + "}")
	case arguments.Kind() == jsonscan.Object:
		return w.Text(string(w.json.append(nil, w.FromJSON(arguments))))
	case isBlank(w.JSONText(arguments)):
		return emptyObject
	}
	return w.JSONText(arguments)
}
