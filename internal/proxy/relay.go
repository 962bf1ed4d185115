package proxy

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/stoker-llm/stoker/internal/upstream"
)

const (
	// maxHeldReply is the most of an unstreamed reply that is read before any is
	// sent. Up to this size, an engine that dies gives a clean 502.
	maxHeldReply = 4 << 20
	// maxHeldEvent is the most of an unfinished event that is held back.
	maxHeldEvent = 1 << 20
)

// relay passes the reply to the client. It returns a failure only if nothing was sent.
func (x *exchange) relay(reply *upstream.Reply) *failure {
	events := strings.HasPrefix(reply.Header.Get("Content-Type"), "text/event-stream")
	if events || x.request.Stream && reply.Length < 0 {
		buf := newBuffer(0)
		defer buf.free()
		x.writeHead(reply)
		x.stream(reply, buf, events)
		return nil
	}
	buf, err := readUpTo(reply, reply.Length, maxHeldReply)
	defer buf.free()
	if err != nil && !errors.Is(err, io.EOF) {
		return x.readFailure(err)
	}
	if reply.Status == http.StatusOK {
		x.reader.readDocument(buf.data)
		x.noteResponse()
	}
	if err == nil {
		x.writeHead(reply)
		x.stream(reply, buf, false)
		return nil
	}
	x.w.Header()["Content-Length"] = []string{strconv.Itoa(len(buf.data))}
	x.writeHead(reply)
	x.release() // The engine is done, however slowly the client reads.
	x.extendWriteDeadline(time.Now())
	_, _ = x.w.Write(buf.data)
	return nil
}

// stream relays the rest of a body as it comes, starting with what buf holds.
// Of an event stream it sends only whole events, so that an error event can
// follow whatever the client already has.
func (x *exchange) stream(reply *upstream.Reply, buf *buffer, events bool) {
	control := http.NewResponseController(x.w)
	var extended time.Time // When the deadlines last moved.
	var readErr error
	// The head goes out with the first chunk when they come together.
	flush := !reply.Ready()
	for {
		n := len(buf.data)
		if events && !errors.Is(readErr, io.EOF) && n <= maxHeldEvent {
			n = wholeEvents(buf.data)
		}
		if n > 0 {
			now := time.Now()
			x.observe(now, buf.data[:n], events)
			// Moving a deadline costs a timer, so it has an eighth to spare and moves seldom.
			if idle := x.StreamIdleTimeout; idle > 0 && now.Sub(extended) > idle/8 {
				x.extendWriteDeadline(now)
				if x.reader.generating || !events {
					extended = now
					reply.SetDeadline(now.Add(idle + idle/8))
				}
			}
			if _, err := x.w.Write(buf.data[:n]); err != nil {
				x.hungUp()
				return
			}
			buf.data = buf.data[:copy(buf.data, buf.data[n:])]
			flush = true
		}
		if readErr != nil {
			x.endStream(readErr, events)
			return
		}
		if flush && control.Flush() != nil {
			x.hungUp()
			return
		}
		flush = false
		readErr = buf.fill(reply)
		if errors.Is(readErr, io.EOF) && events && reply.Unframed {
			readErr = io.ErrUnexpectedEOF // Unless the last event has come.
		}
	}
}

func (x *exchange) extendWriteDeadline(now time.Time) {
	if idle := x.StreamIdleTimeout; idle > 0 {
		_ = http.NewResponseController(x.w).SetWriteDeadline(now.Add(idle + idle/4 + time.Second))
	}
}

// observe tells the reservation how far the reply has come.
func (x *exchange) observe(now time.Time, chunk []byte, events bool) {
	was := x.reader.generating
	if events {
		x.reader.readEvents(chunk)
		x.noteResponse()
	} else if x.request.Stream {
		x.reader.generating = true
	}
	if x.reader.generating && !was {
		x.firstToken = now
		x.reservation.FirstToken(now)
		x.metrics.firstToken.Observe(now.Sub(x.arrived).Seconds())
	}
	x.reservation.Progress(x.reader.chunks)
	if x.reader.ended {
		x.release() // Before the client can learn of the end and send its next turn.
	}
}

// hungUp notes that the client has left. Clients often do so at the last event.
func (x *exchange) hungUp() {
	if !x.reader.ended {
		x.status = statusHungUp
	}
}

func (x *exchange) endStream(err error, events bool) {
	x.extendWriteDeadline(time.Now())
	if errors.Is(err, io.EOF) || x.reader.ended {
		return
	}
	f := x.readFailure(err)
	x.status, x.truncated = f.status, !events
	if events {
		_, _ = x.w.Write(f.event(x.api))
	}
}

func (x *exchange) readFailure(err error) *failure {
	switch {
	case x.r.Context().Err() != nil:
		return x.interrupted()
	case errors.Is(err, os.ErrDeadlineExceeded):
		x.log().Warn("request stalled", "worker", x.worker.ID)
		return fail(http.StatusGatewayTimeout, "stream_idle", "worker %q sent nothing for %v (--stream-idle-timeout)", x.worker.ID, x.StreamIdleTimeout)
	}
	return x.workerFailed(err)
}

// wholeEvents returns the length of the longest prefix of data that ends in a blank line.
func wholeEvents(data []byte) int {
	for end := len(data); end > 0; end = bytes.LastIndexByte(data[:end-1], '\n') + 1 {
		if bytes.HasSuffix(data[:end], []byte("\n\n")) || bytes.HasSuffix(data[:end], []byte("\n\r\n")) {
			return end
		}
	}
	return 0
}
