package catalog

import (
	"maps"
	"sync"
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

// absences holds when an agent's worker of each model last left.
type absences struct {
	mu    sync.Mutex
	since map[string]time.Time
}

// ExpectBack notes the models of a worker that has left.
func (c *Catalog) ExpectBack(now time.Time, models []string) {
	a := &c.absent
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.since == nil {
		a.since = map[string]time.Time{}
	}
	maps.DeleteFunc(a.since, func(_ string, since time.Time) bool { return now.Sub(since) > maxAbsence })
	for _, model := range models {
		if _, known := a.since[model]; known || len(a.since) < maxAbsentModels {
			a.since[model] = now
		}
	}
}

// Expects reports whether a worker of the model has left lately.
func (c *Catalog) Expects(now time.Time, model string) bool {
	c.absent.mu.Lock()
	defer c.absent.mu.Unlock()
	since, known := c.absent.since[model]
	return known && now.Sub(since) <= maxAbsence
}
