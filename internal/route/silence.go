package route

import (
	"cmp"
	"math"
	"slices"
	"sync/atomic"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
)

const (
	// Work may take lateFactor times as long as expected, or more while speeds are unsure.
	// A rank that has yet to serve a request may be far slower than its peers.
	lateFactor, untriedFactor = 4, 16
	// unlikelyFactor takes their place for what should not hold an engine up at all: a prefix that it
	// has, and a reply beside which it has room.
	unlikelyFactor = 2
	// unseenSeconds is allowed for work that the router cannot measure. It also bounds what is
	// allowed for an unstreamed reply on an engine that seems to have room for more.
	unseenSeconds = 30
	// refusalSeconds is the age up to which a request that ends unserved is taken never to have been started.
	refusalSeconds = 0.05
	// stepTokens is the most that engines usually prefill in one step.
	stepTokens = 16384
	// unboundedTokens stands for the length of a reply that nothing is known to limit.
	unboundedTokens = 1 << 15
)

// A Silence is a time in which a rank has had this router's requests, and has computed nothing that shows.
type Silence struct {
	// Lasted stands still while the rank has no request, so that clients who hang up do not erase it.
	Lasted time.Duration
	// Waiting counts the requests that are there now.
	Waiting int
	// Unstreamed says that one of them could be under way unseen.
	Unstreamed bool
	// Expected is how long the oldest prompt should take. Explained is the longest that
	// a sound engine might be silent over its work. Both are 0 for a silence that is too short to matter.
	Expected, Explained time.Duration
}

// delivery follows whether a target computes what it is sent.
type delivery struct {
	deliveredAt atomic.Int64 // In Unix milliseconds.
	// The silence runs from silentSince at the earliest, and stood still at emptiedAt if own is 0.
	silentSince, emptiedAt float64
	open                   []*Reservation // All that are in flight, in no order.
	own                    int            // Those that are not mirrors.
	streams                int            // Those of own that have had a first token.
	// abandoned is the most uncached tokens of a request that ended unserved in this silence, the last at
	// abandonedAt. An engine that is told to stop still finishes the step that it is in.
	abandoned, abandonedAt float64
	tried                  bool // It has served a request.
	avoided                bool

	// From the engine's reports.
	computed uint64
	counts   bool // It counts the tokens that it computes.
	roomy    bool // It keeps no request waiting.
}

// delivered takes no lock. Most calls only read, so cores do not fight over the word.
func (d *delivery) delivered(now time.Time) {
	const precision = 50
	if at := now.UnixMilli(); at-d.deliveredAt.Load() > precision {
		d.deliveredAt.Store(at)
	}
}

// Delivered notes that the request has had a token after its first. It takes no lock.
func (res *Reservation) Delivered(now time.Time) { res.target.delivered(now) }

// EndSilence notes that a rank has answered a request which had no reservation.
func (w *Worker) EndSilence(now time.Time, rank uint32) {
	w.router.mu.Lock()
	defer w.router.mu.Unlock()
	if t := w.rank(rank); t != nil {
		t.delivered(now)
	}
}

func (t *target) noteOpen(res *Reservation) {
	res.place, t.open = len(t.open), append(t.open, res)
	if !res.mirrored {
		t.silentSince = t.worker.router.now - t.silentSeconds()
		t.own++
	}
}

// noteFirstToken counts a first token as delivery only if no other stream is waiting for its next.
// Otherwise new requests would hide an engine that begins every reply and goes on with none.
func (t *target) noteFirstToken(now time.Time, res *Reservation) {
	if res.streaming || res.released {
		return
	}
	if t.streams == 0 {
		t.delivered(now)
	}
	if !res.mirrored && res.half != PrefillHalf { // Its later tokens are not seen here.
		res.streaming = true
		t.streams++
	}
}

func (t *target) noteClosed(res *Reservation, served bool) {
	r, last := t.worker.router, len(t.open)-1
	t.open[last].place = res.place
	t.open[res.place] = t.open[last]
	t.open[last], t.open = nil, t.open[:last]
	if !res.mirrored {
		t.own, t.emptiedAt = t.own-1, r.now
	}
	if res.streaming {
		t.streams--
	}
	if served && (res.clerical || res.light && res.mirrored) { // An engine's front end may answer it while its core hangs.
		return
	}
	if served {
		t.tried = true
		t.delivered(r.clock(r.now))
	} else if !res.decoding && r.now-res.sentAt > refusalSeconds {
		if t.abandonedAt <= t.silenceBegan() {
			t.abandoned = 0
		}
		t.abandoned, t.abandonedAt = max(t.abandoned, float64(res.PromptTokens)-res.credit), r.now
	}
}

func (t *target) noteReport(load gauge.Load) {
	if r := t.worker.router; load.Computed != t.computed {
		t.computed = load.Computed
		t.delivered(r.clock(r.now))
	}
	t.counts, t.roomy = load.Computed != 0, load.Waiting == 0
}

// silenceBegan returns the time from which the silence counts.
func (t *target) silenceBegan() float64 {
	if at := t.deliveredAt.Load(); at != 0 {
		return max(t.silentSince, time.UnixMilli(at).Sub(t.worker.router.epoch).Seconds())
	}
	return t.silentSince
}

func (t *target) silentSeconds() float64 {
	end := t.emptiedAt
	if t.own > 0 {
		end = t.worker.router.now
	}
	return max(end-t.silenceBegan(), 0)
}

// OwnSilence returns how long the rank has been silent, if this request may be what it works on:
// it was there when the silence began, and has had no token. Otherwise it returns 0.
func (res *Reservation) OwnSilence(now time.Time) time.Duration {
	const slack = 0.1 // Deliveries are timed only roughly.
	r := res.Worker.router
	r.lock(now)
	defer r.mu.Unlock()
	if res.streaming || res.sentAt > res.target.silenceBegan()+slack {
		return 0
	}
	return time.Duration((r.now - res.sentAt) * float64(time.Second))
}

// Silences appends the silence of each rank. It explains those that have lasted at least so long.
func (w *Worker) Silences(dst []Silence, now time.Time, least time.Duration) []Silence {
	r := w.router
	r.lock(now)
	defer r.mu.Unlock()
	duration := func(seconds float64) time.Duration {
		return time.Duration(math.Min(seconds, 1e6) * float64(time.Second))
	}
	for _, t := range w.ranks {
		s := Silence{Lasted: duration(t.silentSeconds()), Waiting: t.own}
		if s.Lasted >= least {
			expected, explained := t.explainSilence()
			s.Expected, s.Explained = duration(expected), duration(explained)
			s.Unstreamed = !t.counts && slices.ContainsFunc(t.open, func(res *Reservation) bool { return !res.stream })
		}
		dst = append(dst, s)
	}
	return dst
}

// lateFactor returns how many times longer than expected the target's work may take.
func (t *target) lateFactor() float64 {
	if !t.tried {
		return max(untriedFactor, t.speed.Margin())
	}
	return max(lateFactor, t.speed.Margin())
}

// explainSilence returns a Silence's Expected and Explained in seconds.
func (t *target) explainSilence() (expected, explained float64) {
	learned, began := t.speed, t.silenceBegan()
	factor := t.lateFactor()
	var oldest, oldestPrompt *Reservation
	older := func(a, b *Reservation) *Reservation {
		if a == nil || b.sentAt < a.sentAt {
			return b
		}
		return a
	}
	shown, unseen := 0.0, 0.0
	if t.abandonedAt > began {
		explained = learned.Prefill(0, t.abandoned) * t.prefillPace.Factor * factor
	}
	for _, res := range t.open {
		if res.half == DecodeHalf && !res.decoding {
			shown = max(shown, res.promptSeconds*factor)
		}
		cached := res.credit
		if res.Blind && res.half != DecodeHalf { // The prefix may have been evicted.
			cached = 0
		}
		prefill := learned.Prefill(cached, float64(res.PromptTokens)) * t.prefillPace.Factor * factor
		// One that is out of the line by an estimate alone may still be under way.
		if !res.decoding && (res.prefilling || res.sentAt+prefill > began) {
			if res.stream || t.counts { // Whichever ends first will show.
				shown = max(shown, prefill)
			} else {
				explained += prefill
			}
			if res.prompt.Media {
				unseen = unseenSeconds
			}
		}
		switch {
		case res.light && res.PromptTokens == 0 && !res.clerical:
			unseen = unseenSeconds
		case !res.light && !res.stream:
			oldest = older(oldest, res)
		}
		if res.prefilling {
			oldestPrompt = older(oldestPrompt, res)
		}
	}
	// Even a prefix that events confirm may be evicted before its turn. Events then show each step of the prefill.
	// And a step may hold many prompts, those of other clients of the engine too.
	stepFactor := float64(unlikelyFactor)
	if t.role() != gauge.NoRole { // Its witness may be an idle decoder, which proves nothing about the speed of prefill.
		stepFactor = factor
	}
	explained = max(explained+shown, stepFactor*learned.Prefill(0, min(t.context+t.foreignHeld, stepTokens))*t.prefillPace.Factor)
	if oldestPrompt != nil {
		expected = oldestPrompt.work * t.prefillPace.Factor
	}
	if oldest != nil && !t.counts {
		unseen = max(unseen, t.unseenDecoding(oldest, factor))
	}
	if t.pinned {
		unseen = max(unseen, unseenSeconds)
	}
	return expected, explained + unseen
}

// unseenDecoding returns how long an unstreamed reply may keep other requests out of the engine.
func (t *target) unseenDecoding(res *Reservation, factor float64) float64 {
	config, step := &t.worker.config, t.shortestStep()*float64(res.choices)
	if t.roomy && (config.Slots <= 0 || len(t.open)+t.foreign < config.Slots) {
		if t.tried {
			factor = unlikelyFactor
		}
		return min(float64(res.maxTokens)*step*factor, unseenSeconds)
	}
	return float64(cmp.Or(res.maxTokens, config.MaxContext, unboundedTokens)) * step * factor
}

// AvoidRank says whether requests should go to a rank only when they have no other.
func (w *Worker) AvoidRank(rank uint32, avoid bool) {
	w.router.mu.Lock()
	defer w.router.serveAndUnlock()
	if t := w.rank(rank); t != nil && t.avoided != avoid {
		t.avoided = avoid
		w.stalePools()
	}
}

// avoided reports whether requests avoid any rank of the worker.
func (w *Worker) avoided() bool {
	for _, t := range w.ranks {
		if t.silent() {
			return true
		}
	}
	return false
}

func (t *target) silent() bool { return t.avoided || t.worker.standing.Silent }
