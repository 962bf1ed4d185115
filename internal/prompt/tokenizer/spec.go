package tokenizer

import (
	"bufio"
	"bytes"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"strconv"
)

const (
	specFile = "tokenizer.json"
	// maxFileBytes is about eight times the largest tokenizer.json in use.
	maxFileBytes = 256 << 20
)

// A spec is the content of tokenizer.json.
type spec struct {
	normalizer, preTokenizer, postProcessor *step
	added                                   []addedToken
	numbered                                bool // the added tokens have their ids already
	model                                   modelOptions
	vocab                                   *vocab
	merges                                  *mergeList
}

type modelOptions struct {
	Type         string  `json:"type"`
	Dropout      float64 `json:"dropout"`
	UnkToken     string  `json:"unk_token"`
	Prefix       string  `json:"continuing_subword_prefix"`
	Suffix       string  `json:"end_of_word_suffix"`
	FuseUnk      bool    `json:"fuse_unk"`
	ByteFallback bool    `json:"byte_fallback"`
	IgnoreMerges bool    `json:"ignore_merges"`
}

// A mergeList holds the two tokens of each merge, all end to end.
type mergeList struct {
	text []byte
	ends [][2]uint32
}

// asText bounds a file, and drops the byte-order mark that an editor may have put before its UTF-8.
func asText(file io.Reader) io.Reader {
	const mark = "\ufeff"
	text := bufio.NewReader(io.LimitReader(file, maxFileBytes))
	if start, _ := text.Peek(len(mark)); string(start) == mark {
		_, _ = text.Discard(len(mark)) // They are in the buffer.
	}
	return text
}

// readJSON hands read a decoder for the text of a file. Its error is one line that names the file.
func readJSON(name string, text io.Reader, read func(*jsontext.Decoder) error) error {
	dec := jsontext.NewDecoder(text, jsontext.AllowDuplicateNames(true))
	err := read(dec)
	var syntax *jsontext.SyntacticError
	var semantic *json.SemanticError
	switch {
	case err == nil:
		if _, err := dec.ReadToken(); !errors.Is(err, io.EOF) {
			return fmt.Errorf("%s: there is more text after the JSON object", name)
		}
		return nil
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return fmt.Errorf("%s is empty, cut short or larger than %d MiB", name, maxFileBytes>>20)
	case bytes.HasPrefix(dec.UnreadBuffer(), []byte("version https://git-lfs")):
		return fmt.Errorf("%s is a Git LFS pointer: run git lfs pull", name)
	case errors.As(err, &syntax):
		return fmt.Errorf("%s is not valid JSON in UTF-8, at byte %d: %w", name, syntax.ByteOffset, syntax.Err)
	case errors.As(err, &semantic):
		return fmt.Errorf("%s: the value at %.80q has the wrong type", name, semantic.JSONPointer)
	}
	return fmt.Errorf("%s: %w", name, err)
}

// readSpec streams tokenizer.json, making no string for a token or a merge.
func readSpec(files fs.FS) (*spec, error) {
	s := &spec{vocab: &vocab{}, merges: &mergeList{}}
	file, err := files.Open(specFile)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	err = readJSON(specFile, asText(file), func(dec *jsontext.Decoder) error {
		err := readObject(dec, func(name []byte) error {
			switch string(name) {
			case "normalizer":
				return json.UnmarshalDecode(dec, &s.normalizer)
			case "pre_tokenizer":
				return json.UnmarshalDecode(dec, &s.preTokenizer)
			case "post_processor":
				return json.UnmarshalDecode(dec, &s.postProcessor)
			case "added_tokens":
				var tokens []tokenJSON
				err := json.UnmarshalDecode(dec, &tokens)
				for _, token := range tokens {
					s.added = append(s.added, token.added())
				}
				return err
			case "model":
				return s.readModel(dec)
			}
			return dec.SkipValue()
		})
		if err == nil && s.vocab.count == 0 {
			return errors.New("there is no vocabulary in model.vocab")
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	s.vocab.reindex(func(uint32) bool { return true })
	return s, nil
}

func (s *spec) readModel(dec *jsontext.Decoder) error {
	options, hasMerges := map[string]jsontext.Value{}, false
	err := readObject(dec, func(name []byte) error {
		switch name := string(name); {
		case name == "vocab" && dec.PeekKind() == '{':
			return s.vocab.read(dec)
		case name == "vocab":
			return dec.SkipValue()
		case name == "merges":
			hasMerges = true
			return s.merges.read(dec)
		default:
			value, err := dec.ReadValue()
			options[name] = value.Clone()
			return err
		}
	})
	if err != nil {
		return err
	}
	if err := convert(options, &s.model); err != nil {
		return err
	}
	if s.model.Type != "" && s.model.Type != "BPE" {
		return fmt.Errorf("model type %.40q is not supported, only BPE", s.model.Type)
	}
	if !hasMerges {
		return errors.New("a model without merges is not supported, only BPE")
	}
	return nil
}

// convert decodes members that were set aside into a struct.
func convert(members map[string]jsontext.Value, out any) error {
	data, err := json.Marshal(members, jsontext.AllowDuplicateNames(true))
	if err != nil {
		return err
	}
	return json.Unmarshal(data, out, jsontext.AllowDuplicateNames(true))
}

func (v *vocab) read(dec *jsontext.Decoder) error {
	return readObject(dec, func(token []byte) error {
		value, err := dec.ReadValue()
		if err != nil {
			return err
		}
		id, err := strconv.Atoi(string(value))
		if err != nil || id < 0 || id >= idMask {
			return fmt.Errorf("the id of token %.40q is not a whole number below %d", token, idMask)
		}
		if id < v.size() && len(v.token(uint32(id))) > 0 {
			return fmt.Errorf("two tokens have the id %d", id)
		}
		v.set(uint32(id), token)
		v.count++
		return nil
	})
}

// read takes each merge in either form: "a b" or ["a", "b"].
func (m *mergeList) read(dec *jsontext.Decoder) error {
	return readArray(dec, func() (err error) {
		start, middle, parts := len(m.text), 0, 0
		if dec.PeekKind() == '[' {
			err = readArray(dec, func() (err error) {
				middle = len(m.text)
				parts++
				m.text, err = appendString(m.text, dec)
				return err
			})
		} else {
			m.text, err = appendString(m.text, dec)
			if parts = bytes.Count(m.text[start:], []byte(" ")) + 1; err == nil && parts == 2 {
				middle = start + bytes.IndexByte(m.text[start:], ' ')
				m.text = append(m.text[:middle], m.text[middle+1:]...)
			}
		}
		switch {
		case err != nil:
			return err
		case parts != 2:
			return fmt.Errorf("merge %d does not have two tokens", len(m.ends)+1)
		case len(m.ends) == noRank:
			return fmt.Errorf("there are more than %d merges", noRank)
		}
		m.ends = append(m.ends, [2]uint32{uint32(middle), uint32(len(m.text))})
		return nil
	})
}

// readObject calls member, which must read the value, with each name.
func readObject(dec *jsontext.Decoder, member func(name []byte) error) error {
	var name []byte
	return readGroup(dec, '{', '}', "an object", func() (err error) {
		if name, err = appendString(name[:0], dec); err != nil {
			return err
		}
		return member(name)
	})
}

func readArray(dec *jsontext.Decoder, element func() error) error {
	return readGroup(dec, '[', ']', "an array", element)
}

func readGroup(dec *jsontext.Decoder, opening, closing jsontext.Kind, what string, item func() error) error {
	token, err := dec.ReadToken()
	if err != nil {
		return err
	}
	if token.Kind() != opening {
		return fmt.Errorf("expected %s at byte %d", what, dec.InputOffset())
	}
	for dec.PeekKind() != closing {
		if err := item(); err != nil {
			return err
		}
	}
	_, err = dec.ReadToken()
	return err
}

func appendString(dst []byte, dec *jsontext.Decoder) ([]byte, error) {
	value, err := dec.ReadValue()
	switch {
	case err != nil:
		return dst, err
	case value.Kind() != '"':
		return dst, fmt.Errorf("expected a string at byte %d", dec.InputOffset())
	case bytes.IndexByte(value, '\\') < 0:
		return append(dst, value[1:len(value)-1]...), nil
	}
	return jsontext.AppendUnquote(dst, value)
}
