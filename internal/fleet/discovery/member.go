package discovery

import (
	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/fleet"
)

// A member is a worker that is listed, or was and is still draining.
type member struct {
	spec engine.Spec
	// worker is nil while the fleet refuses the spec.
	worker  *fleet.Worker
	refused bool
	// leaving is set when the watcher drains the worker. One that an operator
	// drains is not leaving, and so stays out for as long as it stays listed.
	leaving bool
}

// reconcile moves the fleet towards the list. Of specs with one id, the first counts.
func (w *Watcher) reconcile(specs []engine.Spec) {
	listed := make(map[string]engine.Spec, len(specs))
	for _, spec := range specs {
		if _, taken := listed[spec.ID]; !taken {
			listed[spec.ID] = spec
		}
	}
	for id, m := range w.members {
		switch stays := listed[id] == m.spec; {
		case stays && !m.leaving:
		case m.worker == nil || w.fleet.Worker(id) != m.worker:
			delete(w.members, id) // A changed spec may now take the id.
		case stays:
			m.leaving = !m.worker.Resume()
		case !m.leaving:
			w.log.Info("worker is no longer listed as it was, so it drains", "worker", id)
			m.leaving = true
			m.worker.Drain()
		}
	}
	for _, spec := range specs {
		if w.members[spec.ID] == nil {
			w.members[spec.ID] = &member{spec: spec}
		}
		if m := w.members[spec.ID]; m.worker == nil {
			w.add(m)
		}
	}
}

func (w *Watcher) add(m *member) {
	var err error
	m.worker, err = w.fleet.Add(m.spec)
	if err != nil && !m.refused {
		m.refused = true
		w.log.Warn("cannot add a listed worker; still trying", "worker", m.spec.ID, "error", err)
	}
}
