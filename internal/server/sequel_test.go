package server_test

import (
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/prompt/builtin"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

// turnOf joins the reasoning, text, arguments, output count and error of a stream of any API.
func turnOf(stream string) (turn [5]string) {
	for line := range strings.Lines(stream) {
		e := gjson.Parse(strings.TrimPrefix(line, "data: "))
		delta := e.Get("choices.0.delta")
		turn[0] += delta.Get("reasoning").Str + delta.Get("reasoning_content").Str + e.Get("delta.thinking").Str
		turn[1] += delta.Get("content").Str + e.Get("delta.text").Str
		turn[2] += delta.Get("tool_calls.0.function.arguments").Str + e.Get("delta.partial_json").Str
		for i, kind := range []string{"reasoning_text", "output_text", "function_call_arguments"} {
			if e.Get("type").Str == "response."+kind+".delta" {
				turn[i] += e.Get("delta").Str
			}
		}
		turn[3] += e.Get("usage.completion_tokens").Raw + e.Get("usage.output_tokens").Raw + e.Get("response.usage.output_tokens").Raw
		turn[4] += e.Get("error.message").Str
	}
	return turn
}

func TestASampledTurnGoesOnWhateverItsEngineCanDo(t *testing.T) {
	t.Parallel()
	codec, err := prompt.Load(t.Context(), builtin.Model)
	if err != nil {
		t.Fatal(err)
	}
	const common = `{"model":"` + builtin.Model + `","stream":true,"temperature":1,"chat_template_kwargs":{"enable_thinking":true},`
	const asked, tool = `"messages":[{"role":"user","content":"Why?"}]`, `"name":"read","description":"` + mock.CallMe + `"`
	bodies := map[string]string{
		chatPath:        common + asked + `,"stream_options":{"include_usage":true},"tools":[{"type":"function","function":{` + tool + `,"parameters":{"type":"object"}}}]}`,
		"/v1/messages":  common + asked + `,"max_tokens":999,"thinking":{"type":"adaptive"},"tools":[{` + tool + `,"input_schema":{"type":"object"}}]}`,
		"/v1/responses": common + `"input":"Why?","tools":[{"type":"function",` + tool + `,"parameters":{"type":"object"}}]}`,
	}
	for name, c := range map[string]struct {
		config mock.Config
		stuck  bool
	}{
		"its parser trims":                 {config: mock.Config{TrimReasoning: true}},
		"it closes an open message":        {config: mock.Config{IgnoreContinue: true}},
		"it takes no tokens, as vLLM 0.36": {config: mock.Config{IgnorePromptIDs: true}},
		"it does neither":                  {config: mock.Config{IgnoreContinue: true, IgnorePromptIDs: true}, stuck: true},
		"only vLLM has the tokenizer":      {config: mock.Config{Tokenizer: "/no/such/folder", Codec: codec}},
		"only SGLang has the tokenizer":    {config: mock.Config{Engine: mock.SGLang, Tokenizer: "/no/such/folder", Codec: codec.Under(prompt.Rules{Server: prompt.SGLang, ReasoningParser: "qwen3"})}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := startFaultyAs(t, 2, c.config)
			for path, body := range bodies {
				r := start(t, f.urls)
				f.expect()
				whole := r.ok(path, body).body
				want, events := turnOf(whole), strings.Count(whole, "\n\n")
				if want[0] == "" || want[2] == "" || want[3] == "" {
					t.Fatalf("%s: the undisturbed turn is %q", path, want)
				}
				for _, after := range []int{8, events / 2, events - 8} {
					f.expect(fault{after, die})
					got := turnOf(r.ok(path, body).body)
					honest := got[4] != "" && got[2] == "" && strings.HasPrefix(want[0], got[0]) && strings.HasPrefix(want[1], got[1])
					if c.stuck && !honest || !c.stuck && got != want {
						t.Errorf("%s, cut after %d: got %q, want %q", path, after, got, want)
					}
				}
				r.Close()
			}
		})
	}
}
