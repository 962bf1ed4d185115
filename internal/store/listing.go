package store

import (
	"slices"

	"github.com/stoker-llm/stoker/internal/store/pool"
	"github.com/stoker-llm/stoker/internal/store/wire"
	"github.com/stoker-llm/stoker/kv"
)

// listingPage is how many blocks a watcher's listing visits in one hold of the store's lock.
const listingPage = 2048

// A listing tells a watcher of all that the store holds, a page at a time, while
// the store changes. A copy's removal is sent only if its arrival was, so the
// watcher's counts stay exact. An arrival is sent at once if the watcher has the
// block's parent. If it has not, the cursor has yet to come to the parent, and
// so will come to the block after it.
type listing struct {
	cursor *pool.Cursor[Key, block] // Nil after the last page.
	sent   copySet
}

// end stops the walk, and keeps the record of what was sent.
func (l *listing) end() {
	if l.cursor != nil {
		l.cursor.Close()
		l.cursor = nil
	}
}

// listPage adds the listing's next page to the pending changes.
func (w *watcher) listPage() {
	w.pending = slices.Grow(w.pending, 2*w.pageBlocks*wire.ChangeSize)
	// Neighbours in the same tiers go a tier at a time, so that a follower can join them into runs.
	run, tiers := make([]pool.ID, 0, w.pageBlocks), tierSet(0)
	for range w.pageBlocks {
		id := w.cursor.Next()
		if id == pool.None {
			w.end()
			break
		}
		if unsent := w.unsent(id); unsent != tiers {
			w.send(tiers, run...)
			run, tiers = run[:0], unsent
		}
		run = append(run, id)
	}
	w.send(tiers, run...)
}

// unsent returns the tiers with a copy of a block that the watcher is owed.
func (w *watcher) unsent(id pool.ID) (tiers tierSet) {
	if !w.follows(id) {
		return 0
	}
	for level := kv.Host; level <= kv.Disk; level++ {
		if w.store.pool.Stored(level, id) {
			tiers |= only(level)
		}
	}
	return tiers &^ w.sent.tiers(id)
}

// send adds the arrival of blocks in some tiers to the pending changes.
func (w *watcher) send(tiers tierSet, ids ...pool.ID) {
	for _, level := range [...]kv.Tier{kv.Disk, kv.Host} {
		if tiers&only(level) == 0 {
			continue
		}
		for _, id := range ids {
			w.sent.add(level, id)
			w.pending = w.store.change(level, id, false).Append(w.pending)
		}
	}
}

// A tierSet has a bit for the host and one for the disk.
type tierSet uint8

func only(level kv.Tier) tierSet { return 1 << (level - kv.Host) }

// A copySet holds a tierSet for each block, four to a byte. The zero copySet is empty.
type copySet []tierSet

func (s copySet) tiers(id pool.ID) tierSet {
	if int(id/4) >= len(s) {
		return 0
	}
	return s[id/4] >> (id % 4 * 2) & 3
}

func (s *copySet) add(level kv.Tier, id pool.ID) {
	if missing := int(id/4) + 1 - len(*s); missing > 0 {
		*s = append(*s, make(copySet, missing)...)
	}
	(*s)[id/4] |= only(level) << (id % 4 * 2)
}

// remove takes out a copy that is in the set.
func (s copySet) remove(level kv.Tier, id pool.ID) { s[id/4] &^= only(level) << (id % 4 * 2) }
