package workload

import (
	"math"
	"testing"
	"time"
)

func TestABentTraceFollowsItsShape(t *testing.T) {
	steady := make(Trace, 10_001)
	for i := range steady {
		steady[i].Arrival = time.Duration(i) * time.Second
	}
	for name, shape := range Shapes {
		bent, counts := steady.Bent(shape), [100]float64{}
		for _, r := range bent[:10_000] {
			counts[r.Arrival/(100*time.Second)]++
		}
		for i, count := range counts {
			if want := 100 * shape.Peak() * shape((float64(i)+0.5)/100); math.Abs(count-want) > 2 {
				t.Errorf("%s: part %d has %v requests, want %.0f", name, i, count, want)
			}
		}
		if bent.Duration() != steady.Duration() {
			t.Errorf("%s lasts %v", name, bent.Duration())
		}
	}
}
