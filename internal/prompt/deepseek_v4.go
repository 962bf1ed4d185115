package prompt

import (
	"fmt"
	"slices"

	"github.com/stoker-llm/stoker/internal/prompt/jinja"
)

// A deepSeekTurn is one message, or a run of user messages and tool results, which V4 takes for the user's.
type deepSeekTurn struct {
	role           *jinja.Text
	messages       []message
	task           string
	tools, updated []*jinja.Dict // that a system turn lists at the start, and after a tool search
}

const roleReminder = "latest_reminder"

// writeV4 follows vLLM's encoders of V4 and V4.1.
func (p *deepSeekWriter) writeV4(r *Request) error {
	p.keepsBilling = p.version == deepSeekV41 && !p.rust // Its encoder goes back to the request's own messages.
	if err := p.readVLLM(r); err != nil {
		return err
	}
	effort := p.option("reasoning_effort")
	turns, hasTools := p.turnsV4()
	// Earlier reasoning is dropped, and earlier messages of the developer with it.
	drop := p.option("drop_thinking")
	drops := !hasTools && (drop == nil || jinja.Truth(drop))
	if last := p.lastUserV4(turns); p.thinking && drops && last > 0 {
		kept := slices.DeleteFunc(turns[:last], func(t deepSeekTurn) bool { return t.role == roleDeveloper })
		turns = append(kept, turns[last:]...)
	}
	if len(turns) == 0 {
		return errNoMessages
	}
	if p.version == deepSeekV41 && (p.thinking || turns[0].role == roleSystem) {
		p.put(p.system)
	}
	if p.thinking {
		p.putEffort(effort)
	}
	return p.putTurnsV4(turns, drops)
}

// putEffort writes what opens a prompt in thinking mode.
func (p *deepSeekWriter) putEffort(effort jinja.Value) {
	name := stringOf(effort)
	low := name == "minimal" || name == "low" || name == "medium" && p.rules.Server != SGLang
	budget, preface := 75, highEffortV4
	if low {
		budget, preface = 50, ""
	} else if name == "max" || name == "ultra" && p.rules.Server == SGLang {
		budget, preface = 100, maxEffortV4
	}
	if p.version == deepSeekV41 {
		if n, ok := effort.(int); ok {
			budget = n
		}
		preface = fmt.Sprintf(effortV41, budget)
	}
	p.put(preface)
}

// turnsV4 groups the messages, and gives the tools to the first system turn.
func (p *deepSeekWriter) turnsV4() (turns []deepSeekTurn, hasTools bool) {
	listed, byName := p.toolsV4()
	turns = make([]deepSeekTurn, 0, len(p.messages)+1)
	if len(listed) > 0 && !slices.ContainsFunc(p.messages, func(m message) bool { return m.role == roleSystem }) {
		turns = append(turns, deepSeekTurn{role: roleSystem, messages: []message{{}}})
	}
	var calls []toolCall
	var found []*jinja.Dict
	for rest := p.messages; len(rest) > 0; {
		turn, size := deepSeekTurn{role: rest[0].role, task: p.taskOf(rest[0].source)}, 1
		if turn.role == roleTool {
			turn.role, turn.task = roleUser, ""
		}
		for turn.role == roleUser && size < len(rest) && (rest[size].role == roleTool || rest[size].role == roleUser && turn.task == "") {
			size++
		}
		turn.messages, rest = rest[:size], rest[size:]
		found = appendReferenced(found, turn.messages, byName)
		if sortResults(turn.messages, calls); len(turn.messages[0].calls) > 0 {
			calls = turn.messages[0].calls
		}
		turns = append(turns, turn)
		if len(found) > 0 && (len(rest) == 0 || rest[0].role != roleUser && rest[0].role != roleTool) {
			turns, found = append(turns, deepSeekTurn{role: roleSystem, messages: []message{{}}, updated: found}), nil
		}
	}
	if len(listed) > 0 {
		turns[slices.IndexFunc(turns, func(t deepSeekTurn) bool { return t.role == roleSystem && t.updated == nil })].tools = listed
	}
	return turns, len(listed) > 0
}

// toolsV4 returns the functions that the system prompt lists. Where the encoder
// knows tool search, it leaves out deferred ones, and byName has them all.
func (p *deepSeekWriter) toolsV4() (listed []*jinja.Dict, byName map[string]*jinja.Dict) {
	if p.version != deepSeekV41 || p.rules.Before(35) {
		return functionsOf(p.tools), nil
	}
	byName = map[string]*jinja.Dict{}
	for i, function := range functionsOf(p.tools) {
		schema := p.bareFunction(function)
		byName[stringOf(entryOf(function, "name"))] = schema
		if entryOf(function, "defer_loading") != true && entryOf(p.tools.Items[i], "defer_loading") != true {
			listed = append(listed, schema)
		}
	}
	return listed, byName
}

func appendReferenced(found []*jinja.Dict, messages []message, byName map[string]*jinja.Dict) []*jinja.Dict {
	for i := range messages {
		for _, part := range messages[i].parts {
			if part.kind == referencePart && byName[part.text.String()] != nil {
				found = append(found, byName[part.text.String()])
			}
		}
	}
	return found
}

// lastUserV4 returns the index of the turn that the assistant is now answering, or -1.
func (p *deepSeekWriter) lastUserV4(turns []deepSeekTurn) int {
	skipsResults := p.version == deepSeekV41 && !p.rules.Before(33)
	for i, t := range slices.Backward(turns) {
		switch {
		case t.role == roleUser && skipsResults && !slices.ContainsFunc(t.messages, func(m message) bool { return m.role == roleUser }):
		case t.role == roleUser, t.role == roleDeveloper, t.role == roleSystem && i > 0 && p.version == deepSeekV41:
			return i
		}
	}
	return -1
}

func (p *deepSeekWriter) putTurnsV4(turns []deepSeekTurn, drops bool) error {
	heedsEnding := p.rust || p.version == deepSeekV41 && !p.rules.Before(34)
	resume := heedsEnding && p.resume
	generate := !heedsEnding || p.generate && !resume
	lastUser := p.lastUserV4(turns)
	for i := range turns {
		t, last := &turns[i], i == len(turns)-1
		m := &t.messages[0]
		answered := last || turns[i+1].role == roleAssistant
		opensAnswer := false
		switch {
		case t.role == roleSystem:
			if i > 0 && p.version == deepSeekV41 {
				p.put(p.system)
			}
			p.putText(p.paragraphs(m.parts))
			if p.putTools(t.tools); t.updated != nil {
				p.put("\n\n### Updated Tool Schemas\n\n")
				p.putSchemas(t.updated)
			}
			opensAnswer = p.version == deepSeekV4 && answered || p.version == deepSeekV41 && i > 0
		case t.role == roleUser || t.role == roleDeveloper:
			p.putUserV4(t.messages)
			opensAnswer = true
		case t.role == roleAssistant:
			afterTask := i > 0 && turns[i-1].task != ""
			p.putReply(m, p.paragraphs(m.parts), p.thinking && !afterTask && (!drops || i > lastUser), last && resume)
			opensAnswer = last && heedsEnding && !p.rust
		case t.role.String() == roleReminder:
			p.put(p.reminder)
			p.putText(p.paragraphs(m.parts))
		default:
			return errDeepSeekChat
		}
		switch {
		case last && !generate, !answered && turns[i+1].role.String() != roleReminder:
		case t.task != "":
			p.putTask(t.task)
		case opensAnswer:
			p.put(p.assistant)
			p.putMode(p.thinking && (!drops || i >= lastUser))
		}
	}
	return nil
}

// putTask writes what stands for the opening of an answer, when that is to be a task's.
func (p *deepSeekWriter) putTask(task string) {
	if task == "action" {
		p.put(p.assistant)
		p.putMode(p.thinking)
	}
	if p.put(p.tasks[task]); p.tasks[task] == "" {
		p.err = errDeepSeekChat
	}
}

func (p *deepSeekWriter) putUserV4(messages []message) {
	separator := p.user
	for i := range messages {
		p.put(separator)
		if m := &messages[i]; m.role == roleTool {
			p.putResultV4(p.resultV4(m.parts))
		} else {
			p.putText(p.paragraphs(m.parts))
		}
		separator = "\n\n"
	}
}

func (p *deepSeekWriter) resultV4(parts []part) *jinja.Text {
	if p.rust || p.version == deepSeekV41 {
		return p.paragraphs(parts)
	}
	if !slices.ContainsFunc(parts, func(p part) bool { return p.kind != textPart }) {
		return p.flatten(parts, true)
	}
	for i, part := range parts {
		if part.kind != textPart {
			parts[i].text = p.Text("[Unsupported " + part.kind + "]")
		}
	}
	return p.paragraphs(parts)
}

func (p *deepSeekWriter) putResultV4(content *jinja.Text) {
	p.put("<tool_result>")
	p.putText(content)
	p.put("</tool_result>")
}
