// Package pool keeps track of the KV blocks in the tiers of one cache, and
// chooses which to evict. It holds no bytes, does no I/O and has no clock: times
// are durations since any fixed moment, and do not go back.
//
// A block has one key, and at most one copy in each tier. A copy goes from
//
//	empty ─Begin─▶ being written ─Commit─▶ active ◀─Match, Hold, Release─▶ inactive ─Evict─▶ empty
//
// A hold is on a block, and makes all its copies active. A block is stored only
// while its parent is stored, in any tier: when the last copy of a block goes,
// so does everything that follows it.
package pool

import (
	"errors"
	"iter"
	"time"

	"github.com/stoker-llm/stoker/kv"
)

// An ID names a block while it is held or has a copy. It is then used again.
type ID uint32

// None is no block, and the parent of a prompt's first block.
const None ID = 0

// The errors of Begin.
var (
	ErrStored = errors.New("the tier already has the block")
	ErrBusy   = errors.New("the block is being written or removed")
	ErrFull   = errors.New("the tier has no block to give")
	ErrOrphan = errors.New("the block's parent is gone")
)

const tierCount = kv.Disk + 1

// Config describes a pool with keys of type K.
type Config[K comparable] struct {
	// Capacity is the size of each tier, in the unit of blocks' sizes. A tier with none is absent.
	Capacity [tierCount]int64
	Eviction Eviction
	// Hash returns 64 evenly spread bits of a key.
	Hash func(K) uint64
	// Chained promises that a key always comes with the same parent, and gives up
	// Find. Most blocks then stay out of the hash table, whose cache misses are
	// most of a pool's time.
	Chained bool
	// Freed, if set, is called whenever a copy gives up its space, children before
	// parents. Committed is false for a copy that was never stored. It may read
	// the block's Key, Size and Value, and must not change the pool.
	Freed func(tier kv.Tier, id ID, committed bool)
}

// A tierSet has a bit for each tier.
type tierSet uint8

func (s tierSet) has(tier kv.Tier) bool { return s>>tier&1 != 0 }

type block[K comparable, V any] struct {
	value V
	key   K
	used  time.Duration // no two calls give the same
	chain ID            // the next block in its bucket, or the next unused ID
	// The tree of prefixes. Children are a doubly linked list.
	parent, child, next, prev ID
	holds, size               uint32
	// A copy that is present takes space. It is stored, being written, or else
	// removed and waiting for the last hold to end.
	present, stored, writing tierSet
	gone                     bool // out of the table and the tree
	listed                   bool // in the table
	spare                    bool // another machine has taken it over since its last use
	trait                    trait
}

// A Pool gives each block a value of type V for the caller's use. If K and V have
// no pointers, nor have its tables. It is not safe for concurrent use.
type Pool[K comparable, V any] struct {
	config  Config[K]
	blocks  []block[K, V] // by ID
	buckets []ID
	unused  ID
	tiers   [tierCount]tier
	clock   time.Duration
	learner *learner // nil for LRU
	cursors []*Cursor[K, V]
}

// New returns an empty pool. Its tables grow with the blocks in it.
func New[K comparable, V any](config Config[K]) *Pool[K, V] {
	p := &Pool[K, V]{config: config, blocks: make([]block[K, V], 1)}
	if config.Eviction == Learned {
		p.learner = newLearner()
	}
	p.Grow(15)
	return p
}

// Find returns the block that is stored or being written under a key, or None.
// It does not count as a use.
func (p *Pool[K, V]) Find(key K) ID {
	if p.config.Chained {
		panic("pool: Find in a chained pool")
	}
	return p.search(key)
}

// Child is Find for a caller that knows the block's parent.
func (p *Pool[K, V]) Child(parent ID, key K) ID {
	if p.config.Chained {
		if id := p.blocks[parent].child; id == None || p.blocks[id].key == key {
			return id
		}
	}
	return p.search(key)
}

// Match holds the longest stored prefix of a prompt, across tiers, and appends
// its blocks to ids. Call it once for a request, with the keys of all the
// prompt's whole blocks: eviction learns from those that miss too.
func (p *Pool[K, V]) Match(now time.Duration, keys []K, ids []ID) []ID {
	first, id := len(ids), None
	for _, key := range keys {
		if id = p.Child(id, key); p.blocks[id].stored == 0 {
			break
		}
		p.Hold(id)
		ids = append(ids, id)
	}
	if p.learner != nil {
		p.learn(now, keys, ids[first:])
	}
	p.Touch(now, ids[first:]...)
	return ids
}

// Begin takes space in a tier for a copy of a block, evicting if it must, and
// holds the block. Commit or Abort ends the write, and Release the hold. The
// parent may itself be being written. For a block that another tier has, parent
// and size are ignored.
//
// After an error nothing is held. ErrStored and ErrBusy come with the block's ID.
func (p *Pool[K, V]) Begin(now time.Duration, tier kv.Tier, key K, parent ID, size uint32) (ID, error) {
	id, keep := p.Child(parent, key), parent
	switch b := &p.blocks[id]; {
	case b.stored.has(tier):
		return id, ErrStored
	case b.present.has(tier) || id != None && b.stored == 0:
		return id, ErrBusy
	case id != None:
		keep, size = id, b.size
	case p.blocks[parent].gone:
		return None, ErrOrphan
	}
	if !p.makeRoom(now, tier, size, keep) {
		return None, ErrFull
	}
	if id == None {
		id = p.insert(now, key, parent, size)
	}
	p.Hold(id)
	b, t := &p.blocks[id], &p.tiers[tier]
	b.present |= 1 << tier
	b.writing |= 1 << tier
	t.used += int64(size)
	t.copies++
	t.held++
	if b.parent != None {
		t.places[b.parent].children++
		p.withdraw(t, b.parent)
	}
	return id, nil
}

// Commit makes a copy from Begin stored. Commit parents first: if the block's
// prefix is not stored, Commit aborts instead and reports false.
func (p *Pool[K, V]) Commit(tier kv.Tier, id ID) bool {
	b := p.written(tier, id)
	if b.gone || b.parent != None && p.blocks[b.parent].stored == 0 {
		p.Abort(tier, id)
		return false
	}
	b.writing &^= 1 << tier
	b.stored |= 1 << tier
	return true
}

// Abort frees a copy from Begin at once.
func (p *Pool[K, V]) Abort(tier kv.Tier, id ID) {
	if b := p.written(tier, id); b.stored == 0 && !b.gone {
		p.prune(id)
	}
	p.free(tier, id)
}

func (p *Pool[K, V]) written(tier kv.Tier, id ID) *block[K, V] {
	b := &p.blocks[id]
	if !b.writing.has(tier) {
		panic("pool: the block is not being written")
	}
	return b
}

// Hold makes a block active until a matching Release. It does not count as a use.
func (p *Pool[K, V]) Hold(id ID) {
	b := &p.blocks[id]
	b.holds++
	if b.holds > 1 {
		return
	}
	for tier := range tierCount {
		if b.present.has(tier) {
			p.tiers[tier].held++
			p.withdraw(&p.tiers[tier], id)
		}
	}
}

// Touch makes held blocks the most recently used, as Match and Begin do.
func (p *Pool[K, V]) Touch(now time.Duration, ids ...ID) {
	now = p.tick(now)
	for _, id := range ids {
		if p.blocks[id].holds == 0 {
			panic("pool: Touch of a block that is not held")
		}
		p.blocks[id].used, p.blocks[id].spare = now, false
	}
}

// Release ends one hold on each block.
func (p *Pool[K, V]) Release(ids ...ID) {
	for _, id := range ids {
		b := &p.blocks[id]
		if b.holds == 0 || b.holds == 1 && b.writing != 0 {
			panic("pool: Release of a block that is not held, or is still being written")
		}
		b.holds--
		if b.holds > 0 {
			continue
		}
		for tier := range tierCount {
			if b.present.has(tier) {
				p.tiers[tier].held--
				p.offer(tier, id)
			}
		}
		if b.present != b.stored || b.gone {
			p.sweep(id)
		}
	}
}

func (p *Pool[K, V]) tick(now time.Duration) time.Duration {
	p.clock = max(now, p.clock+1)
	return p.clock
}

// Key returns a block's key.
func (p *Pool[K, V]) Key(id ID) K { return p.blocks[id].key }

// Size returns the space that each copy of a block takes.
func (p *Pool[K, V]) Size(id ID) uint32 { return p.blocks[id].size }

// Parent returns the block before a block. It is None for one that is first, or no longer stored.
func (p *Pool[K, V]) Parent(id ID) ID { return p.blocks[id].parent }

// Value returns the caller's data for a block, zero at first. The pointer is good until the next Begin or Grow.
func (p *Pool[K, V]) Value(id ID) *V { return &p.blocks[id].value }

// Stored reports whether a tier has a committed copy of a block. It is false for None.
func (p *Pool[K, V]) Stored(tier kv.Tier, id ID) bool { return p.blocks[id].stored.has(tier) }

// Writing reports whether a tier's copy of a block is being written.
func (p *Pool[K, V]) Writing(tier kv.Tier, id ID) bool { return p.blocks[id].writing.has(tier) }

// Active reports whether a block is held.
func (p *Pool[K, V]) Active(id ID) bool { return p.blocks[id].holds > 0 }

// All yields the blocks stored in a tier, parents before children. The pool must not change meanwhile.
func (p *Pool[K, V]) All(tier kv.Tier) iter.Seq[ID] {
	return func(yield func(ID) bool) {
		for id := p.after(None, None); id != None; id = p.after(id, None) {
			if p.Stored(tier, id) && !yield(id) {
				return
			}
		}
	}
}

// Status counts the copies in a tier.
type Status struct {
	// Active includes those being written.
	Active, Inactive int
	// Used and Empty are space, and add up to the tier's capacity.
	Used, Empty int64
}

// Status describes a tier. It takes constant time.
func (p *Pool[K, V]) Status(tier kv.Tier) Status {
	t := &p.tiers[tier]
	return Status{Active: t.held, Inactive: t.copies - t.held, Used: t.used, Empty: p.config.Capacity[tier] - t.used}
}
