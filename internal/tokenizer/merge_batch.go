package tokenizer

import "math/bits"

const (
	mergeBatchWords = 64
	// maxBatchSymbols is the longest word that a mergeBatch takes.
	maxBatchSymbols = 64
	placeBits       = 8
	noMerge         = noRank << placeBits
)

// A mergeBatch merges many short words side by side, one step of each a round.
// Each step needs the lookups of the step before, so a word merged alone spends
// its time waiting for memory. In a batch those waits overlap.
type mergeBatch struct {
	words   [mergeBatchWords]batchWord
	count   int
	queries [mergeBatchWords * maxBatchSymbols]pairQuery
	queued  int
	// fetched takes loads that are made only to fill the cache, so that the compiler keeps them.
	fetched uint64
}

// A batchWord keeps each token at the place of its first symbol.
type batchWord struct {
	ranks  [maxBatchSymbols]uint32 // of merging each token with the next, above its place
	ids    [maxBatchSymbols]uint32
	tokens uint64 // the places that hold a token
	size   int
}

// A pairQuery asks for the rank of the pair that starts at a place in a word.
type pairQuery struct {
	key         uint64
	word, place uint8
	likely      uint8
}

var noMerges = func() (ranks [16]uint32) {
	for i := range ranks {
		ranks[i] = noMerge
	}
	return ranks
}()

// add takes a word of 1 to maxBatchSymbols symbols. The batch must not be full.
func (b *mergeBatch) add(rules *merges, symbols []uint32) {
	w := &b.words[b.count]
	w.size, w.tokens = copy(w.ids[:], symbols), 1<<len(symbols)-1
	for i := 0; i < w.size; i += len(noMerges) {
		*(*[16]uint32)(w.ranks[i:]) = noMerges
	}
	for i, right := range symbols[1:] {
		if left := symbols[i]; left|right < 256 {
			w.ranks[i%maxBatchSymbols] = rules.lowRanks[uint16(left<<8|right)]<<placeBits | uint32(i)
		} else {
			b.queries[b.queued] = pairQuery{key: pairKey(left, right), word: uint8(b.count), place: uint8(i)}
			b.queued++
		}
	}
	b.count++
}

// run merges all the words.
func (b *mergeBatch) run(rules *merges) {
	var best [mergeBatchWords]uint32
	for active := uint64(1)<<b.count - 1; active != 0; {
		b.answer(rules)
		for left := active; left != 0; left &= left - 1 {
			i := bits.TrailingZeros64(left) % mergeBatchWords
			best[i] = b.words[i].best()
			active &^= (uint64(best[i]) + 1<<placeBits) >> 32 << i // It carries only from noRank.
		}
		for left := active; left != 0; left &= left - 1 {
			i := bits.TrailingZeros64(left) % mergeBatchWords
			b.words[i].ids[best[i]%maxBatchSymbols] = rules.merged[best[i]>>placeBits]
		}
		for left := active; left != 0; left &= left - 1 {
			i := bits.TrailingZeros64(left) % mergeBatchWords
			b.join(uint8(i), uint8(best[i]%maxBatchSymbols))
		}
	}
}

// answer looks up the queued pairs. The loops that wait for memory do nothing else.
func (b *mergeBatch) answer(rules *merges) {
	queries, n := b.queries[:b.queued], 0
	for i := range queries {
		queries[i].likely = uint8(rules.mayHave(queries[i].key))
	}
	for i := range queries {
		key, word, place, likely := queries[i].key, queries[i].word, queries[i].place, queries[i].likely
		queries[n].key, queries[n].word, queries[n].place = key, word, place
		n += int(likely)
	}
	var fetched uint64
	for i := range queries[:n] {
		fetched += rules.pairs[rules.home(queries[i].key)]
	}
	for _, q := range queries[:n] {
		b.words[q.word%mergeBatchWords].ranks[q.place%maxBatchSymbols] = uint32(*rules.slot(q.key))<<placeBits | uint32(q.place)
	}
	b.fetched, b.queued = fetched, 0
}

// best returns the least of the word's ranks.
func (w *batchWord) best() uint32 {
	best := uint32(noMerge)
	for i := 0; i < w.size; i += len(noMerges) {
		r := (*[16]uint32)(w.ranks[i:])
		best = min(best, min(r[0], r[1], r[2], r[3]), min(r[4], r[5], r[6], r[7]), min(r[8], r[9], r[10], r[11]), min(r[12], r[13], r[14], r[15]))
	}
	return best
}

// join removes the token after place, which has been merged into it, and queues the new pairs.
func (b *mergeBatch) join(word, place uint8) {
	const last = maxBatchSymbols - 1
	w := &b.words[word%mergeBatchWords]
	before, after := w.tokens&(1<<(place&last)-1), w.tokens&(^uint64(1)<<(place&last))
	gone := bits.TrailingZeros64(after) & last
	after &= after - 1
	w.tokens &^= 1 << gone
	prev, next := (bits.Len64(before|1)-1)&last, bits.TrailingZeros64(after)&last
	w.ranks[prev], w.ranks[place&last], w.ranks[gone] = noMerge, noMerge, noMerge
	id, n := w.ids[place&last], b.queued
	b.queries[n] = pairQuery{key: pairKey(w.ids[prev], id), word: word, place: uint8(prev)}
	n += nonzero(before)
	b.queries[n] = pairQuery{key: pairKey(id, w.ids[next]), word: word, place: place}
	b.queued = n + nonzero(after)
}

// nonzero returns 0 for 0 and otherwise 1, without a branch.
func nonzero(x uint64) int { return int((x | -x) >> 63) }

func (w *batchWord) appendIDs(dst []uint32) []uint32 {
	for left := w.tokens; left != 0; left &= left - 1 {
		dst = append(dst, w.ids[bits.TrailingZeros64(left)%maxBatchSymbols])
	}
	return dst
}
