package fleet

import (
	"context"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/fleet/catalog"
	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/util/pause"
)

// Making a catalog visits every model of every worker, so a large fleet whose workers all
// change at once, as when a router starts, makes one for many changes.
const (
	// A fleet's size is its workers, and one more for each modelsPerWorker names that they serve.
	largeFleet, modelsPerWorker = 256, 32
	// catalogGap, for each unit of size, is the least time between two catalogs of a large fleet.
	catalogGap = 50 * time.Microsecond
)

// post calls one of the engine's routes that tokenize. A worker that has a role gets none of a client's transfer fields.
func (w *Worker) post(ctx context.Context, path string, body []byte) (status int, reply []byte, err error) {
	if w.Pairing().Role != gauge.NoRole {
		body = prompt.Disarmed(body)
	}
	return w.client.Post(ctx, path, body)
}

// publish tells the catalog of every worker. The caller holds the lock.
func (f *Fleet) publish() {
	if f.ctx.Err() != nil || f.postpone() {
		return
	}
	sorted := f.sortedWorkers()
	workers := make([]catalog.Worker, 0, len(sorted))
	names := 0
	for _, w := range sorted {
		names += len(w.config.Models)
		var agent catalog.Agent
		if w.remote() && f.Agents != nil {
			agent = f.Agents(w.ID)
		}
		state := w.health.State()
		workers = append(workers, catalog.Worker{
			Config: w.config, Info: &w.described.Load().Info, Post: w.post, Agent: agent, Added: w.added,
			Starting: state == health.Starting, Ready: state == health.Ready, Usable: w.health.Usable(), Draining: state == health.Draining,
			// One that is described and still starting has just passed its monitor's checks.
			Answers: state == health.Ready || state == health.Starting,
		})
	}
	f.size = len(sorted) + names/modelsPerWorker
	for i, dialect := range f.Catalog.Publish(workers) {
		if w := sorted[i]; dialect != w.config.Dialect {
			w.config.Dialect = dialect
			w.route.Update(w.config)
		}
	}
}

func (f *Fleet) republish() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.publish()
}

// postpone reports whether a new catalog must wait, and then sees that one is
// published later. The caller holds the lock.
func (f *Fleet) postpone() bool {
	wait := time.Duration(f.size)*catalogGap - time.Since(f.published)
	if f.size < largeFleet || wait <= 0 {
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
