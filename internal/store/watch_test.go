package store

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"testing"

	"github.com/stoker-llm/stoker/internal/store/wire"
	"github.com/stoker-llm/stoker/kv"
)

func TestWatcherFindsItsEngine(t *testing.T) {
	s := open(t, pagesConfig(4, 0, nil))
	for rank, e := range []wire.Engine{
		{Worker: "a", URL: "http://localhost:8000", Model: "m"},
		{Worker: "a", URL: "http://localhost:8000", Model: "m"},
		{Worker: "b", URL: "http://localhost:8001", Model: "m"},
		{Worker: "random", Model: "n"},
	} {
		e.Rank, e.BlockBytes, e.Namespace = uint32(rank), 1, engineOf(e.Model, 1).Namespace
		must(s.Hello(e))
	}
	for watched, want := range map[wire.Engine]string{
		{Worker: "a", URL: "http://10.0.0.5:8001"}:             "[0 1]",
		{Worker: "x", URL: "http://10.0.0.5:8001"}:             "[2]",
		{Worker: "x", URL: "http://10.0.0.5:8002", Model: "n"}: "[3]",
		{Worker: "x", URL: "http://10.0.0.5:8002", Model: "m"}: "[]",
	} {
		view, _, err := s.watch(watched).next(t.Context())
		ok(t, err)
		equal(t, fmt.Sprint("ranks of ", watched), fmt.Sprint(view.Ranks), want)
	}
}

func TestSlowWatcherStartsOver(t *testing.T) {
	s := open(t, pagesConfig(4, 0, nil))
	c, w := connect(t, s, "m", 1), s.watch(wire.Engine{Worker: "m"})
	_, _, _ = w.next(t.Context())
	w.pending = make([]byte, maxPendingChanges*wire.ChangeSize)
	c.put("ab")
	if view, changes, _ := w.next(t.Context()); view == nil || len(changes) != 2*wire.ChangeSize {
		t.Errorf("got the view %v and %d bytes of changes; want a view and two blocks", view, len(changes))
	}
}

// A mirror rebuilds one model's blocks from a watcher's changes.
type mirror struct {
	t       *testing.T
	watcher *watcher
	session client
	stop    func()
	held    map[placed]int
}

type placed struct {
	tier kv.Tier
	hash kv.SequenceHash
}

func newMirror(t *testing.T, s *Store, model string) *mirror {
	m := &mirror{t: t, session: connect(t, s, model, blockSizes[model]), watcher: s.watch(wire.Engine{Worker: model}), held: map[placed]int{}}
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		for m.step(ctx) {
		}
	})
	m.stop = func() { cancel(); running.Wait() }
	return m
}

func (m *mirror) step(ctx context.Context) bool {
	view, changes, err := m.watcher.next(ctx)
	if view != nil {
		clear(m.held)
	}
	for b := range slices.Chunk(changes, wire.ChangeSize) {
		c := must(wire.DecodeChange(b))
		at := placed{c.Tier, c.Sequence}
		if c.Removed {
			if m.held[at]--; m.held[at] <= 0 {
				delete(m.held, at)
			}
			continue
		}
		if m.held[at]++; view == nil && c.HasParent && m.held[placed{kv.Host, c.Parent}]+m.held[placed{kv.Disk, c.Parent}] == 0 {
			m.t.Error("a block was announced before its parent")
		}
	}
	return err == nil
}

// compare ends the mirror. The store must be idle.
func (m *mirror) compare() {
	m.stop()
	signal(m.watcher.wake)
	m.step(context.Background())
	s, want := m.watcher.store, map[placed]int{}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, level := range []kv.Tier{kv.Host, kv.Disk} {
		for id := range s.pool.All(level) {
			if m.session.owns(id) {
				want[placed{level, s.pool.Value(id).sequence}]++
			}
		}
	}
	if !maps.Equal(m.held, want) {
		m.t.Errorf("the changes add up to %d blocks, which are not the store's %d", len(m.held), len(want))
	}
}
