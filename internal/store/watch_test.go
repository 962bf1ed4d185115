package store

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"testing/synctest"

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
	for watched, want := range map[*wire.Engine]string{
		{Worker: "a", URL: "http://10.0.0.5:8001"}:             "[0 1]",
		{Worker: "x", URL: "http://10.0.0.5:8001"}:             "[2]",
		{Worker: "x", URL: "http://10.0.0.5:8002", Model: "n"}: "[3]",
		{Worker: "x", URL: "http://10.0.0.5:8002", Model: "m"}: "[]",
	} {
		view, _, err := s.watch(*watched).next(t.Context())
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

// TestPagesAddUpToTheStore stores, loads, evicts and damages blocks between the pages of listings.
func TestPagesAddUpToTheStore(t *testing.T) {
	for seed := *firstSeed; seed < *firstSeed+*seeds; seed++ {
		synctest.Test(t, func(t *testing.T) { interleave(t, rand.New(rand.NewPCG(uint64(seed), 0))) })
		if t.Failed() {
			t.Fatalf("replay with -seed=%d -seeds=1", seed)
		}
	}
}

func interleave(t *testing.T, rng *rand.Rand) {
	s := open(t, pagesConfig(20+rng.IntN(100), 20+rng.IntN(200), newMemFolder()))
	m, other := mirrorOf(t, s, "medium", 1+rng.IntN(4)), connect(t, s, "other", pageSize)
	c := m.session
	var reading, writing LeaseID
	actions := []func(prompt string){
		func(prompt string) { c.put(prompt) },
		func(prompt string) { other.put(prompt) },
		func(prompt string) { c.get(prompt) },
		func(prompt string) { // A write that spans pages.
			if writing != 0 {
				_ = c.Commit(writing) // Its prefix may have been damaged.
			}
			writing, _, _ = c.write(prompt, 0)
		},
		func(prompt string) { // A lease keeps damaged blocks, perhaps until they are stored anew.
			if reading != 0 {
				ok(t, c.Release(reading))
			}
			reading, _ = c.Lookup(keysOf(c.chain(prompt)))
		},
		func(prompt string) { // Damage, or an eviction from the middle of a prompt.
			s.mu.Lock()
			defer s.mu.Unlock()
			s.pool.Remove(kv.Host+kv.Tier(rng.IntN(2)), s.pool.Find(c.chain(prompt)[rng.IntN(len(prompt))].Key))
		},
	}
	change := func(times int) {
		for range times {
			actions[rng.IntN(len(actions))](randomPrompt(rng))
			synctest.Wait()
		}
	}
	for range 20 {
		change(30)
		m.watcher.startOver()
		for m.step(t.Context()); m.watcher.cursor != nil; m.step(t.Context()) {
			change(rng.IntN(4))
		}
		change(10)
		for _, lease := range []LeaseID{reading, writing} {
			if lease != 0 {
				ok(t, c.Release(lease))
			}
		}
		reading, writing = 0, 0
		idle(t, s)
		m.compare()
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

// mirrorOf returns a mirror that follows only when step is called.
func mirrorOf(t *testing.T, s *Store, model string, pageBlocks int) *mirror {
	m := &mirror{t: t, session: connect(t, s, model, blockSizes[model]), watcher: s.watch(wire.Engine{Worker: model}), stop: func() {}, held: map[placed]int{}}
	m.watcher.pageBlocks = pageBlocks
	return m
}

// newMirror returns a mirror that follows in the background.
func newMirror(t *testing.T, s *Store, model string) *mirror {
	m := mirrorOf(t, s, model, 2)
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
			m.held[at]--
			if m.held[at] < 0 {
				m.t.Error("a block was removed that had not been announced")
			}
			if m.held[at] <= 0 {
				delete(m.held, at)
			}
			continue
		}
		m.held[at]++
		if c.HasParent && m.held[placed{kv.Host, c.Parent}]+m.held[placed{kv.Disk, c.Parent}] == 0 {
			m.t.Error("a block was announced before its parent")
		}
	}
	return err == nil
}

// compare stops the mirror, and lets it catch up. The store must be idle.
func (m *mirror) compare() {
	m.stop()
	for len(m.watcher.wake) > 0 {
		m.step(context.Background())
	}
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
