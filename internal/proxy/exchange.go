package proxy

import (
	"errors"
	"net/http"
	"slices"
	"strconv"
	"time"

	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/upstream"
)

// maxAttempts bounds the workers tried for one request. A request moves on only
// from a worker that it could not connect to, which has seen nothing of it.
const maxAttempts = 3

// An exchange is one request on its way through the router.
type exchange struct {
	*Proxy
	endpoint
	w http.ResponseWriter
	r *http.Request
	admission
	span

	arrived, placed, firstToken time.Time

	request     *route.Request
	reservation *route.Reservation
	worker      *fleet.Worker
	reader      replyReader
	held        bool // It is pinned to the holder of a stored response, not by its client.
	status      int  // What the metrics record.
	truncated   bool // The reply is cut short, and only hanging up can say so.
}

func (x *exchange) serve() {
	x.reader = replyReader{api: x.api, prompt: -1, cached: -1}
	x.beginSpan()
	defer x.finish()
	if f := x.enter(); f != nil {
		x.status = f.status
		f.write(x.w, x.dialect)
		return
	}
	defer x.leave()
	reply, f := x.forward()
	if f == nil {
		defer reply.Close()
		f = x.relay(reply)
		x.endAttempt(nil)
	}
	if f != nil {
		x.status = f.status
		f.write(x.w, x.dialect)
	}
	if x.truncated {
		panic(http.ErrAbortHandler)
	}
}

// forward takes the request as far as the head of a worker's reply.
func (x *exchange) forward() (*upstream.Reply, *failure) {
	if f := x.admit(); f != nil {
		return nil, f
	}
	if slices.Contains(x.r.Header["Via"], x.via) {
		return nil, fail(http.StatusLoopDetected, "loop", "the router is among its own workers")
	}
	metered := &meter{Reader: x.r.Body, proxy: x.Proxy}
	defer metered.release()
	body, f := x.readBody(x.w, x.r, metered)
	if f != nil {
		return nil, f
	}
	defer body.free()
	if f := x.describe(body.data); f != nil {
		return nil, f
	}
	ctx := x.r.Context()
	for attempt := 1; ; attempt++ {
		var err error
		if x.reservation, x.worker, err = x.Fleet.Reserve(ctx, x.request); err != nil {
			return nil, x.placementFailure(err)
		}
		if x.placed.IsZero() {
			x.placed = time.Now()
		}
		x.beginAttempt()
		reply, err := x.send(body.data)
		if err != nil {
			x.endAttempt(err)
		}
		switch {
		case err == nil:
			x.worker.Replied()
			return reply, nil
		case ctx.Err() != nil:
			return nil, x.interrupted()
		case errors.Is(err, upstream.ErrExhausted):
			x.log().Warn("the router's machine is short of resources", "error", err)
			return nil, fail(http.StatusServiceUnavailable, "router_full", "the router cannot open another connection now")
		case errors.Is(err, upstream.ErrUnreachable):
			x.worker.Unreachable(err)
			if attempt < maxAttempts {
				x.reservation.Release(time.Now(), route.Outcome{CachedTokens: -1})
				continue
			}
			return nil, x.workerFailed(err)
		}
		return nil, x.readFailure(err)
	}
}

// describe works out what routing needs to know of the request.
func (x *exchange) describe(body []byte) *failure {
	response := x.r.PathValue("response")
	if response != "" {
		x.request = &route.Request{Light: true}
	} else {
		parsed, err := prompt.Parse(x.api, body)
		if err != nil {
			return fail(http.StatusBadRequest, "invalid_json", "%v", err)
		}
		if x.request, err = x.Fleet.Describe(x.r.Context(), parsed); err != nil {
			return routingFailure(err, &route.Request{Model: parsed.Model})
		}
		response = parsed.PreviousResponseID
	}
	if f := x.steer(); f != nil {
		return f
	}
	if response != "" {
		return x.pinToHolder(response)
	}
	return nil
}

func (x *exchange) send(body []byte) (*upstream.Reply, error) {
	rank := -1
	if x.worker.Ranked() {
		rank = int(x.reservation.Rank)
	}
	header := newBuffer(0)
	defer header.free()
	return x.worker.Conns.Do(x.r.Context(), &upstream.Request{
		Method: x.r.Method,
		Target: x.r.URL.RequestURI(),
		Header: x.appendRequestHeader(header.data, x.worker.Authorization, rank),
		Body:   body,
	})
}

// workerFailed logs the cause, which may name addresses, and returns what the client is told.
func (x *exchange) workerFailed(cause error) *failure {
	x.log().Warn("request failed", "worker", x.worker.ID, "error", cause)
	return fail(http.StatusBadGateway, "worker_failed", "worker %q failed before it finished the reply", x.worker.ID)
}

func (x *exchange) writeHead(reply *upstream.Reply) {
	header := x.w.Header()
	x.copyReplyHeader(header, reply.Header)
	header[workerHeader] = []string{x.worker.ID}
	header[predictedHeader] = []string{strconv.Itoa(x.reservation.PredictedTokens)}
	x.status = reply.Status
	x.w.WriteHeader(reply.Status)
	reply.Header = nil // A stream may stay open for minutes.
}

// release ends the reservation. Only the first call counts.
func (x *exchange) release() {
	x.reservation.Release(time.Now(), route.Outcome{Served: x.served(), OutputTokens: x.reader.outputTokens(), CachedTokens: x.reader.cached})
}

func (x *exchange) served() bool { return x.status == http.StatusOK && !x.reader.failed }

// finish runs once on every path, a panic included.
func (x *exchange) finish() {
	x.release()
	if x.reader.failed {
		x.status = http.StatusBadGateway
	}
	report := x.report()
	x.metrics.finished(report)
	x.account(report)
	x.endSpan(report)
	for _, observe := range x.Observers {
		observe(report)
	}
	if x.served() && !x.request.Light && len(x.request.Prompts) > 0 {
		p := x.request.Prompts[0]
		x.Recorder.Record(x.arrived, p.Tokens, x.reader.outputTokens(), p.Hashes, p.Space.BlockSize)
	}
}
