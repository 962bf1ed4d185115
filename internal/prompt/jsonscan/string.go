package jsonscan

import (
	"encoding/binary"
	"math/bits"
	"slices"
	"strings"
	"unicode/utf16"
	"unicode/utf8"
	"unsafe"
)

// Escapes says which escapes an encoded string may hold. Each level includes
// those before it.
type Escapes uint8

const (
	// NoEscapes means that the string is its own decoding.
	NoEscapes Escapes = iota
	// ShortEscapes are the two-character escapes that every encoder writes.
	ShortEscapes
	// UnicodeEscapes are \u escapes of characters other than printable ASCII.
	UnicodeEscapes
	// AnyEscapes may hide printable ASCII, as \/ and \u003c do.
	AnyEscapes
)

const (
	ones, highs = 0x0101010101010101, 0x8080808080808080
	// wordsBeforeVectors is how far decoding goes without an escape before it
	// expects a long run, which calls to vector routines copy faster.
	wordsBeforeVectors = 12
)

// shortEscapes maps the byte after a backslash to what the pair stands for.
var shortEscapes = [256]byte{'"': '"', '\\': '\\', '/': '/', 'b': '\b', 'f': '\f', 'n': '\n', 'r': '\r', 't': '\t'}

// skipString checks the string whose opening quote is before i, and returns
// the offset after its closing quote, or of its fault.
func skipString(s string, i int) (end int, escapes Escapes, ok bool) {
	// Names and roles end within a few bytes, before a vector would pay.
	const shortRun = 16
	for run := 0; i < len(s); {
		switch c := s[i]; {
		case c == '"':
			return i + 1, escapes, true
		case c < ' ':
			return i, 0, false
		case c == '\\':
			size, level := checkEscape(s[i:])
			if size == 0 {
				return i, 0, false
			}
			i, escapes, run = i+size, max(escapes, level), shortRun
		case run < shortRun:
			i, run = i+1, run+1
		default:
			i, escapes = skipOrdinary(s, i), max(escapes, ShortEscapes)
		}
	}
	return i, 0, false
}

// checkEscape returns the length of the escape that starts s, or 0 if it is malformed.
func checkEscape(s string) (int, Escapes) {
	switch {
	case len(s) < 2:
		return 0, 0
	case s[1] == '/':
		return 2, AnyEscapes
	case shortEscapes[s[1]] != 0:
		return 2, ShortEscapes
	}
	switch r := unicodeEscape(s); {
	case r < 0:
		return 0, 0
	case ' ' <= r && r <= '~':
		return 6, AnyEscapes
	}
	return 6, UnicodeEscapes
}

var hexValues = func() (values [256]int8) {
	for c := range values {
		values[c] = int8(max(strings.IndexByte("0123456789abcdef", byte(c)), strings.IndexByte("0123456789ABCDEF", byte(c))))
	}
	return values
}()

// unicodeEscape returns the code unit of the \u escape that starts s, or a
// negative number.
func unicodeEscape(s string) rune {
	if len(s) < 6 || s[0] != '\\' || s[1] != 'u' {
		return -1
	}
	return rune(hexValues[s[2]])<<12 | rune(hexValues[s[3]])<<8 | rune(hexValues[s[4]])<<4 | rune(hexValues[s[5]])
}

// skipWords is the portable skipOrdinary. It reads eight bytes at a time and
// stops at every quote, backslash and control character.
func skipWords(s string, i int) int {
	data := unsafe.Slice(unsafe.StringData(s), len(s))
	for i++; i+8 <= len(data); i += 8 {
		w := binary.LittleEndian.Uint64(data[i:])
		if stops := ((w - ' '*ones) | (w ^ '"'*ones - ones) | (w ^ '\\'*ones - ones)) &^ w & highs; stops != 0 {
			return i + bits.TrailingZeros64(stops)/8
		}
	}
	return i
}

// The functions below take the inside of a string that Parse has accepted, or
// a part of it between two results of Boundary. Half a surrogate pair decodes
// to U+FFFD; bytes that are not UTF-8 are kept.

// Decode returns the characters of an encoded string.
func Decode(s string) string {
	if strings.IndexByte(s, '\\') < 0 {
		return s
	}
	text := AppendDecoded(make([]byte, 0, len(s)), s)
	return unsafe.String(unsafe.SliceData(text), len(text))
}

// AppendDecoded appends the characters of an encoded string to dst.
func AppendDecoded(dst []byte, s string) []byte {
	// Decoding never lengthens text, so a word may be copied before it is examined.
	n := len(dst)
	dst = slices.Grow(dst, len(s))[:n+len(s)]
	data := unsafe.Slice(unsafe.StringData(s), len(s))
	for i, run, ordinary := 0, 0, true; i < len(s); {
		if ordinary { // Right after a \u escape, another is likely.
			written, read := decodeOrdinary(dst[n:], s[i:])
			i, n = i+read, n+written
		}
		ordinary = true
		if i+8 <= len(s) && run < wordsBeforeVectors {
			w := binary.LittleEndian.Uint64(data[i:])
			binary.LittleEndian.PutUint64(dst[n:], w)
			slashes := (w ^ '\\'*ones - ones) &^ w & highs
			plain := bits.TrailingZeros64(slashes) / 8
			if i, n, run = i+plain, n+plain, run+1; slashes == 0 {
				continue
			}
		} else {
			plain := strings.IndexByte(s[i:], '\\')
			if plain < 0 {
				return dst[:n+copy(dst[n:], s[i:])]
			}
			i, n = i+plain, n+copy(dst[n:], s[i:i+plain])
		}
		if run = 0; shortEscapes[s[i+1]] != 0 {
			dst[n] = shortEscapes[s[i+1]]
			i, n = i+2, n+1
		} else {
			r, size := FirstRune(s[i:])
			i, n, ordinary = i+size, n+utf8.EncodeRune(dst[n:], r), false
		}
	}
	return dst[:n]
}

// HasPrefix reports whether the characters of an encoded string begin with prefix.
func HasPrefix(s, prefix string) bool {
	for _, want := range prefix {
		r, size := FirstRune(s)
		if r != want || size == 0 {
			return false
		}
		s = s[size:]
	}
	return true
}

// MayContain reports false only if the characters of an encoded string do not
// contain part. It is much quicker than decoding when part is a short tag.
func MayContain(s string, escapes Escapes, part string) bool {
	const longestTag = 64
	if part == "" || len(part) > longestTag || part[0] < ' ' || part[0] > '~' || part[0] == '"' || part[0] == '\\' {
		return true
	}
	// A match starts at part's first byte, or four bytes before the first digit
	// that is not zero in its \u escape.
	startsAt := func(c byte, back int) bool {
		for i := back; i < len(s); i++ {
			next := strings.IndexByte(s[i:], c)
			if i += next; next < 0 {
				break
			}
			if rest := s[i-back:]; (back == 0 || unicodeEscape(rest) == rune(part[0])) && HasPrefix(rest, part) {
				return true
			}
		}
		return false
	}
	return startsAt(part[0], 0) || escapes == AnyEscapes && startsAt('0'+part[0]>>4, 4)
}

// FirstRune returns the first character of an encoded string and the bytes it takes.
func FirstRune(s string) (rune, int) {
	if s == "" || s[0] != '\\' {
		return utf8.DecodeRuneInString(s)
	}
	if c := shortEscapes[s[1]]; c != 0 {
		return rune(c), 2
	}
	r := unicodeEscape(s)
	if !utf16.IsSurrogate(r) {
		return r, 6
	}
	if r = utf16.DecodeRune(r, unicodeEscape(s[6:])); r == utf8.RuneError {
		return r, 6
	}
	return r, 12
}

// LastRune returns the last character of an encoded string and the bytes it takes.
func LastRune(s string) (r rune, size int) {
	if s == "" {
		return utf8.RuneError, 0
	}
	for s = s[Boundary(s, len(s)-1):]; s != ""; s = s[size:] {
		r, size = FirstRune(s)
	}
	return r, size
}

// Boundary returns an offset, at most i and usually near it, where a character
// of an encoded string starts. The offset i must be inside s.
func Boundary(s string, i int) int {
	from := max(i-5, 0)
	slash := strings.LastIndexByte(s[from:i+1], '\\')
	if slash < 0 {
		for j := i; j >= max(i-utf8.UTFMax+1, 0); j-- {
			if utf8.RuneStart(s[j]) {
				return j
			}
		}
		return i
	}
	// Of a run of backslashes only the first is sure to start an escape.
	i = len(strings.TrimRight(s[:from+slash], `\`))
	if low := unicodeEscape(s[i:]); i >= 6 && utf16.DecodeRune(unicodeEscape(s[i-6:]), low) != utf8.RuneError {
		i = len(strings.TrimRight(s[:i-6], `\`))
	}
	return i
}
