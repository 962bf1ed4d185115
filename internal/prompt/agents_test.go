package prompt

import (
	"fmt"
	"math/rand/v2"
	"strings"
)

// A sample is a request's body and the route that it goes by.
type sample struct {
	api  API
	body string
}

// agentSamples returns n conversations for each of the three APIs, shaped as
// coding agents send them. A change here calls for new records of every engine.
func agentSamples(seed uint64, n int) (samples []sample) {
	for i := range uint64(n) {
		a := agent{Rand: rand.New(rand.NewPCG(seed, i))}
		samples = append(samples, sample{Chat, a.chat()}, sample{Responses, a.responses()}, sample{Messages, a.messages()})
	}
	return samples
}

// An agent makes up requests. Its strings are JSON, and "" stands for a value that is left out.
type agent struct{ *rand.Rand }

func jsonObject(pairs ...string) string {
	var members []string
	for i := 0; i < len(pairs); i += 2 {
		if pairs[i+1] != "" {
			members = append(members, Quote(pairs[i])+":"+pairs[i+1])
		}
	}
	return "{" + strings.Join(members, ",") + "}"
}

func jsonArray(items ...string) string {
	var present []string
	for _, item := range items {
		if item != "" {
			present = append(present, item)
		}
	}
	return "[" + strings.Join(present, ",") + "]"
}

func (a agent) oneIn(n int) bool { return a.IntN(n) == 0 }

func (a agent) pick(choices ...string) string { return choices[a.IntN(len(choices))] }

// rarely picks a choice once in n times.
func (a agent) rarely(n int, choices ...string) string {
	if !a.oneIn(n) {
		return ""
	}
	return a.pick(choices...)
}

var agentPhrases = []string{
	"Read the file", " and fix it.", "It's done", " 12345 or 3.14", "\n", "\n\n", "  ", "\t", "func main() {\n\treturn\n}", `"quoted" \ path`,
	"<b>&amp;</b>", " l'été ", "时间到了。", "🙂", "cafe\u0301", "Привет", "\r\n", "# Title\n- item\n", `{"ok": true}`, "<system-reminder>Be brief.</system-reminder>",
}

var agentSpecials = []string{
	"<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|end|>", "<|start|>", "<end_of_turn>", "<｜User｜>", "[INST]", "</s>", "<think>", "</think>", "<tool_response>",
}

func (a agent) text() string {
	text := a.rarely(6, " ", "\n") + a.pick("Look", "Now", "The test", "Yes")
	for range a.IntN(5) {
		text += a.pick(agentPhrases...) + a.rarely(16, agentSpecials...)
	}
	if a.oneIn(2) {
		return quote(text) // This one escapes HTML.
	}
	return Quote(text)
}

func (a agent) textOrEmpty() string {
	if a.oneIn(10) {
		return `""`
	}
	return a.text()
}

// parts returns one to three parts of this type, joined by commas.
func (a agent) parts(kind string) string {
	parts := []string{jsonObject("type", Quote(kind), "text", a.text())}
	for range a.IntN(5) / 2 {
		parts = append(parts, jsonObject("type", Quote(kind), "text", a.textOrEmpty()))
	}
	return strings.Join(parts, ",")
}

func (a agent) content(kind string) string { return a.pick(a.text(), jsonArray(a.parts(kind))) }

func (a agent) result(kind string) string {
	return a.pick(a.textOrEmpty(), a.text(), Quote(`{"files": ["a.go", "é"], "n": 2.0}`), jsonArray(a.parts(kind)))
}

func (a agent) billing() string {
	return fmt.Sprintf("x-anthropic-billing-header: cc_version=2.1.7; cc_entrypoint=cli; cch=%05x;", a.IntN(1<<20))
}

type agentTool struct{ name, schema, arguments string }

var agentTools = []agentTool{
	{"clock", schema, `{"z":"l'été \"<x>\"\n","a":2.0}`},
	{"Bash", `{"type":"object","properties":{"command":{"type":"string","description":"The command.\nQuote paths."},"timeout":{"type":"number","description":"In ms","maximum":6e5},` +
		`"background":{"type":"boolean","description":"Detach","default":false}},"required":["command"],"additionalProperties":false,"$schema":"http://json-schema.org/draft-07/schema#"}`,
		`{"command": "ls -l | grep 'a' > \u00e9", "timeout": 120000, "background": true}`},
	{"update_plan", `{"type":"object","properties":{"plan":{"type":"array","description":"The steps","items":{"type":"object","properties":{"step":{"type":"string","minLength":1},` +
		`"status":{"type":"string","enum":["pending","done"]}},"required":["step","status"]}},"tags":{"type":"array","description":"Labels","items":{"type":"string"}}},"required":["plan"]}`,
		`{"plan":[{"step":"时间","status":"done"},{"status":"pending","step":"b"}],"tags":[]}`},
	{"mcp__db__query", `{"properties":{"limit":{"anyOf":[{"type":"integer"},{"type":"null"}],"default":null,"title":"Limit"},"mode":{"type":["string","null"],"description":"How"},` +
		`"order":{"type":"string","description":"Which way","enum":["up","down"],"default":"up"},"where":{"$ref":"#/$defs/Filter"},"key":{"oneOf":[{"type":"string","description":"A name"},{"type":"number"}]}},` +
		`"$defs":{"Filter":{"type":"object","additionalProperties":{"type":"string"}}},"title":"Query","type":"object"}`,
		`{"limit":null,"where":{"b":"1","a":"2"},"key":1e-7}`},
	{"ping", `{"type":"object","properties":{}}`, `{}`},
}

// A step is one turn of the assistant, and what comes back to it.
type step struct {
	reasoning, text string
	calls           []agentCall
	user            bool // the user speaks next
	reminder        bool // and so does the system
}

type agentCall struct {
	agentTool
	id string
}

// plan draws a conversation's tools and the steps after its first message.
func (a agent) plan() (tools []agentTool, steps []step) {
	if !a.oneIn(4) {
		for _, i := range a.Perm(len(agentTools))[:1+a.IntN(3)] {
			tools = append(tools, agentTools[i])
		}
	}
	thinks := a.oneIn(2)
	for range a.IntN(5) {
		s := step{text: a.text(), user: true, reminder: a.oneIn(8)}
		if thinks && !a.oneIn(5) {
			s.reasoning = a.text()
		}
		if tools != nil && !a.oneIn(3) {
			for range 1 + a.IntN(4)/3*(1+a.IntN(2)) {
				s.calls = append(s.calls, agentCall{tools[a.IntN(len(tools))], Quote(fmt.Sprintf("%s%09x", a.pick("", "call_"), a.Int64N(1<<36)))})
			}
			s.text, s.user = a.rarely(2, s.text), a.oneIn(5)
		}
		steps = append(steps, s)
	}
	return tools, steps
}

// answered returns calls in the order of their results.
func (a agent) answered(calls []agentCall) []agentCall {
	if len(calls) > 1 && a.oneIn(3) {
		return append(calls[1:len(calls):len(calls)], calls[0])
	}
	return calls
}

func (a agent) description() string {
	return a.pick(a.text(), a.text(), a.text(), a.text(), a.rarely(2, a.textOrEmpty()))
}

func (a agent) effort() string {
	return a.rarely(3, `"low"`, `"medium"`, `"high"`, `"high"`, `"none"`, `"minimal"`, `"xhigh"`)
}

func (a agent) templateOptions() string {
	return a.rarely(6, `{"enable_thinking":false}`, `{"enable_thinking":true}`, `{"thinking":true}`, `{"thinking":false}`, `{"reasoning_effort":"low"}`)
}

func jsonMessage(role, content string) string {
	return jsonObject("role", Quote(role), "content", content)
}

// chat is a request of an agent that is built on OpenAI's client.
func (a agent) chat() string {
	tools, steps := a.plan()
	var messages, definitions []string
	if !a.oneIn(4) {
		billed := Quote(a.billing() + "\nYou are an agent.")
		messages = append(messages, jsonMessage(a.pick("system", "system", "system", "developer"), a.pick(a.content("text"), a.content("text"), a.text(), billed)))
	}
	messages = append(messages, jsonObject("role", `"user"`, "name", a.rarely(10, `"ann"`), "content", a.content("text")))
	reasoningKey := a.pick("reasoning", "reasoning_content", "reasoning_content")
	for _, s := range steps {
		var calls []string
		for _, c := range s.calls {
			calls = append(calls, jsonObject("id", c.id, "type", `"function"`, "function", jsonObject("name", Quote(c.name), "arguments", Quote(c.arguments))))
		}
		content, list := a.pick(s.text, s.text, jsonArray(a.parts("text"))), a.rarely(10, "null", "[]")
		if s.text == "" {
			content = a.pick("", "null", `""`)
		}
		if calls != nil {
			list = jsonArray(calls...)
		}
		messages = append(messages, jsonObject("role", `"assistant"`, "content", content, reasoningKey, s.reasoning, "tool_calls", list))
		for _, c := range a.answered(s.calls) {
			messages = append(messages, jsonObject("role", `"tool"`, "tool_call_id", c.id, "name", a.rarely(5, Quote(c.name)), "content", a.result("text")))
		}
		if s.reminder {
			messages = append(messages, jsonMessage(a.pick("system", "developer"), a.content("text")))
		}
		if s.user {
			messages = append(messages, jsonMessage("user", a.content("text")))
		}
	}
	list, choice := a.rarely(10, "null"), ""
	if tools != nil {
		for _, t := range tools {
			function := jsonObject("name", Quote(t.name), "description", a.description(), "parameters", t.schema, "strict", a.rarely(4, "true", "false"))
			definitions = append(definitions, jsonObject("type", `"function"`, "function", function))
		}
		named := jsonObject("type", `"function"`, "function", jsonObject("name", Quote(tools[0].name)))
		list, choice = jsonArray(definitions...), a.rarely(2, `"auto"`, `"auto"`, `"none"`, `"required"`, named)
	}
	return jsonObject("model", `"m"`, "messages", jsonArray(messages...), "tools", list, "tool_choice", choice,
		"reasoning_effort", a.effort(), "chat_template_kwargs", a.templateOptions())
}

// responses is a request as Codex sends it, or an agent that is built on OpenAI's client.
func (a agent) responses() string {
	tools, steps := a.plan()
	message := func(role string) string {
		return a.pick(jsonMessage(role, a.content("input_text")), jsonObject("type", `"message"`, "role", Quote(role), "content", jsonArray(a.parts("input_text"))))
	}
	items := []string{a.rarely(3, message("developer"), message("developer"), message("system")), message("user"), a.rarely(6, message("user"))}
	patches := tools != nil && a.oneIn(4)
	for i, s := range steps {
		if id := fmt.Sprintf(`"rs_%d"`, i); s.reasoning != "" {
			full, summary := jsonArray(jsonObject("type", `"reasoning_text"`, "text", s.reasoning)), jsonArray(a.parts("summary_text"))
			items = append(items, a.pick(
				jsonObject("type", `"reasoning"`, "id", id, "summary", "[]", "content", full),
				jsonObject("type", `"reasoning"`, "id", id, "summary", summary, "content", full, "encrypted_content", "null"),
				jsonObject("type", `"reasoning"`, "id", id, "summary", a.pick("[]", summary, summary), "content", a.rarely(2, "null"))))
		}
		if s.text != "" {
			whole := jsonArray(jsonObject("type", `"output_text"`, "text", s.text, "annotations", "[]"))
			items = append(items, a.pick(jsonMessage("assistant", s.text),
				jsonObject("type", `"message"`, "role", `"assistant"`, "content", jsonArray(a.parts("output_text"))),
				jsonObject("type", `"message"`, "id", fmt.Sprintf(`"msg_%d"`, i), "status", `"completed"`, "role", `"assistant"`, "content", whole)))
		}
		if patches && s.calls != nil && a.oneIn(2) {
			items = append(items, jsonObject("type", `"custom_tool_call"`, "call_id", s.calls[0].id, "name", `"apply_patch"`, "input", a.text()),
				jsonObject("type", `"custom_tool_call_output"`, "call_id", s.calls[0].id, "output", a.text()))
			s.calls = nil
		}
		for _, c := range s.calls {
			items = append(items, jsonObject("type", `"function_call"`, "name", Quote(c.name), "arguments", Quote(c.arguments), "call_id", c.id))
		}
		for _, c := range a.answered(s.calls) {
			items = append(items, jsonObject("type", `"function_call_output"`, "call_id", c.id, "output", a.result("input_text")))
		}
		if s.reminder {
			items = append(items, message(a.pick("system", "developer", "developer")))
		}
		if s.user {
			items = append(items, message("user"))
		}
	}
	input, list, choice := jsonArray(items...), a.rarely(4, "[]"), ""
	if steps == nil && a.oneIn(3) {
		input = a.text()
	}
	if tools != nil {
		var definitions []string
		for _, t := range tools {
			definitions = append(definitions, jsonObject("type", `"function"`, "name", Quote(t.name), "description", a.description(),
				"strict", a.pick("", "false", "false", "true"), "parameters", t.schema))
		}
		if patches {
			format := a.rarely(2, `{"type":"grammar","syntax":"lark","definition":"start: /.+/"}`, `{"type":"text"}`)
			definitions = append(definitions, jsonObject("type", `"custom"`, "name", `"apply_patch"`, "description", a.text(), "format", format))
		}
		named := jsonObject("type", `"function"`, "name", Quote(tools[0].name))
		list, choice = jsonArray(definitions...), a.rarely(2, `"auto"`, `"auto"`, `"auto"`, `"auto"`, `"none"`, `"required"`, named)
	}
	return jsonObject("model", `"m"`, "instructions", a.pick(a.text(), a.textOrEmpty(), ""), "input", input, "tools", list, "tool_choice", choice,
		"reasoning", a.pick("", jsonObject("effort", a.effort()), jsonObject("effort", a.pick(`"low"`, `"medium"`, `"high"`), "summary", `"auto"`)),
		"store", "false", "chat_template_kwargs", a.templateOptions())
}

// messages is a request as Claude Code sends it, or an agent that is built on Anthropic's client.
func (a agent) messages() string {
	tools, steps := a.plan()
	cached := func() string {
		return jsonObject("type", `"text"`, "text", a.text(), "cache_control", `{"type":"ephemeral"}`)
	}
	billed := jsonArray(jsonObject("type", `"text"`, "text", Quote(a.billing())), a.parts("text"), cached())
	system := a.pick("", a.textOrEmpty(), jsonArray(a.parts("text")), billed, billed)
	messages := []string{jsonMessage("user", a.content("text")), a.rarely(8, jsonMessage("system", a.content("text")))}
	for _, s := range steps {
		var blocks, results []string
		if s.reasoning != "" {
			thinking := func(text string) string {
				return jsonObject("type", `"thinking"`, "thinking", text, "signature", `"c2ln"`)
			}
			blocks = append(blocks, thinking(s.reasoning), a.rarely(8, thinking(a.textOrEmpty())))
		}
		if s.text != "" {
			blocks = append(blocks, a.parts("text"))
		}
		for _, c := range s.calls {
			blocks = append(blocks, jsonObject("type", `"tool_use"`, "id", c.id, "name", Quote(c.name), "input", c.arguments))
		}
		content := jsonArray(blocks...)
		if len(blocks) == 1 && s.text != "" {
			content = a.pick(content, s.text)
		}
		for _, c := range a.answered(s.calls) {
			result := a.pick(a.result("text"), a.result("text"), a.rarely(2, a.result("text")))
			results = append(results, jsonObject("tool_use_id", c.id, "type", `"tool_result"`, "content", result, "is_error", a.rarely(5, "true", "false")))
		}
		if s.user {
			results = append(results, a.rarely(2, a.parts("text")), cached())
		}
		messages = append(messages, jsonMessage("assistant", content), jsonMessage("user", jsonArray(results...)))
		if s.reminder {
			messages = append(messages, jsonMessage("system", a.content("text")))
		}
	}
	list, choice := a.rarely(4, "[]"), ""
	if tools != nil {
		var definitions []string
		for _, t := range tools {
			definitions = append(definitions, jsonObject("name", Quote(t.name), "description", a.description(), "input_schema", t.schema))
		}
		named := jsonObject("type", `"tool"`, "name", Quote(tools[0].name))
		list, choice = jsonArray(definitions...), a.rarely(3, `{"type":"auto"}`, `{"type":"any"}`, `{"type":"none"}`, named)
	}
	return jsonObject("model", `"m"`, "max_tokens", "2048", "system", system, "messages", jsonArray(messages...), "tools", list, "tool_choice", choice,
		"thinking", a.rarely(2, `{"type":"enabled","budget_tokens":1024}`, `{"type":"adaptive"}`, `{"type":"disabled"}`),
		"output_config", a.rarely(4, `{"effort":"low"}`, `{"effort":"medium"}`, `{"effort":"high"}`, `{"effort":"max"}`), "metadata", `{"user_id":"u"}`)
}
