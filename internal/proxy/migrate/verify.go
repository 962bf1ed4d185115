package migrate

import (
	"fmt"
	"slices"
	"strings"
	"unicode"

	"github.com/stoker-llm/stoker/internal/prompt"
)

// markerTokens is the most that a template may put round reasoning.
const markerTokens = 12

// A verifier checks, by their tokens, that a longer request shows the model its
// first prompt and then its own reply. Templates may trim a message, drop its
// reasoning, or open it otherwise than they open a reply.
type verifier struct {
	Origin
	chat      bool
	reasoning string
	before    []uint32 // The first prompt.

	// Set by check: the tokens that the prompt gained, and those of the reasoning among them.
	growth, reasoningTokens int
}

func (v *verifier) tokensWith(text string) (*prompt.Request, []uint32, error) {
	r, err := v.extended(text)
	if err != nil {
		return nil, nil, err
	}
	tokens, err := v.Tokens(r)
	if err != nil {
		return nil, nil, errTemplate
	}
	return r, tokens, nil
}

// surviving returns text, less the white space at its end if the template would trim that.
func (v *verifier) surviving(text string) (string, error) {
	trimmed := strings.TrimRightFunc(text, unicode.IsSpace)
	if trimmed == text || !v.chat {
		return text, nil
	}
	_, bare, err := v.tokensWith("a")
	if err != nil {
		return "", err
	}
	_, spaced, err := v.tokensWith("a\n")
	if slices.Equal(bare, spaced) {
		return trimmed, err
	}
	return text, err
}

// check returns the request that continues from text.
func (v *verifier) check(text string) (*prompt.Request, error) {
	r, after, err := v.tokensWith(text)
	if err != nil {
		return nil, err
	}
	v.growth = max(len(after)-len(v.before), 0)
	if !v.chat || text == "" {
		return r, nil
	}
	kept := v.before
	// The last token may join with what now follows it.
	if _, prefilled := v.prefill(); len(kept) > 0 && v.reasoning == "" && (prefilled || strings.IndexFunc(text, unicode.IsSpace) == 0) {
		kept = kept[:len(kept)-1]
	}
	if !hasPrefix(after, kept) {
		return nil, errTemplate
	}
	least, most := -1, 1
	if v.reasoning != "" {
		tokens, err := v.textTokens(v.reasoning)
		if err != nil {
			return nil, errTemplate
		}
		v.reasoningTokens = len(tokens)
		least, most = len(tokens)-2, len(tokens)+markerTokens
	}
	for _, form := range []string{text, strings.TrimLeftFunc(text, unicode.IsSpace)} {
		if tokens, err := v.textTokens(form); err == nil && v.growth-len(tokens) >= least && v.growth-len(tokens) <= most {
			return r, nil
		}
	}
	return nil, errTemplate
}

// textTokens returns the tokens of text in the middle of a prompt. Some
// tokenizers treat the start specially, so it goes after an anchor that it does not join.
func (v *verifier) textTokens(text string) ([]uint32, error) {
	tokenize := func(text string) ([]uint32, error) {
		body := fmt.Appendf(nil, `{"model":%s,"prompt":%s,"add_special_tokens":false}`, prompt.Quote(v.Request.Model), prompt.Quote(text))
		r, err := prompt.Parse(prompt.Completion, body)
		if err != nil {
			return nil, err
		}
		return v.Tokens(r)
	}
	for _, anchor := range []string{"0", "a\n"} {
		alone, err := tokenize(anchor)
		if err != nil {
			return nil, err
		}
		if both, err := tokenize(anchor + text); err == nil && hasPrefix(both, alone) {
			return both[len(alone):], nil
		}
	}
	return nil, errPrompt
}

func hasPrefix(tokens, prefix []uint32) bool {
	return len(tokens) >= len(prefix) && slices.Equal(tokens[:len(prefix)], prefix)
}
