package route

import "github.com/stoker-llm/stoker/internal/route/speed"

// charged returns the seconds of a typical worker's prefill that the surveyed
// request has to answer for on t.
func (c *choice) charged(t *target) float64 {
	learned := t.speed
	seconds := learned.Prefill(t.credit, float64(t.prompt.Tokens)) - c.rebate*learned.Prefill(t.credit, max(t.credit, c.hot))
	if t.blocks > 0 {
		seconds -= c.router.weights.ForkRebate * (1 - c.rebate) * learned.Prefill(t.credit, max(t.credit, float64(t.prompt.upTo(int(t.blocks)))))
	}
	return seconds
}

// prefillSeconds returns the seconds that the target would take to compute the surveyed prompt.
func (t *target) prefillSeconds() float64 {
	return t.speed.Prefill(t.credit, float64(t.prompt.Tokens)) * t.prefillPace.Factor
}

// cost returns the seconds that sending the surveyed request to t would cost it and others,
// for its prompt and for its reply. Of the first, wait would pass before its prefill.
func (c *choice) cost(t *target) (prompt, reply, wait float64) {
	w, f := &c.router.weights, &t.space.traffic
	wait, slowness := c.wait(t)
	work := c.charged(t)
	own := work * slowness
	// Others lose the work that the target could have done for them, so a slow one's time is worth less.
	price := w.Blocking*f.blocked + t.evictionPrice()
	stall := w.Stall * float64(t.requests()) * t.longPart(work)
	returning := w.Returns * t.returns * (wait + own/2)
	return wait + (1-c.rebate)*t.delay + own*(1+returning) + work*price + stall, c.decoding(t), wait
}

// longPart returns how much of a prefill is past the time by which prompts are sent early anyway.
func (t *target) longPart(seconds float64) float64 {
	return max(seconds-t.worker.router.weights.Short*t.space.traffic.lead, 0)
}

// decoding returns the cost of the time that the surveyed request's reply and those on t add to each other's steps.
// It does not go by this prompt's length, or short prompts would gather on
// one worker until its batch was full, and long ones would wait for the rest.
func (c *choice) decoding(t *target) float64 {
	w, seconds := &c.router.weights, &t.speed.Seconds
	// A target that is slow at everything already gets less by its prefill. One that is slower still at decoding must get less again.
	pace := max(t.decodePace.Factor/t.prefillPace.Factor, 1)
	return pace * c.output * (w.Context*seconds[speed.PerStepContext]*(t.context+t.foreignHeld) + w.Batch*seconds[speed.PerStep]*float64(t.requests()))
}

// wait returns the seconds before t could start on the surveyed request, and how much longer than a typical worker it seems to take.
func (c *choice) wait(t *target) (wait, slowness float64) {
	wait, slowness = t.backlog(c.router.now)
	wait += t.planned + float64(t.foreignWaiting)*t.space.traffic.work*slowness
	return wait + t.slotWait(c.router.now) + t.memoryWait(t.credit), slowness
}

// slotWait returns the seconds before the target has a free slot. The longer none has come free, the longer the next is likely to take.
func (t *target) slotWait(now float64) float64 {
	if t.slots == 0 || t.requests() < t.slots {
		return 0
	}
	return float64(t.requests()-t.slots+1) * max(t.space.traffic.seconds/float64(t.slots), (now-t.changedAt)/2)
}

// memoryWait returns the seconds before the target has memory for the surveyed request, of which it holds so many tokens.
func (t *target) memoryWait(held float64) float64 {
	if over := t.held + t.foreignHeld + float64(t.prompt.Tokens) - held - t.capacity; over > 0 && t.requests() > 0 {
		return over / t.capacity * t.space.traffic.seconds
	}
	return 0
}
