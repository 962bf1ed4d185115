package proxy

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"slices"

	"github.com/stoker-llm/stoker/internal/engine/upstream"
	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/proxy/migrate"
)

type suspect struct {
	worker *fleet.Worker
	cause  error
}

// A setback is an attempt that did not bring the whole reply.
type setback struct {
	cause     error
	refusal   *refusal // Set if the engine answered with an error status.
	words     []byte   // Set if it sent an error event.
	midStream bool     // It came after new text.
	costly    bool     // A retry comes out of the budget.
}

// drained reports whether the router itself closed the connection, at the end of a worker's grace.
func (s *setback) drained() bool { return errors.Is(s.cause, net.ErrClosed) }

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

// judge holds a setback against the worker if it is the worker's fault. It returns
// what the client is told if nothing more is done, and whether more can be.
func (x *exchange) judge(s *setback) (f *failure, again bool) {
	w := x.worker
	f = fail(http.StatusBadGateway, "worker_failed", "worker %q failed before it finished the reply", w.ID)
	f.words = s.words
	switch {
	case x.r.Context().Err() != nil:
		return x.interrupted(), false
	case errors.Is(s.cause, migrate.ErrAgain):
		return f, x.body != nil
	case errors.Is(s.cause, migrate.ErrDiverged):
		f.message = "a worker failed, and the reply cannot be continued: " + s.cause.Error()
		return f, false
	case errors.Is(s.cause, upstream.ErrExhausted):
		x.log().Warn("the router's machine is short of resources", "error", s.cause)
		return fail(http.StatusServiceUnavailable, "router_full", "the router cannot open another connection now"), false
	case errors.Is(s.cause, upstream.ErrUnreachable):
		w.Unreachable(s.cause)
	case s.drained(), errors.Is(s.cause, errAborted): // The engine did as it was told.
	case s.refusal != nil && !retryable(s.refusal.reply.Status): // To a request that another had accepted.
		f.message = fmt.Sprintf("a worker failed, and worker %q refused to take over with status %d", w.ID, s.refusal.reply.Status)
		return f, false
	case s.refusal != nil && s.refusal.reply.Status == http.StatusTooManyRequests:
	case s.refusal != nil || s.words != nil:
		x.suspects = append(x.suspects, suspect{w, s.cause})
	case errors.Is(s.cause, os.ErrDeadlineExceeded):
		f = fail(http.StatusGatewayTimeout, "stream_idle", "worker %q sent nothing for %v (--stream-idle-timeout)", w.ID, x.StreamIdleTimeout)
		x.suspects = append(x.suspects, suspect{w, s.cause})
	default:
		w.Failed(s.cause)
	}
	x.avoid = append(slices.DeleteFunc(slices.Clone(x.avoid), func(id string) bool { return id == w.ID }), w.ID)
	return f, x.body != nil
}

// settle tells the workers' health how the request ended.
func (x *exchange) settle() {
	if x.served() {
		for _, s := range x.suspects {
			s.worker.Failed(s.cause)
		}
		x.worker.Succeeded()
	}
}
