package tokenizer

import (
	"bytes"
	"slices"
	"unicode/utf8"
)

// A splitter appends the ends of the next pieces of text, from at on: at least one piece, and usually no more than a batch.
type splitter func(ends []int, text []byte, at int) []int

// The patterns that have hand-written splitters.
const (
	contractions = `(?i:'s|'t|'re|'ve|'m|'ll|'d)`
	spaces       = `\s*[\r\n]+|\s+(?!\S)|\s+`
	lowerWord    = `[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+`
	upperWord    = `[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*`

	gpt2Pattern   = `'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+`
	llama3Pattern = contractions + `|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|` + spaces
	qwen2Pattern  = contractions + `|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|` + spaces
	qwen35Pattern = contractions + `|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|` + spaces
	gptOSSPattern = lowerWord + contractions + `?|` + upperWord + contractions + `?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|` + spaces
	tekkenPattern = lowerWord + `|` + upperWord + `|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|` + spaces

	kimiUpper   = `[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]`
	kimiLower   = `[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]`
	kimiPattern = `[\p{Han}]+|[^\r\n\p{L}\p{N}]?` + kimiUpper + `*` + kimiLower + `+` + contractions + `?|[^\r\n\p{L}\p{N}]?` +
		kimiUpper + `+` + kimiLower + `*` + contractions + `?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|` + spaces

	digitPattern    = `\p{N}`
	digitsPattern   = `\p{N}+`
	triplePattern   = `\p{N}{1,3}`
	cjkPattern      = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
	deepSeekPattern = "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+" +
		"| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+"
)

var knownPatterns = map[string]splitter{
	gpt2Pattern:     each(gpt2End),
	llama3Pattern:   blockStyle{kin: llamaKin, letters: letter, digits: 3}.split,
	qwen2Pattern:    blockStyle{kin: llamaKin, letters: letter, digits: 1}.split,
	qwen35Pattern:   blockStyle{kin: llamaKin, letters: letter | mark, digits: 1}.split,
	gptOSSPattern:   blockStyle{kin: gptOSSKin, digits: 3}.split,
	tekkenPattern:   blockStyle{kin: tekkenKin, digits: 1}.split,
	kimiPattern:     blockStyle{kin: kimiKin, digits: 3}.split,
	digitPattern:    each(numberEnd(1)),
	digitsPattern:   each(numberEnd(1 << 30)),
	triplePattern:   each(numberEnd(3)),
	cjkPattern:      each(cjkEnd),
	deepSeekPattern: each(deepSeekEnd),
}

// each makes a splitter of a function that returns the end of the piece at text[at].
func each(end func(text []byte, at int) int) splitter {
	return func(ends []int, text []byte, at int) []int {
		for n := 0; n < batchWords && at < len(text); n++ {
			at = end(text, at)
			ends = append(ends, at)
		}
		return ends
	}
}

func gpt2End(text []byte, at int) int {
	if end := contractionEnd(text, at, false); end > at {
		return end
	}
	kind, next := classAt(text, at)
	if text[at] == ' ' {
		if second, after := classAt(text, next); second&^space != 0 {
			kind, next = second, after
		}
	}
	switch {
	case kind&letter != 0:
		return skip(text, next, letter)
	case kind == number:
		return skip(text, next, number)
	case kind != space:
		return skip(text, next, mark|symbol|other)
	}
	return spareLastSpace(text, at, skip(text, next, space))
}

// llamaStyle is the pattern of Llama 3 and Qwen.
type llamaStyle struct {
	letters class
	digits  int // the most in one word
}

func (p llamaStyle) end(text []byte, at int) int {
	kind, next := classAt(text, at)
	if kind&p.letters != 0 {
		return skip(text, next, p.letters)
	}
	if kind == number {
		return skipDigits(text, next, p.digits-1)
	}
	if end := contractionEnd(text, at, true); end > at {
		return end
	}
	second, after := classAt(text, next)
	if second&p.letters != 0 && !isNewline(text[at]) {
		return skip(text, after, p.letters)
	}
	if signs := (mark | symbol | other) &^ p.letters; kind != space || text[at] == ' ' && second&signs != 0 {
		return skipNewlines(text, skip(text, next, signs))
	}
	return spaceEnd(text, at)
}

// casedStyle is the pattern of gpt-oss and Mistral, in which a capital starts a word.
type casedStyle struct {
	contractions bool
	digits       int
}

func (p casedStyle) end(text []byte, at int) int {
	kind, next := classAt(text, at)
	if kind&(letter|mark) != 0 {
		return p.wordEnd(text, at)
	}
	if kind == number {
		return skipDigits(text, next, p.digits-1)
	}
	second, _ := classAt(text, next)
	if second&(letter|mark) != 0 && !isNewline(text[at]) {
		return p.wordEnd(text, next)
	}
	if kind == space && (text[at] != ' ' || second&(symbol|other) == 0) {
		return spaceEnd(text, at)
	}
	end := skip(text, next, mark|symbol|other)
	for end < len(text) && (isNewline(text[end]) || text[end] == '/') {
		end++
	}
	return end
}

func (p casedStyle) wordEnd(text []byte, at int) int {
	// Capitals at the end are left for the next word, unless they are all there is.
	end := skip(text, at, upper)
	for i := end; ; {
		kind, next := classAt(text, i)
		if kind == lower {
			end = skip(text, next, lower|uncased|mark)
		}
		if kind&(uncased|mark) == 0 {
			break
		}
		end = skip(text, next, uncased|mark)
		i = skip(text, end, upper)
	}
	if p.contractions {
		return contractionEnd(text, end, true)
	}
	return end
}

func deepSeekEnd(text []byte, at int) int {
	kind, next := classAt(text, at)
	second, after := classAt(text, next)
	switch {
	case kind&(letter|mark) != 0:
		return skip(text, next, letter|mark)
	case kind == symbol && next == at+1 && second&letter != 0 && after == next+1:
		for after < len(text) && text[after] < utf8.RuneSelf && classes[text[after]]&letter != 0 {
			after++
		}
		return after
	case kind == symbol, text[at] == ' ' && second == symbol:
		return skipNewlines(text, skip(text, next, symbol))
	case second&(letter|mark) != 0 && !isNewline(text[at]):
		return skip(text, after, letter|mark)
	case kind == space:
		return spaceEnd(text, at)
	}
	// The pattern matches no number or control character, except as the start of a word.
	for second&(number|other) != 0 {
		third, end := classAt(text, after)
		if third&(letter|mark) != 0 {
			break
		}
		second, next, after = third, after, end
	}
	return next
}

// numberEnd splits off numbers of up to limit digits.
func numberEnd(limit int) func(text []byte, at int) int {
	return func(text []byte, at int) int {
		if end := skipDigits(text, at, limit); end > at {
			return end
		}
		return skip(text, at, ^number)
	}
}

func cjkEnd(text []byte, at int) int {
	if isCJK(text[at:]) {
		for isCJK(text[at:]) {
			at += 3
		}
		return at
	}
	for at < len(text) && (text[at] < 0xe3 || !isCJK(text[at:])) {
		at++
	}
	return at
}

func isCJK(text []byte) bool {
	r := threeByteRune(text)
	return 0x4e00 <= r && r <= 0x9fa5 || 0x3040 <= r && r <= 0x30ff
}

// metaspaceEnd starts a word at each space.
func metaspaceEnd(text []byte, at int) int {
	if i := bytes.IndexByte(text[at+1:], ' '); i >= 0 {
		return at + 1 + i
	}
	return len(text)
}

func wholeEnd(text []byte, _ int) int { return len(text) }

// splitUnjoined stands in where a SentencePiece model has no splitter. It cuts
// between characters that no rule joins, which changes no id and gives words to look up.
func splitUnjoined(rules []rule, v *vocab) splitter {
	cuts := new([1 << 16]uint8) // by the bytes before and after
	for i := range cuts {
		if utf8.RuneStart(byte(i)) {
			cuts[i] = 1
		}
	}
	for _, r := range rules {
		left, right := v.token(r.left), v.token(r.right)
		cuts[int(left[len(left)-1])<<8|int(right[0])] = 0
	}
	return func(ends []int, text []byte, at int) []int {
		ends = slices.Grow(ends, batchWords)
		found := ends[len(ends) : len(ends)+batchWords]
		n, pair, i := 0, uint16(text[at]), at+1
		for ; i < len(text) && n < len(found); i++ {
			pair = pair<<8 | uint16(text[i])
			found[n] = i
			n += int(cuts[pair])
		}
		if ends = ends[:len(ends)+n]; i == len(text) {
			ends = append(ends, i)
		}
		return ends
	}
}

// contractionEnd returns the end of 's, 't, 're, 've, 'm, 'll or 'd at text[at], or at if there is none.
func contractionEnd(text []byte, at int, anyCase bool) int {
	if at+1 >= len(text) || text[at] != '\'' {
		return at
	}
	first, second := text[at+1], byte(0)
	if at+2 < len(text) {
		second = text[at+2]
	}
	if anyCase {
		if first == "ſ"[0] && second == "ſ"[1] { // A long s folds to s.
			return at + 3
		}
		first, second = first|0x20, second|0x20
	}
	switch {
	case first == 's', first == 't', first == 'm', first == 'd':
		return at + 2
	case (first == 'r' || first == 'v') && second == 'e', first == 'l' && second == 'l':
		return at + 3
	}
	return at
}

// spaceEnd matches the spaces pattern.
func spaceEnd(text []byte, at int) int {
	end := skip(text, at, space)
	for i := end; i > at; i-- {
		if isNewline(text[i-1]) {
			return i
		}
	}
	return spareLastSpace(text, at, end)
}

// spareLastSpace leaves the last of several spaces for the word that follows.
func spareLastSpace(text []byte, at, end int) int {
	if _, size := utf8.DecodeLastRune(text[at:end]); end < len(text) && end-size > at {
		return end - size
	}
	return end
}

func skipDigits(text []byte, at, limit int) int {
	for range limit {
		kind, next := classAt(text, at)
		if kind != number {
			break
		}
		at = next
	}
	return at
}

func skipNewlines(text []byte, at int) int {
	for at < len(text) && isNewline(text[at]) {
		at++
	}
	return at
}

func isNewline(b byte) bool { return b == '\n' || b == '\r' }
