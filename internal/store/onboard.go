package store

import (
	"fmt"
	"sync/atomic"
	"time"

	"github.com/stoker-llm/stoker/internal/store/pool"
	"github.com/stoker-llm/stoker/kv"
)

// A Load brings a lookup's blocks into host memory.
type Load struct {
	lease     *lease
	wanted    []pool.ID
	offsets   []int64
	done      chan struct{}
	cancelled atomic.Bool
}

// Ready reports whether Wait would return at once.
func (l *Load) Ready() bool {
	select {
	case <-l.done:
		return true
	default:
		return false
	}
}

// Wait returns the offsets of the first blocks of the range: all of them,
// unless one was damaged or found no room. They are good until Release.
func (l *Load) Wait() []int64 {
	<-l.done
	return l.offsets
}

// An onboarding is one load's reads of consecutive blocks. Other loads that
// want any of them wait for it. Each read has its host memory already, which
// bounds how many can be waiting.
type onboarding struct {
	reads []transfer
	done  chan struct{}
}

// Load starts to make count blocks of a lookup readable, from first on.
func (c *Session) Load(id LeaseID, first, count int) (*Load, error) {
	s := c.store
	s.mu.Lock()
	defer s.mu.Unlock()
	l := c.leases[id]
	switch {
	case l == nil || l.writing:
		return nil, fmt.Errorf("lease %d is not that of a Lookup", id)
	case l.load != nil:
		return nil, fmt.Errorf("lease %d has had its Load", id)
	case first < 0 || count < 0 || first+count > len(l.held):
		return nil, fmt.Errorf("%d blocks from %d on are not among the %d that the lookup found", count, first, len(l.held))
	}
	load := &Load{lease: l, wanted: l.held[first:][:count], done: make(chan struct{})}
	l.load = load
	if s.takeFromHost(load); len(load.wanted) == 0 {
		close(load.done)
	} else {
		s.tasks.Go(func() { s.runLoad(load) })
	}
	return load, nil
}

// takeFromHost advances a load over the blocks that are in host memory.
func (s *Store) takeFromHost(load *Load) {
	for ; len(load.wanted) > 0; load.wanted = load.wanted[1:] {
		if !s.pool.Stored(kv.Host, load.wanted[0]) {
			return
		}
		load.offsets = append(load.offsets, s.offset(load.wanted[0]))
	}
}

func (s *Store) runLoad(load *Load) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for !load.cancelled.Load() {
		if s.takeFromHost(load); len(load.wanted) == 0 {
			break
		}
		if other := s.onboarding[load.wanted[0]]; other != nil {
			s.mu.Unlock()
			<-other.done
			s.mu.Lock()
		} else if !s.onboard(load) {
			break
		}
	}
	if load.cancelled.Load() {
		load.offsets = nil
		s.pool.Release(load.lease.held...)
	}
	close(load.done)
}

// onboard reads as many of a load's next blocks as it can, and reports whether
// any arrived. It releases mu while it reads.
func (s *Store) onboard(load *Load) bool {
	o := s.planReads(load.wanted)
	if len(o.reads) == 0 {
		return false
	}
	s.mu.Unlock()
	start := time.Now()
	s.read(o.reads, load.cancelled.Load)
	took := time.Since(start)
	s.mu.Lock()

	bytes := 0
	for _, t := range o.reads {
		delete(s.onboarding, t.id)
		if t.err != nil {
			s.dropDamaged(t)
		}
		if t.err != nil || !t.finished {
			s.pool.Abort(kv.Host, t.id)
		} else if s.commit(s.host, t.id) {
			s.stats.Onboarded++
			bytes += len(t.buffer)
		}
		s.pool.Release(t.id)
	}
	s.diskSpeed.add(float64(bytes), took)
	close(o.done)
	return bytes > 0
}

func (s *Store) dropDamaged(t transfer) {
	s.stats.Damaged++
	s.warn("a block cannot be read from disk, and is dropped with those after it", "error", t.err)
	s.pool.Remove(kv.Disk, t.id)
}

// planReads gives host memory to the leading blocks that are on disk alone.
func (s *Store) planReads(wanted []pool.ID) *onboarding {
	o := &onboarding{done: make(chan struct{})}
	for _, id := range wanted {
		if !s.pool.Stored(kv.Disk, id) {
			break
		}
		if _, err := s.begin(s.host, s.pool.Key(id), pool.None, 0); err != nil {
			break
		}
		s.onboarding[id] = o
		o.reads = append(o.reads, transfer{id: id, buffer: s.buffer(id), record: s.record(id)})
	}
	return o
}
