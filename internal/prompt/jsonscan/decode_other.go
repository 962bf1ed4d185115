//go:build !amd64 || purego

package jsonscan

// decodeOrdinary leaves all the work to AppendDecoded's own loop.
func decodeOrdinary([]byte, string) (written, read int) { return 0, 0 }
