package tokenizer

import (
	"math/bits"
	"slices"
)

const (
	mergeBatchWords = 128
	// maxBatchSymbols is the longest word that a mergeBatch takes.
	maxBatchSymbols = 64
	placeBits       = 8
	noMerge         = noRank << placeBits
)

// A mergeBatch merges many short words side by side, one step of each a round.
// Each step needs the lookups of the step before, so a word merged alone spends
// its time waiting for memory. In a batch those waits overlap, the more so as
// each loop of a round is short and has no branch on what it loads.
type mergeBatch struct {
	words  [mergeBatchWords]batchWord // The assembly needs them first.
	tokens [mergeBatchWords]uint64    // the places of each word that hold a token
	count  int
	// A query is a pairKey, with the word and the place of the pair where the rank would be.
	queries [mergeBatchWords * maxBatchSymbols]uint64
	slots   [mergeBatchWords * maxBatchSymbols]uint32 // of each query in the table of pairs
	queued  int
}

// A batchWord keeps each token at the place of its first symbol.
type batchWord struct {
	// ranks holds the rank of merging each token with the next, above its place.
	// Where there is no merge it holds noMerge or more, so a finished word leaves it ready for the next.
	ranks [maxBatchSymbols]uint32
	ids   [maxBatchSymbols]uint32
	_     [cacheLineBytes]byte // With a size that is a power of two, words would compete for few sets of the cache.
}

// A mergeStep is the next merge of a word.
type mergeStep struct{ best, word uint32 }

// init readies a zero batch.
func (b *mergeBatch) init() {
	for i := range b.words {
		for place := range b.words[i].ranks {
			b.words[i].ranks[place] = noMerge
		}
	}
}

func query(left, right, word uint32, place int) uint64 {
	return pairKey(left, right) | uint64(word)<<placeBits | uint64(place)
}

// add takes a word of 1 to maxBatchSymbols symbols. The batch must not be full.
func (b *mergeBatch) add(rules *merges, symbols []uint32) {
	word, n, left := uint32(b.count), b.queued, symbols[0]
	w := &b.words[word]
	b.tokens[word], w.ids[0] = 1<<len(symbols)-1, left
	for i, right := range symbols[1:] {
		if left|right < 256 {
			w.ranks[i] = rules.lowRanks[uint16(left<<8|right)]<<placeBits | uint32(i)
		} else {
			b.queries[n] = query(left, right, word, i)
			n++
		}
		w.ids[i+1], left = right, right
	}
	b.count, b.queued = b.count+1, n
}

// run merges all the words.
func (b *mergeBatch) run(rules *merges) {
	var all [mergeBatchWords]mergeStep
	steps := all[:b.count]
	for i := range steps {
		steps[i].word = uint32(i)
	}
	for len(steps) > 0 {
		if hasVectors {
			vectorAnswer(b, rules)
			steps = steps[:vectorNextSteps(b, steps)]
			vectorJoin(b, rules, steps)
		} else {
			b.answer(rules)
			steps = steps[:b.nextSteps(steps)]
			b.join(rules, steps)
		}
	}
}

// answer looks up the queued pairs.
func (b *mergeBatch) answer(rules *merges) {
	queries, slots, pairs := b.queries[:b.queued], b.slots[:b.queued], rules.pairs
	for i, q := range queries {
		slots[i] = uint32(rules.index.slot(pairHash(q)))
	}
	for i, q := range queries {
		place := uint32(q % maxBatchSymbols)
		b.words[q>>placeBits%mergeBatchWords].ranks[place] = rankIn(pairs[slots[i]], q&^noRank)<<placeBits | place
	}
}

// join takes the steps, and queues the new pairs.
func (b *mergeBatch) join(rules *merges, steps []mergeStep) {
	const last = maxBatchSymbols - 1
	n := 0
	for _, s := range steps {
		w, place, id := &b.words[s.word%mergeBatchWords], int(s.best&last), rules.made(s.best>>placeBits)
		tokens := &b.tokens[s.word%mergeBatchWords]
		before, after := *tokens&(1<<place-1), *tokens&(^uint64(1)<<place)
		gone := bits.TrailingZeros64(after) & last
		after &= after - 1
		*tokens &^= 1 << gone
		w.ids[place], w.ranks[place], w.ranks[gone] = id, noMerge, noMerge
		prev := (bits.Len64(before|1) - 1) & last
		b.queries[uint8(n)] = query(w.ids[prev], id, s.word, prev)
		n += nonzero(before)
		b.queries[uint8(n)] = query(id, w.ids[bits.TrailingZeros64(after)&last], s.word, place)
		n += nonzero(after)
	}
	b.queued = n
}

// nextSteps sets each step to its word's least rank. It moves those that have a merge to the front, and counts them.
func (b *mergeBatch) nextSteps(steps []mergeStep) (n int) {
	for _, s := range steps {
		w, best := &b.words[s.word], uint32(noMerge)
		for i := 0; b.tokens[s.word]>>i != 0; i += 8 {
			r := (*[8]uint32)(w.ranks[i:])
			best = min(best, min(r[0], r[1], r[2], r[3]), min(r[4], r[5], r[6], r[7]))
		}
		steps[n] = mergeStep{best, s.word}
		n += nonzero(uint64(noMerge - best))
	}
	return n
}

// nonzero returns 0 for 0 and otherwise 1, without a branch.
func nonzero(x uint64) int { return int((x | -x) >> 63) }

func (b *mergeBatch) appendIDs(dst []uint32, word int) []uint32 {
	ids := &b.words[word].ids
	if hasVectors {
		dst = slices.Grow(dst, maxBatchSymbols)
		return dst[:len(dst)+vectorListIDs((*[maxBatchSymbols]uint32)(dst[len(dst):cap(dst)]), ids, b.tokens[word])]
	}
	for left := b.tokens[word]; left != 0; left &= left - 1 {
		dst = append(dst, ids[bits.TrailingZeros64(left)%maxBatchSymbols])
	}
	return dst
}
