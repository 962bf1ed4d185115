package prompt

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/util/testenv"
	"github.com/stoker-llm/stoker/kv"
)

func TestTemplatesEqualEngines(t *testing.T) {
	t.Parallel()
	for _, o := range []oracle{oldVLLM, newVLLM} {
		compareWithEngine(t, deployment{name: "qwen3", oracle: o, folder: testModel{"smollm2", "qwen3"}.folder(t)})
	}
	compareWithEngine(t, deployment{name: "qwen3", oracle: rust, folder: testModel{"qwen3", ""}.folder(t)})
	compareWithEngine(t, deployment{name: "qwen3.5", oracle: rust, folder: testModel{"qwen3", "qwen3_5_think"}.folder(t)})
	compareWithEngine(t, deployment{name: "qwen3", oracle: sglang, folder: testModel{"qwen3", ""}.folder(t), rules: Rules{ReasoningParser: "qwen3"}})
}

func TestAnEncodersTurnCostsOnlyItsNewText(t *testing.T) {
	t.Parallel()
	turns := map[API]string{
		Chat: `{"role":"assistant","reasoning":$,"tool_calls":[{"id":"1","function":{"name":"f","arguments":"{}"}}]},{"role":"tool","tool_call_id":"1","content":$}`,
		Responses: `{"type":"reasoning","content":[{"text":$}]},{"type":"function_call","call_id":"1","name":"f","arguments":"{}"},
			{"type":"function_call_output","call_id":"1","output":$}`,
		Messages: `{"role":"assistant","content":[{"type":"thinking","thinking":$},{"type":"tool_use","id":"1","name":"f","input":{}}]},
			{"role":"user","content":[{"type":"tool_result","tool_use_id":"1","content":$}]}`,
	}
	for name, folder := range map[string]string{
		"gpt-oss": gptOSS.folder(t), "DeepSeek V3.2": testenv.DeepSeek(t, "V32"), "DeepSeek V4": testenv.DeepSeek(t, "V4"),
		"Kimi": folderOf(t, kimiFiles()), "Mistral": folderOf(t, tekkenFiles(13)),
	} {
		model := loaded(t, folder)
		for api, turn := range turns {
			for _, o := range []oracle{newVLLM, sglang} {
				random, h := rand.New(rand.NewPCG(1, 1)), localHasher(model.Under(o.rules), NewCache(0))
				history, before := say("user", words(random, 2000)), 0
				for i := range 4 {
					history += "," + strings.ReplaceAll(turn, "$", quote(words(random, 100)))
					spared, all := skipped(t, h, must(parse(api, `{"input":[`+history+`],"messages":[`+history+`]}`)))
					if all < before+100 || i > 0 && all-spared > 3*(all-before) {
						t.Fatalf("%s on %s, %v: turn %d added %d tokens, and made %d", name, o.name, api, i, all-before, all-spared)
					}
					before = all
				}
			}
		}
	}
}

// fuzzReaders gives requests to models under each engine's rules. A cache must change
// nothing, and also, unless nil, makes a further check.
func fuzzReaders(f *testing.F, models []*Codec, seeds []sample, also func(*testing.T, *Codec, *Request)) {
	for _, s := range seeds {
		f.Add(uint8(s.api), s.body)
	}
	var codecs []*Codec
	for _, o := range []oracle{oldVLLM, newVLLM, rust, sglang} {
		o.rules.ReasoningParser = "qwen3"
		for _, model := range models {
			codecs = append(codecs, model.Under(o.rules))
		}
	}
	cache, layout := NewCache(1<<20), kv.Hasher{BlockSize: 4}
	f.Fuzz(func(t *testing.T, api uint8, body string) {
		r, err := parse(API(api)%Other, body)
		if err != nil {
			return
		}
		for _, codec := range codecs {
			want := localHasher(codec, nil).Blocks(t.Context(), r, layout)
			for range 2 {
				if got := localHasher(codec, cache).Blocks(t.Context(), r, layout); got.Tokens != want.Tokens || !slices.Equal(got.Hashes, want.Hashes) {
					t.Fatalf("%+v: got %+v, want %+v", codec.rules, got, want)
				}
			}
			if also != nil {
				also(t, codec, r)
			}
		}
	})
}
