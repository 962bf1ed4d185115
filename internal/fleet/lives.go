package fleet

import (
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/fleet/health"
)

// An outage holds the times of a dispatch.Life.
type outage struct{ downAt, outAt time.Time }

// maxDeparted bounds the workers whose last outage is remembered after they have left.
const maxDeparted = 64

type departure struct {
	dispatch.Life
	sortedModels []string
}

// Lives says how each of a model's workers has fared, from which the dispatcher tells whether requests kill them.
func (f *Fleet) Lives(model string) (lives []dispatch.Life) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, w := range f.workers {
		if _, serves := slices.BinarySearch(w.sortedModels, model); serves {
			lives = append(lives, dispatch.Life{ID: w.ID, Ready: w.health.State() == health.Ready, DownAt: w.outage.downAt, OutAt: w.outage.outAt})
		}
	}
	for _, d := range f.departed {
		if _, served := slices.BinarySearch(d.sortedModels, model); served && f.workers[d.ID] == nil {
			lives = append(lives, d.Life)
		}
	}
	return lives
}

// noteOutage records a change of state. The caller holds the fleet's lock.
func (w *Worker) noteOutage(now time.Time, was health.State) {
	switch state := w.health.State(); {
	case state == was:
	case state == health.Down && w.health.Reported().Fault != gauge.Asleep, state == health.Draining && w.remote(): // An agent withdraws a dead engine.
		w.outage = outage{now, now}
	case state == health.Ejected:
		w.outage.outAt = now
	}
}

// noteDeparture keeps the last outage of a worker that leaves. The caller holds the fleet's lock.
func (w *Worker) noteDeparture() {
	if f := w.fleet; !w.outage.outAt.IsZero() {
		f.departed = slices.DeleteFunc(f.departed, func(d departure) bool { return d.ID == w.ID })
		life := dispatch.Life{ID: w.ID, DownAt: w.outage.downAt, OutAt: w.outage.outAt}
		f.departed = append(f.departed[max(len(f.departed)+1-maxDeparted, 0):], departure{life, w.sortedModels})
	}
}
