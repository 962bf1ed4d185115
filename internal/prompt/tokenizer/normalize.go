package tokenizer

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"slices"
	"unicode/utf8"

	"golang.org/x/text/unicode/norm"
)

// A normalizer returns text itself, or its changed form in *buf, which it overwrites.
type normalizer func(buf *[]byte, text []byte) []byte

// normalize runs the normalizers, which take turns with the two buffers.
func (p *pipeline) normalize(bufs *[2][]byte, text []byte) []byte {
	for _, normalize := range p.normalizers {
		out := normalize(&bufs[0], text)
		if &out[0] != &text[0] {
			bufs[0], bufs[1] = bufs[1], bufs[0]
		}
		text = out
	}
	return text
}

// metaspaceToSpace is the reverse of what SentencePiece does. Since tokens are
// spelled with spaces too the ids are the same, and most text needs no copy.
func metaspaceToSpace(buf *[]byte, text []byte) []byte {
	if !bytes.Contains(text, []byte(metaspace)) {
		return text
	}
	*buf = appendSpaced((*buf)[:0], text)
	return *buf
}

func appendSpaced(dst, text []byte) []byte {
	for {
		before, after, found := bytes.Cut(text, []byte(metaspace))
		if dst = append(dst, before...); !found {
			return dst
		}
		dst, text = append(dst, ' '), after
	}
}

func prependMetaspace(buf *[]byte, text []byte) []byte {
	*buf = append(append((*buf)[:0], metaspace...), text...)
	return *buf
}

// composeNFC hands only the runs of unstable characters to the norm package.
// That is quicker, and it leaves alone the characters that are too new for the tokenizers library.
func composeNFC(buf *[]byte, text []byte) []byte {
	out, done := (*buf)[:0], 0
	for start := skipStable(text, 0); start < len(text); {
		end := start
		for end < len(text) {
			r, size := utf8.DecodeRune(text[end:])
			if !isUnstable(r) {
				break
			}
			end += size
		}
		if r, size := utf8.DecodeLastRune(text[done:start]); inSpans(baseSpans, r) {
			start -= size
		}
		if run := text[start:end]; norm.NFC.QuickSpan(run) < len(run) {
			out, done = appendNFC(append(out, text[done:start]...), run), end
		}
		start = skipStable(text, end)
	}
	if done == 0 {
		return text
	}
	*buf = append(out, text[done:]...)
	return *buf
}

func isUnstable(r rune) bool {
	if r < flatRunes {
		return unstable[r]
	}
	return inSpans(unstableSpans, r)
}

// skipStable returns where the next unstable character starts, or len(text).
func skipStable(text []byte, i int) int {
	for i < len(text) {
		if text[i] < utf8.RuneSelf {
			for i++; i+32 <= len(text); i += 32 {
				block, le := text[i:i+32], binary.LittleEndian
				if (le.Uint64(block)|le.Uint64(block[8:])|le.Uint64(block[16:])|le.Uint64(block[24:]))&0x8080808080808080 != 0 {
					break
				}
			}
			for i < len(text) && text[i] < utf8.RuneSelf {
				i++
			}
			continue
		}
		if startsWithHan(text[i:]) {
			i = skipCommonHan(text, i+3)
			continue
		}
		r, size := threeByteRune(text[i:]), 3
		if r == 0 {
			r, size = utf8.DecodeRune(text[i:])
		}
		if isUnstable(r) {
			break
		}
		i += size
	}
	return i
}

// appendNFC appends the composed form of run. The norm package breaks up runs
// of over 30 marks with a joiner, which tokenizers does not, so those are composed here.
func appendNFC(dst, run []byte) []byte {
	if out := append(dst, norm.NFC.Bytes(run)...); !bytes.Contains(out[len(dst):], []byte(norm.GraphemeJoiner)) {
		return out
	}
	type char struct {
		r     rune
		class uint8
	}
	var chars []char
	for _, r := range string(run) {
		for _, r := range norm.NFD.String(string(r)) {
			chars = append(chars, char{r, norm.NFD.PropertiesString(string(r)).CCC()})
		}
	}
	for i := 0; i < len(chars); i++ {
		start := i
		for i < len(chars) && chars[i].class != 0 {
			i++
		}
		slices.SortStableFunc(chars[start:i], func(a, b char) int { return cmp.Compare(a.class, b.class) })
	}
	kept, starter := chars[:0], -1
	for _, c := range chars {
		if starter >= 0 && (starter == len(kept)-1 || kept[len(kept)-1].class < c.class) {
			pair := norm.NFC.String(string(kept[starter].r) + string(c.r))
			if r, size := utf8.DecodeRuneInString(pair); size == len(pair) {
				kept[starter].r = r
				continue
			}
		}
		if c.class == 0 {
			starter = len(kept)
		}
		kept = append(kept, c)
	}
	for _, c := range kept {
		dst = utf8.AppendRune(dst, c.r)
	}
	return dst
}
