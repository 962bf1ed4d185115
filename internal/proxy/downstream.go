package proxy

import (
	"net"
	"net/http"
	"strconv"
	"time"
)

// A downstream is the reply to the client, which outlasts every attempt.
type downstream struct {
	w           http.ResponseWriter
	endpoint    *endpoint
	idleTimeout time.Duration
	// bare, unless nil, takes chunks in the place of w, which spares two buffers and a formatted number for each.
	bare net.Conn

	movedAt   time.Time // When the deadline was last extended.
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
func (d *downstream) refuse(f *failure, sequence int) {
	d.status = f.status
	switch {
	case d.sent == nothing:
		d.extendDeadline(time.Now())
		f.write(d.w, d.endpoint.family)
	case d.sent == someBytes || d.torn:
		d.truncated = true
	default:
		d.writeLast(f.event(d.endpoint.api, sequence))
	}
}

// writeLast writes what ends the reply. A client that has left needs no end.
func (d *downstream) writeLast(data []byte) {
	d.extendDeadline(time.Now())
	_, _ = d.w.Write(data)
}

// write may keep the data until flush.
func (d *downstream) write(data []byte) error {
	if len(data) == 0 {
		return nil
	} else if d.bare == nil {
		_, err := d.w.Write(data)
		return err
	}
	const longestFraming = 20
	b := newBuffer(len(data) + longestFraming)
	defer b.free()
	b.data = append(strconv.AppendInt(b.data, int64(len(data)), 16), "\r\n"...)
	b.data = append(append(b.data, data...), "\r\n"...)
	_, err := d.bare.Write(b.data)
	if err != nil {
		d.bare.Close() // Or net/http, which has not seen the failure, would end the reply as if it were whole.
	}
	return err
}

func (d *downstream) flush() error {
	if d.bare != nil {
		return nil
	}
	return http.NewResponseController(d.w).Flush()
}

// keepDeadline is extendDeadline for every chunk. Moving a deadline costs a timer, so it has time to spare and moves seldom.
func (d *downstream) keepDeadline(now time.Time) {
	if now.Sub(d.movedAt) > d.idleTimeout/8 {
		d.extendDeadline(now)
	}
}

func (d *downstream) extendDeadline(now time.Time) {
	if idle := d.idleTimeout; idle > 0 {
		d.movedAt = now
		_ = http.NewResponseController(d.w).SetWriteDeadline(now.Add(idle + idle/4 + time.Second))
	}
}
