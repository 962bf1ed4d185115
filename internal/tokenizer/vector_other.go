//go:build !amd64 || purego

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

// lookUp fills p.ids and p.missed, and returns the number of misses. The loop that
// reads the table is short and has no branch on it, so that many cache misses overlap.
func lookUp(p *probe, table wordTable, text []byte, bounds []int) (misses int) {
	start := bounds[0]
	for i, end := range bounds[1:] {
		word := (*[16]byte)(text[start : start+16])
		mask := &wordMasks[min(uint(end-start), maxWordBytes+1)]
		lo := binary.LittleEndian.Uint64(word[:]) & mask.lo
		hi := binary.LittleEndian.Uint64(word[8:])&mask.hi | mask.length
		p.keys[uint8(i)], p.homes[uint8(i)], start = wordSlot{lo, hi}, uint32(table.home(lo, hi)), end
	}
	for i, home := range p.homes[:len(bounds)-1] {
		s := table[home]
		p.ids[i], p.missed[uint8(misses)] = uint32(s.hi>>wordIDShift), uint8(i)
		misses += nonzero(s.differs(p.keys[i].lo, p.keys[i].hi))
	}
	return misses
}
