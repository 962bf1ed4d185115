//go:build !purego

package tokenizer

import (
	"math/rand/v2"
	"slices"
	"testing"
)

// portably runs f with the portable code. No other test may be running.
func portably(t *testing.T, f func()) {
	t.Helper()
	if !hasVectors {
		t.Skip("this processor always runs the portable code")
	}
	hasVectors = false
	defer func() { hasVectors = true }()
	f()
}

func TestPortableCodeEqualsWordByWord(t *testing.T) {
	portably(t, func() { TestBatchesEqualWordByWord(t) })
}

func TestPortableCodeSharesOneCacheSlot(t *testing.T) {
	portably(t, func() { TestCallersShareOneCacheSlot(t) })
}

func TestVectorsSplitLikePortableCode(t *testing.T) {
	skipUnderRaceDetector(t)
	loadUnicode()
	for _, text := range mixedTexts(13, 200, nil) {
		for pattern, split := range knownPatterns {
			var want []int
			portably(t, func() { want = splitAll([]byte(text), split) })
			if got := splitAll([]byte(text), split); !slices.Equal(got, want) {
				t.Fatalf("%q on %+q:\n got %v\nwant %v", pattern, text, got, want)
			}
		}
	}
}

func TestVectorsListEveryBit(t *testing.T) {
	rng := rand.New(rand.NewPCG(11, 12))
	for i := range 1000 {
		set := []uint64{0, ^uint64(0), 1 << rng.IntN(64), rng.Uint64(), rng.Uint64() | rng.Uint64()}[i%5]
		var want []int
		portably(t, func() { want = appendBits([]int{7}, set, i<<40) })
		if got := appendBits([]int{7}, set, i<<40); !slices.Equal(got, want) {
			t.Fatalf("%#x gives %v, want %v", set, got, want)
		}
	}
}

// Were the hashes to differ, words would be cached twice and mayBeOther would be wrong.
func TestVectorsMakeTheSameKeys(t *testing.T) {
	rng, text, bounds := rand.New(rand.NewPCG(14, 15)), make([]byte, 2000), []int{0}
	for i := range text {
		text[i] = byte(rng.Uint32())
	}
	for size := 1; size < 60; size++ {
		bounds = append(bounds, bounds[size-1]+size)
	}
	var got, want probe
	cache, out := make(wordCache, 4), make([]uint32, len(text))
	portably(t, func() { want.run(cache, text, bounds, out) })
	if got.run(cache, text, bounds, out); got != want {
		t.Errorf("the hashes are %v, want %v", got.hashes[:len(bounds)], want.hashes[:len(bounds)])
	}
}
