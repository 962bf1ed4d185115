package index

import (
	"slices"
	"unsafe"
)

// commonPrefix returns how many leading hashes a and b share.
func commonPrefix[H ~uint64](a, b []H) int {
	n, i := min(len(a), len(b)), 0
	// Comparing strings uses the runtime's vector code, but does not say where they differ.
	for _, stride := range [...]int{256, 16} {
		for i+stride <= n && asString(a[i:i+stride]) == asString(b[i:i+stride]) {
			i += stride
		}
	}
	for i < n && a[i] == b[i] {
		i++
	}
	return i
}

func asString[H ~uint64](hashes []H) string {
	return unsafe.String((*byte)(unsafe.Pointer(unsafe.SliceData(hashes))), hashBytes*len(hashes))
}

// extend is append with an eighth to spare at most, where append may double.
func extend[T any](s, more []T) []T {
	if len(s) > 0 && len(s)+len(more) > cap(s) {
		s = append(make([]T, 0, len(s)+max(len(more), len(s)/8, 4)), s...)
	}
	return append(s, more...)
}

// fit moves s to a smaller array if over a third of its own is unused.
func fit[T any](s []T) []T {
	if cap(s) > len(s)+len(s)/2+8 {
		return slices.Clone(s)
	}
	return s
}
