package prompt

import (
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
)

// A Digest names a set of Files.
type Digest [sha256.Size]byte

// Digest returns the name of the files. It is part of the bus format.
func (f Files) Digest() Digest {
	sum := sha256.New()
	for _, name := range slices.Sorted(maps.Keys(f)) {
		_, _ = fmt.Fprintf(sum, "%s\x00%d\x00", name, len(f[name]))
		sum.Write(f[name])
	}
	return Digest(sum.Sum(nil))
}
