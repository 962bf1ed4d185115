package store

import (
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

	kinds
	ranks   []uint32 // Empty while the engine has no session.
	pending []byte
	listing
	// stale means that the watcher is owed a new view, and no changes until then.
	stale bool
	// speeds are the latest measured, and sentSpeeds the latest that the watcher has.
	speeds, sentSpeeds wire.LoadSpeeds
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

// announceSpeeds tells the watchers of a session's namespace how fast its loads are.
func (c *Session) announceSpeeds() {
	perByte := float64(c.engine.BlockTokens) / float64(c.engine.BlockBytes)
	speeds := wire.LoadSpeeds{Host: c.hostSpeed.value() * perByte, Disk: c.store.diskSpeed.value() * perByte}
	for _, w := range c.store.watchers {
		if w.space == c.space && len(w.ranks) > 0 && w.speeds != speeds {
			w.speeds = speeds
			signal(w.wake)
		}
	}
}

// newSpeeds returns the speeds, and whether they have changed since the last call.
func (w *watcher) newSpeeds() (speeds wire.LoadSpeeds, changed bool) {
	w.store.mu.Lock()
	defer w.store.mu.Unlock()
	changed, w.sentSpeeds = w.speeds != w.sentSpeeds, w.speeds
	return w.speeds, changed
}

// reviewWatchers finds each watcher's engine among the sessions.
func (s *Store) reviewWatchers() {
	for _, w := range s.watchers {
		loaded, ranks := s.viewOf(w.engine)
		if loaded != w.kinds || !slices.Equal(ranks, w.ranks) {
			w.kinds, w.ranks = loaded, ranks
			w.startOver()
		}
	}
}

// viewOf returns the spaces of an engine's newest session, and its ranks
// that have them. An engine and a router seldom spell a host alike, so failing
// the same id, the same port will do: a store serves one machine. An engine
// that gives no URL is known by its model.
func (s *Store) viewOf(engine wire.Engine) (loaded kinds, ranks []uint32) {
	port := portOf(engine.URL)
	for _, same := range []func(wire.Engine) bool{
		func(e wire.Engine) bool { return e.Worker == engine.Worker },
		func(e wire.Engine) bool { return port != "" && portOf(e.URL) == port },
		func(e wire.Engine) bool { return e.URL == "" && e.Model != "" && e.Model == engine.Model },
	} {
		for _, session := range slices.Backward(s.sessions) {
			if same(session.engine) && (ranks == nil || session.space == loaded.space) {
				loaded, ranks = session.kinds, append(ranks, session.engine.Rank)
			}
		}
		if ranks != nil {
			break
		}
	}
	slices.Sort(ranks)
	return loaded, slices.Compact(ranks)
}

func portOf(address string) string {
	if u, err := url.Parse(address); err == nil {
		return u.Port()
	}
	return ""
}
