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
	writer  sync.Mutex
	readers spinLock
	root    node // has no blocks and no holders
	edges   map[edge]*node
	states  map[stateKey][]stateSet // empty unless the model is hybrid
	bytes   atomic.Int64
}

// A node lasts as long as it has a holder, and ends where its longest holder does.
type node struct {
	hashes  []kv.LocalHash
	holders []holder // sorted by source, then id
	// One child is kept here, since most nodes have no more. The others are in tree.edges.
	child     *node
	childEdge edge
	others    int32
	used      atomic.Uint32 // when it was last stored or matched, on Index.clock
	from      edge
	first     [1]holder // saves an allocation for holders
}

// An edge leads from a node to the child whose first block is hash, at position start.
type edge struct {
	parent *node
	hash   kv.LocalHash
	start  int32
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
	nodeBytes = int(unsafe.Sizeof(node{}) + unsafe.Sizeof(edge{}))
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
	e := edge{n, hash, at}
	if n.childEdge == e {
		return n.child
	}
	if n.others == 0 {
		return nil
	}
	return t.edges[e]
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

// place finds or makes room for blocks that follow position at of n. It returns
// the node of the first block, and how many of the blocks lie in that node. The
// caller holds writer, and must hold those blocks before it lets go.
func (t *tree) place(n *node, at int32, hashes []kv.LocalHash) (*node, int) {
	if at == n.end() || n.hashes[at-n.start()] != hashes[0] {
		if child := t.branch(n, at, hashes[0]); child != nil {
			n = child
		} else if at < n.end() || n == &t.root {
			return t.sprout(edge{n, hashes[0], at}, hashes), len(hashes)
		}
	}
	shared := commonPrefix(n.hashes[at-n.start():], hashes)
	if shared == len(hashes) || at+int32(shared) < n.end() || t.branch(n, n.end(), hashes[shared]) != nil {
		return n, shared
	}
	t.setHashes(n, extend(n.hashes, hashes[shared:]))
	return n, len(hashes)
}

func (t *tree) sprout(from edge, hashes []kv.LocalHash) *node {
	n := &node{from: from, hashes: extend(nil, hashes)}
	n.holders = n.first[:0]
	t.bytes.Add(int64(n.size()))

	t.readers.Lock()
	defer t.readers.Unlock()
	if parent := from.parent; parent.child == nil {
		parent.child, parent.childEdge = n, from
	} else {
		if t.edges == nil {
			t.edges = map[edge]*node{}
		}
		t.edges[from] = n
		parent.others++
	}
	return n
}

// hold adds a holder to n, or replaces the one with its source and id. The
// caller holds writer.
func (t *tree) hold(n *node, h holder) {
	i, found := n.search(h.source(), h.id)
	if !found {
		size := n.size()
		t.readers.Lock()
		n.holders = slices.Insert(n.holders, i, h)
		t.readers.Unlock()
		t.bytes.Add(int64(n.size() - size))
		return
	}
	old := n.holders[i]
	if old == h {
		return
	}
	t.readers.Lock()
	n.holders[i] = h
	t.readers.Unlock()
	if h.end < old.end && old.end == n.end() {
		t.trim(n)
	}
}

// release takes a holder off n. The caller holds writer.
func (t *tree) release(n *node, source kv.Source, id uint32) {
	if len(n.holders) == 1 {
		t.prune(n)
		return
	}
	i, _ := n.search(source, id)
	end := n.holders[i].end
	t.readers.Lock()
	n.holders = slices.Delete(n.holders, i, i+1)
	t.readers.Unlock()
	if end == n.end() {
		t.trim(n)
	}
}

// trim cuts n back to its longest holder.
func (t *tree) trim(n *node) {
	var end int32
	for i := range n.holders {
		if end = max(end, n.holders[i].end); end == n.end() {
			return
		}
	}
	t.setHashes(n, fit(n.hashes[:end-n.start()]))
}

func (t *tree) setHashes(n *node, hashes []kv.LocalHash) {
	t.bytes.Add(int64((cap(hashes) - cap(n.hashes)) * hashBytes))
	t.readers.Lock()
	defer t.readers.Unlock()
	replace(&n.hashes, hashes)
}

func (t *tree) prune(n *node) {
	t.bytes.Add(int64(-n.size()))
	t.readers.Lock()
	defer t.readers.Unlock()
	replace(&n.hashes, nil)
	if parent := n.from.parent; parent.child == n {
		parent.child, parent.childEdge = nil, edge{}
	} else {
		delete(t.edges, n.from)
		parent.others--
	}
}
