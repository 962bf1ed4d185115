package store

import (
	"cmp"
	"context"
	"net/url"
	"slices"

	"github.com/stoker-llm/stoker/internal/store/pool"
	"github.com/stoker-llm/stoker/internal/store/wire"
	"github.com/stoker-llm/stoker/kv"
)

const (
	changesInFrame = 4096
	// maxPendingChanges bounds what waits for a slow watcher, which beyond it starts over.
	maxPendingChanges = 1 << 18
)

// A watcher collects the changes to the blocks that one engine can load.
type watcher struct {
	store  *Store
	engine wire.Engine
	wake   chan struct{}
	// pageBlocks is listingPage, except in tests.
	pageBlocks int

	// session is the engine's newest, which may have ended. It is nil if there is none.
	session *Session
	kinds
	ranks   []uint32 // Empty while the engine has no session.
	pending []byte
	listing
	// stale means that the watcher is owed a new view, and no changes until then.
	stale bool
	reporting
}

func (s *Store) watch(engine wire.Engine) *watcher {
	s.mu.Lock()
	defer s.mu.Unlock()
	w := &watcher{store: s, engine: engine, wake: make(chan struct{}, 1), pageBlocks: listingPage}
	w.startOver()
	s.watchers = append(s.watchers, w)
	s.reviewWatchers()
	return w
}

func (w *watcher) close() {
	s := w.store
	s.mu.Lock()
	defer s.mu.Unlock()
	w.end()
	if w.reminder != nil {
		w.reminder.Stop()
	}
	s.watchers = slices.DeleteFunc(s.watchers, func(other *watcher) bool { return other == w })
}

func (w *watcher) startOver() {
	w.end()
	w.stale, w.pending, w.sent = true, nil, nil
	signal(w.wake)
}

// next waits for changes. If it returns a view too, they begin from an empty
// store, and the calls that follow return the rest of its blocks without waiting.
func (w *watcher) next(ctx context.Context) (view *wire.View, changes []byte, err error) {
	select {
	case <-ctx.Done():
		return nil, nil, ctx.Err()
	case <-w.wake:
	}
	w.store.mu.Lock()
	defer w.store.mu.Unlock()
	if w.stale {
		w.stale, view = false, &wire.View{Ranks: append([]uint32{}, w.ranks...)}
		w.owed, w.urgent, w.lastReport = true, true, nil
		if len(w.ranks) > 0 {
			w.cursor = w.store.pool.OpenCursor()
		}
	}
	if w.cursor != nil {
		w.listPage()
	}
	if w.cursor != nil {
		signal(w.wake)
	}
	changes, w.pending = w.pending, nil
	return view, changes, nil
}

func (w *watcher) follows(id pool.ID) bool {
	return len(w.ranks) > 0 && w.include(w.store.pool.Value(id).space)
}

// announce tells watchers that a block has entered a tier, or left it.
func (s *Store) announce(level kv.Tier, id pool.ID, removed bool) {
	for _, w := range s.watchers {
		switch {
		case w.stale || !w.follows(id):
		case len(w.pending) >= maxPendingChanges*wire.ChangeSize:
			w.startOver()
		case removed && w.sent.tiers(id)&only(level) != 0:
			w.sent.remove(level, id)
			w.pending = s.change(level, id, true).Append(w.pending)
			signal(w.wake)
		case !removed && !w.awaits(s.pool.Parent(id)):
			w.send(w.unsent(id), id)
			signal(w.wake)
		}
	}
}

// awaits reports whether the listing has yet to give the watcher a stored block.
func (w *watcher) awaits(id pool.ID) bool {
	return id != pool.None && w.follows(id) && w.sent.tiers(id) == 0
}

func (s *Store) change(level kv.Tier, id pool.ID, removed bool) wire.Change {
	b, parent := s.pool.Value(id), s.pool.Parent(id)
	c := wire.Change{Removed: removed, Tier: level, Local: b.local, Sequence: b.sequence}
	if parent != pool.None {
		c.HasParent, c.Parent = true, s.pool.Value(parent).sequence
	}
	return c
}

// reviewWatchers finds each watcher's engine among the sessions.
func (s *Store) reviewWatchers() {
	for _, w := range s.watchers {
		newest, ranks := viewOf(s.sessions, w.engine)
		if newest == nil {
			newest, ranks = viewOf(s.sharing.departed, w.engine)
		}
		var loaded kinds
		if newest != nil {
			loaded = newest.kinds
		}
		if newest != w.session || newest != nil && newest.members == 0 {
			w.session = newest
			w.owe(true)
		}
		if loaded != w.kinds || !slices.Equal(ranks, w.ranks) {
			w.kinds, w.ranks = loaded, ranks
			w.startOver()
		}
	}
}

// viewOf returns an engine's newest session, and its ranks that have
// that one's space. An engine and a router seldom spell a host alike, so failing
// the same id, the same port will do: a store serves one machine. An engine
// that gives no URL is known by its model.
func viewOf(sessions []*Session, engine wire.Engine) (newest *Session, ranks []uint32) {
	port := portOf(engine.URL)
	for _, same := range []func(wire.Engine) bool{
		func(e wire.Engine) bool { return e.Worker == engine.Worker },
		func(e wire.Engine) bool { return port != "" && portOf(e.URL) == port },
		func(e wire.Engine) bool { return e.URL == "" && e.Model != "" && e.Model == engine.Model },
	} {
		for _, session := range slices.Backward(sessions) {
			if same(session.engine) && (newest == nil || session.space == newest.space) {
				newest, ranks = cmp.Or(newest, session), append(ranks, session.engine.Rank)
			}
		}
		if ranks != nil {
			break
		}
	}
	slices.Sort(ranks)
	return newest, slices.Compact(ranks)
}

func portOf(address string) string {
	if u, err := url.Parse(address); err == nil {
		return u.Port()
	}
	return ""
}
