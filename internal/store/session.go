package store

import (
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/store/disk"
	"github.com/stoker-llm/stoker/internal/store/pool"
	"github.com/stoker-llm/stoker/internal/store/wire"
	"github.com/stoker-llm/stoker/kv"
)

const (
	maxBlockBytes = 1 << 30
	maxLeases     = 4096
)

// A LeaseID names a session's hold on some blocks. 0 means that none was made.
type LeaseID uint64

// A Session is one data-parallel rank of an engine. An error from its methods
// means that the caller broke the protocol.
type Session struct {
	store  *Store
	id     string
	engine wire.Engine
	kinds

	members   int
	leases    map[LeaseID]*lease
	lastLease LeaseID
	hostSpeed speed
	// coldUntil is zero if the store had blocks of the engine's when it connected.
	coldUntil time.Time
	// forget ends the store's memory of a session that has departed.
	forget *time.Timer
}

type lease struct {
	// held lists the blocks that a Lookup found or a Reserve began, parents first.
	held    []pool.ID
	writing bool
	// load is set by Load. Until it is done, it keeps the blocks held.
	load *Load
}

// Hello opens a session.
func (s *Store) Hello(engine wire.Engine) (*Session, error) {
	spaces, err := spacesOf(engine)
	switch {
	case err != nil:
		return nil, err
	case engine.BlockBytes > len(s.memory.bytes):
		return nil, fmt.Errorf("a block of %d bytes does not fit in the host tier of %d: raise --host-size", engine.BlockBytes, len(s.memory.bytes))
	}
	var id [16]byte
	rand.Read(id[:])
	session := &Session{store: s, id: hex.EncodeToString(id[:]), engine: engine, members: 1, leases: map[LeaseID]*lease{}}
	s.log.Info("engine connected", "worker", engine.Worker, "rank", engine.Rank, "model", engine.Model, "block_bytes", engine.BlockBytes)
	if s.sharing.peers != nil {
		defer s.sharing.peers.Met()
	}
	defer s.tellConnected(spaces[0], engine.Awaits)
	s.mu.Lock()
	defer s.mu.Unlock()
	session.kinds, err = s.kindsOf(spaces)
	if err != nil {
		return nil, err
	}
	if s.copies[session.space] == 0 {
		session.coldUntil = time.Now().Add(coldLife)
	}
	s.sessions = append(s.sessions, session)
	s.reviewWatchers()
	return session, nil
}

// Join keeps a session alive until one more Close.
func (s *Store) Join(id string) (*Session, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, session := range s.sessions {
		if session.id == id {
			session.members++
			return session, nil
		}
	}
	return nil, errors.New("that session has ended")
}

// Engines lists those that have a session, newest first.
func (s *Store) Engines() (engines []wire.Engine) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, session := range slices.Backward(s.sessions) {
		engines = append(engines, session.engine)
	}
	return engines
}

// Close undoes one Hello or Join. The last releases the session's leases.
func (c *Session) Close() {
	s := c.store
	s.mu.Lock()
	defer s.mu.Unlock()
	c.members--
	if c.members > 0 {
		return
	}
	for id := range c.leases {
		c.release(id)
	}
	s.sessions = slices.DeleteFunc(s.sessions, func(other *Session) bool { return other == c })
	s.depart(c)
	s.reviewWatchers()
}

// Bytes returns the block at an offset that Load or Reserve gave.
func (c *Session) Bytes(offset int64) []byte {
	return c.store.memory.bytes[offset:][:c.engine.BlockBytes]
}

// owns reports whether a block was stored by an engine like this one. Keys say
// so already, unless a client makes them wrongly.
func (c *Session) owns(id pool.ID) bool { return c.store.pool.Value(id).space == c.space }

func (c *Session) add(l *lease) LeaseID {
	c.lastLease++
	c.leases[c.lastLease] = l
	return c.lastLease
}

// Lookup pins the longest stored prefix of a prompt, and returns the fastest tier of each of its blocks.
func (c *Session) Lookup(keys []Key) (id LeaseID, tiers []kv.Tier) {
	s := c.store
	var hit Space
	defer func() { s.tellReused(hit, keys[:len(tiers)]) }()
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(c.leases) >= maxLeases {
		return 0, nil
	}
	held := s.pool.Match(s.now(), keys, nil)
	for _, id := range held {
		if !c.include(s.pool.Value(id).space) {
			break
		}
		fastest := s.disk
		if s.pool.Stored(kv.Host, id) {
			fastest = s.host
		}
		fastest.hits++
		tiers = append(tiers, fastest.level)
		s.pool.Value(id).reused = true
		s.enqueue(id)
	}
	s.pool.Release(held[len(tiers):]...)
	s.stats.Misses += int64(len(keys) - len(tiers))
	if len(tiers) == 0 {
		return 0, nil
	}
	hit = s.spaces[s.pool.Value(held[0]).space]
	s.claim(keys[:len(tiers)])
	return c.add(&lease{held: held[:len(tiers)]}), tiers
}

// A Block names one block of a Run.
type Block struct {
	Key      Key
	Local    kv.LocalHash
	Sequence kv.SequenceHash
}

// A Run is consecutive blocks of a prompt. Its parent is zero if it starts the prompt.
type Run struct {
	Parent Key
	Blocks []Block
}

// A Stop says why Reserve went no further.
type Stop uint8

// The reasons, as the protocol numbers them.
const (
	Done   Stop = iota
	Full        // The host tier has no block to give.
	Busy        // Another lease is writing the next block, or the parent.
	Orphan      // The parent is not stored.
)

// Stored stands for the offset of a block that some tier already has.
const Stored = -1

// Reserve takes host memory for the first blocks of a run, and returns their offsets.
func (c *Session) Reserve(run Run) (id LeaseID, offsets []int64, stop Stop, err error) {
	if slices.ContainsFunc(run.Blocks, func(b Block) bool { return b.Key == Key{} }) {
		return 0, nil, 0, errors.New("a block cannot have the key of zeros")
	}
	s := c.store
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(c.leases) >= maxLeases {
		return 0, nil, Full, nil
	}
	l := &lease{writing: true}
	if offsets, stop = c.reserve(l, run); len(l.held) == 0 {
		return 0, offsets, stop, nil
	}
	return c.add(l), offsets, stop, nil
}

func (c *Session) reserve(l *lease, run Run) (offsets []int64, stop Stop) {
	s, parent := c.store, pool.None
	if run.Parent != (Key{}) {
		if parent = s.pool.Find(run.Parent); parent == pool.None || !c.owns(parent) {
			return nil, Orphan
		}
		if !s.stored(parent) {
			return nil, Busy
		}
	}
	for _, b := range run.Blocks {
		if id := s.pool.Find(b.Key); id != pool.None {
			if !s.stored(id) || !c.owns(id) || len(l.held) > 0 {
				return offsets, Busy
			}
			parent, offsets = id, append(offsets, Stored)
			continue
		}
		id, err := s.begin(s.host, b.Key, parent, disk.Pages(uint32(c.engine.BlockBytes)))
		if err != nil {
			return offsets, Full
		}
		value := s.pool.Value(id)
		value.local, value.sequence, value.space = b.Local, b.Sequence, c.space
		parent, l.held, offsets = id, append(l.held, id), append(offsets, s.offset(id))
	}
	return offsets, Done
}

// Commit registers the blocks of a Reserve, and ends its lease.
func (c *Session) Commit(id LeaseID) error {
	s := c.store
	s.mu.Lock()
	defer s.mu.Unlock()
	l := c.leases[id]
	if l == nil || !l.writing {
		return fmt.Errorf("lease %d is not that of a Reserve", id)
	}
	for _, id := range l.held {
		if s.commit(s.host, id) {
			s.enqueue(id)
		}
	}
	l.writing = false
	c.release(id)
	return nil
}

// Release ends a lease. It discards the blocks of a Reserve, and cancels a Load.
func (c *Session) Release(id LeaseID) error {
	c.store.mu.Lock()
	defer c.store.mu.Unlock()
	if c.leases[id] == nil {
		return fmt.Errorf("there is no lease %d", id)
	}
	c.release(id)
	return nil
}

func (c *Session) release(id LeaseID) {
	l := c.leases[id]
	delete(c.leases, id)
	c.store.inbound.broadcast()
	if l.writing {
		for _, id := range slices.Backward(l.held) {
			c.store.pool.Abort(kv.Host, id)
		}
	}
	if l.load == nil || l.load.Ready() {
		c.store.pool.Release(l.held...)
	} else {
		l.load.cancelled.Store(true)
	}
}

// Copied notes how long the engine took to copy so many bytes to its device.
func (c *Session) Copied(bytes uint64, took time.Duration) {
	c.store.mu.Lock()
	defer c.store.mu.Unlock()
	c.hostSpeed.add(float64(bytes), took)
	if bytes > 0 {
		c.announceSpeeds()
	}
}

// Speeds returns the bytes a second from host to device and from disk to host, or 0 if not known.
func (c *Session) Speeds() (host, disk float64) {
	c.store.mu.Lock()
	defer c.store.mu.Unlock()
	return c.hostSpeed.value(), c.store.diskSpeed.value()
}
