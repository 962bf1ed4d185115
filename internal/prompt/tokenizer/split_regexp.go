package tokenizer

import (
	"fmt"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/dlclark/regexp2/v2"
)

// A pattern gets regexpTime, plus regexpTimePerByte, to split a text. That is
// about a hundred times what a sound pattern needs.
const (
	regexpTime        = time.Second
	regexpTimePerByte = 20 * time.Microsecond
)

// splitByRegexp is the splitter for a pattern that has no hand-written one. If
// its time runs out the rest of the text is one word, whose ids may be wrong.
func splitByRegexp(pattern string) (splitter, error) {
	// The tokenizers library reads && as an intersection of classes, and regexp2 as two ampersands.
	re, err := regexp2.Compile(pattern, regexp2.Multiline)
	if err != nil || strings.Contains(pattern, "&&") {
		return nil, fmt.Errorf("the split pattern %.80q is not supported", pattern)
	}
	re.MatchTimeout = regexpTime
	return func(ends []int, text []byte, at int) []int {
		deadline := time.Now().Add(regexpTime + regexpTimePerByte*time.Duration(len(text)-at))
		runes := 0
		cutAt := func(index int) {
			if index == runes {
				return
			}
			for ; runes < index; runes++ {
				_, size := utf8.DecodeRune(text[at:])
				at += size
			}
			ends = append(ends, at)
		}
		input := []rune(string(text[at:]))
		match, err := re.FindRunesMatch(input)
		for err == nil && match != nil && time.Now().Before(deadline) {
			cutAt(match.RuneIndex)
			cutAt(match.RuneIndex + match.RuneLength)
			match, err = re.FindNextMatch(match)
		}
		cutAt(len(input))
		return ends
	}, nil
}
