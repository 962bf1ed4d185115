package store

import (
	"context"
	"slices"
	"sync"
	"time"
)

// A Source is a place beyond this machine that has blocks. It brings them with
// Expect, and reads the store's with Chain and Lend. The store calls it with no
// lock held. It must have stopped before the store is closed.
type Source interface {
	// Missed tells of an Await that lacks blocks which nothing is bringing. The engine
	// waits for an arrival that is expected and named before Missed returns. It must not block.
	Missed(Miss)
	// Reused tells of the keys of a prefix that a lookup has hit, which it may keep but not change. It must not block.
	Reused(Space, []Key)
	// Drain takes what it can of Sole, and returns when it is done or ctx ends.
	Drain(ctx context.Context)
}

// A Miss is a prompt of which the store has too little.
type Miss struct {
	Space Space
	// Keys are the whole prompt's. They must not be changed.
	Keys []Key
	// Stored counts the leading blocks that the store has, and OnDevice those that the
	// engine has. Only blocks beyond both save time, but all beyond Stored must be brought.
	Stored, OnDevice int
	// PerBlock is how long the engine takes to compute a block, or 0 if it does not know.
	PerBlock time.Duration
}

// AddSource must be called before Serve.
func (s *Store) AddSource(source Source) { s.sources = append(s.sources, source) }

// Drain lets every source take blocks, until all are done or ctx ends. The store
// goes on serving, but takes no more blocks that no request waits for.
func (s *Store) Drain(ctx context.Context) {
	s.mu.Lock()
	s.inbound.draining = true
	for _, a := range s.inbound.running {
		if !a.want.Live {
			a.cancel(ErrUnwanted)
		}
	}
	s.mu.Unlock()
	var sources sync.WaitGroup
	for _, source := range s.sources {
		sources.Go(func() { source.Drain(ctx) })
	}
	sources.Wait()
}

func (s *Store) tellReused(space Space, keys []Key) {
	if len(s.sources) == 0 || len(keys) == 0 {
		return
	}
	keys = slices.Clone(keys)
	for _, source := range s.sources {
		source.Reused(space, keys)
	}
}
