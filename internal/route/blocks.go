package route

import (
	"slices"
	"time"

	"github.com/stoker-llm/stoker/kv"
)

// A rank's blocks are double-buffered in the index, under the worker's IndexID
// or under that id with this bit set. Decisions count only the target's indexID,
// so the other can be filled and emptied without the router's lock. It is empty
// whenever Worker.feed is not held for writing.
const bufferBit kv.WorkerID = 1 << 63

// indexed returns the source under which decisions find the target's blocks.
func (t *target) indexed() kv.Source { return kv.Source{Worker: t.indexID, Rank: t.source.Rank} }

// backBuffer returns the target's other source.
func (t *target) backBuffer() kv.Source {
	return kv.Source{Worker: t.indexID ^ bufferBit, Rank: t.source.Rank}
}

// indexed is target.indexed for any rank, since an engine's events may name one
// before its configuration does. The caller holds feed.
func (w *Worker) indexed(rank uint32) kv.Source {
	if t := w.rank(rank); t != nil {
		return t.indexed()
	}
	return kv.Source{Worker: w.indexID, Rank: rank}
}

// Apply feeds the index with one rank's events, in order. Each must carry the
// worker's IndexID. The slices are not retained.
func (w *Worker) Apply(now time.Time, events []kv.Event) {
	w.feed.RLock()
	if w.removed || len(events) == 0 {
		w.feed.RUnlock()
		return
	}
	for rest := events; len(rest) > 0; {
		n := 1
		for n < len(rest) && rest[n].Source == rest[0].Source {
			n++
		}
		w.space.applyAs(w.indexed(rest[0].Rank), rest[:n])
		rest = rest[n:]
	}
	w.feed.RUnlock()

	r := w.router
	r.lock(now)
	if w.noteEvents(now, events) {
		r.serveAndUnlock()
	} else {
		r.mu.Unlock()
	}
}

// noteEvents tells the ranks of events that the index has, and reports whether they show
// that a prefill has advanced. The caller holds the router's lock.
func (w *Worker) noteEvents(now time.Time, events []kv.Event) (freed bool) {
	stored := false
	for i := range events {
		e := &events[i]
		t := w.rank(e.Rank)
		if t == nil {
			continue
		}
		t.heard = true
		stored = stored || e.Kind == kv.Stored
		if e.Kind == kv.Cleared && e.Tier == kv.Device {
			t.dropPredictions()
		}
		if stored && (i+1 == len(events) || events[i+1].Rank != e.Rank) {
			t.delivered(now)
			freed, stored = t.confirm() || freed, false
		}
	}
	return freed
}

// applyAs applies the events of one source to the index as those of another. It
// does not change them.
func (s *space) applyAs(source kv.Source, events []kv.Event) {
	if len(events) == 0 || events[0].Source == source {
		s.index.Apply(events)
		return
	}
	var buffer [64]kv.Event
	for chunk := range slices.Chunk(events, len(buffer)) {
		n := copy(buffer[:], chunk)
		for i := range n {
			buffer[i].Source = source
		}
		s.index.Apply(buffer[:n])
	}
}

// ReplaceRank swaps a rank's confirmed blocks for those that its events build.
// Decisions go on meanwhile, and see the old blocks until all the new are there.
// If MaxIndexBlocks has no room for both, the old go first and decisions see
// none in between, so that other ranks lose no blocks to the overlap.
func (w *Worker) ReplaceRank(rank uint32, events []kv.Event) {
	blocks := 0
	for i := range events {
		blocks += len(events[i].Hashes)
	}
	w.change(func() {
		t := w.rank(rank)
		if t == nil {
			return
		}
		if w.space.index.Stats().Blocks+blocks > w.router.config.MaxIndexBlocks {
			t.swapBuffers(func() {})
		}
		w.space.applyAs(t.backBuffer(), events)
		t.swapBuffers(func() {
			if len(events) > 0 {
				t.heard = true
				t.confirm()
			}
		})
	})
}

// ResetRank forgets the blocks of one rank, confirmed and predicted.
func (w *Worker) ResetRank(rank uint32) {
	w.change(func() {
		if t := w.rank(rank); t != nil {
			t.swapBuffers(t.resetPredictions)
		} else {
			w.space.index.RemoveRank(w.indexed(rank))
		}
	})
}

// swapBuffers shows decisions the back buffer and calls with, as one step. It
// then empties the buffer that they saw before. The caller holds only feed.
func (t *target) swapBuffers(with func()) {
	r := t.worker.router
	r.mu.Lock()
	t.indexID ^= bufferBit
	with()
	r.mu.Unlock()
	t.space.index.RemoveRank(t.backBuffer())
}

// removeBlocks takes a worker that has left the space out of its index. The caller holds only feed.
func (s *space) removeBlocks(w *Worker) {
	s.index.RemoveWorker(w.indexID)
	s.index.RemoveWorker(w.indexID | bufferBit)
}

// Digest returns index.Index.Digest for a rank. A removed worker's is not complete.
func (w *Worker) Digest(rank uint32) (digest uint64, complete bool) {
	w.feed.RLock()
	defer w.feed.RUnlock()
	if w.removed {
		return 0, false
	}
	return w.space.index.Digest(w.indexed(rank))
}
