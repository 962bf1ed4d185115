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
	cause error
	// status is the one that the engine's answer had or stood for, or 0 if it gave none.
	status  int
	refusal *hold  // Set if that answer was a whole reply. It is kept until drop.
	event   []byte // Set if it was an error event.
	// Of a split attempt, prefiller says that it was that half which failed, and unpaired that neither is known to be at fault.
	prefiller, unpaired bool
}

func (e *attemptError) drop() {
	if e != nil && e.refusal != nil {
		e.refusal.drop()
	}
}

var (
	errErrorBody = errors.New("the engine answered with an error under status 200")
	errNoAnswer  = errors.New("the engine answered with status 200 and no reply")
)

type statusError int

func (e statusError) Error() string { return fmt.Sprintf("the engine answered with status %d", int(e)) }

// clientsMistake reports whether a status says that the request's own body is wrong. Any other error may be one worker's alone.
func clientsMistake(status int) bool {
	return status == http.StatusBadRequest || status == http.StatusRequestEntityTooLarge || status == http.StatusUnprocessableEntity
}

// faultOf returns what an engine means by an error's status.
func faultOf(status int) dispatch.Fault {
	switch {
	case status == http.StatusTooManyRequests:
		return dispatch.Declined
	case status == http.StatusNotFound || status == http.StatusMethodNotAllowed || status == http.StatusNotImplemented:
		return dispatch.Lacking
	case status/100 == 3 || status/100 == 4:
		return dispatch.Refused
	}
	return dispatch.Errored
}

// classify puts what HTTP showed into the dispatcher's terms. It also returns what
// the client is told if nothing more is done.
func (e *attemptError) classify(ctx context.Context, worker string, idleTimeout time.Duration) (dispatch.Fault, *failure) {
	f := fail(http.StatusBadGateway, "worker_failed", "worker %q failed before it finished the reply", worker)
	if e.event != nil {
		f.engineEvent, f.status = e.event, e.status
	}
	switch {
	case ctx.Err() != nil:
		return dispatch.Hopeless, interrupted(ctx)
	case e.unpaired:
		f.message = fmt.Sprintf("worker %q did not get the prompt from its prefiller", worker)
		return dispatch.Unpaired, f
	case errors.Is(e.cause, errNoRoom):
		return dispatch.Hopeless, fail(http.StatusServiceUnavailable, "router_full", "%v (--max-body-memory)", errNoRoom)
	case errors.Is(e.cause, migrate.ErrAgain):
		f.message = "a worker failed before it finished the reply"
		return dispatch.Reworded, f
	case errors.Is(e.cause, migrate.ErrDiverged):
		f.message = "a worker failed, and the reply cannot be continued: " + e.cause.Error()
		return dispatch.Hopeless, f
	case errors.Is(e.cause, upstream.ErrExhausted):
		return dispatch.Hopeless, fail(http.StatusServiceUnavailable, "router_full", "the router cannot open another connection now")
	case errors.Is(e.cause, upstream.ErrUnreachable):
		return dispatch.Unreachable, f
	case errors.Is(e.cause, errHandedOver):
		f.message = fmt.Sprintf("worker %q is leaving, and no other took the reply over", worker)
		return dispatch.Drained, f
	case errors.Is(e.cause, net.ErrClosed): // Only the router closes its own connections.
		f.message = fmt.Sprintf("worker %q was drained, and its grace time ended before the reply did", worker)
		return dispatch.Drained, f
	case errors.Is(e.cause, errAborted) && e.refusal == nil:
		f.message = fmt.Sprintf("worker %q aborted the reply, as an engine does when it shuts down", worker)
		return dispatch.Aborted, f
	case errors.Is(e.cause, errAborted):
		return dispatch.Declined, f
	case clientsMistake(e.status): // To a request that another had accepted.
		f.message = fmt.Sprintf("a worker failed, and worker %q refused to take over with status %d", worker, e.status)
		return dispatch.Hopeless, f
	case e.status != 0:
		return faultOf(e.status), f
	case errors.Is(e.cause, os.ErrDeadlineExceeded):
		if cut, ok := errors.AsType[*upstream.CutError](e.cause); ok {
			return dispatch.Stalled, fail(http.StatusGatewayTimeout, "stream_idle", "worker %q %s", worker, cut.Reason)
		}
		return dispatch.Stalled, fail(http.StatusGatewayTimeout, "stream_idle", "worker %q sent nothing for %v (--stream-idle-timeout)", worker, idleTimeout)
	}
	return dispatch.Broken, f
}
