package fleet

import (
	"time"

	"github.com/stoker-llm/stoker/internal/fleet/catalog"
	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/util/pause"
)

// Making a catalog visits every worker, so a large fleet whose workers all
// change at once, as when a router starts, makes one for many changes.
const (
	largeFleet = 256
	// catalogGap, for each worker, is the least time between two catalogs of a large fleet.
	catalogGap = 50 * time.Microsecond
)

// publish tells the catalog of every worker. The caller holds the lock.
func (f *Fleet) publish() {
	if f.ctx.Err() != nil || f.postpone() {
		return
	}
	workers := make([]catalog.Worker, 0, len(f.workers))
	for _, w := range f.sortedWorkers() {
		state := w.health.State()
		workers = append(workers, catalog.Worker{
			Config: w.config, Info: &w.described.Load().Info, Post: w.client.Post,
			Starting: state == health.Starting, Ready: state == health.Ready, Usable: w.health.Usable(),
			// One that is described and still starting has just passed its monitor's checks.
			Answers: state == health.Ready || state == health.Starting,
		})
	}
	f.Catalog.Publish(workers)
}

// postpone reports whether a new catalog must wait, and then sees that one is
// published later. The caller holds the lock.
func (f *Fleet) postpone() bool {
	wait := time.Duration(len(f.workers))*catalogGap - time.Since(f.published)
	if len(f.workers) < largeFleet || wait <= 0 {
		f.published = time.Now()
		return false
	}
	if !f.postponed {
		f.postponed = true
		f.tasks.Go(func() {
			pause.For(f.ctx, wait)
			f.mu.Lock()
			defer f.mu.Unlock()
			f.postponed = false
			f.publish()
		})
	}
	return true
}
