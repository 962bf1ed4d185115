package rules

import (
	"math"
	"strconv"
	"testing"

	"github.com/zeebo/xxh3"
)

func TestSharesFollowWeightsAndAChangeMovesNoMoreThanItMust(t *testing.T) {
	r, err := parse("f", "aliases: {before: {a: 60, b: 30, c: 10, d: 0}, after: {a: 60, b: 30, c: 60, d: 0}}")
	if err != nil {
		t.Fatal(err)
	}
	const n = 20_000
	shares := map[string]float64{}
	for i := range n {
		conversation := xxh3.HashString(strconv.Itoa(i))
		before, after := r.aliases["before"].split.ranked(conversation)[0].model, r.aliases["after"].split.ranked(conversation)[0].model
		if shares[before] += 1.0 / n; before != after {
			shares["moved to "+after] += 1.0 / n
		}
	}
	want := map[string]float64{"a": 0.6, "b": 0.3, "c": 0.1, "moved to c": 0.3}
	for name, got := range shares {
		if share := want[name]; len(shares) != len(want) || math.Abs(got-share) > 4*math.Sqrt(share*(1-share)/n) {
			t.Fatalf("the shares are %v, want %v", shares, want)
		}
	}
}

// Routers of two releases serve side by side during an upgrade.
func TestTheHashingDoesNotChange(t *testing.T) {
	s, got := split{newTarget("a", 0.5), newTarget("b", 0.5)}, ""
	for conversation := range uint64(16) {
		got += s.ranked(conversation)[0].model
	}
	if want := "aabbbbaabaaabbba"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}
