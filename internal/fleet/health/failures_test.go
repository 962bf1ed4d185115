package health

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

// ejections deals requests to the workers that are in, each of which fails them
// at its own rate, and returns those that were ejected.
func ejections(seed uint64, rates []float64) (out []int) {
	random, now := rand.New(rand.NewPCG(seed, 0)), time.Unix(0, 0)
	stats := make([]failureStats, len(rates))
	for step := range 1000 {
		now = now.Add(10 * time.Millisecond)
		w := random.IntN(len(rates))
		if slices.Contains(out, w) {
			continue
		}
		failed := step >= 300 && random.Float64() < rates[w]
		stats[w].add(now, failed)
		if !failed || !stats[w].suspect(now, false) {
			continue
		}
		var peers []failureStats
		for other, t := range stats {
			if other != w && !slices.Contains(out, other) {
				peers = append(peers, t)
			}
		}
		if stats[w].blamed(now, peers, len(out)) {
			out = append(out, w)
		}
	}
	slices.Sort(out)
	return out
}

func TestWhoIsEjected(t *testing.T) {
	for seed := range uint64(10) {
		for _, c := range []struct {
			rates []float64
			want  []int
		}{
			{[]float64{1}, nil},
			{[]float64{1, 0}, []int{0}},
			{[]float64{0, 0.4, 0, 0}, []int{1}},
			{[]float64{1, 1, 0, 1}, []int{0, 1, 3}},
			{[]float64{0.02, 0.02, 0.02, 0.02}, nil},
		} {
			if got := ejections(seed, c.rates); !slices.Equal(got, c.want) {
				t.Errorf("seed %d: of workers that fail %v, %v were ejected", seed, c.rates, got)
			}
		}
		// Failures that come with the requests may cost a worker or two before the pattern shows.
		for _, rate := range []float64{0.3, 0.6, 1} {
			if got := ejections(seed, slices.Repeat([]float64{rate}, 8)); len(got) > 4 {
				t.Errorf("seed %d: when all fail %v, %v were ejected", seed, rate, got)
			}
		}
	}
}
