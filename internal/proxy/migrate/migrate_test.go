package migrate

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/prompt/builtin"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

func loadCodec(t testing.TB, source string) *prompt.Codec {
	codec, err := prompt.Load(t.Context(), source)
	if err != nil {
		t.Fatal(err)
	}
	return codec
}

func tokensOf(codec *prompt.Codec) func(*prompt.Request) ([]uint32, error) {
	return func(r *prompt.Request) ([]uint32, error) { return codec.Tokens(nil, r) }
}

func noTokens(*prompt.Request) ([]uint32, error) { return nil, errors.ErrUnsupported }

func request(t testing.TB, fields string) *prompt.Request {
	r, err := prompt.Parse(prompt.Chat, []byte(`{"messages":[{"role":"user","content":"hi"}],"stream":true`+fields+"}"))
	if err != nil {
		t.Fatal(err)
	}
	return r
}

// event makes a chunk of a piece: text, or "~" and reasoning, or "!" and a finish reason. Others are data already.
func event(id, piece string) string {
	delta, finish := `{"content":`+prompt.Quote(piece)+"}", "null"
	switch piece[0] {
	case '~':
		delta = `{"reasoning":` + prompt.Quote(piece[1:]) + "}"
	case '!':
		delta, finish = "{}", prompt.Quote(piece[1:])
	case '[', '{':
		return piece
	}
	return fmt.Sprintf(`{"id":%q,"choices":[{"index":0,"delta":%s,"finish_reason":%s}]}`, id, delta, finish)
}

func noted(pieces ...string) *Stream {
	s := &Stream{Chat: true}
	for _, piece := range pieces {
		s.Note(event("first", piece))
	}
	return s
}

// pieces undoes event, and marks usage with "#".
func pieces(t *testing.T, events []byte) (all string) {
	for line := range strings.SplitSeq(strings.TrimSuffix(string(events), "\n\n"), "\n\n") {
		data := strings.TrimPrefix(line, "data: ")
		if data == "" || data == "[DONE]" {
			all += data
			continue
		}
		if !gjson.Valid(data) || gjson.Get(data, "id").Str != "first" {
			t.Errorf("the client got %s", data)
		}
		for _, part := range [][2]string{{"~", "choices.0.delta.reasoning"}, {"", "choices.0.delta.content"}, {"!", "choices.0.finish_reason"}, {"#", "usage.completion_tokens"}} {
			if v := gjson.Get(data, part[1]).String(); v != "" {
				all += part[0] + v
			}
		}
	}
	return all
}

func TestSeams(t *testing.T) {
	const usage, greedy = `,"stream_options":{"include_usage":true}`, `,"temperature":0`
	tokens := tokensOf(loadCodec(t, builtin.Model))
	for name, c := range map[string]struct {
		engine     engine.Kind
		fields     string
		blind      bool   // There is no tokenizer.
		sent, next string // Pieces, between bars.
		body, want string
		err        error
	}{
		"llama.cpp repeats the text":    {engine: engine.LlamaCpp, sent: " one| two", next: " one two three| four", want: " three four"},
		"llama.cpp does not":            {engine: engine.LlamaCpp, sent: " one", next: " one| two", want: " one two"},
		"llama.cpp repeats it alone":    {engine: engine.LlamaCpp, sent: " one| two", next: " one two| three", want: " three"},
		"a token starts with the first": {engine: engine.LlamaCpp, sent: "1", next: "10", want: "10"},
		"a space is not changed":        {fields: `,"stop":"zzzz"`, sent: " one| tw| ", next: " tw|\nx", err: ErrAgain},
		"no bracket opens the output":   {fields: `,"tools":[{"function":{"name":"f"}}]`, sent: " one| two| [a", next: " two [a|]", body: `"content":" one"}`, want: "]"},
		"a whole tool call":             {fields: usage, sent: `{"id":"first","choices":[{"delta":{"tool_calls":[{}]}}]}|!tool_calls`, want: "#1[DONE]"},
		"vLLM never does":               {sent: " one", next: " one two", want: " one two"},
		"llama.cpp's own limit":         {engine: engine.LlamaCpp, fields: `,"n_predict":5`, sent: " one| two", body: `"n_predict":3`},
		"the least length":              {fields: `,"min_tokens":5,"max_tokens":9`, sent: " one| two", body: `"max_tokens":7,"min_tokens":3`},
		"a spent budget":                {fields: `,"max_tokens":2` + usage, sent: " one| two", want: "!length#2[DONE]"},
		"two tokens in one chunk":       {fields: `,"max_tokens":9`, sent: " one two| three", body: `"max_tokens":6`},
		"chunks stand in for tokens":    {blind: true, fields: `,"max_tokens":9`, sent: " one| two", body: `"max_tokens":7`},
		"only the end is missing":       {fields: usage, sent: " one| two|!stop", want: "#2[DONE]"},
		"escapes":                       {sent: "a|b|\"é\\|\n|c|d", body: `"content":"ab\"é\\\ncd"`},
		"a cut word is mended":          {fields: `,"stop":"zzzz"`, sent: " one| tw", next: " t|wo| three", body: `"content":" one"}`, want: "o three"},
		"another word comes":            {fields: `,"stop":"zzzz"`, sent: " one| tw", next: " four", err: ErrAgain},
		"a stop across the seam":        {engine: engine.SGLang, fields: `,"stop":["x","one end"]` + usage, sent: " one", next: " e|nd more", want: "!stop#3[DONE]", err: ErrEnded},
		"a stop that is kept":           {engine: engine.SGLang, fields: `,"stop":"one end","no_stop_trim":true`, sent: " one", next: " end more", want: " end!stop[DONE]", err: ErrEnded},
		"nearly a stop":                 {engine: engine.SGLang, fields: `,"stop":"one end"`, sent: " one", next: " e|gg| end", want: " egg end"},
		"held text at the end":          {engine: engine.SGLang, fields: `,"stop":"one end"`, sent: " one", next: " e|!length", want: " e!length"},
		"an unknown engine":             {engine: engine.Generic, sent: " one", err: errEngine},
		"it is asked again if greedy":   {engine: engine.Generic, fields: greedy, sent: " one| tw", next: " o|ne two|!stop", body: `"hi"}],`, want: "o!stop"},
		"and must say the same":         {engine: engine.Generic, fields: `,"seed":1`, sent: " one| two", next: " one| four", err: ErrDiverged},
		"and no less":                   {engine: engine.Generic, fields: greedy, sent: " one| two", next: " one|!stop", err: ErrDiverged},
		"reasoning under way":           {sent: "~ one", err: errReasoning},
		"greedy reasoning":              {fields: greedy, sent: "~ one", next: "~ on|~e more| two", want: "~ more two"},
		"reasoning that is dropped":     {sent: "~ one two three four| five", err: errTemplate},
		"reasoning after the text":      {sent: " one", next: "~ hm", err: ErrDiverged},
		"a named tool":                  {fields: greedy + `,"tool_choice":{"type":"function"}`, sent: " one", err: errStructured},
		"a grammar":                     {fields: `,"structured_outputs":{"regex":"a+"}`, sent: "a", err: errStructured},
		"tools that are not called":     {fields: `,"tool_choice":"auto","response_format":{"type":"text"}`, sent: " one", next: " two", want: " two"},
		"audio":                         {sent: `{"id":"first","choices":[{"delta":{"audio":{}}}]}`, err: errUnreadable},
		"too much text":                 {sent: strings.Repeat(strings.Repeat("a", 1<<20)+"|", 4) + "a", err: errTooLong},
	} {
		o := Origin{Request: request(t, c.fields), Engine: cmp.Or(c.engine, engine.VLLM), Tokens: tokens}
		if c.blind {
			o.Tokens = noTokens
		}
		s := noted(strings.Split(c.sent, "|")...)
		sequel, err := s.Continue(o)
		s.GoesTo(o.Engine)
		events := sequel.Ending
		for piece := range strings.SplitSeq(c.next, "|") {
			if err == nil && piece != "" {
				events, err = s.Stitch(events, event("second", piece))
			}
		}
		if got := pieces(t, events); got != c.want || !errors.Is(err, c.err) || !strings.Contains(string(sequel.Body), c.body) {
			t.Errorf("%s: got %q and %v after sending %.300s", name, got, err, sequel.Body)
		}
		if errors.Is(err, ErrAgain) {
			if sequel, err = s.Continue(o); err != nil || !strings.Contains(string(sequel.Body), `" one tw`) {
				t.Errorf("%s: then sent %s, %v", name, sequel.Body, err)
			}
		}
	}
}

// Whatever a real template does, a stream goes on only if the model will see its first prompt and then its own text.
func TestTemplates(t *testing.T) {
	const reply = "Sure:\n\n```go\n\tx := \"时间 🙂\"\n```\n  It is 12345, l'été. "
	bare := func(text string) string { return strings.Join(strings.Fields(text), "") }
	codecs := map[string]*prompt.Codec{}
	for _, c := range []struct {
		family, fields, reasoning string
		continues                 bool
	}{
		{family: "smollm2", continues: true},
		{family: "llama3", continues: true},
		{family: "qwen3", fields: `,"chat_template_kwargs":{"enable_thinking":false}`, continues: true},
		{family: "qwen3", reasoning: "\nThey want code, so I write some.\n", continues: true},
		{family: "qwen3"}, // The template would put an empty thought first.
		{family: "smollm2", reasoning: "They want code, so I write some."},
	} {
		if codecs[c.family] == nil {
			codecs[c.family] = loadCodec(t, testenv.Tokenizer(t, c.family))
		}
		codec := codecs[c.family]
		o := Origin{Request: request(t, c.fields), Engine: engine.VLLM, Tokens: tokensOf(codec)}
		render := func(r *prompt.Request) string {
			tokens, _ := o.Tokens(r)
			return string(codec.Tokenizer().AppendText(nil, tokens))
		}
		for cut := range reply {
			if cut == 0 {
				continue
			}
			s, thought := noted("~"+c.reasoning, reply[:cut]), ""
			if c.reasoning != "" {
				thought = "<think>" + c.reasoning + "</think>"
			}
			sequel, err := s.Continue(o)
			if (err == nil) != c.continues {
				t.Fatalf("%+v at %q: %v", c, reply[:cut], err)
			}
			if err != nil {
				continue
			}
			next, _ := prompt.Parse(prompt.Chat, sequel.Body)
			shown := render(next)
			if bare(shown) != bare(render(o.Request)+thought+reply[:cut]) || !strings.HasSuffix(shown+s.seam.overlap, reply[:cut]) {
				t.Fatalf("%+v at %q: the model would see %q, and repeat %q", c, reply[:cut], shown, s.seam.overlap)
			}
			if events, err := s.Stitch(nil, event("second", s.seam.overlap+reply[cut:])); err != nil || pieces(t, events) != reply[cut:] {
				t.Fatalf("%+v at %q: the client got %s, %v", c, reply[:cut], events, err)
			}
		}
	}
}

func FuzzStream(f *testing.F) {
	tokens := tokensOf(loadCodec(f, builtin.Model))
	f.Add(`,"stop":["e t"],"max_tokens":9`, event("a", " on")+"\n"+event("a", "e"), event("b", " two")+"\n[DONE]")
	f.Add(`,"seed":1,"stream_options":{"include_usage":true}`, event("a", "~x"), event("b", "~xy")+"\n"+`{"choices":[],"usage":{"prompt_tokens":3}}`)
	f.Fuzz(func(t *testing.T, fields, first, second string) {
		r, err := prompt.Parse(prompt.Chat, []byte(`{"messages":[{"role":"user","content":"hi"}]`+fields+"}"))
		if err != nil {
			return
		}
		s, slow := &Stream{Chat: true}, &Stream{Chat: true}
		for data := range strings.SplitSeq(first, "\n") {
			s.Note(data)
			slow.before = ""
			slow.Note(data)
		}
		if slow.obstacle == nil && (s.obstacle != nil || string(s.text) != string(slow.text) || s.finished != slow.finished) {
			t.Fatalf("the short cut noted %+v, want %+v", s, slow)
		}
		sequel, err := s.Continue(Origin{Request: r, Engine: engine.VLLM, Tokens: tokens})
		if _, bad := prompt.Parse(prompt.Chat, sequel.Body); sequel.Body != nil && bad != nil {
			t.Fatalf("the sequel is %s: %v", sequel.Body, bad)
		}
		events := sequel.Ending
		for data := range strings.SplitSeq(second, "\n") {
			if err == nil && sequel.Body != nil {
				events, err = s.Stitch(events, data)
			}
		}
		for line := range strings.SplitSeq(string(events), "\n\n") {
			if data := strings.TrimPrefix(line, "data: "); data != "" && data != "[DONE]" && !gjson.Valid(data) {
				t.Fatalf("the client got %q", data)
			}
		}
	})
}

func BenchmarkNote(b *testing.B) {
	data := `{"id":"chatcmpl-0123456789abcdef","object":"chat.completion.chunk","created":1798213325,"model":"m","choices":[{"index":0,"delta":{"content":" word"},"logprobs":null,"finish_reason":null}]}`
	s := &Stream{Chat: true}
	for b.Loop() {
		s.Note(data)
		s.text = s.text[:0]
	}
}
