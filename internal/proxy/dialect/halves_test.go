package dialect

import (
	"testing"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/prompt"
)

func TestRecount(t *testing.T) {
	for _, c := range []struct {
		api        prompt.API
		data, want string
	}{
		{
			prompt.Chat,
			`{"x":-Infinity,"usage":{"prompt_tokens":134,"prompt_tokens_details":{"cached_tokens":134,"created_cache_tokens":0}},"kv_transfer_params":{"a":1}}`,
			`{"x":-Infinity,"usage":{"prompt_tokens":134,"prompt_tokens_details":{"cached_tokens":32,"created_cache_tokens":96}},"kv_transfer_params":null}`,
		},
		{
			prompt.Messages,
			`{"message":{"usage":{"input_tokens":102,"cache_creation_input_tokens":0,"cache_read_input_tokens":32}}}`,
			`{"message":{"usage":{"input_tokens":6,"cache_creation_input_tokens":96,"cache_read_input_tokens":32}}}`,
		},
		{
			prompt.Responses,
			`{"response":{"usage":{"input_tokens":134,"input_tokens_details":{"cached_tokens":134}}}}`,
			`{"response":{"usage":{"input_tokens":134,"input_tokens_details":{"cached_tokens":32}}}}`,
		},
		{prompt.Chat, `{"choices":[{"text":"cached_tokens"}],"usage":{"prompt_tokens":9}}`, `{"choices":[{"text":"cached_tokens"}],"usage":{"prompt_tokens":9}}`},
	} {
		if got := Recount(c.api, c.data, 32, 96); got != c.want {
			t.Errorf("got  %s\nwant %s", got, c.want)
		}
	}
}

const prefilledEcho = `{"choices":[{"index":0,"logprobs":{"tokens":["a","x"],"top_logprobs":[null,{"x":-1}]}},` +
	`{"index":1,"logprobs":{"tokens":["b","c","y"],"top_logprobs":[null,{"c":-2},{"y":-3}]}}],"usage":{"completion_tokens":2}}`

func TestEchoGivesEachChoiceItsPromptOnce(t *testing.T) {
	const second = `{"choices":[{"index":1,"logprobs":{"tokens":["y"],"top_logprobs":[{"y":-3}]}}]}`
	echo := NewEcho(prefilledEcho)
	for _, c := range [][2]string{
		{second, `{"choices":[{"index":1,"logprobs":{"tokens":["b","c","y"],"top_logprobs":[null,{"c":-2},{"y":-3}]}}]}`},
		{second, second},
		{`{"choices":[{"index":0,"logprobs":null,"text":"a"}]}`, `{"choices":[{"index":0,"logprobs":{"tokens":["a"],"top_logprobs":[null]},"text":"a"}]}`},
	} {
		if got := echo.Mend(c[0]); got != c[1] {
			t.Errorf("got  %s\nwant %s", got, c[1])
		}
	}
}

func FuzzHalves(f *testing.F) {
	f.Add(prefilledEcho, prefilledEcho)
	f.Add(`{}`, `{"usage":{"input_tokens":1,"cache_read_input_tokens":2},"kv_transfer_params":{}}`)
	f.Fuzz(func(t *testing.T, prefiller, decoder string) {
		for _, got := range []string{NewEcho(prefiller).Mend(decoder), Recount(prompt.Messages, decoder, 3, 4), Recount(prompt.Chat, decoder, 3, -1)} {
			if gjson.Valid(prefiller) && gjson.Valid(decoder) && !gjson.Valid(got) {
				t.Errorf("%s became %s", decoder, got)
			}
		}
	})
}

func TestGenerationsGetThePromptsLogprobs(t *testing.T) {
	reply := func(logprobs, more string) string {
		return `{"text":"\"meta_info\":","meta_info":{"input_token_logprobs":` + logprobs + `}` + more + `}`
	}
	a, b := "[[null,1,null]]", "[[null,2,null],[-1.5,3,null]]"
	batch := "[" + reply(a, "") + "," + reply(b, "") + "]"
	for _, c := range [][3]string{
		{reply(a, ""), reply("[]", ""), reply(a, "")},
		{batch, "[" + reply("[]", "") + "," + reply("[]", "") + "]", batch},
		{batch, reply("[]", `,"index":1`), reply(b, `,"index":1`)},
		{batch, "[DONE]", "[DONE]"},
	} {
		if got := NewEcho(c[0]).Mend(c[1]); got != c[2] {
			t.Errorf("%s became %s, want %s", c[1], got, c[2])
		}
	}
}
