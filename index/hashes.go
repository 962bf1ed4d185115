package index

import (
	"unsafe"
)

// commonPrefix returns how many leading hashes a and b share.
func commonPrefix[H ~uint64](a, b []H) int {
	n, i := min(len(a), len(b)), 0
	// Comparing strings uses the runtime's vector code, but does not say where they differ.
	if n == 0 || a[n-1] == b[n-1] && asString(a[:n]) == asString(b[:n]) {
		return n
	}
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

// lastIndex returns the index of the last h in s, or -1.
func lastIndex[H ~uint64](s []H, h H) int {
	i := len(s)
	for ; i >= 4; i -= 4 {
		if four := s[i-4 : i : i]; four[0] == h || four[1] == h || four[2] == h || four[3] == h {
			break
		}
	}
	for i--; i >= 0 && s[i] != h; {
		i--
	}
	return i
}
