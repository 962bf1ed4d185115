package tokenizer

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"iter"
	"maps"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"
)

const (
	kimiFile  = "tiktoken.model"
	kimiClass = "TikTokenTokenizer"
	// kimiSpecials ids follow the ranks. Those that the config leaves out are reserved tokens.
	kimiSpecials = 256
)

// Kimi's class hands tiktoken at most KimiSliceRunes characters at a time,
// and cuts any run of white space, or of anything else, after KimiRunRunes.
const (
	KimiSliceRunes = 400_000
	KimiRunRunes   = 25_000
)

// LoadKimi reads tiktoken.model and tokenizer_config.json as the class that comes with Moonshot's models does.
func LoadKimi(files fs.FS) (*Tokenizer, error) {
	var c config
	if err := readOptional(files, configFile, &c); err != nil {
		return nil, err
	}
	if c.Class != kimiClass {
		return nil, fmt.Errorf("%s is supported only beside a %s whose tokenizer_class is %s", kimiFile, configFile, kimiClass)
	}
	file, err := files.Open(kimiFile)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	t, err := buildKimi(asText(file), c.Added)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", kimiFile, err)
	}
	return t, nil
}

func buildKimi(text io.Reader, listed map[int]tokenJSON) (*Tokenizer, error) {
	ranked, err := readRanks(text)
	if err != nil {
		return nil, err
	}
	s, err := rankedSpec(ranked, 0, kimiPattern)
	if err != nil {
		return nil, err
	}
	// The file has no mark at its end, so only this shows that it is whole.
	if _, ok := listed[ranked.count]; !ok || ranked.count+kimiSpecials >= idMask {
		return nil, fmt.Errorf("it has %d tokens, but no added token in %s has the next id: it is cut short, or of another model", ranked.count, configFile)
	}
	for _, id := range slices.Sorted(maps.Keys(listed)) {
		token := listed[id].added()
		if id < ranked.count || id >= idMask || token.Content == "" {
			return nil, fmt.Errorf("the added token %d in %s is empty, or its id does not follow the ranks", id, configFile)
		}
		token.id, token.Normalized = uint32(id), false
		s.added = append(s.added, token)
	}
	t, err := build(s)
	if err != nil {
		return nil, err
	}
	// transformers takes out the listed tokens before the class slices the text, and tiktoken the reserved ones after.
	var reserved []addedToken
	for id := ranked.count; id < ranked.count+kimiSpecials; id++ {
		if _, ok := listed[id]; !ok {
			reserved = append(reserved, addedToken{Content: fmt.Sprintf("<|reserved_token_%d|>", id), id: uint32(id)})
		}
	}
	t.vocab.setAdded(reserved)
	t.normalizedAdded, t.slicesText = newAddedSet(reserved), true
	return t, nil
}

// readRanks reads lines that each hold a token in base64 and its rank.
func readRanks(text io.Reader) (*vocab, error) {
	ranked, lines := &vocab{}, bufio.NewScanner(text)
	for number := 1; lines.Scan(); number++ {
		fields := bytes.Fields(lines.Bytes())
		if len(fields) == 0 {
			continue
		}
		if strings.HasPrefix(lines.Text(), "version https://git-lfs") {
			return nil, errors.New("it is a Git LFS pointer: run git lfs pull")
		}
		rank, err := strconv.Atoi(string(fields[len(fields)-1]))
		if err != nil || len(fields) != 2 {
			return nil, fmt.Errorf("line %d is not a token in base64, a space and a rank", number)
		}
		if err := ranked.addRanked(rank, fields[0]); err != nil {
			return nil, fmt.Errorf("line %d: %w", number, err)
		}
	}
	if errors.Is(lines.Err(), bufio.ErrTooLong) {
		return nil, errors.New("a line is too long for a token and its rank: each must end in a line feed")
	}
	return ranked, lines.Err()
}

// Unsliced returns a Tokenizer that shares t's tables, and encodes a text of any length whole.
func (t *Tokenizer) Unsliced() *Tokenizer {
	whole := *t
	whole.slicesText = false
	return &whole
}

// slices yields the parts of a text that are encoded apart, none of them empty.
func (t *Tokenizer) slices(text []byte) iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		start := 0
		if t.slicesText {
			for _, cut := range KimiCuts(text) {
				if !yield(text[start:cut]) {
					return
				}
				start = cut
			}
		}
		if start < len(text) {
			yield(text[start:])
		}
	}
}

// KimiCuts returns the places inside a text at which Kimi's class cuts it.
func KimiCuts(text []byte) (cuts []int) {
	if len(text) <= KimiRunRunes {
		return nil
	}
	runes, run, wasSpace := 0, 0, false
	for at := 0; at < len(text); {
		kind, next := classAt(text, at)
		isSpace := kind == space || text[at]-0x1c < 4 // as Python's isspace
		if isSpace != wasSpace {
			run, wasSpace = 0, isSpace
		}
		if runes == KimiSliceRunes || run == KimiRunRunes {
			cuts, runes, run = append(cuts, at), runes%KimiSliceRunes, 0
		}
		at, runes, run = next, runes+1, run+1
	}
	return cuts
}

// kimiEnd is the pattern of gpt-oss, but Han characters make words of their own, and signs take no slash after a newline.
func kimiEnd(text []byte, at int) int {
	if end := skipHan(text, at); end > at {
		return end
	}
	kind, next := classAt(text, at)
	if kind&(letter|mark) != 0 {
		return kimiWordEnd(text, at)
	}
	if kind == number {
		return skipDigits(text, next, 2)
	}
	second, _ := classAt(text, next)
	if second&(letter|mark) != 0 && !isNewline(text[at]) && hanSize(text[next:]) == 0 {
		return kimiWordEnd(text, next)
	}
	if kind == space && (text[at] != ' ' || second&(mark|symbol|other) == 0) {
		return spaceEnd(text, at)
	}
	return skipNewlines(text, skip(text, next, mark|symbol|other))
}

func kimiWordEnd(text []byte, at int) int {
	// end follows the last character that is no capital. Later capitals start the next word, unless they are all there is.
	end, sawLower := at, false
	for i := at; ; {
		kind, next := classAt(text, i)
		if kind&(letter|mark) == 0 || kind == upper && sawLower || kind&(uncased|mark) != 0 && hanSize(text[i:]) > 0 {
			if end == at {
				end = i
			}
			return contractionEnd(text, end, true)
		}
		if i = next; kind == lower {
			i, sawLower = skip(text, next, lower), true
		}
		if kind != upper {
			end = i
		}
	}
}

func skipHan(text []byte, at int) int {
	for size := hanSize(text[at:]); size > 0; size = hanSize(text[at:]) {
		at += size
	}
	return at
}

// hanSize returns the size of the character of the Han script that text starts with, or 0.
func hanSize(text []byte) int {
	if len(text) == 0 || text[0] < 0xe2 {
		return 0
	}
	if startsWithHan(text) {
		return 3
	}
	if r, size := utf8.DecodeRune(text); inSpans(hanSpans, r) {
		return size
	}
	return 0
}
