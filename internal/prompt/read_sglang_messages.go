package prompt

import (
	"cmp"
	"slices"
	"strings"

	"github.com/stoker-llm/stoker/internal/prompt/jinja"
	"github.com/stoker-llm/stoker/internal/prompt/jsonscan"
)

// readSGLangMessages reads a request of Anthropic's Messages API. Unlike vLLM, SGLang keeps Claude Code's billing line.
func (w *workspace) readSGLangMessages(body jsonscan.Value) error {
	messages := body.Get("messages")
	if messages.Kind() != jsonscan.Array {
		return errNoMessages
	}
	system := w.joinTexts(body.Get("system"), w.JSONText)
	if w.stripped(body.Get("system")).Size() > 0 {
		system = w.JSONText(body.Get("system"))
	}
	if system != nil {
		w.addMessage(roleSystem, system)
	}
	var lastUser jsonscan.Value
	for v := range messages.Elements() {
		if v.Get("role").Text() == "user" {
			lastUser = v
		}
	}
	inline, leading, earlier := w.keepsInlineSystem(), true, lastUser.Present()
	for v := range messages.Elements() {
		role, content := w.role(v.Get("role")), v.Get("content")
		leading, earlier = leading && role == roleSystem, earlier && v != lastUser
		switch {
		case role == roleSystem && earlier && v.Get("clear_at").Text() == "next_user_message":
		case role == roleSystem && !inline:
			w.foldSystem(content, leading)
		case content.Kind() == jsonscan.String:
			w.addMessage(role, w.JSONText(content))
		default:
			if err := w.readSGLangBlocks(role, content); err != nil {
				return err
			}
		}
	}
	w.readSGLangTools(body)
	w.readSGLangThinking(body)
	return nil
}

// joinTexts puts each text block that is not empty on a line of its own. It returns nil if there is none.
func (w *workspace) joinTexts(blocks jsonscan.Value, read func(jsonscan.Value) *jinja.Text) (joined *jinja.Text) {
	for block := range blocks.Elements() {
		if text := read(block.Get("text")); text.Size() > 0 {
			joined = w.join(joined, newline, text)
		}
	}
	return joined
}

// stripped is Python's strip. It decodes v only if that changes it.
func (w *workspace) stripped(v jsonscan.Value) *jinja.Text {
	if encoded, _ := v.Encoded(); encoded != "" {
		first, _ := jsonscan.FirstRune(encoded)
		if last, _ := jsonscan.LastRune(encoded); jinja.IsSpace(first) || jinja.IsSpace(last) {
			return w.Text(strings.TrimFunc(w.Decode(v), jinja.IsSpace))
		}
	}
	return w.JSONText(v)
}

// foldSystem puts a system turn into the system prompt if it leads, and else into the turn before it.
func (w *workspace) foldSystem(content jsonscan.Value, leading bool) {
	text := cmp.Or(w.joinTexts(content, w.stripped), w.stripped(content))
	if text.Size() == 0 {
		return
	}
	role, separator := roleSystem, newline
	if !leading {
		role, separator, text = roleUser, blankLine, w.Concat(w.Concat(w.Text("<system>"), text), w.Text("</system>"))
	}
	if n := len(w.messages); n == 0 || w.messages[n-1].role != role && w.messages[n-1].role != roleTool {
		w.addMessage(role, text)
	} else if last := &w.messages[n-1]; last.listed {
		last.parts = append(slices.Clip(last.parts), part{textPart, text})
	} else if before := last.parts[0].text; before.Size() > 0 {
		last.parts[0].text = w.join(before, separator, text)
	} else {
		last.parts[0].text = text
	}
}

// addParts adds m, whose content is a string if it is one text.
func (w *workspace) addParts(m message) {
	m.listed = len(m.parts) > 1 || len(m.parts) == 1 && m.parts[0].kind != textPart
	if m.parts == nil {
		m.parts = w.addPart(nil, textPart, noText)
	}
	w.messages = append(w.messages, m)
}

func (w *workspace) readSGLangBlocks(role *jinja.Text, blocks jsonscan.Value) error {
	if blocks.Kind() != jsonscan.Array {
		return errBadMessage
	}
	m := message{role: role}
	for block := range blocks.Elements() {
		if role == roleAssistant && block.Get("thinking").Text() != "" {
			m.reasoning = w.join(m.reasoning, newline, w.JSONText(block.Get("thinking")))
		}
	}
	if m.reasoning != nil && !w.readsReasoning() {
		if w.rules.ReasoningParser != "" {
			tags := thinkingTags(w.rules.ReasoningParser)
			m.parts = w.addPart(nil, textPart, w.Concat(w.Text(tags[0]), w.join(m.reasoning, newline, w.Text(tags[1]))))
		}
		m.reasoning = nil
	}
	for block := range blocks.Elements() {
		switch kind := block.Get("type").Text(); {
		case kind == "text":
			m.parts = w.addPart(m.parts, textPart, w.JSONText(block.Get("text")))
		case kind == "image" || kind == "search_result":
			m.parts = w.addResultPart(m.parts, block)
		case kind == "tool_use":
			m.calls = append(m.calls, toolCall{w.JSONText(block.Get("id")), w.JSONText(block.Get("name")), w.arguments(block.Get("input"))})
		case kind == "tool_result" && role == roleUser:
			if m.parts != nil {
				w.addParts(m)
				m.parts = nil
			}
			w.readSGLangResult(block)
		case kind == "thinking" || kind == referencePart:
		default:
			return errBadMessage
		}
	}
	if role != roleUser || m.parts != nil {
		w.addParts(m)
	}
	return nil
}

// readSGLangResult adds a message for each run of references to tools, and for each run of other parts.
func (w *workspace) readSGLangResult(block jsonscan.Value) {
	content := block.Get("content")
	m := message{role: roleTool, callID: cmp.Or(w.optionalText(block.Get("tool_use_id")), w.JSONText(block.Get("id")))}
	if content.Kind() == jsonscan.String {
		m.parts = w.addPart(nil, textPart, w.JSONText(content))
	}
	for item := range content.Elements() {
		m.parts = w.addResultPart(m.parts, item)
		if n := len(m.parts) - 1; n > 0 && (m.parts[n].kind == referencePart) != (m.parts[0].kind == referencePart) {
			w.addParts(message{role: roleTool, callID: m.callID, parts: m.parts[:n:n]})
			m.parts = m.parts[n:]
		}
	}
	w.addParts(m)
}

// addResultPart is addPart for an item of a tool's result, unless that is empty.
func (w *workspace) addResultPart(parts []part, item jsonscan.Value) []part {
	kind, text := textPart, noText
	switch item.Get("type").Text() {
	case "text":
		text = w.JSONText(item.Get("text"))
	case "image":
		return w.addMedia(parts, "image", item)
	case referencePart:
		kind, text = referencePart, w.Text(cmp.Or(item.Get("tool_name").Text(), item.Get("name").Text()))
	case "search_result":
		var lines *jinja.Text
		add := func(label string, value *jinja.Text) {
			if value != nil && value.Size() > 0 {
				lines = w.join(lines, newline, w.Concat(w.Text(label), value))
			}
		}
		add("Title: ", w.JSONText(item.Get("title")))
		source := item.Get("source")
		add("Source: ", w.Text(cmp.Or(source.Text(), source.Get("url").Text(), source.Get("text").Text())))
		add("Content: ", w.joinTexts(item.Get("content"), w.JSONText))
		text = cmp.Or(lines, noText)
	}
	if text.Size() == 0 {
		return parts
	}
	return w.addPart(parts, kind, text)
}

func (w *workspace) readSGLangTools(body jsonscan.Value) {
	for tool := range body.Get("tools").Elements() {
		if kind := tool.Get("type").Text(); kind != "" && kind != "custom" { // Anthropic's own tools have no schema to show.
			continue
		}
		function := w.Dict(5)
		function.Set("name", w.JSONText(tool.Get("name")))
		if description := tool.Get("description"); description.Present() {
			function.Set("description", w.JSONText(description))
		}
		function.Set("parameters", w.inputSchema(tool))
		function.Set("strict", flag(tool.Get("strict"), false))
		w.addSGLangTool(function, tool.Get("defer_loading"))
	}
	w.mendSchemas()
	switch choice := body.Get("tool_choice"); choice.Get("type").Text() {
	case "none":
		w.toolChoice.none = true
	case "tool":
		w.toolChoice.name = choice.Get("name").Text()
	}
}

// readSGLangThinking sets the one variable by which the model's thinking is
// switched. Without a reasoning parser SGLang sets none.
func (w *workspace) readSGLangThinking(body jsonscan.Value) {
	thinking, effort := body.Get("thinking"), w.FromJSON(body.Get("output_config").Get("effort"))
	if body.Get("output_config").Get("effort").Text() == "xhigh" {
		effort = w.Text("max")
	}
	on, variable := thinking.Get("type").Text() != "disabled", ""
	if thinking.Present() && w.rules.ReasoningParser != "" {
		variable = w.thinkingSwitch()
	}
	if variable == "reasoning_effort" && effort == nil {
		if effort = w.Text("none"); on && w.forMistral {
			effort = w.Text("high")
		} else if on {
			effort = w.Text("medium")
		}
	}
	w.readSGLangOptions(jsonscan.Value{}, effort, nil)
	if variable != "" && variable != "reasoning_effort" {
		w.options = append(w.options, jinja.Entry{Key: variable, Value: on})
	}
	if variable == "thinking" && w.templated == nil { // A template that is not at hand may have the other usual name.
		w.options = append(w.options, jinja.Entry{Key: "enable_thinking", Value: on})
	}
}

// thinkingTags returns what one of SGLang's reasoning parsers takes for the start and the end of thinking.
func thinkingTags(parser string) [2]string {
	switch parser {
	case "gpt-oss":
		return [2]string{"<|channel|>analysis<|message|>", "<|end|>"}
	case "gemma4":
		return [2]string{"<|channel>thought\n", "<channel|>"}
	case "mistral":
		return [2]string{"[THINK]", "[/THINK]"}
	case "kimi":
		return [2]string{"◁think▷", "◁/think▷"}
	case "cohere_command4":
		return [2]string{"<|START_THINKING|>", "<|END_THINKING|>"}
	}
	return [2]string{"<think>", "</think>"}
}
