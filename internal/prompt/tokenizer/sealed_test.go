package tokenizer

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func TestSealsPartTextsAndAreCuts(t *testing.T) {
	eachTokenizer(t, func(t *testing.T, tok *Tokenizer) {
		sealed, rng := tok.Sealed(), rand.New(rand.NewPCG(5, 6))
		words := []string{"", "a", "b", " ", "\n", "hello", " wor", "ld", "\xff"}
		for range 100 {
			var text []byte
			var want []uint32
			var cuts []int
			for range 1 + rng.IntN(6) {
				plain := []byte(words[rng.IntN(len(words))] + words[rng.IntN(len(words))])
				if _, token := new(tok.rawAdded.scan(plain)).next(); token != nil || len(tok.normalizedAdded.tokens) > 0 {
					plain = nil
				}
				text, want = append(text, plain...), tok.Append(want, plain)
				if id := rng.Uint32N(512); id%2 == 0 {
					text = append(text, Break...)
				} else {
					text, want = append(text, Seal(id)...), append(want, id)
				}
				cuts = append(cuts, len(text))
			}
			checkIDs(t, tok, string(text), sealed.Append(nil, text), want)
			from := 0
			for _, cut := range cuts {
				if from = sealed.NextCut(text, from); from != cut {
					t.Fatalf("a cut at %d, want %v", from, cuts)
				}
				checkIDs(t, tok, string(text), sealed.AppendRest(sealed.Append(nil, text[:cut]), text[cut:]), want)
			}
		}
	})
}

func TestSealedTextHoldsNoAddedToken(t *testing.T) {
	tok := family(t, "gptoss")
	id, ok := tok.AddedID("<|end|>")
	if _, found := tok.AddedID("<|end|>x"); id != 200007 || !ok || found {
		t.Fatalf("AddedID gives %d, %v, and %v for no token", id, ok, found)
	}
	if got, want := tok.Sealed().Append(nil, []byte("<|end|>"+Seal(id))), []uint32{27, 91, 419, 91, 29, id}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
