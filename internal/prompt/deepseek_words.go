package prompt

import (
	"strings"

	"github.com/stoker-llm/stoker/internal/prompt/tokenizer"
)

// deepSeekWords are the fixed texts of one version's prompts that hold special tokens.
type deepSeekWords struct {
	begin, end, system, user, assistant, reminder, think, endThink string
	beforeTools, afterTools                                        string
	calls, endCalls, invoke, endInvoke, parameter, endParameter    string
	tasks                                                          map[string]string
}

var (
	deepSeekTokens = []string{
		"<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜System｜>", "<｜User｜>", "<｜Assistant｜>", "<｜latest_reminder｜>", "<think>", "</think>",
		"｜DSML｜", "<｜action｜>", "<｜query｜>", "<｜authority｜>", "<｜domain｜>", "<｜title｜>", "<｜read_url｜>",
	}
	groundingTokens = []string{"<｜ref｜>", "<｜/ref｜>", "<｜box｜>", "<｜/box｜>", "<｜point｜>", "<｜/point｜>", "<｜polygon｜>", "<｜/polygon｜>"}
)

// sealer replaces each of the tokens that t has with its seal.
func sealer(t *tokenizer.Tokenizer, tokens []string) *strings.Replacer {
	var pairs []string
	for _, token := range tokens {
		if id, ok := t.AddedID(token); ok {
			pairs = append(pairs, token, tokenizer.Seal(id))
		}
	}
	return strings.NewReplacer(pairs...)
}

// newDeepSeekWords passes each text through seal.
func newDeepSeekWords(version deepSeekVersion, seal func(string) string) deepSeekWords {
	tags, beforeTools, afterTools := strings.NewReplacer(), beforeToolsV4, afterToolsV4
	switch version {
	case deepSeekV32:
		tags, beforeTools, afterTools = strings.NewReplacer("｜tool_calls", "｜function_calls"), beforeToolsV32, "\n</functions>\n"
	case deepSeekV41:
		tags = strings.NewReplacer("｜tool_calls", "｜ calls", "｜invoke", "｜ invoke", "｜parameter", "｜ parameter")
	}
	word := func(text string) string { return seal(tags.Replace(text)) }
	words := deepSeekWords{
		begin: word("<｜begin▁of▁sentence｜>"), end: word("<｜end▁of▁sentence｜>"),
		system: word("<｜System｜>"), user: word("<｜User｜>"), assistant: word("<｜Assistant｜>"), reminder: word("<｜latest_reminder｜>"),
		think: word("<think>"), endThink: word("</think>"),
		beforeTools: word(beforeTools), afterTools: afterTools,
		calls: word("\n\n<｜DSML｜tool_calls>\n"), endCalls: word("</｜DSML｜tool_calls>"),
		invoke: word(`<｜DSML｜invoke name="`), endInvoke: word("</｜DSML｜invoke>\n"),
		parameter: word(`<｜DSML｜parameter name="`), endParameter: word("</｜DSML｜parameter>\n"),
		tasks: map[string]string{},
	}
	for _, task := range [...]string{"action", "query", "authority", "domain", "title", "read_url"} {
		words.tasks[task] = word("<｜" + task + "｜>")
	}
	return words
}

// The models were trained on these texts, so each must match to the byte.
const beforeToolsV32 = `

## Tools
You have access to a set of tools you can use to answer the user's question.
You can invoke functions by writing a "<｜DSML｜function_calls>" block like the following as part of your reply to the user:
<｜DSML｜function_calls>
<｜DSML｜invoke name="$FUNCTION_NAME">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
...
</｜DSML｜invoke>
<｜DSML｜invoke name="$FUNCTION_NAME2">
...
</｜DSML｜invoke>
</｜DSML｜function_calls>
String and scalar parameters should be specified as is without any escaping or quotes, while lists and objects should use JSON format. The "string" attribute should be set to "true" for string type parameters and "false" for other types (numbers, booleans, arrays, objects).
If the thinking_mode is enabled, then after function results you should strongly consider outputting a thinking block. Here is an example:
<｜DSML｜function_calls>
...
</｜DSML｜function_calls>
<function_results>
...
</function_results>
<think>...thinking about results</think>
Here are the functions available in JSONSchema format:
<functions>
`

// spreadV32 puts back the blank lines that only the Rust front end has kept.
var spreadV32 = strings.NewReplacer("\nYou have", "\n\nYou have", "\nString and", "\n\nString and", "\nIf the", "\n\nIf the", "example:\n", "example:\n\n",
	"\n<function_results>", "\n\n<function_results>", "\n<think>", "\n\n<think>", "\nHere are", "\n\nHere are")

const beforeToolsV4 = `

## Tools

You have access to a set of tools to help answer the user's question. You can invoke tools by writing a "<｜DSML｜tool_calls>" block like the following:

<｜DSML｜tool_calls>
<｜DSML｜invoke name="$TOOL_NAME">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
...
</｜DSML｜invoke>
<｜DSML｜invoke name="$TOOL_NAME2">
...
</｜DSML｜invoke>
</｜DSML｜tool_calls>

String parameters should be specified as is and set ` + "`string=\"true\"`" + `. For all other types (numbers, booleans, arrays, objects), pass the value in JSON format and set ` + "`string=\"false\"`" + `.

If thinking_mode is enabled (triggered by <think>), you MUST output your complete reasoning inside <think>...</think> BEFORE any tool calls or final response.

Otherwise, output directly after </think> with tool calls or final response.

### Available Tool Schemas

`

const afterToolsV4 = `

You MUST strictly follow the above defined tool name and parameter schemas to invoke tool calls.
`

const highEffortV4 = `Reasoning Effort: Absolute maximum with no shortcuts permitted.
You MUST be very thorough in your thinking and comprehensively decompose the problem to resolve the root cause, rigorously stress-testing your logic against all potential paths, edge cases, and adversarial scenarios.
Explicitly write out your entire deliberation process, documenting every intermediate step, considered alternative, and rejected hypothesis to ensure absolutely no assumption is left unchecked.

`

const maxEffortV4 = `Reasoning Effort: Beyond maximum — exhaustive, relentless, and uncompromising.
You MUST reason with the utmost depth and rigor, leaving absolutely nothing to chance: exhaustively decompose the problem into its most fundamental components, trace every causal chain to its root, and resolve the underlying cause rather than any surface symptom.
Do not stop reasoning until you have independently verified the solution from multiple angles and are certain that no assumption remains unchecked and no error remains undiscovered.

`

const beforeSchema = "\n\n## Response Format:\n\nYou MUST strictly adhere to the following schema to reply:\n"

const anyObjectV4 = "\n\nYou are a helpful assistant designed to output JSON.\n## Response Format:\n\nReply with JSON object ONLY."

// effortV41 takes a budget from 1 to 100.
const effortV41 = "Reasoning Effort: %d (range 1-100, the higher the value, the more thorough the reasoning)\n\n"
