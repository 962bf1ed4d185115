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
)

// A wordTable holds the short words that encode as one token. It never changes.
type wordTable struct {
	index perfectHash
	slots []wordSlot
}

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

// newWordTable takes the tokens that whole marks. Should two have the same hash, one is left to the slower paths.
func newWordTable(v *vocab, whole []bool) (*wordTable, error) {
	words, hashes := make([]wordSlot, 0, len(whole)), make([]uint64, 0, len(whole))
	for id, ok := range whole {
		if word := v.token(uint32(id)); ok && len(word) <= maxWordBytes {
			var key cacheKey
			key.set(word, len(word))
			lo, hi := key[0], key[1]|lengthBits(len(word))
			words, hashes = append(words, wordSlot{lo, hi | uint64(id)<<wordIDShift}), append(hashes, wordHash(lo, hi))
		}
	}
	index, ok := newPerfectHash(hashes)
	if !ok {
		return nil, errCollisions
	}
	t := &wordTable{index, make([]wordSlot, index.slots)}
	for i, word := range words {
		t.slots[index.slot(hashes[i])] = word
	}
	return t, nil
}

func wordHash(lo, hi uint64) uint64 {
	high, low := bits.Mul64(lo^mix1, hi^mix2)
	return high ^ low
}

// A probe looks up a batch of words in the word table.
type probe struct {
	ids    [batchWords]uint32 // of the words that were there
	keys   [batchWords]wordSlot
	hashes [batchWords]uint64
	homes  [batchWords]uint32
	missed [batchWords]uint16
}

// run returns the indexes of the words that were not there.
func (p *probe) run(t *wordTable, text []byte, bounds []int) (missed []uint16) {
	n := len(bounds) - 1
	safe := n
	for safe > 0 && bounds[safe-1]+16 > len(text) {
		safe--
	}
	if safe > 0 {
		setKeys(p, text, bounds[:safe+1])
	}
	for i := safe; i < n; i++ { // These are too near the end to read 16 bytes.
		var padded [16]byte
		copy(padded[:], text[bounds[i]:])
		p.setKey(i, &padded, bounds[i+1]-bounds[i])
	}
	locateIn(t.slots, &t.index, p.hashes[:n], p.homes[:])
	return p.missed[:compare(p, t, n)]
}

// setKey sets the key and the hash of word i, which is the first n bytes of text.
func (p *probe) setKey(i int, text *[16]byte, n int) {
	mask := &wordMasks[min(uint(n), maxWordBytes+1)]
	lo := binary.LittleEndian.Uint64(text[:]) & mask.lo
	hi := binary.LittleEndian.Uint64(text[8:])&mask.hi | mask.length
	p.keys[i], p.hashes[i] = wordSlot{lo, hi}, wordHash(lo, hi)
}
