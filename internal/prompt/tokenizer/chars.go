package tokenizer

import (
	"encoding/binary"
	"slices"
	"unicode/utf8"
)

// A charTable lets merging start from whole three-byte characters, which saves most of the work on CJK.
//
// In a byte-level model that changes no id provided that the character's own
// two merges rank before every rule that uses it, and that no neighbour can
// take some of its bytes first.
type charTable struct {
	// chars holds an index into guards, above the id. Zero means that the character must start as bytes.
	chars  [1 << 16]uint32
	guards [1 << (32 - idBits)]guard
}

// A guard has a bit for each neighbouring byte, modulo 64, that may take some of a character's bytes.
type guard struct{ before, after uint64 }

// fill writes to dst the tokens that the characters from word[i] on can start
// as. It stops at the first that cannot, and returns how many it took.
func (t *charTable) fill(dst []uint32, word []byte, i int) (n int) {
	var before uint64 // the bit of the byte before
	if i > 0 {
		before = 1 << (word[i-1] % 64)
	}
	for ; i+3 < len(word); i, n = i+3, n+1 {
		x := binary.BigEndian.Uint32(word[i:])
		c := t.chars[uint16(x>>12&0xf000|x>>10&0xfc0|x>>8&0x3f)]
		g := &t.guards[c>>idBits]
		if x&0xf0c0c000 != 0xe0808000 || c == 0 || !utf8.RuneStart(byte(x)) || g.before&before|g.after>>(x%64)&1 != 0 {
			return n
		}
		dst[n], before = c&idMask, 1<<(x>>8%64)
	}
	if c := t.chars[uint16(threeByteRune(word[i:]))]; c != 0 && t.guards[c>>idBits].before&before == 0 {
		dst[n] = c & idMask
		n++
	}
	return n
}

// A crossMerge is a rule that joins part of a character to a neighbour's byte.
type crossMerge struct {
	rank      uint32
	neighbour byte
}

// neighbourMask returns the neighbours whose rules rank up to a limit.
func neighbourMask(rules []crossMerge, limit uint32) (mask uint64) {
	for _, r := range rules {
		if r.rank > limit {
			break
		}
		mask |= 1 << (r.neighbour % 64)
	}
	return mask
}

func newCharTable(m *merges, rules []rule, spelled []bool) *charTable {
	table := new(charTable)
	if m.byteLevel && slices.Contains(m.ids[:], noToken) {
		return table // A dropped byte would hide the true neighbour.
	}
	firstUse := slices.Repeat([]uint32{noRank}, len(spelled))
	fromBefore, fromAfter := map[uint32][]crossMerge{}, map[uint32][]crossMerge{} // by the token that is taken
	for i, r := range rules {
		if !m.byteLevel || !spelled[r.merged] {
			continue
		}
		rank := m.rankOf(i, r)
		firstUse[r.left], firstUse[r.right] = min(firstUse[r.left], rank), min(firstUse[r.right], rank)
		left, right := m.vocab.token(r.left), m.vocab.token(r.right)
		if len(right) < 3 && right[0] >= 0xe0 {
			fromBefore[r.right] = append(fromBefore[r.right], crossMerge{rank, left[len(left)-1]})
		}
		if len(left) < 3 && !utf8.RuneStart(left[0]) && utf8.RuneStart(right[0]) {
			fromAfter[r.left] = append(fromAfter[r.left], crossMerge{rank, right[0]})
		}
	}
	guards := map[guard]uint32{}
	set := func(char []byte, id uint32, g guard) {
		if guards[g] == 0 && len(guards)+1 < len(table.guards) {
			next := uint32(len(guards) + 1)
			guards[g], table.guards[next] = next, g
		}
		if guards[g] != 0 {
			table.chars[threeByteRune(char)] = guards[g]<<idBits | id
		}
	}
	for i, ok := range spelled {
		id := uint32(i)
		char := m.vocab.token(id)
		if !ok || len(char) != 3 || threeByteRune(char) == 0 {
			continue
		}
		if !m.byteLevel {
			set(char, id, guard{})
			continue
		}
		a, b, c := m.ids[char[0]], m.ids[char[1]], m.ids[char[2]]
		first := min(m.rank(a, b), m.rank(b, c))
		if first == noRank {
			continue
		}
		left, right := a, m.made(first) // the two parts after the first merge
		if first == m.rank(a, b) {
			left, right = m.made(first), c
		}
		second := m.rank(left, right)
		if max(first, second) >= firstUse[id] {
			continue
		}
		set(char, id, guard{
			before: neighbourMask(fromBefore[a], first) | neighbourMask(fromBefore[left], second),
			after:  neighbourMask(fromAfter[c], first) | neighbourMask(fromAfter[right], second),
		})
	}
	return table
}
