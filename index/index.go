// Package index tracks which KV caches hold which prompt prefixes.
//
// An [Index] mirrors the caches from their events. [Predictions] remembers
// where prompts were sent, for the time before events arrive and for engines
// that send none. Use one of each for a model and block size. Both are safe for
// concurrent use, and neither does I/O, reads a clock or starts a goroutine.
package index

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/stoker-llm/stoker/kv"
)

// Config configures an [Index] or [Predictions].
type Config struct {
	// MaxBlocks caps the entries, of which there is one for each block of each
	// source. At the cap, the least recently used are dropped, from the ends of
	// prompts inward. Zero or less means 2^25, and the most is 2^30.
	MaxBlocks int
}

func (c Config) maxBlocks() int {
	if c.MaxBlocks <= 0 {
		return 1 << 25
	}
	return min(c.MaxBlocks, 1<<30)
}

// Stats describes an [Index] or [Predictions]. The unsigned fields only grow.
type Stats struct {
	// Blocks is the sum of every source's blocks.
	Blocks int
	// Orphans is how many of them wait for an unknown ancestor.
	Orphans int
	// Bytes estimates the heap in use.
	Bytes int

	// Stored counts the blocks of Stored events, or those that recorded prompts added.
	Stored uint64
	// Removed counts the copies that Removed events took, or the predicted blocks that ended.
	Removed uint64
	// Unknown counts blocks that an event removed or copied but the source did not have.
	Unknown uint64
	// Dropped counts blocks that were forgotten to stay within MaxBlocks or the bound on orphans.
	Dropped uint64
	// Invalid counts events that were skipped for an unknown kind or tier, or
	// for Hashes that do not pair with Blocks.
	Invalid uint64
}

// An Index knows the blocks in each source's cache.
//
// A source matches a prompt as far as it has a chain of blocks, each the parent
// of the next, whose contents equal the prompt's. The order in which the blocks
// came and went makes no difference.
type Index struct {
	tree      tree
	maxBlocks int
	// clock ticks clockTicks times while maxBlocks blocks are stored.
	clock    atomic.Uint32
	shedding sync.Mutex
	_        [cacheLine]byte // Queries read nothing below.

	// A cache's lock is taken before mu, and before the tree's locks.
	mu     sync.Mutex
	caches map[kv.Source]*cache
	total  tally
	// shortcuts has some of the caches, for reading without the lock.
	shortcuts [256]atomic.Pointer[cache]
}

const clockTicks = 1024

// New returns an empty Index.
func New(config Config) *Index {
	return &Index{maxBlocks: config.maxBlocks(), caches: map[kv.Source]*cache{}}
}

// Apply applies events in order, and keeps none of their slices. Calls for
// different sources run side by side; the caller must keep the events of one
// source in order. Event IDs are not read. A concurrent query may see some of
// the events before others.
func (x *Index) Apply(events []kv.Event) {
	for len(events) > 0 {
		c := x.open(events[0].Source)
		if x.update(c, func() { events = c.apply(events) }) {
			x.shed()
		}
	}
}

// open returns the cache of a source, which it adds if need be.
func (x *Index) open(source kv.Source) *cache {
	shortcut := x.shortcut(source)
	if c := shortcut.Load(); c != nil && c.source == source {
		return c
	}
	x.mu.Lock()
	defer x.mu.Unlock()
	c := x.caches[source]
	if c == nil {
		c = &cache{source: source, index: x, dir: newDirectory()}
		x.caches[source] = c
	}
	shortcut.Store(c)
	return c
}

func (x *Index) shortcut(source kv.Source) *atomic.Pointer[cache] {
	return &x.shortcuts[uint8(mix(uint64(source.Worker)^uint64(source.Rank)<<20))]
}

// update runs change with c locked, unless c has left the index, and publishes
// the outcome. It reports whether the index is then over one of its bounds.
func (x *Index) update(c *cache, change func()) (over bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return false
	}
	change()
	c.settle()
	c.dir.shrink(c.tally.entries)
	now, old := &c.tally, &c.counted
	now.orphans = len(c.orphans.byHash)
	now.bytes = now.runBytes + c.dir.bytes() + now.orphans*orphanBytes
	if blocks := now.held + now.orphans; blocks != old.held+old.orphans {
		c.blocks.Store(int64(blocks))
	}
	if now.host != old.host || now.disk != old.disk {
		c.host.Store(int64(now.host))
		c.disk.Store(int64(now.disk))
	}

	x.mu.Lock()
	defer x.mu.Unlock()
	if c.closed {
		delete(x.caches, c.source)
		x.shortcut(c.source).CompareAndSwap(c, nil)
	}
	x.total.held += now.held - old.held
	x.total.entries += now.entries - old.entries
	x.total.orphans += now.orphans - old.orphans
	x.total.bytes += now.bytes - old.bytes
	x.total.stored += now.stored - old.stored
	x.total.removed += now.removed - old.removed
	x.total.unknown += now.unknown - old.unknown
	x.total.dropped += now.dropped - old.dropped
	x.total.invalid += now.invalid - old.invalid
	*old = *now
	if tick := uint32(x.total.stored / uint64(x.maxBlocks/clockTicks+1)); tick != x.clock.Load() {
		x.clock.Store(tick)
	}
	return x.total.entries+x.total.orphans > x.maxBlocks || x.total.orphans > x.maxOrphans()
}

// RemoveRank forgets one source. A later event starts it afresh.
func (x *Index) RemoveRank(source kv.Source) {
	if c := x.lookup(source); c != nil {
		x.update(c, func() {
			c.clear(anyTier | anyState)
			c.closed = true
		})
	}
}

// RemoveWorker forgets every rank of a worker.
func (x *Index) RemoveWorker(worker kv.WorkerID) {
	for _, c := range x.all() {
		if c.source.Worker == worker {
			x.RemoveRank(c.source)
		}
	}
}

// Blocks returns how many blocks a source has on any tier, orphans included.
func (x *Index) Blocks(source kv.Source) int {
	if c := x.lookup(source); c != nil {
		return int(c.blocks.Load())
	}
	return 0
}

// Offloaded returns how many of a source's Blocks have no copy on the device:
// those on the host, and those on disk alone. Orphans count in neither.
func (x *Index) Offloaded(source kv.Source) (host, disk int) {
	if c := x.lookup(source); c != nil {
		return int(c.host.Load()), int(c.disk.Load())
	}
	return 0, 0
}

// Stats returns the index's current figures.
func (x *Index) Stats() Stats {
	t := x.totals()
	return Stats{
		Blocks: t.held + t.orphans, Orphans: t.orphans, Bytes: t.bytes + x.tree.size(),
		Stored: t.stored, Removed: t.removed, Unknown: t.unknown, Dropped: t.dropped, Invalid: t.invalid,
	}
}

func (x *Index) totals() tally {
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.total
}

func (x *Index) lookup(source kv.Source) *cache {
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.caches[source]
}

// all returns the caches in the order of their sources.
func (x *Index) all() []*cache {
	x.mu.Lock()
	caches := slices.Collect(maps.Values(x.caches))
	x.mu.Unlock()
	slices.SortFunc(caches, func(a, b *cache) int { return compareSources(a.source, b.source) })
	return caches
}
