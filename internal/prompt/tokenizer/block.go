package tokenizer

import (
	"math/bits"
	"slices"
	"unicode/utf8"
)

const blockBytes = 64

// blockMasks has a bit for each byte of a block, the first byte lowest.
// Where high is set, the other masks mean nothing.
type blockMasks struct {
	high    uint64 // not ASCII
	letter  uint64
	upper   uint64
	digit   uint64
	control uint64 // white space other than a space
	space   uint64
	newline uint64
	quote   uint64
	slash   uint64
	visible uint64 // letters, digits and punctuation
}

// A blockStyle is one of the patterns that differ little in ASCII.
type blockStyle struct {
	kin     kin
	letters class // for llamaKin
	digits  uint8 // the most in one word
}

type kin uint8

const (
	llamaKin kin = iota
	deepSeekKin
	// In the rest a capital starts a word.
	gptOSSKin
	tekkenKin
	kimiKin
)

// split finds all the words in a block of ASCII at once, without a branch for
// each byte. The rest goes word by word.
func (p blockStyle) split(ends []int, text []byte, at int) []int {
	for limit := len(ends) + batchWords/2; len(ends) < limit && at < len(text); at = ends[len(ends)-1] {
		var starts uint64
		if canClassify && at+blockBytes <= len(text) && text[at]|text[at+1] < utf8.RuneSelf {
			starts = p.blockStarts(text[at:])
		}
		if starts == 0 {
			switch p.kin {
			case llamaKin:
				ends = append(ends, llamaStyle{p.letters, int(p.digits)}.end(text, at))
			case deepSeekKin:
				ends = appendDeepSeekEnds(ends, text, at)
			case kimiKin:
				ends = append(ends, kimiEnd(text, at))
			default:
				ends = append(ends, casedStyle{p.kin == gptOSSKin, int(p.digits)}.end(text, at))
			}
			continue
		}
		n := len(ends)
		ends = slices.Grow(ends, blockBytes)[:n+bits.OnesCount64(starts)]
		for out := ends[n : n+blockBytes]; starts != 0; out = out[4:] {
			four := (*[4]int)(out)
			four[0], starts = at+bits.TrailingZeros64(starts), starts&(starts-1)
			four[1], starts = at+bits.TrailingZeros64(starts), starts&(starts-1)
			four[2], starts = at+bits.TrailingZeros64(starts), starts&(starts-1)
			four[3], starts = at+bits.TrailingZeros64(starts), starts&(starts-1)
		}
	}
	return ends
}

// blockStarts takes text that starts with a word, and returns a bit for each
// later start that its first block settles. x<<1 marks the bytes that follow x,
// and adding the first bit of a run to a mask carries to the byte after that run.
func (p blockStyle) blockStarts(text []byte) uint64 {
	var m blockMasks
	classify(&m, (*[blockBytes]byte)(text))
	white := m.space | m.control
	blank := white &^ m.newline
	sign := ^(m.letter | m.digit | white)

	// Signs take one space before them, and letters take one blank or one lone sign.
	signStarts := sign &^ (sign << 1) &^ (m.space << 1)
	starts := signStarts | m.letter&^((m.letter|blank|signStarts)<<1)

	// Signs take the newlines after them. Other white space splits after its last newline and before its last blank.
	free := white &^ (m.newline &^ (m.newline + sign<<1&m.newline))
	indents := blank & (m.newline << 1)
	for more := (blank + indents) & m.newline; more != 0; more &= more - 1 {
		indents &^= 1 << (bits.Len64(indents&(more^(more-1))) - 1)
	}
	leading, unknown := blank&^(white>>1), m.high
	switch p.kin {
	case deepSeekKin: // Blanks stay whole before a number, and control characters are no signs.
		leading, unknown = leading&^(m.digit>>1), unknown|sign&^m.visible
	case gptOSSKin, tekkenKin: // Signs also take slashes after their newlines, which is left for the slow way.
		unknown |= m.slash & (white &^ free << 1)
	}
	starts |= free&^(free<<1) | indents | leading

	if p.digits == 1 {
		starts |= m.digit
	} else {
		threeBefore := m.digit << 1 & (m.digit << 2) & m.digit
		for group := m.digit &^ (m.digit << 1); group != 0; group = group << 3 & threeBefore {
			starts |= group
		}
	}
	if p.kin >= gptOSSKin {
		starts |= m.upper & (m.letter &^ m.upper << 1)
	}
	switch p.kin {
	case llamaKin: // A contraction is a word.
		for quotes := m.quote & signStarts; quotes != 0; quotes &= quotes - 1 {
			starts |= 1 << contractionEnd(text, bits.TrailingZeros64(quotes), true)
		}
	case gptOSSKin, kimiKin: // A word takes one contraction.
		for quotes := m.quote & (m.letter << 1); quotes != 0; quotes &= quotes - 1 {
			at := bits.TrailingZeros64(quotes)
			if end := contractionEnd(text, at, true); end > at {
				starts = starts&^(1<<end-1<<at) | 1<<end
				quotes &^= 1 << end
			}
		}
	}

	// How white space splits depends on what ends it, so stop at the last byte known to be something else.
	known := ^white & (unknown&-unknown - 1)
	return starts & (1<<bits.Len64(known) - 1) &^ 1
}
