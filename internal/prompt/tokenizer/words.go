package tokenizer

import "math/bits"

const (
	// idBits bounds token ids, so that tables can pack them.
	idBits = 20
	idMask = 1<<idBits - 1
	// maxWordBytes is the longest word that fits a wordSlot.
	maxWordBytes = 13
	wordIDShift  = 64 - idBits
	filterBits   = 1 << 14
)

// A wordTable holds the short words that encode as one token. It never changes.
type wordTable struct {
	index perfectHash
	slots []wordSlot
	// others has a bit for the cacheKey's hash of each word that the vocabulary must be asked for.
	others [filterBits / 64]uint64
}

// A wordSlot holds, from the low end of lo to the high end of hi, 13 bytes of
// the word padded with zeros, 4 bits of length and the id. Zero is empty.
type wordSlot struct{ lo, hi uint64 }

// short returns the word as a wordSlot with no id. All that are too long give the same, which matches no slot.
func (k *cacheKey) short() wordSlot {
	const textBits = 8 * (maxWordBytes - 8)
	n := k[3] >> 56
	fits := uint64(int64(n-maxWordBytes-1) >> 63)
	return wordSlot{k[0] & fits, k[1]&fits | min(n, maxWordBytes+1)<<textBits}
}

func (s wordSlot) hash() uint64 {
	high, low := bits.Mul64(s.lo^mix1, s.hi^mix2)
	return high ^ low
}

// holds reports whether s holds a word, which has no id.
func (s wordSlot) holds(word wordSlot) bool { return (s.lo^word.lo)|(s.hi^word.hi)<<idBits == 0 }

func (s wordSlot) id() uint32 { return uint32(s.hi >> wordIDShift) }

// newWordTable takes the tokens that whole marks. Should two have the same hash, one is left to the slower paths.
// Those that merging would get wrong, or that are too long for the cache, are also noted in others.
func newWordTable(v *vocab, whole, reachable []bool) (*wordTable, error) {
	t := new(wordTable)
	words, hashes := make([]wordSlot, 0, len(whole)), make([]uint64, 0, len(whole))
	for id, ok := range whole {
		if !ok {
			continue
		}
		word := v.token(uint32(id))
		var key cacheKey
		hash := key.set(word, len(word))
		if len(word) <= maxWordBytes {
			s := key.short()
			words, hashes = append(words, wordSlot{s.lo, s.hi | uint64(id)<<wordIDShift}), append(hashes, s.hash())
		}
		if !reachable[id] || len(word) > maxCachedBytes {
			t.others[hash%filterBits/64] |= 1 << (hash % 64)
		}
	}
	index, ok := newPerfectHash(hashes)
	if !ok {
		return nil, errCollisions
	}
	t.index = index
	t.slots = make([]wordSlot, t.index.slots)
	for i, word := range words {
		t.slots[t.index.slot(hashes[i])] = word
	}
	return t, nil
}

func (t *wordTable) mayBeOther(hash uint32) bool {
	return t.others[hash%filterBits/64]>>(hash%64)&1 != 0
}
