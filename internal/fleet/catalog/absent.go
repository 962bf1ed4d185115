package catalog

import (
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/stoker-llm/stoker/internal/route"
)

// Clients retry a request that finds no worker, but not one whose model does not exist.
// So a model that may be on its way is not said to be unknown.
const (
	// MaxAbsence is how long a model is expected back after its worker has left or
	// restarted, and how long a worker that has never answered may yet turn out to serve any.
	MaxAbsence = 15 * time.Minute
	// maxAbsentBytes bounds the names that are remembered, each of which counts nameOverhead more.
	maxAbsentBytes, nameOverhead = 16 << 20, 64
)

// An AbsentError is a route.ErrNoWorker for a model that no worker serves now, but that one soon may.
type AbsentError struct{ model, cause string }

func (e *AbsentError) Error() string {
	return fmt.Sprintf("no worker serves the model %.200q now: %s", e.model, e.cause)
}

func (e *AbsentError) Unwrap() error { return route.ErrNoWorker }

// BehindAlias words an error of Describe for a client that used an alias, which exists even while its model does not.
func BehindAlias(err error, alias, model string) error {
	if alias != "" && errors.Is(err, route.ErrUnknownModel) {
		return &AbsentError{model, fmt.Sprintf("the alias %q stands for it (--rules)", alias)}
	}
	return err
}

// absences holds when each model that no worker serves lost its last.
type absences struct {
	mu    sync.Mutex
	since map[string]time.Time
	bytes int
}

// ExpectBack notes the models that a worker has lost by leaving or restarting. Publish must follow.
func (c *Catalog) ExpectBack(now time.Time, models []string) {
	a := &c.absent
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.since == nil {
		a.since = map[string]time.Time{}
	}
	for _, model := range models {
		if _, known := a.since[model]; known {
			a.since[model] = now
		} else if size := len(model) + nameOverhead; a.bytes+size <= maxAbsentBytes {
			a.since[model], a.bytes = now, a.bytes+size
		}
	}
}

// prune forgets the models that are served, so that an adapter which is unloaded later is unknown at once.
func (a *absences) prune(now time.Time, s *snapshot) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for model, since := range a.since {
		if s.names[model] != nil || now.Sub(since) > MaxAbsence {
			delete(a.since, model)
			a.bytes -= len(model) + nameOverhead
		}
	}
}

// Expects reports whether the model has a worker, or has lost its last one lately.
func (c *Catalog) Expects(now time.Time, model string) bool {
	c.absent.mu.Lock()
	defer c.absent.mu.Unlock()
	since, known := c.absent.since[model]
	return known && now.Sub(since) <= MaxAbsence || c.Serves(model)
}

// Serves reports whether a worker answers to the name, or last did.
func (c *Catalog) Serves(model string) bool { return c.current.Load().names[model] != nil }

// Missing returns the error for a name that no worker serves: an *AbsentError, or else route.ErrUnknownModel.
func (c *Catalog) Missing(now time.Time, model string) error {
	if c.Expects(now, model) {
		return &AbsentError{model, "its worker has left or restarted, and is expected back"}
	}
	after, awaited := now.Add(-MaxAbsence), ""
	if c.config.Awaits != nil {
		awaited = c.config.Awaits(after)
	}
	s := c.current.Load() // A source awaits a worker until the catalog has it, so this comes second.
	if s.newcomer.Added.After(after) {
		awaited = fmt.Sprintf("worker %q", s.newcomer.Config.ID)
	}
	switch {
	case awaited != "":
		return &AbsentError{model, "the name may be wrong, but " + awaited + " has not yet said what it serves"}
	case len(s.names) == 0 && !c.waking.rulesOut(s, model), s.names[model] != nil: // It may have come this moment.
		return route.ErrNoWorker
	}
	return route.ErrUnknownModel
}
