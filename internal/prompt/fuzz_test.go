package prompt

import (
	"bytes"
	"context"
	"encoding/json"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"testing"
	"testing/fstest"
)

const fuzzedChat = `{"messages":[{"role":"user","content":"hi"}],"tools":[{"function":{"name":"f"}}]}`

// FuzzModelFiles checks that the files which name a model's templates and special
// tokens give a codec or a one-line error, and that the codec gives the same tokens twice.
func FuzzModelFiles(f *testing.F) {
	f.Add(`{"bos_token":{"content":"a"},"model_max_length": Infinity,"chat_template":"{{ bos_token }}"}`, `{"eos_token":"a"}`)
	f.Add(`{"chat_template":[{"name":"default","template":"a"},{"name":"tool_use","template":"{{ tools }}"}]}`, "\ufeff{\"chat_template\":\"aa\"}")
	f.Fuzz(func(t *testing.T, config, other string) {
		codec, err := loadFiles(fstest.MapFS{
			tokenizerFile: {Data: []byte(`{"pre_tokenizer":{"type":"ByteLevel"},"model":{"vocab":{"a":0,"aa":1},"merges":[["a","a"]]}}`)},
			configFile:    {Data: []byte(config)}, specialsFile: {Data: []byte(other)}, processorFile: {Data: []byte(other)},
		})
		if err != nil {
			if strings.Contains(err.Error(), "\n") {
				t.Fatalf("the error is %q", err)
			}
			return
		}
		r, _ := Parse(Chat, []byte(fuzzedChat))
		first, _ := codec.Tokens(nil, r)
		if second, _ := codec.Tokens(nil, r); !slices.Equal(first, second) && !strings.Contains(config+other, "strftime_now") {
			t.Fatalf("got %v, then %v", first, second)
		}
	})
}

// FuzzEngineTokens checks that no reply to a request for tokens is quoted in an error, which is logged.
func FuzzEngineTokens(f *testing.F) {
	for _, reply := range []string{`{"tokens":[1,2],"token_ids":[3],"prompt":"hush"}`, `{"tokens":["hush",-1,1e99]}`, `{"prompt":7}`, "hush"} {
		f.Add(reply)
	}
	f.Fuzz(func(t *testing.T, reply string) {
		post := func(context.Context, string, []byte) (int, []byte, error) { return http.StatusOK, []byte(reply), nil }
		r, _ := Parse(Chat, []byte(fuzzedChat))
		for _, remote := range []Remote{VLLMRemote(post, Rules{}), SGLangRemote(post, Rules{Server: SGLang}), LlamaCppRemote(post, Rules{Server: LlamaCpp})} {
			if answer, err := remote(t.Context(), r); err != nil && strings.Contains(err.Error(), "hush") || len(answer.Tokens) > len(reply)/2 {
				t.Fatalf("got %v, %v", answer.Tokens, err)
			}
		}
	})
}

// FuzzSplice checks that, to another parser, a body with a salt put in has that salt and every other value unchanged.
func FuzzSplice(f *testing.F) {
	for _, body := range []string{"\ufeff{ }", `{"cache_salt":"a","cache\u005fsalt":null,"seed":18446744073709551615}`, `{"a":{},"\ud800":[1.0, "{"]}`} {
		f.Add([]byte(body))
	}
	f.Fuzz(func(t *testing.T, body []byte) {
		var before, after map[string]json.RawMessage
		r, err := Parse(Chat, body)
		if err != nil || json.Unmarshal(bytes.TrimPrefix(body, []byte("\ufeff")), &before) != nil {
			return
		}
		before["cache_salt"] = []byte(`"ours"`)
		spliced := r.AppendWith(nil, Field{"cache_salt", `"ours"`})
		if err := json.Unmarshal(spliced, &after); err != nil || !reflect.DeepEqual(before, after) {
			t.Fatalf("got %q, %v", spliced, err)
		}
	})
}
