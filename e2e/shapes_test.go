//go:build e2e

package e2e

import (
	"math/rand/v2"
	"strings"

	"github.com/tidwall/gjson"
)

type object = map[string]any

// A conversation is what a client has to say, whatever the API.
type conversation struct {
	system []string // The blocks of the system prompt.
	users  []string // The user's turns. The assistant has answered all but the last.
	tools  bool     // The assistant called a tool before its first answer.
}

const (
	answer        = "Noted. What next?"
	toolName      = "look_up"
	toolPurpose   = "Looks a word up."
	toolArguments = `{"word": "harbor"}`
	toolResult    = "A place where ships shelter."
	// billingLine opens Claude Code's system prompt. vLLM drops it, SGLang keeps it, and llama.cpp blanks its checksum.
	billingLine = "x-anthropic-billing-header: cc_version=2.1.0; cc_entrypoint=cli; cch=1a2b3;"
)

var toolSchema = object{"type": "object", "properties": object{"word": object{"type": "string"}}, "required": []string{"word"}}

// prose returns so many words, each of which is one token in every vocabulary of the tests.
func prose(random *rand.Rand, count int) string {
	words := strings.Fields("river stone garden window letter market winter candle bridge forest engine house")
	text := make([]string, count)
	for i := range text {
		text[i] = words[random.IntN(len(words))]
	}
	return strings.Join(text, " ")
}

var plainAnswer = object{"role": "assistant", "content": answer}

// turns lays out the history, with the given items for an answer and for the tool's call and result.
func (c conversation) turns(answer object, toolUse ...object) (items []object) {
	for i, text := range c.users {
		if i == 1 && c.tools {
			items = append(items, toolUse...)
		}
		if i > 0 {
			items = append(items, answer)
		}
		items = append(items, object{"role": "user", "content": text})
	}
	return items
}

func textBlocks(kind string, texts ...string) (blocks []object) {
	for _, text := range texts {
		blocks = append(blocks, object{"type": kind, "text": text})
	}
	return blocks
}

func (c conversation) withTool(body, tool object) object {
	if c.tools {
		body["tools"] = []object{tool}
	}
	return body
}

// An api writes requests for two tokens, and reads the usage of their replies.
type api struct {
	name, path string
	body       func(conversation) object
	usage      func(usage gjson.Result) (prompt, cached int64)
}

func chatUsage(usage gjson.Result) (prompt, cached int64) {
	return usage.Get("prompt_tokens").Int(), usage.Get("prompt_tokens_details.cached_tokens").Int()
}

var completions = api{"completions", "/v1/completions", func(c conversation) object {
	return object{"max_tokens": 2, "prompt": strings.Join(c.system, "\n") + "\n" + strings.Join(c.users, "\n")}
}, chatUsage}

var chat = api{"chat", "/v1/chat/completions", func(c conversation) object {
	call := object{"id": "call_1", "type": "function", "function": object{"name": toolName, "arguments": toolArguments}}
	messages := append([]object{{"role": "system", "content": textBlocks("text", c.system...)}}, c.turns(plainAnswer,
		object{"role": "assistant", "content": "", "tool_calls": []object{call}},
		object{"role": "tool", "tool_call_id": "call_1", "content": toolResult},
	)...)
	return c.withTool(object{"max_tokens": 2, "messages": messages},
		object{"type": "function", "function": object{"name": toolName, "description": toolPurpose, "parameters": toolSchema}})
}, chatUsage}

var responses = api{"Responses", "/v1/responses", func(c conversation) object {
	input := append([]object{{"role": "system", "content": textBlocks("input_text", c.system...)}}, c.turns(
		object{"type": "message", "role": "assistant", "content": textBlocks("output_text", answer)},
		object{"type": "function_call", "call_id": "call_1", "name": toolName, "arguments": toolArguments},
		object{"type": "function_call_output", "call_id": "call_1", "output": toolResult},
	)...)
	return c.withTool(object{"max_output_tokens": 2, "store": false, "input": input},
		object{"type": "function", "name": toolName, "description": toolPurpose, "parameters": toolSchema})
}, func(usage gjson.Result) (prompt, cached int64) {
	return usage.Get("input_tokens").Int(), usage.Get("input_tokens_details.cached_tokens").Int()
}}

var messages = api{"Messages", "/v1/messages", func(c conversation) object {
	history := c.turns(plainAnswer,
		object{"role": "assistant", "content": []object{{"type": "tool_use", "id": "call_1", "name": toolName, "input": gjson.Parse(toolArguments).Value()}}},
		object{"role": "user", "content": []object{{"type": "tool_result", "tool_use_id": "call_1", "content": toolResult}}},
	)
	system := textBlocks("text", append([]string{billingLine}, c.system...)...)
	system[len(system)-1]["cache_control"] = object{"type": "ephemeral"}
	return c.withTool(object{"max_tokens": 2, "system": system, "messages": history},
		object{"name": toolName, "description": toolPurpose, "input_schema": toolSchema})
}, func(usage gjson.Result) (prompt, cached int64) {
	cached = usage.Get("cache_read_input_tokens").Int()
	return usage.Get("input_tokens").Int() + usage.Get("cache_creation_input_tokens").Int() + cached, cached
}}

var apis = []api{completions, chat, responses, messages}
