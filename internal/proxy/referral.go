package proxy

import (
	"context"
	"errors"
	"net/http"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/prompt"
)

const defaultMaxReferred = 65536

// droppedHeader is where llm-d's clients look for the reason of a refusal.
const droppedHeader = "X-Llm-D-Request-Dropped-Reason"

// droppedReasons has llm-d's words for the codes of our refusals.
var droppedReasons = map[string]string{
	"queue_full": "rejected-saturated", "router_full": "rejected-saturated", "shutting_down": "rejected-shutting-down",
	"no_worker": "rejected-no-endpoints", "worker_unavailable": "rejected-no-endpoints",
}

// refer is accept and forward, for a request that a gateway carries.
func (x *exchange) refer() *failure {
	if err := x.gateway.Check(x.r.Context()); err != nil {
		return x.gatewayFailure(err)
	}
	if wantsWebSocket(x.r) { // Its body would never end.
		if x.r.URL.Path == "/v1/responses" {
			return errWebSocket
		}
		return fail(http.StatusBadRequest, "invalid_request", "a WebSocket cannot go through the endpoint picker")
	}
	var attempt *dispatch.Attempt
	var to netip.AddrPort
	var f *failure
	defer x.proxy.referred.Add(-1)
	if limit := x.proxy.MaxReferred; x.proxy.referred.Add(1) > int64(limit) {
		f = fail(http.StatusServiceUnavailable, "router_full", "the picker is at its limit of %d requests (--max-connections)", limit)
		f.retryAfter = time.Second
	} else if f = x.accept(); f == nil && asksForModels(x.r) && x.proxy.Rules.HasAliases() { // No engine knows them.
		return x.answerModels()
	} else if f == nil {
		attempt, to, f = x.place()
	}
	if f == nil {
		return x.follow(attempt, to)
	}
	if f.code == "no_worker" && asksForModels(x.r) && x.gateway.Subset() == nil && x.proxy.Fleet.Ready() {
		return x.answerModels() // The models are at zero, and clients must still find them to wake them.
	}
	if reason := droppedReasons[f.code]; reason != "" {
		x.gateway.Header().Set(droppedHeader, reason)
	}
	return f
}

// answerModels lists the models in an engine's place.
func (x *exchange) answerModels() *failure {
	body, f := x.proxy.listModels(x.r)
	if f == nil {
		x.out.status = http.StatusOK
		x.gateway.Header().Set("Content-Type", "application/json")
		x.gateway.WriteHeader(http.StatusOK)
		_, _ = x.gateway.Write(body)
	}
	return f
}

func (x *exchange) gatewayFailure(err error) *failure {
	if setting, ok := errors.AsType[SettingError](err); ok {
		return &failure{status: http.StatusInternalServerError, code: "gateway_misconfigured", message: string(setting), final: true}
	}
	return interrupted(x.r.Context())
}

// send gives the gateway its order.
func (x *exchange) send(r *relay, to netip.AddrPort) error {
	ctx := x.r.Context()
	order := &Order{Endpoints: append([]netip.AddrPort{to}, x.fallbacks(r)...), Header: http.Header{}, Body: x.body.buffer.data}
	r.guarded = hasRole(r.worker)
	for name := range x.r.Header {
		if x.proxy.keepsBack(name, "", r.guarded) {
			order.Header[name] = nil
		}
	}
	order.Header.Set(requestIDHeader, x.trace.engineID())
	if rank := r.worker.HeaderRank(r.reservation.Rank); rank >= 0 {
		order.Header.Set(engine.RankHeader, strconv.Itoa(rank))
	}
	r.span = x.trace.beginAttempt(x.r, r.worker, r.reservation, whole)
	if r.span != nil {
		propagation.TraceContext{}.Inject(trace.ContextWithSpan(context.Background(), r.span), propagation.HeaderCarrier(order.Header))
	}
	if r.guarded && !x.body.verbatim && (x.endpoint != &otherRoute || !strings.HasPrefix(x.r.Header.Get("Content-Type"), "multipart/")) {
		order.Body = prompt.Disarmed(order.Body)
	}
	if x.r.ContentLength > 0 && x.r.ContentLength != int64(len(order.Body)) {
		order.Header.Set("Content-Length", strconv.Itoa(len(order.Body)))
	}
	r.worker.AwaitHints(ctx)
	defer x.body.drop()
	r.movedAt = time.Now()
	return x.gateway.Send(ctx, order)
}
