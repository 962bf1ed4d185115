package proxy

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"slices"
	"sync/atomic"
	"time"

	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/proxy/dialect"
	"github.com/stoker-llm/stoker/internal/util/pause"
)

// A split attempt has two halves. The relay carries the decoder's as it carries any request, and a
// pair adds the prefiller's, in one of two flows: inturn.go for vLLM, and atonce.go for SGLang.

// maxPrefillReply bounds a prefiller's reply, which may have the log probabilities of a long prompt.
const maxPrefillReply = 64 << 20

// A pair is what a relay needs for a split attempt.
type pair struct {
	flow
	prefiller *fleet.Worker
	// ctx ends the requests of both halves.
	ctx    context.Context
	cancel context.CancelCauseFunc
	detach func() bool // Parts ctx from the client's.
	// leftAt is when the client left, if the halves were kept for a moment after that.
	leftAt atomic.Pointer[time.Time]
	// arrived says that the decoder has shown that it has the prompt. From then on, the prefiller does not matter.
	arrived atomic.Bool
}

// A flow is an engine's way of splitting a request. Its methods are called in this order, and one at a time.
type flow interface {
	// begin sends the prefiller its half, and returns the fields that make the request the decoder's.
	begin(request *prompt.Request, prefill *leg) ([]prompt.Field, *attemptError)
	// mend corrects the decoder's reply, or one event's data, by what only the prefiller knows.
	// It must not wait after the first token, when it may run on a goroutine that other streams share.
	mend(data string) (string, *attemptError)
	// end leaves nothing behind on either engine. Given the relay's failure or nil, it says whose that was.
	end(e *attemptError) *attemptError
}

func (r *relay) newPair() *pair {
	p := &pair{prefiller: r.attempt.Prefill.Worker.(*fleet.Worker)}
	p.ctx, p.cancel = context.WithCancelCause(context.WithoutCancel(r.r.Context()))
	if r.reservation.AtOnce {
		p.flow = &atOnce{relay: r}
	} else {
		r.inTurn = &inTurn{relay: r}
		p.flow = r.inTurn
	}
	p.detach = context.AfterFunc(r.r.Context(), func() {
		if r.inTurn != nil && !p.arrived.Load() {
			p.leftAt.Store(new(time.Now()))
			pause.For(p.ctx, linger)
		}
		p.cancel(nil)
	})
	return p
}

func (p *pair) close() {
	p.detach()
	p.cancel(nil)
}

// split begins the prefill half, and returns the fields that the decoder's body needs.
func (r *relay) split(request *prompt.Request, target string) ([]prompt.Field, *attemptError) {
	return r.pair.begin(request, &leg{
		worker: r.pair.prefiller, reservation: r.attempt.Prefill.Reservation, target: target, guarded: true, movable: r.attempt.PrefillMovable(),
	})
}

// unstreamed asks a prefiller for one document, whatever the client asked for.
var unstreamed = []prompt.Field{{Name: "stream", Value: "false"}, {Name: "stream_options"}}

// prefill sends the prefill half, frees its body, and reads the answer, which may take so long after its head.
// The caller drops the answer. Prefill touches nothing that the relay changes, so it may run beside it.
func (r *relay) prefill(l *leg, body *counted, patience time.Duration) (h *hold, e *attemptError) {
	defer func() {
		if e == nil {
			endSpan(r.pair.ctx, l.span, http.StatusOK, nil)
		} else {
			e.prefiller = true
			endSpan(r.pair.ctx, l.span, e.status, e.cause)
		}
	}()
	reply, err := r.post(r.pair.ctx, l, body.data)
	body.drop()
	if err != nil {
		return nil, &attemptError{cause: err}
	}
	h = r.proxy.newHold(reply)
	l.answeredAt = time.Now()
	h.SetDeadline(l.answeredAt.Add(patience))
	limit := maxPrefillReply
	if h.Status != http.StatusOK {
		limit = smallReply
	}
	if err := h.readAll(limit); err != nil {
		h.drop()
		return nil, &attemptError{cause: err}
	}
	unmask(h)
	switch text := view(h.data); {
	case h.Status != http.StatusOK:
		e = &attemptError{cause: statusError(h.Status), status: h.Status}
	case len(text) <= smallReply && dialect.IsError(text):
		e = &attemptError{cause: errErrorBody, status: dialect.ErrorStatus(text)}
	case dialect.IsAborted(text):
		e = &attemptError{cause: errAborted, status: http.StatusBadGateway}
	default:
		return h, nil
	}
	if h.whole && h.Status != http.StatusOK {
		e.refusal = h
	} else {
		h.drop()
	}
	return nil, e
}

// notePair is called when a stream has brought something.
func (r *relay) notePair() {
	if r.reader.generating || r.tore {
		r.pair.arrived.Store(true)
	}
	// Only a Responses stream begins before the transfer has ended.
	if r.pair.arrived.Load() || r.reader.heard && r.reader.API != prompt.Responses {
		r.inTurn.endWatch()
	}
}

// usageOf reads the usage of a prefiller's answer.
func usageOf(api prompt.API, h *hold) dialect.Usage {
	return dialect.FindUsage(api, view(h.data))
}

// mendEvents returns whole events as the client is to have them, in the same memory unless one has changed.
func (p *pair) mendEvents(events []byte) ([]byte, *attemptError) {
	var mended []byte
	for rest := events; len(rest) > 0; {
		event, data := dialect.FirstEvent(rest)
		changed, e := p.mend(data)
		switch {
		case e != nil:
			return nil, e
		case changed != data:
			if mended == nil {
				mended = slices.Clone(events[:len(events)-len(rest)])
			}
			mended = dialect.AppendWithData(mended, event, data, changed)
		case mended != nil:
			mended = append(mended, event...)
		}
		rest = rest[len(event):]
	}
	if mended == nil {
		return events, nil
	}
	return mended, nil
}

// mendDocument corrects an unstreamed reply that is an answer.
func (p *pair) mendDocument(h *hold) *attemptError {
	text := view(h.data)
	if !h.whole { // It passes as it comes.
		text = ""
	}
	changed, e := p.mend(text)
	if e != nil {
		return e
	}
	if changed != text {
		if !h.grow(len(changed)) {
			return &attemptError{cause: errNoRoom}
		}
		h.data = append(h.data[:0], changed...)
	}
	p.arrived.Store(true)
	return nil
}

var errNoRoom = errors.New("the router has no room to put the halves of the reply together")

// answered reports whether an engine said that it had failed, as opposed to breaking off or being given up.
func (e *attemptError) answered() bool { return e.status != 0 || errors.Is(e.cause, errAborted) }

// errored reports whether an engine's answer was an error of its own, as that to a failed transfer is.
func (e *attemptError) errored() bool {
	return e.answered() && cmp.Or(e.status, http.StatusBadGateway) >= http.StatusInternalServerError
}

// stuckInterval is how often the router asks again whether a pair that is late is stuck.
const stuckInterval = time.Second

var errStuck = errors.New("the decoder did not get the prefiller's blocks in time")

// watch closes both halves as soon as they are stuck, which it first asks after the wait.
func (p *pair) watch(wait time.Duration, stuck func(now time.Time) bool) (stop func()) {
	ctx, cancel := context.WithCancel(p.ctx)
	timer := time.AfterFunc(wait, func() {
		for !stuck(time.Now()) && pause.For(ctx, stuckInterval) {
		}
		if ctx.Err() == nil {
			p.cancel(errStuck)
		}
	})
	return func() { timer.Stop(); cancel() }
}
