package prompt

import (
	"cmp"
	"regexp"
	"slices"
	"strings"

	"github.com/stoker-llm/stoker/internal/prompt/jinja"
)

// sglangTraits is what SGLang concludes from a template's source.
type sglangTraits struct {
	wantsParts     bool   // content that came as a list stays one
	readsReasoning bool   // it has a place for earlier turns' reasoning
	lowEffort      bool   // it knows the effort "low" as the variable low_effort
	thinkingSwitch string // the variable that turns thinking on or off
}

var (
	jinjaComment     = regexp.MustCompile(`(?s)\{#.*?#\}`)
	mentionsMedia    = regexp.MustCompile(`image|audio|video|vision`)
	loopsOverContent = regexp.MustCompile(`\bfor\s[\w\s,]+\sin\s+\(?(message|msg|m)(\.content|\[['"]content['"]\])\s*(-?%\}|\||if\s|\[[^\]]*:)`)
	getsReasoning    = regexp.MustCompile(`\.reasoning_content\b|(\[|\.get\()\s*['"]reasoning_content['"]`)
)

func sglangTraitsOf(source string) sglangTraits {
	code := jinjaComment.ReplaceAllString(source, "")
	has := func(text string) bool { return strings.Contains(source, text) }
	traits := sglangTraits{
		wantsParts:     mentionsMedia.MatchString(source) || loopsOverContent.MatchString(code),
		readsReasoning: getsReasoning.MatchString(code),
		lowEffort:      has("low_effort") && has("truncate_history_thinking"),
		thinkingSwitch: "thinking",
	}
	if has("reasoning_effort") && has("[THINK]") {
		traits.thinkingSwitch = "reasoning_effort"
	} else if has("enable_thinking") {
		traits.thinkingSwitch = "enable_thinking"
	}
	return traits
}

// keepsInlineSystem reports whether SGLang leaves a system message among the turns of Messages and Responses.
func (w *workspace) keepsInlineSystem() bool {
	return w.inlineSystem || w.templated != nil && w.templated.plain.showsLateSystem
}

// readsReasoning reports whether SGLang hands on a thinking block as reasoning, and not as text.
func (w *workspace) readsReasoning() bool {
	if w.templated == nil {
		return !w.forMistral
	}
	return w.templated.plain.sglang.readsReasoning && w.rules.ReasoningParser != ""
}

func (w *workspace) thinkingSwitch() string {
	switch {
	case w.rules.ReasoningParser == "mistral":
		return "reasoning_effort"
	case w.templated == nil:
		return "thinking"
	}
	return w.templated.plain.sglang.thinkingSwitch
}

// renderForSGLang turns w.chat into w.pieces and w.reply.
func (t *chatTemplate) renderForSGLang(w *workspace) error {
	messages := w.settleLastMessage(w.messages, t.sglang.wantsParts)
	list := w.List(len(messages))
	for i := range messages {
		list.Items = append(list.Items, w.sglangDict(&messages[i], t.sglang.wantsParts))
	}
	options := w.options
	if effort, ok := w.option("reasoning_effort").(*jinja.Text); ok && t.sglang.lowEffort && effort.String() == "low" {
		options = append([]jinja.Entry{{Key: "low_effort", Value: true}}, options...)
	}
	tools := w.chosenTools()
	err := t.run(w, list, tools, options)
	if err == nil || tools == nil || w.showTools != nil {
		return err
	}
	functions := w.List(len(tools.Items)) // Some templates expect these, with no wrapper.
	for _, tool := range tools.Items {
		functions.Items = append(functions.Items, entryOf(tool, "function"))
	}
	return t.run(w, list, functions, options)
}

// settleLastMessage moves an assistant's last message to w.reply if it is to be continued, and else
// takes it for the user's. SGLang does neither with a list of parts, unless it has made that a string.
func (w *workspace) settleLastMessage(messages []message, keepsParts bool) []message {
	n := len(messages) - 1
	if n < 0 || messages[n].role != roleAssistant || messages[n].listed && keepsParts {
		return messages
	}
	switch last := &messages[n]; {
	case w.resume:
		w.reply, *last = w.spaced(last.parts), message{}
		return messages[:n]
	case last.reasoning == nil:
		*last = message{role: roleUser, parts: last.parts, listed: last.listed}
	}
	return messages
}

// spaced joins the texts among parts as SGLang does.
func (w *workspace) spaced(parts []part) *jinja.Text {
	var joined *jinja.Text
	for _, p := range parts {
		if p.isText() {
			joined = w.join(joined, oneSpace, p.text)
		}
	}
	return cmp.Or(joined, noText)
}

func (w *workspace) sglangDict(m *message, wantsParts bool) *jinja.Dict {
	var content jinja.Value
	if m.listed && wantsParts && (m.role != roleTool || slices.ContainsFunc(m.parts, func(p part) bool { return !p.isText() })) {
		content = w.partList(m.parts)
	} else {
		content = w.spaced(m.parts)
	}
	d := w.dict("role", m.role, "content", content)
	if m.callID != nil {
		d.Set("tool_call_id", m.callID)
	}
	if m.name != nil {
		d.Set("name", m.name)
	}
	if m.phase != "" {
		d.Set("phase", w.Text(m.phase))
	}
	if m.reasoning != nil {
		d.Set("reasoning_content", m.reasoning)
	}
	if m.calls != nil {
		calls := w.List(len(m.calls))
		for _, call := range m.calls {
			c := w.Dict(4)
			if c.Set("id", nil); call.id != nil {
				c.Set("id", call.id)
			}
			c.Set("index", nil)
			c.Set("type", wordFunction)
			c.Set("function", w.dict("name", call.name, "arguments", call.arguments))
			calls.Items = append(calls.Items, c)
		}
		d.Set("tool_calls", calls)
	}
	return d
}

// sglangSpecials is workspace.specials for a chat on SGLang, which tokenizes
// a reply that is to be continued apart from the prompt.
func (w *workspace) sglangSpecials() (before, after []uint32) {
	if w.reply == nil || w.reply.Size() == 0 {
		return nil, nil
	}
	_, end := w.tokenizer.Specials()
	return nil, append(w.tokenizer.Append(nil, jinja.Append(nil, w.reply.AppendPieces(nil)...)), end...)
}
