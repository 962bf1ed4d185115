package route

import "math"

// The peers' published rules, with their default settings. Like the peers, they
// count only the load that this router sent.

// pickDynamo minimises, in blocks, the prefill that the worker would have
// queued plus the distinct blocks that its running requests would hold.
func pickDynamo(c *choice) *target {
	now := c.router.clock(c.router.now)
	for _, t := range c.targets {
		t.shared = 0
	}
	for _, prompt := range c.pool.prompts {
		c.predicted = prompt.space.running.Match(c.predicted[:0], now, prompt.Hashes)
		for _, p := range c.predicted {
			if t := c.router.target(p.Source); t != nil && t.prompt == prompt {
				t.shared = p.Blocks
			}
		}
	}
	return c.least(func(t *target) float64 {
		size, prompt := float64(max(t.space.key.BlockSize, 1)), t.prompt
		// A block in host memory counts for three quarters, and one on disk for a quarter.
		quarters := max(4*t.device+3*t.host+t.disk, 4*t.predicted)
		credit := min(int(quarters)*t.space.key.BlockSize/4, prompt.Tokens)
		return (float64(t.prefillTokens+prompt.Tokens-credit)+t.held)/size + float64(len(prompt.Hashes)-t.shared)
	})
}

// pickLLMD keeps to the workers that hold most of the prompt, unless they are
// far behind the rest, and then minimises the tokens to prefill.
func pickLLMD(c *choice) *target {
	const (
		stickyShare     = 0.8
		maxLagSeconds   = 18
		tokensPerSecond = 15928
	)
	sticky := func(t *target) bool {
		return t.cached() > 0 && float64(t.cached()) >= stickyShare*float64(t.prompt.Tokens)
	}
	bestSticky, bestOther := math.Inf(1), math.Inf(1)
	for _, t := range c.targets {
		if wait := float64(t.prefillTokens) / tokensPerSecond; sticky(t) {
			bestSticky = min(bestSticky, wait)
		} else {
			bestOther = min(bestOther, wait)
		}
	}
	stay := bestSticky <= bestOther+maxLagSeconds
	return c.least(func(t *target) float64 {
		if stay && !sticky(t) {
			return math.Inf(1)
		}
		return float64(t.prefillTokens + t.uncached())
	})
}

// pickSGLang takes the least loaded of the workers with the longest match, if
// that is enough of the prompt and the worker is not far above the mean load.
// Otherwise it takes the least loaded of all.
func pickSGLang(c *choice) *target {
	const matchShare, spillRatio, spillRequests = 0.3, 1.5, 64
	longest, total := 0, 0
	for _, t := range c.targets {
		longest, total = max(longest, t.cached()), total+t.inFlight
	}
	holder := c.least(func(t *target) float64 {
		if t.cached() < longest {
			return math.Inf(1)
		}
		return float64(t.inFlight)
	})
	load, mean := float64(holder.inFlight), float64(total)/float64(len(c.targets))
	spills := load > spillRatio*mean && load > mean+spillRequests
	if float64(longest) > matchShare*float64(holder.prompt.Tokens) && !spills {
		return holder
	}
	return c.least(func(t *target) float64 { return float64(t.inFlight) })
}

// pickLMetric minimises the product of the tokens to prefill and the batch size.
func pickLMetric(c *choice) *target {
	return c.least(func(t *target) float64 {
		return float64(t.prefillTokens+max(t.uncached(), 1)) * float64(t.inFlight+1)
	})
}
