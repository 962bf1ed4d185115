package sim

import (
	"cmp"
	"errors"
	"slices"
	"strconv"
	"time"

	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/observe/misses"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/sim/model"
	"github.com/stoker-llm/stoker/internal/sim/report"
	"github.com/stoker-llm/stoker/kv"
)

// The statuses that the proxy would record.
const (
	statusServed     = 200
	statusBadRequest = 400
	statusOverloaded = 429
	statusHungUp     = 499
	statusFailed     = 502
	statusNoWorker   = 503
)

// bytesPerToken gives a reply's tokens a length as text, which the limits on migration go by.
const bytesPerToken = 4

// A request does for one call what the proxy's exchange does.
type request struct {
	number int // In the trace.
	sample *report.Sample
	hashes []kv.LocalHash // They may go on into the reply.
	router *router
	call   *dispatch.Call
	wake   func()
	// attempt is the latest, and nil while the request has no worker.
	attempt *attempt
	// delivered counts the tokens that the client has had from attempts that failed.
	delivered int
	// spoilt is the latest attempt whose prompt was computed and then not taken over, or nil.
	spoilt        *attempt
	over, tooLong bool
	retryAfter    time.Duration // Unless it is 0, the request was refused.
}

// An attempt is a request's stay on one engine.
type attempt struct {
	*dispatch.Attempt
	request   *request
	view      *view
	work      model.Request
	pair      *pair // Nil unless it is one half of a split attempt.
	connected bool
	// streaming says that the router has had its first token, and quiet that it has had nothing since the last sweep.
	streaming, quiet bool
}

// current reports whether the router still awaits the attempt's reply.
func (a *attempt) current() bool { return a.connected }

func (a *attempt) movable() bool {
	if a.prefills() {
		return a.PrefillMovable()
	}
	return a.Movable()
}

func (s *simulation) send(a *attempt) {
	a.connected, a.view.attempts = true, append(a.view.attempts, a)
	s.requests.push(s.now+hop+max(s.Profile.Latency()-2*hop, 0), a) // A learned latency has both hops in it.
}

func (a *attempt) disconnect() {
	a.connected, a.view.attempts = false, slices.DeleteFunc(a.view.attempts, func(other *attempt) bool { return other == a })
}

// cachedTokens returns the engine's count, which is the prefiller's.
func (a *attempt) cachedTokens() int {
	if a.pair != nil {
		return a.pair.prefill.work.CachedTokens
	}
	return a.work.CachedTokens
}

// A reply is something on its way from an engine to the router.
type reply struct {
	*attempt
	kind    replyKind
	failure dispatch.Failure
}

type replyKind uint8

const (
	firstToken replyKind = iota
	lastToken
	badRequest
	failed
)

// submit brings a request of the trace to a router.
func (s *simulation) submit(n int) {
	line := &s.trace[n]
	s.samples[n] = report.Sample{Arrival: s.now, PromptTokens: line.InputTokens, OutputTokens: line.OutputTokens}
	r := &request{number: n, sample: &s.samples[n], hashes: line.AppendAllHashes(nil, s.BlockSize), router: s.anyRouter()}
	r.call, r.wake = r.router.dispatcher.Begin(s.clock(), strconv.Itoa(n), "sim"), func() { s.woken = append(s.woken, r) }
	r.call.Describe(s.describe(r))
	s.open[n] = r
	s.await(r)
	s.place(r)
}

// describe returns what the router is told of the request, with the reply so far in its prompt.
func (s *simulation) describe(r *request) *route.Request {
	name := modelName
	if ids := s.trace[r.number].IDs; s.Adapters > 0 {
		name = s.models[1+ids[0]%uint64(s.Adapters)]
	}
	class, priority := "", 0
	if s.Classify != nil {
		class, priority = s.Classify(&s.trace[r.number])
	}
	hashes := r.hashes[:r.sample.PromptTokens/s.BlockSize]
	return &route.Request{
		Model: name, Class: class, Priority: priority, Stream: !s.NoStream,
		Prompts: []route.Prompt{{Space: s.space, Tokens: r.sample.PromptTokens + r.delivered, Counted: true, Hashes: hashes, Exact: len(hashes)}},
	}
}

// place finds the request a worker and sends it there, unless it has to wait.
func (s *simulation) place(r *request) {
	reserved, err := r.call.Reserve(s.clock(), r.wake)
	s.placeWoken() // Those that the router sent on meanwhile were ahead of it.
	refusal, full := errors.AsType[*route.QueueFullError](err)
	switch {
	case err == nil:
		a := &attempt{Attempt: reserved, request: r, view: reserved.Worker.(*view)}
		a.work = model.Request{
			PromptTokens: r.sample.PromptTokens + r.delivered, OutputTokens: r.sample.OutputTokens - r.delivered, Hashes: r.hashes, Owner: a,
		}
		r.attempt = a
		if a.Prefill != nil {
			s.split(a)
		} else {
			s.send(a)
		}
	case errors.Is(err, dispatch.ErrQueued):
		s.tickRouters(r.router)
	case errors.Is(err, dispatch.ErrNoRetry):
		s.giveUp(r)
	case full:
		r.retryAfter = refusal.RetryAfter
		s.end(r, statusOverloaded)
	case errors.Is(err, route.ErrTooLong):
		r.tooLong = true
		s.end(r, statusNoWorker)
	default:
		s.end(r, statusNoWorker)
	}
}

// placeWoken takes the answers that routers have given to waiting requests, in order.
func (s *simulation) placeWoken() {
	if s.placing {
		return
	}
	s.placing = true
	for i := 0; i < len(s.woken); i++ {
		if r := s.woken[i]; !r.over {
			s.place(r)
		}
	}
	s.woken, s.placing = s.woken[:0], false
}

// relay brings a part of a reply back to the router.
func (s *simulation) relay(r reply) {
	if !r.current() {
		return
	}
	a, sample, now := r.attempt, r.request.sample, s.clock()
	if a.prefills() && r.kind == badRequest {
		r.kind, r.failure = failed, dispatch.Failure{Fault: dispatch.Unpaired, Cause: errUnpaired}
	} else if a.prefills() && r.kind == lastToken {
		s.prefilled(a.pair)
		return
	}
	switch r.kind {
	case firstToken:
		if r.request.delivered == 0 {
			sample.TTFT, sample.CachedTokens, sample.Split = s.now-sample.Arrival, a.cachedTokens(), a.pair != nil
			if spoilt := r.request.spoilt; spoilt != nil { // What it left in a cache is no hit.
				sample.CachedTokens = min(sample.CachedTokens, spoilt.cachedTokens())
			}
		}
		if !s.NoStream {
			a.streaming = true
			a.FirstToken(now)
			a.Progress(now, dispatch.Usage{Prompt: -1, Cached: -1, Output: 1})
		}
	case lastToken:
		a.Progress(now, dispatch.Usage{Prompt: -1, Cached: -1, Output: a.work.Generated})
		a.Finish(now, true)
		s.end(r.request, statusServed)
	case badRequest:
		a.Rejected(now)
		r.request.tooLong = true
		s.end(r.request, statusBadRequest)
	case failed:
		s.fail(a, r.failure)
	}
}

// fail ends an attempt, and does what the call says of the request.
func (s *simulation) fail(a *attempt, f dispatch.Failure) {
	r := a.request
	f.Prefiller = a.prefills()
	if f.Prefiller {
		a = a.pair.decode
	}
	if f.Fault == dispatch.Unpaired && a.pair.prefill.work.Generated > 0 {
		r.spoilt = a
		s.unpaired++
	}
	s.closeAttempt(r)
	if a.streaming {
		r.delivered += a.work.Generated
	}
	f.Begun, f.TextBytes = r.delivered > 0, bytesPerToken*r.delivered
	switch {
	case !a.Fail(s.clock(), f):
		s.giveUp(r)
	case r.delivered == r.sample.OutputTokens:
		r.call.Complete(r.delivered)
		s.end(r, statusServed)
	case f.Begun && r.call.Continue(dispatch.Sequel{Request: s.describe(r), Carried: r.delivered}), !f.Begun && r.call.Retry():
		s.place(r)
	default:
		s.giveUp(r)
	}
}

func (s *simulation) giveUp(r *request) {
	if r.call.GiveUp() {
		s.end(r, statusFailed)
	} else {
		s.end(r, statusNoWorker)
	}
}

// closeAttempt closes the request's connection, if it has one, at which its engine stops work on it.
func (s *simulation) closeAttempt(r *request) {
	a := r.attempt
	if a == nil {
		return
	}
	r.attempt = nil
	a.disconnect()
	if a.pair != nil {
		s.closePair(a.pair)
	}
	if w := a.view.worker; w.engine != nil && a.work.Generated < a.work.OutputTokens && w.engine.Abort(w.time(s.now), &a.work) {
		s.reschedule(w)
	}
}

func (s *simulation) end(r *request, status int) {
	a := r.attempt
	s.closeAttempt(r)
	ended := r.call.End(s.clock(), status)
	if s.observe != nil {
		s.observe(ended)
	}
	r.over, r.sample.Failed, r.sample.E2E = true, !ended.Served, s.now-r.sample.Arrival
	if r.tooLong {
		s.tooLong++
	}
	if s.ledger != nil && ended.Served && a != nil {
		a = cmp.Or(r.spoilt, a)
		served := misses.NewRequest(modelName, a.Reservation)
		served.Placed, served.Ended, served.CachedTokens = ended.Placed, ended.Ended, a.cachedTokens()
		s.ledger.Add(&served)
	}
	s.replyEnded(r)
}
