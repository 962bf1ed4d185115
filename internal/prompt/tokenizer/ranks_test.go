package tokenizer

import (
	"encoding/base64"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// rankedFamilies have ranks and no merges. Those of gpt-oss stand in for Kimi's, which are only on the hub.
var rankedFamilies = []string{"tekken", "kimi"}

func loadFamily(tb testing.TB, name string) (*Tokenizer, error) {
	switch name {
	case "kimi":
		return LoadKimi(kimiFiles(standInRanks(tb)))
	case "tekken":
		t, err := LoadTekken(os.DirFS(testenv.Tokenizer(tb, name)))
		if err != nil {
			return nil, err
		}
		return t.Tokenizer, nil
	}
	return Load(os.DirFS(testenv.Tokenizer(tb, name)))
}

func standInRanks(tb testing.TB) (tokens []string) {
	gptOSS := family(tb, "gptoss")
	for id := range uint32(40_000) {
		tokens = append(tokens, string(gptOSS.vocab.token(id)))
	}
	return tokens
}

// withBytes puts a token for each byte before tokens.
func withBytes(tokens ...string) (all []string) {
	for b := range 256 {
		all = append(all, string([]byte{byte(b)}))
	}
	return append(all, tokens...)
}

func kimiFiles(tokens []string) fstest.MapFS {
	var ranks []byte
	for rank, token := range tokens {
		ranks = fmt.Appendf(ranks, "%s %d\n", base64.StdEncoding.EncodeToString([]byte(token)), rank)
	}
	n := len(tokens)
	return fstest.MapFS{kimiFile: {Data: ranks}, configFile: {Data: fmt.Appendf(nil, `{"tokenizer_class":"TikTokenTokenizer","bos_token":"[BOS]",
		"added_tokens_decoder":{"%d":{"content":"[BOS]","special":true},"%d":{"content":"<|im_end|>","special":true},"%d":{"content":"<think>"}}}`, n, n+2, n+22)}}
}

func tekkenFiles(tokens []string) fstest.MapFS {
	var entries []string
	for rank, token := range tokens {
		entries = append(entries, fmt.Sprintf(`{"rank":%d,"token_bytes":"%s","token_str":null}`, rank, base64.StdEncoding.EncodeToString([]byte(token))))
	}
	return fstest.MapFS{tekkenFile: {Data: fmt.Appendf(nil, `{"config":{"pattern":%q,"default_vocab_size":%d,"default_num_special_tokens":20,"version":"v13"},
		"special_tokens":[{"rank":0,"token_str":"<unk>"},{"rank":1,"token_str":"<s>"}],"vocab":[%s]}`, tekkenPattern, 20+len(tokens)-1, strings.Join(entries, ",\n"))}}
}

// rankedJobs are the parity jobs for the formats of this file, and for fix_mistral_regex.
func rankedJobs(t *testing.T) (jobs []parityJob) {
	add := func(name string, files fstest.MapFS, load func(fs.FS) (*Tokenizer, error), texts []string) {
		dir := t.TempDir()
		ours, err := load(files)
		if err == nil {
			err = os.CopyFS(dir, files)
		}
		if err != nil {
			t.Fatal(err)
		}
		jobs = append(jobs, parityJob{name, ours, dir, texts})
	}
	jobs = append(jobs, parityJob{"tekken", family(t, "tekken"), testenv.Tokenizer(t, "tekken"), mixedTexts(20, 320, []string{"<s>", "[INST]"})})

	texts := mixedTexts(21, 400, addedContents(family(t, "kimi")))
	for _, unit := range []string{"the", "缓存", " \x1c\n", "<|reserved_token_40001|>", "abc<think>"} {
		texts = append(texts, "a b"+strings.Repeat(unit, 2*KimiRunRunes/len([]rune(unit))+9))
	}
	add("kimi", kimiFiles(standInRanks(t)), LoadKimi, append(texts, "a[BOS]"+strings.Repeat("naïve people ", KimiSliceRunes/12)))

	// Ranks in any order make tokens that merging cannot reach, and tokens that rank before their parts.
	rng, tokens := rand.New(rand.NewPCG(8, 9)), []string{}
	word := func(letters int) (s string) {
		for range letters {
			s += []string{"a", "b", "漢"}[rng.IntN(3)]
		}
		return s
	}
	for texts = nil; len(tokens) < 60; texts = append(texts, word(3), word(9), strings.ReplaceAll(word(900), "漢", "")) {
		long := word(6)
		if token := long[rng.IntN(3):][:2+rng.IntN(3)]; !slices.Contains(tokens, token) {
			tokens = append(tokens, token)
		}
	}
	add("shuffled ranks", kimiFiles(withBytes(tokens...)), LoadKimi, texts)

	many, err := os.ReadFile(testenv.Installed(t, "tokenizers", "llama3", specFile))
	if err != nil {
		t.Fatal(err)
	}
	add("fix_mistral_regex", fstest.MapFS{
		specFile: {Data: many}, configFile: {Data: []byte(`{"fix_mistral_regex":true,"tokenizer_class":"TokenizersBackend"}`)},
		"config.json": {Data: []byte(`{"model_type":"mistral","transformers_version":"4.57.1"}`)},
	}, Load, mixedTexts(22, 60, nil))
	return jobs
}

func TestDamagedRanksAreRefused(t *testing.T) {
	tokens := withBytes("he", "the", "unused")
	for _, c := range []struct{ file, old, new, want string }{
		{kimiFile, "dW51c2Vk 258\n", "", "cut short"},
		{kimiFile, " 258\n", " 25", "line 259: another token has the rank 25"},
		{kimiFile, " 258\n", "", "line 259 is not"},
		{kimiFile, "aGU= 256\n", "", "no token has the rank 256"},
		{kimiFile, "aGU= ", "aGU ", "line 257: the token is not in base64"},
		{kimiFile, "aGU= ", "dGhl ", "the same token"},
		{kimiFile, "AA== ", "AAA= ", "no token for byte 0x00"},
		{kimiFile, "aGU= ", strings.Repeat("AA== 0\r", 10_000), "line feed"},
		{kimiFile, " 256", " -1", "rank is not from 0"},
		{kimiFile, "AA== 0", "version https://git-lfs.github.com/spec/v1", "git lfs pull"},
		{configFile, `"261"`, `"3"`, "does not follow the ranks"},
		{configFile, kimiClass, "LlamaTokenizer", "tokenizer_class"},
		{tekkenFile, "}]}", "", "cut short"},
		{tekkenFile, `"rank":256`, `"rank":257`, "entry 256 of vocab has the rank 257"},
		{tekkenFile, `"aGU="`, `"h e"`, "base64"},
		{tekkenFile, "278", "300", "config asks for 280"},
		{tekkenFile, `"v13"`, `"13"`, "config.version"},
		{tekkenFile, `"v13"`, "13", "/version"},
		{tekkenFile, `"special_tokens"`, `"others"`, "<s>"},
		{tekkenFile, "<unk>", "<s>", "repeated"},
		{tekkenFile, `"pattern"`, `"other"`, "pattern"},
	} {
		files := kimiFiles(tokens)
		files[tekkenFile] = tekkenFiles(tokens)[tekkenFile]
		files[c.file].Data = []byte(strings.Replace(string(files[c.file].Data), c.old, c.new, 1))
		_, err := LoadKimi(files)
		if c.file == tekkenFile {
			_, err = LoadTekken(files)
		}
		if err == nil || !strings.Contains(err.Error(), c.want) || !strings.Contains(err.Error(), c.file) {
			t.Errorf("%s with %q for %q: got %v, want %q", c.file, c.new, c.old, err, c.want)
		}
	}
}

func TestRanksAsEditorsSaveThem(t *testing.T) {
	tokens := withBytes("he", "the", "then")
	files := kimiFiles(tokens)
	files[tekkenFile] = tekkenFiles(tokens)[tekkenFile]
	for _, file := range files {
		file.Data = []byte("\ufeff" + strings.ReplaceAll(string(file.Data), "\n", " \r\n") + "\r\n")
	}
	kimi, err := LoadKimi(files)
	if err != nil {
		t.Fatal(err)
	}
	if got := kimi.Append(nil, []byte("then<think>the<|reserved_token_260|>")); !slices.Equal(got, []uint32{258, 281, 257, 260}) {
		t.Errorf("Kimi gives %v", got)
	}
	tekken, err := LoadTekken(files)
	if err != nil {
		t.Fatal(err)
	}
	if got := tekken.Append(nil, []byte("then<s>")); !slices.Equal(got, []uint32{277, 20 + 'n', 20 + '<', 20 + 's', 20 + '>'}) {
		t.Errorf("Tekken gives %v", got)
	}
}

// FuzzRanks checks that what loads gives back every text. The fuzzer adds to the tokens of the bytes.
func FuzzRanks(f *testing.F) {
	f.Add("aGU= 256\ndGhl 257\n", `,{"rank":256,"token_bytes":"aGU="}],"config":{"default_vocab_size":277},"special_tokens":[{"token_str":"<s>"}]}`)
	f.Fuzz(func(t *testing.T, lines, members string) {
		const text = "aaa the <s> b 缓存\xff"
		files := kimiFiles(withBytes("a", "b")) // Its config leaves room for two more.
		files[kimiFile].Data = append(kimiFiles(withBytes())[kimiFile].Data, lines...)
		files[tekkenFile] = tekkenFiles(withBytes())[tekkenFile]
		files[tekkenFile].Data = []byte(strings.TrimSuffix(string(files[tekkenFile].Data), "]}") + members)
		var loaded []*Tokenizer
		if kimi, err := LoadKimi(files); err == nil {
			loaded = append(loaded, kimi)
		}
		if tekken, err := LoadTekken(files); err == nil {
			loaded = append(loaded, tekken.Tokenizer)
		}
		for _, tok := range loaded {
			if got := tok.AppendText(nil, tok.Append(nil, []byte(text))); string(got) != text {
				t.Errorf("got %q", got)
			}
		}
	})
}
