//go:build !amd64 || purego

package jsonscan

// skipOrdinary passes the ordinary byte at i and any well-formed text after
// it, short of the string's closing quote. It never stops inside an escape.
func skipOrdinary(s string, i int) int { return skipWords(s, i) }
