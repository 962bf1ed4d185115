package proxy

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/engine/upstream"
	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/proxy/migrate"
	"github.com/stoker-llm/stoker/internal/route"
)

const (
	traceParentHeader = "Traceparent"
	traceStateHeader  = "Tracestate"

	workerKey    = "stoker.worker"
	predictedKey = "stoker.predicted_tokens"
	fetchedKey   = "stoker.fetched_tokens"
)

// Tracing says what is recorded of each request.
type Tracing struct {
	// Tracer makes a span for each request and each attempt. If it is nil, a client's trace headers pass through.
	Tracer trace.Tracer
	// AccessLog asks for a log line for each request.
	AccessLog bool
}

// A requestTrace is a request's identity in logs and traces.
type requestTrace struct {
	tracer   trace.Tracer
	endpoint *endpoint
	id       string
	// unusedID says that the router made the id and that no engine has seen it.
	unusedID bool
	// serverSpan is nil when tracing is off.
	serverSpan trace.Span
	attempts   int
}

// operations holds the GenAI conventions' name for each API that has one.
var operations = map[prompt.API]string{
	prompt.Chat: "chat", prompt.Responses: "chat", prompt.Messages: "chat", prompt.Completion: "text_completion", prompt.Embeddings: "embeddings",
	prompt.ChatBatch: "chat", prompt.Generate: "text_completion", prompt.TokenGenerate: "text_completion",
}

func (t *requestTrace) begin(tracer trace.Tracer, e *endpoint, w http.ResponseWriter, r *http.Request, arrived time.Time) {
	t.tracer, t.endpoint = tracer, e
	t.identify(w, r)
	if tracer != nil {
		parent := propagation.TraceContext{}.Extract(context.Background(), propagation.HeaderCarrier(r.Header))
		_, t.serverSpan = tracer.Start(parent, e.pattern, trace.WithSpanKind(trace.SpanKindServer), trace.WithTimestamp(arrived))
	}
}

// traceID returns "" when tracing is off.
func (t *requestTrace) traceID() string {
	if t.serverSpan == nil {
		return ""
	}
	return t.serverSpan.SpanContext().TraceID().String()
}

func (t *requestTrace) end(request *http.Request, r *dispatch.Report) {
	if t.serverSpan == nil || !t.serverSpan.IsRecording() {
		return
	}
	t.serverSpan.SetAttributes(t.serverAttributes(request, r)...)
	if !r.FirstToken.IsZero() {
		t.serverSpan.AddEvent("first token", trace.WithTimestamp(r.FirstToken))
	}
	if r.Status >= http.StatusInternalServerError {
		markFailed(t.serverSpan, strconv.Itoa(r.Status), "")
	}
	t.serverSpan.End()
}

func (t *requestTrace) serverAttributes(request *http.Request, r *dispatch.Report) []attribute.KeyValue {
	scheme := "http"
	if request.TLS != nil {
		scheme = "https"
	}
	client, _, _ := net.SplitHostPort(request.RemoteAddr)
	attrs := append(make([]attribute.KeyValue, 0, 20),
		attribute.String("http.request.method", request.Method), attribute.String("http.route", t.endpoint.path()), attribute.Int("http.response.status_code", r.Status),
		attribute.String("url.scheme", scheme), attribute.String("url.path", clip(request.URL.Path)), attribute.String("client.address", client),
		attribute.String("stoker.request_id", t.id))
	if operation := operations[t.endpoint.api]; operation != "" {
		attrs = append(attrs, attribute.String("gen_ai.operation.name", operation))
	}
	if req := r.Request; req != nil && req.Model != "" {
		attrs = append(attrs, attribute.String("gen_ai.request.model", clip(req.Model)), attribute.Bool("gen_ai.request.stream", req.Stream))
		if req.MaxTokens > 0 {
			attrs = append(attrs, attribute.Int("gen_ai.request.max_tokens", req.MaxTokens))
		}
	}
	if r.Worker != "" {
		attrs = append(attrs, attribute.String(workerKey, r.Worker), attribute.Float64("stoker.queue_wait", r.Placed.Sub(r.Arrived).Seconds()))
	}
	if r.PrefillWorker != "" {
		attrs = append(attrs, attribute.String("stoker.prefill_worker", r.PrefillWorker))
	}
	if !r.FirstToken.IsZero() {
		attrs = append(attrs, attribute.Float64("gen_ai.response.time_to_first_chunk", r.FirstToken.Sub(r.Arrived).Seconds()))
	}
	for _, count := range counts(r) {
		if count.value >= 0 {
			attrs = append(attrs, attribute.Int(count.spanKey, count.value))
		}
	}
	return attrs
}

// The values of stoker.half.
const whole, prefillHalf, decodeHalf = "", "prefill", "decode"

// beginAttempt runs before a worker is sent the request, and endSpan when that worker is done with. The span is nil when tracing is off.
func (t *requestTrace) beginAttempt(request *http.Request, worker *fleet.Worker, reservation *route.Reservation, half string) trace.Span {
	if t.serverSpan == nil {
		return nil
	}
	_, span := t.tracer.Start(trace.ContextWithSpan(context.Background(), t.serverSpan), t.endpoint.pattern, trace.WithSpanKind(trace.SpanKindClient))
	if !span.IsRecording() {
		return span
	}
	attrs := append(make([]attribute.KeyValue, 0, 8),
		attribute.String("http.request.method", request.Method), attribute.String("url.template", t.endpoint.path()), attribute.String(workerKey, worker.ID),
		attribute.Int("stoker.rank", int(reservation.Rank)), attribute.Int(predictedKey, reservation.ExpectedTokens()))
	if engine, err := url.Parse(worker.URL()); err == nil {
		attrs = append(attrs, attribute.String("server.address", clip(engine.Hostname())))
		if port, err := strconv.Atoi(engine.Port()); err == nil {
			attrs = append(attrs, attribute.Int("server.port", port))
		}
	}
	if reservation.FetchedTokens > 0 {
		attrs = append(attrs, attribute.Int(fetchedKey, reservation.FetchedTokens), attribute.String("stoker.fetched_from", reservation.FetchedFrom))
	}
	if t.attempts > 1 {
		attrs = append(attrs, attribute.Int("http.request.resend_count", t.attempts-1))
	}
	if half != whole {
		attrs = append(attrs, attribute.String("stoker.half", half))
	}
	if half == decodeHalf {
		attrs = append(attrs, attribute.Int("stoker.transfer_tokens", reservation.TransferTokens))
	}
	span.SetAttributes(attrs...)
	return span
}

func endSpan(ctx context.Context, span trace.Span, status int, err error) {
	if span == nil || !span.IsRecording() {
		return
	}
	if refused, ok := errors.AsType[statusError](err); ok {
		status, err = int(refused), nil
	}
	switch {
	case err == nil || errors.Is(err, migrate.ErrAgain): // That is no failure.
		span.SetAttributes(attribute.Int("http.response.status_code", status))
		if status >= http.StatusBadRequest {
			markFailed(span, strconv.Itoa(status), "")
		}
	case errors.Is(context.Cause(ctx), errStuck):
		markFailed(span, "unpaired", errStuck.Error())
	case ctx.Err() != nil: // The client has left or the other half has failed, which is no fault of the worker.
	case errors.Is(err, upstream.ErrUnreachable):
		markFailed(span, "unreachable", err.Error())
	default:
		markFailed(span, "broken_reply", err.Error())
	}
	span.End()
}

func markFailed(s trace.Span, kind, cause string) {
	s.SetAttributes(attribute.String("error.type", kind))
	s.SetStatus(codes.Error, clip(cause))
}

// appendTraceHeader appends the header lines that name a span, which may be nil, to its engine.
func appendTraceHeader(header []byte, span trace.Span) []byte {
	if span != nil {
		parent := span.SpanContext()
		header = appendLine(header, traceParentHeader, "00-"+parent.TraceID().String()+"-"+parent.SpanID().String()+"-"+parent.TraceFlags().String())
		if state := parent.TraceState(); state.Len() > 0 {
			header = appendLine(header, traceStateHeader, state.String())
		}
	}
	return header
}

// writes reports whether a header is one that the router writes itself, to the engine and to the client.
func (t *requestTrace) writes(name string) bool {
	return name == requestIDHeader || t.tracer != nil && (name == traceParentHeader || name == traceStateHeader)
}
