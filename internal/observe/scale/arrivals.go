package scale

import (
	"math"
	"slices"
)

// arrivals is a model's count of requests over time, the oldest first.
type arrivals []tally

type tally struct{ at, total float64 }

func (a *arrivals) add(now float64, count int) {
	total := 0.0
	if n := len(*a); n > 0 {
		total = (*a)[n-1].total + float64(count)
	}
	*a = append(slices.DeleteFunc(*a, func(t tally) bool { return now-t.at > 1200 }), tally{now, total})
}

// between returns the count and the seconds from one age to a lesser one, as far as they are known.
func (a arrivals) between(older, younger float64) (count, span float64) {
	find := func(age float64) tally {
		at := a[len(a)-1].at - age
		i, _ := slices.BinarySearchFunc(a, at, func(t tally, at float64) int { return int(math.Copysign(1, t.at-at+1e-3)) })
		return a[min(i, len(a)-1)]
	}
	from, to := find(older), find(younger)
	return to.total - from.total, to.at - from.at
}

// forecast returns the rate now, and the rate so many seconds ahead.
func (a arrivals) forecast(ahead float64) (now, then float64) {
	window := K("W", 60)
	count, span := a.between(window, 0)
	for count < K("C", 100) && window < 240 {
		window *= 1.5
		count, span = a.between(window, 0)
	}
	if span <= 0 {
		return 0, 0
	}
	now = count / span
	for w := 10.0; w < window; w *= 2 {
		if c, s := a.between(w, 0); s > 0 && (c-K("Z", 3)*math.Sqrt(c))/s > count/span {
			now = max(now, (c-math.Sqrt(c))/s)
		}
	}
	then = now
	w := max(window, ahead*K("TW", 1))
	c1, s1 := a.between(w, 0)
	c0, s0 := a.between(2*w, w)
	if s0 > w/2 {
		rise := c1/s1 - c0/s0 - K("TZ", 1)*math.Sqrt(c1/(s1*s1)+c0/(s0*s0))
		then = max(now, min(c1/s1+rise/((s0+s1)/2)*(ahead+s1/2), K("CAP", 1.5)*now))
	}
	return now, then
}

// decay returns what is left after so many seconds of something that fades in so many.
func decay(elapsed, lasts float64) float64 { return math.Exp(-elapsed / lasts) }
