package pool

import (
	"math/bits"
	"time"
)

// The history has 8 bytes an entry, and historyRatio entries for each block of
// the pool within these bounds. A larger pool is its own history.
const (
	historyRatio = 8
	minHistory   = 1 << 16
	maxHistory   = 1 << 20
	ways         = 8 // the entries of one cache line
)

// Ticks are about a millisecond. They wrap after 52 days, which can only misjudge a block's age.
type ticks uint32

func ticksOf(t time.Duration) ticks { return ticks(t >> 20) }

// A ghost is a block that was asked for or stored, and is not in the pool.
type ghost struct {
	// id has the top bits of the key's hash above the trait, and is 0 in an unused entry.
	id   uint32
	used ticks
}

const traitMask = 1<<traitBits - 1

func tagOf(hash uint64) uint32 { return max(uint32(hash>>32)&^traitMask, traitMask+1) }

func (g ghost) trait() trait { return trait(g.id & traitMask) }

// A history is a set-associative table of ghosts. A false match costs only a worse guess.
type history []ghost

// set returns the entries that may have a block. The low bits of its hash choose
// among the sets of the smallest history, and its tag among those that each has grown into.
func (h history) set(low uint64, tag uint32) []ghost {
	split := uint64(len(h) / minHistory)
	i := low%(minHistory/ways)*split + uint64(tag)*split>>32
	return h[i*ways:][:ways]
}

// take removes a block's ghost and returns it, if there is one.
func (h history) take(hash uint64) (g ghost, ok bool) {
	tag := tagOf(hash)
	set := h.set(hash, tag)
	for i, g := range set {
		if g.id&^traitMask == tag {
			set[i] = ghost{}
			return g, true
		}
	}
	return ghost{}, false
}

// put adds a ghost in place of the oldest in its set, and returns that.
func (h history) put(low uint64, g ghost, now ticks) (dropped ghost) {
	set, oldest := h.set(low, g.id&^traitMask), 0
	for i := range set {
		if set[i].id == 0 {
			oldest = i
			break
		}
		if now-set[i].used > now-set[oldest].used {
			oldest = i
		}
	}
	dropped, set[oldest] = set[oldest], g
	return dropped
}

// fit grows the history to suit a pool of so many blocks.
func (h *history) fit(blocks int) {
	size := 1 << bits.Len(uint(min(max(historyRatio*blocks, minHistory), maxHistory)-1))
	if old := *h; size > len(old) {
		*h = make(history, size)
		for i, g := range old {
			if g.id != 0 {
				h.put(uint64(i/ways/(len(old)/minHistory)), g, 0)
			}
		}
	}
}
