package proxy

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"time"

	"github.com/stoker-llm/stoker/internal/proxy/dialect"
	"github.com/stoker-llm/stoker/internal/proxy/migrate"
	"github.com/stoker-llm/stoker/internal/util/leanconn"
)

// A stream is a body that is relayed as it comes. Each read goes through take, and then through give.
type stream struct {
	*relay
	h      *hold
	events bool
	// readErr is from the last read, and readMoved when the deadline for reads was last put off.
	readErr   error
	readMoved time.Time
	batch     batch
	// leftOver is how much was still held after the last batch.
	leftOver int
	// unflushed says that the client is owed something that has been written.
	unflushed bool
	// over says that the stream has ended, with failure unless that is nil.
	over    bool
	failure *attemptError
}

// A batch is what one read has made ready for the client.
type batch struct {
	sifted
	// size is how much of the held data it stands for. Moved says that it puts off the idle limit.
	size    int
	moved   bool
	at      time.Time
	failure *attemptError
}

// stream relays the rest of a body as it comes, starting with what is held.
// Of an event stream it sends only whole events, so that an error event or
// another engine's events can follow whatever the client already has.
func (r *relay) stream(h *hold, events bool) *attemptError {
	r.out.sent = max(r.out.sent, eventsHead)
	if !events {
		r.out.sent = someBytes
		r.body.drop()
	}
	// The head goes out with the first chunk when they come together.
	s := &stream{relay: r, h: h, events: events, unflushed: !h.Ready()}
	s.take(nil)
	for reads := 1; s.give(); reads++ {
		if taken := reads%followAfter == 0 && s.follow(); !taken {
			s.take(r.await(h))
		}
	}
	return s.failure
}

// take makes a batch of what is held after a read. It does no I/O.
func (s *stream) take(readErr error) {
	switch {
	case readErr == nil:
	case errors.Is(readErr, leanconn.ErrNotReady): // A buffer may keep that until after Follow.
		readErr = nil
	case errors.Is(readErr, io.EOF) && s.events && s.h.Unframed:
		readErr = io.ErrUnexpectedEOF // Unless the last event has come.
	}
	b := &s.batch
	s.readErr, *b = readErr, batch{size: len(s.h.data)}
	if s.events {
		b.size, s.failure = s.sendable(s.h, s.leftOver, errors.Is(readErr, io.EOF))
		s.over = s.failure != nil
	}
	if b.size > 0 {
		b.at = time.Now()
		b.sifted, b.failure = s.observe(b.at, s.h.data[:b.size], s.events)
		b.moved = s.movedAt.Equal(b.at)
		if b.failure != nil {
			b.events = b.events[:b.due]
		}
	}
}

// give sends the batch, and reports whether the stream goes on.
func (s *stream) give() bool {
	b, h := &s.batch, s.h
	if s.over {
		return false
	}
	if b.size > 0 {
		if s.reader.ended && b.failure == nil {
			s.finish()
		}
		if s.deliver(b.at, b.sifted) != nil || b.failure != nil && s.out.flush() != nil {
			return s.hungUp()
		}
		if b.failure != nil {
			return s.end(b.failure)
		}
		h.data = h.data[:copy(h.data, h.data[b.size:])]
		if !s.out.torn {
			h.shrink()
		}
		s.unflushed = true
	}
	if s.readErr != nil {
		return s.end(s.endStream(s.readErr, s.events))
	}
	if s.unflushed && s.out.flush() != nil {
		return s.hungUp()
	}
	s.unflushed, s.leftOver = false, len(h.data)
	if b.moved {
		s.putOffIdle()
	}
	return true
}

func (s *stream) end(failure *attemptError) (goesOn bool) {
	s.over, s.failure = true, failure
	return false
}

// hungUp ends the stream of a client that has left. Clients often do so at the last event.
func (s *stream) hungUp() (goesOn bool) {
	if !s.reader.ended {
		s.out.status = statusHungUp
	}
	return s.end(nil)
}

// putOffIdle is called once the client has taken a batch that moved, since time spent on a slow client does not
// count against the engine. Moving a deadline costs a timer, so it has an eighth to spare.
func (s *stream) putOffIdle() {
	if idle := s.proxy.StreamIdleTimeout; idle > 0 && time.Since(s.readMoved) > idle/8 {
		s.readMoved = time.Now()
		s.h.SetDeadline(s.readMoved.Add(idle + idle/8))
	}
}

// sendable returns how much of an event stream's data may go to the client now.
// The first bytes, up to searched, are known to hold no whole event.
func (r *relay) sendable(h *hold, searched int, atEnd bool) (int, *attemptError) {
	data, from := h.data, max(searched-len("\n\r"), 0)
	n := dialect.WholeEvents(data[from:])
	if n > 0 {
		n += from
	}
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
	return s, e
}

// prefilled reports whether the engine has made the reply's first token.
func (r *relay) prefilled() bool {
	if t := r.inTurn; t != nil && !t.hidden { // The role chunk comes after a failed transfer too.
		return r.reader.generating
	}
	return r.reader.generating || r.reader.opened && r.worker.Kind().Traits().RoleAfterPrefill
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
