package proxy

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"time"

	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/engine/upstream"
	"github.com/stoker-llm/stoker/internal/proxy/migrate"
)

// An attemptError is why a relay did not bring the whole reply.
type attemptError struct {
	cause   error
	refusal *refusal // Set if the engine answered with an error status, or aborted an unstreamed reply.
	event   []byte   // Set if it sent an error event.
}

// A refusal is an engine's error reply, read whole.
type refusal struct {
	reply *upstream.Reply
	body  []byte
}

type statusError int

func (e statusError) Error() string { return fmt.Sprintf("the engine answered with status %d", int(e)) }

// retryable reports whether another worker might do better than this status. Every other 4xx is the client's.
func retryable(status int) bool {
	return status == http.StatusTooManyRequests ||
		status >= http.StatusInternalServerError && status != http.StatusNotImplemented && status != http.StatusLoopDetected
}

// classify puts what HTTP showed into the dispatcher's terms. It also returns what
// the client is told if nothing more is done.
func (e *attemptError) classify(ctx context.Context, worker string, idleTimeout time.Duration) (dispatch.Fault, *failure) {
	f := fail(http.StatusBadGateway, "worker_failed", "worker %q failed before it finished the reply", worker)
	f.engineEvent = e.event
	switch {
	case ctx.Err() != nil:
		return dispatch.Hopeless, interrupted(ctx)
	case errors.Is(e.cause, migrate.ErrAgain):
		return dispatch.Reworded, f
	case errors.Is(e.cause, migrate.ErrDiverged):
		f.message = "a worker failed, and the reply cannot be continued: " + e.cause.Error()
		return dispatch.Hopeless, f
	case errors.Is(e.cause, upstream.ErrExhausted):
		return dispatch.Hopeless, fail(http.StatusServiceUnavailable, "router_full", "the router cannot open another connection now")
	case errors.Is(e.cause, upstream.ErrUnreachable):
		return dispatch.Unreachable, f
	case errors.Is(e.cause, net.ErrClosed): // Only the router closes its own connections.
		return dispatch.Drained, f
	case errors.Is(e.cause, errAborted) && e.refusal == nil:
		return dispatch.Aborted, f
	case errors.Is(e.cause, errAborted), errors.Is(e.cause, statusError(http.StatusTooManyRequests)):
		return dispatch.Declined, f
	case e.refusal != nil && !retryable(e.refusal.reply.Status): // To a request that another had accepted.
		f.message = fmt.Sprintf("a worker failed, and worker %q refused to take over with status %d", worker, e.refusal.reply.Status)
		return dispatch.Hopeless, f
	case e.refusal != nil || e.event != nil:
		return dispatch.Errored, f
	case errors.Is(e.cause, os.ErrDeadlineExceeded):
		return dispatch.Stalled, fail(http.StatusGatewayTimeout, "stream_idle", "worker %q sent nothing for %v (--stream-idle-timeout)", worker, idleTimeout)
	}
	return dispatch.Broken, f
}
