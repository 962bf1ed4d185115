package proxy

import (
	"net/http"
	"slices"
	"strconv"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/upstream"
	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/proxy/migrate"
	"github.com/stoker-llm/stoker/internal/route"
)

// An exchange is one request on its way through the router.
type exchange struct {
	*Proxy
	endpoint
	w http.ResponseWriter
	r *http.Request
	admission
	span
	recovery

	arrived, placed, firstToken time.Time

	// The body is held for as long as another worker might need it.
	body    *buffer
	metered meter
	request *route.Request
	held    bool // It is pinned to the holder of a stored response, not by its client.
	// sampled says that the request may ask for usage, and hidesUsage that it did.
	sampled, hidesUsage bool

	// These belong to the latest attempt.
	reservation *route.Reservation
	worker      *fleet.Worker
	reader      replyReader

	sent      progress
	torn      bool // The client has part of an event that was too large to hold.
	status    int  // What the metrics record.
	truncated bool // The reply is cut short, and only hanging up can say so.
}

// A progress is how much of a reply the client has had.
type progress uint8

const (
	nothing    progress = iota
	eventsHead          // The head of an event stream, and perhaps comments.
	someEvents
	someBytes // The head of any other reply.
)

func (x *exchange) serve() {
	x.reader = newReplyReader(x.api)
	x.beginSpan()
	defer x.finish()
	f := x.enter()
	if f == nil {
		defer x.leave()
		if f = x.accept(); f == nil {
			f = x.forward()
		}
	}
	if f != nil {
		x.refuse(f)
	}
	if x.truncated {
		panic(http.ErrAbortHandler)
	}
}

// refuse tells the client of a failure, in the one way that what it already has allows.
func (x *exchange) refuse(f *failure) {
	x.status = f.status
	x.release()
	x.extendWriteDeadline(time.Now())
	switch {
	case x.sent == nothing:
		f.write(x.w, x.dialect)
	case x.sent == someBytes || x.torn:
		x.truncated = true
	default:
		_, _ = x.w.Write(f.event(x.api))
	}
}

// accept reads and understands the request.
func (x *exchange) accept() (f *failure) {
	if f := x.admit(); f != nil {
		return f
	}
	if slices.Contains(x.r.Header["Via"], x.via) {
		return fail(http.StatusLoopDetected, "loop", "the router is among its own workers")
	}
	x.metered = meter{Reader: x.r.Body, proxy: x.Proxy}
	if x.body, f = x.readBody(x.r, &x.metered); f != nil {
		return f
	}
	response := x.r.PathValue("response")
	if response != "" {
		x.request = &route.Request{Light: true}
	} else if response, f = x.describe(); f != nil {
		return f
	}
	if f := x.steer(); f != nil {
		return f
	}
	if response != "" {
		return x.pinToHolder(response)
	}
	return nil
}

// describe works out what routing needs to know of the body. It returns the stored response that the body continues, if any.
func (x *exchange) describe() (response string, f *failure) {
	parsed, err := prompt.Parse(x.api, x.body.data)
	if err != nil {
		return "", fail(http.StatusBadRequest, "invalid_json", "%v", err)
	}
	if salt := x.salt(parsed.Salt); salt != "" {
		defer x.body.free()
		parsed.Salt, x.body = salt, edited(parsed, len(x.body.data), prompt.Field{Name: "cache_salt", Value: prompt.Quote(salt)})
	}
	if x.request, err = x.Fleet.Describe(x.r.Context(), parsed); err != nil {
		return "", routingFailure(err, &route.Request{Model: parsed.Model})
	}
	if parsed.Stream && x.chunked() {
		x.sampled = x.UsageSample > 0 && parsed.MayAskForUsage() && x.streams.Add(1)%uint64(x.UsageSample) == 0
		if x.MaxMigrations > 0 && parsed.Choices == 1 {
			x.transcript = &migrate.Stream{Chat: x.api == prompt.Chat}
		}
	}
	return parsed.PreviousResponseID, nil
}

// chunked reports whether the request's stream is made of OpenAI's completion chunks.
func (x *exchange) chunked() bool { return x.api == prompt.Chat || x.api == prompt.Completion }

func edited(parsed *prompt.Request, size int, field prompt.Field) *buffer {
	b := newBuffer(size + len(field.Name) + len(field.Value) + len(`,"":`))
	b.data = parsed.AppendWith(b.data, field)
	return b
}

// dropBody gives up the body, and with it any later attempt.
func (x *exchange) dropBody() {
	if x.body != nil {
		x.body.free()
	}
	if x.metered.proxy != nil {
		x.metered.release()
	}
	x.body, x.metered, x.transcript = nil, meter{}, nil
}

// attempt sends a body to the reserved worker and relays the reply.
func (x *exchange) attempt(body []byte) *setback {
	x.beginAttempt()
	reply, err := x.send(body)
	var s *setback
	if err != nil {
		s = &setback{cause: err}
	} else {
		defer reply.Close()
		x.worker.Replied()
		s = x.relay(reply)
	}
	if s != nil {
		x.endAttempt(s.cause)
	} else {
		x.endAttempt(nil)
	}
	return s
}

func (x *exchange) send(body []byte) (*upstream.Reply, error) {
	rank := -1
	if x.worker.Ranked() {
		rank = int(x.reservation.Rank)
	}
	// llama.cpp would move its timings to the hidden chunk.
	if x.hidesUsage = x.sampled && x.worker.Kind().Traits().UsageChunk; x.hidesUsage {
		if parsed, err := prompt.Parse(x.api, body); err == nil {
			asking := edited(parsed, len(body), parsed.AskingForUsage())
			defer asking.free()
			body = asking.data
		}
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
	x.reservation.Release(time.Now(), route.Outcome{Served: x.served(), OutputTokens: x.reader.outputTokens(), CachedTokens: x.reader.cached, HasCached: x.reader.cached >= 0})
}

func (x *exchange) served() bool { return x.status == http.StatusOK && !x.reader.failed }

// finish runs once on every path, a panic included.
func (x *exchange) finish() {
	x.release()
	x.dropBody()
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
		x.Recorder.Record(x.arrived, p.Tokens, report.OutputTokens, p.Hashes, p.Space.BlockSize)
	}
}
