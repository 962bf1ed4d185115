package migrate

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

func folderOf(t *testing.T, family string) string {
	switch family {
	case "V32", "V4":
		return testenv.DeepSeek(t, family)
	case "gptoss": // Its tokenizer comes with no template.
		dir := t.TempDir()
		err := errors.Join(os.CopyFS(dir, os.DirFS(testenv.Tokenizer(t, family))),
			os.Symlink(testenv.Installed(t, "templates", "gptoss.jinja"), filepath.Join(dir, "chat_template.jinja")))
		if err != nil {
			t.Fatal(err)
		}
		return dir
	}
	return testenv.Tokenizer(t, family)
}

// Whatever a real template does, a stream goes on only if the model will see its first prompt and then what it wrote, with nothing after.
func TestTemplates(t *testing.T) {
	const (
		reply   = "Sure:\n\n```go\n\tx := \"时间 🙂\"\n```\n  It is 12345, l'été. "
		thought = "They want code.\nSo I write some."
		thinks  = `,"chat_template_kwargs":{"thinking":true}`
		plain   = `,"chat_template_kwargs":{"thinking":false,"enable_thinking":false}`
		tools   = `,"tools":[{"type":"function","function":{"name":"f","description":"d","parameters":{"type":"object"}}}]`
	)
	codecs := map[string]*prompt.Codec{}
	for _, c := range []struct {
		family, fields  string
		reasoning, text string // What the parser gives.
		open, close     string // What it takes out.
		err             error
	}{
		{family: "smollm2", text: reply},
		{family: "llama3", text: reply},
		{family: "gemma3", text: reply},
		{family: "qwen3", fields: plain, text: reply},
		{family: "qwen3", fields: tools, open: "<think>", reasoning: "\n" + thought + "\n", close: "</think>", text: "\n\n" + reply},
		{family: "qwen3", open: "<think>\n", reasoning: thought, close: "\n</think>\n\n", text: reply},
		{family: "qwen3", text: "<think>" + thought}, // The engine has no parser.
		{family: "smollm2", reasoning: thought, text: reply, err: errTemplate},
		{family: "V32", fields: plain, text: reply},
		{family: "V32", fields: thinks + tools, reasoning: thought, close: "</think>", text: reply},
		{family: "V4", fields: plain, text: reply},
		{family: "V4", fields: thinks, reasoning: thought, close: "</think>", text: reply},
		{family: "gptoss", open: "<|channel|>analysis<|message|>", reasoning: thought, close: "<|end|><|start|>assistant<|channel|>final<|message|>", text: reply},
		{family: "gptoss", close: "<|channel|>final<|message|>", text: reply},
		{family: "gptoss", fields: tools, text: reply, err: errPreamble},
	} {
		if codecs[c.family] == nil {
			codecs[c.family] = loadCodec(t, folderOf(t, c.family))
		}
		for turn, kind := range []engine.Kind{engine.VLLM, engine.VLLM, engine.SGLang} { // They take turns at the cuts.
			release := []string{"0.32.0", "0.36.0", "1.0.1"}[turn]
			codec := codecs[c.family].Under(kind.Rules(release))
			o := Origin{Request: request(t, c.fields), Engine: kind, Rules: kind.Rules(release), MaxContext: 4096, Tokens: tokensOf(codec)}
			render := func(r *prompt.Request) string {
				tokens, err := o.Tokens(r)
				if err != nil {
					t.Fatal(err)
				}
				return string(codec.Tokenizer().AppendText(nil, tokens))
			}
			for cut := range c.reasoning + c.text {
				reasoning, text := c.reasoning[:min(cut, len(c.reasoning))], c.text[:max(cut-len(c.reasoning), 0)]
				if cut == 0 || cut%3 != turn || strings.HasPrefix("<think>", text) && text != "" {
					continue
				}
				sent, written := []string{"~" + reasoning}, c.open+reasoning
				if text != "" {
					sent, written = append(sent, "{\"id\":\"first\",\"choices\":[{\"delta\":{\"content\":"+prompt.Quote(text)+"}}]}"), written+c.close+text
				}
				s := noted(o, true, sent...)
				for range 2 { // With the last word taken back, and then without.
					sequel, err := s.Continue(o)
					if !errors.Is(err, c.err) {
						t.Fatalf("%s %+v at %q: %v", release, c, written, err)
					} else if err != nil {
						break
					}
					shown := render(sequel.Prompt)
					for _, again := range s.seam.overlap {
						shown += again.Text
					}
					if shown != render(o.Request)+written {
						t.Fatalf("%s %+v at %q: the model would see %q", release, c, written, shown)
					}
					_ = s.mismatch()
				}
			}
		}
	}
}
