package route

import "github.com/stoker-llm/stoker/kv"

// ReplaceRank swaps a rank's confirmed blocks for those that the events build.
// No decision sees the rank in between, so decisions wait while it runs.
func (w *Worker) ReplaceRank(rank uint32, events []kv.Event) {
	w.change(func() {
		t := w.rank(rank)
		if t == nil {
			return
		}
		w.space.index.RemoveRank(t.source)
		if len(events) > 0 {
			w.space.index.Apply(events)
			t.heard = true
			t.confirm()
		}
	})
}

// Digest returns index.Index.Digest for a rank. A removed worker's is not complete.
func (w *Worker) Digest(rank uint32) (digest uint64, complete bool) {
	w.feed.RLock()
	defer w.feed.RUnlock()
	if w.removed {
		return 0, false
	}
	return w.space.index.Digest(kv.Source{Worker: w.indexID, Rank: rank})
}
