package prompt

import (
	"cmp"
	"encoding/binary"
	"slices"

	"github.com/zeebo/xxh3"

	"github.com/stoker-llm/stoker/internal/prompt/jinja"
	"github.com/stoker-llm/stoker/internal/prompt/jsonscan"
	"github.com/stoker-llm/stoker/kv"
)

// A Method is how a prompt's hashes were made.
type Method uint8

// The methods, best first.
const (
	Local  Method = iota // from our own tokens, or the request's
	Engine               // from the engine's tokens
	Bytes                // from the request's text, with no tokenizer
)

func (m Method) String() string { return [...]string{"local", "engine", "bytes"}[m] }

// Blocks describes a prompt to the router.
type Blocks struct {
	// Tokens is the prompt's length: an estimate unless Counted. For a batch
	// it covers every prompt, while Hashes covers the first.
	Tokens int
	// Hashes belongs to the caller, and is never changed.
	Hashes []kv.LocalHash
	// Exact is the number of leading hashes that an engine's events can
	// confirm: all for text, those before the first image, none for Bytes.
	Exact  int
	Method Method
	// Unhashed lists the tokens that count in Tokens but have no hashes.
	Unhashed []Unhashed
	// Receipt, unless nil, is to be told when an engine has served the request.
	Receipt *Receipt

	counted bool
	images  []image
}

// Counted reports whether the engine is sure to need room for Tokens tokens, so
// that a worker with a shorter context may be ruled out. Our own count is sure
// only once an engine has counted no fewer for a request of the same shape, as it came.
func (b Blocks) Counted() bool { return b.counted }

// HasMedia reports whether the prompt is known to have an image, a sound or a video.
func (b Blocks) HasMedia() bool { return len(b.images) > 0 }

const (
	bytesPerToken = 4 // in English and code, roughly
	// chunkBytes is how finely a long piece is keyed, so that a prompt which
	// arrives as one string is recognised when it grows.
	chunkBytes = 4096
	// Marks are at least markBytes apart, and at most maxMarks to a request.
	markBytes = 256
	maxMarks  = 256
)

func blocksOf(tokens []uint32, layout kv.Hasher, method Method) Blocks {
	b := Blocks{Tokens: len(tokens), Hashes: layout.AppendSaltedOnce(nil, tokens), Method: method}
	if method != Bytes {
		b.Exact = len(b.Hashes)
	}
	return b
}

// uncachedBlocks is what blocks must equal.
func (c *Codec) uncachedBlocks(w *workspace, r *Request, layout kv.Hasher) (_ Blocks, err error) {
	w.tokens, err = c.Tokens(w.tokens[:0], r)
	if err != nil {
		return Blocks{}, err
	}
	b := blocksOf(w.tokens, layout, Local)
	b.images = appendImages(nil, w.tokens, 0)
	if b.images != nil {
		b.Exact = layout.Blocks(b.images[0].start)
	}
	return b, nil
}

// blocks renders all of r, since a template may rewrite history, but decodes,
// tokenizes and hashes only what follows the last mark that the cache knows.
func (c *Codec) blocks(w *workspace, r *Request, layout kv.Hasher, cache *Cache) (Blocks, error) {
	if cache == nil || r.tokenLimit() > 0 || len(r.body.Raw()) < markBytes {
		return c.uncachedBlocks(w, r, layout)
	}
	if err := c.render(w, r); err != nil {
		return Blocks{}, err
	}
	before, after := w.specials(r)
	w.keyChunks(c.seed(layout, len(before)))
	from, chunk := cache.find(w.keys)
	start := mark{tail: before}
	if from.run != nil {
		start = from.run.marks[from.index]
	}

	w.text = w.text[:0]
	for _, piece := range w.chunks[chunk:] {
		w.text = jinja.Append(w.text, piece)
		w.ends = append(w.ends, len(w.text))
	}
	w.tokens = append(w.tokens[:0], start.tail...)
	cuts := w.encodeWithCuts(start.offset, from.run == nil)
	w.tokens = append(w.tokens, after...)

	skipped := start.blocks * layout.BlockSize // w.tokens begins after these
	b := Blocks{Tokens: skipped + len(w.tokens), Method: Local}
	b.Hashes = from.hashes(layout.Blocks(b.Tokens))
	if start.blocks > 0 {
		layout.Salt = ""
	}
	b.Hashes = layout.AppendSaltedOnce(b.Hashes, w.tokens)
	b.Exact, b.images = len(b.Hashes), start.images
	if w.hasMedia {
		b.images = appendImages(slices.Clip(b.images), w.tokens[len(start.tail):], skipped+len(start.tail))
	}
	if len(b.images) > 0 {
		b.Exact = layout.Blocks(b.images[0].start)
	}

	marks := make([]mark, len(cuts))
	for i, cut := range cuts {
		blocks := layout.Blocks(skipped + cut.tokens)
		marks[i] = mark{
			key: w.keys[chunk+cut.chunk], offset: cut.offset, blocks: blocks,
			tail: slices.Clone(w.tokens[blocks*layout.BlockSize-skipped : cut.tokens]),
		}
		before, _ := slices.BinarySearchFunc(b.images, skipped+cut.tokens, func(i image, end int) int { return i.start - end })
		marks[i].images = b.images[:before]
	}
	cache.add(from, marks, b.Hashes, skipped)
	return b, nil
}

// seed covers everything but the text that the hashes depend on.
func (c *Codec) seed(layout kv.Hasher, specials int) uint64 {
	numbers := make([]byte, 0, 3*binary.MaxVarintLen64)
	for _, n := range [...]int{layout.BlockSize, layout.Blocks(layout.BlockSize), specials} { // The second tells EAGLE.
		numbers = binary.AppendVarint(numbers, int64(n))
	}
	return xxh3.HashStringSeed(layout.Salt, xxh3.HashStringSeed(layout.Adapter, xxh3.HashSeed(numbers, c.id)))
}

// keyChunks cuts w.pieces into w.chunks, and gives each a key in w.keys that
// covers it and all before it. Chunks are keyed still encoded: a client that
// changes its way of escaping only misses.
func (w *workspace) keyChunks(key uint64) {
	for _, piece := range w.pieces {
		for rest := piece.Data; rest != ""; rest = rest[len(piece.Data):] {
			piece.Data = rest
			if len(rest) > chunkBytes {
				size := chunkBytes
				if piece.Escapes != jsonscan.NoEscapes {
					size = cmp.Or(jsonscan.Boundary(rest, size), len(rest))
				}
				piece.Data = rest[:size]
			}
			if piece.Escapes != jsonscan.NoEscapes {
				key = ^key
			}
			key = xxh3.HashStringSeed(piece.Data, key)
			w.chunks, w.keys = append(w.chunks, piece), append(w.keys, key)
		}
	}
}

// A cut is a place in w.text after which tokenizing can start afresh.
type cut struct {
	chunk, offset int // an index into w.ends, and the bytes of that chunk before the cut
	tokens        int // of w.tokens
}

// encodeWithCuts appends the tokens of w.text[from:] to w.tokens, and returns
// the cuts that are worth a mark: at most one to a chunk.
func (w *workspace) encodeWithCuts(from int, first bool) (cuts []cut) {
	spacing := max(markBytes, len(w.text)/maxMarks)
	chunk, taken := 0, -1
	if !first {
		taken = 0
	}
	for at := w.tokenizer.NextCut(w.text, from); at < len(w.text); at = w.tokenizer.NextCut(w.text, at) {
		for w.ends[chunk] < at {
			chunk++
		}
		if at-from < spacing || chunk == taken {
			continue
		}
		w.tokens = w.encode(w.tokens, w.text[from:at], first)
		offset := at
		if chunk > 0 {
			offset -= w.ends[chunk-1]
		}
		cuts = append(cuts, cut{chunk, offset, len(w.tokens)})
		from, taken, first = at, chunk, false
	}
	w.tokens = w.encode(w.tokens, w.text[from:], first)
	return cuts
}

// byteBlocks hashes the request's text as if every four bytes were a token.
// Tools come first and then the messages in order, whatever the order of the
// body's fields, so that each turn of a conversation extends the one before.
func (w *workspace) byteBlocks(r *Request, layout kv.Hasher) Blocks {
	text := w.text[:0]
	var images []image
	add := func(t *jinja.Text) {
		if t != nil {
			w.pieces = t.AppendPieces(wiped(w.pieces, cap(w.pieces)))
			text = append(jinja.Append(text, w.pieces...), 0)
		}
	}
	addJSON := func(v jinja.Value) {
		if longer, err := jinja.AppendJSON(text, v); err == nil {
			text = longer
		}
	}
	switch {
	case !r.isChat():
		text = append(text, r.prompt.Text()...)
	case w.read(r) != nil:
		for _, name := range [...]string{"tools", "system", "instructions", "messages", "input"} {
			text = append(text, r.body.Get(name).Raw()...)
		}
		text = text[:max(len(text)-1, 0)] // The next turn has a comma for the closing bracket.
	default:
		if w.tools != nil {
			addJSON(w.tools)
		}
		// Reasoning is left out: most templates drop it from earlier turns.
		for _, m := range w.messages {
			add(m.role)
			for _, p := range m.parts {
				start := len(text)
				if add(p.text); p.isMedia() {
					images = append(images, image{xxh3.Hash(text[start:]), len(text)/bytesPerToken - 1})
				}
			}
			for _, call := range m.calls {
				add(call.name)
				addJSON(call.arguments)
			}
		}
	}
	w.text, w.tokens = text, w.tokens[:0]
	for ; len(text) >= bytesPerToken; text = text[bytesPerToken:] {
		w.tokens = append(w.tokens, binary.LittleEndian.Uint32(text))
	}
	b := blocksOf(w.tokens, layout, Bytes)
	b.Tokens += min(len(text), 1) + len(images)*mediaTokens
	b.images = images
	return b
}
