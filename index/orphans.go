package index

import (
	"cmp"
	"maps"
	"slices"
	"unsafe"

	"github.com/stoker-llm/stoker/kv"
)

// orphans holds the blocks of one source that have an unknown ancestor. Nobody
// can tell which prompt they belong to, so they match none until it arrives.
type orphans struct {
	byHash   map[kv.EngineHash]*orphan
	byParent map[kv.EngineHash]*orphan // the first of a list of siblings
	arrivals uint64
}

type orphan struct {
	hash, parent   kv.EngineHash
	contents       kv.LocalHash
	copies         copies
	arrival        uint64
	previous, next *orphan // siblings
}

// orphanBytes allows for an entry in each map.
const orphanBytes = int(unsafe.Sizeof(orphan{})) + 64

func (s *orphans) add(parent kv.EngineHash, ch *chain) {
	if s.byHash == nil {
		s.byHash, s.byParent = map[kv.EngineHash]*orphan{}, map[kv.EngineHash]*orphan{}
	}
	for i, hash := range ch.blocks {
		o := s.byHash[hash]
		if o == nil {
			s.arrivals++
			o = &orphan{hash: hash, parent: parent, contents: ch.hashes[i], arrival: s.arrivals, next: s.byParent[parent]}
			if o.next != nil {
				o.next.previous = o
			}
			s.byHash[hash], s.byParent[parent] = o, o
		}
		o.copies = o.copies.plus(ch.copies, ch.repeat)
		parent = hash
	}
}

// untilAwaited counts the blocks up to and including the first that is an orphan's parent.
func (s *orphans) untilAwaited(blocks []kv.EngineHash) int {
	if len(s.byParent) > 0 {
		for i, hash := range blocks {
			if s.byParent[hash] != nil {
				return i + 1
			}
		}
	}
	return len(blocks)
}

func (s *orphans) setCopies(o *orphan, now copies) {
	if o.copies = now; now == 0 {
		s.delete(o)
	}
}

func (s *orphans) delete(o *orphan) {
	if o.next != nil {
		o.next.previous = o.previous
	}
	switch {
	case o.previous != nil:
		o.previous.next = o.next
	case o.next != nil:
		s.byParent[o.parent] = o.next
	default:
		delete(s.byParent, o.parent)
	}
	if delete(s.byHash, o.hash); len(s.byHash) == 0 {
		s.byHash, s.byParent = nil, nil // A map never shrinks.
	}
}

// dropOldest forgets the older half of the orphans, and returns how many that is.
func (s *orphans) dropOldest() int {
	all := slices.SortedFunc(maps.Values(s.byHash), func(a, b *orphan) int { return cmp.Compare(a.arrival, b.arrival) })
	n := (len(all) + 1) / 2
	for _, o := range all[:n] {
		s.delete(o)
	}
	s.byHash, s.byParent = maps.Collect(maps.All(s.byHash)), maps.Collect(maps.All(s.byParent))
	return n
}
