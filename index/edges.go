package index

import (
	"math/bits"
	"math/rand/v2"

	"github.com/stoker-llm/stoker/kv"
)

// An edge leads from a node to the child whose first block is hash, at position start.
type edge struct {
	parent *node
	hash   kv.LocalHash
	start  int32
}

// edgeSeed keeps a client from choosing prompts whose edges collide.
var edgeSeed = rand.Uint64()

func (e edge) key() uint64 { return mix(mix(uint64(e.hash)^edgeSeed) ^ e.parent.key + uint64(e.start)) }

// mix scrambles a hash, which may be as weak as a counter.
func mix(hash uint64) uint64 {
	high, low := bits.Mul64(hash, 0x9e3779b97f4a7c15)
	return high ^ low
}

// edges finds nodes by the edge that leads to them, with linear probing. Unlike a map,
// it can be resized in a copy while queries read it.
type edges struct {
	slots []edgeSlot // a power of two of them, and at most half in use
	count int
}

type edgeSlot struct {
	key  uint64
	node *node
}

const leastEdgeSlots = 16

// find returns the node that e leads to, or nil. There must be slots.
func (s *edges) find(e edge) *node {
	key, mask := e.key(), uint64(len(s.slots)-1)
	for i := key; ; i++ {
		if slot := &s.slots[i&mask]; slot.node == nil || slot.key == key && slot.node.from == e {
			return slot.node
		}
	}
}

// fitted returns s, or a copy of a better size, with room for one more.
func (s edges) fitted() edges {
	size := len(s.slots)
	switch {
	case 2*s.count >= size:
		size = max(2*size, leastEdgeSlots)
	case 8*s.count < size && size > leastEdgeSlots:
		size /= 2
	default:
		return s
	}
	resized := edges{slots: make([]edgeSlot, size)}
	for _, slot := range s.slots {
		if slot.node != nil {
			resized.add(slot)
		}
	}
	return resized
}

func (s *edges) add(slot edgeSlot) {
	i, mask := slot.key, uint64(len(s.slots)-1)
	for s.slots[i&mask].node != nil {
		i++
	}
	s.slots[i&mask] = slot
	s.count++
}

// delete takes n out, and moves back the entries that had to pass it.
func (s *edges) delete(n *node) {
	gap, mask := n.key, uint64(len(s.slots)-1)
	for s.slots[gap&mask].node != n {
		gap++
	}
	for i := gap + 1; s.slots[i&mask].node != nil; i++ {
		if slot := s.slots[i&mask]; (i-slot.key)&mask >= i-gap {
			s.slots[gap&mask], gap = slot, i
		}
	}
	s.slots[gap&mask] = edgeSlot{}
	s.count--
}
