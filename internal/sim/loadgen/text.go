package loadgen

import (
	"math/rand/v2"
	"slices"

	"github.com/stoker-llm/stoker/internal/prompt/builtin"
	"github.com/stoker-llm/stoker/internal/sim/workload"
)

// A word is padded so that it can be copied with one move.
type word struct {
	text   [16]byte
	length uint8
}

// words has one entry for each value of a byte.
var words = func() (table [256]word) {
	for i := range table {
		table[i].length = uint8(copy(table[i].text[:], " "+builtin.Words[i]))
	}
	return table
}()

// appendPrompt appends a text of r.InputTokens words, each of which is one token.
// An id always gives the same words, so texts share what their requests share.
// The text needs no escaping in JSON.
func appendPrompt(dst []byte, r *workload.Request, seed uint64) []byte {
	const longest = len(word{}.text)
	var source rand.PCG
	for i, id := range r.IDs {
		source.Seed(id, id^seed)
		for left := min(r.TokensPerID, r.InputTokens-i*r.TokensPerID); left > 0; left -= 8 {
			dst = slices.Grow(dst, 8*longest)
			room, end, random := dst[:cap(dst)], len(dst), source.Uint64()
			for range min(left, 8) {
				w := &words[byte(random)]
				*(*[longest]byte)(room[end:]) = w.text
				end, random = end+int(w.length), random>>8
			}
			dst = room[:end]
		}
	}
	return dst
}
