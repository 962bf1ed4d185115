package prompt

import (
	"fmt"
	"io/fs"
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/prompt/builtin"
)

var mistralVersions = []int{3, 7, 11, 13, 15}

// tekkenFiles is a model in Mistral's own format, with a small vocabulary.
func tekkenFiles(version int) Files {
	const pattern = `[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|` +
		`\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+`
	var vocab, specials []string
	for rank, token := range smallRanks() {
		vocab = append(vocab, fmt.Sprintf(`{"rank":%d,"token_bytes":"%s","token_str":null}`, rank, token))
	}
	for rank, name := range strings.Fields(`<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS]
		[IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]
		[ARGS] [CALL_ID] [THINK] [/THINK] [MODEL_SETTINGS] [/MODEL_SETTINGS]`) {
		specials = append(specials, fmt.Sprintf(`{"rank":%d,"token_str":"%s","is_control":true}`, rank, name))
	}
	settings := ""
	if version >= 15 {
		settings = `{"reasoning_effort":{"type":"enum","accepts_none":true,"default":"none","values":["none","low","medium","high"]},"json_schema":{"type":"json_schema"}}`
	}
	config := fmt.Sprintf(`{"pattern":%s,"num_vocab_tokens":%d,"default_vocab_size":%d,"default_num_special_tokens":100,"version":"v%d"}`,
		Quote(pattern), len(vocab), len(vocab)+100, version)
	return Files{
		tekkenFile:                 []byte(jsonObject("config", config, "vocab", jsonArray(vocab...), "special_tokens", jsonArray(specials...), "model_settings_builder", settings)),
		"consolidated.safetensors": nil,
	}
}

func TestMistralEqualsEngines(t *testing.T) {
	t.Parallel()
	for _, version := range mistralVersions {
		d := deployment{
			name: fmt.Sprint("tekken-v", version), folder: folderOf(t, tekkenFiles(version)), samples: append(agentSamples(1, 100), oddSamples()...), accepted: 0.05, declined: 2,
			config: `{"model_type":"mistral","architectures":["MistralForCausalLM"]}`,
		}
		if version == 15 { // Its prompts state a response format.
			d.declined = 7
		}
		d.oracle, d.flags = oldVLLM, []string{"--config-format", "hf"} // Its parser for Mistral fails with this release of the library.
		compareWithEngine(t, d)
		d.oracle, d.flags = newVLLM, []string{"--tool-call-parser", "mistral", "--config-format", "hf"}
		compareWithEngine(t, d)
		d.oracle, d.flags, d.rules = sglang, nil, Rules{ToolParser: "mistral"}
		if version >= 13 {
			d.rules.ReasoningParser = "mistral"
		}
		compareWithEngine(t, d)
	}
}

func TestEachEngineGetsItsOwnOfMistralsTokenizers(t *testing.T) {
	t.Parallel()
	both := tekkenFiles(13)
	both[tokenizerFile], both[templateFile] = must(fs.ReadFile(builtin.Files(), tokenizerFile)), []byte("template")
	converted := must(both.Codec())
	both[paramsFile] = nil
	original := loaded(t, folderOf(t, both))
	both[configFile] = []byte(`{"tokenizer_class":"MistralCommonBackend","split_special_tokens":true}`)
	for _, c := range []struct {
		codec *Codec
		want  string
	}{
		{original, "<s>[INST]Hi[/INST]"},
		{must(both.Codec()), "<s>[INST]Hi[/INST]"},
		{converted, "template"},
		{converted.Under(Rules{Server: SGLang}), "<s>[INST]Hi[/INST]"},
		{original.Under(Rules{Server: LlamaCpp}), "template"},
		{original.Under(Rules{Server: VLLMRust}), errUnknownRules.Error()},
		{must(tekkenFiles(17).Codec()), errUnknownRules.Error()},
	} {
		tokens, err := c.codec.Tokens(nil, chatOf(say("user", "Hi")))
		got := string(c.codec.tokenizer.AppendText(nil, tokens))
		if err != nil {
			got = err.Error()
		}
		if got != c.want {
			t.Errorf("%+v: got %q, want %q", c.codec.rules, got, c.want)
		}
	}
}

func FuzzMistral(f *testing.F) {
	var models []*Codec
	for _, version := range mistralVersions {
		models = append(models, loaded(f, folderOf(f, tekkenFiles(version))))
	}
	fuzzReaders(f, models, append(agentSamples(1, 2), oddSamples()...), nil)
}
