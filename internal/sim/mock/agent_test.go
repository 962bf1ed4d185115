package mock

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/tidwall/gjson"
)

const (
	question  = `{"role":"user","content":"Why?"}`
	thinking  = `"chat_template_kwargs":{"enable_thinking":true}`
	function  = `"name":"read","description":"` + CallMe + `"`
	chatTools = `"tools":[{"type":"function","function":{` + function + `,"parameters":{"type":"object"}}}]`
	agentChat = `{"messages":[` + question + `],"return_token_ids":true,` + thinking + `,` + chatTools + `}`
)

// joined joins what a query finds in each event of a stream.
func joined(stream, query string) (text string) {
	for line := range strings.Lines(stream) {
		if data, ok := strings.CutPrefix(line, "data: "); ok {
			text += gjson.Get(data, query).String()
		}
	}
	return text
}

func TestEveryAPIGivesTheSameTurn(t *testing.T) {
	s := start(t, Config{NoDelay: true})
	want := ask(t, s, chatPath, agentChat).Get("choices.0")
	reasoning, text, arguments := want.Get("message.reasoning").Str, want.Get("message.content").Str, want.Get("message.tool_calls.0.function.arguments").Str
	if !strings.HasPrefix(reasoning, "\n ") || !strings.HasPrefix(text, "\n\n ") || !gjson.Valid(arguments) || want.Get("finish_reason").Str != "tool_calls" {
		t.Fatalf("got %s", want.Get("message"))
	}
	for path, c := range map[string]struct{ body, reasoning, text, arguments, finish, wantFinish string }{
		chatPath: {
			`"messages":[` + question + `],` + chatTools,
			"choices.0.delta.reasoning", "choices.0.delta.content", "choices.0.delta.tool_calls.0.function.arguments", "choices.0.finish_reason", "tool_calls",
		},
		"/v1/messages": {
			`"model":"stoker-mock","max_tokens":999,"messages":[` + question + `],"tools":[{` + function + `,"input_schema":{"type":"object"}}]`,
			"delta.thinking", "delta.text", "delta.partial_json", "delta.stop_reason", "tool_use",
		},
		"/v1/responses": {
			`"input":"Why?","request_id":"resp_1","tools":[{"type":"function",` + function + `,"parameters":{"type":"object"}}]`,
			`[@this].#(type=="response.reasoning_text.delta").delta`, `[@this].#(type=="response.output_text.delta").delta`,
			`[@this].#(type=="response.function_call_arguments.delta").delta`, `[response].#(status=="completed").id`, "resp_1",
		},
	} {
		_, stream := exchange(t, s, path, `{"stream":true,`+thinking+`,`+c.body+`}`)
		got := []string{joined(stream, c.reasoning), joined(stream, c.text), joined(stream, c.arguments), joined(stream, c.finish)}
		if want := []string{reasoning, text, arguments, c.wantFinish}; !slices.Equal(got, want) {
			t.Errorf("%s: got %q, want %q", path, got, want)
		}
	}
	ask(t, s, "/v1/responses", `{"input":"And?","previous_response_id":"resp_1"}`)
}

func TestTurnGoesOnFromExactTokens(t *testing.T) {
	fields := map[Engine]string{VLLM: `"kv_transfer_params":{"prompt_token_ids":%s}`, SGLang: `"input_ids":%s`}
	for engine, own := range fields {
		s := start(t, Config{NoDelay: true, Engine: engine})
		whole := ask(t, s, chatPath, agentChat)
		prompt, output := whole.Get("prompt_token_ids").Value().([]any), whole.Get("choices.0.token_ids").Value().([]any)
		goOn := func(s *Server, field string, written []any) gjson.Result {
			ids := appendJSON(nil, slices.Concat(prompt, written))
			return ask(t, s, chatPath, `{"messages":[{"role":"user","content":""}],"return_token_ids":true,`+thinking+`,`+chatTools+`,`+fmt.Sprintf(field, ids)+`}`)
		}
		follows := func(reply gjson.Result, n int) bool {
			return slices.Equal(reply.Get("choices.0.token_ids").Value().([]any), output[n:])
		}
		for n := range output {
			if !follows(goOn(s, own, output[:n]), n) {
				t.Fatalf("%s gives another turn after %d tokens", engine, n)
			}
		}
		if message := goOn(s, own, output[:5]).Get("choices.0.message"); message.Get("reasoning").Str+message.Get("reasoning_content").Str == "" {
			t.Errorf("%s does not see that it is reasoning: %s", engine, message)
		}
		if follows(goOn(s, own, slices.Delete(slices.Clone(output[:5]), 1, 2)), 5) {
			t.Errorf("%s overlooks a missing newline", engine)
		}
		old := start(t, Config{NoDelay: true, Engine: engine, IgnorePromptIDs: true})
		for _, field := range fields {
			if follows(goOn(old, field, output[:5]), 5) || field != own && follows(goOn(s, field, output[:5]), 5) {
				t.Errorf("%s takes %s", engine, field)
			}
		}
	}
}

func TestTemplateShowsReasoningAsTheModelWroteIt(t *testing.T) {
	s := start(t, Config{NoDelay: true})
	whole := ask(t, s, chatPath, agentChat)
	tokens := func(messages string) string {
		return ask(t, s, "/tokenize", `{"messages":[`+question+`,`+messages+`],`+thinking+`,`+chatTools+`}`).Get("tokens").Raw
	}
	turn := whole.Get("choices.0.message").Raw
	written := strings.Trim(whole.Get("choices.0.token_ids").Raw, "[]")
	if !strings.Contains(tokens(turn), written) || strings.Contains(tokens(turn+","+question), written) {
		t.Errorf("reasoning must be shown until the next question, and no longer: %s", turn)
	}
}

func TestRunningUsage(t *testing.T) {
	for engine, want := range map[Engine]string{VLLM: "0122", SGLang: "122"} {
		_, stream := exchange(t, start(t, Config{NoDelay: true, Engine: engine}), chatPath,
			`{"messages":[`+question+`],"max_tokens":2,"stream":true,"stream_options":{"include_usage":true,"continuous_usage_stats":true}}`)
		if got := joined(stream, "usage.completion_tokens"); got != want {
			t.Errorf("%s counts %s, want %s", engine, got, want)
		}
	}
}

func TestEnginesThatCannotContinue(t *testing.T) {
	const body = `{"messages":[` + question + `,{"role":"assistant","content":" the"}],"continue_final_message":true,"add_generation_prompt":false}`
	s := start(t, Config{NoDelay: true, IgnoreContinue: true})
	if text := ask(t, s, "/detokenize", `{"tokens":`+ask(t, s, "/tokenize", body).Get("tokens").Raw+`}`).Get("prompt").Str; !strings.HasSuffix(text, " the"+turnEnd) {
		t.Errorf("the prompt is %q", text)
	}
	if status, text := exchange(t, start(t, Config{Engine: SGLang}), "/v1/tokenize", body); status != http.StatusBadRequest {
		t.Errorf("SGLang gives %d %s", status, text)
	}
}
