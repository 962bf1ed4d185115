package prompt

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/stoker-llm/stoker/internal/prompt/jinja"
)

// A chatTemplate is a model's template and the ways in which engines adapt a chat to it.
type chatTemplate struct {
	*jinja.Template
	err             error         // why there is no Template
	specials        []jinja.Entry // bos_token and the like
	wantsParts      bool          // content is a list, not a string
	wantsTypeScript bool          // it takes the tools in Kimi's TypeScript
	knowsDeveloper  bool          // else that role becomes system
	systemFirst     bool          // it refuses a system message after the first turn
	showsLateSystem bool          // it neither refuses nor drops one
	offEffort       string        // the reasoning effort that stands for no thinking
	sglang          sglangTraits
}

var (
	errNoTemplate  = errors.New("the model has no chat template")
	errOwnTemplate = errors.New("the request brings its own chat template")
	errNoResume    = errors.New("continue_final_message is set, but the template does not end with that message's text")
)

func newChatTemplate(source string, specials []jinja.Entry) *chatTemplate {
	if source == "" {
		return &chatTemplate{err: errNoTemplate}
	}
	parsed, err := jinja.Parse(source)
	if err != nil {
		return &chatTemplate{err: fmt.Errorf("the chat template is not understood: %w", err)}
	}
	t := &chatTemplate{
		Template:        parsed,
		specials:        specials,
		wantsParts:      parsed.LoopsOverContent(),
		knowsDeveloper:  strings.Contains(source, `"developer"`) || strings.Contains(source, `'developer'`),
		offEffort:       "none",
		wantsTypeScript: strings.Contains(source, "tools_ts_str"),
		sglang:          sglangTraitsOf(source),
	}
	text, err := tryLateSystem(source)
	t.systemFirst, t.showsLateSystem = err != nil, strings.Contains(text, lateSystemText)
	off := t.tryEffort("none")
	for _, effort := range []string{"low", "medium", "high", "xhigh", "max"} {
		if off == "" || off == t.tryEffort(effort) {
			t.offEffort = "low"
		}
	}
	return t
}

const lateSystemText = "a_late_system_message"

// additionsToJinja matches what transformers adds to the language, but for raise_exception, which fails either way.
var additionsToJinja = regexp.MustCompile(`\bstrftime_now\b|\{%-?\s*generation\b`)

// tryLateSystem renders a chat with a system message among its turns. The engines
// do that with no special tokens and in plain Jinja, where some templates fail for those reasons alone.
func tryLateSystem(source string) (string, error) {
	plain, err := jinja.Parse(additionsToJinja.ReplaceAllString(source, "${0}_unknown"))
	if err != nil {
		return "", err
	}
	w := newWorkspace()
	defer w.release()
	messages := w.List(4)
	for _, turn := range [...][2]string{{"system", "t"}, {"user", "t"}, {"system", lateSystemText}, {"user", "t"}} {
		messages.Items = append(messages.Items, w.dict("role", w.Text(turn[0]), "content", w.Text(turn[1])))
	}
	pieces, err := plain.Render(nil, &w.Arena, []jinja.Entry{{Key: "messages", Value: messages}, {Key: "add_generation_prompt", Value: false}})
	if err != nil {
		return "", err
	}
	return string(jinja.Append(nil, pieces...)), nil
}

// tryEffort renders a greeting with this effort. It returns "" if that fails.
func (t *chatTemplate) tryEffort(effort string) string {
	w := newWorkspace()
	defer w.release()
	w.options, w.generate = withEffort(nil, effort), true
	w.addMessage(roleUser, w.Text("Hi"))
	if t.render(w) != nil {
		return ""
	}
	return string(jinja.Append(nil, w.pieces...))
}

// render turns w.chat into w.pieces.
func (t *chatTemplate) render(w *workspace) error {
	if t.err != nil {
		return t.err
	}
	if w.rules.Server == SGLang {
		return t.renderForSGLang(w)
	}
	messages := w.messages
	lowers := func(m message) bool { return m.inline && t.systemFirst || m.role == roleDeveloper && !t.knowsDeveloper }
	switch at := slices.IndexFunc(messages, lowers); {
	case at < 0:
	case w.rules.Server == LlamaCpp: // It only renames the role.
		messages = slices.Clone(messages)
		for i := range messages {
			if messages[i].role == roleDeveloper {
				messages[i].role = roleSystem
			}
		}
	case w.rules.Server == VLLMRust:
		messages = w.lowerInPlace(messages, lowers, t.showsLateSystem)
	case messages[at].inline:
		messages = w.gatherSystem(messages, noText, false)
	default:
		messages = w.developerAsSystem(messages, t.wantsParts)
	}
	if w.resume {
		if messages = w.tagLastText(messages); messages == nil {
			return errNoResume
		}
	}
	list := w.List(len(messages))
	for i := range messages {
		list.Items = append(list.Items, w.messageDict(&messages[i], t.wantsParts))
	}
	options := w.options
	if w.thinkingOff {
		options = withEffort(options, t.offEffort)
	}
	if err := t.run(w, list, w.tools, options); err != nil || !w.resume {
		return err
	}
	return w.cutAtTag()
}

// run is transformers' apply_chat_template. If it fails, w.pieces is as it was.
func (t *chatTemplate) run(w *workspace, messages, tools *jinja.List, options []jinja.Entry) error {
	w.variables = append(append(w.variables, t.specials...), jinja.Entry{Key: "tools"}, jinja.Entry{Key: "documents"})
	if tools != nil && w.showTools != nil {
		shown, err := w.showTools(tools)
		if err != nil {
			return err
		}
		w.variables = append(w.variables, shown...)
	} else if tools != nil {
		w.variables = append(w.variables, jinja.Entry{Key: "tools", Value: tools})
	}
	w.variables = append(append(w.variables, options...), jinja.Entry{Key: "messages", Value: messages}, jinja.Entry{Key: "add_generation_prompt", Value: w.generate})
	pieces, err := t.Render(w.pieces, &w.Arena, w.variables)
	if err != nil {
		clear(w.pieces[len(w.pieces):cap(w.pieces)])
		return fmt.Errorf("the chat template fails: %w", err)
	}
	w.pieces = pieces
	return nil
}

func (w *workspace) messageDict(m *message, wantsParts bool) *jinja.Dict {
	d := w.Dict(3)
	if m.reasoning != nil {
		d.Set("thinking", m.reasoning)
	}
	d.Set("role", m.role)
	switch {
	case !wantsParts:
		d.Set("content", w.flatten(m.parts, false))
	case m.role == roleTool && !slices.ContainsFunc(m.parts, func(p part) bool { return !p.isText() }):
		d.Set("content", w.flatten(m.parts, w.rules.Server != VLLMRust))
	default:
		d.Set("content", w.partList(m.parts))
	}
	if len(m.calls) > 0 {
		d.Set("tool_calls", w.callList(m.calls, func(arguments *jinja.Dict) jinja.Value { return arguments }))
	}
	if m.reasoning != nil {
		d.Set("reasoning", m.reasoning)
		d.Set("reasoning_content", m.reasoning)
	}
	if m.callID != nil {
		d.Set("tool_call_id", m.callID)
	}
	if m.name != nil && w.rules.Server != VLLMRust {
		d.Set("name", m.name)
	}
	if m.role == roleDeveloper {
		d.Set("tools", nil)
	}
	return d
}

// flatten joins parts with newlines. Media go first, where vLLM puts their placeholders.
func (w *workspace) flatten(parts []part, keepEmpty bool) *jinja.Text {
	if len(parts) == 1 {
		return parts[0].text
	}
	var joined *jinja.Text
	for _, media := range [...]bool{true, false} {
		for _, p := range parts {
			if p.isMedia() == media && (keepEmpty || p.text.Size() > 0) {
				joined = w.join(joined, newline, p.text)
			}
		}
	}
	return cmp.Or(joined, noText)
}

func (w *workspace) partList(parts []part) *jinja.List {
	list := w.List(len(parts))
	for _, p := range parts {
		if p.kind == referencePart {
			list.Items = append(list.Items, w.dict("type", w.Text(p.kind), "name", p.text))
			continue
		}
		list.Items = append(list.Items, w.dict("type", w.Text(textPart), "text", p.text))
		if p.isMedia() { // Its marker has just gone in as text.
			media := w.Dict(1)
			media.Set("type", w.Text(p.kind))
			list.Items = append(list.Items, media)
		}
	}
	return list
}

// callList lists calls with their keys in the order that vLLM's validation leaves.
func (w *workspace) callList(calls []toolCall, encode func(arguments *jinja.Dict) jinja.Value) *jinja.List {
	list := w.List(len(calls))
	for _, call := range calls {
		d := w.Dict(3)
		if call.id != nil {
			d.Set("id", call.id)
		}
		d.Set("function", w.dict("arguments", encode(call.arguments), "name", call.name))
		d.Set("type", wordFunction)
		list.Items = append(list.Items, d)
	}
	return list
}

func (w *workspace) developerAsSystem(messages []message, keepEmpty bool) []message {
	messages = slices.Clone(messages)
	late := false
	for i := range messages {
		if m := &messages[i]; m.role == roleDeveloper || m.role == roleSystem {
			m.role, late = roleSystem, i > 0
		}
	}
	if late {
		return w.gatherSystem(messages, blankLine, keepEmpty)
	}
	return messages
}

// lowerInPlace follows the Rust front end, which never moves the instructions that a template cannot take. Those in
// the opening join the system prompt. Later ones are the system's if asSystem is set, and else join a user's turn.
func (w *workspace) lowerInPlace(messages []message, lowers func(message) bool, asSystem bool) []message {
	lowered := make([]message, 0, len(messages))
	opening := 0
	for opening < len(messages) && instructs(messages[opening].role) {
		opening++
	}
	merges := slices.ContainsFunc(messages[:opening], lowers)
	for i, m := range messages {
		joins := false
		switch {
		case i < opening:
			m.role, joins = roleSystem, merges && i > 0
		case lowers(m) && asSystem:
			m.role = roleSystem
		case lowers(m):
			next := i + slices.IndexFunc(messages[i:], func(m message) bool { return !lowers(m) })
			leadsUser := next > i && messages[next].role == roleUser
			m.role, joins = roleUser, lowers(messages[i-1]) || messages[i-1].role == roleUser && !leadsUser
		case m.role == roleUser:
			joins = !asSystem && i > opening && lowers(messages[i-1])
		}
		if !joins {
			lowered = append(lowered, m)
			continue
		}
		last := &lowered[len(lowered)-1]
		last.parts = w.paragraphsOf(last.parts, m.parts)
	}
	return lowered
}

// paragraphsOf joins two contents, with a blank line where two texts meet.
func (w *workspace) paragraphsOf(first, second []part) []part {
	parts, n := slices.Concat(first, second), len(first)
	if n == 0 || n == len(parts) || !parts[n-1].isText() || !parts[n].isText() || isBlank(w.flatten(first, false)) || isBlank(w.flatten(second, false)) {
		return parts
	}
	parts[n-1].text = w.join(parts[n-1].text, blankLine, parts[n].text)
	return slices.Delete(parts, n, n+1)
}

// gatherSystem joins every system message into one at the start.
func (w *workspace) gatherSystem(messages []message, separator *jinja.Text, keepEmpty bool) []message {
	var joined *jinja.Text
	gathered := make([]message, 1, len(messages)+1)
	for _, m := range messages {
		if m.role != roleSystem {
			gathered = append(gathered, m)
		} else if text := w.flatten(m.parts, keepEmpty); text.Size() > 0 {
			joined = w.join(joined, separator, text)
		}
	}
	gathered[0] = message{role: roleSystem, parts: w.addPart(nil, textPart, cmp.Or(joined, noText))}
	return gathered
}

// To continue a message, transformers puts this tag after its text and cuts
// the output there. The space tells whether the template trims the text.
const resumeTag = "CONTINUE_FINAL_MESSAGE_TAG "

// tagLastText returns a copy of messages with resumeTag at the end, or nil if there are none.
func (w *workspace) tagLastText(messages []message) []message {
	if len(messages) == 0 {
		return nil
	}
	messages = slices.Clone(messages)
	last := &messages[len(messages)-1]
	last.parts = slices.Clone(last.parts)
	for i, p := range slices.Backward(last.parts) {
		if p.kind == textPart {
			last.parts[i].text = w.Concat(p.text, w.Text(resumeTag))
			return messages
		}
	}
	last.parts = append(last.parts, part{textPart, w.Text(resumeTag)})
	return messages
}

func (w *workspace) cutAtTag() error {
	w.text = jinja.Append(w.text[:0], w.pieces...)
	at := bytes.LastIndex(w.text, []byte(strings.TrimSpace(resumeTag)))
	if at < 0 {
		return errNoResume
	}
	text := string(w.text[:at])
	if !bytes.HasPrefix(w.text[at:], []byte(resumeTag)) {
		text = strings.TrimRightFunc(text, jinja.IsSpace)
	}
	clear(w.pieces)
	w.pieces = append(w.pieces[:0], jinja.Piece{Data: text})
	return nil
}
