// Package kube finds workers among the pods of a Kubernetes namespace.
package kube

import (
	"sync/atomic"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
)

// A Pod is one that is selected and has not ended, whether or not it serves yet.
type Pod struct {
	// Workload names its Deployment, StatefulSet or other owner, and is the same across revisions.
	Name, Workload string
	// Workers has the ids of those of the fleet's workers that are in the pod, whoever added them.
	Workers []string
	// Role is what its labels say.
	Role gauge.Role
	// Ready is zero until it has been ready.
	Created, Ready time.Time
	// Stuck says why it will not start, or is empty.
	Stuck    string
	Deleting bool
}

// A Watcher follows pods. It is safe for concurrent use.
type Watcher struct {
	pods    atomic.Pointer[[]Pod]
	leaving atomic.Pointer[[]string]
}

// Pods returns the latest list, in order of name. The caller must not change it. A nil Watcher has none.
func (w *Watcher) Pods() []Pod {
	if w == nil || w.pods.Load() == nil {
		return nil
	}
	return *w.pods.Load()
}

// MarkLeaving names the workers whose pods should be deleted first, in place of those named before.
// It never blocks, and does nothing without --kube-deletion-cost or on a nil Watcher.
func (w *Watcher) MarkLeaving(workerIDs []string) {
	if w != nil {
		w.leaving.Store(&workerIDs)
	}
}
