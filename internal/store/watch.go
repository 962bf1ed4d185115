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

	space   spaceID
	ranks   []uint32 // Empty while the engine has no session.
	pending []byte
	// stale means that the watcher is owed a new view, and no changes until then.
	stale bool
	// speeds are the latest measured, and sentSpeeds the latest that the watcher has.
	speeds, sentSpeeds wire.LoadSpeeds
}

func (s *Store) watch(engine wire.Engine) *watcher {
	s.mu.Lock()
	defer s.mu.Unlock()
	w := &watcher{store: s, engine: engine, wake: make(chan struct{}, 1)}
	w.startOver()
	s.watchers = append(s.watchers, w)
	s.reviewWatchers()
	return w
}

func (w *watcher) close() {
	s := w.store
	s.mu.Lock()
	defer s.mu.Unlock()
	s.watchers = slices.DeleteFunc(s.watchers, func(other *watcher) bool { return other == w })
}

func (w *watcher) startOver() {
	w.stale, w.pending = true, nil
	signal(w.wake)
}

// next waits for changes. If it returns a view too, they are all that the store holds.
func (w *watcher) next(ctx context.Context) (view *wire.View, changes []byte, err error) {
	select {
	case <-ctx.Done():
		return nil, nil, ctx.Err()
	case <-w.wake:
	}
	w.store.mu.Lock()
	defer w.store.mu.Unlock()
	if w.stale {
		w.stale = false
		return &wire.View{Ranks: append([]uint32{}, w.ranks...)}, w.snapshot(), nil
	}
	changes, w.pending = w.pending, nil
	return nil, changes, nil
}

// snapshot lists the disk first, since it has the prefixes of many host blocks.
func (w *watcher) snapshot() (changes []byte) {
	for _, level := range []kv.Tier{kv.Disk, kv.Host} {
		for id := range w.store.pool.All(level) {
			if w.follows(id) {
				changes = w.store.change(level, id, false).Append(changes)
			}
		}
	}
	return changes
}

func (w *watcher) follows(id pool.ID) bool {
	return len(w.ranks) > 0 && w.store.pool.Value(id).space == w.space
}

// announce tells watchers that a block has entered a tier, or left it.
func (s *Store) announce(level kv.Tier, id pool.ID, removed bool) {
	if len(s.watchers) == 0 {
		return
	}
	// A damaged block leaves only when its last lease ends. If it has been stored
	// anew by then, a watcher that never saw the old copy would remove the new one.
	again := s.pool.Find(s.pool.Key(id))
	confusing := removed && again != id && s.pool.Stored(level, again)
	for _, w := range s.watchers {
		switch {
		case w.stale || !w.follows(id):
		case confusing || len(w.pending) >= maxPendingChanges*wire.ChangeSize:
			w.startOver()
		default:
			w.pending = s.change(level, id, removed).Append(w.pending)
			signal(w.wake)
		}
	}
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
		space, ranks := s.viewOf(w.engine)
		if space != w.space || !slices.Equal(ranks, w.ranks) {
			w.space, w.ranks = space, ranks
			w.startOver()
		}
	}
}

// viewOf returns the namespace of an engine's newest session, and its ranks
// that have it. An engine and a router seldom spell a host alike, so failing
// the same id, the same port will do: a store serves one machine. An engine
// that gives no URL is known by its model.
func (s *Store) viewOf(engine wire.Engine) (space spaceID, ranks []uint32) {
	port := portOf(engine.URL)
	for _, same := range []func(wire.Engine) bool{
		func(e wire.Engine) bool { return e.Worker == engine.Worker },
		func(e wire.Engine) bool { return port != "" && portOf(e.URL) == port },
		func(e wire.Engine) bool { return e.URL == "" && e.Model != "" && e.Model == engine.Model },
	} {
		for _, session := range slices.Backward(s.sessions) {
			if same(session.engine) && (ranks == nil || session.space == space) {
				space, ranks = session.space, append(ranks, session.engine.Rank)
			}
		}
		if ranks != nil {
			break
		}
	}
	slices.Sort(ranks)
	return space, slices.Compact(ranks)
}

func portOf(address string) string {
	if u, err := url.Parse(address); err == nil {
		return u.Port()
	}
	return ""
}
