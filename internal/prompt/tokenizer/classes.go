package tokenizer

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

// A pythonClass is a tokenizer class of transformers 5. Most keep only the
// vocabulary, the merges and the post-processor of tokenizer.json.
type pythonClass struct {
	rebuild        func(*spec, *config) // sets the rest; nil if the class follows the file
	defaults       map[string]string    // special tokens that it has unless the config says otherwise
	resetsSpecials bool                 // special tokens lose their options
}

const (
	plainClass = "TokenizersBackend"
	endOfText  = "<|endoftext|>"
)

var pythonClasses = map[string]pythonClass{
	plainClass:            {},
	"PreTrainedTokenizer": {},
	"BloomTokenizer":      {},
	"GPT2Tokenizer": {
		rebuild: func(s *spec, c *config) {
			s.preTokenizer = &step{Type: "ByteLevel", AddPrefixSpace: cmp.Or(c.AddPrefixSpace, new(false))}
		},
		defaults: map[string]string{"bos_token": endOfText, "eos_token": endOfText, "unk_token": endOfText},
	},
	"Qwen2Tokenizer":   {rebuild: rebuildQwen(qwen2Pattern), defaults: qwenDefaults, resetsSpecials: true},
	"Qwen3_5Tokenizer": {rebuild: rebuildQwen(qwen35Pattern), defaults: qwenDefaults},
	"LlamaTokenizer": {
		rebuild: func(s *spec, c *config) {
			s.model.ByteFallback = true
			s.preTokenizer = &step{
				Type: "Metaspace", Replacement: metaspace, Split: new(false),
				AddPrefixSpace: c.AddPrefixSpace, PrependScheme: prefixFirst,
			}
			if c.Legacy {
				s.preTokenizer.PrependScheme = prefixAlways
			}
		},
		defaults: map[string]string{"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
	},
	"GemmaTokenizer": {
		rebuild: func(s *spec, _ *config) {
			s.model.ByteFallback = true
			s.normalizer, s.preTokenizer = &step{Type: "Replace", Pattern: stepPattern{String: " "}, Content: metaspace}, nil
		},
		defaults: map[string]string{"bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>", "pad_token": "<pad>", "mask_token": "<mask>"},
	},
}

var qwenDefaults = map[string]string{"eos_token": endOfText, "unk_token": endOfText, "pad_token": endOfText}

func rebuildQwen(pattern string) func(*spec, *config) {
	return func(s *spec, c *config) {
		s.normalizer = &step{Type: "NFC"}
		s.preTokenizer = &step{Type: "Sequence", PreTokenizers: []*step{
			splitStep(pattern),
			{Type: "ByteLevel", AddPrefixSpace: cmp.Or(c.AddPrefixSpace, new(false)), UseRegex: new(false)},
		}}
	}
}

// A modelTypes gives the class that transformers has on record for some values of model_type.
type modelTypes struct {
	class     string
	overrides bool // it is used even if the files name another
	names     string
}

var registered = []modelTypes{
	{"Qwen2Tokenizer", true, "qwen2"},
	{"Qwen3_5Tokenizer", true, "qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen4_exp"},
	{"GPT2Tokenizer", true, "hyperclovax_vision_v2"},
	{plainClass, true, `arctic aria chatlm ernie4_5 ernie4_5_moe flex_olmo fuyu glm glm4 glm4_moe glm4_moe_lite glm4v
		glm4v_moe got_ocr2 gpt_bigcode granite granitemoe granitemoehybrid granitemoeshared h2ovl_chat hyperclovax
		hyperclovax_vlm internlm2 internlm3 iquestcoder jamba kimi_k25 kimi_linear llava llava_next mimo_v2_flash minicpm3
		minicpm_ocr minicpmv minicpmv4_6 minicpmv4_7 minimax_m2 ministral ministral3 mistral mistral3 mistral_large4 mixtral
		modernbert modernbert-decoder molmo molmo2 nemotron nvfp4 olmo2 olmo3 olmo_hybrid opencua openvla paddleocr_vl
		persimmon phi3 phi3_v phimoe pixtral smolvlm stablelm step3_vl vipllava voxtral`},
	{"GPT2Tokenizer", false, "codegen dbrx gpt2 gpt_neo gptj jais2 opt phi starcoder2"},
	{"GemmaTokenizer", false, "gemma gemma2 gemma3 gemma3_text gemma3n gemma3n_text recurrent_gemma"},
	{"Qwen2Tokenizer", false, `internvl qwen2_5_omni qwen2_5_vl qwen2_audio qwen2_moe qwen2_vl qwen3 qwen3_moe qwen3_next
		qwen3_omni_moe qwen3_vl qwen3_vl_moe`},
	{"Qwen3_5Tokenizer", false, "qwen3_5_text qwen4 qwen4_moe qwen4_moe_text qwen4_text"},
}

// A modelConfig is the content of config.json.
type modelConfig struct {
	Type    string `json:"model_type"`
	Class   string `json:"tokenizer_class"`
	SavedBy string `json:"transformers_version"`
}

// chooseClass picks the class that AutoTokenizer would.
func chooseClass(c *config, s *spec, model *modelConfig) (pythonClass, error) {
	name := strings.TrimSuffix(cmp.Or(c.Class, model.Class), "Fast")
	if name == "LlamaTokenizer" && s.preTokenizer.hasByteLevel() {
		name = plainClass
	}
	for _, r := range registered {
		if (name == "" || r.overrides) && slices.Contains(strings.Fields(r.names), model.Type) {
			name = r.class
		}
	}
	class, ok := pythonClasses[cmp.Or(name, plainClass)]
	if !ok {
		return class, fmt.Errorf("%s: tokenizer_class %.40q is not supported", configFile, name)
	}
	return class, nil
}

// hasOldMistralPattern reports whether transformers heeds fix_mistral_regex for a folder with this config.json, or with none if m is nil.
func (m *modelConfig) hasOldMistralPattern(s *spec) bool {
	const leastTokens = 100_001
	if m == nil || s.preTokenizer == nil || s.vocab.count < leastTokens {
		return false
	}
	isMistral := slices.Contains([]string{"", "mistral", "mistral3", "voxtral", "ministral", "pixtral"}, m.Type)
	// A pre-release of 5.0.0 comes before it.
	isOld := m.SavedBy < "5" || strings.HasPrefix(m.SavedBy, "5.0.0.dev") || strings.HasPrefix(m.SavedBy, "5.0.0rc")
	return m.SavedBy == "" || isOld && isMistral
}

// fixMistralPattern makes Mistral's pattern the first step of the pre-tokenizer.
func (s *spec) fixMistralPattern() {
	steps := []*step{s.preTokenizer}
	if s.preTokenizer.Type == "Sequence" {
		steps = s.preTokenizer.PreTokenizers[min(1, len(s.preTokenizer.PreTokenizers)):]
	}
	s.preTokenizer = &step{Type: "Sequence", PreTokenizers: append([]*step{splitStep(tekkenPattern)}, steps...)}
}

func splitStep(pattern string) *step {
	return &step{Type: "Split", Pattern: stepPattern{Regex: pattern}, Behavior: "Isolated"}
}
