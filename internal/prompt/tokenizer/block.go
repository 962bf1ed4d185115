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
	digit   uint64
	control uint64 // white space other than a space
	space   uint64
	newline uint64
	quote   uint64
	visible uint64 // letters, digits and punctuation
}

// split finds all the words in a block of ASCII at once, without a branch for
// each byte. The rest goes word by word.
func (p llamaStyle) split(ends []int, text []byte, at int) []int {
	for limit := len(ends) + batchWords/2; len(ends) < limit && at < len(text); at = ends[len(ends)-1] {
		var starts uint64
		if canClassify && at+blockBytes <= len(text) && text[at]|text[at+1] < utf8.RuneSelf {
			starts = p.blockStarts(text[at:])
		}
		if starts == 0 {
			if p.deepSeek {
				ends = appendDeepSeekEnds(ends, text, at)
			} else {
				ends = append(ends, p.end(text, at))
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
func (p llamaStyle) blockStarts(text []byte) uint64 {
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
	leading, quotes, unknown := blank&^(white>>1), m.quote&signStarts, m.high
	if p.deepSeek { // Blanks stay whole before a number, there are no contractions, and control characters are no signs.
		leading, quotes, unknown = leading&^(m.digit>>1), 0, m.high|sign&^m.visible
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
	for ; quotes != 0; quotes &= quotes - 1 {
		starts |= 1 << contractionEnd(text, bits.TrailingZeros64(quotes), true)
	}

	// How white space splits depends on what ends it, so stop at the last byte known to be something else.
	known := ^white & (unknown&-unknown - 1)
	return starts & (1<<bits.Len64(known) - 1) &^ 1
}
