package proxy

import (
	"errors"
	"math"
	"time"

	"github.com/stoker-llm/stoker/internal/proxy/dialect"
	"github.com/stoker-llm/stoker/internal/proxy/migrate"
)

// What the client has not been sent can be written afresh by another engine. So a relay withholds the
// events that only open or close something until output follows, and tool calls until the reply ends.
const (
	// maxWithheld bounds the bytes of those events: about 16,000 tokens of a call.
	maxWithheld = 4 << 20
	// longestLull bounds the wait of events that have no output.
	longestLull = 10 * time.Second
	// keepAliveInterval is the longest that a client hears nothing while events are withheld.
	keepAliveInterval = 5 * time.Second
)

var errHandedOver = errors.New("the worker is leaving, and the stream could not have moved later")

// withheld is the events that a relay has read, and not yet sent.
type withheld struct {
	counted
	// since is when the first of them came, and aliveAt when the client last heard anything.
	since, aliveAt time.Time
	// calls says that tool calls are withheld. That is decided when the first begins.
	calls, decided bool
	// handsOver says that the relay gives up its engine, rather than send them.
	handsOver bool
}

func (w *withheld) any() bool { return w.buffer != nil }

// fits makes room for more bytes, and reports whether there was any.
func (w *withheld) fits(more int) bool {
	size := len(w.data) + more
	return size <= maxWithheld && w.grow(size)
}

// withholds reports whether an event, and all that are withheld before it, must wait for a later one.
func (r *relay) withholds(e *dialect.Event, failure *attemptError) bool {
	transcript, w := r.body.transcript, &r.withheld
	switch {
	case failure != nil: // Only what Stitch wrote in answer to it can be due.
		return !errors.Is(failure.cause, migrate.ErrEnded) && !transcript.Fluent()
	case e.Last || e.Unread || e.Failure != 0 || r.body.buffer == nil || r.request.Pin != "":
		return false
	case r.out.sent != someEvents && !e.Shows() && (r.proxy.Dispatcher.Limits().MaxRetries > 0 || r.inTurn != nil) && (transcript == nil || !transcript.Calling()):
		return true
	case transcript == nil:
		return false
	case transcript.Calling() && !w.decided: // With one worker, it would be a delay for nothing.
		w.decided, w.calls = true, r.proxy.HoldToolCalls > 0 && r.proxy.Fleet.Catalog.Replicated(r.request.Model)
	}
	return transcript.Withholds(w.calls)
}

// noteSent says that every event so far goes to the client.
func (r *relay) noteSent() {
	first, transcript := r.out.sent != someEvents, r.body.transcript
	r.out.sent = someEvents
	if transcript != nil {
		transcript.Sent()
	}
	// Bodies that are kept for migration must leave room for new requests.
	if first && (transcript == nil || r.proxy.bodyBytes.Load() > r.proxy.MaxBodyMemory/2) {
		r.body.drop()
	}
	r.reader.Skims = r.body.transcript == nil || r.body.transcript.Barred()
}

// deliver writes the events that are due, and withholds the rest if there is room.
func (r *relay) deliver(now time.Time, s sifted) error {
	w, rest := &r.withheld, s.events[s.due:]
	if err := r.write(now, s.releases, s.events[:s.due]); err != nil || len(rest) == 0 {
		return err
	}
	if !w.any() {
		w.counted, w.since, w.aliveAt = counted{buffer: newBuffer(0), proxy: r.proxy}, now, now
	}
	if w.fits(len(rest)) {
		w.data = append(w.data, rest...)
		return nil
	}
	r.noteSent()
	return r.write(now, true, rest)
}

// write sends events, after those that are withheld if release is set.
func (r *relay) write(now time.Time, release bool, events []byte) error {
	r.out.keepDeadline(now)
	if w := &r.withheld; release && w.any() {
		defer w.drop()
		if err := r.out.write(w.data); err != nil {
			return err
		}
	}
	return r.out.write(events)
}

// holdLimit returns how long the withheld events may wait, and whether they are tool calls.
func (r *relay) holdLimit() (limit time.Duration, calling bool) {
	switch {
	case r.withheld.calls && r.body.transcript != nil && r.body.transcript.Calling():
		return r.proxy.HoldToolCalls, true
	case r.inTurn.waiting() && !r.inTurn.hidden: // That wait has its own bound.
		return math.MaxInt64, false
	}
	return longestLull, false
}

// nextTending returns when tend is next needed, or the zero time if nothing is withheld.
func (r *relay) nextTending() time.Time {
	w := &r.withheld
	if !w.any() {
		return time.Time{}
	}
	limit, _ := r.holdLimit()
	return w.since.Add(min(limit, w.aliveAt.Sub(w.since)+keepAliveInterval))
}

// tend sends the withheld events once they have waited too long, and until then keeps
// the connection alive. It returns when it is next needed, or the zero time.
func (r *relay) tend(h *hold, now time.Time) (next time.Time) {
	w := &r.withheld
	limit, calling := r.holdLimit()
	var err error
	switch {
	case now.Sub(w.since) >= limit && calling && r.shouldHandOver(): // It is the stream's last chance to move.
		w.handsOver = true
		h.SetDeadline(now)
		return time.Time{}
	case now.Sub(w.since) >= limit:
		r.noteSent()
		err = r.write(now, true, nil)
	case now.Sub(w.aliveAt) >= keepAliveInterval:
		w.aliveAt, err = now, r.write(now, false, []byte(dialect.KeepAlive))
	default:
		return r.nextTending()
	}
	if err != nil || r.out.flush() != nil || !w.any() { // After a failed write the request's context ends.
		return time.Time{}
	}
	return r.tend(h, now)
}

// await reads more of the reply. While that blocks, a timer tends the withheld events.
func (r *relay) await(h *hold) error {
	var next time.Time
	if r.withheld.any() {
		next = r.tend(h, time.Now())
	}
	h.SetMovable(r.movable())
	if r.withheld.handsOver {
		return errHandedOver
	} else if next.IsZero() {
		return h.fill(h.Reply)
	}
	read, done := make(chan struct{}), make(chan struct{})
	timer := time.AfterFunc(time.Until(next), func() {
		defer close(done)
		for next := r.tend(h, time.Now()); !next.IsZero(); next = r.tend(h, time.Now()) {
			select {
			case <-read:
				return
			case <-time.After(time.Until(next)):
			}
		}
		h.SetMovable(r.movable())
	})
	err := h.fill(h.Reply)
	if !timer.Stop() {
		close(read)
		<-done
	}
	if r.withheld.handsOver {
		return errHandedOver
	}
	return err
}
