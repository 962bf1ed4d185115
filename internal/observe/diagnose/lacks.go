package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/dispatch"
)

// WatchLacks has each poll look at what the dispatcher has found workers to lack. It must not be called after Close.
func (d *Doctor) WatchLacks(list func(now time.Time) []dispatch.Lack) {
	d.every(d.fleet.PollInterval, func() {
		lacks := list(time.Now())
		slices.SortFunc(lacks, func(a, b dispatch.Lack) int {
			return cmp.Or(cmp.Compare(a.Route, b.Route), cmp.Compare(a.Model, b.Model))
		})
		d.mu.Lock()
		defer d.mu.Unlock()
		d.lacks = lacks
	})
}

// nameLacks adds the first lack of each worker that is still there. The caller holds the lock.
func (d *Doctor) nameLacks(faults map[faultKey]Finding, workers map[string]bool) {
	for _, lack := range d.lacks {
		key := faultKey{kind: RouteMissing, worker: lack.Worker}
		if _, named := faults[key]; !named && workers[lack.Worker] {
			faults[key] = Finding{
				Kind: RouteMissing, Workers: []string{lack.Worker}, Model: lack.Model,
				Problem: fmt.Sprintf("The engine does not have %s for this model, though another does, so it gets no such requests.", lack.Route),
				Cure:    fmt.Sprintf("Give the engine the version, flags and adapters of one that serves %s.", lack.Route),
			}
		}
	}
}
