package route

// An outlook is what a choice's candidates have in common.
type outlook struct {
	blocked    bool // All of them are prefilling.
	meanCredit float64
	holder     *target // The first of those with the most credit.
	holders    float64 // How many have that much.
	fork       uint64  // Names the point where the holder's prefix ends; 0 if it has none.
	// rebate is the share of the cost of copying that prefix that later requests
	// are expected to pay back.
	rebate float64
	hot    float64 // Tokens of the prefix, which no candidate's prompt is shorter than.
	output float64 // Steps of the reply to price.
}

// assess works out each candidate's credit, and the outlook, which goes by their own caches alone.
func (c *choice) assess() {
	holder := c.targets[0]
	blocked := true
	var most, holders, sum float64
	for _, t := range c.targets {
		t.credit, t.reach, t.delay = float64(t.cached()), 0, 0 // This is saving, which is too large to be inlined.
		if t.host|t.disk != 0 {
			t.credit = t.savingOf(t.prefix())
		}
		sum += t.credit
		if t.credit > most {
			holder, most, holders = t, t.credit, 1
		} else if t.credit == most {
			holders++
		}
		blocked = blocked && len(t.prefilling) > 0
	}
	s, n := holder.space, float64(len(c.targets))
	c.outlook = outlook{holder: holder, holders: holders, blocked: blocked, meanCredit: sum / n, output: c.replySteps(s)}
	c.assessFork(most)
	if len(c.router.stores) > 0 {
		c.weighFetches()
	}
}

// replySteps returns how many steps of the surveyed request's reply are priced in a space.
func (c *choice) replySteps(s *space) float64 {
	if c.req.MaxTokens > 0 {
		return min(c.typicalSteps(s), float64(c.req.MaxTokens))
	}
	return c.typicalSteps(s)
}

// typicalSteps is replySteps for a typical request.
func (c *choice) typicalSteps(s *space) float64 {
	if most := c.router.weights.Steps; most > 0 {
		return min(s.traffic.outputTokens, most)
	}
	return s.traffic.outputTokens
}

// weigh works out the credit of a target that assess may have left out.
func (c *choice) weigh(t *target) {
	t.credit, t.reach, t.delay = t.saving(), 0, 0
	c.settleFetch(t)
}

// assessFork works out what the outlook says of the holder's prefix, which saves it so many tokens.
func (c *choice) assessFork(most float64) {
	if most == 0 {
		return
	}
	holder, holders, s := c.holder, c.holders, c.holder.space
	hashes, blocks := holder.prompt.Hashes, int(max(holder.device+holder.host+holder.disk, holder.predicted))
	c.fork = (uint64(hashes[0])*31 + uint64(hashes[blocks-1]) + uint64(blocks)) * 0x9e3779b97f4a7c15
	c.hot = most
	for _, prompt := range c.pool.prompts {
		c.hot = min(c.hot, float64(prompt.Tokens))
	}
	w := &c.router.weights
	further := max(s.traffic.forkUses(c.fork, len(c.pool.targets))-w.HotUses, 0) / holders
	if w.EagerCopies > 0 && holders >= w.EagerCopies {
		further = min(further, 1)
	}
	c.rebate = 1 - 1/(1+w.Sharers*further)
}
