package prompt

import (
	"strings"
	"testing"
)

func TestAnOpeningIsTheSameForEveryTurnAndNoOtherConversation(t *testing.T) {
	type turn struct {
		api      API
		body     string
		answered bool
	}
	const reply = `{"role":"assistant","content":"Yes"},{"role":"user","content":"Go on"}`
	seen := map[uint64]int{}
	for i, conversation := range [][]turn{
		{
			{Chat, `{"messages":[{"role":"system","content":"It is 9:00"},{"role":"user","content":"Café\nopen?"}]}`, false},
			{Chat, `{"tools":[],"messages":[{"role":"developer","content":"It is 9:01"},{"content":"Caf\u00e9\nopen?","role":"user"},` + reply + `]}`, true},
			{Chat, `{"messages":[{"role":"assistant","content":"Welcome"},{"role":"user","content":"Café open?"}]}`, false},
			{Messages, `{"system":"cch=1","messages":[{"role":"user","content":[{"type":"text","text":"Café"},{"type":"text","text":"open?","cache_control":{"type":"ephemeral"}}]}]}`, false},
			{Other, `{"messages":[{"role":"user","content":"Café open?"},` + reply + `]}`, true},
			{Responses, `{"instructions":"x","input":"Café open?"}`, false},
			{Responses, `{"input":[{"role":"user","content":[{"type":"input_text","text":"Café open?"}]},{"type":"function_call"},{"role":"user","content":"And?"}]}`, true},
		},
		{{Chat, `{"messages":[{"role":"user","content":"Café open?"},{"role":"user","content":"Today"}]}`, false}},
		{{Chat, `{"user":"ann","messages":[{"role":"user","content":"Café open?"}]}`, false}},
		{{Messages, `{"metadata":{"user_id":"session_1"},"messages":[{"role":"user","content":"Café open?"}]}`, false}},
		{{Responses, `{"prompt_cache_key":"1","input":"Café open?"}`, false}},
		{{Chat, `{"messages":[{"role":"user","content":[{"type":"image_url","image_url":{"url":"a"}}]}]}`, false}},
		{{Chat, `{"messages":[{"role":"user","content":[{"type":"image_url","image_url":{"url":"b"}}]}]}`, false}},
		{{Chat, `{"messages":[{"role":"user","content":"` + strings.Repeat("x", 5000) + `1"}]}`, false}},
		{{Chat, `{"messages":[{"role":"user","content":"` + strings.Repeat("x", 5000) + `2"}]}`, false}},
		{{Embeddings, `{"input":["a"]}`, false}},
		{{Embeddings, `{"input":["b"]}`, false}},
		{{Completion, `{"prompt":[1,2]}`, false}},
		{{Generate, `{"text":"a"}`, false}},
	} {
		var first uint64
		for j, turn := range conversation {
			r, err := Parse(turn.api, []byte(turn.body))
			if err != nil {
				t.Fatal(err)
			}
			o := r.Opening()
			if j == 0 {
				first = o.Hash
			}
			if other, known := seen[o.Hash]; o.Hash != first || known && other != i || o.Answered != turn.answered || o.Grows != (r.API == Completion) {
				t.Errorf("%.200s has the opening %+v, and its first turn %d", turn.body, o, first)
			}
			seen[o.Hash] = i
		}
		if want := uint64(0xa5d73f39f514509d); i == 0 && first != want {
			t.Errorf("the hash is %#x, and released routers make %#x", first, want)
		}
	}
}

func TestRenamingChangesNoOtherByte(t *testing.T) {
	for _, body := range []string{
		"\ufeff { \"a\" : {\"model\":\"old\"},\n\t\"mod\\u0065l\" :  NAME , \"n\": 1.0 }\n",
		`{"model":"first","model":NAME}`,
		`{"text":"no place"}`,
	} {
		r, err := Parse(Generate, []byte(strings.Replace(body, "NAME", `"\u006fld"`, 1)))
		if err != nil {
			t.Fatal(err)
		}
		renamed, got, err := r.Renamed(nil, `n"ew`)
		if want := strings.Replace(body, "NAME", `"n\"ew"`, 1); err != nil || string(got) != want || renamed.Model != `n"ew` || renamed.route != Generate {
			t.Errorf("got %q, %v, want %q", got, err, want)
		}
	}
}
