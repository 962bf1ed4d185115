package prompt

import (
	"github.com/stoker-llm/stoker/internal/prompt/jinja"
	"github.com/stoker-llm/stoker/internal/prompt/jsonscan"
)

// readResponses reads a request of OpenAI's Responses API.
func (w *workspace) readResponses(body jsonscan.Value) error {
	if instructions := w.JSONText(body.Get("instructions")); instructions.Size() > 0 {
		m := w.addMessage(roleSystem, instructions)
		m.parts = w.withoutBillingHeader(m.parts)
	}
	input := body.Get("input")
	if input.Kind() == jsonscan.String {
		w.addMessage(roleUser, w.JSONText(input))
	} else if input.Kind() != jsonscan.Array {
		return errNoMessages
	}
	var last jsonscan.Value
	for last = range input.Elements() {
		if err := w.readItem(last); err != nil {
			return err
		}
	}
	if kind := last.Get("type").Text(); kind == "" || kind == "message" || kind == "reasoning" {
		status := last.Get("status").Text()
		w.resume = status == "in_progress" || status == "incomplete"
	}
	w.generate = !w.resume
	if tools := body.Get("tools"); tools.First().Present() {
		w.tools = w.List(8)
		for tool := range tools.Elements() {
			w.readResponsesTool(tool)
		}
	}
	w.readOptions(body, body.Get("reasoning").Get("effort"))
	return nil
}

func (w *workspace) readItem(item jsonscan.Value) error {
	content := item.Get("content")
	switch item.Get("type").Text() {
	case "function_call":
		w.addCall(item, w.arguments(item.Get("arguments")))
	case "custom_tool_call":
		w.addCall(item, w.customArguments(item))
	case "function_call_output", "custom_tool_call_output":
		parts, err := w.readContent(item.Get("output"))
		w.messages = append(w.messages, message{role: roleTool, parts: parts, callID: w.JSONText(item.Get("call_id"))})
		return err
	case "reasoning":
		if !content.First().Present() {
			content = item.Get("summary")
		}
		m := w.assistantTurn(func(m *message) bool { return m.reasoning == nil })
		m.reasoning = w.JSONText(content.First().Get("text"))
	default:
		if w.rules.Server == VLLMRust && item.Get("role").Text() == "assistant" {
			parts, err := w.readContent(content)
			w.assistantTurn(func(m *message) bool { return m.parts == nil }).parts = parts
			return err
		}
		if content.Kind() == jsonscan.Array {
			content = content.First().Get("text") // Of an assistant's parts vLLM keeps the first.
		}
		if item.Get("role").Text() != "assistant" || content.Kind() != jsonscan.String {
			return w.readMessage(item)
		}
		m := w.assistantTurn(func(m *message) bool { return m.parts == nil })
		m.parts = w.addPart(nil, textPart, w.JSONText(content))
	}
	return nil
}

// assistantTurn returns the last message if it is the assistant's and has
// room, and otherwise a new one. Reasoning, text and calls arrive as separate items.
func (w *workspace) assistantTurn(hasRoom func(*message) bool) *message {
	if n := len(w.messages); n == 0 || w.messages[n-1].role != roleAssistant || !hasRoom(&w.messages[n-1]) {
		w.messages = append(w.messages, message{role: roleAssistant})
	}
	return &w.messages[len(w.messages)-1]
}

func (w *workspace) addCall(item jsonscan.Value, arguments *jinja.Dict) {
	m := w.assistantTurn(func(*message) bool { return true })
	m.calls = append(m.calls, toolCall{w.JSONText(item.Get("call_id")), w.flatName(item.Get("namespace"), item.Get("name")), arguments})
}

func (w *workspace) flatName(namespace, name jsonscan.Value) *jinja.Text {
	if namespace.Text() == "" {
		return w.JSONText(name)
	}
	return w.Text(namespace.Text() + "__" + name.Text())
}

func (w *workspace) customArguments(call jsonscan.Value) *jinja.Dict {
	arguments := w.Dict(1)
	arguments.Set("input", w.JSONText(call.Get("input")))
	return arguments
}

// These are the parameters that engines give a tool that takes free text. The second is vLLM's from 0.36.
var customToolSchema, newCustomToolSchema = payloadSchema("The freeform text payload for this tool."), payloadSchema("The text payload for this tool.")

func payloadSchema(description string) jsonscan.Value {
	schema, _ := jsonscan.Parse(`{"type":"object","properties":{"input":{"type":"string","description":"` + description + `"}},
		"required":["input"],"additionalProperties":false}`)
	return schema
}

func (w *workspace) addCustomTool(tool jsonscan.Value) {
	name, format := w.JSONText(tool.Get("name")), tool.Get("format")
	if w.rules.Before(36) {
		w.addTool(name, tool, w.FromJSON(customToolSchema))
		return
	}
	function := entryOf(w.addTool(name, tool, w.FromJSON(newCustomToolSchema)), "function").(*jinja.Dict)
	if format.Get("type").Text() == "grammar" {
		rule := w.Text("The `input` argument must match this " + format.Get("syntax").Text() + " grammar:\n" + format.Get("definition").Text())
		if given := w.JSONText(tool.Get("description")); given.Size() > 0 {
			rule = w.join(given, blankLine, rule)
		}
		function.Set("description", rule)
	}
}

// readResponsesTool skips hosted tools, which the model is not shown.
func (w *workspace) readResponsesTool(tool jsonscan.Value) {
	name := tool.Get("name")
	switch tool.Get("type").Text() {
	case "function":
		w.addTool(w.JSONText(name), tool, w.FromJSON(tool.Get("parameters")))
	case "custom":
		w.addCustomTool(tool)
	case "namespace":
		for inner := range tool.Get("tools").Elements() {
			if inner.Get("type").Text() == "function" {
				w.addTool(w.flatName(name, inner.Get("name")), inner, w.FromJSON(inner.Get("parameters")))
			}
		}
	}
}
