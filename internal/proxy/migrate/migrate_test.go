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
	"github.com/stoker-llm/stoker/internal/proxy/dialect"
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

// event makes a chunk of a piece: text, "~" and reasoning, "!" and a finish reason, "(name)" and
// arguments, or "#" and the tokens of the prompt. Others are data already.
func event(id, piece string) string {
	piece = strings.ReplaceAll(piece, "\x00", "|")
	delta, finish := `{"content":`+prompt.Quote(piece)+"}", "null"
	switch piece[0] {
	case '~':
		delta = `{"reasoning":` + prompt.Quote(piece[1:]) + "}"
	case '!':
		delta, finish = "{}", prompt.Quote(piece[1:])
	case '(':
		name, arguments, _ := strings.Cut(piece[1:], ")")
		delta = fmt.Sprintf(`{"tool_calls":[{"index":0,"id":%q,"function":{"name":%q,"arguments":%q}}]}`, id, name, arguments)
	case '#':
		promptTokens, output, _ := strings.Cut(piece[1:], "+")
		return fmt.Sprintf(`{"choices":[],"usage":{"prompt_tokens":%s,"completion_tokens":%s}}`, promptTokens, cmp.Or(output, "0"))
	case '[', '{':
		return piece
	}
	return fmt.Sprintf(`{"id":%q,"choices":[{"index":0,"delta":%s,"finish_reason":%s}]}`, id, delta, finish)
}

// noted returns a stream whose engine has failed after these pieces, of which it has withheld what it would.
func noted(o Origin, holdCalls bool, pieces ...string) *Stream {
	s, reader := NewStream(o.Request, false), dialect.Reader{API: prompt.Chat}
	s.GoesTo(o.Engine, o.Rules)
	for _, piece := range pieces {
		if s.Note(reader.Read(event("first", piece))); !s.Withholds(holdCalls) {
			s.Sent()
		}
	}
	s.Rewind()
	return s
}

// stitched returns what the client gets for the next engine's pieces. The piece "=" says that it has taken the prompt.
func stitched(s *Stream, sequel Sequel, pieces ...string) (events []byte, err error) {
	reader := dialect.Reader{API: sequel.API}
	for _, piece := range pieces {
		if piece == "=" {
			piece = fmt.Sprint("#", s.seam.promptTokens+sequel.Carried)
		}
		if data := ""; err == nil && piece != "" {
			data = event("second", piece)
			events, err = s.Stitch(events, []byte("data: "+data+"\n\n"), reader.Read(data))
		}
	}
	return events, err
}

func bodyOf(sequel Sequel, kind engine.Kind) string {
	if sequel.Prompt == nil {
		return ""
	}
	return string(sequel.Body(kind, false))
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
		for _, part := range [][2]string{{"~", "choices.0.delta.reasoning"}, {"", "choices.0.delta.content"}, {"(", "choices.0.delta.tool_calls.0.function.name"}, {")", "choices.0.delta.tool_calls.0.function.arguments"}, {"!", "choices.0.finish_reason"}, {"#", "usage.completion_tokens"}} {
			if v := gjson.Get(data, part[1]).String(); v != "" {
				all += part[0] + v
			}
		}
	}
	return all
}

func TestSeams(t *testing.T) {
	const usage, greedy = `,"stream_options":{"include_usage":true}`, `,"temperature":0`
	const thinks, tools = `,"chat_template_kwargs":{"enable_thinking":true}`, `,"tools":[{"function":{"name":"f"}}]`
	tokens := tokensOf(loadCodec(t, builtin.Model))
	for name, c := range map[string]struct {
		engine     engine.Kind
		fields     string
		blind      bool   // There is no tokenizer.
		eager      bool   // Calls are sent as they come.
		sent, next string // Pieces, between bars. A NUL stands for a bar in the text.
		body, want string
		then       string // In the body after ErrAgain.
		err        error
	}{
		"llama.cpp repeats the text":      {engine: engine.LlamaCpp, sent: " one| two", next: " one two three| four", want: " three four"},
		"llama.cpp does not":              {engine: engine.LlamaCpp, sent: " one", next: " one| two", want: " one two"},
		"llama.cpp repeats it alone":      {engine: engine.LlamaCpp, sent: " one| two", next: " one two| three", want: " three"},
		"a token starts with the first":   {engine: engine.LlamaCpp, sent: "1", next: "10", want: "10"},
		"a space is not changed":          {fields: `,"stop":"zzzz"`, sent: " one| tw| ", next: " tw|\nx", err: ErrAgain, then: `" one tw "`},
		"no bracket opens the output":     {fields: `,"tools":[{"function":{"name":"f"}}]`, sent: " one| two| [a", next: " two [a|]", body: `"content":" one"}`, want: "]"},
		"a whole tool call":               {sent: "(f){}|!tool_calls", want: "[DONE]"},
		"a call is written afresh":        {fields: tools, sent: ` one| two|(f){"a`, next: " two|(g){}|[DONE]", body: `"content":" one"}`, want: "(g){}!tool_calls[DONE]"},
		"even if it lacks only its usage": {fields: usage, sent: " one|(f){}|!tool_calls", next: "=|(f){}|!tool_calls|#9+5|[DONE]", want: "(f){}!tool_calls#6[DONE]"},
		"half a call has been sent":       {eager: true, sent: `(f){"a`, err: errToolCall},
		"it is replayed if greedy":        {eager: true, fields: greedy, sent: ` one|(f){"a`, next: ` one|(f){"a":1}`, want: `)":1}`},
		"to the same tool":                {eager: true, fields: greedy, sent: `(f){"a`, next: `(g){"a":1}`, err: ErrDiverged},
		"with the same arguments":         {eager: true, fields: greedy, sent: `(f){"a`, next: `(f){"b":1}`, err: ErrDiverged},
		"an end with no reason":           {sent: " one", next: " two|[DONE]", want: " two", err: ErrDiverged},
		"vLLM never does":                 {sent: " one", next: " one two", want: " one two"},
		"llama.cpp's own limit":           {engine: engine.LlamaCpp, fields: `,"n_predict":5`, sent: " one| two", body: `"n_predict":3`},
		"the least length":                {fields: `,"min_tokens":5,"max_tokens":9`, sent: " one| two", body: `"max_tokens":7,"min_tokens":3`},
		"a spent budget":                  {fields: `,"max_tokens":2` + usage, sent: " one| two", want: "!length#2[DONE]"},
		"two tokens in one chunk":         {fields: `,"max_tokens":9`, sent: " one two| three", body: `"max_tokens":6`},
		"nothing shows the prompt":        {blind: true, sent: " one| two", err: errTokenizer},
		"the engine has another prompt":   {sent: " one", next: "#3| two", err: ErrAgain, then: "prompt_token_ids"},
		"only the end is missing":         {fields: usage, sent: " one| two|!stop|#9+2", want: "[DONE]"},
		"escapes":                         {sent: "a|b|\"é\\|\n|c|d", body: `"content":"ab\"é\\\ncd"`},
		"a cut word is mended":            {fields: `,"stop":"zzzz"`, sent: " one| tw", next: " t|wo| three", body: `"content":" one"}`, want: "o three"},
		"a line's end stays whole":        {fields: tools, sent: " one:\n\n|  two", next: "  two|s", body: `"content":" one:\n\n"`, want: "s"},
		"another word comes":              {fields: `,"stop":"zzzz"`, sent: " one| tw", next: " four", err: ErrAgain, then: `" one tw"`},
		"a stop across the seam":          {engine: engine.SGLang, fields: `,"stop":["x","one end"]` + usage, sent: " one", next: " e|nd more", want: "!stop#3[DONE]", err: ErrEnded},
		"a stop that is kept":             {engine: engine.SGLang, fields: `,"stop":"one end","no_stop_trim":true`, sent: " one", next: " end more", want: " end!stop[DONE]", err: ErrEnded},
		"nearly a stop":                   {engine: engine.SGLang, fields: `,"stop":"one end"`, sent: " one", next: " e|gg| end", want: " egg end"},
		"held text at the end":            {engine: engine.SGLang, fields: `,"stop":"one end"`, sent: " one", next: " e|!length", want: " e!length"},
		"an unknown engine":               {engine: engine.Generic, sent: " one", err: errEngine},
		"it is asked again if greedy":     {engine: engine.Generic, fields: greedy, sent: " one| tw", next: " o|ne two|!stop", body: `"hi"}],`, want: "o!stop"},
		"and must say the same":           {engine: engine.Generic, fields: `,"seed":1`, sent: " one| two", next: " one| four", err: ErrDiverged},
		"and no less":                     {engine: engine.Generic, fields: greedy, sent: " one| two", next: " one|!stop", err: ErrDiverged},
		"reasoning goes on from tokens":   {fields: thinks, sent: "~\n one|~ two", next: "=|~ two|~ more| three", body: "prompt_token_ids", want: "~ more three"},
		"on SGLang too":                   {engine: engine.SGLang, fields: thinks, sent: "~\n one|~ two", next: "=|~ two|~ more", body: "input_ids", want: "~ more"},
		"tokens need a count":             {fields: thinks, sent: "~\n one|~ two", next: "~ two", err: ErrAgain, then: "stop_token_ids"},
		"llama.cpp takes no tokens":       {engine: engine.LlamaCpp, fields: thinks, sent: "~ one", err: errEngine},
		"greedy reasoning":                {fields: greedy, sent: "~ one", next: "~ on|~e more| two", want: "~ more two"},
		"reasoning that is dropped":       {sent: "~ one two three four| five", err: errTemplate},
		"reasoning that is hidden":        {fields: `,"include_reasoning":false`, sent: " five", err: errHidden},
		"reasoning after the text":        {sent: " one", next: "~ hm", err: ErrAgain, then: "prompt_token_ids"},
		"the parser is in another state":  {fields: thinks, sent: "~\n one|~ two", next: "=| two more", err: ErrAgain, then: "stop_token_ids"},
		"a special token in pieces":       {sent: " one <\x00im_end\x00>", err: errSpecial},
		"reasoning twice":                 {fields: thinks, sent: "~ one| two|~ three", err: errBlocks},
		"a named tool":                    {fields: `,"tool_choice":{"type":"function"}`, sent: " one", err: errStructured},
		"a grammar":                       {fields: `,"structured_outputs":{"regex":"a+"}`, sent: "a", err: errStructured},
		"tools that are not called":       {fields: `,"tool_choice":"auto","response_format":{"type":"text"}`, sent: " one", next: " two", want: " two"},
		"audio":                           {sent: `{"id":"first","choices":[{"delta":{"audio":{}}}]}`, err: dialect.ErrUnread},
		"too much text":                   {sent: strings.Repeat(strings.Repeat("a", 1<<20)+"|", 4) + "a", err: dialect.ErrTooLong},
	} {
		o := Origin{Request: request(t, c.fields), Engine: cmp.Or(c.engine, engine.VLLM), MaxContext: 1000, Tokens: tokens}
		if c.blind {
			o.Tokens = noTokens
		}
		s := noted(o, !c.eager, strings.Split(c.sent, "|")...)
		sequel, err := s.Continue(o)
		events := sequel.Ending
		if err == nil && events == nil {
			events, err = stitched(s, sequel, strings.Split(c.next, "|")...)
		}
		if got := pieces(t, events); got != c.want || !errors.Is(err, c.err) || !strings.Contains(bodyOf(sequel, o.Engine), c.body) {
			t.Errorf("%s: got %q and %v after sending %.300s", name, got, err, bodyOf(sequel, o.Engine))
		}
		if errors.Is(err, ErrAgain) {
			s.Rewind()
			if sequel, err = s.Continue(o); !strings.Contains(fmt.Sprint(bodyOf(sequel, o.Engine), err), c.then) || c.then == "" {
				t.Errorf("%s: then sent %s, %v", name, bodyOf(sequel, o.Engine), err)
			}
		}
	}
}

func FuzzStream(f *testing.F) {
	tokens := tokensOf(loadCodec(f, builtin.Model))
	f.Add(`,"stop":["e t"],"max_tokens":9`, event("a", " on")+"\n"+event("a", "e"), event("b", " two")+"\n[DONE]")
	f.Add(`,"seed":1,"stream_options":{"include_usage":true}`, event("a", "~x"), event("b", "~xy")+"\n"+event("b", "#3"))
	f.Add(`,"seed":1`, event("a", "x")+"\n"+event("a", "(f){"), event("b", "x")+"\n"+event("b", "(f){}"))
	f.Fuzz(func(t *testing.T, fields, first, second string) {
		r, err := prompt.Parse(prompt.Chat, []byte(`{"messages":[{"role":"user","content":"hi"}]`+fields+"}"))
		if err != nil || first == "" || strings.Contains("\n"+first+"\n", "\n\n") {
			return
		}
		o := Origin{Request: r, Engine: engine.VLLM, Tokens: tokens}
		s := noted(o, len(fields)%2 == 0, strings.Split(first, "\n")...)
		sequel, err := s.Continue(o)
		events := sequel.Ending
		if err == nil && events == nil {
			if _, err := prompt.Parse(prompt.Chat, sequel.Body(o.Engine, false)); err != nil {
				t.Fatalf("the sequel is %s: %v", sequel.Body(o.Engine, false), err)
			}
			events, _ = stitched(s, sequel, strings.Split(second, "\n")...)
		}
		// Members are copied from the engines' events as they are, so only sound events promise sound ones.
		for piece := range strings.SplitSeq(first+"\n"+second, "\n") {
			if piece != "" && piece != "=" && piece != "[DONE]" && !gjson.Valid(event("a", piece)) {
				return
			}
		}
		for line := range strings.SplitSeq(string(events), "\n\n") {
			if data := strings.TrimPrefix(line, "data: "); data != "" && data != "[DONE]" && !gjson.Valid(data) {
				t.Fatalf("the client got %q", data)
			}
		}
	})
}
