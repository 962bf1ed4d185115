package store

import (
	"context"
	"maps"
	"slices"
	"sync"
	"testing"

	"github.com/stoker-llm/stoker/internal/store/wire"
	"github.com/stoker-llm/stoker/kv"
)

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
