package store

import (
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/store/disk"
	"github.com/stoker-llm/stoker/internal/store/pool"
	"github.com/stoker-llm/stoker/kv"
)

func (s *Store) openDisk(config Config) (err error) {
	var records []*disk.Record
	s.volume, records, err = disk.Open(config.Disk, s.disk.pages)
	if err != nil {
		return err
	}
	s.offload.wake = make(chan struct{}, 1)
	s.offload.admission = newAdmission(time.Now(), config.DiskBytes, config.DiskTurnover)
	if kept := s.restore(records); len(records) > 0 {
		s.log.Info("found blocks on disk", "blocks", kept, "discarded", len(records)-kept)
	}
	return nil
}

// restore enters the records whose whole prefix is among them, and returns how many those are.
func (s *Store) restore(records []*disk.Record) int {
	o := &s.offload
	for _, r := range records {
		o.nextSlot = max(o.nextSlot, r.Slot+1)
	}
	s.pool.Grow(len(records))
	used, slotTaken := make([]extent, 0, len(records)), make([]bool, o.nextSlot)
	// Writes finish in any order, so a record may come before its parent's.
	waiting := map[Key][]*disk.Record{}
	var ready []*disk.Record
	for _, next := range records {
		for ready = append(ready, next); len(ready) > 0; {
			r := ready[len(ready)-1]
			ready = ready[:len(ready)-1]
			parent := s.pool.Find(r.ParentKey)
			if parent == pool.None && r.ParentKey != (Key{}) {
				waiting[r.ParentKey] = append(waiting[r.ParentKey], r)
			} else if s.enter(r, parent) {
				e := extent{r.Page, disk.Pages(r.Size)}
				slotTaken[r.Slot], used, o.written = true, append(used, e), max(o.written, e.end())
				ready = append(ready, waiting[r.Key]...)
				delete(waiting, r.Key)
			}
		}
	}
	for _, r := range records {
		if !slotTaken[r.Slot] {
			o.stale = append(o.stale, r.Slot)
		}
	}
	for slot, taken := range slices.Backward(slotTaken) {
		if !taken {
			o.freeSlots = append(o.freeSlots, uint32(slot))
		}
	}
	s.disk.free = newFreeList(s.disk.pages, used)
	return len(used)
}

// enter puts a record's block in the pool, unless an earlier record had its key.
func (s *Store) enter(r *disk.Record, parent pool.ID) bool {
	space, err := s.spaceID(space{r.Space, r.Size})
	if err != nil || r.Key == (Key{}) {
		return false
	}
	id, err := s.pool.Begin(0, kv.Disk, r.Key, parent, disk.Pages(r.Size))
	if err != nil {
		return false
	}
	b := s.pool.Value(id)
	*b = block{local: r.Local, sequence: r.Sequence, sum: r.Sum, slot: r.Slot, space: space}
	*b.page(kv.Disk) = r.Page
	s.pool.Commit(kv.Disk, id)
	s.copies[space]++
	s.pool.Release(id)
	return true
}
