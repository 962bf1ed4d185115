package tokenizer

import (
	"errors"
	"fmt"
	"slices"
)

// maxSplitters bounds the stages of a pre-tokenizer.
const maxSplitters = 16

// A step is a normalizer, a pre-tokenizer or a post-processor in tokenizer.json.
type step struct {
	Type string `json:"type"`

	Normalizers   []*step `json:"normalizers"`
	PreTokenizers []*step `json:"pretokenizers"`
	Processors    []*step `json:"processors"`

	Pattern          stepPattern `json:"pattern"`
	Content          string      `json:"content"`
	Prepend          string      `json:"prepend"`
	Behavior         string      `json:"behavior"`
	Invert           bool        `json:"invert"`
	AddPrefixSpace   *bool       `json:"add_prefix_space"`
	UseRegex         *bool       `json:"use_regex"`
	IndividualDigits bool        `json:"individual_digits"`
	Replacement      string      `json:"replacement"`
	PrependScheme    string      `json:"prepend_scheme"`
	Split            *bool       `json:"split"`

	Single []struct {
		SpecialToken *struct {
			ID string `json:"id"`
		}
	} `json:"single"`
	SpecialTokens map[string]struct {
		IDs []uint32 `json:"ids"`
	} `json:"special_tokens"`
}

type stepPattern struct{ String, Regex string }

// flatten lists the steps of nested sequences in order.
func (s *step) flatten() (steps []*step) {
	if s == nil {
		return nil
	}
	if s.Type != "Sequence" {
		return []*step{s}
	}
	for _, inner := range slices.Concat(s.Normalizers, s.PreTokenizers, s.Processors) {
		steps = append(steps, inner.flatten()...)
	}
	return steps
}

func (s *step) hasByteLevel() bool {
	return slices.ContainsFunc(s.flatten(), func(s *step) bool { return s.Type == "ByteLevel" })
}

// unlessFalse reads an option that is on by default.
func unlessFalse(option *bool) bool { return option == nil || *option }

// When a space is put before text that does not start with one.
const (
	prefixNever  = "never"
	prefixFirst  = "first" // only at the start of the prompt
	prefixAlways = "always"
)

// A pipeline says how text becomes words.
type pipeline struct {
	normalizers []normalizer
	byteLevel   bool // the vocabulary spells bytes; otherwise it is SentencePiece style
	metaspace   bool // the pre-tokenizer makes spaces and U+2581 the same
	prefix      string
	splitters   []splitter // each splits the pieces of the one before
}

func newPipeline(s *spec) (pipeline, error) {
	loadUnicode()
	p := pipeline{byteLevel: s.preTokenizer.hasByteLevel()}
	replaced, err := p.addNormalizers(s.normalizer.flatten())
	if err != nil {
		return p, err
	}
	if p.byteLevel {
		err = p.addByteLevel(s.preTokenizer.flatten())
	} else {
		err = p.addSentencePiece(s.preTokenizer.flatten(), replaced)
	}
	switch {
	case err != nil:
		return p, err
	case s.model.Dropout != 0:
		return p, errors.New("BPE dropout is not supported")
	case s.model.Prefix != "" || s.model.Suffix != "":
		return p, errors.New("BPE with a subword prefix or an end-of-word suffix is not supported")
	case !p.byteLevel && (!s.model.ByteFallback || !replaced && !p.metaspace):
		return p, errors.New("BPE that is neither byte-level nor SentencePiece style with byte_fallback is not supported")
	case !p.byteLevel && s.model.IgnoreMerges:
		return p, errors.New("ignore_merges is supported only for byte-level BPE")
	case len(p.splitters) > maxSplitters:
		return p, fmt.Errorf("more than %d pre-tokenizers are not supported", maxSplitters)
	}
	return p, nil
}

// addNormalizers reports whether they replace spaces by U+2581.
func (p *pipeline) addNormalizers(steps []*step) (replaced bool, err error) {
	prepended := false
	for _, s := range steps {
		switch {
		case s.Type == "NFC":
			p.normalizers = append(p.normalizers, composeNFC)
		case s.Type == "Prepend" && s.Prepend == metaspace && !p.byteLevel:
			p.normalizers, prepended = append(p.normalizers, prependMetaspace), true
		case s.Type == "Replace" && s.Pattern.String == " " && s.Content == metaspace && !p.byteLevel:
			p.normalizers, replaced, prepended = append(p.normalizers, metaspaceToSpace), true, false
		default:
			return false, fmt.Errorf("this use of the normalizer %.40q is not supported", s.Type)
		}
	}
	if replaced && prepended {
		p.normalizers = append(p.normalizers, metaspaceToSpace)
	}
	return replaced, nil
}

func (p *pipeline) addByteLevel(steps []*step) error {
	var patterns []string
	for i, s := range steps {
		var pattern string
		switch {
		case s.Type == "Split" && s.Pattern.Regex != "" && s.Behavior == "Isolated":
			pattern = s.Pattern.Regex
		case s.Type == "Split" && s.Behavior == "Removed" && s.Invert && slices.Contains(gaplessPatterns, s.Pattern.Regex):
			pattern = s.Pattern.Regex
		case s.Type == "Digits" && s.IndividualDigits:
			pattern = digitPattern
		case s.Type == "Digits":
			pattern = digitsPattern
		case s.Type == "ByteLevel" && i == len(steps)-1 && (i == 0 || !unlessFalse(s.AddPrefixSpace)):
			if unlessFalse(s.AddPrefixSpace) {
				p.prefix = prefixAlways
			}
			if !unlessFalse(s.UseRegex) {
				continue
			}
			pattern = gpt2Pattern
		default:
			return unsupportedPreTokenizer(s)
		}
		split, ok := knownPatterns[pattern]
		if !ok {
			var err error
			if split, err = splitByRegexp(pattern); err != nil {
				return err
			}
		}
		p.splitters, patterns = append(p.splitters, split), append(patterns, pattern)
	}
	if slices.Equal(patterns, deepSeekStages) {
		p.splitters = []splitter{splitDeepSeek}
	}
	if len(p.splitters) == 0 {
		p.splitters = []splitter{each(wholeEnd)}
	}
	return nil
}

// gaplessPatterns match every character, so keeping only their matches drops nothing.
var gaplessPatterns = []string{gpt2Pattern, llama3Pattern, qwen2Pattern, qwen35Pattern, gptOSSPattern, tekkenPattern, kimiPattern}

func (p *pipeline) addSentencePiece(steps []*step, replaced bool) error {
	for _, s := range steps {
		switch {
		case s.Type == "Split" && s.Pattern.String == " " && !s.Invert && replaced:
			// No space is left to split at.
		case s.Type == "Metaspace" && s.Replacement == metaspace && !p.metaspace && !replaced:
			p.metaspace, p.prefix = true, s.PrependScheme
			if !unlessFalse(s.AddPrefixSpace) {
				p.prefix = prefixNever
			} else if p.prefix == "" {
				p.prefix = prefixAlways
			}
			if !slices.Contains([]string{prefixNever, prefixFirst, prefixAlways}, p.prefix) {
				return fmt.Errorf("prepend_scheme %.40q is not supported", p.prefix)
			}
			if unlessFalse(s.Split) {
				p.splitters = []splitter{each(metaspaceEnd)}
			}
		default:
			return unsupportedPreTokenizer(s)
		}
	}
	return nil
}

func unsupportedPreTokenizer(s *step) error {
	return fmt.Errorf("this use of the pre-tokenizer %.40q is not supported", s.Type)
}

// specials returns the ids that a post-processor puts round a text.
func (s *step) specials() (before, after []uint32, err error) {
	templates := 0
	for _, s := range s.flatten() {
		if s.Type == "ByteLevel" {
			continue
		}
		if templates++; s.Type != "TemplateProcessing" || templates > 1 {
			return nil, nil, fmt.Errorf("this use of the post-processor %.40q is not supported", s.Type)
		}
		texts, side := 0, &before
		for _, item := range s.Single {
			if item.SpecialToken == nil {
				texts, side = texts+1, &after
				continue
			}
			token, ok := s.SpecialTokens[item.SpecialToken.ID]
			if !ok {
				return nil, nil, fmt.Errorf("the post-processor has no id for %.40q", item.SpecialToken.ID)
			}
			*side = append(*side, token.IDs...)
		}
		if texts != 1 {
			return nil, nil, errors.New("the post-processor's template must hold the text once")
		}
	}
	return slices.Clip(before), slices.Clip(after), nil
}
