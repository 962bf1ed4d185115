package model

import (
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/store/pool"
	"github.com/stoker-llm/stoker/kv"
)

// DefaultLinkSpeed and DefaultDiskSpeed are illustrative. For a model with 128 KiB
// of KV a token they are most of a 100 Gbit/s link, and a drive of about 5 GB/s.
const DefaultLinkSpeed, DefaultDiskSpeed = 80_000, 40_000

const (
	// linkLatency passes before a transfer's first block moves.
	linkLatency = time.Millisecond
	// runTokens is how much a transfer moves in one step.
	runTokens = 2048
	// yieldTime is how long a transfer that no request waits for stands back, before it looks at its wires again.
	yieldTime = 20 * time.Millisecond
)

// A Network moves blocks between stores, and from their disks. Transfers that use one wire share
// its speed equally. The caller calls Step whenever Next is due. It is not safe for concurrent use.
type Network struct {
	// LinkSpeed is in tokens a second, for each machine in each direction. With 0, stores read only their own disks.
	LinkSpeed float64
	// Clock returns the caller's time.
	Clock func() time.Duration

	stores    []*Store
	transfers []*transfer
	stepping  *transfer
}

// A wire is one direction of a machine's link, or its disk.
type wire struct {
	speed      float64
	live, idle int // The transfers that use it, which a request waits for or not.
}

// A transfer brings a prefix into a store's host tier.
type transfer struct {
	from, to *Store
	chain    []parcel
	next     int       // The blocks before it have arrived,
	held     []pool.ID // and are held.
	moving   bool
	carries  int // How many more arrive at due.
	wires    []*wire

	due, deadline time.Duration
	// done is set if no request waits for the transfer, and is told whether all of it arrived.
	done func(whole bool)
	// leaves says that the source keeps its copy on the usual terms.
	leaves bool
}

// A parcel is one block of a transfer.
type parcel struct {
	key      kv.EngineHash
	contents kv.LocalHash
	past     pool.Past
	onDisk   bool // The source has it nowhere else.
}

// Join puts an engine's store on the network.
func (n *Network) Join(s *Store) { n.stores = append(n.stores, s) }

// Leave takes a store off the network, and breaks off its transfers.
func (n *Network) Leave(s *Store) {
	s.gone, n.stores = true, slices.DeleteFunc(n.stores, func(other *Store) bool { return other == s })
	for _, t := range slices.Clone(n.transfers) {
		if t.to == s || t.from == s && t.moving {
			n.drop(t)
			t.to.changed()
		}
	}
	s.endDrain()
}

func (n *Network) find(id string) *Store {
	if i := slices.IndexFunc(n.stores, func(s *Store) bool { return s.id == id }); i >= 0 && n.LinkSpeed > 0 {
		return n.stores[i]
	}
	return nil
}

// time is that of the step in progress, which a caller on the wall clock makes late.
func (n *Network) time() time.Duration {
	if n.stepping != nil {
		return n.stepping.due
	}
	return n.Clock()
}

// plan returns a transfer of the prefix that ends at one of the source's blocks, or nil if there is nothing to bring.
func (n *Network) plan(from, to *Store, tip pool.ID, onDevice int) *transfer {
	t := &transfer{from: from, to: to}
	for _, id := range from.blocks.Prefix(tip, nil) {
		t.chain = append(t.chain, parcel{from.blocks.Key(id), *from.blocks.Value(id), from.blocks.Past(n.time(), id), !from.blocks.Stored(kv.Host, id)})
	}
	if from == to {
		t.next = min(onDevice, len(t.chain))
	}
	for t.next < len(t.chain) && t.has(to.blocks.Find(t.chain[t.next].key)) {
		t.next++
	}
	if t.next == len(t.chain) {
		return nil
	}
	if from != to {
		t.wires = append(t.wires, &from.out, &to.in)
	}
	if slices.ContainsFunc(t.chain[t.next:], func(p parcel) bool { return p.onDisk }) {
		t.wires = append(t.wires, &from.disk)
	}
	return t
}

// has reports whether one of the destination's blocks need not be brought.
func (t *transfer) has(id pool.ID) bool {
	return t.to.blocks.Stored(kv.Host, id) || t.from != t.to && t.to.blocks.Stored(kv.Disk, id)
}

func (t *transfer) tip() kv.EngineHash { return t.chain[len(t.chain)-1].key }

// common returns how many of a prompt's blocks are in the transfer's prefix.
func (t *transfer) common(keys []kv.EngineHash) (n int) {
	for n < min(len(keys), len(t.chain)) && keys[n] == t.chain[n].key {
		n++
	}
	return n
}

// estimate returns how long the blocks up to end will take to arrive, at the transfer's share of its wires.
func (t *transfer) estimate(end int) time.Duration {
	tokens, slowest := float64((end-t.next)*t.to.engine.config.BlockSize), 0.0
	for _, w := range t.wires {
		users := w.live
		if t.done != nil {
			users = w.idle
		}
		if !t.moving {
			users++
		}
		slowest = max(slowest, tokens*float64(users)/w.speed)
	}
	return seconds(slowest)
}

func (t *transfer) use(change int) {
	t.moving = change > 0
	for _, w := range t.wires {
		if t.done == nil {
			w.live += change
		} else {
			w.idle += change
		}
	}
}

func (n *Network) start(t *transfer) {
	for _, p := range t.chain[:t.next] {
		id := t.to.blocks.Find(p.key)
		t.to.blocks.Hold(id)
		t.held = append(t.held, id)
	}
	t.use(1)
	t.due, n.transfers = n.time()+linkLatency, append(n.transfers, t)
	if t.done == nil {
		t.to.fetched = append(t.to.fetched, t)
	}
}

// Next returns when Step is due, or Never.
func (n *Network) Next() time.Duration {
	next := Never
	for _, t := range n.transfers {
		next = min(next, t.due)
	}
	return next
}

// Step delivers the blocks that are due first.
func (n *Network) Step() {
	next := n.Next()
	t := n.transfers[slices.IndexFunc(n.transfers, func(t *transfer) bool { return t.due == next })]
	n.stepping = t
	due := n.advance(t)
	t.to.changed()
	n.stepping, t.due = nil, due
}

// advance delivers what a transfer carries, and returns when it is next due.
func (n *Network) advance(t *transfer) time.Duration {
	now := n.time()
	switch {
	case !t.moving || !t.deliver(now) || now >= t.deadline && t.next < len(t.chain):
		n.drop(t)
	case t.next == len(t.chain):
		if t.use(-1); t.from != t.to && !t.leaves {
			t.from.blocks.Spare(t.from.blocks.Find(t.tip()))
		}
		if t.done != nil {
			n.drop(t)
		}
		return max(t.deadline, now)
	case t.done != nil && slices.ContainsFunc(t.wires, func(w *wire) bool { return w.live > 0 }):
		return now + yieldTime
	default:
		t.carries = min(max(runTokens/t.to.engine.config.BlockSize, 1), len(t.chain)-t.next)
		if due := now + t.estimate(t.next+t.carries); due <= t.deadline {
			return due
		}
		t.carries = 0
		return t.deadline
	}
	return Never
}

// deliver puts the blocks that the transfer carries into the host tier, and reports whether they all found room.
func (t *transfer) deliver(now time.Duration) bool {
	s := t.to
	for ; t.carries > 0; t.carries, t.next = t.carries-1, t.next+1 {
		p, parent := t.chain[t.next], pool.None
		if t.next > 0 {
			parent = t.held[t.next-1]
		}
		known := s.blocks.Find(p.key) != pool.None
		if !known && (t.from == s || t.done != nil && !s.blocks.Welcomes(now, kv.Host, 1, p.past)) {
			return false
		}
		id, added := s.engine.extend(s.blocks, kv.Host, parent, p.contents)
		if id == pool.None {
			return false
		}
		t.held = append(t.held, id)
		if !known {
			s.blocks.Inherit(now, id, p.past)
		}
		if added {
			s.added(id)
		}
	}
	return true
}

// drop ends a transfer, and lets go of its blocks.
func (n *Network) drop(t *transfer) {
	if t.moving {
		t.use(-1)
	}
	is := func(other *transfer) bool { return other == t }
	n.transfers, t.to.fetched = slices.DeleteFunc(n.transfers, is), slices.DeleteFunc(t.to.fetched, is)
	t.to.blocks.Release(t.held...)
	t.held = nil
	if done := t.done; done != nil {
		t.done = nil
		done(t.next == len(t.chain))
	}
}
