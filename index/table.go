package index

import (
	"encoding/binary"
	"math/bits"
	"unsafe"

	"github.com/stoker-llm/stoker/kv"
)

// A table maps engine hashes to one source's blocks. A directory decides which are entered.
//
// An entry holds no key, only a byte of it and a 32-bit reference to a place in
// a run, where a lookup checks the hash. So a removal need not touch the table:
// its entry goes stale, and is left out when the table fills and is rebuilt.
type table struct {
	groups []group
	room   int // entries that may be added before a rebuild
	seed   uint64
	pages  []page
	free   []uint32 // pages that are not in use
}

// A page gives references to pageBlocks consecutive places in a run. The upper
// bits of a reference are the page's number.
type page struct {
	run      *run
	offset   int32
	previous uint32 // the run's page before this one
}

// A group fills one cache line. Entries that do not fit go to the next group.
type group struct {
	tags [16]uint8 // one for each reference; the last counts them
	refs [groupSize]uint32
}

const (
	pageBits   = 8
	pageBlocks = 1 << pageBits
	maxPages   = 1 << (32 - pageBits)

	groupSize = 12
	countTag  = 15
	// A rebuild leaves builtLoad entries in the mean group, and is due at fullLoad.
	builtLoad = 5
	fullLoad  = 9
)

// locate returns a hash's group, and a tag that is not 0.
func (t *table) locate(hash kv.EngineHash) (int, uint8) {
	mixed := mix(uint64(hash) ^ t.seed)
	return int(mixed >> 32 * uint64(len(t.groups)) >> 32), max(uint8(mixed), 1)
}

// matches returns a bit for each entry that may have this tag.
func (g *group) matches(tag uint8) uint {
	const ones, highs, gather = 0x0101010101010101, 0x8080808080808080, 0x0002040810204081
	a := binary.LittleEndian.Uint64(g.tags[:8]) ^ ones*uint64(tag)
	b := binary.LittleEndian.Uint64(g.tags[8:]) ^ ones*uint64(tag)
	a, b = (a-ones)&^a&highs, (b-ones)&^b&highs
	return uint(a*gather>>56|b*gather>>56<<8) & (1<<(g.tags[countTag]&15) - 1)
}

func (t *table) resolve(ref uint32) block {
	p := &t.pages[ref>>pageBits]
	return block{p.run, p.offset + int32(ref%pageBlocks)}
}

// lookup returns an entered block or hole with this hash that is accepted, or the zero block.
func (t *table) lookup(hash kv.EngineHash, accept func(block) bool) block {
	if len(t.groups) == 0 {
		return block{}
	}
	for i, tag := t.locate(hash); ; i = t.after(i) {
		g := &t.groups[i]
		for m := g.matches(tag); m != 0; m &= m - 1 {
			if b := t.resolve(g.refs[bits.TrailingZeros(m)]); b.is(hash) && accept(b) {
				return b
			}
		}
		if g.tags[countTag] < groupSize {
			return block{}
		}
	}
}

func (t *table) after(group int) int {
	if group+1 == len(t.groups) {
		return 0
	}
	return group + 1
}

// canAdd reports whether there are references left for n more blocks.
func (t *table) canAdd(n int) bool {
	return len(t.pages)-len(t.free)+n/pageBlocks+1 < maxPages
}

// newPage returns a page for the places of r from offset on.
func (t *table) newPage(r *run, offset int32) uint32 {
	id := uint32(len(t.pages))
	if last := len(t.free) - 1; last >= 0 {
		id, t.free = t.free[last], t.free[:last]
	} else {
		t.pages = append(t.pages, page{})
	}
	t.pages[id] = page{r, offset, r.lastPage}
	r.lastPage = id
	return id
}

// addPages gives r the pages that it has grown into.
func (t *table) addPages(r *run) {
	for next := t.pages[r.lastPage].offset + pageBlocks; int(next) < len(r.blocks); next += pageBlocks {
		t.newPage(r, next)
	}
}

// freePages takes back the pages that r has shrunk out of.
func (t *table) freePages(r *run) {
	for p := &t.pages[r.lastPage]; p.run == r && int(p.offset) >= len(r.blocks); p = &t.pages[r.lastPage] {
		t.free = append(t.free, r.lastPage)
		r.lastPage, *p = p.previous, page{}
	}
}

// reset empties the table, and sizes it for n entries and nearly as many again.
func (t *table) reset(n int) {
	size := n/builtLoad + 8
	if slack := len(t.groups)/8 + 8; size > len(t.groups)+slack/2 || size < len(t.groups)-slack || t.groups == nil {
		t.groups = make([]group, size)
	} else {
		clear(t.groups)
	}
	t.room = len(t.groups) * fullLoad
}

// enter adds the blocks of r between two offsets, for which there must be room.
func (t *table) enter(r *run, from, to int32) {
	t.room -= int(max(to-from, 0))
	for id := r.lastPage; from < to; id = t.pages[id].previous {
		if first := t.pages[id].offset; first < to {
			start := max(first, from)
			t.insert(r.blocks[start:to], id<<pageBits|uint32(start-first))
			to = start
		}
	}
}

// insert enters hashes under consecutive references.
func (t *table) insert(hashes []kv.EngineHash, ref uint32) {
	for _, hash := range hashes {
		i, tag := t.locate(hash)
		g := &t.groups[i]
		if n := g.tags[countTag]; n < groupSize {
			g.tags[n], g.refs[n], g.tags[countTag] = tag, ref, n+1
		} else {
			t.overflow(i, tag, ref)
		}
		ref++
	}
}

// overflow enters a reference whose own group is full. It takes over a stale
// entry with the same tag if it passes one, or else a block that is stored and
// removed again and again would fill group after group.
func (t *table) overflow(i int, tag uint8, ref uint32) {
	for ; t.groups[i].tags[countTag] == groupSize; i = t.after(i) {
		g := &t.groups[i]
		for m := g.matches(tag); m != 0; m &= m - 1 {
			if n := bits.TrailingZeros(m); g.tags[n] == tag && (g.refs[n] == ref || t.stale(g.refs[n], tag)) {
				g.refs[n] = ref
				return
			}
		}
	}
	g := &t.groups[i]
	n := g.tags[countTag]
	g.tags[n], g.refs[n], g.tags[countTag] = tag, ref, n+1
}

func (t *table) stale(ref uint32, tag uint8) bool {
	b := t.resolve(ref)
	if b.run == nil || int(b.offset) >= len(b.run.blocks) {
		return true
	}
	_, now := t.locate(b.run.blocks[b.offset])
	return now != tag
}

// runs yields every run.
func (t *table) runs(yield func(*run) bool) {
	for _, p := range t.pages {
		if p.run != nil && p.offset == 0 && !yield(p.run) {
			return
		}
	}
}

func (t *table) bytes() int {
	return cap(t.groups)*int(unsafe.Sizeof(group{})) + cap(t.pages)*int(unsafe.Sizeof(page{})) + 4*cap(t.free)
}
