package tokenizer

import (
	"slices"
	"unicode/utf8"
)

// A charTable lets merging start from whole three-byte characters, which saves most of the work on CJK.
//
// In a byte-level model that changes no id provided that the character's own
// two merges rank before every rule that uses it, and that no neighbour can
// take some of its bytes first.
type charTable [1 << 16]struct {
	before uint64 // a bit for each byte, modulo 64, that may take bytes when it comes before
	after  uint32 // the same after, modulo 32
	id     uint32 // plus one; zero if the character must start as bytes
}

// find returns the token that the character at word[i] can start as.
func (t *charTable) find(word []byte, i int) (uint32, bool) {
	c := &t[uint16(threeByteRune(word[i:]))]
	if c.id == 0 || i > 0 && c.before>>(word[i-1]%64)&1 != 0 {
		return 0, false
	}
	return c.id - 1, i+3 == len(word) || c.after>>(word[i+3]%32)&1 == 0 && utf8.RuneStart(word[i+3])
}

// A theft is a rule that joins part of a character to a neighbour's byte.
type theft struct {
	rank      uint32
	neighbour byte
}

// thieves returns the neighbours whose rules rank up to a limit.
func thieves(thefts []theft, limit uint32) (mask uint64) {
	for _, t := range thefts {
		if t.rank > limit {
			break
		}
		mask |= 1 << (t.neighbour % 64)
	}
	return mask
}

func newCharTable(m *merges, rules []rule, spelled []bool) *charTable {
	table := new(charTable)
	if m.byteLevel && slices.Contains(m.ids[:], noToken) {
		return table // A dropped byte would hide the true neighbour.
	}
	firstUse := slices.Repeat([]uint32{noRank}, len(spelled))
	fromBefore, fromAfter := map[uint32][]theft{}, map[uint32][]theft{} // by the token that is taken
	for rank, r := range rules {
		if !m.byteLevel || !spelled[r.merged] {
			continue
		}
		rank := uint32(rank)
		firstUse[r.left], firstUse[r.right] = min(firstUse[r.left], rank), min(firstUse[r.right], rank)
		left, right := m.vocab.token(r.left), m.vocab.token(r.right)
		if len(right) < 3 && right[0] >= 0xe0 {
			fromBefore[r.right] = append(fromBefore[r.right], theft{rank, left[len(left)-1]})
		}
		if len(left) < 3 && !utf8.RuneStart(left[0]) && utf8.RuneStart(right[0]) {
			fromAfter[r.left] = append(fromAfter[r.left], theft{rank, right[0]})
		}
	}
	for i, ok := range spelled {
		id := uint32(i)
		char := m.vocab.token(id)
		if !ok || len(char) != 3 || threeByteRune(char) == 0 {
			continue
		}
		entry := &table[threeByteRune(char)]
		if !m.byteLevel {
			entry.id = id + 1
			continue
		}
		a, b, c := m.ids[char[0]], m.ids[char[1]], m.ids[char[2]]
		first := min(m.rank(a, b), m.rank(b, c))
		if first == noRank {
			continue
		}
		left, right := a, m.merged[first] // the two parts after the first merge
		if first == m.rank(a, b) {
			left, right = m.merged[first], c
		}
		second := m.rank(left, right)
		if max(first, second) >= firstUse[id] {
			continue
		}
		after := thieves(fromAfter[c], first) | thieves(fromAfter[right], second)
		entry.before = thieves(fromBefore[a], first) | thieves(fromBefore[left], second)
		entry.after, entry.id = uint32(after|after>>32), id+1
	}
	return table
}
