package prompt

import (
	"cmp"
	"math"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/stoker-llm/stoker/internal/prompt/jinja"
	"github.com/stoker-llm/stoker/internal/prompt/jsonscan"
)

// writeRecipe follows SGLang, which hands V4's and V4.1's chats to deepseek-recipe.
func (p *deepSeekWriter) writeRecipe(r *Request) error {
	if err := p.readPlain(r); err != nil {
		return err
	}
	if p.oddArguments || p.noArguments || p.version == deepSeekV41 && p.loadsTools(r) {
		return errUnknownField
	}
	p.thinking = jinja.Truth(p.option("thinking"))
	task := ""
	if r.API == Chat {
		task = p.taskOf(r.body)
	}
	open := p.settleLastReply(task)
	functions := p.recipeFunctions()
	messages := p.putRecipeSystem(p.recipeMessages(), functions, recipeFormatOf(r))
	if err := p.putRecipeTurns(messages, len(functions) > 0, open); err != nil {
		return err
	}
	if task != "" {
		p.putTask(task)
	} else if !open {
		p.put(p.assistant)
		p.putMode(p.thinking)
	}
	return nil
}

// loadsTools reports whether SGLang would have the library read the request by rules of the library's own.
func (p *deepSeekWriter) loadsTools(r *Request) bool {
	if r.API != Messages && r.API != Responses {
		return false
	}
	for tool := range r.body.Get("tools").Elements() {
		if kind := tool.Get("type").Text(); kind == "tool_search" || kind == "namespace" || flag(tool.Get("defer_loading"), false) {
			return true
		}
	}
	return p.findsTools()
}

// settleLastReply reports whether the last message is to be continued. If it is not, SGLang takes a last reply for the user's.
func (p *deepSeekWriter) settleLastReply(task string) (open bool) {
	n := len(p.messages) - 1
	if n < 0 || p.messages[n].role != roleAssistant {
		return false
	}
	switch last := &p.messages[n]; {
	case last.listed:
	case !p.resume:
		*last = message{role: roleUser, parts: last.parts}
	case task != "":
		p.reply, *last, p.messages = p.paragraphs(last.parts), message{}, p.messages[:n]
		return false
	default:
		last.calls = nil
	}
	return p.resume
}

// recipeMessages gives each message one part, and drops system messages that say nothing.
func (p *deepSeekWriter) recipeMessages() []message {
	for i := range p.messages {
		m := &p.messages[i]
		content := p.paragraphs(m.parts)
		if m.role == roleSystem || m.role == roleDeveloper {
			m.role, content = roleSystem, p.afterBilling(content)
		}
		m.parts = p.addPart(nil, textPart, content)
	}
	p.messages = slices.DeleteFunc(p.messages, func(m message) bool { return m.role == roleSystem && m.parts[0].text.Size() == 0 })
	return p.messages
}

// afterBilling cuts a billing header at the end of its line, or at the prompt's usual first words.
func (p *deepSeekWriter) afterBilling(system *jinja.Text) *jinja.Text {
	if !system.HasPrefix(billingHeader) {
		return system
	}
	line, _, _ := strings.Cut(system.String(), "\n")
	header, _, _ := strings.Cut(line, "You are")
	return p.Text(strings.TrimLeftFunc(system.String()[len(header):], unicode.IsSpace))
}

// A recipeFormat is what a request demands of its answer: a schema, any JSON object, or nothing.
type recipeFormat struct {
	schema    jsonscan.Value
	anyObject bool
}

func recipeFormatOf(r *Request) (format recipeFormat) {
	switch given := r.body.Get("response_format"); {
	case r.API == Messages:
		format.schema = r.body.Get("output_config").Get("format").Get("schema")
	case r.API != Chat:
	case given.Get("type").Text() == "json_object":
		format.anyObject = true
	case given.Get("type").Text() == "json_schema":
		format.schema = given.Get("json_schema").Get("schema")
		if !format.schema.Present() {
			format.schema = given.Get("schema")
		}
	}
	return format
}

// putRecipeSystem writes all that comes before the first turn, and returns the messages that are left.
func (p *deepSeekWriter) putRecipeSystem(messages []message, functions []*jinja.Dict, format recipeFormat) []message {
	var system *jinja.Text
	if p.version == deepSeekV4 {
		for i := range messages {
			if messages[i].role == roleSystem {
				system = p.join(system, blankLine, messages[i].parts[0].text)
			}
		}
		messages = slices.DeleteFunc(messages, func(m message) bool { return m.role == roleSystem })
	} else {
		if len(messages) > 0 && messages[0].role == roleSystem {
			system, messages = messages[0].parts[0].text, messages[1:]
		}
		if p.thinking || system != nil || len(functions) > 0 || format.anyObject || format.schema.Present() {
			p.put(p.system)
		}
	}
	if p.thinking {
		p.putEffort(recipeEffort(p.option("reasoning_effort")))
	}
	p.putText(system)
	p.putTools(functions)
	switch {
	case format.schema.Present():
		p.put(beforeSchema)
		p.putJSON(p.FromJSON(format.schema))
	case format.anyObject && p.version == deepSeekV41:
		p.put(beforeSchema + `{"type": "json_object"}`)
	case format.anyObject:
		p.put(anyObjectV4)
	}
	return messages
}

// recipeEffort turns a number, or a string that spells one, into a budget. A fraction is a share of 100.
func recipeEffort(effort jinja.Value) jinja.Value {
	if n, err := strconv.Atoi(stringOf(effort)); err == nil {
		return n
	}
	share, ok := effort.(float64)
	if parsed, err := strconv.ParseFloat(stringOf(effort), 64); err == nil {
		share, ok = parsed, true
	}
	if ok && share >= 0 && share < 1 {
		return max(1, int(math.RoundToEven(100*share)))
	}
	return effort
}

func (p *deepSeekWriter) putRecipeTurns(messages []message, keepsReasoning, open bool) error {
	said := false // The user's turn has begun with some text.
	for i := range messages {
		m := &messages[i]
		content := m.parts[0].text
		inTurn := i > 0 && (messages[i-1].role == roleUser || messages[i-1].role == roleTool)
		switch m.role {
		case roleUser, roleTool:
			// V4 joins a user's messages without the empty ones.
			joins := p.version == deepSeekV4 && inTurn && messages[i-1].role == roleUser
			if !inTurn {
				p.put(p.user)
			} else if !joins || said && content.Size() > 0 {
				p.put("\n\n")
			}
			if said = joins && said || content.Size() > 0; m.role == roleTool {
				p.putResultV4(content)
			} else {
				p.putText(content)
			}
		case roleAssistant:
			p.sortRecipeCalls(m.calls, messages[i+1:min(i+1+len(m.calls), len(messages))])
			p.putRecipeReply(m, keepsReasoning, open && i == len(messages)-1)
		case roleSystem:
			p.put(p.system)
			p.putText(content)
		default:
			if m.role.String() != roleReminder {
				return errDeepSeekChat
			}
			if p.version == deepSeekV4 || i == 0 || messages[i-1].role.String() != roleReminder {
				p.put(p.reminder)
				p.putText(content)
			}
		}
	}
	return nil
}

// sortRecipeCalls puts results in the order of their calls, which V4 first sorts by id.
func (p *deepSeekWriter) sortRecipeCalls(calls []toolCall, results []message) {
	if p.version == deepSeekV4 {
		slices.SortStableFunc(calls, func(a, b toolCall) int { return cmp.Compare(stringOf(a.id), stringOf(b.id)) })
	}
	sortResults(results, calls)
}

func (p *deepSeekWriter) putRecipeReply(m *message, keepsReasoning, open bool) {
	content, reasons := m.parts[0].text, p.thinking && (keepsReasoning || open)
	p.put(p.assistant)
	if p.putMode(reasons); reasons && open && content.Size() == 0 {
		p.putAnswer(m.reasoning)
	} else {
		p.putReply(m, content, reasons, open)
	}
}
