//go:build !purego

package jsonscan

import "golang.org/x/sys/cpu"

// skipVectors reads s from i, 32 bytes at a time, and returns the first offset
// that holds a control character, a backslash that is not part of \n, \r, \t
// or \", or another byte that a quote follows. If there is none it returns
// where it stopped, at most 32 bytes before the end.
//
//go:noescape
func skipVectors(s string, i int) int

// skipOrdinary passes the ordinary byte at i and any well-formed text after
// it, short of the string's closing quote. It never stops inside an escape.
func skipOrdinary(s string, i int) int {
	if !cpu.X86.HasAVX2 || len(s)-i <= 32 {
		return skipWords(s, i)
	}
	j := skipVectors(s, i)
	if j == i || s[j-1] == '\\' {
		return j + 1
	}
	return j
}
