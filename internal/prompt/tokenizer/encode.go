package tokenizer

import "slices"

const (
	// batchWords is about how many words are split before any is looked up.
	batchWords = 1024
	// maxPooledBytes is the longest text whose buffers are kept for the next call.
	maxPooledBytes = 1 << 20
)

// An encoder holds the state and buffers of one call.
type encoder struct {
	// These two come first, to start on cache lines.
	probe probe
	batch mergeBatch
	*Tokenizer
	merger
	out        []uint32
	normalized [2][]byte
	prefixed   []byte
	pieces     [maxSplitters - 1][]int // the output of each splitter but the last
	bounds     []int                   // the waiting words: word i is text[bounds[i]:bounds[i+1]]
	hashes     [batchWords]uint64      // in the word table, of the words that the probe missed
	homes      [batchWords]uint32      // their slots there

	batched [mergeBatchWords]struct { // where to cache each word of the batch
		key  cacheKey
		slot *cacheSlot
	}
	recent [1024]uint8 // the last word of the batch with each hash, so that a repeated word is merged once
	gaps   []gap
	tail   []uint32
}

func newEncoder(t *Tokenizer) *encoder {
	e := &encoder{Tokenizer: t}
	e.batch.init()
	return e
}

// A gap is one place in the output that waits for the ids of a word of the batch.
type gap struct{ at, word int }

// encode appends the ids of text, which is the start of the prompt if first is set.
func (t *Tokenizer) encode(dst []uint32, text []byte, first bool) []uint32 {
	e := t.encoders.Get().(*encoder)
	e.out = slices.Grow(dst, len(text)/4)
	for scan := t.rawAdded.scan(text); ; first = false {
		plain, token := scan.next()
		for slice := range t.slices(plain) {
			e.encodeSegment(slice, first)
		}
		if token == nil {
			break
		}
		e.out = append(e.out, token.id)
	}
	return e.finish(len(text))
}

// finish returns the ids of a text of that size, and gives e back.
func (e *encoder) finish(size int) (ids []uint32) {
	e.fillGaps()
	ids, e.out = e.out, nil
	if size <= maxPooledBytes {
		e.encoders.Put(e)
	}
	return ids
}

// encodeSegment encodes the text between two raw added tokens.
func (e *encoder) encodeSegment(text []byte, first bool) {
	if len(text) == 0 {
		return
	}
	for scan := e.normalizedAdded.scan(e.normalize(&e.normalized, text)); ; first = false {
		plain, token := scan.next()
		e.encodePlain(plain, first)
		if token == nil {
			return
		}
		e.out = append(e.out, token.id)
	}
}

// encodePlain encodes normalized text that holds no added token.
func (e *encoder) encodePlain(text []byte, first bool) {
	if len(text) == 0 {
		return
	}
	if e.metaspace {
		text = metaspaceToSpace(&e.prefixed, text)
	}
	if text[0] != ' ' && (e.prefix == prefixAlways || e.prefix == prefixFirst && first) {
		e.prefixed = slices.Insert(append(e.prefixed[:0], text...), 0, ' ')
		text = e.prefixed
	}
	e.bounds = append(e.bounds[:0], 0)
	e.split(text, 0, 0, len(text))
	e.flush(text)
}

// split runs text[at:end] through the splitters from stage on, and queues the words.
func (e *encoder) split(text []byte, stage, at, end int) {
	split := e.splitters[stage]
	for at < end {
		if stage == len(e.splitters)-1 {
			e.bounds = split(e.bounds, text[:end], at)
			at = e.bounds[len(e.bounds)-1]
			if len(e.bounds) > batchWords/2 {
				e.flush(text)
			}
			continue
		}
		e.pieces[stage] = split(e.pieces[stage][:0], text[:end], at)
		for _, pieceEnd := range e.pieces[stage] {
			e.split(text, stage+1, at, pieceEnd)
			at = pieceEnd
		}
	}
}

// flush encodes the waiting words.
func (e *encoder) flush(text []byte) {
	bounds := e.bounds
	for len(bounds) > 1 {
		words := min(len(bounds)-1, batchWords)
		start, most := len(e.out), min(bounds[words]-bounds[0], words*maxCachedIDs)
		e.out = slices.Grow(e.out, most+maxCachedIDs+1)
		n, missed := e.probe.run(e.cache, text, bounds[:words+1], e.out[start:cap(e.out)])
		e.out = e.out[:start+n]
		for j, m := range missed {
			e.hashes[j] = e.probe.keys[m.word].short().hash()
		}
		locateIn(e.words.slots, &e.words.index, e.hashes[:len(missed)], e.homes[:])
		for j, m := range missed {
			at := len(e.out) - n + int(m.at) // Only the ids before it have changed in number.
			key, hash := &e.probe.keys[m.word], e.probe.hashes[m.word]
			if s := e.words.slots[e.homes[j]]; s.holds(key.short()) {
				e.out[at] = s.id()
				e.cache.slot(hash).store(key, e.out[at:at+1])
			} else {
				e.encodeWord(at, text[bounds[m.word]:bounds[m.word+1]], key, hash)
			}
		}
		bounds = bounds[words:]
	}
	e.bounds = append(e.bounds[:0], bounds[0])
}

// encodeWord replaces e.out[at], now or later, with the ids of a word that is in neither the cache nor the word table.
func (e *encoder) encodeWord(at int, word []byte, key *cacheKey, hash uint32) {
	var slot *cacheSlot
	recent := &e.recent[hash%uint32(len(e.recent))]
	if worthCaching(word) {
		slot = e.cache.slot(hash)
		if i := int(*recent); i < e.batch.count && e.batched[i].slot == slot && e.batched[i].key == *key {
			e.leaveGap(at, i)
			return
		}
	}
	if e.words.mayBeOther(hash) {
		if id, ok := e.vocab.find(word); ok {
			e.out[at] = id
			if slot != nil {
				slot.store(key, e.out[at:at+1])
			}
			return
		}
	}
	e.symbols = e.merges.appendSymbols(e.symbols[:0], word)
	if len(e.symbols) == 0 || len(e.symbols) > maxBatchSymbols {
		e.tail = append(e.tail[:0], e.out[at+1:]...)
		e.out = append(e.appendMerged(e.out[:at], e.merges), e.tail...)
		return
	}
	i := e.batch.count
	e.batch.add(e.merges, e.symbols)
	e.batched[i].slot, e.batched[i].key, *recent = slot, *key, uint8(i)
	e.leaveGap(at, i)
}

// leaveGap notes that the ids of a word in the batch belong at e.out[at].
func (e *encoder) leaveGap(at, word int) {
	e.gaps = append(e.gaps, gap{at, word})
	if e.batch.count == mergeBatchWords || len(e.gaps) == batchWords {
		e.fillGaps()
	}
}

// fillGaps merges the batch, puts the ids in their places and caches them.
func (e *encoder) fillGaps() {
	if len(e.gaps) == 0 {
		return
	}
	e.batch.run(e.merges)
	first := e.gaps[0].at
	e.tail, e.out = append(e.tail[:0], e.out[first:]...), e.out[:first]
	done := 0
	for _, g := range e.gaps {
		e.out, done = append(e.out, e.tail[done:g.at-first]...), g.at-first+1
		start := len(e.out)
		e.out = e.batch.appendIDs(e.out, g.word)
		if word := &e.batched[g.word]; word.slot != nil {
			word.slot.store(&word.key, e.out[start:])
			word.slot = nil
		}
	}
	e.out = append(e.out, e.tail[done:]...)
	e.gaps, e.batch.count = e.gaps[:0], 0
}
