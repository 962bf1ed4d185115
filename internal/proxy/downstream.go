package proxy

import (
	"net/http"
	"time"
)

// A downstream is the reply to the client, which outlasts every attempt.
type downstream struct {
	w           http.ResponseWriter
	endpoint    *endpoint
	idleTimeout time.Duration

	sent      progress
	torn      bool // The client has part of an event that was too large to hold.
	status    int  // What the report records.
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

// refuse tells the client of a failure, in the one way that what it already has allows.
func (d *downstream) refuse(f *failure) {
	d.status = f.status
	switch {
	case d.sent == nothing:
		d.extendDeadline(time.Now())
		f.write(d.w, d.endpoint.dialect)
	case d.sent == someBytes || d.torn:
		d.truncated = true
	default:
		d.writeLast(f.event(d.endpoint.api))
	}
}

// writeLast writes what ends the reply. A client that has left needs no end.
func (d *downstream) writeLast(data []byte) {
	d.extendDeadline(time.Now())
	_, _ = d.w.Write(data)
}

func (d *downstream) flush() error { return http.NewResponseController(d.w).Flush() }

func (d *downstream) extendDeadline(now time.Time) {
	if idle := d.idleTimeout; idle > 0 {
		_ = http.NewResponseController(d.w).SetWriteDeadline(now.Add(idle + idle/4 + time.Second))
	}
}
