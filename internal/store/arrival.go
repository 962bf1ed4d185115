package store

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/store/disk"
	"github.com/stoker-llm/stoker/internal/store/pool"
	"github.com/stoker-llm/stoker/kv"
)

const (
	// maxArrivals bounds those that are running, and those that have ended and keep their blocks.
	maxArrivals = 256
	// MaxChain bounds the blocks of one prefix that moves between machines.
	MaxChain = maxRequestBlocks
)

// The reasons for which the store refuses an arrival, or stops one.
var (
	ErrNoRoom     = errors.New("the host tier has no room for the blocks")
	ErrUnwanted   = errors.New("the blocks are no longer wanted")
	ErrBadChain   = errors.New("the blocks do not form a prefix")
	ErrIncomplete = errors.New("a block did not arrive")
)

// A Want describes an arrival.
type Want struct {
	Space Space
	// Live means that a request waits for the blocks, and so that Await joins them. Any other
	// arrival pauses while a live one runs, and evicts only blocks that are worth less than its own.
	Live bool
	// Keep is the time until which the blocks stay held, unless a lookup hits them sooner or the engine needs the room.
	Keep time.Time
}

// An Entry is a block with what eviction knows of it. A Past of 0 is not inherited.
type Entry struct {
	Block
	Past pool.Past
}

// inbound holds the state of arrivals.
type inbound struct {
	running, kept []*Arrival
	// reserved counts the pages that sources are writing to.
	reserved uint32
	// changed, if not nil, is closed when an arrival or a write advances or ends.
	changed  chan struct{}
	awaiting int
	draining bool
	resets   int // Those under way.
	resetAt  time.Time
}

func (in *inbound) next() <-chan struct{} {
	if in.changed == nil {
		in.changed = make(chan struct{})
	}
	return in.changed
}

func (in *inbound) broadcast() {
	if in.changed != nil {
		close(in.changed)
		in.changed = nil
	}
}

// awaitChange releases mu until something has changed, or ctx or the timer has ended.
func (s *Store) awaitChange(ctx context.Context, timer <-chan time.Time) {
	changed := s.inbound.next()
	s.mu.Unlock()
	defer s.mu.Lock()
	select {
	case <-changed:
	case <-timer:
	case <-ctx.Done():
	}
}

// An Arrival brings one prefix from a source into the host tier:
//
//	Expect ─▶ Name ─▶ Reserve ─▶ write to the buffers ─▶ Batch.Done ─▶ End
//
// Several batches may be open at once, and be done in any order. Their memory is
// given back only by Done, so a source that is late spoils nothing. It is safe for concurrent use.
type Arrival struct {
	store   *Store
	want    Want
	space   spaceID
	ctx     context.Context
	cancel  context.CancelCauseFunc
	started time.Time

	// The store's mu guards the rest.
	keys    []Key // Nil until Name.
	past    pool.Past
	due     time.Time
	held    []pool.ID // One for each of the first keys: stored, or in a batch.
	batches []*Batch  // Those not yet committed, in order.
	arrived int
	waiters int
	ended   bool
	// claimed means that a lookup has hit the whole prefix, and used that one has hit mark.
	claimed, used bool
	mark          mark
	expiry        *time.Timer
}

// Expect starts an arrival, which ctx bounds. The caller must End it.
func (s *Store) Expect(ctx context.Context, want Want) (*Arrival, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.expect(ctx, want)
}

func (s *Store) expect(ctx context.Context, want Want) (*Arrival, error) {
	in := &s.inbound
	switch {
	case in.resets > 0 || in.draining && !want.Live:
		return nil, ErrUnwanted
	case len(in.running) >= maxArrivals || want.Space.BlockBytes == 0 || int(want.Space.BlockBytes) > min(len(s.memory.bytes), maxBlockBytes):
		return nil, ErrNoRoom
	}
	space, err := s.spaceID(want.Space)
	if err != nil {
		return nil, err
	}
	a := &Arrival{store: s, want: want, space: space, started: time.Now()}
	a.ctx, a.cancel = context.WithCancelCause(ctx)
	in.running = append(in.running, a)
	in.broadcast()
	return a, nil
}

// Context ends when the source should stop: its own has ended, a batch has failed,
// the engine has given up waiting, or the pool is being reset. context.Cause says which.
func (a *Arrival) Context() context.Context { return a.ctx }

// Name gives the keys of the prefix, from the prompt's first block, and returns how many the
// store has. It is called once, and keeps keys. Past is the last block's, and only matters if the arrival is not live.
func (a *Arrival) Name(keys []Key, past pool.Past) (stored int) {
	s := a.store
	s.mu.Lock()
	defer s.mu.Unlock()
	a.keys, a.past = keys[:min(len(keys), MaxChain)], past
	if a.keys == nil {
		a.keys = []Key{}
	}
	if a.skipStored(); !a.want.Live {
		s.pool.Keep(a.tip()) // The copy for which it was a spare may be the one that is going.
	}
	s.inbound.broadcast()
	return len(a.held)
}

// Promise says how much longer the source expects to take. Await is patient for that long, if it pays.
func (a *Arrival) Promise(d time.Duration) {
	a.store.mu.Lock()
	defer a.store.mu.Unlock()
	a.due = time.Now().Add(d)
	a.store.inbound.broadcast()
}

func (a *Arrival) tip() pool.ID {
	if len(a.held) == 0 {
		return pool.None
	}
	return a.held[len(a.held)-1]
}

// skipStored holds the next blocks, as far as some tier has them.
func (a *Arrival) skipStored() {
	s := a.store
	for len(a.held) < len(a.keys) {
		id := s.pool.Find(a.keys[len(a.held)])
		if !s.stored(id) || s.pool.Parent(id) != a.tip() || s.pool.Value(id).space != a.space {
			return
		}
		s.pool.Hold(id)
		a.held = append(a.held, id)
	}
}

// A Batch is host memory for consecutive blocks of an arrival.
type Batch struct {
	// First is the index of the first among the arrival's keys.
	First int
	// Buffers has one for each block, of the block's size.
	Buffers [][]byte

	arrival *Arrival
	good    []Entry
	done    bool
}

// Reserve takes memory for the next blocks that the store lacks: at least one, and at most limit.
// It returns nil and no error when there are no more. It waits for open batches while sources are
// writing to a quarter of the host tier, so they must not be waiting for it. It also waits while another writes the next block.
func (a *Arrival) Reserve(limit int) (*Batch, error) {
	s, pages := a.store, disk.Pages(a.want.Space.BlockBytes)
	s.mu.Lock()
	defer s.mu.Unlock()
	for in := &s.inbound; a.ctx.Err() == nil; s.awaitChange(a.ctx, nil) {
		if a.skipStored(); len(a.held) == len(a.keys) {
			return nil, nil
		}
		room := max(s.host.pages/hostShare, pages)
		switch next := s.pool.Find(a.keys[len(a.held)]); {
		case s.stored(next) || next != pool.None && slices.Contains(a.held, next):
			return nil, ErrBadChain
		case next != pool.None || in.reserved+pages > room || !a.want.Live && in.live():
		default:
			return a.reserve(min(max(limit, 1), int((room-in.reserved)/pages)), pages)
		}
	}
	return nil, context.Cause(a.ctx)
}

func (in *inbound) live() bool {
	return slices.ContainsFunc(in.running, func(a *Arrival) bool { return a.want.Live })
}

func (a *Arrival) reserve(limit int, pages uint32) (*Batch, error) {
	s, b := a.store, &Batch{First: len(a.held), arrival: a}
	// What an operator has reset must not come back, unless a request asks for it.
	if at := s.inbound.resetAt; !a.want.Live && !at.IsZero() && a.past.Idle()+resetMargin >= time.Since(at) {
		return nil, ErrUnwanted
	}
	refusal := ErrNoRoom
	for _, key := range a.keys[b.First:min(b.First+limit, len(a.keys))] {
		if key == (Key{}) {
			refusal = ErrBadChain
			break
		}
		if s.pool.Find(key) != pool.None || !a.want.Live && !s.pool.Welcomes(s.now(), kv.Host, pages, a.past) {
			break
		}
		id, err := s.tryBegin(s.host, key, a.tip(), pages)
		if errors.Is(err, pool.ErrFull) && a.want.Live && s.letGoOfQueue() {
			id, err = s.tryBegin(s.host, key, a.tip(), pages)
		}
		if err != nil {
			break
		}
		s.pool.Value(id).space = a.space
		a.held, b.Buffers = append(a.held, id), append(b.Buffers, s.buffer(id)[:a.want.Space.BlockBytes:a.want.Space.BlockBytes])
		s.inbound.reserved += pages
	}
	if len(b.Buffers) == 0 {
		return nil, refusal
	}
	a.batches = append(a.batches, b)
	return b, nil
}

// resetMargin allows for the time since a source read a block's past.
const resetMargin = time.Second

// Done says that the first blocks of the batch are written and checked, and gives their hashes. If those are
// not all, the arrival stops there. It must be called exactly once, after the last write to the buffers.
func (b *Batch) Done(good []Entry) {
	a, s := b.arrival, b.arrival.store
	s.mu.Lock()
	defer s.mu.Unlock()
	b.good, b.done = good, true
	for len(a.batches) > 0 && a.batches[0].done {
		a.settle(a.batches[0])
		a.batches = a.batches[1:]
	}
	if a.ended && len(a.batches) == 0 {
		a.finish()
	}
	s.inbound.broadcast()
}

// settle commits the good blocks of the first batch, and discards the others.
func (a *Arrival) settle(b *Batch) {
	s := a.store
	for i, id := range a.held[b.First:][:len(b.Buffers)] {
		s.inbound.reserved -= s.pool.Size(id)
		if i >= len(b.good) || b.good[i].Key != a.keys[b.First+i] {
			s.pool.Abort(kv.Host, id) // The blocks after it can then not be committed.
			a.cancel(ErrIncomplete)
			continue
		}
		value := s.pool.Value(id)
		value.local, value.sequence = b.good[i].Local, b.good[i].Sequence
		if !s.commit(s.host, id) {
			a.cancel(ErrIncomplete)
			continue
		}
		if past := b.good[i].Past; past != 0 {
			s.pool.Inherit(s.now(), id, past)
		}
		s.enqueue(id)
		if a.arrived == 0 {
			a.mark = mark{b.First + i, a.keys[b.First+i]}
		}
		a.arrived++
	}
}

// End says that no more batches will be reserved. It reports how many blocks have been
// committed, and whether the store has the whole prefix. Open batches must still be done.
func (a *Arrival) End() (arrived int, whole bool) {
	s := a.store
	s.mu.Lock()
	defer s.mu.Unlock()
	whole = len(a.held) > 0 && len(a.held) == len(a.keys) && s.stored(a.tip())
	if !a.ended {
		a.ended = true
		a.cancel(nil)
		if len(a.batches) == 0 {
			a.finish()
		}
	}
	return a.arrived, whole
}

func (a *Arrival) finish() {
	s, in := a.store, &a.store.inbound
	in.running = slices.DeleteFunc(in.running, func(other *Arrival) bool { return other == a })
	in.broadcast()
	for len(a.held) > 0 && !s.stored(a.tip()) {
		s.pool.Release(a.tip())
		a.held = a.held[:len(a.held)-1]
	}
	keep := time.Until(a.want.Keep)
	if keep <= 0 || a.claimed || len(a.held) == 0 || in.resets > 0 || errors.Is(context.Cause(a.ctx), ErrUnwanted) {
		s.pool.Release(a.held...)
		return
	}
	if len(in.kept) == maxArrivals {
		oldest := in.kept[0]
		s.letGoOfKept(func(other *Arrival) bool { return other == oldest })
	}
	in.kept = append(in.kept, a)
	a.expiry = time.AfterFunc(keep, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.letGoOfKept(func(other *Arrival) bool { return other == a }) && a.arrived > 0 && !a.used && s.sharing.peers != nil {
			s.noteFutile(a)
		}
	})
}

// claim ends the keeping of the prefixes that a lookup has hit.
func (s *Store) claim(hit []Key) {
	within := func(keys []Key) bool {
		return len(keys) > 0 && len(keys) <= len(hit) && keys[len(keys)-1] == hit[len(keys)-1]
	}
	for _, arrivals := range [...][]*Arrival{s.inbound.running, s.inbound.kept} {
		for _, a := range arrivals {
			a.claimed = a.claimed || within(a.keys)
			if a.want.Live && a.arrived > 0 && !a.used && a.mark.in(hit) {
				a.used = true
				s.forgive(a.space)
			}
		}
	}
	s.letGoOfKept(func(a *Arrival) bool { return within(a.keys[:len(a.held)]) })
	s.noteHit(hit)
}

// letGoOfKept releases the blocks of ended arrivals: all, or those that which accepts. It reports whether there were any.
func (s *Store) letGoOfKept(which func(*Arrival) bool) bool {
	in, before := &s.inbound, len(s.inbound.kept)
	in.kept = slices.DeleteFunc(in.kept, func(a *Arrival) bool {
		if which != nil && !which(a) {
			return false
		}
		a.expiry.Stop()
		s.pool.Release(a.held...)
		return true
	})
	return len(in.kept) < before
}

// withoutArrivals stops every arrival, and runs a reset while no other can start.
func (s *Store) withoutArrivals(ctx context.Context, reset func() error) error {
	in := &s.inbound
	s.mu.Lock()
	defer s.mu.Unlock()
	in.resets++
	defer func() { in.resets-- }()
	for _, a := range in.running {
		a.cancel(ErrUnwanted)
	}
	for len(in.running) > 0 {
		if s.awaitChange(ctx, nil); ctx.Err() != nil {
			return ctx.Err()
		}
	}
	s.letGoOfKept(nil)
	s.mu.Unlock()
	err := s.whileWriting(ctx, reset)
	s.mu.Lock()
	if err == nil {
		in.resetAt = time.Now()
	}
	return err
}
