package route

// A footprint has a period for every periodSeconds that a turn can be remembered.
const periodSeconds, periods = 4, 2 * generationSeconds / 4

// A footprint counts the tokens that a space's caches would have to keep, by when they were last used.
type footprint struct {
	tokens [periods]float64 // A ring.
	latest int
}

// advance returns the period that it is now.
func (f *footprint) advance(now float64) int {
	period := int(now / periodSeconds)
	for p := max(f.latest, period-periods) + 1; p <= period; p++ {
		f.tokens[p%periods] = 0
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
func (f *footprint) since(period int) float64 {
	period = max(period, f.latest-periods+1)
	tokens := f.tokens[period%periods] / 2
	for p := period + 1; p <= f.latest; p++ {
		tokens += f.tokens[p%periods]
	}
	return tokens
}
