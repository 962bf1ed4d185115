package tokenizer

import (
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"unicode"

	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// eachTokenizer runs a test on the made-up tokenizers, and on the real ones where they are installed.
func eachTokenizer(t *testing.T, test func(*testing.T, *Tokenizer)) {
	skipUnderRaceDetector(t)
	for _, s := range smalls {
		t.Run(s.name, func(t *testing.T) { test(t, s.load(t)) })
	}
	for _, name := range slices.Concat(testenv.Families, rankedFamilies) {
		t.Run(name, func(t *testing.T) { test(t, family(t, name)) })
	}
}

func TestCutsHoldWhateverFollows(t *testing.T) {
	eachTokenizer(t, func(t *testing.T, tok *Tokenizer) {
		added, rng, cuts := addedContents(tok), rand.New(rand.NewPCG(1, 2)), 0
		parts := slices.Concat(added, []string{" ", "\n", "a", "b", "!", "<", ">", "\u0301"})
		random := func() (text []byte) {
			for range rng.IntN(8) {
				text = append(text, parts[len(parts)-1-rng.IntN(min(len(parts), 8<<rng.IntN(6)))]...)
			}
			return text
		}
		for range 400 {
			text := random()
			for cut := tok.NextCut(text, 0); cut < len(text); cut = tok.NextCut(text, cut) {
				cuts++
				for _, rest := range [][]byte{text[cut:], random(), random()} {
					whole := slices.Concat(text[:cut], rest)
					checkIDs(t, tok, string(whole), tok.AppendRest(tok.Append(nil, text[:cut]), rest), tok.Append(nil, whole))
				}
			}
		}
		if cuts == 0 && len(tok.rawAdded.tokens) > 0 {
			t.Error("no cut was found")
		}
	})
}

func TestChatMarkersAreCuts(t *testing.T) {
	for name, marker := range map[string]string{"qwen3": "<|im_end|>", "llama3": "<|eot_id|>", "deepseek": "<｜User｜>", "gemma3": "<end_of_turn>", "gptoss": "<|end|>", "llama2": "</s>"} {
		if got := family(t, name).NextCut([]byte("hi"+marker+"more"), 0); got != 2+len(marker) {
			t.Errorf("%s: the cut is at %d", name, got)
		}
	}
}

// Whole characters, windows and batches must give what merging all the bytes at once gives.
func TestShortcutsChangeNoID(t *testing.T) {
	eachTokenizer(t, func(t *testing.T, tok *Tokenizer) {
		plain, rng := *tok.merges, rand.New(rand.NewPCG(3, 4))
		plain.chars = new(charTable)
		m, batch := new(merger), new(mergeBatch)
		batch.init()
		for range 100 {
			var word []byte
			for size := 2 + rng.IntN(1000); len(word) < size; {
				token := tok.vocab.token(rng.Uint32N(uint32(tok.VocabSize())))
				if len(token) > 0 && (token[0] >= 0x80 || rng.IntN(20) == 0) {
					word = append(word, strings.Repeat(string(token), 1+rng.IntN(50)/49*rng.IntN(300))...)
				}
			}
			symbols := plain.appendSymbols(nil, word)
			if len(symbols) < 2 {
				continue
			}
			var want []uint32
			for parts, i := m.merge(&plain, symbols), uint32(0); int(i) < len(parts); i = parts[i].next {
				want = append(want, parts[i].id)
			}
			m.symbols = tok.merges.appendSymbols(nil, word)
			checkIDs(t, tok, string(word), m.appendMerged(nil, tok.merges), want)

			symbols = symbols[:min(len(symbols), maxBatchSymbols)]
			batch.count, m.symbols = 0, symbols
			batch.add(&plain, symbols)
			batch.run(&plain)
			checkIDs(t, tok, string(word), batch.appendIDs(nil, 0), m.appendMerged(nil, &plain))
		}
	})
}

func TestHugeWordsAndInvalidUTF8RoundTrip(t *testing.T) {
	skipUnderRaceDetector(t)
	tok := small{config: `{"tokenizer_class":"Qwen2Tokenizer"}`}.load(t)
	for _, unit := range []string{"a", " ", "\n ", "1", "<|", "\xff", "\xe4\xb8", "\xed\xa0\x80", "\u0301"} {
		text := strings.Repeat(unit, 50_000)
		if string(tok.AppendText(nil, tok.Append(nil, []byte(text)))) != text {
			t.Errorf("a run of %q does not come back", unit)
		}
	}
}

func TestCallersShareOneCacheSlot(t *testing.T) {
	tok := small{}.load(t)
	tok.cache = make(wordCache, 1)
	var wg sync.WaitGroup
	for _, word := range []string{" thea", " heheheh", " aaaaaaaaaaaaaaaaaaaaaaat", " xyz", " xyzxyz", " zyxzyx"} {
		text := []byte(strings.Repeat(word, 50))
		want := tok.Append(nil, text)
		wg.Go(func() {
			for range 300 {
				if got := tok.Append(nil, text); !slices.Equal(got, want) {
					t.Errorf("%q: got %v, want %v", word, got, want)
					return
				}
			}
		})
	}
	wg.Wait()
}

func FuzzEncode(f *testing.F) {
	f.Add([]byte("the <r> e\u0301\xff<x>!缓存 he"))
	var toks []*Tokenizer
	for _, s := range smalls {
		if strings.Contains(s.config, strips) {
			toks = append(toks, s.load(f))
		}
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		for _, tok := range toks {
			cut := tok.NextCut(text, 0)
			checkIDs(t, tok, string(text), tok.AppendRest(tok.Append(nil, text[:cut]), text[cut:]), tok.Append(nil, text))
		}
	})
}

// withoutIntersections rewrites Kimi's classes as regexp2 subtracts them.
var withoutIntersections = strings.NewReplacer(`&&[^\p{Han}]`, `-[\p{Han}]`)

func FuzzSplittersEqualTheirPatterns(f *testing.F) {
	skipUnderRaceDetector(f)
	loadUnicode()
	for _, text := range mixedTexts(5, 60, nil) {
		f.Add(text[:min(len(text), 500)])
	}
	rng := rand.New(rand.NewPCG(6, 7))
	for n := range 100 { // Dense ASCII, for the block splitter.
		alphabet := "    \n\n\r\t\v''sSlLre111./@[`{!~" + "\x00\x7f"[:n%2*2]
		text := make([]byte, 300)
		for i := range text {
			if text[i] = alphabet[rng.IntN(len(alphabet))]; i > 0 && rng.IntN(3) == 0 {
				text[i] = text[i-1]
			}
		}
		f.Add(string(text))
	}
	oracles := map[string]splitter{}
	for pattern := range knownPatterns {
		var err error
		if oracles[pattern], err = splitByRegexp(withoutIntersections.Replace(pattern)); err != nil {
			f.Fatal(err)
		}
	}
	f.Fuzz(func(t *testing.T, input string) {
		// The oracle has Go's newer Unicode, and its own rules for folding case.
		text := []byte(strings.Map(func(r rune) rune {
			kind, _ := classAt([]byte(string(r)), 0)
			if r == 'ſ' || kind == other && !unicode.In(r, unicode.Cc, unicode.Cf, unicode.Co) || (kind == lower) != unicode.IsLower(r) {
				return -1
			}
			return r
		}, input))
		for pattern, split := range knownPatterns {
			if got, want := splitAll(text, split), oracles[pattern](nil, text, 0); !slices.Equal(got, want) {
				t.Fatalf("%q on %+q:\n got %v\nwant %v", pattern, text, got, want)
			}
		}
		want := splitAll(text, knownPatterns[triplePattern], knownPatterns[cjkPattern], knownPatterns[deepSeekPattern])
		if got := splitAll(text, splitDeepSeek); !slices.Equal(got, want) {
			t.Fatalf("DeepSeek's one pass on %+q:\n got %v\nwant %v", text, got, want)
		}
	})
}

// splitAll returns the ends of the words. Each stage splits the pieces of the one before.
func splitAll(text []byte, stages ...splitter) []int {
	ends := []int{len(text)}
	for _, split := range stages {
		pieces, at := ends, 0
		ends = nil
		for _, end := range pieces {
			for ; at < end; at = ends[len(ends)-1] {
				ends = split(ends, text[:end], at)
			}
		}
	}
	return ends
}
