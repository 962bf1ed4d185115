package prompt

import (
	"encoding/json"
	"fmt"
	"reflect"
	"strings"
	"testing"
)

func TestWhole(t *testing.T) {
	for members, want := range map[string]bool{
		`"n":1,"best_of":null,"echo":false,"logprobs":5,"prompt":["one"],"truncate_prompt_tokens":9,"truncation":"disabled"`: false,
		`"tools":[{"type":"function"},{"type":"custom"}],"store":true,"background":false`:                                    false,

		`"n":2`: true, `"n":"2"`: true, `"n":2,"n":1`: true, `"\u006e":2`: true, `"best_of":2`: true, `"use_beam_search":"yes"`: true,
		`"echo":true`: true, `"prompt_logprobs":0`: true, `"prompt_embeds":"AA=="`: true, `"prompt":["one","two"]`: true,
		`"truncate_prompt_tokens":-1`: true, `"truncation":"auto"`: true, `"background":true`: true,
		`"previous_response_id":"resp_1"`: true, `"request_id":"mine"`: true, `"tools":[{"type":"function"},{"type":"mcp"}]`: true,
	} {
		got := false
		for _, api := range []API{Completion, Responses} {
			r, err := Parse(api, []byte("{"+members+"}"))
			if err != nil {
				t.Fatal(err)
			}
			got = got || r.Whole()
		}
		if got != want {
			t.Errorf("with %s, Whole is %v", members, got)
		}
	}
}

// wantDisarmed checks Disarmed against another parser: the transfer fields must go, and the rest stay.
func wantDisarmed(t *testing.T, body string) {
	decode := func(text string) (object map[string]any, err error) {
		decoder := json.NewDecoder(strings.NewReader(text))
		decoder.UseNumber()
		return object, decoder.Decode(&object)
	}
	disarmed := string(Disarmed([]byte(body)))
	want, err := decode(body)
	if _, refused := Parse(Other, []byte(body)); refused != nil && disarmed != "" {
		t.Fatalf("%q, which cannot be read, passes as %q", body, disarmed)
	} else if refused != nil || err != nil || strings.ToValidUTF8(body, "") != body {
		return
	}
	for _, name := range transferFields {
		delete(want, name)
		if extra, ok := want[extraArguments].(map[string]any); ok {
			delete(extra, name)
		}
	}
	if got, err := decode(disarmed); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("%q became %q", body, disarmed)
	}
}

func FuzzDisarmed(f *testing.F) {
	f.Add(`{"kv_transfer_params":{"a":1},"x":[1e999],"kv\u005ftransfer_params":2,"bootstrap_room":null}`)
	f.Add(`{"vllm_xargs":{"kv_transfer_params":"a"},"vllm_xargs":{"k":1,"ec_transfer_params":"b"},"m":{"bootstrap_host":"stays"}}`)
	f.Add(`{"vllm_xargs":"text","bootstrap_port":1}`)
	f.Add(`{"kv_transfer_params":NaN}`)
	f.Fuzz(wantDisarmed)
}

func TestTransferFieldsCannotHideBeyondTheIndex(t *testing.T) {
	var spare strings.Builder
	for i := range 2000 {
		fmt.Fprintf(&spare, `"%d":0,`, i)
	}
	many := `{"many":[` + strings.Repeat(`"",`, 1<<20) + `""],`
	for _, rest := range []string{`"vllm_xargs":{"kv_transfer_params":"own"}}`, spare.String() + `"kv_transfer_params":"own"}`} {
		if got := string(Disarmed([]byte(many + rest))); !strings.HasPrefix(got, many) || strings.Contains(got, "own") {
			t.Errorf("the body ends in %s", got[max(len(got)-80, 0):])
		}
	}
}
