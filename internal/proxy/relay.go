package proxy

import (
	"errors"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/engine/upstream"
	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/proxy/migrate"
	"github.com/stoker-llm/stoker/internal/route"
)

// maxHeldReply is the most of an unstreamed reply that is read before any is
// sent. Up to this size, an engine that dies gives a clean 502.
const maxHeldReply = 4 << 20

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

	attempt *dispatch.Attempt
	worker  *fleet.Worker
	reader  replyReader
	// hidesUsage says that the router asked for usage and the client did not.
	hidesUsage bool
	finished   bool
}

func (x *exchange) newRelay(attempt *dispatch.Attempt) *relay {
	return &relay{
		proxy: x.proxy, endpoint: x.endpoint, r: x.r, request: x.call.Request(), owner: x.caller.owner(), trace: &x.trace, body: &x.body, out: &x.out,
		attempt: attempt, worker: attempt.Worker.(*fleet.Worker), reader: newReplyReader(x.endpoint.api),
	}
}

// run sends a body to the worker and relays the reply. Unless it returns an error, the attempt is finished.
func (r *relay) run(body []byte) (e *attemptError) {
	if transcript := r.body.transcript; transcript != nil {
		transcript.GoesTo(r.worker.Kind())
	}
	r.trace.beginAttempt(r.r, r.worker, r.attempt.Reservation)
	if reply, err := r.send(body); err != nil {
		e = &attemptError{cause: err}
	} else {
		defer reply.Close()
		r.progress(time.Now())
		e = r.pass(reply)
	}
	if e != nil && !r.finished && !errors.Is(e.cause, migrate.ErrEnded) {
		r.trace.endAttempt(r.r.Context(), r.out.status, e.cause)
		return e
	}
	r.trace.endAttempt(r.r.Context(), r.out.status, nil)
	r.finish()
	if r.reader.failure != 0 {
		r.out.status = r.reader.failure
	}
	return nil
}

func (r *relay) progress(now time.Time) { r.attempt.Progress(now, r.reader.usage()) }

// finish frees the worker. Only the first call counts.
func (r *relay) finish() {
	r.finished = true
	r.attempt.Finish(time.Now(), r.out.status == http.StatusOK && r.reader.failure == 0)
}

func (r *relay) send(body []byte) (*upstream.Reply, error) {
	rank := r.worker.HeaderRank(r.attempt.Reservation.Rank)
	r.hidesUsage = r.body.sampled && r.worker.Kind().Traits().UsageChunk
	if r.hidesUsage {
		if parsed, err := prompt.Parse(r.endpoint.api, body); err == nil {
			asking := edited(parsed, len(body), parsed.AskingForUsage())
			defer asking.free()
			body = asking.data
		}
	}
	header := newBuffer(0)
	defer header.free()
	return r.worker.Conns.Do(r.r.Context(), &upstream.Request{
		Method: r.r.Method,
		Target: r.r.URL.RequestURI(),
		Header: r.proxy.appendRequestHeader(header.data, r.r.Header, r.trace, r.worker.Authorization, rank),
		Body:   body,
	})
}

// pass gives the reply to the client, as far as it goes.
func (r *relay) pass(reply *upstream.Reply) *attemptError {
	ok := reply.Status == http.StatusOK
	events := ok && strings.HasPrefix(reply.Header.Get("Content-Type"), "text/event-stream")
	if idle := r.proxy.StreamIdleTimeout; idle > 0 && (!ok || r.out.sent != nothing && !events) {
		reply.SetDeadline(time.Now().Add(idle)) // No prefill stands before the body of a refusal.
	}
	switch {
	case retryable(reply.Status) || r.out.sent != nothing && !events:
		return holdRefusal(reply)
	case events || ok && r.request.Stream && reply.Length < 0:
		buf := newBuffer(0)
		defer buf.free()
		if r.out.sent == nothing {
			r.writeHead(reply)
		}
		return r.stream(reply, buf, events)
	}
	buf, err := readUpTo(reply, reply.Length, maxHeldReply)
	defer buf.free()
	if err != nil && !errors.Is(err, io.EOF) {
		return &attemptError{cause: err}
	}
	if ok {
		r.reader.readDocument(buf.data)
		r.noteResponse()
		r.progress(time.Now())
	}
	if err == nil {
		r.writeHead(reply)
		return r.stream(reply, buf, false)
	}
	if ok && r.endpoint.chunked() && isAborted(view(buf.data)) {
		return &attemptError{cause: errAborted, refusal: &refusal{reply, slices.Clone(buf.data)}}
	}
	r.writeWhole(reply, buf.data)
	return nil
}

// holdRefusal keeps an engine's error, which the client gets only if no other worker does better.
func holdRefusal(reply *upstream.Reply) *attemptError {
	body, err := io.ReadAll(io.LimitReader(reply, maxHeldReply))
	if err != nil {
		return &attemptError{cause: err}
	}
	return &attemptError{cause: statusError(reply.Status), refusal: &refusal{reply, body}}
}

func (r *relay) writeHead(reply *upstream.Reply) {
	header := r.out.w.Header()
	copyReplyHeader(header, reply.Header, r.trace)
	header[workerHeader] = []string{r.worker.ID}
	header[predictedHeader] = []string{strconv.Itoa(r.attempt.Reservation.ExpectedTokens())}
	r.out.status = reply.Status
	r.out.w.WriteHeader(reply.Status)
	reply.Header = nil // A stream may stay open for minutes.
}

func (r *relay) writeWhole(reply *upstream.Reply, body []byte) {
	r.out.w.Header()["Content-Length"] = []string{strconv.Itoa(len(body))}
	r.writeHead(reply)
	r.finish() // The engine is done, however slowly the client reads.
	r.body.drop()
	r.out.writeLast(body)
}

// noteResponse records where a response lives, before the client can learn its id.
func (r *relay) noteResponse() {
	if r.reader.response != "" {
		r.proxy.holders.put(r.reader.response, holder{r.worker.ID, r.request.Model, new(r.attempt.Reservation.Rank), r.owner})
		r.reader.response = ""
	}
}
