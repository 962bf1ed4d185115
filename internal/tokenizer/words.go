package tokenizer

import (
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
	mix1 = 0x4f1bbcdcbfa53e0b
	mix2 = 0x42b2ae3d27d4eb4f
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
//
//nolint:unused // On amd64 only assembly reads it.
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
func (s wordSlot) differs(lo, hi uint64) uint64 { return (s.lo ^ lo) | (s.hi^hi)<<idBits }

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

// A probe tries the first slot of the word table for a batch of words.
//
//nolint:unused // On amd64 only assembly uses keys and homes.
type probe struct {
	ids    [batchWords]uint32 // of the words that were there
	keys   [batchWords]wordSlot
	homes  [batchWords]uint32
	missed [batchWords]uint8
}

// run returns the indexes of the words that were not there.
func (p *probe) run(t wordTable, text []byte, bounds []int) (missed []uint8) {
	n := len(bounds) - 1
	for n > 0 && bounds[n-1]+16 > len(text) {
		n--
	}
	misses := 0
	if n > 0 {
		misses = lookUp(p, t, text, bounds[:n+1])
	}
	for ; n < len(bounds)-1; n++ { // These are too near the end to read 16 bytes.
		p.missed[misses] = uint8(n)
		misses++
	}
	return p.missed[:misses]
}
