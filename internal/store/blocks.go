package store

import (
	"errors"
	"math"
	"time"

	"github.com/stoker-llm/stoker/internal/store/disk"
	"github.com/stoker-llm/stoker/internal/store/pool"
	"github.com/stoker-llm/stoker/kv"
)

// A block is what the store knows of one block, beside what its pool does.
// There may be many millions, so every byte counts.
type block struct {
	local    kv.LocalHash
	sequence kv.SequenceHash
	sum      uint64    // Of the copy on disk, as is slot.
	pages    [2]uint32 // Where the copy in each tier starts.
	slot     uint32
	space    spaceID
	// queued means that it waits for the disk, and reused that a lookup has hit it.
	queued, reused bool
}

// noPage is the page of a copy that has not been given any yet.
const noPage = math.MaxUint32

func (b *block) page(level kv.Tier) *uint32 { return &b.pages[level-kv.Host] }

// A spaceID is an index into Store.spaces.
type spaceID uint16

// A Space is a kind of block: those of one namespace and size.
type Space struct {
	// Namespace is the XXH3 of the engine's 16 bytes.
	Namespace  uint64
	BlockBytes uint32
}

type space = Space

func (s *Store) spaceID(sp space) (spaceID, error) {
	id, ok := s.spaceIDs[sp]
	if !ok {
		if len(s.spaces) > math.MaxUint16 {
			return 0, errors.New("the store has seen 65,536 namespaces, and takes no more until it restarts")
		}
		id = spaceID(len(s.spaces))
		s.spaces, s.copies, s.spaceIDs[sp] = append(s.spaces, sp), append(s.copies, 0), id
	}
	return id, nil
}

// A tier gives pages to the copies that the pool keeps in it.
type tier struct {
	level kv.Tier
	pages uint32
	free  freeList

	hits, stored, evicted int64
}

func newTier(level kv.Tier, pages uint32) *tier {
	return &tier{level: level, pages: pages, free: newFreeList(pages, nil)}
}

// tier returns nil for one that the store does not have.
func (s *Store) tier(level kv.Tier) *tier {
	switch level {
	case kv.Host:
		return s.host
	case kv.Disk:
		return s.disk
	}
	return nil
}

func (s *Store) now() time.Duration { return time.Since(s.started) }

// stored reports whether any tier has a block.
func (s *Store) stored(id pool.ID) bool {
	return s.pool.Stored(kv.Host, id) || s.pool.Stored(kv.Disk, id)
}

func (s *Store) extent(level kv.Tier, id pool.ID) extent {
	return extent{*s.pool.Value(id).page(level), s.pool.Size(id)}
}

// offset returns where a block lies in host memory.
func (s *Store) offset(id pool.ID) int64 { return int64(s.extent(kv.Host, id).page) * pageSize }

// buffer returns a block's pages in host memory.
func (s *Store) buffer(id pool.ID) []byte {
	return s.memory.bytes[s.offset(id):][:int64(s.pool.Size(id))*pageSize]
}

func (s *Store) record(id pool.ID) disk.Record {
	b := s.pool.Value(id)
	sp := s.spaces[b.space]
	r := disk.Record{
		Key: s.pool.Key(id), Space: sp.Namespace, Local: b.local, Sequence: b.sequence,
		Place: disk.Place{Sum: b.sum, Page: *b.page(kv.Disk), Size: sp.BlockBytes, Slot: b.slot},
	}
	if parent := s.pool.Parent(id); parent != pool.None {
		r.ParentKey, r.Parent = s.pool.Key(parent), s.pool.Value(parent).sequence
	}
	return r
}

// begin is the pool's Begin, which also finds pages for the copy.
func (s *Store) begin(t *tier, key Key, parent pool.ID, pages uint32) (pool.ID, error) {
	id, err := s.tryBegin(t, key, parent, pages)
	if errors.Is(err, pool.ErrFull) && t == s.host && s.letGoOfQueue() {
		id, err = s.tryBegin(t, key, parent, pages)
	}
	if errors.Is(err, pool.ErrFull) && t == s.host && len(s.inbound.kept) > 0 {
		if parent != pool.None { // It may be held by them alone.
			s.pool.Hold(parent)
			defer s.pool.Release(parent)
		}
		s.letGoOfKept(nil)
		id, err = s.tryBegin(t, key, parent, pages)
	}
	return id, err
}

func (s *Store) tryBegin(t *tier, key Key, parent pool.ID, pages uint32) (pool.ID, error) {
	id, err := s.pool.Begin(s.now(), t.level, key, parent, pages)
	if err != nil {
		return id, err
	}
	*s.pool.Value(id).page(t.level) = noPage
	page, ok := s.allocate(t, s.pool.Size(id))
	if !ok {
		s.pool.Abort(t.level, id)
		s.pool.Release(id)
		return pool.None, pool.ErrFull
	}
	b := s.pool.Value(id)
	*b.page(t.level) = page
	if t == s.disk {
		b.slot = s.offload.takeSlot()
	}
	return id, nil
}

// commit is the pool's Commit, which also tells the watchers.
func (s *Store) commit(t *tier, id pool.ID) bool {
	if !s.pool.Commit(t.level, id) {
		return false
	}
	t.stored++
	s.listHash(id)
	s.copies[s.pool.Value(id).space]++
	s.announce(t.level, id, false)
	return true
}

// freed is called by the pool when a copy gives up its space.
func (s *Store) freed(level kv.Tier, id pool.ID, committed bool) {
	t, e := s.tier(level), s.extent(level, id)
	if !s.stored(id) {
		s.unlistHash(id)
	}
	if e.page == noPage {
		return
	}
	if t.free.give(e); t == s.disk {
		s.offload.freeSlot(s.pool.Value(id).slot)
	}
	if committed {
		t.evicted++
		s.copies[s.pool.Value(id).space]--
		s.announce(level, id, true)
	}
}
