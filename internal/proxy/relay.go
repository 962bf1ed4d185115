package proxy

import (
	"errors"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/engine/upstream"
	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/proxy/dialect"
	"github.com/stoker-llm/stoker/internal/proxy/migrate"
	"github.com/stoker-llm/stoker/internal/route"
)

// A relay carries the bytes of one attempt: the request to its worker, and the reply to the client.
type relay struct {
	// These belong to the whole request.
	proxy    *Proxy
	endpoint *endpoint
	r        *http.Request
	request  *route.Request
	owner    string
	trace    *requestTrace
	body     *requestBody
	out      *downstream
	// stored says that the request names a stored response, so that a 404 may be about that.
	// Background says that the client may cancel it.
	stored, background bool

	attempt *dispatch.Attempt
	// leg is the request to the attempt's worker. Pair is nil unless the attempt is split, and inTurn unless that is its flow.
	leg
	pair     *pair
	inTurn   *inTurn
	reader   replyReader
	withheld withheld
	// hidesUsage says that the router asked for usage and the client did not.
	hidesUsage bool
	finished   bool
	// tore says that an event was too large to hold, and so went unread.
	tore bool
	// response is the id under which the holders have this worker, or "".
	response string
	// movedAt is when the attempt began, or last brought a token.
	movedAt time.Time
}

func (x *exchange) newRelay(attempt *dispatch.Attempt) *relay {
	x.trace.attempts++
	r := &relay{
		proxy: x.proxy, endpoint: x.endpoint, r: x.r, request: x.call.Request(), owner: x.caller.owner(), trace: &x.trace, body: &x.body, out: &x.out,
		stored: x.stored, background: x.background, movedAt: time.Now(),
		attempt: attempt, leg: leg{worker: attempt.Worker.(*fleet.Worker), reservation: attempt.Reservation}, reader: newReplyReader(x.endpoint),
	}
	if attempt.Prefill != nil {
		r.pair = r.newPair()
	}
	return r
}

// run sends the request to the worker, or its sequel if that is not nil, and relays the reply.
// Unless it returns an error, the attempt is finished.
func (r *relay) run(sequel *migrate.Sequel) (e *attemptError) {
	defer r.withheld.drop()
	if transcript := r.body.transcript; transcript != nil {
		transcript.GoesTo(r.worker.Kind(), r.worker.Rules())
	}
	if r.pair != nil {
		defer r.pair.close()
	}
	e = r.carry(sequel)
	if e != nil && (r.finished || errors.Is(e.cause, migrate.ErrEnded)) {
		e = nil
	}
	if e == nil {
		endSpan(r.r.Context(), r.span, r.out.status, nil)
	} else if r.pair == nil {
		endSpan(r.r.Context(), r.span, r.out.status, e.cause)
	} else {
		endSpan(r.pair.ctx, r.span, r.out.status, e.cause)
	}
	if r.pair != nil {
		if e = r.pair.end(e); e != nil && errors.Is(e.cause, upstream.ErrCrossed) {
			e.prefiller, e.unpaired = false, true
		}
	}
	if e != nil && e.prefiller && clientsMistake(e.status) && r.out.sent <= eventsHead {
		r.passRefusal(e)
		e = nil
	}
	if e != nil {
		if r.response != "" && !r.background { // The engine stores only a response that it has finished.
			r.proxy.holders.forget(r.response)
		}
		return e
	}
	r.finish()
	if r.reader.failure != 0 {
		r.out.status = r.reader.failure
	}
	return nil
}

// carry sends the request, and gives the client as much of the reply as there is.
func (r *relay) carry(sequel *migrate.Sequel) (e *attemptError) {
	reply, e := r.send(sequel)
	if e != nil {
		return e
	}
	h := r.proxy.newHold(reply)
	defer func() {
		if e == nil || e.refusal == nil {
			h.drop()
		}
	}()
	r.progress(time.Now())
	return r.pass(h)
}

func (r *relay) progress(now time.Time) { r.attempt.Progress(now, r.reader.usage()) }

// movable reports whether another worker could take the request over now. If not, a stalled engine is waited for.
func (r *relay) movable() bool {
	if r.body.buffer == nil || r.endpoint.is(unknown) || !r.attempt.Movable() {
		return false
	}
	return r.out.sent <= eventsHead || r.body.transcript != nil && r.body.transcript.Extends()
}

// finish frees the worker. Only the first call counts.
func (r *relay) finish() {
	now := time.Now()
	if !r.finished && (clientsMistake(r.out.status) || clientsMistake(r.reader.failure)) {
		r.attempt.Rejected(now)
	}
	r.finished = true
	r.attempt.Finish(now, r.out.status == http.StatusOK && r.reader.failure == 0)
}

// pass gives the reply to the client, as far as it goes.
func (r *relay) pass(h *hold) *attemptError {
	ok, kind := h.Status == http.StatusOK, h.Header.Get("Content-Type")
	events := ok && strings.HasPrefix(kind, "text/event-stream")
	unwanted := h.Status/100 != 2 && !r.final(h.Status) || r.out.sent != nothing && !events
	if idle := r.proxy.StreamIdleTimeout; idle > 0 && (!ok || unwanted) {
		h.SetDeadline(time.Now().Add(idle)) // No prefill stands before the body of a refusal.
	}
	if r.pair != nil && h.Status == http.StatusBadRequest {
		if err := h.readAll(smallReply); err != nil {
			return &attemptError{cause: err}
		}
		unmask(h)
		unwanted = unwanted || !r.final(h.Status)
	}
	switch {
	case unwanted: // The client gets it only if no other worker does better.
		if err := h.readAll(smallReply); err != nil {
			return &attemptError{cause: err}
		}
		return &attemptError{cause: statusError(h.Status), status: h.Status, refusal: h}
	case events || ok && h.Length < 0 && r.mayStream(kind) && !mayBeDocument(kind, h):
		if r.out.sent == nothing {
			r.writeHead(h.Reply)
		}
		return r.stream(h, events)
	}
	if err := h.readAll(maxHeldReply); err != nil {
		return &attemptError{cause: err}
	}
	if ok {
		if e := r.failedDocument(h); e != nil {
			return e
		}
		if r.pair != nil && r.reader.failure == 0 {
			r.inTurn.endWatch()
			if e := r.pair.mendDocument(h); e != nil {
				return e
			}
		}
		r.reader.readDocument(h.data)
		r.noteResponse()
		r.progress(time.Now())
	}
	r.writeDocument(h)
	return nil
}

// final reports whether an error's status is one that no other worker is asked about.
func (r *relay) final(status int) bool {
	if r.endpoint.is(unknown) {
		return faultOf(status) != dispatch.Lacking
	}
	return clientsMistake(status) && !r.inTurn.unproven() || status == http.StatusNotFound && r.stored
}

// mayStream reports whether a reply of this type, whose length is not given, may be wanted as it comes.
func (r *relay) mayStream(kind string) bool {
	return r.request.Stream || r.endpoint.is(unknown) && !strings.HasPrefix(kind, "application/json")
}

// mayBeDocument reports whether what answers a request for a stream is an error page instead. It may read the first bytes.
func mayBeDocument(kind string, h *hold) bool {
	if !strings.HasPrefix(kind, "application/json") {
		return strings.HasPrefix(kind, "text/html")
	}
	return h.fill(h.Reply) != nil || dialect.IsError(view(h.data)) // A read that has failed fails again.
}

// failedDocument returns an error for an unstreamed reply that has status 200 and is no answer.
func (r *relay) failedDocument(h *hold) *attemptError {
	text := strings.TrimSpace(view(h.data))
	switch {
	case !h.whole || r.endpoint.is(unknown) || r.stored && r.endpoint.api == prompt.Other:
	case len(text) <= smallReply && dialect.IsError(text):
		status := dialect.ErrorStatus(text)
		if !r.final(status) {
			return &attemptError{cause: errErrorBody, status: status, refusal: h}
		}
		r.reader.failure = status
	case r.endpoint.api == prompt.Generate && strings.HasPrefix(text, "[{"): // A batch.
	case text == "" && r.endpoint.api != prompt.Other, r.endpoint.generates() && !looksLikeAnswer(text), r.endpoint.chunked() && hasNoChoice(text):
		return &attemptError{cause: errNoAnswer, status: http.StatusBadGateway, refusal: h}
	case r.endpoint.chunked() && dialect.IsAborted(text):
		return &attemptError{cause: errAborted, status: http.StatusBadGateway, refusal: h}
	}
	return nil
}

// looksLikeAnswer does not parse the text, as engines write numbers that JSON lacks, such as -Infinity.
func looksLikeAnswer(text string) bool {
	return strings.HasPrefix(text, "{") && strings.HasSuffix(text, "}") || strings.HasPrefix(text, "data:")
}

func hasNoChoice(text string) bool {
	if !strings.Contains(text, "[]") || !strings.HasPrefix(text, "{") {
		return false
	}
	return gjson.Get(text, "choices").Raw == "[]"
}

func (r *relay) writeHead(reply *upstream.Reply) {
	copyReplyHeader(r.out.w.Header(), reply.Header, r.trace)
	r.nameWorkers()
	r.out.status = reply.Status
	r.out.w.WriteHeader(reply.Status)
	reply.Header = nil // A stream may stay open for minutes.
}

func (r *relay) nameWorkers() {
	header := r.out.w.Header()
	header[workerHeader] = []string{r.worker.ID}
	header[predictedHeader] = []string{strconv.Itoa(r.reservation.Computes().ExpectedTokens())}
	if r.pair != nil {
		header[prefillWorkerHeader] = []string{r.pair.prefiller.ID}
	}
}

// writeDocument sends an unstreamed reply: what is held of it, and then the rest as it comes.
func (r *relay) writeDocument(h *hold) {
	length := h.Length
	if h.whole {
		length = int64(len(h.data))
	}
	if length >= 0 {
		r.out.w.Header()["Content-Length"] = []string{strconv.FormatInt(length, 10)}
	}
	r.writeHead(h.Reply)
	r.finish() // The engine is done, however slowly the client reads.
	r.body.drop()
	if h.whole {
		r.out.writeLast(h.data)
	} else if e := r.stream(h, false); e != nil {
		r.out.status, r.out.truncated = http.StatusBadGateway, true
		if r.r.Context().Err() != nil {
			r.out.status = statusHungUp
		}
	}
}

// noteResponse records where a response lives, before the client can learn its id. The client never learns a replay's.
func (r *relay) noteResponse() {
	if r.reader.response != "" && !r.body.stitching() {
		r.response = r.reader.response
		r.proxy.holders.put(r.reader.response, holder{r.worker.ID, r.request.Model, new(r.attempt.Reservation.Rank), r.owner})
		r.reader.response = ""
	}
}
