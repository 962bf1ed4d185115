package main

import (
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/prompt/builtin"
)

func TestTokenizeLines(t *testing.T) {
	codec, err := prompt.Load(t.Context(), builtin.Model)
	if err != nil {
		t.Fatal(err)
	}
	const long = 1 << 18
	for _, c := range []struct{ in, out, fault string }{
		{in: ""},
		{in: "\ufeff{\"prompt\":\"ab\"}\r\n\r\n \n{\"prompt\":[7]}", out: "[97,98]\n[7]\n"},
		{in: `{"prompt":["a",""]}` + "\n" + `{"prompt":""}`, out: "[[97],[]]\n[]\n"},
		{in: `{"messages":[],"add_generation_prompt":false}`, out: "[]\n"},
		{in: `{"prompt":"` + strings.Repeat("1,", long) + `"}`, out: "[" + strings.Repeat("49,44,", long-1) + "49,44]\n"},
		{in: "{\"prompt\":\"a\"}\n\n{\"prompt\":}", out: "[97]\n", fault: "line 3: malformed JSON at byte 10"},
		{in: `{"text":"a"}`, fault: `line 1: the request has neither "prompt" nor "messages"`},
		{in: `{"prompt":[-1]}`, fault: "line 1: a token id"},
		{in: "{\"prompt\":\"caf\xe9\"}", fault: "line 1: the text is not UTF-8"},
		{in: `{"messages":[{"role":"user","content":[{"type":"image_url","image_url":{"url":"x"}}]}]}`, fault: "line 1: the request holds an image"},
	} {
		var out strings.Builder
		err := lineTokenizer{codecs: map[string]*prompt.Codec{"": codec}}.run(strings.NewReader(c.in), &out)
		if out.String() != c.out || (err != nil) != (c.fault != "") || err != nil && !strings.HasPrefix(err.Error(), c.fault) {
			t.Errorf("%.60q: got %.60q and %v; want %.60q and %q", c.in, &out, err, c.out, c.fault)
		}
	}
}
