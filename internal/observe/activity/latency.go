package activity

import (
	"math"
	"time"
)

// Bins are an eighth of a doubling wide, so the middle of one is within 4.5% of
// all its times. They run from 0.1 ms to 28 minutes; the end bins take the rest.
const (
	shortestMS      = 0.1
	binsPerDoubling = 8
	bins            = 24 * binsPerDoubling
)

// latencies counts times in bins. Unlike percentiles, these can be added.
type latencies [bins]uint64

func (l *latencies) add(d time.Duration) {
	bin := math.Log2(milliseconds(d)/shortestMS) * binsPerDoubling
	l[int(min(max(bin, 0), bins-1))]++
}

// Percentiles are times in milliseconds.
type Percentiles struct {
	P50 float64 `json:"p50"`
	P90 float64 `json:"p90"`
	P99 float64 `json:"p99"`
}

// percentiles returns nil if nothing was counted.
func (l *latencies) percentiles() *Percentiles {
	var total uint64
	for _, n := range l {
		total += n
	}
	if total == 0 {
		return nil
	}
	at := func(percent uint64) float64 {
		bin := 0
		for seen := l[0]; seen*100 < total*percent; seen += l[bin] {
			bin++
		}
		return math.Round(shortestMS*math.Exp2((float64(bin)+0.5)/binsPerDoubling)*1000) / 1000
	}
	return &Percentiles{at(50), at(90), at(99)}
}

func milliseconds(d time.Duration) float64 { return float64(d.Microseconds()) / 1000 }
