package tokenizer

import (
	"slices"
	"unsafe"
)

const (
	// Odd constants that spread a key over the high bits of a product.
	mix1 = 0x4f1bbcdcbfa53e0b
	mix2 = 0x42b2ae3d27d4eb4f

	hashesPerBucket = 4
)

// A perfectHash gives each of a fixed set of hashes a slot of its own, so a
// lookup reads one slot and never branches. Any other hash gets some slot too.
//
// Hashes fall into small buckets, and each bucket has a seed that was found,
// by trial, to send all its hashes to free slots.
type perfectHash struct {
	buckets []bucket
	slots   int
}

type bucket struct {
	seed   uint16
	filter uint16 // has a bit set for each hash
}

func filterBit(hash uint64) uint64 { return hash >> 32 % 16 }

// reduce maps a hash to [0, n) by its high bits.
func reduce(hash uint64, n int) int { return int(hash >> 32 * uint64(n) >> 32) }

// slot gives 0 for most hashes outside the set, which keeps their lookups in cache.
func (p *perfectHash) slot(hash uint64) int {
	b := p.buckets[reduce(hash, len(p.buckets))]
	return scatter(hash, b.seed, p.slots) & -(int(b.filter) >> filterBit(hash) & 1)
}

// locateIn sets the slot of each hash, and where it can starts to load those slots of table.
func locateIn[T any](table []T, p *perfectHash, hashes []uint64, slots []uint32) {
	if hasVectors {
		vectorLocate(p, hashes, slots[:len(hashes)], unsafe.Pointer(&table[0]), int(unsafe.Sizeof(table[0])))
		return
	}
	for i, hash := range hashes {
		slots[i] = uint32(p.slot(hash))
	}
}

func scatter(hash uint64, seed uint16, slots int) int {
	return reduce((hash^uint64(seed)*mix2)*mix1, slots)
}

// newPerfectHash gives equal hashes the same slot. It fails only on hashes that were chosen to collide.
func newPerfectHash(hashes []uint64) (p perfectHash, ok bool) {
	p = perfectHash{make([]bucket, len(hashes)/hashesPerBucket+1), len(hashes)*5/4 + 16}
	// Each bucket is a linked list of indexes into hashes, plus one.
	heads, next := make([]int32, len(p.buckets)), make([]int32, len(hashes))
	sizes := make([]uint8, len(p.buckets))
	for i, hash := range hashes {
		b := reduce(hash, len(heads))
		heads[b], next[i] = int32(i+1), heads[b]
		p.buckets[b].filter |= 1 << filterBit(hash)
		sizes[b] = min(sizes[b]+1, 4*hashesPerBucket)
	}
	taken := make([]bool, p.slots)
	var members []uint64
	for size := slices.Max(sizes); size > 0; size-- { // Large buckets are the hardest to place.
		for b := range sizes {
			if sizes[b] != size {
				continue
			}
			members = members[:0]
			for i := heads[b]; i != 0; i = next[i-1] {
				members = append(members, hashes[i-1])
			}
			slices.Sort(members)
			p.buckets[b].seed = place(slices.Compact(members), taken)
			if p.buckets[b].seed == 0 {
				return p, false
			}
		}
	}
	return p, true
}

// place finds a seed that sends a bucket to free slots, and takes them. It returns 0 if there is none.
func place(members []uint64, taken []bool) uint16 {
	for seed := uint16(1); seed != 0; seed++ {
		n := 0
		for ; n < len(members); n++ {
			slot := &taken[scatter(members[n], seed, len(taken))]
			if *slot {
				break
			}
			*slot = true
		}
		if n == len(members) {
			return seed
		}
		for _, hash := range members[:n] {
			taken[scatter(hash, seed, len(taken))] = false
		}
	}
	return 0
}
