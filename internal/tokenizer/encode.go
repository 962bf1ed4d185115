package tokenizer

import "slices"

const (
	// batchWords is about how many words are split before any is looked up.
	batchWords = 256
	// maxPooledBytes is the longest text whose buffers are kept for the next call.
	maxPooledBytes = 1 << 20
)

// An encoder holds the state and buffers of one call.
type encoder struct {
	*Tokenizer
	merger
	out        []uint32
	normalized [2][]byte
	prefixed   []byte
	pieces     [maxSplitters - 1][]int // the output of each splitter but the last
	bounds     []int                   // the waiting words: word i is text[bounds[i]:bounds[i+1]]
	found      [batchWords]uint32
	missed     [batchWords]uint8
	keys       [batchWords]cacheKey // of the missed words
}

// encode appends the ids of text, which is the start of the prompt if first is set.
func (t *Tokenizer) encode(dst []uint32, text []byte, first bool) []uint32 {
	e := t.encoders.Get().(*encoder)
	e.out = slices.Grow(dst, len(text)/4)
	for scan := t.rawAdded.scan(text); ; first = false {
		plain, token := scan.next()
		e.encodeSegment(plain, first)
		if token == nil {
			break
		}
		e.out = append(e.out, token.id)
	}
	dst, e.out = e.out, nil
	if len(text) <= maxPooledBytes {
		t.encoders.Put(e)
	}
	return dst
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
		misses := e.words.probe(&e.found, &e.missed, text, bounds[:n+1])
		for j, miss := range e.missed[:misses] {
			if start, end := bounds[miss], bounds[int(miss)+1]; end-start <= maxCachedBytes {
				e.keys[j].set(text[start:], end-start)
				e.cache.slot(&e.keys[j]).state.Load() // Fetch the slots together, not one by one below.
			}
		}
		done := 0
		for j, miss := range e.missed[:misses] {
			i := int(miss)
			e.out = append(e.out, e.found[done:i]...)
			e.encodeWord(text[bounds[i]:bounds[i+1]], &e.keys[j])
			done = i + 1
		}
		e.out = append(e.out, e.found[done:n]...)
		bounds = bounds[n:]
	}
	e.bounds = append(e.bounds[:0], bounds[0])
}

// encodeWord encodes a word that the probe missed. Its key is set if it is short enough to have one.
func (e *encoder) encodeWord(word []byte, key *cacheKey) {
	n := len(word)
	if n > maxCachedBytes {
		e.mergeWord(word)
		return
	}
	if n <= maxWordBytes {
		if id, ok := e.words.find(key[0], key[1], n); ok {
			e.out = append(e.out, id)
			return
		}
	}
	slot, start := e.cache.slot(key), len(e.out)
	if e.out = slot.appendIDs(e.out, key); len(e.out) == start {
		e.mergeWord(word)
		slot.store(key, e.out[start:])
	}
}

// mergeWord encodes a word that is in neither the word table nor the cache.
func (e *encoder) mergeWord(word []byte) {
	if e.wholeWords && len(word) > maxWordBytes {
		if id, ok := e.vocab.find(word); ok {
			e.out = append(e.out, id)
			return
		}
	}
	e.out = e.merger.appendWord(e.out, e.merges, word)
}
