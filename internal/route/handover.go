package route

import (
	"maps"
	"slices"
	"time"
)

// A Half says which part of a request a reservation is for.
type Half uint8

// The halves.
const (
	Whole Half = iota
	PrefillHalf
	DecodeHalf
)

// Once maxMishaps handovers in a row have failed between two workers, they are kept apart for apartSeconds.
// Failures are forgotten after mishapSeconds.
const maxMishaps, apartSeconds, mishapSeconds = 3, 30, 600

// A mishap is the record of a prefiller's latest handovers to one decoder, all of which failed.
type mishap struct {
	count int
	at    float64 // The time of the last.
}

// A handover is a decode half's wait for its prompt.
type handover struct {
	half Half
	// promptSeconds is how long the prompt was expected to take to arrive.
	promptSeconds float64
	timed         bool // It counts among its space's watched transfers.
	// leases says that it counts among its prefiller's leased, and timedOut that it was found stuck though that was sound.
	leases, timedOut bool
	handedAt         float64 // When the prefiller had finished, or 0.
	busyAtHand       float64 // The target's busySeconds then.
}

// reservePair counts the surveyed request against its prefiller and its decoder.
func (r *Router) reservePair(c *choice, t, d *target) *Reservation {
	wait, _ := c.wait(t)
	promptSeconds := wait + t.delay + t.prefillSeconds() + t.latency()
	prefill := r.reserve(c, t, PrefillHalf)
	if c.req.mirror != nil { // Its own router tells of the decoder.
		return prefill
	}
	res := r.reserve(c, d, DecodeHalf)
	res.Prefill, res.promptSeconds = prefill, promptSeconds+res.promptSeconds
	res.decodeFrom = r.now + res.promptSeconds
	if res.stream && !res.AtOnce {
		res.timed = true
		res.space.transfers.watched++
	}
	return res
}

// takeHalf makes a new reservation one half of a pair.
func (res *Reservation) takeHalf(c *choice, half Half) {
	t := res.target
	res.half, res.AtOnce = half, t.needsPair()
	res.Alone = res.AtOnce && (c.req.Pin == t.worker.id || !slices.ContainsFunc(c.pool.workers, func(w *Worker) bool {
		return w != t.worker && w.config.Pairing.Role == t.role()
	}))
	if half == PrefillHalf {
		res.stream = true // Its reply comes with its first token.
		t.prefillHalves++
	}
}

// awaitPrompt takes the place of beginPrefill for a decode half.
func (res *Reservation) awaitPrompt() {
	t := res.target
	res.TransferTokens, res.promptSeconds = t.transferTokens(), t.firstTokenAfter(0)
	t.churn += min(float64(res.TransferTokens)/t.capacity, 1)
	res.credit, res.decodeFrom, res.busyBefore = float64(res.PromptTokens), res.sentAt+res.promptSeconds, t.busySeconds()
	if !t.needsPair() { // Such a decoder seldom keeps a prompt.
		res.predict()
	}
}

// Computes returns the reservation of the worker that computes the prompt: the prefill half, if there is one.
// It is that worker's cache of which a reply's count of cached tokens tells.
func (res *Reservation) Computes() *Reservation {
	if res.Prefill != nil {
		return res.Prefill
	}
	return res
}

// HandOver tells a decode half that its prefiller has just finished. It returns how long the decoder should now take to give a token.
func (res *Reservation) HandOver(now time.Time) time.Duration {
	r, t := res.Worker.router, res.target
	r.lock(now)
	defer r.mu.Unlock()
	backlog, _ := t.backlog(r.now)
	seconds := backlog + t.transferSeconds(res.TransferTokens)
	if res.handedAt == 0 && !res.decoding {
		res.handedAt, res.busyAtHand = r.now, t.busySeconds()
		if !res.AtOnce && !res.released {
			res.leases = true
			res.Prefill.Worker.leased++
		}
		res.decodeFrom, res.busyBefore = r.now+seconds, res.busyAtHand
	}
	if !res.Worker.hasMet(res.Prefill.Worker) {
		seconds += handshakeSeconds
	}
	return time.Duration(seconds * float64(time.Second))
}

// endHalf is called when a reservation is released.
func (res *Reservation) endHalf(outcome Outcome) {
	res.endTransfer()
	switch {
	case res.half == PrefillHalf:
		res.target.prefillHalves--
	case res.timedOut && !res.decoding: // An error says nothing of a link's speed.
		res.timeTransfer(false)
	case res.half == DecodeHalf && outcome.Served:
		if !res.decoding {
			res.startTTL()
		}
		if res.Prefill != nil {
			delete(res.Prefill.Worker.mishaps, res.Worker.id)
		}
	}
}

// Unpaired notes that the decode half could not get its prompt.
func (res *Reservation) Unpaired(now time.Time) {
	r, w := res.Worker.router, res.Prefill.Worker
	r.lock(now)
	defer r.mu.Unlock()
	if w.mishaps == nil {
		w.mishaps = map[string]mishap{}
	}
	maps.DeleteFunc(w.mishaps, func(_ string, m mishap) bool { return r.now > m.at+mishapSeconds })
	w.mishaps[res.Worker.id] = mishap{w.mishaps[res.Worker.id].count + 1, r.now}
}

// estranged reports whether a prefiller is kept apart from a decoder.
func (w *Worker) estranged(decoder string) bool {
	m := w.mishaps[decoder]
	return m.count >= maxMishaps && w.router.now < m.at+apartSeconds
}

// unpaired lists the decoders to which a prefiller's handovers keep failing.
func (w *Worker) unpaired() (decoders []string) {
	for id, m := range w.mishaps {
		if m.count >= maxMishaps && w.router.now <= m.at+mishapSeconds && w.router.workers[id] != nil {
			decoders = append(decoders, id)
		}
	}
	slices.Sort(decoders)
	return decoders
}

// awaiting counts the target's decode halves whose prompts are still on their way, and those of them that
// its engine has. An engine reports these as waiting, though it has room for them.
func (t *target) awaiting() (all, inEngine int) {
	for _, res := range t.open {
		switch {
		case res.half != DecodeHalf || res.decoding:
		case !res.AtOnce && !res.mirrored && res.handedAt == 0:
			all++
		case t.worker.router.now < res.decodeFrom+max(res.promptSeconds, soonSeconds):
			all, inEngine = all+1, inEngine+1
		}
	}
	return all, inEngine
}

// decodingIsTimed reports whether it is known, more or less, when the reply began to be decoded.
func (res *Reservation) decodingIsTimed() bool { return res.decoding || res.handedAt > 0 }
