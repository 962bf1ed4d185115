package catalog

import (
	"fmt"
	"slices"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/route"
)

// Unready returns nil if some request could be served, and otherwise a route.ErrNoWorker.
// With a Wake.Timeout any could, once it has woken a worker. But a router that would
// never see that worker must not replace a good one in an upgrade, and tell the autoscaler that one is enough.
func (c *Catalog) Unready() error {
	if c.config.Wake.Timeout > 0 && !c.config.Blind() {
		return nil
	}
	return c.current.Load().unready
}

// unready finds what Unready returns. An engine that cannot serve alone counts only with a partner.
func unready(workers []Worker) error {
	err := route.ErrNoWorker
	halves := map[string][]gauge.Pairing{} // By model, one of each kind.
	for i := range workers {
		w := &workers[i]
		model, own := w.Config.Space.Model, w.Info.Pairing
		partner := func(other gauge.Pairing) bool { return own.Role != other.Role && own.Conflict(&other.Build) == "" }
		switch {
		case !w.Usable, slices.Contains(halves[model], own):
		case !w.Info.NeedsPair(), slices.ContainsFunc(halves[model], partner):
			return nil
		default:
			halves[model] = append(halves[model], own)
			err = &AbsentError{model, fmt.Sprintf("its %s worker has no partner", own.Role)}
		}
	}
	return err
}
