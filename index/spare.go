package index

import (
	"math/bits"
	"sync"
	"unsafe"
)

// spare holds arrays of hashes that are out of use, by size class. A full cache
// frees as much as it stores, so reusing them leaves the collector little to do.
var spare [4 * 32]sync.Pool

// sizeClass rounds n up to one of four sizes for each power of two.
func sizeClass(n int) (class, size int) {
	shift := max(bits.Len(uint(n-1))-3, 0)
	steps := (n-1)>>shift + 1
	return 4*shift + steps, steps << shift
}

// newHashes returns an empty slice with room for n hashes, which is at least 1.
func newHashes[H ~uint64](n int) []H {
	class, size := sizeClass(n)
	first, ok := spare[class].Get().(*uint64)
	if !ok {
		class, larger := sizeClass(size + 1)
		if first, ok = spare[class].Get().(*uint64); !ok {
			return make([]H, 0, size)
		}
		size = larger
	}
	return unsafe.Slice((*H)(unsafe.Pointer(first)), size)[:0]
}

// recycle gives up the array of old, if there is one and kept is not in it.
// Both slices come from extend or fit, or are nil.
func recycle[H ~uint64](old, kept []H) {
	if first := unsafe.SliceData(old); first != nil && first != unsafe.SliceData(kept) {
		class, _ := sizeClass(cap(old))
		spare[class].Put((*uint64)(unsafe.Pointer(first)))
	}
}

// replace sets *s, and recycles the array that this leaves behind.
func replace[H ~uint64](s *[]H, with []H) {
	recycle(*s, with)
	*s = with
}

// extend is append, with less to spare.
func extend[H ~uint64](s, more []H) []H {
	if n := len(s) + len(more); n > cap(s) {
		s = append(newHashes[H](n), s...)
	}
	return append(s, more...)
}

// fit returns s, in a smaller array if its own is loose.
func fit[H ~uint64](s []H) []H {
	if loose(s) {
		return extend(nil, s)
	}
	return s
}

func loose[T any](s []T) bool { return cap(s) > 2*len(s)+32 }

// spares keeps a few records that are out of use, for the same reason as spare.
type spares[T any] struct {
	kept  [16]*T
	count int
}

// take returns a record as it was put, or a new one.
func (s *spares[T]) take() *T {
	if s.count == 0 {
		return new(T)
	}
	s.count--
	record := s.kept[s.count]
	s.kept[s.count] = nil
	return record
}

// put keeps a record if there is room.
func (s *spares[T]) put(record *T) {
	if s.count < len(s.kept) {
		s.kept[s.count] = record
		s.count++
	}
}
