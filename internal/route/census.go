package route

import (
	"slices"
	"time"
)

// A Cohort is the requests of one class for one model.
type Cohort struct{ Model, Class string }

// Waiting divides Stats.Queued among the cohorts.
func (r *Router) Waiting() map[Cohort]int {
	r.mu.Lock()
	defer r.mu.Unlock()
	counts := map[Cohort]int{}
	for _, l := range append(slices.Concat(r.queue.lanes, r.queue.spareLanes), &r.queue.held) {
		for _, w := range l.waiters {
			if w.req.mirror == nil {
				counts[Cohort{w.req.Model, w.req.Class}]++
			}
		}
	}
	return counts
}

// PromisedTTFT returns the objective for the first token of a base model's cohort, which
// is 0 if it has none. It reports false if the cohort has a class that the rules lack.
func (r *Router) PromisedTTFT(c Cohort) (_ time.Duration, exists bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	class, exists := r.rules.Classes[c.Class]
	ttft := r.config.Objective.with(r.rules.Models[c.Model]).with(class).TTFT
	return max(ttft, 0), exists || c.Class == ""
}
