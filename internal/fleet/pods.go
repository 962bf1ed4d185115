package fleet

import (
	"time"

	"github.com/stoker-llm/stoker/internal/engine"
)

// AddPod is Add for an engine that was found in a pod. It gets the key of SetEngineKey,
// and gives way to an agent that registers its id and URL.
func (f *Fleet) AddPod(spec engine.Spec) (*Worker, error) { return f.add(spec, byPod) }

// InPod reports whether the worker was added with AddPod.
func (w *Worker) InPod() bool { return w.origin == byPod }

// HasAgent reports whether the worker was added with AddRemote.
func (w *Worker) HasAgent() bool { return w.remote() }

// SetUnready says why the worker should get no new requests, or with "" that it may again. Meanwhile
// it keeps its index and its requests, and is still the last resort of a request that has no other.
func (w *Worker) SetUnready(why string) {
	w.change(func(now time.Time) { w.health.SetUnready(now, why) })
}

// givesWay reports whether a new worker with its id replaces it. The caller holds the fleet's lock.
func (w *Worker) givesWay(spec engine.Spec, from origin) bool {
	return w.parked || w.orphan || w.InPod() && from == byAgent && w.URL() == spec.URL
}

// keyed gives a pod's spec the fleet's key. The caller holds the fleet's lock.
func (w *Worker) keyed(spec engine.Spec) engine.Spec {
	if w.InPod() && spec.Authorization() == "" {
		return spec.WithKey(w.fleet.engineKey)
	}
	return spec
}
