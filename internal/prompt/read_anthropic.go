package prompt

import (
	"cmp"
	"regexp"
	"slices"

	"github.com/stoker-llm/stoker/internal/prompt/jinja"
	"github.com/stoker-llm/stoker/internal/prompt/jsonscan"
)

// readAnthropic reads a request of Anthropic's Messages API.
func (w *workspace) readAnthropic(body jsonscan.Value) error {
	system := body.Get("system")
	if system.Kind() == jsonscan.String && w.rules.Server != LlamaCpp {
		if text := w.JSONText(system); text.Size() > 0 {
			m := w.addMessage(roleSystem, text)
			m.parts = w.withoutBillingHeader(m.parts)
		}
	} else if text := w.systemText(system); text.Size() > 0 {
		w.addMessage(roleSystem, text)
	}
	messages := body.Get("messages")
	if messages.Kind() != jsonscan.Array {
		return errNoMessages
	}
	for v := range messages.Elements() {
		switch role, content := w.role(v.Get("role")), v.Get("content"); {
		case role == roleSystem && w.rules.Server == VLLMRust:
			parts, err := w.readContent(content)
			if err != nil {
				return err
			}
			parts = slices.DeleteFunc(parts, func(p part) bool { return isBlank(p.text) || p.text.HasPrefix(billingHeader) })
			if len(parts) > 0 {
				w.messages = append(w.messages, message{role: roleSystem, parts: parts, inline: true})
			}
		case role == roleSystem:
			if text := w.systemText(content); text.Size() > 0 {
				w.addMessage(roleSystem, text).inline = true
			}
		case content.Kind() == jsonscan.String:
			w.addMessage(role, w.JSONText(content))
		default:
			if err := w.readBlocks(role, content); err != nil {
				return err
			}
		}
	}
	if tools := body.Get("tools"); tools.Present() {
		w.tools = w.List(8)
		for tool := range tools.Elements() {
			w.addTool(w.JSONText(tool.Get("name")), tool, w.inputSchema(tool))
		}
	}
	last := len(w.messages) - 1
	w.resume = w.rules.Server == VLLMRust && last >= 0 && w.messages[last].role == roleAssistant
	w.generate = !w.resume
	effort := body.Get("output_config").Get("effort")
	w.thinkingOff = body.Get("thinking").Get("type").Text() == "disabled"
	if w.thinkingOff {
		effort = jsonscan.Value{}
	}
	w.readOptions(body, effort)
	return nil
}

// gatherInline moves system messages among the turns into the system prompt, as vLLM does for a model with no template.
func (w *workspace) gatherInline() {
	if slices.ContainsFunc(w.messages, func(m message) bool { return m.inline }) {
		gathered := w.gatherSystem(w.messages, noText, false)
		w.messages = append(wiped(w.messages, cap(w.messages)), gathered...)
	}
}

// inputSchema returns a tool's schema, which is an object's unless it says otherwise.
func (w *workspace) inputSchema(tool jsonscan.Value) jinja.Value {
	schema := w.FromJSON(tool.Get("input_schema"))
	if d, ok := schema.(*jinja.Dict); ok && tool.Get("input_schema").Get("type").Kind() == jsonscan.Missing {
		d.Set("type", w.Text("object"))
	}
	return schema
}

// billingChecksum is the part of Claude Code's billing header that changes with each request, and that llama.cpp blanks.
var billingChecksum = regexp.MustCompile(`cch=.{5};`)

// systemText joins the text of a string or of blocks. Only llama.cpp keeps billing headers.
func (w *workspace) systemText(content jsonscan.Value) *jinja.Text {
	joined := noText
	add := func(v jsonscan.Value) {
		if text := w.JSONText(v); !text.HasPrefix(billingHeader) {
			joined = w.Concat(joined, text)
		} else if w.rules.Server == LlamaCpp {
			joined = w.Concat(joined, w.Text(billingChecksum.ReplaceAllLiteralString(text.String(), "cch=fffff;")))
		}
	}
	add(content)
	for block := range content.Elements() {
		add(block.Get("text"))
	}
	return joined
}

// readBlocks adds a message for each tool result, then one for the other blocks.
func (w *workspace) readBlocks(role *jinja.Text, blocks jsonscan.Value) error {
	if blocks.Kind() != jsonscan.Array {
		return errBadMessage
	}
	for block := range blocks.Elements() {
		if role == roleUser && block.Get("type").Text() == "tool_result" {
			w.readToolResult(block)
		}
	}
	m := message{role: role}
	for block := range blocks.Elements() {
		switch kind := block.Get("type").Text(); {
		case kind == "text":
			if text := w.JSONText(block.Get("text")); text.Size() > 0 || role == roleAssistant && w.rules.Server == VLLMRust {
				m.parts = w.addPart(m.parts, textPart, text)
			}
		case kind == "image":
			m.parts = w.addMedia(m.parts, "image", block)
		case kind == "thinking" && role == roleAssistant:
			m.reasoning = w.join(m.reasoning, noText, w.JSONText(block.Get("thinking")))
		case kind == "tool_use" && role == roleAssistant:
			m.calls = append(m.calls, toolCall{w.JSONText(block.Get("id")), w.JSONText(block.Get("name")), w.arguments(block.Get("input"))})
		case kind == "tool_result" && role == roleUser, kind == "redacted_thinking", kind == referencePart:
		default:
			return errBadMessage
		}
	}
	if role != roleUser || m.parts != nil {
		w.messages = append(w.messages, m)
	}
	return nil
}

// readToolResult adds a result's text, its images and its references to
// tools, each as a message.
func (w *workspace) readToolResult(block jsonscan.Value) {
	content, id := block.Get("content"), w.JSONText(block.Get("tool_use_id"))
	text := w.optionalText(content)
	var images, references []part
	for item := range content.Elements() {
		switch item.Get("type").Text() {
		case "text":
			text = w.join(text, newline, w.JSONText(item.Get("text")))
		case "image":
			images = append(images, w.addMedia(nil, "image", item)...)
		case referencePart:
			references = append(references, part{referencePart, w.Text(cmp.Or(item.Get("tool_name").Text(), item.Get("name").Text()))})
		}
	}
	if references != nil && !w.rules.Before(36) { // They lead the result's text, in its own message.
		if !isBlank(text) {
			references = append(references, part{textPart, text})
		}
		w.messages, references = append(w.messages, message{role: roleTool, parts: references, callID: id}), nil
	} else {
		w.addMessage(roleTool, cmp.Or(text, noText)).callID = id
	}
	if images != nil {
		w.messages = append(w.messages, message{role: roleUser, parts: images})
	}
	if references != nil {
		w.messages = append(w.messages, message{role: roleTool, parts: references, callID: id})
	}
}
