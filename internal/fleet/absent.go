package fleet

import (
	"maps"
	"time"
)

// An agent withdraws its worker while the engine restarts. Clients retry a
// request that finds no worker, but not one whose model does not exist.
const (
	// maxAbsence is how long the models of such a worker are expected back.
	maxAbsence = 15 * time.Minute
	// maxAbsentModels bounds the names that are remembered.
	maxAbsentModels = 4096
)

// expectBack notes the models of a worker that has left. The caller holds the lock.
func (f *Fleet) expectBack(now time.Time, models []string) {
	maps.DeleteFunc(f.absent, func(_ string, since time.Time) bool { return now.Sub(since) > maxAbsence })
	for _, model := range models {
		if _, known := f.absent[model]; known || len(f.absent) < maxAbsentModels {
			f.absent[model] = now
		}
	}
}

// expects reports whether a worker of the model has left lately.
func (f *Fleet) expects(model string) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	since, known := f.absent[model]
	return known && time.Since(since) <= maxAbsence
}
