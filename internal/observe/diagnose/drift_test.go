package diagnose

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stoker-llm/stoker/internal/observe/misses"
	"github.com/stoker-llm/stoker/kv"
)

// text returns n tokens from a small vocabulary, so that single tokens often match by chance.
func text(seed, n int) (tokens []uint32) {
	random := rand.New(rand.NewPCG(uint64(seed), 0))
	for range n {
		tokens = append(tokens, random.Uint32N(50))
	}
	return tokens
}

// drifts reports whether 200 prompts ever show the indicator, with a cache that keeps all of them or none.
func drifts(prompt func(n int) []uint32, blockSize int, keeps bool) bool {
	var d drift
	cache := map[kv.SequenceHash]bool{}
	for n := range 200 {
		tokens := prompt(n)
		hashes := kv.Hasher{BlockSize: blockSize}.Append(nil, tokens)
		cached := 0
		var hash kv.SequenceHash
		for end := max(blockSize, 32); end <= len(tokens); end += max(blockSize, 32) {
			if hash = hash.Next(kv.Hasher{}.Block(tokens[end-max(blockSize, 32) : end])); cache[hash] {
				cached = end
			}
			cache[hash] = keeps
		}
		d.observe(&misses.Request{Tokens: len(tokens), BlockSize: blockSize, Hashes: hashes}, cached)
		if d.shows(promptsDrift) {
			return true
		}
	}
	return false
}

func TestDriftIsFoundAtAnyBlockSize(t *testing.T) {
	system := text(-1, 1500)
	stamped := func(at, length, n int) []uint32 {
		return slices.Concat(system[:at], text(n, length), system[at:], text(1000+n, 100))
	}
	documents := func(length int) func(int) []uint32 {
		return func(n int) []uint32 {
			prompt := system[:256:256]
			for _, document := range rand.New(rand.NewPCG(uint64(n), 0)).Perm(8)[:4] {
				prompt = append(prompt, text(-2-document, length)...)
			}
			return append(prompt, text(n, 20)...)
		}
	}
	for name, c := range map[string]struct {
		prompt func(n int) []uint32
		want   bool
	}{
		"a value first":           {func(n int) []uint32 { return stamped(0, 19, n) }, true},
		"a value across a border": {func(n int) []uint32 { return stamped(250, 19, n) }, true},
		"values of 40 lengths":    {func(n int) []uint32 { return stamped(30, 10+n*7%40, n) }, true},
		"one client in ten":       {func(n int) []uint32 { return stamped(30, 19*(n%10/9), n) }, true},
		"conversations with no shared prompt": {func(n int) []uint32 {
			return slices.Concat(text(n, 19), text(-1-n%30, 400*(1+n/30)))
		}, true},

		"a value last":       {func(n int) []uint32 { return stamped(1500, 19, n) }, false},
		"a date that stands": {func(n int) []uint32 { return slices.Concat(text(n/100, 8), system, text(n, 100)) }, false},
		"unique prompts":     {func(n int) []uint32 { return text(n, 1500) }, false},
		"repeated prompts":   {func(n int) []uint32 { return text(n%7, 1500) }, false},
		"conversations":      {func(n int) []uint32 { return slices.Concat(system, text(n%30, 400*(1+n/30))) }, false},
		"aligned documents":  {documents(1024), false},
		"other documents":    {documents(777), false},
	} {
		for _, blockSize := range []int{2, 16, 64, 256} {
			if got := drifts(c.prompt, blockSize, true); got != c.want {
				t.Errorf("%s in blocks of %d: found is %v", name, blockSize, got)
			}
			if !c.want && drifts(c.prompt, blockSize, false) {
				t.Errorf("%s in blocks of %d: evictions pass for drift", name, blockSize)
			}
		}
	}
}
