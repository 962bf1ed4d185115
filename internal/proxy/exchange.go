package proxy

import (
	"cmp"
	"errors"
	"net/http"
	"slices"
	"time"

	"github.com/zeebo/xxh3"

	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/fleet/catalog"
	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/proxy/migrate"
	"github.com/stoker-llm/stoker/internal/route"
)

// tiresome is the silence after which a client that hangs up may be doing so because the engine hangs.
const tiresome = 200 * time.Millisecond

// An exchange is the HTTP side of one request. Its call decides where the request
// goes and what follows a failure, and a relay carries the bytes of each attempt.
type exchange struct {
	proxy    *Proxy
	endpoint *endpoint
	r        *http.Request
	call     *dispatch.Call
	// gateway is nil unless it carries the bytes in the router's place.
	gateway Gateway

	caller caller
	trace  requestTrace
	body   requestBody
	out    downstream
	// held says that the request is pinned to the holder of a stored response, not by its client.
	held bool
	// stored says that it names a stored response, whether or not a holder was found.
	stored bool
	// background says that it is for a response that its client may cancel.
	background bool
	// inLobby says that it counts among the open requests that yield.
	inLobby bool
}

func (p *Proxy) serve(e *endpoint, w http.ResponseWriter, r *http.Request) {
	x := &exchange{proxy: p, endpoint: e, r: r, out: downstream{w: w, endpoint: e, idleTimeout: p.StreamIdleTimeout}}
	x.gateway, _ = w.(Gateway)
	arrived := time.Now()
	x.trace.begin(p.Tracer, e, w, r, arrived)
	x.call = p.Dispatcher.Begin(arrived, x.trace.id, e.pattern)
	x.call.TraceID = x.trace.traceID()
	defer p.draining.leave(x.call) // Only after finish, so that the request can be found at every moment.
	defer x.finish()
	var f *failure
	x.r, f = p.draining.enter(x.call, w, r)
	if f == nil {
		if x.gateway != nil {
			f = x.refer()
		} else if f = x.accept(); f == nil {
			f = x.forward()
		}
	}
	if f != nil {
		x.call.Release(time.Now())
		x.call.Refusal = cmp.Or(f.cause, f.code)
		if x.inLobby && f.status == http.StatusTooManyRequests { // Left idle, its connection would keep another out.
			w.Header().Set("Connection", "close")
		}
		x.out.refuse(f, x.body.sequence())
	}
	if x.out.truncated && x.gateway == nil {
		panic(http.ErrAbortHandler)
	}
}

// finish runs once on every path, a panic included.
func (x *exchange) finish() {
	x.body.drop()
	if x.inLobby {
		x.proxy.lobby.open.Add(-1)
	}
	report := x.call.End(time.Now(), x.out.status)
	x.caller.account(report, x.endpoint.counts())
	if x.proxy.AccessLog {
		logAccess(x.proxy.Log, report, x.call.TraceID, x.r.RemoteAddr)
	}
	x.trace.end(x.r, report)
}

// accept reads and understands the request.
func (x *exchange) accept() (f *failure) {
	p, header := x.proxy, x.r.Header
	x.caller, f = p.admit(header, x.call.Arrived)
	class, priority, misclassed := x.classify()
	if x.caller.key != nil || f == nil { // A stranger's word is not taken for anything.
		x.call.Origin = x.caller.origin(class)
	}
	if f = cmp.Or(f, misclassed); f != nil {
		return f
	}
	if slices.Contains(header["Via"], p.via) {
		return fail(http.StatusLoopDetected, "loop", "the router is among its own workers")
	}
	if f := checkCoding(x.r); f != nil && x.endpoint != &otherRoute {
		return f
	}
	if x.yields(class, priority) {
		f = x.readYielding(priority)
	} else {
		f = x.body.read(p, x.r, priority)
	}
	if f != nil {
		return f
	}
	response := x.r.PathValue("response")
	if response != "" {
		x.call.Describe(&route.Request{Light: true})
	} else if x.endpoint == &otherRoute {
		if f := x.describeOther(); f != nil {
			return f
		}
	} else if response, f = x.describe(); f != nil {
		return f
	}
	req := x.call.Request()
	req.Clerical = x.r.PathValue("response") != "" || !x.endpoint.usesCache() || x.endpoint.is(unknown)
	req.Tenant, req.Responses = x.caller.tenant, x.endpoint.api == prompt.Responses
	req.Class, req.Priority = class, priority
	if f := steer(req, header, x.caller); f != nil || response == "" {
		return f
	}
	x.stored = true
	x.held, f = p.holders.pin(x.r.Context(), req, response, x.caller.owner(), x.searchHeader)
	return f
}

// searchHeader returns the header lines with which to ask a worker for a stored response.
func (x *exchange) searchHeader(w *fleet.Worker) []byte {
	return appendLine(x.proxy.appendRequestHeader(nil, x.r.Header, &x.trace, w.Authorization(), -1, hasRole(w)), requestIDHeader, x.trace.engineID())
}

// salts reports whether the router gives the request a cache salt.
func (x *exchange) salts() bool {
	return x.proxy.SaltPerKey && x.caller.key != nil && x.endpoint.usesCache() && !x.body.verbatim
}

// describe works out what routing needs to know of the body. It returns the stored response that the body continues, if any.
func (x *exchange) describe() (response string, f *failure) {
	p, body := x.proxy, &x.body
	parsed, f := x.parse()
	if f != nil {
		return "", f
	}
	if parsed, f = x.unalias(parsed); f != nil {
		return "", f
	}
	if x.salts() {
		defer body.buffer.free()
		body.buffer = edited(parsed, parsed.Salted(x.caller.salt))
	}
	x.call.Model = parsed.Model
	x.call.Enter(dispatch.Waking)
	if err := p.Fleet.Catalog.AwaitWorker(x.r.Context(), parsed); err != nil && x.r.Context().Err() != nil {
		return "", interrupted(x.r.Context())
	} else if err != nil {
		return "", routingFailure(err, nil)
	}
	x.call.Enter(dispatch.Tokenizing)
	if x.inLobby {
		if p.lobby.hashing.Acquire(x.r.Context(), 1) != nil {
			return "", interrupted(x.r.Context())
		}
		defer p.lobby.hashing.Release(1)
	}
	req, err := p.Fleet.Catalog.Describe(x.r.Context(), parsed)
	if err != nil {
		return "", routingFailure(catalog.BehindAlias(err, x.call.Origin.Alias, parsed.Model), &route.Request{Model: parsed.Model})
	}
	x.call.Describe(req)
	// It cannot wait for a failure: by then the body may be gone, and copies may be on other engines.
	x.call.Identify(parsed.Fingerprint(xxh3.HashString(x.r.URL.Path) + xxh3.HashString(x.r.URL.RawQuery)))
	if parsed.Stream && x.endpoint.chunked() {
		body.sampled = p.UsageSample > 0 && parsed.MayAskForUsage() && p.streams.Add(1)%uint64(p.UsageSample) == 0
	}
	if parsed.Stream && x.endpoint.migrates() && x.gateway == nil && p.Dispatcher.Limits().MaxMigrations > 0 && parsed.Choices == 1 {
		body.transcript = migrate.NewStream(parsed, slices.ContainsFunc(req.Prompts, func(p route.Prompt) bool { return p.Media }))
	}
	x.background = parsed.API == prompt.Responses && parsed.Get("background").True()
	return parsed.PreviousResponseID, nil
}

// forward carries attempts until the client has its reply, or the call allows no more.
func (x *exchange) forward() *failure {
	ctx, dispatcher := x.r.Context(), x.proxy.Dispatcher
	attempt, err := dispatcher.Reserve(ctx, &x.call.Leg)
	if err != nil {
		return x.placementFailure(err)
	}
	if x.call.Request().Pin != "" { // It has nowhere else to go.
		x.body.transcript = nil
	}
	var told setback // What the client is told if no worker does better.
	defer func() { told.err.drop() }()
	for sequel := (*migrate.Sequel)(nil); ; {
		r := x.newRelay(attempt)
		e := r.run(sequel)
		if e == nil {
			return nil
		}
		if transcript := x.body.transcript; transcript != nil {
			if clientsMistake(e.status) && transcript.Refused() {
				e.cause = migrate.ErrAgain
			}
			transcript.Rewind()
		}
		culprit := r.worker
		if e.prefiller {
			culprit = r.pair.prefiller
		}
		fault, f := e.classify(ctx, culprit.ID, x.proxy.StreamIdleTimeout)
		if ctx.Err() != nil && time.Since(r.movedAt) >= tiresome {
			fault = dispatch.Abandoned
		} else if fault == dispatch.Broken && culprit.Status().State == health.Draining { // Its end was announced, so the request did not cause it.
			fault = dispatch.Drained
		}
		if fault == dispatch.Lacking && told.err != nil && told.fault != fault {
			e.drop() // The error of a worker that has the route says more.
		} else {
			told.err.drop()
			told = setback{r, e, fault, f}
		}
		begun := x.out.sent == someEvents
		again := attempt.Fail(time.Now(), dispatch.Failure{Fault: fault, Cause: e.cause, Status: e.status, Prefiller: e.prefiller, Begun: begun, TextBytes: x.body.textBytes()})
		switch {
		case !again || x.body.buffer == nil, x.endpoint.is(unknown) && fault != dispatch.Lacking && fault != dispatch.Unreachable:
			again = false
		case !begun:
			again = x.call.Retry()
		default:
			if sequel, again, err = x.resume(r); errors.Is(err, migrate.ErrEnded) {
				return nil
			} else if err != nil {
				f.message += "; the reply cannot be continued: " + err.Error()
				if x.endpoint.api == prompt.Messages { // When its core dies, vLLM sends an error about its own parsing there.
					f.engineEvent = nil
				}
			}
		}
		if again {
			attempt, err = dispatcher.Reserve(ctx, &x.call.Leg)
		}
		if !again || err != nil {
			return x.giveUp(told)
		}
	}
}

// A setback is a relay that failed, and how.
type setback struct {
	relay   *relay
	err     *attemptError
	fault   dispatch.Fault
	failure *failure
}

// giveUp returns the last word on a request that no worker served, unless an engine's own error serves for it.
func (x *exchange) giveUp(s setback) *failure {
	if x.r.Context().Err() != nil {
		return interrupted(x.r.Context())
	}
	reached, req := x.call.GiveUp(), x.call.Request()
	switch {
	case !reached && x.call.Poison(time.Now()): // Otherwise it is too soon to say whether the whole fleet is failing.
		return x.placementFailure(dispatch.ErrPoison)
	case x.out.sent != nothing:
	case s.err.refusal != nil:
		s.relay.writeDocument(s.err.refusal)
		x.out.status = s.err.status
		return nil
	case !reached && req.Pin != "":
		return x.placementFailure(route.ErrPinNotRoutable)
	case !reached:
		return routingFailure(route.ErrNoWorker, req)
	}
	return s.failure
}

// placementFailure is routingFailure, but does not blame the client for a pin that it never sent.
func (x *exchange) placementFailure(err error) *failure {
	req := x.call.Request()
	switch {
	case x.r.Context().Err() != nil:
		return interrupted(x.r.Context())
	case errors.Is(err, dispatch.ErrPoison):
		x.call.Log().Warn("request refused, because every engine that got it has died or hung", "model", req.Model)
		return errPoison
	case x.held && errors.Is(err, route.ErrUnknownPin):
		return fail(http.StatusBadRequest, "response_elsewhere", "the worker that holds the response does not serve the model %.200q", req.Model)
	case x.held && errors.Is(err, route.ErrPinNotRoutable):
		return fail(http.StatusServiceUnavailable, "worker_unavailable", "the worker that holds the response is down or draining")
	}
	return routingFailure(err, req)
}
