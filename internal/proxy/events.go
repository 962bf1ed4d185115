package proxy

import (
	"bytes"
	"errors"
	"net/http"

	"github.com/stoker-llm/stoker/internal/proxy/dialect"
)

// An engine may say in a stream that it has failed.
var (
	errErrorEvent = errors.New("the engine sent an error event")
	errAborted    = errors.New("the engine aborted the request")
)

// A sifted is the events for the client that came of one read.
type sifted struct {
	events []byte
	// due is how much of events goes out now. Releases says that the withheld events go before it.
	due      int
	releases bool
}

// sift reads whole events and returns those for the client, in the same memory
// unless a migration rewrites them. It stops at one after which the reply is of no more use.
func (r *relay) sift(events []byte) (s sifted, failure *attemptError) {
	transcript, stitching := r.body.transcript, r.body.stitching()
	if !stitching {
		s.events = events[:0]
	}
	for len(events) > 0 && failure == nil && (!stitching || !r.reader.ended) { // Nothing can be stitched on after the end.
		event, data := dialect.FirstEvent(events)
		events = events[len(event):]
		e := r.reader.Read(data)
		if e.Ping && (data == "" || !stitching) { // It keeps its place among the others.
			waits := s.due < len(s.events) || !s.releases && r.withheld.any()
			s.events = append(s.events, event...)
			if !waits {
				s.due = len(s.events)
			}
			continue
		}
		if failure = r.engineFailure(event, e); failure != nil {
			break
		}
		r.reader.note(e)
		r.noteResponse()
		switch {
		case r.hides(e):
			continue
		case stitching && r.reader.failure == 0:
			var err error
			s.events, err = transcript.Stitch(s.events, event, e)
			if err != nil {
				failure = &attemptError{cause: err}
			}
		case transcript != nil:
			transcript.Note(e)
			fallthrough
		default:
			s.events = append(s.events, event...)
		}
		if !r.withholds(e, failure) {
			s.due, s.releases = len(s.events), true
			r.noteSent()
		}
	}
	return s, failure
}

// engineFailure returns an error for an event that says the engine has failed, as vLLM's does when its core dies.
func (r *relay) engineFailure(event []byte, e *dialect.Event) *attemptError {
	switch {
	case r.reader.ended || r.reader.failure != 0:
	case e.Failure != 0 && r.reader.API != r.endpoint.api: // The client would not know it for an error.
		return &attemptError{cause: errErrorEvent, status: e.Failure}
	case e.Failure != 0 && !r.final(e.Failure):
		return &attemptError{cause: errErrorEvent, status: e.Failure, event: bytes.Clone(event)}
	case e.Last && e.Failure == 0 && !r.reader.heard && (r.endpoint.chunked() || r.body.stitching()):
		return &attemptError{cause: errNoAnswer, status: http.StatusBadGateway}
	case e.Aborted && !r.background, r.body.transcript != nil && r.body.transcript.Aborts(e):
		return &attemptError{cause: errAborted}
	}
	return nil
}

// hides reports whether a chunk is the usage that only the router asked for.
func (r *relay) hides(e *dialect.Event) bool {
	if !r.hidesUsage || e.Usage == nil {
		return false
	}
	r.hidesUsage = e.Bare // An engine that puts usage in other chunks is set to send it unasked.
	return r.hidesUsage
}
