package proxy

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/netip"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/engine/upstream"
	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/proxy/dialect"
	"github.com/stoker-llm/stoker/internal/util/pause"
)

// knockTimeout bounds the look at whether a worker's port is still open.
const knockTimeout = 250 * time.Millisecond

var errIdle = errors.New("the reply has stalled")

// A follower reads a reply that a gateway carries, and tells the attempt what a relay would. It changes nothing in it.
type follower struct {
	x *exchange
	*relay
	// held is an unstreamed reply so far, or the start of an event.
	held   hold
	events bool
	// done says that the attempt has ended, or that there is none.
	done bool

	// These are for the watchdog.
	engine     atomic.Pointer[fleet.Worker]
	heardAt    atomic.Int64 // In Unix milliseconds.
	generating atomic.Bool
}

// follow has the gateway deliver the request, and follows the reply to its end.
func (x *exchange) follow(attempt *dispatch.Attempt, to netip.AddrPort) (f *failure) {
	w := &follower{x: x, relay: x.newRelay(attempt), held: hold{counted: counted{buffer: newBuffer(0), proxy: x.proxy}}}
	defer w.held.counted.drop()
	ctx, stop := context.WithCancelCause(x.r.Context())
	defer stop(nil)
	err := x.send(w.relay, to)
	defer func(first *relay) { endSpan(x.r.Context(), first.span, x.out.status, nil) }(w.relay)
	w.engine.Store(w.worker)
	w.heardAt.Store(w.movedAt.UnixMilli())
	w.watch(ctx, stop)
	var head *Head
	if err == nil {
		head, err = x.gateway.Await(ctx)
	}
	if _, wrong := errors.AsType[SettingError](err); wrong && w.request.Stream { // The gateway has passed a head on unseen.
		x.out.sent = eventsHead
	}
	if err == nil {
		w.begin(head, to)
		err = x.gateway.Relay(ctx, w.see)
	}
	if err == nil {
		return nil
	}
	if errors.Is(context.Cause(ctx), errIdle) {
		err = errIdle
	}
	status := x.out.status
	if f = w.cut(err); w.done && f == errHungUp && status != 0 && (status != http.StatusOK || w.finished) {
		x.out.status = status // The client has had all that matters.
		return nil
	}
	return f
}

// watch stops a reply that has given tokens and then stalls, and any that is silent on a frozen engine. The router
// does not hold these connections, so the fleet's sweeps miss them. Nor are they cut to be moved, as they cannot be.
func (w *follower) watch(ctx context.Context, stop context.CancelCauseFunc) {
	idle := w.x.proxy.StreamIdleTimeout
	if idle <= 0 {
		return
	}
	go func() {
		for pause.For(ctx, idle/4) {
			if time.Since(time.UnixMilli(w.heardAt.Load())) >= idle && (w.generating.Load() || w.engine.Load().Frozen()) {
				stop(errIdle)
			}
		}
	}()
}

// begin takes the head of the reply.
func (w *follower) begin(head *Head, to netip.AddrPort) {
	x := w.x
	x.out.status, x.out.sent = head.Status, someBytes
	w.events = head.Status == http.StatusOK && strings.HasPrefix(head.Header.Get("Content-Type"), "text/event-stream")
	if w.events {
		x.out.sent = eventsHead
	}
	if head.Served.IsValid() && head.Served != to && !w.divert(head.Served) {
		return
	}
	w.nameWorkers()
	w.reader.Skims = true
	switch status := head.Status; {
	case status >= http.StatusBadGateway && w.closed(): // The gateway's own word for that.
		fault := dispatch.Unreachable
		if time.Since(w.movedAt) >= tiresome { // It was there to take the request.
			fault = dispatch.Broken
		}
		w.fail(fault, statusError(status))
	case x.endpoint == &otherRoute: // Nothing is known of what its answers mean.
	case status/100 != 2 && !w.final(status):
		w.fail(faultOf(status), statusError(status))
	}
}

// divert credits the worker that has really answered, and reports whether it is one of the fleet's.
func (w *follower) divert(served netip.AddrPort) bool {
	passedOver := w.worker
	go knock(passedOver) // The reply need not wait.
	attempt := w.x.call.Divert(time.Now(), w.proxy.workerAt(w.request.Model, served))
	w.done = attempt == nil
	if !w.done {
		w.relay = w.x.newRelay(attempt)
		w.engine.Store(w.worker)
	}
	w.x.call.Log().Info("the gateway sent a request to another endpoint", "worker", passedOver.ID, "endpoint", served.String())
	return !w.done
}

func (w *follower) closed() bool { return knock(w.worker) }

// knock reports whether a worker refuses connections, and if so takes it out of routing.
// A gateway does not say whether it was the client or the engine that left, so this is the only proof.
func knock(worker *fleet.Worker) (closed bool) {
	ctx, cancel := context.WithTimeout(context.Background(), knockTimeout)
	defer cancel()
	err := worker.Conns.Reach(ctx)
	if closed = errors.Is(err, upstream.ErrUnreachable) && ctx.Err() == nil && !errors.Is(err, os.ErrDeadlineExceeded); closed {
		worker.Unreachable(time.Now(), err)
	}
	return closed
}

// see takes the next piece of the reply.
func (w *follower) see(piece []byte, last bool) {
	now := time.Now()
	var e *attemptError
	switch {
	case w.done:
		w.movedAt = now
	case w.events && w.x.endpoint != &otherRoute:
		e = w.seeEvents(now, piece, last)
	default:
		w.movedAt = now
		e = w.seeDocument(now, piece, last)
	}
	if len(piece) > 0 && w.events {
		w.out.torn = len(w.held.data) > 0 || dialect.WholeEvents(piece) < len(piece)
	}
	w.heardAt.Store(w.movedAt.UnixMilli())
	w.generating.Store(w.reader.generating)
	switch {
	case e != nil:
		fault, f := e.classify(context.Background(), w.worker.ID, 0)
		w.out.status = f.status
		w.fail(fault, e.cause)
	case !w.done && (last || w.finished && w.events):
		w.end(now)
	}
}

func (w *follower) seeEvents(now time.Time, piece []byte, last bool) (e *attemptError) {
	h, data := &w.held, piece
	if len(h.data) > 0 {
		if size := len(h.data) + len(piece); size <= maxHeldEvent && h.grow(size) {
			h.data = append(h.data, piece...)
			data = h.data
		} else {
			w.tore = true // The rest of the event will pass for a comment.
		}
	}
	n := dialect.WholeEvents(data)
	if last {
		n = len(data)
	}
	w.out.torn = false
	if n > 0 {
		_, e = w.observe(now, data[:n], true)
	}
	if rest := data[n:]; len(rest) <= maxHeldEvent && h.grow(len(rest)) {
		h.data = append(h.data[:0], rest...)
	} else {
		h.data, w.tore = h.data[:0], true
	}
	h.shrink()
	switch {
	case e != nil || !last:
		return e
	case w.owesEnd():
		return &attemptError{cause: io.ErrUnexpectedEOF}
	case !w.reader.heard && !w.tore:
		return &attemptError{cause: errNoAnswer, status: http.StatusBadGateway}
	}
	return nil
}

func (w *follower) seeDocument(now time.Time, piece []byte, last bool) *attemptError {
	h := &w.held
	if w.out.status != http.StatusOK || w.x.endpoint == &otherRoute {
		return nil
	}
	size := len(h.data) + len(piece)
	if !w.tore && size <= maxHeldReply && h.grow(size) {
		h.data, h.whole = append(h.data, piece...), last
		if !last {
			return nil
		}
		if e := w.failedDocument(h); e != nil {
			return e
		}
		w.reader.readDocument(h.data)
	} else {
		if !w.tore {
			w.reader.readDocument(append(h.data, piece[:min(len(piece), cap(h.data)-len(h.data))]...))
			h.data, w.tore = h.data[:0], true
			h.shrink()
		}
		w.reader.readTail(piece)
	}
	w.noteResponse()
	w.progress(now)
	return nil
}

// end finishes an attempt whose reply is whole.
func (w *follower) end(now time.Time) {
	if w.x.endpoint == &otherRoute {
		w.attempt.Finish(now, w.out.status == http.StatusOK)
	}
	w.finish()
	w.done = true
	if w.reader.failure != 0 {
		w.out.status = w.reader.failure
	}
}

// fail ends the attempt. No other follows.
func (w *follower) fail(fault dispatch.Fault, cause error) {
	if fault == dispatch.Broken && w.worker.Status().State == health.Draining { // Its end was announced.
		fault = dispatch.Drained
	}
	w.done = true
	status, _ := errors.AsType[statusError](cause)
	w.attempt.Fail(time.Now(), dispatch.Failure{Fault: fault, Cause: cause, Status: int(status), TextBytes: w.reader.chunks})
	if w.response != "" && !w.background {
		w.proxy.holders.forget(w.response)
	}
	if fault != dispatch.Hopeless && fault != dispatch.Abandoned {
		w.x.call.GiveUp()
	}
}

// cut judges a reply that has not come to its end. The worker is blamed only if it is known to have failed.
func (w *follower) cut(err error) *failure {
	fault, f := dispatch.Hopeless, w.x.gatewayFailure(err)
	switch {
	case errors.Is(err, errIdle):
		fault, f = (&attemptError{cause: os.ErrDeadlineExceeded}).classify(context.Background(), w.worker.ID, w.proxy.StreamIdleTimeout)
		if !w.worker.Frozen() { // A gateway stops reading an engine when its client does.
			fault = dispatch.Abandoned
		}
	case w.done || f != errHungUp:
	case w.closed():
		fault, f = (&attemptError{cause: err}).classify(context.Background(), w.worker.ID, 0)
	case time.Since(w.movedAt) >= tiresome:
		fault = dispatch.Abandoned
	}
	if !w.done {
		w.fail(fault, err)
	}
	return f
}
