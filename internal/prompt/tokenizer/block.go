package tokenizer

import (
	"encoding/binary"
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

// classify sorts the bytes of a block, eight at a time.
func classify(masks *blockMasks, block *[blockBytes]byte) {
	const ones, highs = 0x0101010101010101, 0x8080808080808080
	// between sets the high bit of each byte from first to last. No byte of x has that bit.
	between := func(x, first, last uint64) uint64 { return (x + (0x80-first)*ones) &^ (x + (0x7f-last)*ones) }
	*masks = blockMasks{}
	for i := 0; i < blockBytes; i += 8 {
		gather := func(x uint64) uint64 { return x & highs * 0x0002040810204081 >> 56 << i }
		word := binary.LittleEndian.Uint64(block[i:])
		x := word &^ highs
		masks.high |= gather(word)
		masks.letter |= gather(between(x|0x20*ones, 'a', 'z'))
		masks.upper |= gather(between(x, 'A', 'Z'))
		masks.slash |= gather(between(x, '/', '/'))
		masks.digit |= gather(between(x, '0', '9'))
		masks.control |= gather(between(x, '\t', '\r'))
		masks.space |= gather(between(x, ' ', ' '))
		masks.newline |= gather(between(x, '\n', '\n') | between(x, '\r', '\r'))
		masks.visible |= gather(between(x, '!', '~'))
		masks.quote |= gather(between(x, '\'', '\''))
	}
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
	for limit := len(ends) + batchWords/2; len(ends) < limit && at < len(text); {
		if at+blockBytes <= len(text) && text[at]|text[at+1] < utf8.RuneSelf {
			if starts := p.blockStarts(text[at:]); starts != 0 {
				ends = appendBits(ends, starts, at)
				at += bits.Len64(starts) - 1
				continue
			}
		}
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
		at = ends[len(ends)-1]
	}
	return ends
}

// appendBits appends base plus the index of each bit that is set.
func appendBits(dst []int, set uint64, base int) []int {
	if hasVectors {
		dst = slices.Grow(dst, blockBytes)
		return dst[:len(dst)+vectorListBits((*[blockBytes]int)(dst[len(dst):cap(dst)]), set, base)]
	}
	for ; set != 0; set &= set - 1 {
		dst = append(dst, base+bits.TrailingZeros64(set))
	}
	return dst
}

// blockStarts takes text that starts with a word, and returns a bit for each
// later start that its first block settles. x<<1 marks the bytes that follow x,
// and adding the first bit of a run to a mask carries to the byte after that run.
func (p blockStyle) blockStarts(text []byte) uint64 {
	var m blockMasks
	if hasVectors {
		vectorClassify(&m, (*[blockBytes]byte)(text))
	} else {
		classify(&m, (*[blockBytes]byte)(text))
	}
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
		threeBefore, first := m.digit<<1&(m.digit<<2)&m.digit, m.digit&^(m.digit<<1)
		starts |= first
		for group := first << 3 & threeBefore; group != 0; group = group << 3 & threeBefore {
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
