package tokenizer

import "slices"

const (
	// batchWords is about how many words are split before any is looked up.
	batchWords = 512
	// maxPooledBytes is the longest text whose buffers are kept for the next call.
	maxPooledBytes = 1 << 20
)

// An encoder holds the state and buffers of one call.
type encoder struct {
	batch mergeBatch // It comes first, to start on a cache line.
	*Tokenizer
	merger
	out        []uint32
	normalized [2][]byte
	prefixed   []byte
	pieces     [maxSplitters - 1][]int // the output of each splitter but the last
	bounds     []int                   // the waiting words: word i is text[bounds[i]:bounds[i+1]]
	probe      probe
	keys       [batchWords]cacheKey // of the words that the probe missed
	slots      [batchWords]*cacheSlot

	batched [mergeBatchWords]struct { // where to cache each word of the batch
		key  cacheKey
		slot *cacheSlot
	}
	recent [256]uint8 // the last word of the batch with each tag, so that a repeated word is merged once
	gaps   []gap
	tail   []uint32
}

func newEncoder(t *Tokenizer) *encoder {
	e := &encoder{Tokenizer: t}
	e.batch.init()
	return e
}

// A gap is a place in the output that waits for a word of the batch.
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
		n := min(len(bounds)-1, batchWords)
		missed := e.probe.run(e.words, text, bounds[:n+1])
		for j, i := range missed {
			e.slots[j] = nil
			if start, end := bounds[i], bounds[int(i)+1]; worthCaching(text[start:end]) {
				e.keys[j].set(text[start:], end-start)
				e.slots[j] = e.cache.slot(&e.keys[j])
				prefetch(e.slots[j])
			}
		}
		done := 0
		for j, miss := range missed {
			i := int(miss)
			e.out = append(e.out, e.probe.ids[done:i]...)
			e.encodeWord(text[bounds[i]:bounds[i+1]], &e.keys[j], e.slots[j])
			done = i + 1
		}
		e.out = append(e.out, e.probe.ids[done:n]...)
		bounds = bounds[n:]
	}
	e.bounds = append(e.bounds[:0], bounds[0])
}

// encodeWord encodes a word that the probe missed. If it is not for the cache, slot is nil and key is not set.
func (e *encoder) encodeWord(word []byte, key *cacheKey, slot *cacheSlot) {
	start := len(e.out)
	if slot != nil {
		e.out = slot.appendIDs(e.out, key)
		if len(e.out) > start {
			return
		}
		if i := int(e.recent[key.tag()]); i < e.batch.count && e.batched[i].slot == slot && e.batched[i].key == *key {
			e.leaveGap(i)
			return
		}
	}
	if e.wholeWords || len(word) > maxCachedBytes {
		if id, ok := e.vocab.find(word); ok {
			e.out = append(e.out, id)
			if slot != nil {
				slot.store(key, e.out[start:])
			}
			return
		}
	}
	e.symbols = e.merges.appendSymbols(e.symbols[:0], word)
	if len(e.symbols) == 0 || len(e.symbols) > maxBatchSymbols {
		e.out = e.appendMerged(e.out, e.merges)
		return
	}
	i := e.batch.count
	e.batch.add(e.merges, e.symbols)
	e.batched[i].slot = slot
	if slot != nil {
		e.batched[i].key, e.recent[key.tag()] = *key, uint8(i)
	}
	e.leaveGap(i)
}

// leaveGap notes that the ids of a word in the batch belong at the end of e.out.
func (e *encoder) leaveGap(word int) {
	e.gaps = append(e.gaps, gap{len(e.out), word})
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
		e.out, done = append(e.out, e.tail[done:g.at-first]...), g.at-first
		start := len(e.out)
		e.out = e.batch.words[g.word].appendIDs(e.out)
		if word := &e.batched[g.word]; word.slot != nil {
			word.slot.store(&word.key, e.out[start:])
			word.slot = nil
		}
	}
	e.out = append(e.out, e.tail[done:]...)
	e.gaps, e.batch.count = e.gaps[:0], 0
}
