package tokenizer

import (
	"encoding/binary"
	"sync"
	"unicode/utf8"
)

//go:generate ../../../.cache/py/bin/python gen_unicode.py
//go:generate gofmt -w unicode_tables.go

// A class is a set of kinds of character. Each character is of exactly one kind.
type class uint8

const (
	upper   class = 1 << iota // Lu, Lt
	lower                     // Ll
	uncased                   // Lm, Lo
	mark                      // M
	number                    // N
	symbol                    // P, S
	space                     // White_Space
	other                     // the rest, and bytes that are not UTF-8

	letter = upper | lower | uncased
)

// A span is an inclusive range of characters.
type span struct{ first, last rune }

// The tables are flat for the Basic Multilingual Plane and the next, which has the emoji.
const flatRunes = 0x20000

var (
	classes [flatRunes]class
	// unstable marks the characters that NFC may change, move or join to the one before.
	unstable [flatRunes]bool
)

// loadUnicode fills the tables above.
var loadUnicode = sync.OnceFunc(func() {
	for r := range classes {
		classes[r] = other
	}
	for kind, spans := range classSpans {
		fill(classes[:], spans, kind)
	}
	fill(unstable[:], unstableSpans, true)
})

func fill[T any](table []T, spans []span, value T) {
	for _, s := range spans {
		for r := s.first; r <= min(s.last, rune(len(table)-1)); r++ {
			table[r] = value
		}
	}
}

func inSpans(spans []span, r rune) bool {
	low, high := 0, len(spans)
	for low < high {
		if mid := (low + high) / 2; spans[mid].last < r {
			low = mid + 1
		} else {
			high = mid
		}
	}
	return low < len(spans) && spans[low].first <= r
}

// classAt returns the kind of the character at text[i] and where the next starts. At the end there is no kind.
func classAt(text []byte, i int) (class, int) {
	if i >= len(text) {
		return 0, i
	}
	if text[i] < utf8.RuneSelf {
		return classes[text[i]], i + 1
	}
	if r := threeByteRune(text[i:]); r != 0 {
		return classes[uint16(r)], i + 3
	}
	r, size := utf8.DecodeRune(text[i:])
	switch {
	case size == 1:
		return other, i + 1
	case r < flatRunes:
		return classes[r], i + size
	}
	for _, kind := range [...]class{uncased, mark} { // The higher planes have no other kinds.
		if inSpans(classSpans[kind], r) {
			return kind, i + size
		}
	}
	return other, i + size
}

// threeByteRune decodes the character at the start of text if it has three bytes, as CJK has. Otherwise it returns 0.
func threeByteRune(text []byte) rune {
	if len(text) < 3 || (uint32(text[0])|uint32(text[1])<<8|uint32(text[2])<<16)&0xc0c0f0 != 0x8080e0 {
		return 0
	}
	r := rune(text[0]&0x0f)<<12 | rune(text[1]&0x3f)<<6 | rune(text[2]&0x3f)
	if r < 0x800 {
		return 0
	}
	return r
}

// startsWithHan reports whether text starts with one of the common Han characters, U+4E00 to U+9FA5.
// They are all uncased letters and stable under NFC, so they need no table. It is false near the end of text.
func startsWithHan(text []byte) bool {
	if len(text) < 4 {
		return false
	}
	x := binary.BigEndian.Uint32(text) >> 8
	return x-0xe4b880 <= 0xe9bea5-0xe4b880 && x&0xc0c0 == 0x8080
}

// skipCommonHan returns the end of the run of characters at text[i] that startsWithHan takes.
func skipCommonHan(text []byte, i int) int {
	for ; i < len(text)-3; i += 3 {
		if !startsWithHan(text[i : i+4 : i+4]) {
			break
		}
	}
	return i
}

// skip returns the end of the run of characters in set that starts at text[i].
func skip(text []byte, i int, set class) int {
	for i < len(text) {
		if b := text[i]; b < utf8.RuneSelf {
			if classes[b]&set == 0 {
				break
			}
			i++
		} else if set&uncased != 0 && startsWithHan(text[i:]) {
			i = skipCommonHan(text, i+3)
		} else if r := threeByteRune(text[i:]); r != 0 {
			if classes[uint16(r)]&set == 0 {
				break
			}
			i += 3
		} else {
			kind, next := classAt(text, i)
			if kind&set == 0 {
				break
			}
			i = next
		}
	}
	return i
}
