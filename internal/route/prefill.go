package route

// A prefill is a reservation's place in its target's line of prompts to compute.
type prefill struct {
	prefilling bool
	computed   int     // Prompt tokens known or expected to be in the cache.
	work       float64 // Seconds that the rest takes a typical worker.

	decoding   bool // The end of the prefill was seen, not estimated.
	decodeFrom float64
	busyBefore float64
}

// prefills follows the prompts that a target has yet to compute. Engines work
// through them in the order sent.
type prefills struct {
	prefilling    []*Reservation
	prefillTokens int     // Their uncached tokens, as expected when each was sent.
	work          float64 // The sum of their work.
	headWork      float64
	headSince     float64 // When the first of them last made progress.
	// overdue is set when the first has taken so long that its end may never be signalled.
	overdue      bool
	prefillTimer timer

	// A spell runs from an idle moment to the next. It is timed as a whole,
	// because prompts that share a step cannot be timed apart.
	spell      usage
	spellSince float64
	spellEnds  int
	spoiled    bool
	busy       float64 // Seconds of all earlier spells.
}

// maxSpellEnds cuts a spell short on a target that is never idle.
const maxSpellEnds = 8

func (t *target) beginPrefill(res *Reservation) {
	now, uncached := t.worker.router.now, res.PromptTokens-res.PredictedTokens
	res.prefilling, res.computed = true, res.PredictedTokens
	res.work = t.space.speed.prefill(float64(res.computed), float64(uncached))
	t.prefilling = append(t.prefilling, res)
	t.prefillTokens += uncached
	t.work += res.work
	if len(t.prefilling) == 1 {
		t.spell, t.spellSince, t.spellEnds, t.spoiled = usage{perRequest: 1}, now, 0, false
		t.restartHead()
	}
	// Time spent waiting for a slot, for memory or behind strangers is not prefill.
	if t.foreignWaiting > 0 || t.slots > 0 && t.requests() > t.slots || t.held > t.capacity {
		t.spoiled = true
	}
}

// restartHead notes that the first prompt in line starts, or resumes, now.
func (t *target) restartHead() {
	r := t.worker.router
	t.overdue, t.headSince = false, r.now
	if len(t.prefilling) == 0 {
		t.work, t.headWork = 0, 0
		r.timers.stop(&t.prefillTimer)
		return
	}
	head, speed := t.prefilling[0], &t.space.speed
	t.headWork = speed.prefill(float64(head.computed), float64(head.PromptTokens-head.computed))
	t.work, head.work = t.work+t.headWork-head.work, t.headWork
	due := (head.work + speed.seconds[perRequest]) * t.prefillPace.factor
	if head.stream || head.watched && t.heard {
		due *= 2
	}
	r.timers.set(&t.prefillTimer, r.now+due)
}

// prefillDue is called when the first prompt in line should have been computed.
func (t *target) prefillDue() {
	if head := t.prefilling[0]; head.stream {
		t.overdue = true
	} else {
		t.endPrefill(head)
	}
}

// sawChunk notes that events place more of the first prompt in the cache.
func (t *target) sawChunk(res *Reservation) {
	res.computed = min(max(res.computed, res.stored*res.space.key.BlockSize), res.PromptTokens)
	t.restartHead()
}

// sawPrefillEnd ends a prefill that is known to be over, and learns from its time.
func (t *target) sawPrefillEnd(res *Reservation) {
	now := t.worker.router.now
	u := prefillUsage(res.PredictedTokens, res.PromptTokens-res.PredictedTokens)
	if !res.prefilling {
		// The estimate ended it too soon. Its time still tells if it had the engine to itself.
		if res.Occupancy == 1 {
			u[perRequest] = 1
			res.space.speed.learn(u, now-res.sentAt, &t.prefillPace)
		}
		return
	}
	// A prompt that is overdue and has been overtaken has lost its signal.
	if head := t.prefilling[0]; t.overdue && head != res {
		t.endPrefill(head)
	}
	t.spell[perToken] += u[perToken]
	t.spell[perPair] += u[perPair]
	t.spellEnds++
	if len(t.prefilling) == 1 || t.spellEnds == maxSpellEnds {
		if !t.spoiled {
			res.space.speed.learn(t.spell, now-t.spellSince, &t.prefillPace)
		}
		t.busy += now - t.spellSince
		t.spell, t.spellSince, t.spellEnds = usage{}, now, 0
	}
	t.leaveLine(res)
}

// endPrefill ends a prefill, if it has not ended, without knowing when it really did.
func (t *target) endPrefill(res *Reservation) {
	if res.prefilling {
		t.spoiled = true
		t.leaveLine(res)
	}
}

func (t *target) leaveLine(res *Reservation) {
	wasHead := t.prefilling[0] == res
	if len(t.prefilling) == 1 {
		t.busy = t.busySeconds()
	}
	res.prefilling, t.prefilling = false, remove(t.prefilling, res)
	t.prefillTokens -= res.PromptTokens - res.PredictedTokens
	t.work -= res.work
	if wasHead {
		t.restartHead()
	}
	res.startTTL()
}

// busySeconds returns how long the target has had prompts to compute, in all.
func (t *target) busySeconds() float64 {
	if len(t.prefilling) == 0 {
		return t.busy
	}
	return t.busy + t.worker.router.now - t.spellSince
}

// backlog returns the seconds of prefill that the target has left, and how much
// longer than a typical worker it seems to take. A prompt that runs late shows
// the target to be slower than was thought, which is all that is known of a
// slow engine before its first reply.
func (t *target) backlog(now float64) (seconds, slowness float64) {
	slowness = t.prefillPace.factor
	if len(t.prefilling) == 0 {
		return 0, slowness
	}
	elapsed, latency := now-t.headSince, t.space.speed.seconds[perRequest]
	slowness = max(slowness, elapsed/(t.headWork+latency))
	return max(t.work*slowness-elapsed, 0) + max(0, elapsed-(t.headWork+latency)*t.prefillPace.factor)/2, slowness
}
