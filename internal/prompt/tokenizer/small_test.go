package tokenizer

import (
	"cmp"
	"encoding/json/v2"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/fstest"
)

// A small is a made-up tokenizer, with a text and the tokens that it must give.
type small struct {
	name          string
	sentencePiece bool
	spec          string // members of tokenizer.json
	model         string // members of its model
	config, other string // tokenizer_config.json, and config.json
	text, want    string // want has a | between tokens
}

const (
	byteLevel = `"pre_tokenizer":{"type":"ByteLevel","add_prefix_space":false,"trim_offsets":true}`
	llamaRaw  = `"normalizer":{"type":"Sequence","normalizers":[{"type":"Prepend","prepend":"▁"},{"type":"Replace","pattern":{"String":" "},"content":"▁"}]}`
	strips    = `"added_tokens_decoder":{"900":{"content":"<l>","lstrip":true,"special":true},"901":{"content":"<r>","rstrip":true,"special":true},
		"902":{"content":"<x>","special":true},"903":{"content":"<x>!","special":true},"904":{"content":"<y>","special":true},
		"905":{"content":"he","single_word":true,"special":true},"906":{"content":"<z","special":true},"907":{"content":"a<y>b","special":true},
		"908":{"content":"<n>"},"909":{"content":"<w>","special":true}}`
)

func splitBy(pattern string) string {
	quoted, _ := json.Marshal(pattern)
	return `"pre_tokenizer":{"type":"Sequence","pretokenizers":[{"type":"Split","pattern":{"Regex":` + string(quoted) +
		`},"behavior":"Isolated","invert":false},{"type":"ByteLevel","add_prefix_space":false,"trim_offsets":true,"use_regex":false}]}`
}

var smalls = []small{
	{name: "merges by rank", text: "the 123 aaa", want: "t|he| |12|3| |aa|a"},
	{name: "ignore_merges", model: `,"ignore_merges":true`, text: "the", want: "the"},
	{name: "unknown pattern", spec: splitBy(`h+|\d`), text: "the 12", want: "t|h|e| |1|2"},
	{name: "Mistral pattern", spec: splitBy(tekkenPattern), text: "the 12", want: "t|he| |1|2"},
	{name: "Kimi pattern", spec: splitBy(kimiPattern), text: "the 12", want: "t|he| |12"},
	{name: "fix_mistral_regex on few tokens", config: `{"fix_mistral_regex":true}`, other: `{}`, text: "12", want: "12"},
	{name: "GPT-2 class", spec: splitBy(`.`), config: `{"tokenizer_class":"GPT2TokenizerFast","add_prefix_space":true}`, text: "he<|endoftext|>", want: " he|<|endoftext|>"},
	{name: "class by model type", spec: splitBy(`.`), other: `{"model_type":"gpt2"}`, text: "he", want: "he"},
	{name: "Qwen class", config: `{"tokenizer_class":"Qwen2TokenizerFast","eos_token":"<r>",` + strips + `}`, text: "12<r> \u212a", want: "1|2|<r>| |K"},
	{name: "Qwen 3.5 class", config: `{"tokenizer_class":"Qwen2Tokenizer"}`, other: `{"model_type":"qwen3_5"}`, text: "12", want: "1|2"},
	{name: "Qwen distilled by DeepSeek", config: `{"tokenizer_class":"LlamaTokenizerFast"}`, other: `{"model_type":"qwen2"}`, text: "12", want: "1|2"},
	{name: "Llama class on bytes", config: `{"tokenizer_class":"LlamaTokenizerFast","legacy":true}`, text: "12 he", want: "12| he"},
	{name: "added token options", config: `{` + strips + `}`, text: "a <l> <r> a<x>!<x> he the<n>", want: "a|<l>| |<r>|a|<x>!|<x>| |he| |t|he|<n>"},
	{name: "named tokens", config: `{"pad_token":{"__type":"AddedToken","content":"<p>"},"image_token":"<i>","additional_special_tokens":["<a>"]}`, text: "<p><i><a>", want: "<p>|<i>|<a>"},
	{name: "Llama file", sentencePiece: true, spec: llamaRaw, text: " he▁heé", want: "  |he| he|\xc3|\xa9"},
	{name: "Llama class", sentencePiece: true, spec: llamaRaw, config: `{"tokenizer_class":"LlamaTokenizer",` + strips + `}`, text: "a<s>a", want: " |a|<s>|a"},
	{name: "legacy Llama", sentencePiece: true, spec: llamaRaw, config: `{"tokenizer_class":"LlamaTokenizerFast","legacy":true}`, text: " he<s>he", want: " he|<s>| he"},
	{name: "Llama without prefix", sentencePiece: true, spec: llamaRaw, config: `{"tokenizer_class":"LlamaTokenizer","add_prefix_space":false}`, text: "he", want: "he"},
	{name: "Phi-3", sentencePiece: true, spec: llamaRaw, config: `{"tokenizer_class":"LlamaTokenizer",` + strips + `}`, other: `{"model_type":"phi3"}`, text: "<r>\na", want: "<r>| |a"},
	{name: "Gemma class", sentencePiece: true, spec: llamaRaw, config: `{"tokenizer_class":"GemmaTokenizerFast"}`, text: "he<bos>  he", want: "he|<bos>|  |he"},
	{name: "Metaspace", sentencePiece: true, spec: `"pre_tokenizer":{"type":"Metaspace","replacement":"▁","prepend_scheme":"first","split":true}`, text: "he  he", want: " he| | he"},
}

func (s small) files() fstest.MapFS {
	vocab, space := map[string]int{}, "Ġ"
	add := func(tokens ...string) {
		for _, token := range tokens {
			if _, ok := vocab[token]; !ok {
				vocab[token] = len(vocab)
			}
		}
	}
	for b, r := range runeOfByte {
		if s.sentencePiece {
			add(fmt.Sprintf("<0x%02X>", b))
		} else {
			add(string(r))
		}
	}
	if s.sentencePiece {
		space, s.model = metaspace, s.model+`,"byte_fallback":true`
	}
	merges := []string{space + " " + space, "h e", space + " he", "t h", "1 2", "a a", "aa aa"}
	for _, merge := range merges {
		left, right, _ := strings.Cut(merge, " ")
		add(left, right, left+right)
	}
	add("the")
	vocabJSON, _ := json.Marshal(vocab, json.Deterministic(true))
	mergesJSON, _ := json.Marshal(merges)
	files := fstest.MapFS{specFile: {Data: fmt.Appendf(nil, "{\"added_tokens\":[],\n%s,\n\"model\":{\"type\":\"BPE\",\"vocab\":%s,\"merges\":%s%s}}\n",
		cmp.Or(s.spec, byteLevel), vocabJSON, mergesJSON, s.model)}}
	for name, text := range map[string]string{configFile: s.config, "config.json": s.other} {
		if text != "" {
			files[name] = &fstest.MapFile{Data: []byte(text)}
		}
	}
	return files
}

func (s small) load(tb testing.TB) *Tokenizer {
	tb.Helper()
	t, err := Load(s.files())
	if err != nil {
		tb.Fatalf("%s: %v", s.name, err)
	}
	return t
}

func TestSmallTokenizers(t *testing.T) {
	for _, s := range smalls {
		tok := s.load(t)
		if got := strings.Join(pieces(tok, tok.Append(nil, []byte(s.text))), "|"); got != s.want {
			t.Errorf("%s: got %q, want %q", s.name, got, s.want)
		}
	}
}

func TestFilesAsEditorsAndPythonSaveThem(t *testing.T) {
	files := small{config: `{"eos_token":"<e>","model_max_length":Infinity}`, other: `{"limit":[-Infinity,NaN],"model_type":"qwen2"}`}.files()
	for _, file := range files {
		file.Data = []byte("\ufeff" + strings.ReplaceAll(string(file.Data), "\n", "\r\n"))
	}
	tok, err := Load(files)
	if err != nil {
		t.Fatal(err)
	}
	if got := pieces(tok, tok.Append(nil, []byte("12<e>"))); !slices.Equal(got, []string{"1", "2", "<e>"}) {
		t.Errorf("got %q", got)
	}
}

func TestRefusals(t *testing.T) {
	whole := func(text string) fstest.MapFS { return fstest.MapFS{specFile: {Data: []byte(text)}} }
	for want, files := range map[string]fstest.MapFS{
		"does not exist":        {},
		"cut short":             whole(`{"model":{"vocab":{"a"`),
		"git lfs pull":          whole("version https://git-lfs.github.com/spec/v1\n"),
		"in UTF-8, at byte 0":   whole("\xff\xfe{\x00}\x00"),
		"not valid JSON":        whole("<html>"),
		`"Unigram"`:             whole(`{"model":{"type":"Unigram","vocab":[["a",0]]}}`),
		"not in the vocabulary": whole(`{` + byteLevel + `,"model":{"vocab":{"a":0},"merges":["a b"]}}`),
		"whole number":          whole(`{"model":{"vocab":{"a":4000000000}}}`),
		`"Lowercase"`:           small{spec: byteLevel + `,"normalizer":{"type":"Lowercase"}`}.files(),
		`"Whitespace"`:          small{spec: `"pre_tokenizer":{"type":"Whitespace"}`}.files(),
		"split pattern":         small{spec: splitBy(`(`)}.files(),
		"dropout":               small{model: `,"dropout":0.1`}.files(),
		`"T5Tokenizer"`:         small{config: `{"tokenizer_class":"T5Tokenizer"}`}.files(),
		"/legacy":               small{config: `{"legacy":"yes"}`}.files(),
	} {
		if _, err := Load(files); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "\n") {
			t.Errorf("got %v, want one line with %s", err, want)
		}
	}
}

func FuzzLoad(f *testing.F) {
	f.Add([]byte(`{`+byteLevel+`,"added_tokens":[{"content":"b"}],"model":{"vocab":{"a":0,"aa":1},"merges":[["a","a"]]}}`), []byte(`{`+strips+`}`))
	f.Add(smalls[14].files()[specFile].Data, []byte(`{"tokenizer_class":"LlamaTokenizer"}`))
	f.Fuzz(func(t *testing.T, spec, config []byte) {
		tok, err := Load(fstest.MapFS{specFile: {Data: spec}, configFile: {Data: config}})
		if err != nil {
			return
		}
		for _, id := range tok.Append(nil, []byte("aaa the <l> b 缓存\xff")) {
			if int(id) >= tok.VocabSize() {
				t.Errorf("id %d is outside the vocabulary", id)
			}
		}
	})
}
