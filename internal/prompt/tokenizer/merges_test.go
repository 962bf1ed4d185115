package tokenizer

import (
	"encoding/json/v2"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"testing/fstest"
)

// naiveMerge is byte pair encoding as it is defined.
func naiveMerge(word string, ranks map[[2]string]int) (tokens []string) {
	for i := range len(word) {
		tokens = append(tokens, word[i:i+1])
	}
	for {
		at, least := -1, 0
		for i := range len(tokens) - 1 {
			if rank, ok := ranks[[2]string(tokens[i:])]; ok && (at < 0 || rank < least) {
				at, least = i, rank
			}
		}
		if at < 0 {
			return tokens
		}
		tokens = slices.Replace(tokens, at, at+2, tokens[at]+tokens[at+1])
	}
}

// The models have rules that are dead, repeated or out of order, tokens that
// merging cannot reach, and tokens that straddle characters.
func TestRandomModelsEqualNaiveMerging(t *testing.T) {
	skipUnderRaceDetector(t)
	visible := func(token string) string {
		var runes []rune
		for _, b := range []byte(token) {
			runes = append(runes, runeOfByte[b])
		}
		return string(runes)
	}
	for seed := range uint64(24) {
		rng := rand.New(rand.NewPCG(seed, 8))
		randomWord := func(chars int) string {
			var word strings.Builder
			for range 1 + rng.IntN(chars) {
				word.WriteString([]string{"a", "a", "b", "缓", "存", "子"}[rng.IntN(6)])
			}
			return word.String()
		}
		vocab, ranks := map[string]int{}, map[[2]string]int{}
		for b, r := range runeOfByte {
			vocab[string(r)] = b
		}
		var rules [][2]string
		var words []string
		for range 60 {
			word := randomWord(6)
			if tokens := naiveMerge(word, ranks); len(tokens) > 1 {
				pair := [2]string(tokens[rng.IntN(len(tokens)-1):])
				vocab[visible(pair[0]+pair[1])], ranks[pair], rules = 256+len(rules), len(rules), append(rules, pair)
			}
			words = append(words, word, randomWord(8), randomWord(40))
		}
		for _, pair := range rules { // Each other way to make a token, as models converted from tiktoken have.
			for token, cut := pair[0]+pair[1], 1; cut < len(token) && seed%3 > 0; cut++ {
				_, hasLeft := vocab[visible(token[:cut])]
				if _, hasRight := vocab[visible(token[cut:])]; hasLeft && hasRight {
					rules = append(rules, [2]string{token[:cut], token[cut:]})
				}
			}
			words = append(words, pair[0]+pair[1])
		}
		if seed%3 == 2 {
			rng.Shuffle(len(rules), func(i, j int) { rules[i], rules[j] = rules[j], rules[i] })
		}
		for i, pair := range rules {
			ranks[pair], rules[i] = i, [2]string{visible(pair[0]), visible(pair[1])}
		}
		wholeWords := seed%2 == 0
		vocabJSON, _ := json.Marshal(vocab)
		rulesJSON, _ := json.Marshal(rules)
		tok, err := Load(fstest.MapFS{specFile: {Data: fmt.Appendf(nil, `{"pre_tokenizer":{"type":"ByteLevel","add_prefix_space":false,"use_regex":false},
			"model":{"ignore_merges":%t,"vocab":%s,"merges":%s}}`, wholeWords, vocabJSON, rulesJSON)}})
		if err != nil {
			t.Fatal(err)
		}
		for _, word := range words {
			want := []string{word}
			if _, ok := vocab[visible(word)]; !ok || !wholeWords {
				want = naiveMerge(word, ranks)
			}
			if got := pieces(tok, tok.Append(nil, []byte(word))); !slices.Equal(got, want) {
				t.Fatalf("seed %d:\n got %+q\nwant %+q", seed, got, want)
			}
		}
	}
}

func TestPerfectHashGivesEachHashItsOwnSlot(t *testing.T) {
	rng := rand.New(rand.NewPCG(9, 10))
	for _, size := range []int{0, 1, 5, 100, 20_000} {
		hashes := []uint64{0, 1, 0}
		for range size {
			hashes = append(hashes, rng.Uint64())
		}
		p, ok := newPerfectHash(hashes)
		if !ok {
			t.Fatalf("%d hashes found no slots", size)
		}
		slots, owners := make([]uint32, len(hashes)), map[int]uint64{}
		locateIn(make([]byte, p.slots), &p, hashes, slots)
		for i, hash := range hashes {
			slot := p.slot(hash)
			if owner, taken := owners[slot]; taken && owner != hash || slot != int(slots[i]) {
				t.Fatalf("%#x is in slot %d or %d, with %#x", hash, slot, slots[i], owner)
			}
			owners[slot] = hash
		}
	}
}

func TestHanNeedsNoTable(t *testing.T) {
	loadUnicode()
	for r := range rune(flatRunes) {
		isHan := startsWithHan([]byte(string(r) + "...."))
		if isHan != (0x4e00 <= r && r <= 0x9fa5) || isHan && (classes[r] != uncased || unstable[r]) {
			t.Fatalf("%U is taken wrongly", r)
		}
	}
}
