package builtin

import (
	_ "embed"
	"encoding/json"
	"io/fs"
	"strings"
	"testing/fstest"
)

//go:embed chat_template.jinja
var chatTemplate []byte

// Files returns Model as a Hugging Face folder: a byte-level BPE tokenizer with
// a token for each of Words and each chat role, and a ChatML template that
// with enable_thinking shows reasoning as Qwen3's does.
func Files() fs.FS {
	type object = map[string]any
	vocab := map[string]int{}
	for b := range 256 {
		vocab[string(byteRune(byte(b)))] = b
	}
	// Each word is built from the left. Words after a space merge first, so
	// that a role's letters inside one of them cannot break it up.
	var merges [][2]string
	learn := func(token, letters string) {
		for _, letter := range letters {
			longer := token + string(letter)
			if _, known := vocab[longer]; !known {
				vocab[longer] = len(vocab)
				merges = append(merges, [2]string{token, string(letter)})
			}
			token = longer
		}
	}
	for _, word := range Words {
		learn(string(byteRune(' ')), word)
	}
	for _, role := range []string{"system", "user", "assistant", "tool"} {
		learn(role[:1], role[1:])
	}
	var added []object
	for i, content := range []string{"<|endoftext|>", "<|im_start|>", "<|im_end|>", "<tool_call>", "</tool_call>", "<think>", "</think>"} {
		added = append(added, object{
			"id": len(vocab) + i, "content": content, "special": !strings.Contains(content, "think"),
			"normalized": false, "single_word": false, "lstrip": false, "rstrip": false,
		})
	}
	byteLevel := object{"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": true}
	spec, _ := json.Marshal(object{ // Strings, numbers and booleans always encode.
		"version": "1.0", "added_tokens": added, "pre_tokenizer": byteLevel, "decoder": byteLevel,
		"model": object{"type": "BPE", "vocab": vocab, "merges": merges},
	})
	return fstest.MapFS{
		"tokenizer.json":        {Data: spec},
		"tokenizer_config.json": {Data: []byte(`{"tokenizer_class":"PreTrainedTokenizerFast","eos_token":"<|im_end|>"}`)},
		"chat_template.jinja":   {Data: chatTemplate},
	}
}

// byteRune returns the visible character that stands for b in a byte-level vocabulary.
func byteRune(b byte) rune {
	switch r := rune(b); {
	case b <= ' ':
		return 0x100 + r
	case 0x7f <= b && b <= 0xa0:
		return 0x121 + r - 0x7f
	case b == 0xad:
		return 0x143
	default:
		return r
	}
}
