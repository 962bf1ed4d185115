package proxy

import (
	"context"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/engine/upstream"
	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/proxy/migrate"
	"github.com/stoker-llm/stoker/internal/route"
)

// A leg is an attempt's request to one worker. A split attempt has two.
type leg struct {
	worker      *fleet.Worker
	reservation *route.Reservation
	target      string
	// id names the attempt to the engine. Span is nil when tracing is off.
	id   string
	span trace.Span
	// guarded says that the worker has a role, and so must not get the client's own transfer fields or headers.
	guarded bool
	movable bool // As in upstream.Request.
	// answeredAt is when the head of a prefiller's reply came.
	answeredAt time.Time
}

func hasRole(w *fleet.Worker) bool { return w.Pairing().Role != gauge.NoRole }

// send sends the worker the request, or its sequel if that is not nil. Of a split attempt, it begins the prefill half first.
func (r *relay) send(sequel *migrate.Sequel) (*upstream.Reply, *attemptError) {
	l, ctx, body, half := &r.leg, r.r.Context(), r.body.buffer.data, whole
	l.target, l.guarded = r.r.URL.RequestURI(), r.pair != nil || hasRole(r.worker)
	if sequel != nil {
		body, r.reader.API = sequel.Body(r.worker.Kind(), l.guarded), sequel.API
		if sequel.API != r.endpoint.api {
			l.target = pathOf(sequel.API)
		}
	}
	r.hidesUsage = sequel == nil && r.body.sampled && r.worker.Kind().Traits().UsageChunk
	var parsed *prompt.Request
	var fields []prompt.Field
	if r.hidesUsage || l.guarded && !r.body.verbatim {
		var err error
		switch parsed, err = prompt.Parse(r.reader.API, body); {
		case err != nil && r.pair != nil:
			return nil, &attemptError{cause: err, unpaired: true}
		case err != nil: // Only a route that needs no body lets such a one come so far.
			body = nil
		case l.guarded && sequel == nil:
			fields = parsed.Disarming()
		}
	}
	if r.hidesUsage {
		fields = append(fields, parsed.AskingForUsage())
	}
	if r.pair != nil {
		more, e := r.split(parsed, l.target)
		if e != nil {
			return nil, e
		}
		ctx, fields, half = r.pair.ctx, append(fields, more...), decodeHalf
	} else {
		l.id = r.trace.engineID()
	}
	if fields != nil {
		changed := r.proxy.edited(parsed, fields...)
		defer changed.drop()
		body = changed.data
	}
	l.span, l.movable = r.trace.beginAttempt(r.r, r.worker, r.reservation, half), r.movable()
	reply, err := r.post(ctx, l, body)
	if err != nil {
		return nil, &attemptError{cause: err}
	}
	return reply, nil
}

// post sends a leg's request, and waits for the head of its reply.
func (r *relay) post(ctx context.Context, l *leg, body []byte) (*upstream.Reply, error) {
	buffer := newBuffer(0)
	defer buffer.free()
	rank := l.reservation.Rank
	return l.worker.Send(ctx, func(authorization string) upstream.Request {
		header := r.proxy.appendRequestHeader(buffer.data, r.r.Header, r.trace, authorization, l.worker.HeaderRank(rank), l.guarded)
		return upstream.Request{
			Method: r.r.Method, Target: l.target, Header: appendLine(appendTraceHeader(header, l.span), requestIDHeader, l.id), Body: body,
			Rank: rank, Movable: l.movable, StaysUntil: r.attempt.StaysUntil, Once: r.pair != nil,
		}
	})
}

// edited returns a copy of a request's body with these fields set. It counts against MaxBodyMemory, but is never refused.
func (p *Proxy) edited(parsed *prompt.Request, fields ...prompt.Field) *counted {
	c := &counted{buffer: edited(parsed, fields...), proxy: p}
	c.bytes = int64(len(c.data))
	p.bodyBytes.Add(c.bytes)
	return c
}
