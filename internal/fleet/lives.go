package fleet

import (
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/fleet/health"
)

// An outage holds the times of a dispatch.Life.
type outage struct{ downAt, outAt time.Time }

// Lives says how each of a model's workers has fared, from which the dispatcher tells whether requests kill them.
func (f *Fleet) Lives(model string) (lives []dispatch.Life) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, w := range f.workers {
		if slices.Contains(w.config.Models, model) {
			lives = append(lives, dispatch.Life{ID: w.ID, Ready: w.health.State() == health.Ready, DownAt: w.outage.downAt, OutAt: w.outage.outAt})
		}
	}
	return lives
}

// noteOutage records a change of state. The caller holds the fleet's lock.
func (w *Worker) noteOutage(now time.Time, was health.State) {
	switch state := w.health.State(); {
	case state == was:
	case state == health.Down:
		w.outage = outage{now, now}
	case state == health.Ejected:
		w.outage.outAt = now
	}
}
