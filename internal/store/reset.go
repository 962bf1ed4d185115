package store

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/stoker-llm/stoker/internal/store/disk"
	"github.com/stoker-llm/stoker/internal/store/pool"
	"github.com/stoker-llm/stoker/kv"
)

// ErrInUse means that a tier cannot be reset, since it has active blocks.
var ErrInUse = errors.New("active blocks")

// A Status describes one tier.
type Status struct {
	// ActiveBlocks are leased, being written or waiting for the disk. EmptyBlocks is how many more of
	// BlockBytes would fit: the size of the newest engine's, or else of those held.
	ActiveBlocks, InactiveBlocks, EmptyBlocks, BlockBytes int
	UsedBytes, CapacityBytes                              int64
	// Hits, Stored and Evicted count blocks, and only grow.
	Hits, Stored, Evicted int64
}

// Status reports false for a tier that the store does not have.
func (s *Store) Status(level kv.Tier) (Status, bool) {
	t := s.tier(level)
	if t == nil {
		return Status{}, false
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	p := s.pool.Status(level)
	blockBytes := pageSize * cmp.Or(int(p.Used)/max(p.Active+p.Inactive, 1), 1)
	if n := len(s.sessions); n > 0 {
		blockBytes = s.sessions[n-1].engine.BlockBytes
	}
	return Status{
		ActiveBlocks: p.Active, InactiveBlocks: p.Inactive, EmptyBlocks: int(t.free.pages / disk.Pages(uint32(blockBytes))), BlockBytes: blockBytes,
		UsedBytes: p.Used * pageSize, CapacityBytes: int64(t.pages) * pageSize,
		Hits: t.hits, Stored: t.stored, Evicted: t.evicted,
	}, true
}

// Reset empties a tier that the store has. It waits for writes to disk that have
// begun, but fails with ErrInUse for blocks that a client holds.
func (s *Store) Reset(ctx context.Context, level kv.Tier) error {
	t := s.tier(level)
	return s.withoutArrivals(ctx, func() error {
		if err := s.empty(t); err != nil || t != s.disk {
			return err
		}
		return errors.Join(s.volume.Clear(), s.volume.Sync())
	})
}

func (s *Store) empty(t *tier) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.letGoOfQueue()
	if active := s.pool.Status(t.level).Active; active > 0 {
		return fmt.Errorf("the %s pool has %d %w", t.level, active, ErrInUse)
	}
	for _, w := range s.watchers {
		w.startOver()
	}
	s.pool.Reset(t.level)
	if o := &s.offload; t == s.disk {
		o.stale, o.freeSlots, o.nextSlot, o.written = nil, nil, 0, 0
	}
	return nil
}

// An Outcome is what became of the blocks that have one sequence hash.
type Outcome uint8

// The outcomes.
const (
	NotFound Outcome = iota
	WasReset
	// InUse means that one of them is active, or that an active block would go with it.
	InUse
)

// ResetBlocks takes blocks out of a tier that the store has. Where that was the
// last copy of one, the blocks that follow it go too.
func (s *Store) ResetBlocks(ctx context.Context, level kv.Tier, hashes []kv.SequenceHash) (map[kv.SequenceHash]Outcome, error) {
	outcomes := make(map[kv.SequenceHash]Outcome, len(hashes))
	for _, hash := range hashes {
		outcomes[hash] = NotFound
	}
	return outcomes, s.withoutArrivals(ctx, func() error {
		s.removeBlocks(level, outcomes)
		if level != kv.Disk {
			return nil
		}
		return s.sync()
	})
}

func (s *Store) removeBlocks(level kv.Tier, outcomes map[kv.SequenceHash]Outcome) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.letGoOfQueue()
	var ids []pool.ID
	var hashes []kv.SequenceHash
	for id := range s.pool.All(level) {
		hash := s.pool.Value(id).sequence
		if _, wanted := outcomes[hash]; wanted {
			ids, hashes = append(ids, id), append(hashes, hash)
		}
	}
	for i, inUse := range s.pool.ResetBlocks(level, ids) {
		if inUse {
			outcomes[hashes[i]] = InUse
		} else if outcomes[hashes[i]] == NotFound {
			outcomes[hashes[i]] = WasReset
		}
	}
}
