package route

import (
	"sync/atomic"
	"time"

	"github.com/stoker-llm/stoker/index"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/route/speed"
)

// A Reservation counts a request against a worker until Release is called. Its
// methods may be called from any goroutine. A nil Reservation holds nothing, so
// it is always safe to defer Release.
type Reservation struct {
	Worker *Worker
	Rank   uint32
	// Candidates is the number of ranks that could have served the request.
	Candidates int
	// Occupancy is the number of requests in flight on the rank, with this one.
	Occupancy    int
	PromptTokens int
	// ConfirmedTokens is the prefix that events place on the rank's device.
	// PredictedTokens is the larger of that and the predicted prefix.
	ConfirmedTokens, PredictedTokens int
	// HeldTokens is the prefix that events place on any of the rank's tiers.
	HeldTokens int
	// FetchedTokens is how many more the rank's store was asked to fetch, from that of the worker FetchedFrom.
	FetchedTokens int
	FetchedFrom   string
	// ElsewhereTokens is the longest such prefix on another rank, or the
	// predicted one on a rank whose events are of no use. A worker that is out of service counts only if its store serves.
	ElsewhereTokens int
	Barred          Barred
	// StatelessTokens is the longest prefix whose blocks any rank of a hybrid model holds. Beyond
	// the figures above it saves nothing, because the engine has no state there to resume from.
	StatelessTokens int
	// Blind says that the rank has no events, or that they are of no use.
	Blind bool
	// AnyRank says that the engine will choose the rank. The prompt then has no hashes, so that nothing is expected of the cache.
	AnyRank bool
	// Alone says that no other worker could take the request over.
	Alone bool
	// Prefill, unless it is nil, is the other half of a split request: that worker computes the prompt, and
	// this one takes TransferTokens from it and decodes. Each half must be released.
	Prefill        *Reservation
	TransferTokens int
	// AtOnce is as in gauge.Build, for a request that is split.
	AtOnce bool

	output atomic.Int64

	target        *target
	space         *space       // The target's, when it was reserved.
	speed         *speed.Model // Likewise.
	prompt        Prompt
	choices       int
	maxTokens     int
	place         int // In the target's open.
	stream, light bool
	clerical      bool
	yields        bool
	aim           Objective
	released      bool
	streaming     bool // It is among the target's streams.
	sentAt        float64
	queued        float64 // The seconds that it had waited by then.
	contextBefore float64 // The target's contextSeconds at sentAt.
	running       index.Ticket
	turn          *turn // Nil if the prompt is too small to follow.
	reuse         reuse
	prefill
	prediction
	fetching
	handover
	sharing
}

// reserve counts the surveyed request against one of its targets.
func (r *Router) reserve(c *choice, t *target, half Half) *Reservation {
	s, prompt := t.space, &t.prompt.Prompt
	anyRank := c.req.Responses && t.worker.config.ResponsesAnyRank
	if anyRank {
		t.overlap, prompt = overlap{}, &Prompt{Space: prompt.Space, Dialect: prompt.Dialect, Tokens: prompt.Tokens, Counted: prompt.Counted, Media: prompt.Media}
	}
	t.count(1)
	res := &Reservation{
		Worker: t.worker, Rank: t.source.Rank, Candidates: len(c.targets), Occupancy: t.inFlight,
		PromptTokens: prompt.Tokens, PredictedTokens: t.cached(),
		ConfirmedTokens: prompt.upTo(int(t.device)),
		HeldTokens:      prompt.upTo(int(t.device + t.host + t.disk)),
		ElsewhereTokens: min(c.longest.besides(t), prompt.Tokens),
		Barred:          c.barred(t),
		StatelessTokens: c.stateless,
		Blind:           t.blind(), AnyRank: anyRank,
		Alone: c.req.Pin != "" || len(c.req.Only) == 1 || len(c.pool.workers) == 1,

		target: t, space: s, speed: t.speed, prompt: *prompt, choices: max(c.req.Choices, 1), stream: c.req.Stream, light: c.req.Light, clerical: c.req.Clerical,
		yields: r.yields(c.req), aim: c.aim(), maxTokens: c.req.MaxTokens, sentAt: r.now, contextBefore: t.contextSeconds,
	}
	if half != Whole {
		res.takeHalf(c, half)
	}
	if !res.light {
		res.running = s.running.Record(t.source, res.prompt.Hashes)
		t.addContext(res.PromptTokens)
	}
	if half == DecodeHalf {
		res.awaitPrompt()
	} else if !res.light {
		res.beginFetch(c)
		res.noteReuse(c)
		res.beginTurn(c)
		s.admit(c, t)
		res.predict()
		t.beginPrefill(res)
		t.oweRest()
	}
	t.peakInFlight, t.peakHeld = max(t.peakInFlight, t.inFlight), max(t.peakHeld, t.held)
	res.announce(c.req)
	t.noteOpen(res)
	return res
}

// ExpectedTokens returns the prefix that the rank should not have to compute, on whichever tier it is.
func (res *Reservation) ExpectedTokens() int {
	return max(res.PredictedTokens, res.HeldTokens) + res.FetchedTokens
}

// Prompt returns the prompt as the reserved worker sees it.
func (res *Reservation) Prompt() Prompt { return res.prompt }

// Stored returns how many of the prompt's hashes, exact or not, events place on the rank's device
// now. It reports false if the rank has published nothing, or has left the prompt's space.
func (res *Reservation) Stored() (blocks int, known bool) {
	r, t := res.Worker.router, res.target
	r.mu.Lock()
	defer r.mu.Unlock()
	if res.Worker.rank(res.Rank) != t || t.space != res.space || !res.Worker.config.Events || !t.heard {
		return 0, false
	}
	blocks = res.space.index.Overlap(t.indexed(), res.prompt.Hashes).Device
	if k := &res.Worker.retention; k.hybrid && blocks >= k.last(&res.prompt) { // The engine may store nothing past its last state.
		return len(res.prompt.Hashes), true
	}
	return blocks, true
}

// count changes the number of requests in flight.
func (t *target) count(change int) {
	now := t.worker.router.now
	t.contextSeconds += t.context * (now - t.changedAt)
	t.inFlight, t.changedAt = t.inFlight+change, now
	t.worker.inFlight += change
}

func (t *target) addContext(tokens int) {
	t.context += float64(tokens)
	t.held = float64(t.space.running.Blocks(t.source) * t.space.key.BlockSize)
}

// FirstToken marks the end of the request's prefill. Only the first call counts.
func (res *Reservation) FirstToken(now time.Time) {
	if res == nil {
		return
	}
	r := res.Worker.router
	r.lock(now)
	res.announceFirstToken()
	res.target.noteFirstToken(now, res)
	if !res.released && !res.light && !res.decoding {
		res.target.sawPrefillEnd(res)
	}
	r.serveAndUnlock()
}

// Progress records how many tokens all choices have so far. It takes no lock.
func (res *Reservation) Progress(tokens int) {
	if res != nil {
		res.output.Store(int64(tokens))
	}
}

// Release ends the reservation. Only the first call counts.
func (res *Reservation) Release(now time.Time, outcome Outcome) {
	if res == nil {
		return
	}
	r := res.Worker.router
	r.lock(now)
	defer r.serveAndUnlock()
	res.noteAbandoned(outcome)
	res.release(outcome)
}

func (res *Reservation) release(outcome Outcome) {
	t := res.target
	if res.released {
		return
	}
	res.released = true
	outcome.OutputTokens = res.tokensPerChoice(outcome)
	res.learnBatchCost(outcome)
	res.announceRelease(outcome)
	t.count(-1)
	t.noteClosed(res, outcome.Served)
	if !res.light {
		if outcome.Served {
			res.learnFromReply(outcome)
			res.judgeFetch(outcome)
			res.noteJob(outcome)
		}
		res.endHalf(outcome)
		if t.role() != gauge.NoRole {
			res.space.lend(res.speed)
		}
		t.endPrefill(res)
		res.settlePrediction(outcome.Served)
		res.space.running.Drop(res.running)
		t.addContext(-res.PromptTokens)
		res.endTurn(outcome.Served)
	}
}

// tokensPerChoice returns the mean length of the reply's choices, rounded up. A
// decoding step adds a token to each, so this is the length that all learning goes by.
func (res *Reservation) tokensPerChoice(outcome Outcome) int {
	tokens := outcome.OutputTokens
	if tokens <= 0 {
		tokens = int(res.output.Load())
	}
	if tokens <= 0 {
		return 0
	}
	return (tokens-1)/res.choices + 1
}

// learnFromReply learns the decoding speed from a reply whose prefill was seen
// to end, and both speeds from one that came in a single piece.
func (res *Reservation) learnFromReply(outcome Outcome) {
	if res.half == PrefillHalf {
		return
	}
	t, now := res.target, res.Worker.router.now
	res.space.traffic.finish(outcome.OutputTokens, now-res.sentAt)
	steps := float64(outcome.OutputTokens - 1)
	if steps < 0 || now <= res.sentAt {
		return
	}
	context := (t.contextSeconds - res.contextBefore) / (now - res.sentAt)
	switch {
	case res.decodingIsTimed():
		// Time that the engine gave to other requests' prefill is not decoding time.
		seconds, stalled := now-res.decodeFrom, t.busySeconds()-res.busyBefore
		u := speed.Usage{speed.PerStep: steps, speed.PerStepContext: steps * context}
		if steps >= minDecodeSteps && stalled < seconds/2 {
			res.speed.Learn(u, seconds-stalled, &t.decodePace)
		}
		// A simulated engine stalls its replies only while it computes tokens, so for a profile all other time counts.
		if computing := res.speed.Time(res.sentSince()) * t.prefillPace.Factor; steps >= minDecodeSteps && res.speed.Knows(speed.PerStep) {
			t.worker.decodeTally.Add(res.speed, u, seconds-min(computing, stalled), &t.decodePace)
		}
	case !res.contended && res.half == Whole:
		cached := res.credit
		if outcome.HasCached {
			cached = float64(min(outcome.CachedTokens, res.PromptTokens))
		}
		// The reply also sat through the prefill of every request sent after it.
		u := res.sentSince()
		u[speed.PerRequest], u[speed.PerStep], u[speed.PerStepContext] = 1, steps, steps*context
		u.AddPrefill(cached, float64(res.PromptTokens))
		res.speed.Learn(u, now-res.sentAt, &t.prefillPace)
		t.decodePace = t.prefillPace
		t.worker.prefillTally.Add(res.speed, u, now-res.sentAt, &t.prefillPace)
		t.worker.decodeTally.Add(res.speed, u, now-res.sentAt, &t.decodePace)
	}
}

// sentSince returns the prefill that the target has been sent since this request.
func (res *Reservation) sentSince() speed.Usage {
	sent := &res.target.sent
	return speed.Usage{speed.PerToken: sent[speed.PerToken] - res.sentBefore[speed.PerToken], speed.PerPair: sent[speed.PerPair] - res.sentBefore[speed.PerPair]}
}

// minDecodeSteps is the shortest reply whose timing says more about the engine
// than about the network.
const minDecodeSteps = 8
