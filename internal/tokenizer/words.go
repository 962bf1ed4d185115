package tokenizer

import (
	"encoding/binary"
	"math/bits"
)

const (
	// idBits bounds token ids, so that tables can pack them.
	idBits = 20
	idMask = 1<<idBits - 1
	// maxWordBytes is the longest word that fits a wordSlot.
	maxWordBytes = 13
	wordIDShift  = 64 - idBits

	// Odd constants that spread a key over the high bits of a product.
	mix1 = 0x9e3779b97f4a7c15
	mix2 = 0xc2b2ae3d27d4eb4f
)

// A wordTable holds every short word that encodes as one token. It is
// open-addressed and never changes. Low ids, which are the common words, go
// in first, so most words of a text are in the first slot tried.
type wordTable []wordSlot

// A wordSlot holds, from the low end of lo to the high end of hi, 13 bytes of
// the word padded with zeros, 4 bits of length and the id. Zero is empty.
type wordSlot struct{ lo, hi uint64 }

// wordMasks turns 16 bytes of text into the key of the word in its first n.
// The last entry stands for all longer words, and matches no slot.
var wordMasks = func() (masks [maxWordBytes + 2]struct{ lo, hi, length, _ uint64 }) {
	for n := range masks {
		masks[n].lo, masks[n].hi, masks[n].length = lowBytes(n), lowBytes(min(n, maxWordBytes)-8), lengthBits(n)
	}
	return masks
}()

func lowBytes(n int) uint64 { return 1<<(8*max(n, 0)) - 1 }

func lengthBits(n int) uint64 { return uint64(n) << (8 * (maxWordBytes - 8)) }

// reduce maps a hash to [0, n) by its high bits.
func reduce(hash uint64, n int) int {
	high, _ := bits.Mul64(hash, uint64(n))
	return int(high)
}

func newWordTable(t *Tokenizer, spelled []bool) wordTable {
	table := make(wordTable, len(spelled)*3/2+1)
	var (
		m   merger
		ids []uint32
		key cacheKey
	)
	for i, ok := range spelled {
		id := uint32(i)
		word := t.vocab.token(id)
		if !ok || len(word) > maxWordBytes {
			continue
		}
		if !t.wholeWords {
			if ids = m.appendWord(ids[:0], t.merges, word); len(ids) != 1 || ids[0] != id {
				continue
			}
		}
		key.set(word, len(word))
		lo, hi := key[0], key[1]|lengthBits(len(word))
		*table.slot(lo, hi) = wordSlot{lo, hi | uint64(id)<<wordIDShift}
	}
	return table
}

func (t wordTable) home(lo, hi uint64) int { return reduce(lo*mix1+hi*mix2, len(t)) }

// differs is zero if the slot holds the key.
func (s *wordSlot) differs(lo, hi uint64) uint64 { return (s.lo ^ lo) | (s.hi^hi)<<idBits }

// slot returns the slot that holds a key, or the empty one where it belongs.
func (t wordTable) slot(lo, hi uint64) *wordSlot {
	for i := t.home(lo, hi); ; i++ {
		if i == len(t) {
			i = 0
		}
		if s := &t[i]; s.hi == 0 || s.differs(lo, hi) == 0 {
			return s
		}
	}
}

// find looks up a word of n bytes, given padded with zeros.
func (t wordTable) find(lo, hi uint64, n int) (uint32, bool) {
	s := t.slot(lo, hi|lengthBits(n))
	return uint32(s.hi >> wordIDShift), s.hi != 0
}

// probe tries the first slot for each word of a batch. It sets found[i] for a
// word that is there, lists the others in missed and returns their count. No
// branch depends on a slot, so the processor overlaps the cache misses.
func (t wordTable) probe(found *[batchWords]uint32, missed *[batchWords]uint8, text []byte, bounds []int) int {
	misses, i := 0, 0
	for ; i+1 < len(bounds) && bounds[i]+16 <= len(text); i++ {
		word := (*[16]byte)(text[bounds[i]:])
		mask := &wordMasks[min(uint(bounds[i+1]-bounds[i]), maxWordBytes+1)]
		lo := binary.LittleEndian.Uint64(word[:]) & mask.lo
		hi := binary.LittleEndian.Uint64(word[8:])&mask.hi | mask.length
		s := &t[t.home(lo, hi)]
		found[uint8(i)] = uint32(s.hi >> wordIDShift)
		missed[uint8(misses)] = uint8(i)
		differs := s.differs(lo, hi)
		misses += int((differs | -differs) >> 63)
	}
	for ; i+1 < len(bounds); i++ {
		missed[misses] = uint8(i)
		misses++
	}
	return misses
}
