package store

import (
	"cmp"
	"context"
	"errors"
	"syscall"
	"time"

	"github.com/stoker-llm/stoker/internal/store/pool"
	"github.com/stoker-llm/stoker/kv"
)

const (
	// maxQueued bounds the blocks that wait for the disk. Beyond it a block stays
	// in host memory alone, and is queued again when it is next hit.
	maxQueued = 1 << 16
	// hostShare is the part of the host tier that the queue may hold, and that a batch may.
	hostShare      = 4
	maxBatchBytes  = 256 << 20
	maxBatchBlocks = 1024
	// syncInterval bounds the writes that a loss of power can undo.
	syncInterval = 5 * time.Second
	// After a failed write the disk is left alone, for twice as long each time.
	firstPause, lastPause = 100 * time.Millisecond, 30 * time.Second
	// fullDiskRetry is how long the files stay as they are once the file system has no room for more.
	fullDiskRetry = 10 * time.Second
)

// An offloader holds the state of writing to disk.
type offloader struct {
	queue     []queued
	heldPages uint32
	wake      chan struct{}
	admission admission

	freeSlots []uint32
	nextSlot  uint32
	// stale lists the slots whose records are of blocks that have gone.
	stale []uint32

	written    uint32 // The end of the pages that the file system has given.
	withheld   extent // Pages that it has refused.
	withheldAt time.Time

	pause time.Duration // Guarded by Store.writing, as is dirty.
	dirty bool
}

// A queued block is held if there is room, since learned eviction often takes the
// newest first. Any other may be evicted, so a slow disk never stalls the host tier.
type queued struct {
	key  Key
	held pool.ID
}

func (s *Store) letGo(q *queued) {
	if q.held != pool.None {
		s.offload.heldPages -= s.pool.Size(q.held)
		s.pool.Release(q.held)
		q.held = pool.None
	}
}

// letGoOfQueue keeps the queue from standing in a client's way. It reports whether it held anything.
func (s *Store) letGoOfQueue() bool {
	held := s.offload.heldPages > 0
	for i := 0; s.offload.heldPages > 0; i++ {
		s.letGo(&s.offload.queue[i])
	}
	return held
}

func (o *offloader) takeSlot() (slot uint32) {
	if n := len(o.freeSlots); n > 0 {
		slot, o.freeSlots = o.freeSlots[n-1], o.freeSlots[:n-1]
		return slot
	}
	o.nextSlot++
	return o.nextSlot - 1
}

func (o *offloader) freeSlot(slot uint32) {
	o.freeSlots, o.stale = append(o.freeSlots, slot), append(o.stale, slot)
	signal(o.wake)
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// onDisk reports whether the disk has a block, or soon will.
func (s *Store) onDisk(id pool.ID) bool {
	return s.pool.Stored(kv.Disk, id) || s.pool.Writing(kv.Disk, id)
}

// enqueue offers a host block to the disk.
func (s *Store) enqueue(id pool.ID) {
	o, b := &s.offload, s.pool.Value(id)
	switch {
	case s.disk == nil || b.queued || s.onDisk(id):
	case len(o.queue) == maxQueued:
		s.stats.QueueFull++
	default:
		q := queued{key: s.pool.Key(id)}
		if pages := o.heldPages + s.pool.Size(id); pages <= s.host.pages/hostShare {
			s.pool.Hold(id)
			q.held, o.heldPages = id, pages
		}
		b.queued, o.queue = true, append(o.queue, q)
		signal(o.wake)
	}
}

func (s *Store) runOffloads(ctx context.Context) {
	syncs := time.NewTicker(syncInterval)
	defer syncs.Stop()
	for ctx.Err() == nil {
		var pause time.Duration
		_ = s.whileWriting(ctx, func() error { // It fails only when ctx has ended.
			if more := s.writeBatch(); more {
				signal(s.offload.wake)
			}
			pause = s.offload.pause
			return nil
		})
		wake, resume := s.offload.wake, (<-chan time.Time)(nil)
		if pause > 0 {
			wake, resume = nil, time.After(pause)
		}
		for waiting := true; waiting; {
			select {
			case <-syncs.C:
				if err := s.whileWriting(ctx, s.sync); err != nil && ctx.Err() == nil {
					s.warn("cannot sync the disk tier", "error", err)
				}
				continue
			case <-ctx.Done():
			case <-wake:
			case <-resume:
			}
			waiting = false
		}
	}
}

// whileWriting runs f as the only writer of the volume, unless ctx ends first.
func (s *Store) whileWriting(ctx context.Context, f func() error) error {
	select {
	case s.writing <- struct{}{}:
		defer func() { <-s.writing }()
		return f()
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Flush offers every queued block to the disk, and makes what it holds outlast a loss of power.
func (s *Store) Flush(ctx context.Context) error {
	if s.disk == nil {
		return nil
	}
	return s.whileWriting(ctx, func() error {
		for ctx.Err() == nil && s.writeBatch() && s.offload.pause == 0 {
		}
		return errors.Join(ctx.Err(), s.sync())
	})
}

func (s *Store) sync() error {
	err := s.eraseStale()
	if err == nil && s.offload.dirty {
		err = s.volume.Sync()
		s.offload.dirty = err != nil
	}
	return err
}

func (s *Store) eraseStale() (err error) {
	s.mu.Lock()
	stale := s.offload.stale
	s.offload.stale = nil
	s.mu.Unlock()
	for _, slot := range stale {
		s.offload.dirty = true
		if failed := s.volume.Erase(slot); failed != nil {
			err = failed
		}
	}
	return err
}

// writeBatch writes the first queued blocks, and reports whether there are more.
func (s *Store) writeBatch() (more bool) {
	o := &s.offload
	s.mu.Lock()
	batch := s.planWrites(time.Now())
	s.mu.Unlock()

	if err := s.eraseStale(); err != nil {
		s.warn("cannot erase a record on disk", "error", err) // Its checksum will give it away.
	}
	inParallel(len(batch), func(i int) bool {
		t := &batch[i]
		t.err, t.finished = s.volume.Write(&t.record, t.buffer), true
		return t.err == nil
	})

	s.mu.Lock()
	defer s.mu.Unlock()
	var failure error
	for _, t := range batch {
		o.dirty = true
		if t.err != nil || !t.finished {
			failure = cmp.Or(failure, t.err)
			s.stats.WriteErrors++
			s.pool.Abort(kv.Disk, t.id)
		} else if s.commit(s.disk, t.id) {
			s.pool.Value(t.id).sum = t.record.Sum
			o.written = max(o.written, s.extent(kv.Disk, t.id).end())
			s.stats.WrittenBytes += int64(len(t.buffer))
		}
		s.pool.Release(t.id)
	}
	if failure != nil {
		s.backOff(failure)
	} else if len(batch) > 0 {
		o.pause = 0
	}
	return len(o.queue) > 0
}

func (s *Store) backOff(failure error) {
	o := &s.offload
	o.pause = min(max(2*o.pause, firstPause), lastPause)
	s.warn("cannot write to the disk tier; blocks stay in host memory, and writing will be tried again", "error", failure)
	if full := errors.Is(failure, syscall.ENOSPC) || errors.Is(failure, syscall.EDQUOT); full && o.withheld.pages == 0 {
		// New blocks now evict old ones, as they would at the cap.
		o.withheld, o.withheldAt = s.disk.free.takeFrom(o.written), time.Now()
	}
}

// planWrites gives pages on disk to the first queued blocks that are admitted.
func (s *Store) planWrites(now time.Time) (batch []transfer) {
	o := &s.offload
	if o.withheld.pages > 0 && now.Sub(o.withheldAt) > fullDiskRetry {
		s.disk.free.give(o.withheld)
		o.withheld = extent{}
	}
	room, limit := min(maxBatchBytes, len(s.memory.bytes)/hostShare), maxBatchBlocks
	if o.pause > 0 {
		limit = 1 // Evict no more than it takes to see whether the disk has recovered.
	}
	for ; len(o.queue) > 0 && room > 0 && len(batch) < limit; o.queue = o.queue[1:] {
		key := o.queue[0].key
		s.letGo(&o.queue[0])
		id := s.pool.Find(key)
		if !s.pool.Stored(kv.Host, id) {
			continue
		}
		b, buffer, parent := s.pool.Value(id), s.buffer(id), s.pool.Parent(id)
		b.queued = false
		if s.onDisk(id) {
			continue
		}
		// The disk takes whole prefixes, since a restart would strand any other block.
		if parent != pool.None && !s.onDisk(parent) || !o.admission.admit(now, key, len(buffer), b.reused) {
			o.admission.remember(key)
			s.stats.OverBudget++
			continue
		}
		if s.beginOnDisk(key, parent) {
			batch, room = append(batch, transfer{id: id, buffer: buffer, record: s.record(id)}), room-len(buffer)
		}
	}
	return batch
}

// beginOnDisk holds the parent meanwhile, whose own copy would otherwise be a likely victim.
func (s *Store) beginOnDisk(key Key, parent pool.ID) bool {
	if parent != pool.None {
		s.pool.Hold(parent)
		defer s.pool.Release(parent)
	}
	_, err := s.begin(s.disk, key, pool.None, 0)
	return err == nil
}
