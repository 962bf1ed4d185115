package route

import "slices"

// Cordon has these workers take no new conversations, so that they can soon leave at little cost. It replaces the earlier list.
func (r *Router) Cordon(ids []string) {
	r.mu.Lock()
	defer r.serveAndUnlock()
	ids = slices.Sorted(slices.Values(ids))
	for id, w := range r.workers {
		if _, listed := slices.BinarySearch(ids, id); listed != w.cordoned {
			w.cordoned = listed
			w.stalePools()
		}
	}
}

// spares reports whether the surveyed request should keep off a target that is cordoned. It need
// not if that target holds more of its prompt than any other, or if the others cannot keep up.
func (c *choice) spares(t *target) bool {
	return t.worker.cordoned && c.pool.waiting <= len(c.pool.targets) && (t != c.longest.first || c.longest.longest == c.longest.next)
}
