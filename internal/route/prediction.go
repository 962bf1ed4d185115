package route

import "github.com/stoker-llm/stoker/index"

const (
	// A rank is routed by prediction once its events have confirmed nothing of
	// this many served requests in a row.
	missesIfSilent, missesIfHeard = 3, 8
	// confirmWindow bounds the index look-ups for one batch of events. Engines
	// prefill in about the order of arrival, so later requests have nothing stored yet.
	confirmWindow = 16
	// eventSeconds is how long after a prefill its events are awaited, at least.
	eventSeconds = 2
	// lateSeconds is how long events that have missed that time may still show that they match.
	lateSeconds = 60
)

// A prediction is a reservation's claim that its target will hold its prompt.
type prediction struct {
	ticket index.Ticket
	states []stateClaim
	// blocks is how many of the prompt's the engine should store, and exact how many of those events can confirm.
	blocks, exact int
	// kept is set when no event can confirm all of the prompt. The claim then
	// stands until newer ones push it out.
	kept       bool
	watched    bool
	stored     int // Blocks of the prompt that events place on the target.
	grew       bool
	watchTimer timer
}

// A missRun is a run of served requests of which events confirmed nothing in time.
// One of them is kept, to tell events that are late from those that do not match.
type missRun struct {
	misses   int
	missed   *Reservation
	missedAt float64
	late     bool // Events confirmed the last one kept, after its time.
}

func (t *target) miss(res *Reservation) {
	t.misses++
	if now := t.worker.router.now; t.missed == nil || now > t.missedAt+lateSeconds {
		t.late = t.late && t.missed == nil
		t.missed, t.missedAt = res, now
	}
}

// blind reports whether the target's events cannot be relied on.
func (t *target) blind() bool {
	return !t.worker.config.Events || t.misses >= missesIfHeard || t.misses >= missesIfSilent && !t.heard
}

// predict records the decision, and starts to watch for its events.
func (res *Reservation) predict() {
	t, r, prompt := res.target, res.Worker.router, &res.prompt
	res.blocks, res.exact, res.stored = len(prompt.Hashes), prompt.Exact, int(t.device)
	if k := &res.Worker.retention; k.hybrid {
		res.blocks = k.last(prompt)
		res.exact = min(res.exact, res.blocks)
		res.stored = res.storedNow()
		res.predictStates()
	}
	if res.stored >= res.blocks {
		return
	}
	res.kept = t.blind() || res.exact < res.blocks
	if r.config.PredictedTTL > 0 && (res.kept || !r.policy.trustsEvents) {
		res.ticket = res.space.predictions.Record(t.source, prompt.Hashes[:res.blocks])
		if !res.kept && r.policy.guessSeconds > 0 {
			res.space.predictions.Expire(res.ticket, r.clock(r.now+r.policy.guessSeconds))
		}
	}
	if t.worker.config.Events && res.stored < res.exact {
		res.watched, t.watched = true, append(t.watched, res)
	}
}

// startTTL is called at the end of the request's prefill.
func (res *Reservation) startTTL() {
	r := res.Worker.router
	ttl := r.config.PredictedTTL.Seconds()
	res.expireStates(r.now + ttl)
	if !res.watched || res.checkStored() {
		return
	}
	if !res.kept && r.policy.guessSeconds == 0 {
		res.space.predictions.Expire(res.ticket, r.clock(r.now+ttl))
	}
	res.watchTimer.fire = func() {
		// Only a prefill that is known to be over can have been missed.
		// Its events may have come while it was outside confirmWindow.
		if (res.decoding || res.released) && !res.checkStored() {
			// SGLang may hash all of a prompt apart for the sake of an image in it.
			if !res.grew && (res.prompt.Exact == len(res.prompt.Hashes) || !res.target.heard) {
				res.target.miss(res)
			}
			res.unwatch()
		}
	}
	r.timers.set(&res.watchTimer, r.now+max(ttl, eventSeconds))
}

// settlePrediction is called when the request is released.
func (res *Reservation) settlePrediction(served bool) {
	r := res.Worker.router
	switch {
	case !served:
		res.space.predictions.Drop(res.ticket)
		res.dropStates(true)
		res.unwatch()
		return
	case res.kept:
		res.space.predictions.Keep(res.ticket)
	}
	res.keepStates()
	if res.watched && res.watchTimer.place == 0 {
		r.timers.set(&res.watchTimer, r.now+eventSeconds)
	}
}

func (res *Reservation) unwatch() {
	if res.watched {
		res.watched, res.target.watched = false, remove(res.target.watched, res)
		res.Worker.router.timers.stop(&res.watchTimer)
	}
}

// storedNow returns the blocks of the prompt that events place on the target. The last counts only with its state.
func (res *Reservation) storedNow() int {
	stored := res.space.index.Overlap(res.target.indexed(), res.prompt.Hashes[:res.exact]).Device
	if stored == res.exact && res.lacksState() {
		return stored - 1
	}
	return stored
}

// checkStored asks the index how much of a watched prompt has been stored. When
// it is all there, it retires the prediction and returns true.
func (res *Reservation) checkStored() bool {
	t, exact := res.target, res.exact
	stored := res.storedNow()
	if stored > res.stored {
		res.stored, res.grew = stored, true
		if t.blind() {
			t.dropPredictions()
		}
		t.missRun = missRun{}
	}
	if stored < exact {
		return false
	}
	if exact == res.blocks {
		res.space.predictions.Drop(res.ticket)
		res.dropStates(false)
	}
	res.unwatch()
	return true
}

// confirm follows up a batch of store events. It reports whether the target's
// prefill is further on than it was.
func (t *target) confirm() (progress bool) {
	if t.missed != nil && t.missed.storedNow() > t.missed.stored {
		t.missed, t.late = nil, true
	}
	var window [confirmWindow]*Reservation
	for _, res := range window[:copy(window[:], t.watched)] {
		if !res.watched {
			continue
		}
		before := res.stored
		complete := res.checkStored()
		switch {
		case res.decoding || res.released:
		case complete && !res.stream:
			t.sawPrefillEnd(res)
			progress = true
		case res.stored > before && res.prefilling && t.prefilling[0] == res:
			t.sawChunk(res)
			progress = true
		}
	}
	return progress
}

// dropPredictions withdraws every prediction for the target.
func (t *target) dropPredictions() {
	t.space.predictions.RemoveRank(t.source)
	t.space.states.RemoveRank(t.source)
	t.space.states.RemoveRank(t.throughout())
	t.boundPredictions()
}
