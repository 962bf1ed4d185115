package proxy

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"strings"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/stoker-llm/stoker/internal/engine/upstream"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/proxy/migrate"
)

const (
	traceParentHeader = "Traceparent"
	traceStateHeader  = "Tracestate"

	workerKey    = "stoker.worker"
	predictedKey = "stoker.predicted_tokens"
)

// Tracing says what is recorded of each request.
type Tracing struct {
	// Tracer makes a span for each request and each attempt. If it is nil, a client's trace headers pass through.
	Tracer trace.Tracer
	// AccessLog asks for a log line for each request.
	AccessLog bool
}

// span is a request's identity in logs and traces.
type span struct {
	id string
	// unusedID says that the router made the id and that no engine has seen it.
	unusedID bool
	// The spans are nil when tracing is off.
	serverSpan, attemptSpan trace.Span
	attemptsTraced          int
}

// operations holds the GenAI conventions' name for each API that has one.
var operations = map[prompt.API]string{
	prompt.Chat: "chat", prompt.Responses: "chat", prompt.Messages: "chat", prompt.Completion: "text_completion", prompt.Embeddings: "embeddings",
}

func (x *exchange) beginSpan() {
	x.identify()
	if x.Tracer != nil {
		parent := propagation.TraceContext{}.Extract(context.Background(), propagation.HeaderCarrier(x.r.Header))
		_, x.serverSpan = x.Tracer.Start(parent, x.pattern, trace.WithSpanKind(trace.SpanKindServer), trace.WithTimestamp(x.arrived))
	}
}

func (x *exchange) endSpan(r *Report) {
	if x.AccessLog {
		x.logAccess(r)
	}
	if x.serverSpan == nil || !x.serverSpan.IsRecording() {
		return
	}
	x.serverSpan.SetAttributes(x.serverAttributes(r)...)
	if !r.FirstToken.IsZero() {
		x.serverSpan.AddEvent("first token", trace.WithTimestamp(r.FirstToken))
	}
	if r.Status >= http.StatusInternalServerError {
		markFailed(x.serverSpan, strconv.Itoa(r.Status), "")
	}
	x.serverSpan.End()
}

func (x *exchange) serverAttributes(r *Report) []attribute.KeyValue {
	scheme := "http"
	if x.r.TLS != nil {
		scheme = "https"
	}
	client, _, _ := net.SplitHostPort(x.r.RemoteAddr)
	attrs := append(make([]attribute.KeyValue, 0, 20),
		attribute.String("http.request.method", x.r.Method), attribute.String("http.route", x.routePath()), attribute.Int("http.response.status_code", r.Status),
		attribute.String("url.scheme", scheme), attribute.String("url.path", clip(x.r.URL.Path)), attribute.String("client.address", client),
		attribute.String("stoker.request_id", x.id))
	if operation := operations[x.api]; operation != "" {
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
	if !r.FirstToken.IsZero() {
		attrs = append(attrs, attribute.Float64("gen_ai.response.time_to_first_chunk", r.FirstToken.Sub(r.Arrived).Seconds()))
	}
	for _, count := range r.counts() {
		if count.value >= 0 {
			attrs = append(attrs, attribute.Int(count.spanKey, count.value))
		}
	}
	return attrs
}

// routePath returns the endpoint's pattern less its method.
func (x *exchange) routePath() string {
	_, path, _ := strings.Cut(x.pattern, " ")
	return path
}

// beginAttempt runs once x.worker and x.reservation are set, and endAttempt when that worker is done with.
func (x *exchange) beginAttempt() {
	if x.serverSpan == nil {
		return
	}
	_, x.attemptSpan = x.Tracer.Start(trace.ContextWithSpan(context.Background(), x.serverSpan), x.pattern, trace.WithSpanKind(trace.SpanKindClient))
	if !x.attemptSpan.IsRecording() {
		return
	}
	attrs := append(make([]attribute.KeyValue, 0, 8),
		attribute.String("http.request.method", x.r.Method), attribute.String("url.template", x.routePath()), attribute.String(workerKey, x.worker.ID),
		attribute.Int("stoker.rank", int(x.reservation.Rank)), attribute.Int(predictedKey, x.reservation.PredictedTokens))
	if engine, err := url.Parse(x.worker.URL); err == nil {
		attrs = append(attrs, attribute.String("server.address", clip(engine.Hostname())))
		if port, err := strconv.Atoi(engine.Port()); err == nil {
			attrs = append(attrs, attribute.Int("server.port", port))
		}
	}
	if x.attemptsTraced > 0 {
		attrs = append(attrs, attribute.Int("http.request.resend_count", x.attemptsTraced))
	}
	x.attemptsTraced++
	x.attemptSpan.SetAttributes(attrs...)
}

func (x *exchange) endAttempt(err error) {
	if x.attemptSpan == nil || !x.attemptSpan.IsRecording() {
		return
	}
	status := x.status
	if refused, ok := errors.AsType[statusError](err); ok {
		status, err = int(refused), nil
	}
	switch {
	case err == nil || errors.Is(err, migrate.ErrEnded) || errors.Is(err, migrate.ErrAgain): // These two are no failures.
		x.attemptSpan.SetAttributes(attribute.Int("http.response.status_code", status))
		if status >= http.StatusBadRequest {
			markFailed(x.attemptSpan, strconv.Itoa(status), "")
		}
	case x.r.Context().Err() != nil: // The client has left, which is no fault of the worker.
	case errors.Is(err, upstream.ErrUnreachable):
		markFailed(x.attemptSpan, "unreachable", err.Error())
	default:
		markFailed(x.attemptSpan, "broken_reply", err.Error())
	}
	x.attemptSpan.End()
}

func markFailed(s trace.Span, kind, cause string) {
	s.SetAttributes(attribute.String("error.type", kind))
	s.SetStatus(codes.Error, clip(cause))
}

// appendTrace appends header lines for the engine.
func (x *exchange) appendTrace(header []byte) []byte {
	if x.attemptSpan != nil {
		parent := x.attemptSpan.SpanContext()
		header = appendLine(header, traceParentHeader, "00-"+parent.TraceID().String()+"-"+parent.SpanID().String()+"-"+parent.TraceFlags().String())
		if state := parent.TraceState(); state.Len() > 0 {
			header = appendLine(header, traceStateHeader, state.String())
		}
	}
	return x.appendEngineID(header)
}

// traceHeader reports whether a header is one that the router writes itself, to the engine and to the client.
func (x *exchange) traceHeader(name string) bool {
	return name == requestIDHeader || x.Tracer != nil && (name == traceParentHeader || name == traceStateHeader)
}
