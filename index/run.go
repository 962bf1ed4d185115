package index

import (
	"slices"
	"unsafe"

	"github.com/stoker-llm/stoker/kv"
)

// A run is a chain of one source's blocks that lie in one node of the tree.
//
// A block that has lost its last copy stays in its run, as a hole, for as long
// as a descendant has one. Storing it again then revives the descendants.
type run struct {
	blocks []kv.EngineHash
	// sum is the digest of the first summed blocks.
	sum    uint64
	summed int32
	start  int32
	// copies has an element for each block. While it is nil, each block has one
	// copy on the device and no other.
	copies []copies
	states *stateSet // nil while no block has a state
	forks  []fork    // the runs that branch off this one, sorted
	parent *run      // nil when the run starts a prompt
	node   *node
	// reach counts, for each tier, leading blocks that are on it or a faster
	// one. It may be too low while the run is dirty.
	reach    [tiers]int32
	depth    depths // as last published to the tree
	id       uint32 // its first page
	lastPage uint32
	size     int32 // bytes, as last counted
	dirty    bool

	// These belong to the directory.
	backlogged   bool
	entered      int32 // leading blocks that are in the table
	joint        int32 // if not 0, the blocks up to the latest one that a prompt ended or forked at, which is entered
	older, newer *run
}

// A fork holds the start of a run in its upper half, and the run's id in its lower.
type fork uint64

func forkAt(start int32) fork { return fork(start) << 32 }
func (f fork) start() int32   { return int32(f >> 32) }
func (f fork) id() uint32     { return uint32(f) }

// copies counts a block's copies: 12 bits for the device, 6 for each other tier and 8 for states.
// A full count stays full, so that a block can be forgotten early but never late.
type copies uint32

// A block that has only a state is a hole, which lasts until the state is removed.
const (
	anyTier  copies = 1<<24 - 1
	anyState        = ^anyTier
)

var (
	oneCopy  = [...]copies{1, 1 << 12, 1 << 18, kv.State: 1 << 24}
	onTier   = [...]copies{0xfff, 0x3f << 12, 0x3f << 18, kv.State: anyState}
	upToTier = [tiers]copies{0xfff, 1<<18 - 1, anyTier}
)

// plus returns c with more copies. A repeat adds none to a tier that has one.
func (c copies) plus(more copies, repeat bool) copies {
	for _, mask := range onTier {
		if have := c & mask; have == 0 || !repeat {
			c += min(more&mask, mask-have)
		}
	}
	return c
}

// A block is a place in a run. The zero block stands before every prompt.
type block struct {
	run    *run
	offset int32
}

func (b block) copies() copies {
	if b.run.copies == nil {
		return oneCopy[kv.Device]
	}
	return b.run.copies[b.offset]
}

func (b block) is(hash kv.EngineHash) bool {
	return b.run != nil && uint(b.offset) < uint(len(b.run.blocks)) && b.run.blocks[b.offset] == hash
}

// beside returns b or a neighbour in its run that has this hash and a copy within mask, or the zero block.
func (b block) beside(hash kv.EngineHash, mask copies) block {
	if r := b.run; r != nil {
		for i := max(b.offset-1, 0); i < min(b.offset+2, int32(len(r.blocks))); i++ {
			if r.blocks[i] == hash && (block{r, i}).copies()&mask != 0 {
				return block{r, i}
			}
		}
	}
	return block{}
}

// next returns the position after b.
func (b block) next() int32 {
	if b.run == nil {
		return 0
	}
	return b.run.start + b.offset + 1
}

// mayHaveChild is false for the last block of a run that nothing branches off.
func (b block) mayHaveChild() bool {
	return b.run == nil || int(b.offset) < max(len(b.run.blocks)-1, b.run.pinned())
}

func (b block) parent() block {
	switch r := b.run; {
	case b.offset > 0:
		return block{r, b.offset - 1}
	case r.parent != nil:
		return block{r.parent, r.start - r.parent.start - 1}
	}
	return block{}
}

func (r *run) end() int32 { return r.start + int32(len(r.blocks)) }
func (r *run) fork() fork { return forkAt(r.start) | fork(r.id) }

// pinned returns how many leading blocks have a descendant in another run.
func (r *run) pinned() int {
	if len(r.forks) == 0 {
		return 0
	}
	return int(r.forks[len(r.forks)-1].start() - r.start)
}

// countCopies makes r.copies explicit.
func (r *run) countCopies() {
	if r.copies == nil {
		r.copies = slices.Repeat([]copies{oneCopy[kv.Device]}, len(r.blocks))
	}
}

// push appends blocks that have these copies each.
func (r *run) push(blocks []kv.EngineHash, each copies) {
	for i := 0; each&anyState != 0 && i < len(blocks); i++ {
		r.setState(int32(len(r.blocks)+i), true)
	}
	if r.copies != nil || each != oneCopy[kv.Device] {
		r.countCopies()
		r.copies = append(r.copies, slices.Repeat([]copies{each}, len(blocks))...)
	}
	replace(&r.blocks, extend(r.blocks, blocks))
}

// cut keeps the first n blocks.
func (r *run) cut(n int) {
	r.blocks = r.blocks[:n]
	if r.copies != nil {
		r.copies = r.copies[:n]
	}
	if r.states != nil {
		r.states.cut(n)
	}
	if r.entered = min(r.entered, int32(n)); r.joint > int32(n) {
		r.joint = 0
	}
	for tier := range r.reach {
		r.reach[tier] = min(r.reach[tier], int32(n))
	}
}

// measure brings r.reach up to date, and r.depth, which follows from it and from the parent's.
func (r *run) measure() {
	if r.copies == nil {
		r.measurePlain(int32(len(r.blocks)))
		return
	}
	for tier, mask := range upToTier {
		n := int(r.reach[tier])
		for n < len(r.copies) && r.copies[n]&mask != 0 {
			n++
		}
		r.setReach(tier, int32(n))
	}
}

// measurePlain is measure for a run of n blocks that has no copies.
func (r *run) measurePlain(n int32) {
	for tier := range tiers {
		r.setReach(tier, n)
	}
}

func (r *run) setReach(tier int, n int32) {
	r.reach[tier], r.depth[tier] = n, 0
	if r.parent == nil || r.parent.depth[tier] >= r.start {
		r.depth[tier] = r.start + n
	}
}

// shrink gives back memory that the run no longer needs.
func (r *run) shrink() {
	replace(&r.blocks, fit(r.blocks))
	if loose(r.copies) {
		r.copies = slices.Clone(r.copies)
	}
	if loose(r.forks) {
		r.forks = slices.Clone(r.forks)
	}
}

func (r *run) bytes() int32 {
	size := int(unsafe.Sizeof(*r)) + hashBytes*(cap(r.blocks)+cap(r.forks)) + cap(r.copies)*int(unsafe.Sizeof(copies(0)))
	if r.states != nil {
		size += stateSetBytes + 2*8*cap(r.states.words)
	}
	return int32(size)
}
