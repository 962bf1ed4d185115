package tokenizer

import (
	"encoding/binary"
	"sync/atomic"
)

const (
	// cacheSlots caps the word cache at 2 MiB.
	cacheSlots     = 1 << 15
	keyBytes       = 32
	maxCachedBytes = keyBytes - 1
	cacheCountBits = 3
	maxCachedIDs   = 1<<cacheCountBits - 1
)

// A wordCache remembers the ids of recent words, so that most words cost one
// cache line. Each word has one slot, and pushes out whatever was there.
// Its length is a power of two.
type wordCache []cacheSlot

// A cacheSlot fills one cache line. Nobody waits for it: a reader that meets a
// writer misses, and a writer that meets another gives up.
type cacheSlot struct {
	key [4]atomic.Uint64
	ids [maxCachedIDs]atomic.Uint32
	// state is a version above the count of ids. The count is zero while the
	// slot is being written, and the version changes with each write.
	state atomic.Uint32
}

func (c wordCache) slot(hash uint32) *cacheSlot { return &c[int(hash)&(len(c)-1)] }

// worthCaching reports whether a word fits a slot and may come again. A run of Han characters is a clause, and seldom does.
func worthCaching(word []byte) bool {
	return len(word) <= maxWordBytes || len(word) <= maxCachedBytes && !startsWithHan(word[len(word)-6:])
}

// A cacheKey is a word padded with zeros, with its length in the last byte.
// Longer words are cut short, and have a length that no slot holds.
type cacheKey [4]uint64

// keyMasks turns 32 bytes of text into the key of the word in its first n.
var keyMasks = func() (masks [keyBytes + 1]struct{ word, length cacheKey }) {
	for n := range masks {
		masks[n].word = cacheKey{lowBytes(n), lowBytes(n - 8), lowBytes(n - 16), lowBytes(min(n, maxCachedBytes) - 24)}
		masks[n].length[3] = uint64(n) << 56
	}
	return masks
}()

func lowBytes(n int) uint64 { return 1<<(8*max(n, 0)) - 1 }

// set makes the key of the first n bytes of text, and returns its hash.
// That sums the products of the halves of each part, which vectors do quickly.
func (k *cacheKey) set(text []byte, n int) (hash uint32) {
	if len(text) < keyBytes {
		var padded [keyBytes]byte
		copy(padded[:], text)
		text = padded[:]
	}
	word, mask := (*[keyBytes]byte)(text), &keyMasks[min(uint(n), keyBytes)]
	a := binary.LittleEndian.Uint64(word[0:]) & mask.word[0]
	b := binary.LittleEndian.Uint64(word[8:]) & mask.word[1]
	c := binary.LittleEndian.Uint64(word[16:]) & mask.word[2]
	d := binary.LittleEndian.Uint64(word[24:])&mask.word[3] | mask.length[3]
	k[0], k[1], k[2], k[3] = a, b, c, d
	product := func(x uint64) uint64 { return x >> 32 * uint64(uint32(x)) }
	return uint32((product(a^keySalt[0]) + product(b^keySalt[1]) + product(c^keySalt[2]) + product(d^keySalt[3])) * mix1 >> 40)
}

// keySalt is arbitrary, but no half of it is UTF-8, so that no text cancels one.
var keySalt = cacheKey{0xf9e3779bfb97f4a7, 0xfbf58476fd1ce4e5, 0xf94d049bfb133111, 0xfd6e8febf8659fd9}

// store takes at least one id.
func (s *cacheSlot) store(k *cacheKey, ids []uint32) {
	if len(ids) > maxCachedIDs {
		return
	}
	state := s.state.Load()
	writing := max(state|maxCachedIDs+1, 1<<cacheCountBits) // Zero is only for a slot that was never written.
	if state != 0 && state&maxCachedIDs == 0 || !s.state.CompareAndSwap(state, writing) {
		return
	}
	if hasVectors {
		vectorFillSlot(s, k, ids, writing|uint32(len(ids)))
		return
	}
	for i := range s.key {
		s.key[i].Store(k[i])
	}
	for i, id := range ids {
		s.ids[i].Store(id)
	}
	s.state.Store(writing | uint32(len(ids)))
}

// A probe looks up a batch of words in the cache. It fetches all the
// slots before it reads any, so that the waits for memory overlap.
type probe struct {
	keys   [batchWords]cacheKey
	hashes [batchWords]uint32
	missed [batchWords]miss
}

// A miss is a word that was not in the cache, and the index of the place that was left for it among the batch's ids.
type miss struct{ at, word uint16 }

// run looks up 1 to batchWords words, and writes n ids to out: those of each
// word in turn, or else one that means nothing. It may overwrite the next
// maxCachedIDs+1 too, and out must have room for that.
func (p *probe) run(c wordCache, text []byte, bounds []int, out []uint32) (n int, missed []miss) {
	words, done := len(bounds)-1, 0
	if hasVectors {
		done = words
		for done > 0 && bounds[done-1]+keyBytes > len(text) {
			done--
		}
		vectorSetKeys(p, c, text, bounds[:done+1])
	}
	for i := done; i < words; i++ {
		p.hashes[i] = p.keys[i].set(text[bounds[i]:], bounds[i+1]-bounds[i])
	}
	var misses int
	if hasVectors {
		n, misses = vectorReadSlots(p, c, words, out)
	} else {
		n, misses = p.readSlots(c, words, out)
	}
	return n, p.missed[:misses]
}

// readSlots fills out and p.missed, and counts both.
func (p *probe) readSlots(c wordCache, words int, out []uint32) (n, misses int) {
	for _, hash := range p.hashes[:words] {
		c.slot(hash).state.Load()
	}
	for i, hash := range p.hashes[:words] {
		s, k := c.slot(hash), &p.keys[i]
		state := s.state.Load()
		count := int(state & maxCachedIDs)
		out[n] = s.ids[0].Load()
		if (s.key[0].Load()^k[0])|(s.key[1].Load()^k[1])|(s.key[2].Load()^k[2])|(s.key[3].Load()^k[3]) == 0 && count > 0 {
			for j := 1; j < count; j++ {
				out[n+j] = s.ids[j].Load()
			}
			if s.state.Load() == state {
				n += count
				continue
			}
		}
		p.missed[misses] = miss{uint16(n), uint16(i)}
		n, misses = n+1, misses+1
	}
	return n, misses
}
