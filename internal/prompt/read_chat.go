package prompt

import (
	"slices"
	"strings"

	"github.com/stoker-llm/stoker/internal/prompt/jinja"
	"github.com/stoker-llm/stoker/internal/prompt/jsonscan"
)

// billingHeader starts a line that Claude Code changes with every request.
// vLLM drops it from system prompts, to keep their prefix cacheable.
const billingHeader = "x-anthropic-billing-header"

// readChat reads a request of OpenAI's chat API.
func (w *workspace) readChat(body jsonscan.Value, generate bool) error {
	messages := body.Get("messages")
	if messages.Kind() != jsonscan.Array {
		return errNoMessages
	}
	for v := range messages.Elements() {
		if err := w.readMessage(v); err != nil {
			return err
		}
	}
	if tools := body.Get("tools"); tools.Present() {
		w.tools = w.List(8)
		for tool := range tools.Elements() {
			function := tool.Get("function")
			if function.Kind() != jsonscan.Object {
				return errBadTool
			}
			added := w.addTool(w.JSONText(function.Get("name")), function, w.FromJSON(function.Get("parameters")))
			if deferred := tool.Get("defer_loading"); deferred.Present() {
				added.Set("defer_loading", flag(deferred, false))
				if inner, _ := added.Get("function"); !function.Get("defer_loading").Present() {
					inner.(*jinja.Dict).Set("defer_loading", flag(deferred, false))
				}
			}
		}
	}
	w.generate = flag(body.Get("add_generation_prompt"), generate)
	w.resume = flag(body.Get("continue_final_message"), false)
	w.readOptions(body, body.Get("reasoning_effort"))
	if documents := body.Get("documents"); documents.Present() {
		w.options = append(w.options, jinja.Entry{Key: "documents", Value: w.FromJSON(documents)})
	}
	return nil
}

func (w *workspace) readMessage(v jsonscan.Value) (err error) {
	m := message{source: v}
	var content, calls jsonscan.Value
	var olderReasoning *jinja.Text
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
		case "reasoning":
			m.reasoning = w.optionalText(member)
		case "reasoning_content":
			olderReasoning = w.optionalText(member)
		}
	}
	if m.role == nil {
		return errBadMessage
	}
	m.parts, err = w.readContent(content)
	if err != nil {
		return err
	}
	if m.reasoning == nil {
		m.reasoning = olderReasoning
	}
	for call := range calls.Elements() {
		function := call.Get("function")
		if function.Kind() != jsonscan.Object {
			return errBadTool
		}
		m.calls = append(m.calls, toolCall{w.optionalText(call.Get("id")), w.JSONText(function.Get("name")), w.arguments(function.Get("arguments"))})
	}
	if m.role != roleAssistant {
		m.calls, m.reasoning = nil, nil
	}
	if m.role != roleTool {
		m.callID = nil
	}
	if m.role == roleSystem {
		m.parts = w.withoutBillingHeader(m.parts)
	}
	w.messages = append(w.messages, m)
	return nil
}

func (w *workspace) withoutBillingHeader(parts []part) []part {
	for i, p := range parts {
		if !w.keepsBilling && w.rules.Server != LlamaCpp && p.kind == textPart && p.text.HasPrefix(billingHeader) {
			_, rest, _ := strings.Cut(p.text.String(), "\n")
			parts[i].text = w.Text(rest)
			if rest == "" {
				parts[i].text = nil
			}
		}
	}
	return slices.DeleteFunc(parts, func(p part) bool { return p.text == nil })
}

// mediaKinds maps a part's type to the type that templates see.
var mediaKinds = map[string]string{
	"image_url": "image", "input_image": "image", "image_embeds": "image", "prompt_embeds": "image",
	"audio_url": "audio", "input_audio": "audio", "audio_embeds": "audio",
	"video_url": "video", "video_embeds": "video",
}

func (w *workspace) readContent(content jsonscan.Value) (parts []part, err error) {
	if content.Kind() == jsonscan.String {
		return w.addPart(nil, textPart, w.JSONText(content)), nil
	}
	if content.Present() && content.Kind() != jsonscan.Array {
		return nil, errBadMessage
	}
	for v := range content.Elements() {
		if parts, err = w.readPart(parts, v); err != nil {
			return nil, err
		}
	}
	return parts, nil
}

// readPart is addPart for an element of a message's content.
func (w *workspace) readPart(parts []part, v jsonscan.Value) ([]part, error) {
	kind := v.Get("type").Text()
	switch {
	case v.Kind() == jsonscan.String:
		return w.addPart(parts, textPart, w.JSONText(v)), nil
	case kind == thinkingPart && w.forMistral:
		if !flag(v.Get("closed"), true) {
			return nil, errUnknownField
		}
		return w.addPart(parts, kind, w.JSONText(v.Get(kind))), nil
	case kind == "text" || kind == "input_text" || kind == "output_text" || kind == "refusal" || kind == "thinking":
		if text := v.Get(kind[strings.IndexByte(kind, '_')+1:]); text.Present() {
			parts = w.addPart(parts, textPart, w.JSONText(text))
		}
		return parts, nil
	case kind == referencePart:
		return w.addPart(parts, referencePart, w.JSONText(v.Get("name"))), nil
	}
	for key := range v.Members() { // A part may leave out its type.
		if kind == "" && mediaKinds[key] != "" {
			kind = key
		}
	}
	if mediaKinds[kind] == "" {
		return nil, errBadMessage
	}
	return w.addMedia(parts, mediaKinds[kind], v), nil
}
