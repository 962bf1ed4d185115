package tokenizer

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

// wordByWord is encodePlain with no cache, no table of words or characters, and no batch.
func wordByWord(tok *Tokenizer, text []byte) (ids []uint32) {
	plain, m, at := *tok.merges, new(merger), 0
	plain.chars = new(charTable)
	for _, end := range splitAll(text, tok.splitters...) {
		if id, ok := tok.vocab.find(text[at:end]); ok {
			ids = append(ids, id)
		} else {
			m.symbols = plain.appendSymbols(nil, text[at:end])
			ids = m.appendMerged(ids, &plain)
		}
		at = end
	}
	return ids
}

// batched is the part of encodePlain that wordByWord stands for.
func batched(tok *Tokenizer, dst []uint32, text []byte) []uint32 {
	e := tok.encoders.Get().(*encoder)
	e.out, e.bounds = dst, append(e.bounds[:0], 0)
	e.split(text, 0, 0, len(text))
	e.flush(text)
	return e.finish(len(text))
}

// awkwardText has words of every length round the limits of keys, slots and batches, which
// differ only at their ends, and bytes that are not UTF-8. Many of them come again.
func awkwardText(tok *Tokenizer, rng *rand.Rand) (text []byte) {
	pick := func(from ...string) string { return from[rng.IntN(len(from))] }
	words := make([]string, 1+rng.IntN(1<<rng.IntN(10)))
	for i := range words {
		switch rng.IntN(5) {
		case 0:
			words[i] = string(tok.vocab.token(rng.Uint32N(uint32(tok.VocabSize()))))
		case 1:
			words[i] = " " + strings.Repeat("qzj", 30)[:rng.IntN(70)] + pick("a", "b", "")
		case 2:
			words[i] = strings.Repeat(pick(" ", "\x00", "=", "\xff", "\xc0", "的", "é"), 1+rng.IntN(70))
		case 3:
			for range rng.IntN(8) {
				words[i] += pick("我们", "缓", "鑫", "，", "한", "a", "\xe4", "\xe4\xb8", "\x80", "\xe0\x81\x81", "\xed\xa0\x80", "\xf0\x9f")
			}
		default:
			words[i] = pick(fragments[rng.IntN(len(fragments))]...)
		}
	}
	for range 1 + rng.IntN(1<<rng.IntN(12)) {
		text = append(text, pick(words...)...)
	}
	return text
}

func TestBatchesEqualWordByWord(t *testing.T) {
	eachTokenizer(t, func(t *testing.T, tok *Tokenizer) {
		rng := rand.New(rand.NewPCG(16, 17))
		for range 40 {
			text := awkwardText(tok, rng)
			want := append([]uint32{1}, wordByWord(tok, text)...)
			for range 2 { // The second time, the words are in the cache.
				checkIDs(t, tok, string(text), batched(tok, []uint32{1}, text), want)
			}
		}
	})
}

func TestRepeatedWordsComeFromTheCache(t *testing.T) {
	tok := small{}.load(t)
	text := []byte(" the heheheh xyz xyzxyz" + strings.Repeat(" a", 20))
	want, bounds := tok.Append(nil, text), append([]int{0}, splitAll(text, tok.splitters...)...)
	out := make([]uint32, 2*len(text))
	if n, missed := new(probe).run(tok.cache, text, bounds, out); len(missed) > 0 || !slices.Equal(out[:n], want) {
		t.Errorf("got %v and missed %v, want %v", out[:n], missed, want)
	}
}

func FuzzBatchesEqualWordByWord(f *testing.F) {
	skipUnderRaceDetector(f)
	var toks []*Tokenizer
	for i, s := range smalls {
		toks = append(toks, s.load(f))
		text := awkwardText(toks[i], rand.New(rand.NewPCG(uint64(i), 18)))
		f.Add(text[:min(len(text), 200)])
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		for _, tok := range toks {
			checkIDs(t, tok, string(text), batched(tok, nil, text), wordByWord(tok, text))
		}
	})
}
