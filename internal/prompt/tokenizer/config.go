package tokenizer

import (
	"bytes"
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"regexp"
	"slices"
	"strings"
)

const configFile = "tokenizer_config.json"

// A config is the content of tokenizer_config.json.
type config struct {
	Class              string            `json:"tokenizer_class"`
	AddPrefixSpace     *bool             `json:"add_prefix_space"`
	Legacy             bool              `json:"legacy"`
	SplitSpecialTokens bool              `json:"split_special_tokens"`
	FixMistralRegex    bool              `json:"fix_mistral_regex"`
	Added              map[int]tokenJSON `json:"added_tokens_decoder"`
	// rest holds the other members, among them those that name special tokens.
	rest members
}

// members holds a JSON object in the order of the file, which decides the ids of new tokens.
type members []member

type member struct {
	name  string
	value jsontext.Value
}

func (m *members) UnmarshalJSONFrom(dec *jsontext.Decoder) error {
	return readObject(dec, func(name []byte) error {
		value, err := dec.ReadValue()
		*m = append(*m, member{string(name), value.Clone()})
		return err
	})
}

// get returns the last value of a name, or nil.
func (m members) get(name string) jsontext.Value {
	for _, member := range slices.Backward(m) {
		if member.name == name {
			return member.value
		}
	}
	return nil
}

// A tokenJSON is an added token as any of the files write it.
type tokenJSON struct {
	Content    string `json:"content"`
	SingleWord bool   `json:"single_word"`
	LStrip     bool   `json:"lstrip"`
	RStrip     bool   `json:"rstrip"`
	Normalized *bool  `json:"normalized"`
	Special    bool   `json:"special"`
}

func (t tokenJSON) added() addedToken {
	normalized := !t.Special
	if t.Normalized != nil {
		normalized = *t.Normalized
	}
	return addedToken{Content: t.Content, SingleWord: t.SingleWord, LStrip: t.LStrip, RStrip: t.RStrip, Normalized: normalized}
}

// pythonNumber matches the numbers that Python writes and JSON lacks, and also strings, so as to step over them.
var pythonNumber = regexp.MustCompile(`"(?:[^"\\]|\\.)*"|-?Infinity|NaN`)

// readOptional decodes a file into each of outs, if the file exists.
func readOptional(files fs.FS, name string, outs ...any) error {
	file, err := files.Open(name)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer file.Close()
	text, err := io.ReadAll(asText(file))
	if err != nil {
		return err
	}
	if !jsontext.Value(text).IsValid() {
		text = pythonNumber.ReplaceAllFunc(text, func(match []byte) []byte {
			if match[0] == '"' {
				return match
			}
			return []byte("null")
		})
	}
	for _, out := range outs {
		if err := readJSON(name, bytes.NewReader(text), func(dec *jsontext.Decoder) error { return json.UnmarshalDecode(dec, out) }); err != nil {
			return err
		}
	}
	return nil
}

// applyConfig changes s as transformers does when it loads the files round tokenizer.json.
func applyConfig(s *spec, files fs.FS) error {
	var c config
	if err := readOptional(files, configFile, &c, &c.rest); err != nil {
		return err
	}
	if c.SplitSpecialTokens {
		return fmt.Errorf("%s: split_special_tokens is not supported", configFile)
	}
	var model *modelConfig
	if err := readOptional(files, "config.json", &model); err != nil {
		return err
	}
	class, err := chooseClass(&c, s, cmp.Or(model, &modelConfig{}))
	if err != nil {
		return err
	}
	listed, err := c.listedTokens(s, files)
	if err != nil {
		return err
	}
	if class.rebuild != nil {
		s.normalizer, s.added, s.model = nil, nil, modelOptions{}
		class.rebuild(s, &c)
	}
	if c.FixMistralRegex && model.hasOldMistralPattern(s) {
		s.fixMistralPattern()
	}
	s.added = append(s.added, listed...)
	for _, token := range c.specialTokens(class.defaults) {
		if class.resetsSpecials {
			s.added = append(s.added, addedToken{Content: token.Content})
		} else if !slices.ContainsFunc(s.added, func(t addedToken) bool { return t.Content == token.Content }) {
			s.added = append(s.added, token)
		}
	}
	return nil
}

// listedTokens returns added_tokens_decoder. Where there is none it turns to
// tokenizer.json and the two older files, which may also name special tokens.
func (c *config) listedTokens(s *spec, files fs.FS) (tokens []addedToken, err error) {
	if c.Added != nil {
		for _, id := range slices.Sorted(maps.Keys(c.Added)) {
			tokens = append(tokens, c.Added[id].added())
		}
		return tokens, nil
	}
	var ids map[string]int
	if err := cmp.Or(readOptional(files, "special_tokens_map.json", &c.rest), readOptional(files, "added_tokens.json", &ids)); err != nil {
		return nil, err
	}
	for _, token := range s.added {
		delete(ids, token.Content)
	}
	tokens = slices.Clone(s.added)
	specials := c.specialTokens(nil)
	for _, content := range slices.SortedFunc(maps.Keys(ids), func(a, b string) int { return cmp.Or(ids[a]-ids[b], cmp.Compare(a, b)) }) {
		special := slices.ContainsFunc(specials, func(t addedToken) bool { return t.Content == content })
		tokens = append(tokens, addedToken{Content: content, Normalized: !special})
	}
	return tokens, nil
}

var standardTokenNames = []string{"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"}

// specialTokens returns the tokens that the config names, in the order in which transformers adds them.
func (c *config) specialTokens(defaults map[string]string) (tokens []addedToken) {
	add := func(value jsontext.Value) {
		token := tokenJSON{Special: true}
		if json.Unmarshal(value, &token.Content) == nil || json.Unmarshal(value, &token) == nil {
			tokens = append(tokens, token.added())
		}
	}
	for _, name := range standardTokenNames {
		if value := c.rest.get(name); value != nil {
			add(value)
		} else {
			tokens = append(tokens, addedToken{Content: defaults[name]})
		}
	}
	for _, m := range c.rest {
		if strings.HasSuffix(m.name, "_token") && !slices.Contains(standardTokenNames, m.name) {
			add(m.value)
		}
	}
	// Each of these is a list or an object, and the second counts only if the first is empty.
	for _, name := range []string{"extra_special_tokens", "additional_special_tokens"} {
		var list []jsontext.Value
		var object members
		if value := c.rest.get(name); json.Unmarshal(value, &list) != nil && json.Unmarshal(value, &object) == nil {
			for _, m := range object {
				list = append(list, m.value)
			}
		}
		for _, value := range list {
			add(value)
		}
		if len(list) > 0 {
			break
		}
	}
	return tokens
}
