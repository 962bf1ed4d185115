// Package store keeps the KV blocks that engines evict, in shared host memory
// and on disk, and gives them back.
//
// The pool package decides which blocks to keep. This one gives them pages,
// moves their bytes between the tiers, and serves them to clients.
package store

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/zeebo/xxh3"

	"github.com/stoker-llm/stoker/internal/store/disk"
	"github.com/stoker-llm/stoker/internal/store/pool"
	"github.com/stoker-llm/stoker/kv"
)

const (
	pageSize = disk.PageSize
	// closeGrace is how long Close goes on writing queued blocks to disk.
	closeGrace = 10 * time.Second
)

// A Key is 128 bits of a cryptographic hash over all that decides a block's
// bytes. The zero Key is the parent of a prompt's first block.
type Key = [16]byte

// Config describes a store.
type Config struct {
	HostBytes int64
	// Disk is nil for no disk tier. The store owns it, even if Open fails.
	// DiskBytes caps its files.
	Disk      disk.Folder
	DiskBytes int64
	// DiskTurnover is how many times a day blocks that have not been reused may fill the disk.
	DiskTurnover float64
	Eviction     pool.Eviction
	// Log may be nil.
	Log *slog.Logger
}

// Stats holds what is not about one tier. All but the first three fields only grow.
type Stats struct {
	Sessions, Leases, Queued int
	// Misses counts the blocks that lookups did not find, Onboarded those read
	// from disk, and Damaged the reads that failed.
	Misses, Onboarded, Damaged int64
	// Prefetches counts the hints that began to read from disk.
	Prefetches   int64
	WrittenBytes int64
	// These count the blocks that were not written to disk, by cause.
	OverBudget, QueueFull, WriteErrors int64
}

// A Store is safe for concurrent use.
type Store struct {
	log     *slog.Logger
	id      string
	started time.Time
	warned  sync.Map // When each message was last logged.
	memory  sharedMemory
	volume  *disk.Volume
	readers chan struct{} // One token for each read in progress.
	// writing is held, before mu, by whoever changes the volume.
	writing chan struct{}
	life    context.Context // It ends when Close begins.
	stop    context.CancelFunc
	tasks   sync.WaitGroup
	sources []Source

	// mu guards the rest, and every session. No I/O happens under it.
	mu         sync.Mutex
	host, disk *tier // disk may be nil.
	pool       *pool.Pool[Key, block]
	spaces     []space
	spaceIDs   map[space]spaceID
	copies     []int // How many each space has stored, in all tiers.
	onboarding map[pool.ID]*onboarding
	offload    offloader
	inbound    inbound
	hashes     hashTable
	sharing    sharing
	diskSpeed  speed
	sessions   []*Session // Oldest first.
	watchers   []*watcher
	stats      Stats
}

// Open returns a store with an empty host tier, and whatever the disk holds.
func Open(config Config) (*Store, error) {
	s, err := newStore(config)
	if err != nil {
		if config.Disk != nil {
			config.Disk.Close()
		}
		return nil, err
	}
	if config.Disk != nil {
		if err := s.openDisk(config); err != nil {
			return nil, errors.Join(fmt.Errorf("the disk tier: %w", err), s.memory.close())
		}
		s.indexHashes()
		s.tasks.Go(func() { s.runOffloads(s.life) })
	}
	return s, nil
}

func newStore(config Config) (_ *Store, err error) {
	if config.HostBytes < pageSize {
		return nil, fmt.Errorf("the host tier needs at least %d bytes", pageSize)
	}
	s := &Store{
		log: cmp.Or(config.Log, slog.New(slog.DiscardHandler)), started: time.Now(), id: rand.Text()[:16],
		readers: make(chan struct{}, parallelIO), writing: make(chan struct{}, 1),
		host:     newTier(kv.Host, uint32(min(config.HostBytes/pageSize, disk.MaxPages))),
		spaceIDs: map[space]spaceID{}, onboarding: map[pool.ID]*onboarding{},
	}
	s.life, s.stop = context.WithCancel(context.Background())
	blocks := pool.Config[Key]{Eviction: config.Eviction, Hash: hashKey, Freed: s.freed}
	blocks.Capacity[kv.Host] = int64(s.host.pages)
	if config.Disk != nil {
		s.disk = newTier(kv.Disk, disk.PagesWithin(config.DiskBytes))
		if s.disk.pages == 0 {
			return nil, fmt.Errorf("a disk tier of %d bytes has no room for a block", config.DiskBytes)
		}
		blocks.Capacity[kv.Disk] = int64(s.disk.pages)
	}
	s.pool = pool.New[Key, block](blocks)
	s.memory, err = newSharedMemory(int(s.host.pages) * pageSize)
	if err != nil {
		return nil, fmt.Errorf("the host tier: %w", err)
	}
	return s, nil
}

// hashKey keeps the tables quick even for a client whose keys are not evenly spread.
func hashKey(key Key) uint64 { return xxh3.Hash(key[:]) }

// Close writes out queued blocks, for a few seconds at most, and frees
// everything. Serve must have returned, and every other call too.
func (s *Store) Close() (err error) {
	grace, cancel := context.WithTimeout(context.Background(), closeGrace)
	defer cancel()
	s.stop()
	s.tasks.Wait()
	s.mu.Lock()
	s.letGoOfKept(nil)
	for _, c := range s.sharing.departed {
		c.forget.Stop()
	}
	for space := range s.sharing.futile {
		s.forgive(space)
	}
	s.mu.Unlock()
	if s.volume != nil {
		if err = s.Flush(grace); grace.Err() != nil {
			err = s.volume.Sync()
		}
		err = errors.Join(err, s.volume.Close())
	}
	return errors.Join(err, s.memory.close())
}

// Stats returns the counts as they are now.
func (s *Store) Stats() Stats {
	s.mu.Lock()
	defer s.mu.Unlock()
	stats := s.stats
	stats.Sessions, stats.Queued = len(s.sessions), len(s.offload.queue)
	for _, session := range s.sessions {
		stats.Leases += len(session.leases)
	}
	return stats
}

// warn logs each message at most once a minute.
func (s *Store) warn(message string, args ...any) {
	if last, ok := s.warned.Load(message); !ok || time.Since(last.(time.Time)) > time.Minute {
		s.warned.Store(message, time.Now())
		s.log.Warn(message, args...)
	}
}
