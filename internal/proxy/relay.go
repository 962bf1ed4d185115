package proxy

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/upstream"
	"github.com/stoker-llm/stoker/internal/proxy/migrate"
)

const (
	// maxHeldReply is the most of an unstreamed reply that is read before any is
	// sent. Up to this size, an engine that dies gives a clean 502.
	maxHeldReply = 4 << 20
	// maxHeldEvent is the most of an unfinished event that is held back.
	maxHeldEvent = 1 << 20
)

// relay passes the reply to the client, as far as it goes.
func (x *exchange) relay(reply *upstream.Reply) *setback {
	events := strings.HasPrefix(reply.Header.Get("Content-Type"), "text/event-stream")
	if x.sent != nothing && (!events || reply.Status != http.StatusOK) || retryable(reply.Status) {
		return x.holdRefusal(reply)
	}
	if events || x.request.Stream && reply.Length < 0 {
		buf := newBuffer(0)
		defer buf.free()
		if x.sent == nothing {
			x.writeHead(reply)
		}
		return x.stream(reply, buf, events)
	}
	buf, err := readUpTo(reply, reply.Length, maxHeldReply)
	defer buf.free()
	if err != nil && !errors.Is(err, io.EOF) {
		return &setback{cause: err}
	}
	if reply.Status == http.StatusOK {
		x.reader.readDocument(buf.data)
		x.noteResponse()
	}
	if err == nil {
		x.writeHead(reply)
		return x.stream(reply, buf, false)
	}
	if x.chunked() && reply.Status == http.StatusOK && isAborted(view(buf.data)) {
		return &setback{cause: errAborted, refusal: &refusal{reply, slices.Clone(buf.data)}}
	}
	x.writeWhole(reply, buf.data)
	return nil
}

func (x *exchange) writeWhole(reply *upstream.Reply, body []byte) {
	x.w.Header()["Content-Length"] = []string{strconv.Itoa(len(body))}
	x.writeHead(reply)
	x.release() // The engine is done, however slowly the client reads.
	x.dropBody()
	x.extendWriteDeadline(time.Now())
	_, _ = x.w.Write(body)
}

// holdRefusal keeps an engine's error, which the client gets only if no other worker does better.
func (x *exchange) holdRefusal(reply *upstream.Reply) *setback {
	if idle := x.StreamIdleTimeout; idle > 0 {
		reply.SetDeadline(time.Now().Add(idle))
	}
	body, err := io.ReadAll(io.LimitReader(reply, maxHeldReply))
	if err != nil {
		return &setback{cause: err}
	}
	return &setback{cause: statusError(reply.Status), refusal: &refusal{reply, body}}
}

// stream relays the rest of a body as it comes, starting with what buf holds.
// Of an event stream it sends only whole events, so that an error event or
// another engine's events can follow whatever the client already has.
func (x *exchange) stream(reply *upstream.Reply, buf *buffer, events bool) *setback {
	control := http.NewResponseController(x.w)
	if x.sent = max(x.sent, eventsHead); !events {
		x.sent = someBytes
		x.dropBody()
	}
	var readMoved, writeMoved time.Time
	// Moving a deadline costs a timer, so each has an eighth to spare and moves seldom.
	stale := func(moved time.Time) bool {
		return x.StreamIdleTimeout > 0 && time.Since(moved) > x.StreamIdleTimeout/8
	}
	var readErr error
	// The head goes out with the first chunk when they come together.
	flush := !reply.Ready()
	for {
		n := len(buf.data)
		if events {
			var s *setback
			if n, s = x.sendable(buf.data, errors.Is(readErr, io.EOF)); s != nil {
				return s
			}
		}
		if n > 0 {
			out, s := x.observe(buf.data[:n], events)
			if stale(writeMoved) {
				writeMoved = time.Now()
				x.extendWriteDeadline(writeMoved)
			}
			if _, err := x.w.Write(out); err != nil || s != nil && control.Flush() != nil {
				return x.hungUp()
			}
			if s != nil {
				return s
			}
			buf.data = buf.data[:copy(buf.data, buf.data[n:])]
			flush = true
		}
		if readErr != nil {
			return x.endStream(readErr, events)
		}
		if flush && control.Flush() != nil {
			return x.hungUp()
		}
		// Time spent on a slow client does not count against the engine.
		if flush = false; n > 0 && (x.reader.generating || !events) && stale(readMoved) {
			readMoved = time.Now()
			reply.SetDeadline(readMoved.Add(x.StreamIdleTimeout + x.StreamIdleTimeout/8))
		}
		readErr = buf.fill(reply)
		if errors.Is(readErr, io.EOF) && events && reply.Unframed {
			readErr = io.ErrUnexpectedEOF // Unless the last event has come.
		}
	}
}

// sendable returns how much of an event stream's data may go to the client now.
func (x *exchange) sendable(data []byte, atEnd bool) (int, *setback) {
	n := wholeEvents(data)
	rest := data[n:]
	switch {
	case atEnd && (len(rest) == 0 || !x.owesEnd() || string(bytes.TrimSpace(rest)) == "data: [DONE]"):
		return len(data), nil
	case len(rest) <= maxHeldEvent:
		x.torn = x.torn && n == 0
		return n, nil
	case x.transcript != nil && x.transcript.Stitching():
		return 0, &setback{cause: migrate.ErrDiverged}
	}
	x.torn = true
	x.dropBody()
	return len(data), nil
}

// owesEnd reports whether a last event is still to come from an engine that always sends one.
func (x *exchange) owesEnd() bool {
	return !x.reader.ended && !x.reader.failed && x.request.Stream && !x.request.Light && x.worker.Kind().Traits().EndsStreams
}

func (x *exchange) extendWriteDeadline(now time.Time) {
	if idle := x.StreamIdleTimeout; idle > 0 {
		_ = http.NewResponseController(x.w).SetWriteDeadline(now.Add(idle + idle/4 + time.Second))
	}
}

// observe tells the reservation how far the reply has come, and returns the part of chunk that the client gets.
func (x *exchange) observe(chunk []byte, events bool) (out []byte, s *setback) {
	was, sent := x.reader.generating, x.sent
	if out = chunk; events {
		out, s = x.sift(chunk)
		x.noteResponse()
	} else if x.request.Stream {
		x.reader.generating = true
	}
	// Bodies that are kept for migration must leave room for new requests.
	if x.sent != sent && (x.transcript == nil || x.bodyBytes.Load() > x.MaxBodyMemory/2) {
		x.dropBody()
	}
	if x.reader.generating && !was {
		now := time.Now()
		x.reservation.FirstToken(now)
		if x.firstToken.IsZero() {
			x.firstToken = now
			x.metrics.firstToken.Observe(now.Sub(x.arrived).Seconds())
		}
	}
	x.worker.Replied()
	x.reservation.Progress(x.reader.chunks)
	if x.reader.ended && s == nil {
		x.release() // Before the client can learn of the end and send its next turn.
	}
	return out, s
}

// hungUp notes that the client has left. Clients often do so at the last event.
func (x *exchange) hungUp() *setback {
	if !x.reader.ended {
		x.status = statusHungUp
	}
	return nil
}

func (x *exchange) endStream(err error, events bool) *setback {
	x.extendWriteDeadline(time.Now())
	if errors.Is(err, io.EOF) && events && x.owesEnd() {
		err = io.ErrUnexpectedEOF
	}
	if errors.Is(err, io.EOF) || x.reader.ended {
		return nil
	}
	_ = http.NewResponseController(x.w).Flush() // The next attempt may take a while. If this fails, the context ends.
	return &setback{cause: err}
}
