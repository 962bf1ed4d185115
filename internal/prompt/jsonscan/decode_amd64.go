//go:build !purego

package jsonscan

import "golang.org/x/sys/cpu"

// keptBytes lists the bits that are set in each byte: it is the shuffle that keeps those of eight bytes.
var keptBytes = func() (lists [256][16]uint8) { //nolint:unused // The assembly reads it.
	for set := range lists {
		list := lists[set][:0]
		for i := range uint8(8) {
			if set>>i&1 != 0 {
				list = append(list, i)
			}
		}
	}
	return lists
}()

//go:noescape
func decodeVectors(dst []byte, s string) (written, read int)

// decodeOrdinary decodes a start of s, which may be empty, into dst, and never stops inside an escape.
// It goes up to the first \b, \f or \u, or to within 32 bytes of the end. It may overwrite len(s) bytes of dst.
func decodeOrdinary(dst []byte, s string) (written, read int) {
	if len(s) <= 32 || !cpu.X86.HasAVX2 {
		return 0, 0
	}
	return decodeVectors(dst[:len(s)], s)
}
