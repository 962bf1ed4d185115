package proxy

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"time"

	"github.com/stoker-llm/stoker/internal/proxy/dialect"
	"github.com/stoker-llm/stoker/internal/proxy/migrate"
)

// stream relays the rest of a body as it comes, starting with what is held.
// Of an event stream it sends only whole events, so that an error event or
// another engine's events can follow whatever the client already has.
func (r *relay) stream(h *hold, events bool) *attemptError {
	out, idle := r.out, r.proxy.StreamIdleTimeout
	control := http.NewResponseController(out.w)
	out.sent = max(out.sent, eventsHead)
	if !events {
		out.sent = someBytes
		r.body.drop()
	}
	var readMoved time.Time
	var readErr error
	// The head goes out with the first chunk when they come together.
	flush := !h.Ready()
	for {
		n, moved := len(h.data), false
		if events {
			var e *attemptError
			if n, e = r.sendable(h, errors.Is(readErr, io.EOF)); e != nil {
				return e
			}
		}
		if n > 0 {
			now := time.Now()
			s, e := r.observe(now, h.data[:n], events)
			if moved = r.movedAt.Equal(now); e != nil {
				s.events = s.events[:s.due]
			}
			if r.deliver(now, s) != nil || e != nil && control.Flush() != nil {
				return r.hungUp()
			}
			if e != nil {
				return e
			}
			h.data = h.data[:copy(h.data, h.data[n:])]
			if !out.torn {
				h.shrink()
			}
			flush = true
		}
		if readErr != nil {
			return r.endStream(readErr, events)
		}
		if flush && control.Flush() != nil {
			return r.hungUp()
		}
		flush = false
		// Time spent on a slow client does not count against the engine. Moving a deadline costs a timer, so it has an eighth to spare.
		if moved && idle > 0 && time.Since(readMoved) > idle/8 {
			readMoved = time.Now()
			h.SetDeadline(readMoved.Add(idle + idle/8))
		}
		readErr = r.await(h)
		if errors.Is(readErr, io.EOF) && events && h.Unframed {
			readErr = io.ErrUnexpectedEOF // Unless the last event has come.
		}
	}
}

// sendable returns how much of an event stream's data may go to the client now.
func (r *relay) sendable(h *hold, atEnd bool) (int, *attemptError) {
	data := h.data
	n := dialect.WholeEvents(data)
	rest := data[n:]
	switch {
	case atEnd && (len(rest) == 0 || !r.owesEnd() || string(bytes.TrimSpace(rest)) == "data: [DONE]"):
		return len(data), nil
	case n > 0 || len(rest) < maxHeldEvent && (r.body.stitching() || h.grow(len(rest)+1)): // A stream that has moved cannot pass unread.
		r.out.torn = r.out.torn && n == 0
		return n, nil
	case r.body.stitching():
		return 0, &attemptError{cause: migrate.ErrDiverged}
	}
	r.out.torn, r.tore = true, true
	r.body.drop()
	return len(data), nil
}

// owesEnd reports whether a last event is still to come from an engine that always sends one.
func (r *relay) owesEnd() bool {
	return !r.reader.ended && !r.tore && r.reader.failure == 0 && r.request.Stream && !r.request.Light && r.worker.Kind().Traits().EndsStreams
}

// observe tells the attempt how far the reply has come, and returns the part of data that the client gets.
func (r *relay) observe(now time.Time, data []byte, events bool) (s sifted, e *attemptError) {
	s = sifted{events: data, due: len(data), releases: true}
	tokens, prefilled := r.reader.chunks, r.prefilled()
	if r.tore || r.finished && !events {
		r.reader.readTail(data)
		r.attempt.Amend(r.reader.usage())
	}
	switch {
	case r.finished && !events:
	case !events:
		r.reader.generating = true
		r.reader.chunks++
	case r.out.torn:
		r.out.sent = someEvents
	case r.pair != nil:
		if data, e = r.pair.mendEvents(data); e != nil {
			return sifted{}, e
		}
		fallthrough
	default:
		s, e = r.sift(data)
	}
	if r.pair != nil {
		r.notePair()
	}
	// Only tokens put off the idle limit, and not comments or pings.
	if !events || r.out.torn || r.reader.chunks != tokens || r.prefilled() != prefilled || r.endpoint.is(unknown) {
		r.movedAt = now
	}
	if events && r.reader.chunks != tokens {
		r.attempt.TokensCame(now)
	}
	if r.prefilled() {
		r.attempt.FirstToken(now)
	}
	r.progress(now)
	if r.reader.ended && e == nil {
		r.finish()
	}
	return s, e
}

// prefilled reports whether the engine has made the reply's first token.
func (r *relay) prefilled() bool {
	if t := r.inTurn; t != nil && !t.hidden { // The role chunk comes after a failed transfer too.
		return r.reader.generating
	}
	return r.reader.generating || r.reader.opened && r.worker.Kind().Traits().RoleAfterPrefill
}

// hungUp notes that the client has left. Clients often do so at the last event.
func (r *relay) hungUp() *attemptError {
	if !r.reader.ended {
		r.out.status = statusHungUp
	}
	return nil
}

func (r *relay) endStream(err error, events bool) *attemptError {
	r.out.extendDeadline(time.Now())
	if errors.Is(err, io.EOF) && events && r.owesEnd() {
		err = io.ErrUnexpectedEOF
	}
	if errors.Is(err, io.EOF) && events && !r.reader.heard && !r.tore {
		return &attemptError{cause: errNoAnswer, status: http.StatusBadGateway}
	}
	if errors.Is(err, io.EOF) && !r.reader.ended && r.body.stitching() && r.reader.failure == 0 {
		err = r.closeStitched()
	}
	if errors.Is(err, io.EOF) || r.reader.ended {
		_ = r.write(time.Now(), true, nil) // A client that has left needs no end.
		return nil
	}
	_ = r.out.flush() // The next attempt may take a while. If this fails, the context ends.
	return &attemptError{cause: err}
}

// closeStitched ends a moved stream whose engine sends no last event. It returns io.EOF unless that fails.
func (r *relay) closeStitched() error {
	if !r.body.transcript.Finished() {
		return io.ErrUnexpectedEOF
	}
	end, err := r.body.transcript.Stitch(nil, nil, &dialect.Event{Last: true})
	if err != nil {
		return err
	}
	_ = r.write(time.Now(), true, end)
	return io.EOF
}
