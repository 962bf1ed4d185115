package prompt

import (
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/prompt/jsonscan"
	"github.com/stoker-llm/stoker/kv"
)

func TestParseCopiesItsFields(t *testing.T) {
	const body = "\ufeff" + `{"model":"old","mod\u0065l":"m\u00e9","stream":true,"stream_options":{"include_usage":"true"},"n":3.0,"cache_salt":"s",
		"max_tokens":5,"max_completion_tokens":6,"max_output_tokens":1e15,"previous_response_id":"p"}`
	for _, want := range []Request{
		{API: Chat, Model: "mé", Stream: true, IncludeUsage: true, MaxTokens: 6, Choices: 3, Salt: "s"},
		{API: Messages, Model: "mé", Stream: true, IncludeUsage: true, MaxTokens: 5, Choices: 3, Salt: "s"},
		{API: Responses, Model: "mé", Stream: true, IncludeUsage: true, MaxTokens: 1 << 30, Choices: 3, Salt: "s", PreviousResponseID: "p"},
		{API: Other, Model: "mé", Choices: 1, Salt: "s"},
	} {
		buffer := []byte(body)
		got := *must(Parse(want.API, buffer))
		clear(buffer)
		got.body, got.text, want.route = jsonscan.Value{}, "", want.API
		if !reflect.DeepEqual(got, want) {
			t.Errorf("got %+v, want %+v", got, want)
		}
	}
}

func TestParseRefusesOnlyBadJSON(t *testing.T) {
	for body, want := range map[string]string{
		``: "malformed", `{"model":"m"`: "malformed", `{"a":1}x`: "byte 7", `[]`: "not a JSON object", `null`: "not a JSON object",
		`{"a":` + strings.Repeat("[", 1e5): "nested",
	} {
		if _, err := Parse(Chat, []byte(body)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.20s: got %v, want %q", body, err, want)
		}
	}
	r := must(parse(Chat, `{"model":7,"stream":null,"n":-2,"max_tokens":"many","messages":"none"}`))
	if r.Model != "" || r.Stream || r.Choices != 1 || r.MaxTokens != 0 {
		t.Errorf("got %+v", r)
	}
}

func TestPromptsOfIDsAndBatches(t *testing.T) {
	const a, b, c = 'a', 'b', 'c' // The built-in model numbers a byte by its value.
	for _, test := range []struct {
		api    API
		fields string
		want   [][]uint32
	}{
		{Completion, `"prompt":[5, 6]`, [][]uint32{{5, 6}}},
		{Completion, `"prompt":[[5],[6,7]]`, [][]uint32{{5}, {6, 7}}},
		{Completion, `"prompt":["a","bc"]`, [][]uint32{{a}, {b, c}}},
		{Completion, `"prompt":[5,6,7],"truncate_prompt_tokens":2`, [][]uint32{{6, 7}}},
		{Completion, `"prompt":"abc","truncate_prompt_tokens":-1`, [][]uint32{{a, b, c}}},
		{Embeddings, `"input":"abc","truncate_prompt_tokens":2`, [][]uint32{{a, b}}},
		{Embeddings, `"input":[[1,2]]`, [][]uint32{{1, 2}}},
	} {
		var got [][]uint32
		for _, r := range must(parse(test.api, "{"+test.fields+"}")).Split() {
			got = append(got, must(builtInCodec().Tokens(nil, r)))
		}
		if !reflect.DeepEqual(got, test.want) {
			t.Errorf("%s: got %v, want %v", test.fields, got, test.want)
		}
	}
}

// One conversation, with a tool call, in the words of each API.
var sameChat = map[API]string{
	Chat: `{"tools":[{"function":{"name":"f","parameters":{"type":"object"}}}],"messages":[{"role":"system","content":"S"},{"role":"user","content":[{"type":"text","text":"U"},"V"]},
		{"role":"assistant","content":"A","tool_calls":[{"id":"1","function":{"name":"f","arguments":"{\"z\":2.0,\"a\":\"<é>\"}"}}]},{"role":"tool","tool_call_id":"1","content":"T"}]}`,
	Responses: `{"tools":[{"type":"function","name":"f","parameters":{"type":"object"}},{"type":"web_search"}],"instructions":"S","input":[
		{"role":"user","content":[{"type":"input_text","text":"U"},{"type":"input_text","text":"V"}]},{"role":"assistant","content":"A"},
		{"type":"function_call","call_id":"1","name":"f","arguments":"{\"z\":2.0,\"a\":\"<é>\"}"},{"type":"function_call_output","call_id":"1","output":"T"}]}`,
	Messages: `{"tools":[{"name":"f","input_schema":{}}],"system":[{"type":"text","text":"x-anthropic-billing-header: 7"},{"type":"text","text":"S"}],"messages":[
		{"role":"user","content":[{"type":"text","text":"U"},{"type":"text","text":"V"}]},
		{"role":"assistant","content":[{"type":"text","text":"A"},{"type":"tool_use","id":"1","name":"f","input":{"z":2.0,"a":"<é>"}}]},
		{"role":"user","content":[{"type":"tool_result","tool_use_id":"1","content":"T"}]}]}`,
}

func TestEveryAPIRendersAlike(t *testing.T) {
	const want = `<|im_start|>system
You may call these tools:
{"type": "function", "function": {"name": "f", "description": null, "parameters": {"type": "object"}}}
<|im_end|>
<|im_start|>system
S<|im_end|>
<|im_start|>user
U
V<|im_end|>
<|im_start|>assistant
A<tool_call>{"name": "f", "arguments": {"z": 2.0, "a": "<é>"}}</tool_call><|im_end|>
<|im_start|>tool
T<|im_end|>
<|im_start|>assistant
`
	for api, body := range sameChat {
		if got, err := renderText(builtInCodec(), must(parse(api, body))); got != want {
			t.Errorf("%v: %v\n%s", api, err, got)
		}
	}
}

func TestTemplateVariables(t *testing.T) {
	codec := withTemplate(`{{ [tools, documents, enable_thinking, reasoning_effort, x, add_generation_prompt] }}` +
		`{% for m in messages %}{{ m.role }}:{% for p in m.content %}{{ p.text }};{% endfor %}{{ m.reasoning_content }}{% endfor %}`)
	const hi = `"messages":[{"role":"user","content":"Hi"}]`
	for fields, want := range map[string]string{
		hi: `[None, None, Undefined, Undefined, Undefined, True]user:Hi;`,
		hi + `,"documents":[{"a":"b"}],"reasoning_effort":"none","chat_template_kwargs":{"x":[1],"messages":[]},"add_generation_prompt":false`: `[None, [{'a': 'b'}], False, 'none', [1], False]user:Hi;`,
		hi + `,"reasoning_effort":"high","chat_template_kwargs":{"enable_thinking":false,"x":"auto"}`:                                          `[None, None, False, 'high', Undefined, True]user:Hi;`,
		`"messages":[{"role":"developer","content":["a","b"]},{"role":"assistant","reasoning_content":"R"}]`:                                   `[None, None, Undefined, Undefined, Undefined, True]system:a;b;assistant:R`,
	} {
		if got, err := renderText(codec, must(parse(Chat, "{"+fields+"}"))); got != want {
			t.Errorf("%s: %v\n got %s\nwant %s", fields, err, got, want)
		}
	}
}

// No body may panic, or make the cached path differ from the plain one.
func FuzzRequest(f *testing.F) {
	requests := sampleRequests()
	for _, r := range requests {
		f.Add(uint8(r.API), r.body.Raw())
	}
	f.Add(uint8(Chat), imageChat("a").body.Raw())
	codec, layout := builtInCodec(), kv.Hasher{BlockSize: 4}
	plain, cached, bare := localHasher(codec, nil), localHasher(codec, NewCache(1<<20)), NewHasher(HasherConfig{})
	f.Fuzz(func(t *testing.T, api uint8, body string) {
		r, err := parse(API(api)%(Other+1), body)
		if err != nil {
			return
		}
		want := plain.Blocks(t.Context(), r, layout)
		for range 2 {
			if got := cached.Blocks(t.Context(), r, layout); got.Tokens != want.Tokens || !slices.Equal(got.Hashes, want.Hashes) {
				t.Fatalf("got %+v, want %+v", got, want)
			}
		}
		bare.Blocks(t.Context(), r, layout)
		for _, server := range []Server{VLLM, SGLang} {
			if restated, _, err := restate(r, Rules{Server: server}); err == nil {
				must(Parse(Chat, restated))
			}
		}
	})
}

func TestResponsesGetTheTokenizersSpecialTokens(t *testing.T) {
	for api, want := range map[API]bool{Chat: false, Messages: false, Responses: true, Completion: true, Embeddings: true} {
		if got := must(parse(api, `{"input":"a"}`)).addsSpecials(); got != want {
			t.Errorf("%v: got %v", api, got)
		}
	}
}

func TestVeryManyValuesFallToBytes(t *testing.T) {
	numbers := strings.Repeat("1,", 1<<20) + "1"
	for _, fields := range []string{`"documents":[` + numbers + `]`, `"x":[{},` + numbers + `]`} {
		r := must(parse(Chat, `{"messages":[`+say("user", strings.Repeat("a", 200))+`],`+fields+`}`))
		if b := localHasher(builtInCodec(), nil).Blocks(t.Context(), r, sixteens); b.Method != Bytes || len(b.Hashes) != 3 {
			t.Errorf("%.20s: got %+v", fields, b)
		}
	}
}

func TestLlamaCppKeepsTheBillingHeaderButForItsChecksum(t *testing.T) {
	const header = "x-anthropic-billing-header: cc_version=2; cch="
	for _, system := range []string{`"` + header + `1a2b3;Be brief."`, `[{"text":"` + header + `00000;"},{"text":"Be brief."}]`} {
		r := must(parse(Messages, `{"system":`+system+`,"messages":[]}`))
		if got := must(renderText(builtInCodec().Under(Rules{Server: LlamaCpp}), r)); !strings.Contains(got, header+"fffff;Be brief.") {
			t.Errorf("%s became %q", system, got)
		}
	}
}

func TestLlamaCppGivesADeveloperASystemTurnOfItsOwn(t *testing.T) {
	r := must(parse(Responses, `{"instructions":"S","input":[{"role":"developer","content":"D"}]}`))
	if got := must(renderText(builtInCodec().Under(Rules{Server: LlamaCpp}), r)); !strings.Contains(got, "system\nS<|im_end|>\n<|im_start|>system\nD<") {
		t.Errorf("got %q", got)
	}
}
