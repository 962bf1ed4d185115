package route

import (
	"slices"

	"github.com/stoker-llm/stoker/internal/route/speed"
)

// A prefill is a reservation's place in its target's line of prompts to compute.
type prefill struct {
	prefilling bool
	credit     float64 // Prompt tokens that were expected to be in the cache.
	prefix     cachedPrefix
	computed   float64 // The same, with those that events show to be done since.
	work       float64 // Seconds that the rest takes a typical worker.
	fetchedAt  float64 // When the blocks that its store fetches for it should be there.

	// contended says that it may wait for a slot, for memory, for a fetch or behind foreign requests,
	// so that its time teaches nothing.
	contended  bool
	sentBefore speed.Usage // The target's sent, up to and with this prompt.

	decoding   bool // The end of the prefill was seen, not estimated.
	decodeFrom float64
	busyBefore float64
}

// prefills follows the prompts that a target has yet to compute. Engines work
// through them in the order sent.
type prefills struct {
	prefilling    []*Reservation
	work          float64 // The sum of their work.
	headWork      float64
	headSince     float64     // When the first of them last made progress.
	prefillTokens int         // Their uncached tokens, as expected when each was sent.
	sent          speed.Usage // All the prefill ever sent.
	// overdue is set when the first may be over with no signal to say so. It then holds nobody up.
	overdue      bool
	prefillTimer timer

	// A busy period is timed as a whole, because prompts that share a step
	// cannot be timed apart.
	period        speed.Usage
	periodSince   float64
	periodPrompts int     // Prompts seen to end in it.
	periodInvalid bool    // Its time is not that of its prompts alone.
	busy          float64 // Seconds of all earlier busy periods.
}

const (
	// maxPeriodPrompts cuts a busy period short on a target that is never idle.
	maxPeriodPrompts = 8
	// A new request waits out half a step, and then has one of its own.
	latencySteps = 1.5
)

func (t *target) beginPrefill(res *Reservation) {
	now, tokens := t.worker.router.now, float64(res.PromptTokens)
	res.prefilling, res.credit, res.computed, res.prefix = true, t.credit, t.credit, t.prefix()
	if t.reach > 0 {
		res.prefix, res.fetchedAt = t.prefixWith(t.reach), now+t.fetch.end
	}
	res.work = t.speed.Prefill(res.credit, tokens)
	t.prefilling = append(t.prefilling, res)
	t.prefillTokens += res.PromptTokens - res.PredictedTokens
	t.work += res.work
	t.sent.AddPrefill(res.credit, tokens)
	res.sentBefore = t.sent
	if len(t.prefilling) == 1 {
		t.period, t.periodSince, t.periodPrompts, t.periodInvalid = speed.Usage{speed.PerRequest: 1, speed.PerStepContext: latencySteps * t.context}, now, 0, false
		t.loads.periodLoads = tierTokens{}
		t.restartHead()
	}
	res.contended = t.reach > 0 || t.foreignWaiting > 0 || t.slots > 0 && t.requests() > t.slots || t.held > t.capacity
	t.periodInvalid = t.periodInvalid || res.contended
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
	head, learned := t.prefilling[0], t.speed
	t.headWork = learned.Prefill(head.computed, float64(head.PromptTokens)) + max(head.fetchedAt-r.now, 0)/t.prefillPace.Factor
	t.work, head.work = t.work+t.headWork-head.work, t.headWork
	// With a signal to wait for, err late. With none, err early while the speed
	// is unsure, or the engine might stand idle.
	due := 2 * t.headSeconds()
	if !head.signals() {
		due /= learned.Margin()
	}
	r.timers.set(&t.prefillTimer, r.now+due)
}

// headSeconds returns how long the first prompt in line should take from headSince.
func (t *target) headSeconds() float64 { return (t.headWork + t.latency()) * t.prefillPace.Factor }

// signals reports whether a first token or an event should mark the end of the prefill.
func (res *Reservation) signals() bool { return res.stream || res.watched && !res.target.blind() }

// prefillDue is called when the first prompt in line should have been computed.
func (t *target) prefillDue() {
	head, again := t.prefilling[0], t.overdue
	t.overdue = true
	switch {
	case head.stream: // Only its first token or its end takes it out of the line.
	case again:
		t.endPrefill(head)
	default:
		r, end := t.worker.router, t.headSeconds()
		if head.signals() {
			end *= t.speed.Margin()
		}
		r.timers.set(&t.prefillTimer, t.headSince+end)
	}
}

// sawChunk notes that events place more of the first prompt in the cache.
func (t *target) sawChunk(res *Reservation) {
	res.computed = max(res.computed, float64(min(res.stored*res.space.key.BlockSize, res.PromptTokens)))
	t.restartHead()
}

// sawPrefillEnd ends a prefill that is known to be over, and learns from its time.
func (t *target) sawPrefillEnd(res *Reservation) {
	now := t.worker.router.now
	res.decoding, res.decodeFrom, res.busyBefore = true, now, t.busySeconds()
	if res.half == DecodeHalf {
		res.timeTransfer(true)
		res.endTransfer()
		res.startTTL()
		return
	}
	if !res.prefilling {
		// The estimate ended it too soon. Its time still tells if it had the engine to itself.
		if res.Occupancy == 1 && res.FetchedTokens == 0 {
			u, loads := speed.Usage{speed.PerRequest: 1}, tierTokens{}
			res.addWork(&u, &loads)
			t.learnPrefill(u, loads, now-res.sentAt)
		}
		return
	}
	// A prompt that is overdue and has been overtaken has lost its signal.
	if head := t.prefilling[0]; t.overdue && head != res {
		t.endPrefill(head)
	}
	res.addWork(&t.period, &t.loads.periodLoads)
	t.periodPrompts++
	if len(t.prefilling) == 1 || t.periodPrompts == maxPeriodPrompts {
		// What follows a cut may have shared the step before it, and then seems to take no time.
		sameStep := t.period[speed.PerRequest] == 0 && now-t.periodSince < t.shortestStep()
		if !t.periodInvalid && !sameStep {
			t.learnPrefill(t.period, t.loads.periodLoads, now-t.periodSince)
		}
		t.busy += now - t.periodSince
		t.period, t.loads.periodLoads, t.periodSince, t.periodPrompts = speed.Usage{}, tierTokens{}, now, 0
		t.periodInvalid = slices.ContainsFunc(t.prefilling, func(other *Reservation) bool { return other.contended })
	}
	t.dequeuePrefill(res)
}

// endPrefill ends a prefill, if it has not ended, without knowing when it really did.
func (t *target) endPrefill(res *Reservation) {
	if res.prefilling {
		// Another router's request that leaves from behind the first was only a guess, or never started.
		t.periodInvalid = t.periodInvalid || !res.mirrored || res == t.prefilling[0]
		t.dequeuePrefill(res)
	}
}

func (t *target) dequeuePrefill(res *Reservation) {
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

// latency returns the seconds that a first token takes beyond the prefill itself.
func (t *target) latency() float64 {
	return t.speed.Seconds[speed.PerRequest] + latencySteps*t.speed.Seconds[speed.PerStepContext]*t.context
}

// busySeconds returns how long the target has had prompts to compute, in all.
func (t *target) busySeconds() float64 {
	if len(t.prefilling) == 0 {
		return t.busy
	}
	return t.busy + t.worker.router.now - t.periodSince
}

// backlog returns the seconds of prefill that the target has left, and how much
// longer than a typical worker it seems to take. A prompt that runs late shows
// the target to be slower than was thought, which is all that is known of a
// slow engine before its first reply.
func (t *target) backlog(now float64) (seconds, slowness float64) {
	slowness = t.prefillPace.Factor
	if len(t.prefilling) == 0 {
		return 0, slowness
	}
	elapsed, latency := now-t.headSince, t.latency()
	if late := elapsed - (t.headWork+latency)*slowness; late > 0 {
		slowness = elapsed / (t.headWork + latency)
		seconds = late / 2
	}
	if left := t.work*slowness - elapsed; left > 0 {
		seconds += left
	}
	return seconds + latency, slowness
}
