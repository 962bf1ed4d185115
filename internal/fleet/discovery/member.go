package discovery

import (
	"fmt"
	"slices"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/fleet/health"
)

// A member is a worker that is listed, or was and is still draining.
type member struct {
	spec   engine.Spec
	source int // The one that listed it last.
	// worker is nil while the fleet refuses the spec.
	worker  *fleet.Worker
	refused bool
	unready string
	started bool // The worker has left the state Starting.
	// leaving is set when the watcher drains the worker. One that an operator
	// drains is not leaving, and so stays out for as long as it stays listed unchanged.
	leaving bool
}

// reconcile moves the fleet towards the lists. Of workers with one id, the first counts. The caller holds the lock.
func (w *Watcher) reconcile() {
	listed := make(map[string]bool, len(w.members))
	var renamed []*member // Those that may be a worker under a new id.
	for source, list := range w.lists {
		for _, worker := range list.Workers {
			if listed[worker.Spec.ID] {
				continue
			}
			listed[worker.Spec.ID] = true
			m := w.keep(worker)
			m.source = source
			if m.worker != nil && !m.started {
				renamed = append(renamed, m)
			}
		}
	}
	starting := map[string]bool{} // By URL.
	for _, m := range renamed {
		m.started = m.worker.Status().State != health.Starting
		starting[m.spec.URL] = starting[m.spec.URL] || !m.started
	}
	for id, m := range w.members {
		switch {
		case listed[id]:
		case !w.has(m):
			delete(w.members, id)
		case m.leaving:
		case w.lists[m.source].Incomplete: // A new name may yet list it.
		case starting[m.spec.URL] && m.worker.Status().State == health.Ready:
		default:
			w.log.Info("worker is no longer listed, so it drains", "worker", id)
			m.leaving = true
			m.worker.Drain()
		}
	}
}

// keep has the fleet hold a listed worker with these settings, and returns its member.
func (w *Watcher) keep(listed Worker) *member {
	spec := listed.Spec
	m := w.members[spec.ID]
	switch {
	case m != nil && m.spec == spec && !m.leaving:
	case m == nil || !w.has(m) || !m.worker.Resume():
		m = &member{spec: spec}
		w.members[spec.ID] = m
	default:
		if m.spec != spec {
			m.worker.Reconfigure(spec)
		}
		m.spec, m.leaving = spec, false
	}
	if m.worker == nil {
		w.add(m, listed.InPod)
	}
	if m.worker != nil && m.unready != listed.Unready {
		m.unready = listed.Unready
		m.worker.SetUnready(m.unready)
	}
	return m
}

// has reports whether the member's worker is in the fleet.
func (w *Watcher) has(m *member) bool {
	return m.worker != nil && w.fleet.Worker(m.spec.ID) == m.worker
}

func (w *Watcher) add(m *member, inPod bool) {
	add := w.fleet.Add
	if inPod {
		add = w.fleet.AddPod
	}
	var err error
	m.worker, err = add(m.spec)
	if err == nil {
		m.worker.SetKeeper(w.undrain)
	} else if !m.refused {
		m.refused = true
		w.log.Warn("cannot add a listed worker; still trying", "worker", m.spec.ID, "error", err)
	}
}

// undrain is the fleet.Keeper of the members. It treats one as if it had been listed anew.
func (w *Watcher) undrain(id string) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	lists := func(list List) bool {
		return slices.ContainsFunc(list.Workers, func(listed Worker) bool { return listed.Spec.ID == id })
	}
	m := w.members[id]
	if m == nil || !slices.ContainsFunc(w.lists, lists) {
		return fmt.Errorf("worker %q came from a file, a DNS name or a pod that no longer lists it, and returns when that does", id)
	}
	m.leaving = true
	w.reconcile()
	return nil
}
