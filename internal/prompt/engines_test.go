package prompt

import (
	"slices"
	"testing"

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
