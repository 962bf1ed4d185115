package prompt

import (
	"slices"
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/util/testenv"
)

const smallDeepSeek = `{"hidden_size":128,"intermediate_size":128,"num_hidden_layers":1,"num_attention_heads":4,"num_key_value_heads":1,"vocab_size":130000,
	"max_position_embeddings":32768,"torch_dtype":"bfloat16","kv_lora_rank":512,"qk_rope_head_dim":64,"qk_nope_head_dim":128,"v_head_dim":128,"head_dim":512,
	"index_topk":64,"n_routed_experts":4,"num_experts_per_tok":2,"compress_ratios":[0],"sliding_window":128,"index_head_dim":128,"index_n_heads":4}`

// thinkingSamples combine the ways to turn thinking on and off.
func thinkingSamples() (samples []sample) {
	messages := jsonArray(say("user", "Hi"))
	for _, effort := range []string{"", `"none"`, `"low"`, `"max"`} {
		for _, options := range []string{
			"", `{"thinking":true}`, `{"thinking":false}`, `{"enable_thinking":true}`, `{"enable_thinking":false}`, `{"reasoning_effort":"low"}`, `{"reasoning_effort":"none"}`,
		} {
			samples = append(samples,
				sample{Chat, jsonObject("model", `"m"`, "messages", messages, "reasoning_effort", effort, "chat_template_kwargs", options)},
				sample{Responses, jsonObject("model", `"m"`, "input", messages, "reasoning", jsonObject("effort", effort), "chat_template_kwargs", options)})
		}
		for _, thinking := range []string{"", `{"type":"adaptive"}`, `{"type":"disabled"}`} {
			samples = append(samples,
				sample{Messages, jsonObject("model", `"m"`, "max_tokens", "9", "messages", messages, "output_config", jsonObject("effort", effort), "thinking", thinking)})
		}
	}
	return samples
}

func TestDeepSeekEqualsEngines(t *testing.T) {
	t.Parallel()
	samples := slices.Concat(agentSamples(1, 40), oddSamples(), thinkingSamples())
	for _, c := range []struct {
		version, suffix, defaults string
		samples                   []sample
		declined                  [4]int
	}{
		{"V32", "", "", samples, [4]int{1, 1, 6, 3}},
		{"V4", "", "", samples, [4]int{2, 2, 7, 6}},
		{"V41", "", "", samples, [4]int{2, 2, 7, 7}},
		{"V32", "-on", `{"thinking":true}`, thinkingSamples(), [4]int{}},
		{"V4", "-off", `{"thinking":false,"reasoning_effort":"max"}`, thinkingSamples(), [4]int{}},
	} {
		d := deployment{
			name: "deepseek" + c.version + c.suffix, folder: testenv.DeepSeek(t, c.version), config: smallDeepSeek,
			samples: c.samples, accepted: 0.3, rules: Rules{Defaults: c.defaults},
		}
		for i, o := range []oracle{oldVLLM, newVLLM, rust, sglang} {
			d.oracle, d.declined = o, c.declined[i]
			if o == sglang {
				d.rules.ToolParser = "deepseek" + strings.ToLower(c.version)
				d.rules.ReasoningParser = "deepseek-" + strings.TrimSuffix(strings.ToLower(c.version), "2")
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
	fuzzReaders(f, models, append(agentSamples(1, 2), oddSamples()...), nil)
}
