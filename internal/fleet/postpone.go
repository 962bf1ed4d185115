package fleet

import "time"

// Making a catalog visits every worker, so a large fleet whose workers all
// change at once, as when a router starts, makes one for many changes.
const (
	largeFleet = 256
	// catalogGap, for each worker, is the least time between two catalogs of a large fleet.
	catalogGap = 50 * time.Microsecond
)

// postpone reports whether a new catalog must wait, and then sees that one is
// published later. The caller holds the lock.
func (f *Fleet) postpone() bool {
	wait := time.Duration(len(f.workers))*catalogGap - time.Since(f.published)
	if len(f.workers) < largeFleet || wait <= 0 || f.ctx.Err() != nil {
		f.published = time.Now()
		return false
	}
	if !f.postponed {
		f.postponed = true
		f.tasks.Go(func() {
			sleep(f.ctx, wait, nil)
			f.mu.Lock()
			defer f.mu.Unlock()
			f.postponed = false
			f.publish()
		})
	}
	return true
}
