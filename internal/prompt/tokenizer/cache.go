package tokenizer

import (
	"encoding/binary"
	"slices"
	"sync/atomic"
)

const (
	// cacheSlots caps the word cache at 2 MiB.
	cacheSlots     = 1 << 15
	maxCachedBytes = 31
	maxCachedIDs   = 9
	cacheCountBits = 4
)

// A wordCache remembers the ids of recently merged words. Each word has one
// slot, and pushes out whatever was there.
type wordCache []cacheSlot

// A cacheSlot fills one cache line. Nobody waits for it: a reader that meets a
// writer misses, and a writer that meets another gives up.
type cacheSlot struct {
	// state is a version above the count of ids. The count is zero while the
	// slot is being written, and the version changes with each write.
	state atomic.Uint64
	key   [4]atomic.Uint64
	ids   [maxCachedIDs / 3]atomic.Uint64
}

// worthCaching reports whether a word fits a slot and may come again. A run of Han characters is a clause, and seldom does.
func worthCaching(word []byte) bool {
	return len(word) <= maxWordBytes || len(word) <= maxCachedBytes && !startsWithHan(word[len(word)-6:])
}

// A cacheKey is a word padded with zeros, with its length in the last byte.
type cacheKey [4]uint64

var cacheMasks = func() (masks [maxCachedBytes + 1]cacheKey) {
	for n := range masks {
		masks[n] = cacheKey{lowBytes(n), lowBytes(n - 8), lowBytes(n - 16), lowBytes(n - 24)}
	}
	return masks
}()

// set makes the key of the first n bytes of text.
func (k *cacheKey) set(text []byte, n int) {
	if len(text) < 32 {
		var padded [32]byte
		copy(padded[:], text)
		text = padded[:]
	}
	word, mask := (*[32]byte)(text), &cacheMasks[n]
	k[0] = binary.LittleEndian.Uint64(word[0:]) & mask[0]
	k[1] = binary.LittleEndian.Uint64(word[8:]) & mask[1]
	k[2] = binary.LittleEndian.Uint64(word[16:]) & mask[2]
	k[3] = binary.LittleEndian.Uint64(word[24:])&mask[3] | uint64(n)<<56
}

func (k *cacheKey) hash() uint64 { return (k[0]*mix1+k[2])*mix2 + (k[1]*mix2+k[3])*mix1 }

func (k *cacheKey) tag() uint8 { return uint8(k.hash() >> 56) }

func (c wordCache) slot(k *cacheKey) *cacheSlot { return &c[reduce(k.hash(), len(c))] }

// appendIDs appends the ids of a word if the slot holds it.
func (s *cacheSlot) appendIDs(dst []uint32, k *cacheKey) []uint32 {
	state := s.state.Load()
	if (s.key[0].Load()^k[0])|(s.key[1].Load()^k[1])|(s.key[2].Load()^k[2])|(s.key[3].Load()^k[3]) != 0 {
		return dst
	}
	dst = slices.Grow(dst, maxCachedIDs)
	ids := (*[maxCachedIDs]uint32)(dst[len(dst) : len(dst)+maxCachedIDs])
	for i := range s.ids {
		three := s.ids[i].Load()
		ids[3*i], ids[3*i+1], ids[3*i+2] = uint32(three&idMask), uint32(three>>idBits&idMask), uint32(three>>(2*idBits))
	}
	if s.state.Load() != state {
		return dst
	}
	return dst[:len(dst)+int(state%(1<<cacheCountBits))]
}

func (s *cacheSlot) store(k *cacheKey, ids []uint32) {
	if len(ids) == 0 || len(ids) > maxCachedIDs {
		return
	}
	state := s.state.Load()
	writing := (state>>cacheCountBits + 1) << cacheCountBits
	if state != 0 && state%(1<<cacheCountBits) == 0 || !s.state.CompareAndSwap(state, writing) {
		return
	}
	var packed [len(s.ids)]uint64
	for i, id := range ids {
		packed[i/3] |= uint64(id) << (i % 3 * idBits)
	}
	for i := range s.key {
		s.key[i].Store(k[i])
	}
	for i := range (len(ids) + 2) / 3 {
		s.ids[i].Store(packed[i])
	}
	s.state.Store(writing | uint64(len(ids)))
}
