// Package tokenizer turns text into the token ids that transformers'
// AutoTokenizer gives for a Hugging Face BPE tokenizer, byte-level or
// SentencePiece style.
//
// Text passes through four steps: added tokens are taken out (added.go), the
// rest is normalized (normalize.go) and split into words (split.go), and each
// word is looked up (cache.go, then words.go) or else merged pair by pair
// (merge_batch.go, and merge.go for long words).
package tokenizer

import (
	"fmt"
	"io/fs"
	"sync"
	"unicode/utf8"
)

// A Tokenizer is safe for concurrent use. Its memory does not grow after Load.
type Tokenizer struct {
	pipeline
	vocab  *vocab
	merges *merges
	words  *wordTable
	cache  wordCache
	// rawAdded is matched before normalizing, and normalizedAdded after.
	rawAdded, normalizedAdded *addedSet
	before, after             []uint32
	slicesText                bool // the text between raw added tokens is encoded slice by slice (see KimiCuts)
	encoders                  *sync.Pool
}

// Load reads tokenizer.json and, where they exist, tokenizer_config.json,
// config.json, special_tokens_map.json and added_tokens.json. It refuses a
// tokenizer that it cannot follow exactly. LoadKimi and LoadTekken read other formats.
func Load(files fs.FS) (*Tokenizer, error) {
	spec, err := readSpec(files)
	if err != nil {
		return nil, err
	}
	if err := applyConfig(spec, files); err != nil {
		return nil, err
	}
	t, err := build(spec)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", specFile, err)
	}
	return t, nil
}

func build(spec *spec) (*Tokenizer, error) {
	t := &Tokenizer{vocab: spec.vocab, cache: make(wordCache, cacheSlots)}
	t.encoders = &sync.Pool{New: func() any { return newEncoder(t) }}
	var err error
	t.pipeline, err = newPipeline(spec)
	if err != nil {
		return nil, err
	}
	t.before, t.after, err = spec.postProcessor.specials()
	if err != nil {
		return nil, err
	}
	rules, err := t.vocab.resolve(spec.merges)
	if err != nil {
		return nil, err
	}
	added := spec.added
	if !spec.numbered {
		added = numberAdded(added, t.vocab)
	}
	alphabet, err := newAlphabet(t.vocab, spec.model, t.byteLevel)
	if err != nil {
		return nil, err
	}
	spelled := t.vocab.spell(t.byteLevel)
	var reachable []bool
	t.merges, reachable, err = newMerges(rules, alphabet, t.vocab, spelled)
	if err != nil {
		return nil, err
	}
	if !t.byteLevel && len(t.splitters) == 0 {
		t.splitters = []splitter{splitUnjoined(rules, t.vocab)}
	}
	// With ignore_merges, a word in the vocabulary is that token, whatever merging would give.
	whole := reachable
	if spec.model.IgnoreMerges {
		whole = spelled
	}
	t.words, err = newWordTable(t.vocab, whole, reachable)
	if err != nil {
		return nil, err
	}
	// From here on, find is asked only for SentencePiece characters, for whole
	// words that merging would get wrong, and for those too long for the cache.
	t.vocab.reindex(func(id uint32) bool {
		token := t.vocab.token(id)
		return whole[id] && (!reachable[id] || len(token) > maxCachedBytes || !t.byteLevel && utf8.RuneCount(token) == 1)
	})
	t.gatherTables()
	t.vocab.setAdded(added)
	t.rawAdded, t.normalizedAdded, err = newAddedSets(added, &t.pipeline)
	return t, err
}

// Append appends the ids of text to dst, as with add_special_tokens=False.
// Added tokens in the text are recognised. Bytes that are not valid UTF-8 are
// encoded as those bytes.
func (t *Tokenizer) Append(dst []uint32, text []byte) []uint32 {
	return t.encode(dst, text, true)
}

// AppendRest is Append for text that follows a cut (see NextCut):
// Append(text[:cut]) and then AppendRest(text[cut:]) give the ids of Append(text).
func (t *Tokenizer) AppendRest(dst []uint32, text []byte) []uint32 {
	return t.encode(dst, text, false)
}

// NextCut returns the first cut after from, which is 0 or an earlier cut, or
// len(text) if there is none. A cut is the end of an added token such that no
// text after it can change the ids before it. A result of len(text) need not be a cut.
func (t *Tokenizer) NextCut(text []byte, from int) int {
	scan := t.rawAdded.scan(text[from:])
	for {
		_, token := scan.next()
		switch {
		case token == nil:
			return len(text)
		case token.cuts:
			return from + scan.done
		}
	}
}

// Specials returns what add_special_tokens=True puts round a text. The caller must not change them.
func (t *Tokenizer) Specials() (before, after []uint32) {
	return t.before, t.after
}

// AppendText appends the bytes that ids stand for, added tokens included, and
// skips unknown ids. A space that encoding put before the text is kept.
func (t *Tokenizer) AppendText(dst []byte, ids []uint32) []byte {
	for _, id := range ids {
		if int(id) < t.vocab.size() {
			dst = append(dst, t.vocab.token(id)...)
		}
	}
	return dst
}

// VocabSize returns one more than the highest id, added tokens included.
func (t *Tokenizer) VocabSize() int {
	return t.vocab.size()
}
