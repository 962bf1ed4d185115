package scale

import (
	"cmp"
	"math"
	"slices"
)

const (
	// The rate is that of the last leastWindow seconds, or of up to mostWindow if it takes longer to count enoughArrivals.
	leastWindow, mostWindow, enoughArrivals = 60, 300, 100
	// A window as short as shortestWindow counts if its rate is higher by sureDeviations of a Poisson count.
	shortestWindow, sureDeviations = 10, 3
	// A rise is expected to go on until it has multiplied the rate by mostRise.
	mostRise = 2
)

// arrivals is a model's running count of requests, the oldest first.
type arrivals []tally

type tally struct{ at, total float64 }

func (a *arrivals) add(now, count float64) {
	total := 0.0
	if n := len(*a); n > 0 {
		total = (*a)[n-1].total + count
	}
	*a = append(slices.DeleteFunc(*a, func(t tally) bool { return now-t.at > memory }), tally{now, total})
}

// between returns the count and the seconds from one age to a lesser one, as far back as they are known.
func (a arrivals) between(older, younger float64) (count, span float64) {
	find := func(age float64) tally {
		i, _ := slices.BinarySearchFunc(a, a[len(a)-1].at-age, func(t tally, at float64) int { return cmp.Compare(t.at, at) })
		return a[i]
	}
	from, to := find(older), find(younger)
	return to.total - from.total, to.at - from.at
}

// forecast returns the requests a second now, and so many seconds ahead. It foresees no fall.
func (a arrivals) forecast(ahead float64) (now, then float64) {
	window := float64(leastWindow)
	count, span := a.between(window, 0)
	for count < enoughArrivals && window < mostWindow {
		window = min(1.5*window, mostWindow)
		count, span = a.between(window, 0)
	}
	if span <= 0 {
		return 0, 0
	}
	now = count / span
	for w := float64(shortestWindow); w < window; w *= 2 {
		if c, s := a.between(w, 0); s > 0 && (c-sureDeviations*math.Sqrt(c))/s > count/span {
			now = max(now, (c-math.Sqrt(c))/s)
		}
	}
	// The lesser of two rises in a row tells a ramp from a step, and from chance.
	w := max(window, ahead/2)
	var rates [3]float64
	for i := range rates {
		c, s := a.between(float64(i+1)*w, float64(i)*w)
		if s < w/2 {
			return now, now
		}
		rates[i] = c / s
	}
	slope := min(rates[0]-rates[1], rates[1]-rates[2]) / w
	return now, max(now, min(rates[0]+slope*(w/2+ahead), mostRise*now))
}
