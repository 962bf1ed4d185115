package proxy

import (
	"context"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/stoker-llm/stoker/internal/dispatch"
)

var errShuttingDown = &failure{
	status: http.StatusServiceUnavailable, code: "shutting_down", message: "the router is shutting down", retryAfter: time.Second,
}

// draining is the state of a shutdown.
type draining struct {
	unready atomic.Bool

	mu          sync.Mutex
	refusing    bool
	running     map[*dispatch.Call]context.CancelCauseFunc
	lastArrival time.Time
}

// Unready makes /health fail, and every later reply close its connection.
// Requests are still served. It returns when the latest one came.
func (p *Proxy) Unready() (lastArrival time.Time) {
	d := &p.draining
	d.unready.Store(true)
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.lastArrival
}

// Refuse answers every later request with 503. It returns how many earlier ones still run or wait.
func (p *Proxy) Refuse() (running int) {
	d := &p.draining
	d.mu.Lock()
	defer d.mu.Unlock()
	d.refusing = true
	return len(d.running)
}

// Interrupt ends every request with an error that names the shutdown.
func (p *Proxy) Interrupt() {
	d := &p.draining
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, cancel := range d.running {
		cancel(errShuttingDown)
	}
}

// Running returns the requests with this id that have not ended, or have only just.
func (p *Proxy) Running(id string) (calls []*dispatch.Call) {
	d := &p.draining
	d.mu.Lock()
	defer d.mu.Unlock()
	for call := range d.running {
		if call.ID == id {
			calls = append(calls, call)
		}
	}
	return calls
}

// enter runs first for every request, and returns it with a context that Interrupt
// can end. Leave runs last.
func (d *draining) enter(call *dispatch.Call, w http.ResponseWriter, r *http.Request) (*http.Request, *failure) {
	if d.unready.Load() {
		w.Header().Set("Connection", "close")
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if _, referred := w.(Gateway); d.refusing && !referred { // A gateway is told to go elsewhere, and has nowhere to take a refusal.
		return r, errShuttingDown
	}
	if d.running == nil {
		d.running = map[*dispatch.Call]context.CancelCauseFunc{}
	}
	ctx, cancel := context.WithCancelCause(r.Context())
	d.running[call], d.lastArrival = cancel, call.Arrived
	return r.WithContext(ctx), nil
}

func (d *draining) leave(call *dispatch.Call) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.running, call)
}

// interrupted says why a request's context has ended.
func interrupted(ctx context.Context) *failure {
	if f, ok := context.Cause(ctx).(*failure); ok { //nolint:errorlint // Interrupt does not wrap it.
		return f
	}
	return errHungUp
}

// Ready reports whether /health succeeds.
func (p *Proxy) Ready() bool { return !p.draining.unready.Load() && p.Fleet.Ready() }

func (p *Proxy) health(w http.ResponseWriter, _ *http.Request) {
	switch err := p.Fleet.Catalog.Unready(); {
	case p.draining.unready.Load():
		w.Header().Set("Connection", "close")
		errShuttingDown.write(w, openAI)
	case err != nil:
		routingFailure(err, nil).write(w, openAI)
	}
}
