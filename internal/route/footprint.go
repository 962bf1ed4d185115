package route

// A footprint has a period for every periodSeconds that a turn can be remembered.
const periodSeconds, periods = 4, 2 * generationSeconds / 4

// A footprint counts the tokens that a space's caches would have to keep, by when they were last used.
type footprint struct {
	// These are rings. Yielded is the part of tokens that requests which yield have added.
	tokens, yielded [periods]float64
	latest          int
	// Of so many recent requests that do not yield, returns[n] could meet their objective only with a history that was last used n periods before.
	requests float64
	returns  [periods]float64
}

// advance returns the period that it is now.
func (f *footprint) advance(now float64) int {
	period := int(now / periodSeconds)
	for p := max(f.latest, period-periods) + 1; p <= period; p++ {
		f.tokens[p%periods], f.yielded[p%periods] = 0, 0
		f.requests *= 1 - 1.0/periods
		for age := range f.returns {
			f.returns[age] *= 1 - 1.0/periods
		}
	}
	f.latest = period
	return period
}

func (f *footprint) add(period int, tokens float64) {
	if period > f.latest-periods {
		f.tokens[period%periods] += tokens
	}
}

// since returns the tokens that were last used from the middle of a period on.
func (f *footprint) since(period int) float64 { return f.sum(&f.tokens, period) }

func (f *footprint) sum(ring *[periods]float64, period int) float64 {
	period = max(period, f.latest-periods+1, 0)
	tokens := ring[period%periods] / 2
	for p := period + 1; p <= f.latest; p++ {
		tokens += ring[p%periods]
	}
	return tokens
}

// horizon returns the period from which the caches must keep everything, so that no more than a share of requests lose a history that they need.
func (f *footprint) horizon(share float64) int {
	age, lost := periods-1, 0.0
	for ; age > 0 && lost+f.returns[age] <= share*f.requests; age-- {
		lost += f.returns[age]
	}
	return f.latest - age
}
