// Package spelling finds the name that a mistyped one stands for.
package spelling

import (
	"strings"

	"github.com/agnivade/levenshtein"
)

// maxBytes is as much of a word as is compared.
const maxBytes = 64

// Nearest returns the first of the lower-case names that takes the fewest edits
// to reach from word, or "" if there are no names. It reports whether the two
// are so alike that the word is surely a slip, and not a misplaced secret.
func Nearest(word string, names []string) (nearest string, alike bool) {
	word = strings.ToLower(word[:min(len(word), maxBytes)])
	fewest := 0
	for i, name := range names {
		if edits := levenshtein.ComputeDistance(word, name); i == 0 || edits < fewest {
			nearest, fewest = name, edits
		}
	}
	return nearest, nearest != "" && fewest <= max(2, len(nearest)/2) && !strings.ContainsAny(word, "=:, \t")
}
