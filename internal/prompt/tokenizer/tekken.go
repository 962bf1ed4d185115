package tokenizer

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io/fs"
	"strconv"
	"strings"
)

const tekkenFile = "tekken.json"

// A Tekken is Mistral's tokenizer as the mistral-common library runs it. It never finds a special token in a text.
type Tekken struct {
	*Tokenizer
	// Version says how its chats are written: 13 for "v13".
	Version int
	// Special holds the id of each special token that has a name.
	Special map[string]uint32
	// Settings is the JSON of model_settings_builder, which says what a prompt states of its request.
	Settings string
}

// A tekkenSpec is the content of tekken.json.
type tekkenSpec struct {
	config struct {
		Pattern  string `json:"pattern"`
		Size     int    `json:"default_vocab_size"` // with the special tokens, whose ids come first
		Specials int    `json:"default_num_special_tokens"`
		Version  string `json:"version"`
	}
	ranked   vocab
	specials []tekkenToken
	settings jsontext.Value
}

type tekkenToken struct {
	Rank  int    `json:"rank"`
	Bytes string `json:"token_bytes"`
	Name  string `json:"token_str"`
}

// oldTekkenSpecials are the special tokens of a file up to v7 that lists none.
const oldTekkenSpecials = `<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS]
	[IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]`

// LoadTekken reads tekken.json.
func LoadTekken(files fs.FS) (*Tekken, error) {
	file, err := files.Open(tekkenFile)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	var s tekkenSpec
	if err := readJSON(tekkenFile, asText(file), s.read); err != nil {
		return nil, err
	}
	t, err := s.build()
	if err != nil {
		return nil, fmt.Errorf("%s: %w", tekkenFile, err)
	}
	return t, nil
}

func (s *tekkenSpec) read(dec *jsontext.Decoder) error {
	return readObject(dec, func(name []byte) error {
		switch string(name) {
		case "config":
			return json.UnmarshalDecode(dec, &s.config)
		case "special_tokens":
			return json.UnmarshalDecode(dec, &s.specials)
		case "model_settings_builder":
			return json.UnmarshalDecode(dec, &s.settings)
		case "vocab":
			return readArray(dec, func() error { return s.readToken(dec) })
		}
		return dec.SkipValue()
	})
}

func (s *tekkenSpec) readToken(dec *jsontext.Decoder) error {
	var token tekkenToken
	if err := json.UnmarshalDecode(dec, &token); err != nil {
		return err
	}
	if token.Rank != s.ranked.count {
		return fmt.Errorf("entry %d of vocab has the rank %d", s.ranked.count, token.Rank)
	}
	if err := s.ranked.addRanked(token.Rank, []byte(token.Bytes)); err != nil {
		return fmt.Errorf("entry %d of vocab: %w", token.Rank, err)
	}
	return nil
}

func (s *tekkenSpec) build() (*Tekken, error) {
	c := s.config
	digits, ok := strings.CutPrefix(c.Version, "v")
	version, err := strconv.Atoi(digits)
	switch {
	case !ok || err != nil:
		return nil, errors.New(`config.version is not of the form "v13"`)
	case c.Pattern == "":
		return nil, errors.New("there is no config.pattern")
	case c.Specials <= 0 || c.Size <= c.Specials || c.Size >= idMask:
		return nil, fmt.Errorf("config.default_num_special_tokens and default_vocab_size do not rise from 1 to at most %d", idMask-1)
	case c.Size-c.Specials > s.ranked.count:
		return nil, fmt.Errorf("vocab has %d tokens, and config asks for %d", s.ranked.count, c.Size-c.Specials)
	}
	s.ranked.count = c.Size - c.Specials // The file has more than the model uses.
	s.ranked.tokens = s.ranked.tokens[:s.ranked.count]
	spec, err := rankedSpec(&s.ranked, c.Specials, c.Pattern)
	if err != nil {
		return nil, err
	}
	t := &Tekken{Version: version, Settings: string(s.settings)}
	t.Special, err = s.nameSpecials(version)
	if err != nil {
		return nil, err
	}
	t.Tokenizer, err = build(spec)
	if err != nil {
		return nil, err
	}
	names := make([]addedToken, c.Specials)
	for id := range names {
		names[id] = addedToken{Content: fmt.Sprintf("<SPECIAL_%d>", id), id: uint32(id)}
	}
	for name, id := range t.Special {
		names[id].Content = name
	}
	t.vocab.setAdded(names)
	t.before = []uint32{t.Special["<s>"]}
	return t, nil
}

func (s *tekkenSpec) nameSpecials(version int) (map[string]uint32, error) {
	if s.specials == nil && version <= 7 {
		for rank, name := range strings.Fields(oldTekkenSpecials) {
			s.specials = append(s.specials, tekkenToken{Rank: rank, Name: name})
		}
	}
	ids := map[string]uint32{}
	for _, token := range s.specials {
		if _, repeated := ids[token.Name]; repeated || token.Rank < 0 || token.Rank >= s.config.Specials {
			return nil, fmt.Errorf("the special token %.40q is repeated, or its rank is not below default_num_special_tokens", token.Name)
		}
		ids[token.Name] = uint32(token.Rank)
	}
	if _, ok := ids["<s>"]; !ok {
		return nil, errors.New(`special_tokens does not list "<s>"`)
	}
	return ids, nil
}
