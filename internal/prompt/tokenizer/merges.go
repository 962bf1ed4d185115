package tokenizer

import (
	"errors"
	"fmt"
	"slices"
	"unicode/utf8"
)

// rankBits bounds the number of merge rules: a rank and two ids fill 64 bits.
const rankBits = 64 - 2*idBits

var errCollisions = errors.New("too many tokens or merges have nearly the same hash")

// merges holds a model's merge rules, and the symbols that merging starts from.
type merges struct {
	alphabet
	vocab *vocab
	index perfectHash
	pairs []uint64 // each holds a pairKey and a rank, or is all ones
	// merged holds the token that each rank makes. In most models later rules
	// make higher ids. Then it is nil, and a rule's rank is the id that it makes.
	merged []uint32
	chars  *charTable
	// lowRanks holds the rank of each pair of ids below 256, which in most byte-level models are the bytes.
	lowRanks *[1 << 16]uint32
}

// newMerges also reports which tokens are reachable, meaning that merging their bytes makes them.
func newMerges(rules []rule, a alphabet, v *vocab, spelled []bool) (m *merges, reachable []bool, err error) {
	for rank, r := range rules {
		for _, id := range [...]uint32{r.left, r.right} {
			if !spelled[id] && len(v.token(id)) == 1 && a.ids[v.token(id)[0]] == id {
				return nil, nil, fmt.Errorf("merge %d joins a fallback byte, which is not supported", rank+1)
			}
		}
	}
	m = &merges{alphabet: a, vocab: v, chars: new(charTable), lowRanks: new([1 << 16]uint32)}
	if err := m.setRules(rules); err != nil {
		return nil, nil, err
	}
	live, reachable := m.liveRules(rules, spelled)
	if len(live) < len(rules) {
		if err := m.setRules(live); err != nil {
			return nil, nil, err
		}
	}
	m.chars = newCharTable(m, live, spelled)
	return m, reachable, nil
}

// setRules fills the tables of ranks. Of two rules for one pair, the later counts.
func (m *merges) setRules(rules []rule) error {
	hashes, ascending := make([]uint64, len(rules)), true
	m.merged = make([]uint32, len(rules))
	for i, r := range rules {
		hashes[i], m.merged[i] = pairHash(pairKey(r.left, r.right)), r.merged
		ascending = ascending && (i == 0 || r.merged > rules[i-1].merged)
	}
	if ascending {
		m.merged = nil
	}
	var ok bool
	m.index, ok = newPerfectHash(hashes)
	if !ok {
		return errCollisions
	}
	m.pairs = slices.Repeat([]uint64{^uint64(0)}, m.index.slots)
	for i := range m.lowRanks {
		m.lowRanks[i] = noRank
	}
	for i, r := range rules {
		rank := m.rankOf(i, r)
		m.pairs[m.index.slot(hashes[i])] = pairKey(r.left, r.right) | uint64(rank)
		if r.left|r.right < 256 {
			m.lowRanks[r.left<<8|r.right] = rank
		}
	}
	return nil
}

// liveRules drops the rules that can never apply, which in some models are over half.
//
// Wherever a token is made, its bytes were merged in the same order as they
// would be alone. So only the last rule that applies to them alone ever makes it.
func (m *merges) liveRules(rules []rule, spelled []bool) (live []rule, reachable []bool) {
	var w merger
	reachable, made := make([]bool, len(spelled)), make([]uint32, len(spelled))
	for id, ok := range spelled {
		w.symbols = m.appendSymbols(w.symbols[:0], m.vocab.token(uint32(id)))
		if ok && len(w.symbols) > 0 {
			parts := w.merge(m, w.symbols)
			reachable[id], made[id] = parts[0].id == uint32(id) && int(parts[0].next) == len(parts), w.lastRank
		}
	}
	for b, id := range m.ids {
		if id != noToken && !slices.Equal(m.vocab.token(id), []byte{byte(b)}) {
			return rules, reachable // An unknown-token stands for this byte, so a token's text does not say how it is made.
		}
	}
	for i, r := range rules {
		if reachable[r.merged] && made[r.merged] == m.rankOf(i, r) {
			live = append(live, r)
		}
	}
	return live, reachable
}

// rankOf returns the rank of the rule at index i of the last list that was set.
func (m *merges) rankOf(i int, r rule) uint32 {
	if m.merged == nil {
		return r.merged
	}
	return uint32(i)
}

// made returns the token that the rule of a rank makes.
func (m *merges) made(rank uint32) uint32 {
	if m.merged == nil {
		return rank
	}
	return m.merged[rank]
}

// pairKey leaves room for a rank below the two ids.
func pairKey(left, right uint32) uint64 { return (uint64(left)<<idBits | uint64(right)) << rankBits }

func pairHash(key uint64) uint64 { return key >> rankBits * mix1 }

// rankIn returns the rank in a slot of pairs, or noRank if it holds another key.
func rankIn(slot, key uint64) uint32 { return uint32(min(slot^key, noRank)) }

// rank returns the rank of the rule that merges two tokens, or noRank.
func (m *merges) rank(left, right uint32) uint32 {
	key := pairKey(left, right)
	return rankIn(m.pairs[m.index.slot(pairHash(key))], key)
}

// appendSymbols appends the tokens that merging a word starts from.
func (m *merges) appendSymbols(dst []uint32, word []byte) []uint32 {
	n := len(dst)
	dst = slices.Grow(dst, len(word))[:n+len(word)]
	for i := 0; i < len(word); {
		id, size := m.ids[word[i]], 1
		if word[i] >= 0xc0 {
			if chars := m.chars.fill(dst[n:], word, i); chars > 0 {
				n, i = n+chars, i+3*chars
				continue
			}
			if !m.byteLevel {
				id, size = m.firstSymbol(word[i:])
			}
		}
		dst[n], i = id, i+size
		n += nonzero(uint64(id ^ noToken))
	}
	return dst[:n]
}

// firstSymbol returns a SentencePiece model's token for the character at the start of text, or else for its first byte.
func (m *merges) firstSymbol(text []byte) (id uint32, size int) {
	_, size = utf8.DecodeRune(text)
	if id, ok := m.vocab.find(text[:size]); ok {
		return id, size
	}
	return m.ids[text[0]], 1
}
