package route

import (
	"math"
	"slices"

	"github.com/stoker-llm/stoker/internal/route/speed"
)

// A backlog is read every readingSeconds, and the last maxReadings are kept.
const readingSeconds, maxReadings = 0.5, 1024

// A tally sums up some requests, each weighed by the seconds of one target that it takes.
type tally struct{ requests, work, squares float64 }

func (t *tally) add(work float64) {
	t.requests, t.work, t.squares = t.requests+1, t.work+work, t.squares+work*work
}

// A reading is the state of a gate's backlog at one time.
type reading struct {
	// Requests counts those that wait or run, and work is what has yet to be started. Both include all
	// that was ever refused or abandoned, so they change by what comes beyond what the workers do.
	requests, work float64
	standing       float64 // The part of work that is still there.
	// Sent counts all that ever went to a worker, and at is the time.
	sent, at float64
	// These sum the squares of the work of the requests that wait, and of those that have left the queue.
	waitingSquares, leftSquares float64
}

// advance adds the change from one reading to another.
func (r *reading) advance(from, to reading) {
	r.requests, r.work = r.requests+to.requests-from.requests, r.work+to.work-from.work
	r.sent, r.at = r.sent+to.sent-from.sent, r.at+to.at-from.at
}

// A history holds the readings of a backlog since there last was none.
type history struct {
	readings []reading
	nextAt   float64
}

// record takes a reading if one is due, and reports whether it did.
func (h *history) record(now float64, read func() reading) bool {
	if len(h.readings) == 0 || now-h.nextAt > maxReadings*readingSeconds {
		h.readings, h.nextAt = h.readings[:0], now
	}
	if now < h.nextAt {
		return false
	}
	for latest := read(); h.nextAt <= now; h.nextAt += readingSeconds {
		h.readings = append(h.readings, latest)
	}
	if extra := len(h.readings) - maxReadings; extra > maxReadings/8 {
		h.readings = slices.Delete(h.readings, 0, extra)
	}
	return true
}

func (h *history) forget() { h.readings = h.readings[:0] }

// A growth lasts at least so many seconds, and adds at least so much work, and so many standard
// deviations of it. It also adds half to the backlog that was there, or else plenty of work.
type growth struct{ seconds, work, deviations, plenty float64 }

// grows reports whether the backlog has grown so until now.
//
// Each test rules out something that is no overload. A burst grows it in only one quarter
// of the time. A few long prompts are within chance. Clients that wait for their answers
// add no requests, however long their prompts become, and their backlog only wavers.
func (h *history) grows(proof growth) bool {
	last := len(h.readings) - 1
	between := func(from, to int) (change reading) {
		change.advance(h.readings[last-from], h.readings[last-to])
		return change
	}
	for quarter := int(math.Ceil(proof.seconds / 4 / readingSeconds)); 4*quarter <= last; quarter += (quarter + 1) / 2 {
		all := between(4*quarter, 0)
		chance := math.Sqrt(h.readings[last].waitingSquares + h.readings[last].leftSquares - h.readings[last-4*quarter].leftSquares)
		steady := all.work >= max(proof.work, proof.deviations*chance, min(h.readings[last-4*quarter].standing/2, proof.plenty)) &&
			between((quarter+3)/4, 0).requests >= max(all.requests/64, 1)
		for i := 0; steady && i < 4; i++ {
			part := between((i+1)*quarter, i*quarter)
			steady = part.work >= all.work/16 && part.requests >= max(all.requests/16, 1)
		}
		if steady {
			return true
		}
	}
	return false
}

// measure takes a reading of the gate's backlog.
func (r *Router) measure(g *gate) reading {
	var waiting tally
	for _, l := range r.queue.lanes {
		if g.covers(l.pool) {
			for _, w := range l.waiters {
				waiting.add(w.work + g.overhead)
			}
		}
	}
	for _, w := range r.queue.held.waiters { // Left out, they would look like new demand when they are released.
		if p := r.pools[w.req.Model]; p != nil && g.covers(p) {
			waiting.add(w.work + g.overhead)
		}
	}
	for m := range r.unplaced { // This router has guessed wrongly that these left the queue.
		if p := r.pools[m.req.Model]; m.res == nil && (m.waiter == nil || m.waiter.lane == nil) && p != nil && g.covers(p) && !r.yields(&m.req) {
			waiting.add(g.work + g.overhead)
		}
	}
	now := reading{
		requests: waiting.requests + g.lost.requests, work: g.lost.work, standing: waiting.work, sent: g.sent.requests, at: r.now,
		waitingSquares: waiting.squares, leftSquares: g.sent.squares + g.lost.squares,
	}
	for _, w := range g.workers {
		now.requests += float64(w.inFlight) + w.abandoned.requests
		now.work += w.abandoned.work
		for _, t := range w.ranks {
			pace := t.prefillPace.Factor
			prefill := t.work*pace - min(r.now-t.headSince, t.headWork*pace)
			now.standing += max(prefill, float64(t.overSlots())*(g.work+g.overhead))
		}
	}
	now.work += now.standing
	return now
}

// lose counts a request that left the pool's queue unserved, with its seconds of prefill.
func (p *pool) lose(work float64) {
	for _, g := range p.gates {
		g.lost.add(work + g.overhead)
	}
}

// noteAbandoned counts a request whose client gave up, which would otherwise pass for work done.
func (res *Reservation) noteAbandoned(outcome Outcome) {
	w := res.Worker
	r, g := w.router, w.gate
	if g == nil || outcome.Served || outcome.Failed || res.yields {
		return
	}
	age, gaveUp := r.now-res.sentAt+res.queued, res.queued > g.allowed
	if res.prefilling {
		gaveUp = age > g.allowed
	} else if res.stream { // Its client may just have had enough, unless it was long and slow.
		due := float64(res.tokensPerChoice(outcome)) * res.target.longestStep(normalITLShare)
		gaveUp = res.decoding && r.now-res.decodeFrom > due && age > SureBacklog.Seconds()
	}
	if gaveUp {
		w.abandoned.add(res.work*res.target.prefillPace.Factor + g.overhead)
	}
}

func (t *target) overSlots() int {
	if t.slots == 0 {
		return 0
	}
	return max(t.inFlight-t.slots, 0)
}

// backlogged reports whether the target has been sent requests that it is not ready for.
func (t *target) backlogged() bool {
	return t.overSlots() > 0 || len(t.prefilling) > 1 && (t.overdue || !t.worker.router.policy.queues)
}

// overheadSeconds returns how long a typical request keeps the next from starting on the
// target, beyond its prefill: its share of the steps that it takes in a full batch.
func (t *target) overheadSeconds() float64 {
	if t.slots == 0 {
		return 0
	}
	f := &t.space.traffic
	context := t.speed.Seconds[speed.PerStepContext] * t.decodePace.Factor * f.promptTokens
	return f.outputTokens * (t.shortestStep()/float64(t.slots) + context)
}
