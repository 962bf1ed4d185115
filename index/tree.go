package index

import (
	"cmp"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/stoker-llm/stoker/kv"
)

// A tree holds every prompt prefix that some source has, once.
//
// A position counts blocks from the start of a prompt. A node is a stretch of
// consecutive positions, and a child may branch off at any of them, so nodes
// grow and shrink at their end but never split or merge.
//
// There are two locks. A writer holds writer throughout, which lets it read,
// compare and allocate while queries go on. It takes readers only to swap the
// result in.
type tree struct {
	writer sync.Mutex
	spare  spares[node]
	_      [cacheLine]byte // What only writers touch stays out of the queries' way.

	readers spinLock
	edges   edges
	bytes   int
	states  map[stateKey][]stateSet // empty unless the model is hybrid
	root    node                    // has no blocks and no holders
}

// A node lasts as long as it has a holder, and ends where its longest holder does.
type node struct {
	from     edge
	key      uint64 // of from
	hashes   []kv.LocalHash
	holders  []holder // sorted by source, then id
	children int32
	used     atomic.Uint32 // when it was last stored or matched, on Index.clock
	first    [1]holder     // saves an allocation for holders
}

// A holder is one source's claim on the blocks of a node.
type holder struct {
	worker kv.WorkerID
	rank   uint32
	id     uint32 // tells one source's holders apart
	end    int32  // the node must keep its blocks before this position
	depth  depths
}

// depths gives, for each tier, the position up to which a source has an
// unbroken prefix on that tier or faster ones.
type depths [tiers]int32

const (
	tiers     = int(kv.Disk) + 1
	hashBytes = int(unsafe.Sizeof(kv.LocalHash(0)))
	nodeBytes = int(unsafe.Sizeof(node{}) + 3*unsafe.Sizeof(edgeSlot{}))
	cacheLine = 64
)

func (h *holder) source() kv.Source { return kv.Source{Worker: h.worker, Rank: h.rank} }

func before(a, b kv.Source) bool {
	return a.Worker < b.Worker || a.Worker == b.Worker && a.Rank < b.Rank
}

func compareSources(a, b kv.Source) int {
	return cmp.Or(cmp.Compare(a.Worker, b.Worker), cmp.Compare(a.Rank, b.Rank))
}

func (n *node) start() int32 { return n.from.start }
func (n *node) end() int32   { return n.from.start + int32(len(n.hashes)) }

func (n *node) use(now uint32) {
	if n.used.Load() != now {
		n.used.Store(now)
	}
}

func (n *node) size() int {
	return nodeBytes + cap(n.hashes)*hashBytes + (cap(n.holders)-1)*int(unsafe.Sizeof(holder{}))
}

// search returns where the holder with this source and id is, or belongs.
func (n *node) search(source kv.Source, id uint32) (int, bool) {
	low, high := 0, len(n.holders)
	for low < high {
		mid := (low + high) / 2
		if h := &n.holders[mid]; before(h.source(), source) || h.source() == source && h.id < id {
			low = mid + 1
		} else {
			high = mid
		}
	}
	return low, low < len(n.holders) && n.holders[low].source() == source && n.holders[low].id == id
}

// branch returns the child of n that has this block at this position, or nil.
func (t *tree) branch(n *node, at int32, hash kv.LocalHash) *node {
	if n.children == 0 {
		return nil
	}
	return t.edges.find(edge{n, hash, at})
}

// path yields each node that a prompt passes through, with the position at
// which the prompt leaves it. The caller holds either lock.
func (t *tree) path(prompt []kv.LocalHash) func(yield func(*node, int32) bool) {
	return func(yield func(*node, int32) bool) {
		for n, at := &t.root, int32(0); int(at) < len(prompt); {
			if n = t.branch(n, at, prompt[at]); n == nil {
				return
			}
			at += int32(commonPrefix(n.hashes, prompt[at:]))
			if !yield(n, at) {
				return
			}
		}
	}
}

// place finds room for blocks that follow position at of n. It returns the node of the
// first block, and how many of the blocks lie in that node. If the node is new or must
// grow, grown is its new contents, which the caller must pass to hold. The caller holds writer.
func (t *tree) place(n *node, at int32, hashes []kv.LocalHash) (_ *node, count int, grown []kv.LocalHash) {
	if at == n.end() || n.hashes[at-n.start()] != hashes[0] {
		if child := t.branch(n, at, hashes[0]); child != nil {
			n = child
		} else if at < n.end() || n == &t.root {
			child = t.spare.take()
			child.from = edge{n, hashes[0], at}
			child.key, child.holders = child.from.key(), child.first[:0]
			return child, len(hashes), extend(nil, hashes)
		} else {
			return n, len(hashes), extend(n.hashes, hashes)
		}
	}
	shared := commonPrefix(n.hashes[at-n.start():], hashes)
	if shared == len(hashes) || at+int32(shared) < n.end() || t.branch(n, n.end(), hashes[shared]) != nil {
		return n, shared, nil
	}
	return n, len(hashes), extend(n.hashes, hashes[shared:])
}

// hold adds a holder to n, or replaces the one with its source and id. Grown is
// what place gave, or nil. The caller holds writer.
func (t *tree) hold(n *node, h *holder, grown []kv.LocalHash) {
	if len(n.holders) == 0 {
		t.link(n, h, grown)
		return
	}
	old, hashes := n.hashes, grown
	i, found := n.search(h.source(), h.id)
	switch {
	case grown != nil:
	case !found:
		hashes = old
	case n.holders[i] == *h:
		return
	default:
		hashes = n.trimmed(i, h.end)
	}
	size := n.size()
	t.readers.Lock()
	if n.hashes = hashes; found {
		n.holders[i] = *h
	} else {
		n.holders = slices.Insert(n.holders, i, *h)
	}
	t.bytes += n.size() - size
	t.readers.Unlock()
	recycle(old, hashes)
}

// release takes a holder off n. The caller holds writer.
func (t *tree) release(n *node, source kv.Source, id uint32) {
	if len(n.holders) == 1 {
		t.prune(n)
		return
	}
	i, _ := n.search(source, id)
	old, hashes, size := n.hashes, n.trimmed(i, n.start()), n.size()
	t.readers.Lock()
	n.hashes, n.holders = hashes, slices.Delete(n.holders, i, i+1)
	t.bytes += n.size() - size
	t.readers.Unlock()
	recycle(old, hashes)
}

// trimmed returns the contents that n needs once the holder at index i has another end.
func (n *node) trimmed(i int, end int32) []kv.LocalHash {
	if n.holders[i].end < n.end() {
		return n.hashes
	}
	for j := range n.holders {
		if j != i {
			if end = max(end, n.holders[j].end); end == n.end() {
				return n.hashes
			}
		}
	}
	return fit(n.hashes[:end-n.start()])
}

// link puts a new node in the tree.
func (t *tree) link(n *node, h *holder, hashes []kv.LocalHash) {
	n.hashes, n.first[0], n.holders = hashes, *h, n.first[:]
	edges := t.edges.fitted()
	t.readers.Lock()
	t.edges = edges
	t.edges.add(edgeSlot{n.key, n})
	n.from.parent.children++
	t.bytes += n.size()
	t.readers.Unlock()
}

// prune takes a node out of the tree. Its children, if it has any left, must follow before the next place.
func (t *tree) prune(n *node) {
	edges := t.edges.fitted()
	t.readers.Lock()
	t.edges = edges
	t.edges.delete(n)
	n.from.parent.children--
	t.bytes -= n.size()
	t.readers.Unlock()
	recycle(n.hashes, nil)
	n.from.parent, n.hashes, n.holders = nil, nil, nil
	t.spare.put(n)
}

// size returns the bytes of the tree's nodes.
func (t *tree) size() int {
	t.readers.RLock()
	defer t.readers.RUnlock()
	return t.bytes
}
