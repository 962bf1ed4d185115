//go:build !amd64 || purego

package tokenizer

import (
	"encoding/binary"
	"unsafe"
)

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

// setKeys calls setKey for each word.
func setKeys(p *probe, text []byte, bounds []int) {
	for i, start := range bounds[:len(bounds)-1] {
		p.setKey(i, (*[16]byte)(text[start:]), bounds[i+1]-start)
	}
}

// locate sets the slot of each hash.
func locate(p *perfectHash, hashes []uint64, slots []uint32, _ unsafe.Pointer, _ int) {
	for i, hash := range hashes {
		slots[i] = uint32(p.slot(hash))
	}
}

// compare fills p.ids and p.missed for n words, and returns the number of misses.
// The loop is short and has no branch on the table, so that many cache misses overlap.
func compare(p *probe, table *wordTable, n int) (misses int) {
	for i, home := range p.homes[:n] {
		s, key := table.slots[home], p.keys[i]
		p.ids[i], p.missed[misses] = uint32(s.hi>>wordIDShift), uint16(i)
		misses += nonzero((s.lo ^ key.lo) | (s.hi^key.hi)<<idBits)
	}
	return misses
}

func nextSteps(words *[mergeBatchWords]batchWord, steps []mergeStep) int {
	return portableNextSteps(words, steps)
}

// prefetch loads a slot into the processor's cache.
func prefetch(slot *cacheSlot) { slot.state.Load() }
