//go:build !amd64

package tokenizer

import "encoding/binary"

const canClassify = true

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
		masks.digit |= gather(between(x, '0', '9'))
		masks.control |= gather(between(x, '\t', '\r'))
		masks.space |= gather(between(x, ' ', ' '))
		masks.newline |= gather(between(x, '\n', '\n') | between(x, '\r', '\r'))
		masks.quote |= gather(between(x, '\'', '\''))
	}
}
