package tokenizer

import (
	"fmt"
	"unicode/utf8"
)

// rankBits bounds the number of merge rules: a rank and two ids fill 64 bits.
const rankBits = 64 - 2*idBits

// merges holds a model's merge rules, and the symbols that merging starts from.
type merges struct {
	alphabet
	vocab *vocab
	// pairs is open-addressed. A slot holds the left id, the right id and the rank, from the high end.
	pairs []uint64
	// filter has two bits set for each pair. It is small enough to stay in cache, and most pairs have no rule.
	filter []uint64
	merged []uint32 // the token that each rank makes
	chars  *charTable
	// lowRanks holds the rank of each pair of ids below 256, which in most byte-level models are the bytes.
	lowRanks *[1 << 16]uint32
}

const emptyPair = ^uint64(0)

func newMerges(rules []rule, a alphabet, v *vocab, spelled []bool) (*merges, error) {
	m := &merges{alphabet: a, vocab: v, pairs: make([]uint64, 2*len(rules)+1), merged: make([]uint32, len(rules))}
	m.filter = make([]uint64, len(rules)/6+1)
	for i := range m.pairs {
		m.pairs[i] = emptyPair
	}
	for rank, r := range rules {
		for _, id := range [...]uint32{r.left, r.right} {
			if !spelled[id] && len(v.token(id)) == 1 && a.ids[v.token(id)[0]] == id {
				return nil, fmt.Errorf("merge %d joins a fallback byte, which is not supported", rank+1)
			}
		}
		key := pairKey(r.left, r.right)
		*m.slot(key) = key<<rankBits | uint64(rank)
		word, bits := m.filterBits(key)
		*word |= bits
		m.merged[rank] = r.merged
	}
	m.lowRanks = new([1 << 16]uint32)
	for i := range m.lowRanks {
		m.lowRanks[i] = m.rank(uint32(i>>8), uint32(i&0xff))
	}
	m.chars = newCharTable(m, rules, spelled)
	return m, nil
}

func pairKey(left, right uint32) uint64 { return uint64(left)<<idBits | uint64(right) }

func (m *merges) home(key uint64) int { return reduce(key*mix1, len(m.pairs)) }

func (m *merges) slot(key uint64) *uint64 {
	for i := m.home(key); ; i++ {
		if i == len(m.pairs) {
			i = 0
		}
		if s := &m.pairs[i]; *s>>rankBits == key || *s == emptyPair {
			return s
		}
	}
}

// rank returns the rank of the rule that merges two tokens, or noRank.
func (m *merges) rank(left, right uint32) uint32 {
	key := pairKey(left, right)
	if m.mayHave(key) == 0 {
		return noRank
	}
	return uint32(*m.slot(key) & noRank)
}

// mayHave returns 0 if no rule has the key, and otherwise 1.
func (m *merges) mayHave(key uint64) int {
	word, bits := m.filterBits(key)
	return 1 - nonzero(bits&^*word)
}

func (m *merges) filterBits(key uint64) (word *uint64, bits uint64) {
	hash := key * mix2
	return &m.filter[reduce(hash, len(m.filter))], 1<<(hash>>32&63) | 1<<(hash>>38&63)
}

// appendSymbols appends the tokens that merging a word starts from.
func (m *merges) appendSymbols(dst []uint32, word []byte) []uint32 {
	for i := 0; i < len(word); {
		if word[i] >= 0xe0 {
			if id, ok := m.chars.find(word, i); ok {
				dst = append(dst, id)
				i += 3
				continue
			}
		}
		if !m.byteLevel && word[i] >= utf8.RuneSelf {
			_, size := utf8.DecodeRune(word[i:])
			if id, ok := m.vocab.find(word[i : i+size]); ok {
				dst = append(dst, id)
				i += size
				continue
			}
		}
		if id := m.ids[word[i]]; id != noToken {
			dst = append(dst, id)
		}
		i++
	}
	return dst
}
