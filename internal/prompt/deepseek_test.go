package prompt

import (
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/util/testenv"
)

const smallDeepSeek = `{"hidden_size":128,"intermediate_size":128,"num_hidden_layers":1,"num_attention_heads":4,"num_key_value_heads":1,"vocab_size":130000,
	"max_position_embeddings":32768,"torch_dtype":"bfloat16","kv_lora_rank":512,"qk_rope_head_dim":64,"qk_nope_head_dim":128,"v_head_dim":128,"head_dim":512,
	"index_topk":64,"n_routed_experts":4,"num_experts_per_tok":2,"compress_ratios":[0],"sliding_window":128,"index_head_dim":128,"index_n_heads":4}`

func deepSeekSamples() []sample { return append(agentSamples(1, 40), oddSamples()...) }

func TestDeepSeekEqualsEngines(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		version  string
		parsers  Rules // SGLang's
		declined [4]int
	}{
		{"V32", Rules{ToolParser: "deepseekv32", ReasoningParser: "deepseek-v3"}, [4]int{1, 1, 6, 3}},
		{"V4", Rules{ToolParser: "deepseekv4", ReasoningParser: "deepseek-v4"}, [4]int{2, 2, 7, 6}},
		{"V41", Rules{ToolParser: "deepseekv41", ReasoningParser: "deepseek-v41"}, [4]int{2, 2, 7, 7}},
	} {
		d := deployment{name: "deepseek" + c.version, folder: testenv.DeepSeek(t, c.version), config: smallDeepSeek, samples: deepSeekSamples(), accepted: 0.3}
		for i, o := range []oracle{oldVLLM, newVLLM, rust, sglang} {
			if d.oracle, d.declined = o, c.declined[i]; o == sglang {
				d.rules = c.parsers
			}
			if o == sglang && c.version == "V32" { // With its sparse attention it would need a GPU.
				d.config = `{"architectures":["DeepseekV3ForCausalLM"],"model_type":"deepseek_v3",` + strings.Replace(smallDeepSeek[1:], `"index_topk":64,`, "", 1)
			}
			compareWithEngine(t, d)
		}
	}
}

func FuzzDeepSeek(f *testing.F) {
	var models []*Codec
	for _, version := range []string{"V32", "V4", "V41"} {
		models = append(models, loaded(f, testenv.DeepSeek(f, version)))
	}
	fuzzReaders(f, models, append(agentSamples(1, 5), oddSamples()...), nil)
}
