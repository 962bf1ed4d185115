package proxy

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"net/http"
	"strconv"
	"time"

	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/fleet/catalog"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/route"
)

// statusHungUp is the status that metrics give a request whose client left. It is never sent.
const statusHungUp = 499

// noWorkerRetry is the Retry-After of a request that finds no worker: about the time in which one that is back is noticed.
const noWorkerRetry = 2 * time.Second

// A failure is an error of the router's own. Its message is safe to show a client.
type failure struct {
	status     int
	code       string
	message    string
	retryAfter time.Duration
	// cause, unless it is empty, is what the Report has in place of a code that stands for several.
	cause string
	// final tells the official clients not to try again.
	final bool
	// engineEvent, if set, is the engine's own error event, which ends a stream in place of ours.
	engineEvent []byte
}

func (f *failure) Error() string { return f.message }

func fail(status int, code, format string, args ...any) *failure {
	return &failure{status: status, code: code, message: fmt.Sprintf(format, args...)}
}

var errHungUp = fail(statusHungUp, "client_closed_request", "the client hung up")

var errPoison = &failure{
	status: http.StatusUnprocessableEntity, code: "request_kills_engines", final: true,
	message: "every engine that got this request has died or hung, so the router sends it to no other; do not send it again unchanged",
}

// routingFailure says why a request found no worker.
func routingFailure(err error, req *route.Request) *failure {
	if full, ok := errors.AsType[*route.QueueFullError](err); ok {
		f := fail(http.StatusTooManyRequests, "queue_full", "every worker is busy and the router's queue is full (--max-queue)")
		if full.Overloaded {
			f.cause = dispatch.RefusedOverloaded
			f.message = "the fleet is overloaded, and the request would not be served in time (--slo-ttft)"
		}
		f.retryAfter = max(full.RetryAfter, time.Second)
		return f
	}
	switch {
	case errors.Is(err, catalog.ErrNoModel):
		return fail(http.StatusBadRequest, "model_required", "%v", err)
	case errors.Is(err, route.ErrUnknownModel):
		return fail(http.StatusNotFound, "model_not_found", "the model %.200q does not exist; GET /v1/models lists those that do", req.Model)
	case errors.Is(err, route.ErrUnknownPin):
		return fail(http.StatusBadRequest, "unknown_worker", "%s names %.200q, which is not a worker of this model", workerHeader, req.Pin)
	case errors.Is(err, route.ErrPinNotRoutable):
		return fail(http.StatusServiceUnavailable, "worker_unavailable", "worker %.200q cannot take the request now", req.Pin)
	case errors.Is(err, route.ErrNoWorker):
		f := fail(http.StatusServiceUnavailable, "no_worker", "no worker can take the request now")
		if absent, ok := errors.AsType[*catalog.AbsentError](err); ok {
			f.message = absent.Error()
		}
		f.retryAfter = noWorkerRetry
		return f
	case errors.Is(err, route.ErrTooLong):
		return fail(http.StatusBadRequest, "context_length_exceeded", "the prompt is longer than every worker's maximum context length")
	}
	return fail(http.StatusInternalServerError, "internal_error", "the request could not be routed: %v", err)
}

// A family is the maker of a route's API, which decides the shape of its errors.
type family uint8

const (
	openAI family = iota
	anthropic
)

func (f *failure) write(w http.ResponseWriter, d family) {
	w.Header().Set("Content-Type", "application/json")
	if f.retryAfter > 0 {
		w.Header().Set("Retry-After", strconv.Itoa(int(math.Ceil(f.retryAfter.Seconds()))))
	}
	if f.final {
		w.Header().Set("X-Should-Retry", "false")
	}
	w.WriteHeader(f.status)
	_, _ = w.Write(f.body(d)) // A client that has left needs no error.
}

func (f *failure) body(d family) []byte {
	if d == anthropic {
		return marshal(object{"type": "error", "error": object{"type": f.kind(d), "message": f.message}})
	}
	return marshal(object{"error": f.detail()})
}

func (f *failure) detail() object {
	return object{"message": f.message, "type": f.kind(openAI), "param": nil, "code": f.code}
}

// event ends a stream that has already begun. Sequence is its number in a Responses stream, or 0 if that is unknown.
func (f *failure) event(api prompt.API, sequence int) []byte {
	switch {
	case f.engineEvent == nil:
	case api == prompt.Messages || api == prompt.Responses:
		return f.engineEvent
	default:
		return append(f.engineEvent, "data: [DONE]\n\n"...)
	}
	switch api {
	case prompt.Messages:
		return fmt.Appendf(nil, "event: error\ndata: %s\n\n", f.body(anthropic))
	case prompt.Responses:
		// The API documents the flat fields; the official clients raise on the nested ones.
		data := object{"type": "error", "code": f.code, "message": f.message, "param": nil, "error": f.detail()}
		if sequence > 0 {
			data["sequence_number"] = sequence
		}
		return fmt.Appendf(nil, "event: error\ndata: %s\n\n", marshal(data))
	}
	return fmt.Appendf(nil, "data: %s\n\ndata: [DONE]\n\n", f.body(openAI))
}

func (f *failure) kind(d family) string {
	switch {
	case f.status == http.StatusUnauthorized:
		return "authentication_error"
	case f.status == http.StatusForbidden:
		return "permission_error"
	case f.status == http.StatusTooManyRequests:
		return "rate_limit_error"
	case f.status == http.StatusNotFound && d == anthropic:
		return "not_found_error"
	case f.status == http.StatusRequestEntityTooLarge && d == anthropic:
		return "request_too_large"
	case f.status < http.StatusInternalServerError:
		return "invalid_request_error"
	case d == anthropic:
		return "api_error"
	}
	return "server_error"
}

type object = map[string]any

func marshal(v object) []byte {
	data, _ := json.Marshal(v) // Callers pass only strings, numbers, nil and valid JSON.
	return data
}
