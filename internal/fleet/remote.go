package fleet

import (
	"cmp"
	"fmt"
	"net"
	"net/url"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/route"
)

// AddRemote adds a worker that an agent reports on, so that the fleet neither
// probes nor polls it. It gets no requests until Admit. If such a worker has the
// id already, it is updated and stops draining, or is replaced if it has another URL.
func (f *Fleet) AddRemote(spec engine.Spec, info engine.Info, events bool) (*Worker, error) {
	w := f.Worker(spec.ID)
	if w != nil && !w.remote && w.URL == spec.URL { // Another id would count the engine twice.
		return nil, fmt.Errorf("this router already watches %s itself; to use the agent, remove that worker", spec.URL)
	}
	if w != nil && w.remote && (w.URL != spec.URL || !w.Resume()) {
		w.evict()
		w = nil
	}
	if w == nil || !w.remote {
		var err error
		if w, err = f.add(spec, true); err != nil {
			return nil, err
		}
	}
	w.change(func() { w.info, w.feed.live = info, events })
	return w, nil
}

// Route returns the router's record of the worker, for an agent's reports to be applied to.
func (w *Worker) Route() *route.Worker { return w.route.Worker }

// Admit lets a new worker of AddRemote have requests.
func (w *Worker) Admit() { w.setReady(Starting) }

func (w *Worker) setReady(from State) {
	w.change(func() {
		if w.state == from {
			w.state, w.problem = Ready, ""
		}
	})
}

// evict frees the worker's id now. Its requests run on.
func (w *Worker) evict() {
	w.change(func() {
		w.stop()
		if w.fleet.workers[w.ID] == w {
			delete(w.fleet.workers, w.ID)
			w.route.Remove()
		}
		w.state = Down // So that leave does not remove its successor.
	})
}

// attend stands in for watch, and asks the engine only what no agent can say.
func (w *Worker) attend() {
	defer w.leave()
	for wait := w.fleet.PollInterval; sleep(w.ctx, wait, w.recheck); {
		w.Conns.Prune()
		wait = w.fleet.PollInterval
		switch w.Status().State {
		case Down: // This router failed to connect, whatever the agent finds.
			if err := w.dial(); err == nil {
				w.setReady(Down)
			} else {
				w.sweep(err)
			}
		case Draining: // The agent has left, perhaps because the engine froze or is shutting down.
			w.sweep(w.health(w.ctx))
		default:
			wait *= 5
		}
	}
}

func (w *Worker) dial() error {
	base, err := url.Parse(w.URL)
	if err != nil {
		return err
	}
	dialer := net.Dialer{Timeout: checkTimeout}
	conn, err := dialer.DialContext(w.ctx, "tcp", net.JoinHostPort(base.Hostname(), cmp.Or(base.Port(), base.Scheme)))
	if err != nil {
		return err
	}
	return conn.Close()
}
