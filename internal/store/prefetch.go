package store

import (
	"context"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/store/pool"
	"github.com/stoker-llm/stoker/kv"
)

// maxHintLife bounds the time that a hint's fetch may run, and its blocks be held.
const maxHintLife = 5 * time.Minute

// hint acts on a router's advice to prefetch for the watcher's engine.
func (w *watcher) hint(hint gauge.Prefetch) {
	s := w.store
	s.mu.Lock()
	c := w.session
	if c == nil || c.members == 0 {
		s.mu.Unlock()
		return
	}
	space := s.spaces[c.space]
	s.mu.Unlock()
	deadline := time.Now().Add(min(time.Duration((hint.Wait+hint.Worth)*float64(time.Second)), maxHintLife))
	if !s.prefetch(space, hint.Tip, int(hint.OnDevice), deadline) && hint.From != "" && s.sharing.peers != nil && c.engine.Awaits {
		s.sharing.peers.Fetch(space, hint, deadline)
	}
}

// prefetch reports whether the store has the prefix that ends at a sequence hash. If so, it starts to read the
// blocks from first on that are on disk alone, and holds them until a lookup hits them or the deadline passes.
func (s *Store) prefetch(space Space, tip kv.SequenceHash, first int, deadline time.Time) (stored bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	ids := s.pool.Prefix(s.findHash(space, tip), nil)
	first = min(first, len(ids))
	if !slices.ContainsFunc(ids[first:], func(id pool.ID) bool { return !s.pool.Stored(kv.Host, id) && s.onboarding[id] == nil }) {
		return len(ids) > 0
	}
	ctx, cancel := context.WithDeadline(s.life, deadline)
	a, err := s.expect(ctx, Want{Space: space, Live: true, Keep: deadline})
	if err != nil {
		cancel()
		return true
	}
	for _, id := range ids {
		a.keys = append(a.keys, s.pool.Key(id))
	}
	a.skipStored()
	// An engine's Load joins these reads, as it would another Load's.
	load := &Load{lease: new(lease), wanted: slices.Clone(a.held[min(first, len(a.held)):]), done: make(chan struct{})}
	context.AfterFunc(a.ctx, func() { load.cancelled.Store(true) })
	s.stats.Prefetches++
	s.tasks.Go(func() {
		defer cancel()
		s.runLoad(load)
		a.End()
	})
	return true
}
