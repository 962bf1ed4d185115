package agent

import (
	"github.com/stoker-llm/stoker/internal/agent/wire"
	"github.com/stoker-llm/stoker/internal/util/digest"
	"github.com/stoker-llm/stoker/kv"
)

const tiers = kv.Disk + 1

// A ledger is the local index of one rank. It turns an engine's events into the
// changes that a router must hear of: it counts copies, keeps back blocks whose
// ancestors are unknown, and gives each block a small number in place of its hash.
type ledger struct {
	blocks   map[kv.EngineHash]*block
	root     block // Its children start prompts.
	size     int   // Blocks in memory.
	numbered uint64
	digest   uint64 // Of the blocks that have numbers.
	dropped  uint64 // Blocks left out because the ledger was full.
	history
}

// A history says what has become of the blocks that the device held before a ledger's first event.
type history struct {
	cleared bool
	stored  int  // Blocks stored on the device since.
	evicted bool // One of them has been removed.
}

// partial reports whether many of those may be left: until the cache has been cleared, or filled anew.
func (h *history) partial(capacity int) bool {
	if capacity == 0 {
		return !h.cleared && !h.evicted
	}
	return !h.cleared && h.stored < capacity
}

// A block lasts while it has a copy, a state or a child, so that storing it again revives
// its descendants, as it does in a router's index.
type block struct {
	hash     kv.EngineHash
	contents kv.LocalHash
	// number is 0 until the block's whole ancestry is known.
	number uint64
	copies [tiers]uint32
	states uint32 // See kv.State. They are in no digest, which older routers must be able to compute.
	// parent is nil for a block that events have named only as a parent.
	parent, child, older, newer *block // child is the newest.
}

func (b *block) held() bool { return b.copies != [tiers]uint32{} }

// apply takes in an event, and tells out what changed.
func (l *ledger) apply(e *kv.Event, out *merger) {
	switch {
	case e.Tier == kv.State:
		l.applyStates(e, out)
	case e.Tier >= tiers:
	case e.Kind == kv.Cleared:
		l.clear(e.Tier, out)
	case e.Kind == kv.Stored && len(e.Hashes) == len(e.Blocks):
		l.store(e, out)
	case e.Kind == kv.Stored && len(e.Hashes) == 0:
		for _, hash := range e.Blocks {
			if b := l.blocks[hash]; b != nil && b.held() {
				l.addCopy(b, e, out)
			}
		}
	case e.Kind == kv.Removed:
		for _, hash := range e.Blocks {
			if b := l.blocks[hash]; b != nil && b.copies[e.Tier] > 1 {
				b.copies[e.Tier]--
			} else if b != nil {
				l.takeOff(b, e.Tier, out)
				l.prune(b)
			} else {
				l.evicted = true
			}
		}
	}
}

func (l *ledger) applyStates(e *kv.Event, out *merger) {
	for _, hash := range e.Blocks {
		switch b := l.blocks[hash]; {
		case b == nil:
		case e.Kind == kv.Stored && b.held() && (b.states == 0 || !e.Repeat):
			b.setStates(b.states+1, out)
		case e.Kind == kv.Removed && b.states > 0:
			b.setStates(b.states-1, out)
			l.prune(b)
		}
	}
}

func (b *block) setStates(n uint32, out *merger) {
	switch {
	case b.number == 0:
	case n > 0 && b.states == 0:
		out.add(wire.Copy, kv.State, b)
	case n == 0 && b.states > 0:
		out.add(wire.Remove, kv.State, b)
	}
	b.states = n
}

func (l *ledger) store(e *kv.Event, out *merger) {
	if l.size+len(e.Blocks) >= wire.MaxRankBlocks {
		l.dropped += uint64(len(e.Blocks))
		return
	}
	if e.Tier == kv.Device {
		l.stored += len(e.Blocks)
	}
	parent := &l.root
	if e.HasParent && len(e.Blocks) > 0 {
		if parent = l.blocks[e.Parent]; parent == nil {
			parent = l.add(e.Parent)
		}
	}
	for i, hash := range e.Blocks {
		b := l.blocks[hash]
		if b == parent {
			l.prune(parent)
			return
		}
		stale := b
		if b == nil || b.parent != nil && (b.parent != parent || b.contents != e.Hashes[i]) {
			b = l.add(hash)
		}
		if b.parent == nil {
			b.contents, b.parent, b.older = e.Hashes[i], parent, parent.child
			parent.child = b
			if b.older != nil {
				b.older.newer = b
			}
		}
		l.addCopy(b, e, out)
		if b.number == 0 && (parent.number != 0 || parent == &l.root) {
			l.adopt(b, out)
		}
		if stale != nil && stale != b { // The engine has given its hash to another block.
			for tier := range tiers {
				l.takeOff(stale, tier, out)
			}
			stale.setStates(0, out)
			l.prune(stale)
		}
		parent = b
	}
}

func (l *ledger) add(hash kv.EngineHash) *block {
	if l.blocks == nil {
		l.blocks = map[kv.EngineHash]*block{}
	}
	b := &block{hash: hash}
	l.blocks[hash] = b
	l.size++
	return b
}

func (l *ledger) addCopy(b *block, e *kv.Event, out *merger) {
	if b.copies[e.Tier] > 0 {
		if !e.Repeat {
			b.copies[e.Tier]++
		}
		return
	}
	if b.number != 0 {
		if b.held() {
			out.add(wire.Copy, e.Tier, b)
		} else {
			out.add(wire.Store, e.Tier, b)
		}
		l.digest += b.digest(e.Tier)
	}
	b.copies[e.Tier] = 1
}

// takeOff takes every copy of a block off a tier.
func (l *ledger) takeOff(b *block, tier kv.Tier, out *merger) {
	if b.copies[tier] > 0 && b.number != 0 {
		out.add(wire.Remove, tier, b)
		l.digest -= b.digest(tier)
	}
	b.copies[tier] = 0
}

func (b *block) digest(tier kv.Tier) uint64 {
	return digest.Block(kv.EngineHash(b.number), b.contents, tier)
}

// prune forgets b and then each ancestor, as long as they have no copy, state or child.
func (l *ledger) prune(b *block) {
	for ; b != nil && b != &l.root && b.child == nil && !b.held() && b.states == 0; b = b.parent {
		if l.blocks[b.hash] == b {
			delete(l.blocks, b.hash)
		}
		l.size--
		if b.older != nil {
			b.older.newer = b.newer
		}
		if b.newer != nil {
			b.newer.older = b.older
		} else if b.parent != nil {
			b.parent.child = b.older
		}
	}
}

func (l *ledger) clear(tier kv.Tier, out *merger) {
	out.add(wire.Clear, tier, &l.root)
	l.cleared = l.cleared || tier == kv.Device
	for _, b := range l.blocks {
		if b.copies[tier] > 0 && b.number != 0 {
			l.digest -= b.digest(tier)
		}
		b.copies[tier] = 0
		if tier == kv.Device {
			b.states = 0
		}
		l.prune(b)
	}
}

// reset forgets everything. Numbers are not used again.
func (l *ledger) reset(out *merger) {
	for tier := range tiers {
		out.add(wire.Clear, tier, &l.root)
	}
	*l = ledger{numbered: l.numbered, dropped: l.dropped, history: history{cleared: true, stored: l.stored}}
}

// adopt numbers and announces a block whose ancestry has become known, and its descendants.
func (l *ledger) adopt(top *block, out *merger) {
	family := []*block{top}
	if top.child != nil {
		family = top.appendDescendants(family)
	}
	for _, b := range family {
		l.numbered++
		b.number = l.numbered
		for tier := range tiers {
			if b.copies[tier] > 0 {
				l.digest += b.digest(tier)
			}
		}
	}
	announce(family, out)
}

// snapshot tells out the events that build the ledger's numbered blocks from nothing.
func (l *ledger) snapshot(out *merger) {
	announce(l.root.appendDescendants(make([]*block, 0, l.size)), out)
}

// appendDescendants puts parents first, and follows the oldest child first,
// since its number usually comes next.
func (b *block) appendDescendants(dst []*block) []*block {
	for stack := []*block(nil); ; {
		for child := b.child; child != nil; child = child.older {
			stack = append(stack, child)
		}
		if len(stack) == 0 {
			return dst
		}
		b, stack = stack[len(stack)-1], stack[:len(stack)-1]
		dst = append(dst, b)
	}
}

// announce tells out of blocks that are new to it, given parents first. One with
// no copy is stored and then removed, which leaves its descendants in place.
func announce(blocks []*block, out *merger) {
	for _, b := range blocks {
		out.add(wire.Store, b.fastest(), b)
	}
	for tier := kv.Host; tier < tiers; tier++ {
		for _, b := range blocks {
			if b.copies[tier] > 0 && tier != b.fastest() {
				out.add(wire.Copy, tier, b)
			}
		}
	}
	for _, b := range blocks {
		if b.states > 0 {
			out.add(wire.Copy, kv.State, b)
		}
	}
	for _, b := range blocks {
		if !b.held() {
			out.add(wire.Remove, kv.Device, b)
		}
	}
}

// fastest returns the first tier that holds the block, or the device if none does.
func (b *block) fastest() kv.Tier {
	for tier := range tiers {
		if b.copies[tier] > 0 {
			return tier
		}
	}
	return kv.Device
}
