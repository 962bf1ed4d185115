package misses

import "math"

// factors are the multiples of the cache whose hit rates are estimated.
var factors = [...]int{2, 4, 8}

// An Estimate is the hit rate that caches Factor times as large would have had.
type Estimate struct {
	Factor  int     `json:"factor"`
	HitRate float64 `json:"hit_rate"`
}

// A curve's bins divide reuse distances, from a quarter of the cache to 16 times it.
const (
	binsPerDoubling = 8
	binOfCache      = 2 * binsPerDoubling
	bins            = binOfCache + 4*binsPerDoubling
)

// A curve holds what the estimates are made from, in tokens.
type curve struct {
	prompt, hit, evicted, elsewhere float64
	// reuses[i] came back after between 2^((i-binOfCache)/binsPerDoubling) caches
	// of other tokens and the next bin's start. The last bin has no end.
	reuses [bins]float64
}

// bin returns the bin of a reuse distance, given in caches, or -1 for a shorter one than any.
func bin(distance float64) int {
	if !(distance > 0) {
		return -1
	}
	return int(min(max(math.Floor(binsPerDoubling*math.Log2(distance))+binOfCache, -1), bins-1))
}

func (c *curve) add(a Account) {
	c.prompt += float64(a.PromptTokens)
	c.hit += float64(a.Hit)
	c.evicted += float64(a.Evicted + a.Mispredicted) // Those were evicted too, after the choice or unannounced.
	c.elsewhere += float64(a.Elsewhere)
}

func (c *curve) scale(by float64) {
	c.prompt, c.hit, c.evicted, c.elsewhere = c.prompt*by, c.hit*by, c.evicted*by, c.elsewhere*by
	for i := range c.reuses {
		c.reuses[i] *= by
	}
}

// hits returns the tokens that would have hit at each factor.
//
// Hits are known exactly, so only the evicted tokens are estimated, and a few
// hot prefixes that are or are not in the sample change nothing. A fleet holds
// less than its caches add up to, since it keeps copies and replies. Its working
// size is that of the one LRU cache which would have evicted as much.
func (c *curve) hits() (hits [len(factors)]float64) {
	var beyond [bins + 1]float64
	for i := bins - 1; i >= 0; i-- {
		beyond[i] = beyond[i+1] + c.reuses[i]
	}
	size := binOfCache
	for size > 0 && beyond[size] < c.evicted {
		size--
	}
	between := 0.0 // How far the working size lies into that bin.
	if size < binOfCache && beyond[size] > c.evicted {
		between = (beyond[size] - c.evicted) / c.reuses[size]
	}
	missed := func(bin int) float64 { return beyond[bin] - between*c.reuses[bin] }
	for i := range factors {
		hits[i] = c.hit
		if now := missed(size); now > 0 {
			regained := min(c.evicted, now) * (1 - missed(size+(i+1)*binsPerDoubling)/now)
			// As many of them as of today's would be on another worker than the request.
			hits[i] += regained * (c.hit + 1) / (c.hit + c.elsewhere + 1)
		}
	}
	return hits
}

// estimates returns the hit rates of several models' curves together.
func estimates(curves ...*curve) []Estimate {
	all, prompt := make([]Estimate, len(factors)), 0.0
	for _, c := range curves {
		prompt += c.prompt
		for i, hits := range c.hits() {
			all[i].HitRate += hits
		}
	}
	for i, factor := range factors {
		all[i] = Estimate{factor, all[i].HitRate / max(prompt, 1)}
	}
	return all
}
