package misses

import (
	"math"
	"slices"

	"github.com/stoker-llm/stoker/kv"
)

const (
	// The sample is thinned until the history's bound has room for between half
	// this many caches' worth of blocks and all of it.
	cachesRemembered = 64
	// An epoch ends when it has this share of the cache.
	epochShare = 1.0 / 16
	maxEpochs  = 1024
)

// A history is one model's recent blocks in order of last use, as a single LRU
// cache of unlimited size would keep them. It knows a block by its whole prefix.
//
// It starts with every block, and thins itself to those whose key has level
// leading zeros, each of which then stands for 2^level. A prefix is thus in the
// sample always or never, which keeps its reuse intact.
type history struct {
	maxBlocks int
	blocks    map[uint64]use
	level     int
	touches   int // Of sampled blocks, since the level last rose.
	// epochs holds the tokens that were last used in each stretch of time, oldest first.
	epochs []float64
}

type use struct {
	epoch uint16
	first uint32 // When the block was first seen, in milliseconds that wrap around.
}

// A sample is a block that is in the sample.
type sample struct {
	key   uint64
	block int // Its place in the prompt.
}

func sampled(key uint64, level int) bool { return key <= math.MaxUint64>>level }

// appendSamples appends those of a prompt's blocks that are in the sample at a level.
func appendSamples(dst []sample, hashes []kv.LocalHash, level int) []sample {
	var key uint64
	for i, hash := range hashes {
		// The hashes are random already, so one multiplication is enough to chain them.
		if key = key*0xd1342543de82ef95 + uint64(hash); sampled(key, level) {
			dst = append(dst, sample{key, i})
		}
	}
	return dst
}

// A visit is one prompt's pass through the history.
type visit struct {
	*history
	weight      float64 // The tokens that one sampled block stands for.
	now, placed uint32
	from        int // The epoch whose distance is in distance, or -1.
	distance    float64
}

// begin makes room for a prompt's blocks. It thins the sample long before that
// is full, since each sampled block costs its request a look-up.
func (h *history) begin(capacity, blockSize int, placed, now uint32) visit {
	full, canThin := len(h.blocks) >= h.maxBlocks, capacity/blockSize>>h.level >= 2*h.maxBlocks/cachesRemembered
	if canThin && (full || h.touches >= h.maxBlocks/4) {
		h.level, h.touches = h.level+1, 0
		h.sweep(capacity, blockSize)
	} else if full || len(h.epochs) == maxEpochs {
		h.sweep(capacity, blockSize)
	}
	if last := len(h.epochs) - 1; last < 0 || h.epochs[last] >= epochShare*float64(capacity) {
		h.epochs = append(h.epochs, 0)
	}
	if h.blocks == nil {
		h.blocks = map[uint64]use{}
	}
	return visit{history: h, weight: float64(blockSize << h.level), now: now, placed: placed, from: -1}
}

// touch makes a block the most recently used. If it had been seen when its
// request was placed, touch returns the distinct tokens used since its last use.
func (v *visit) touch(key uint64) (distance float64, seen bool) {
	if !sampled(key, v.level) { // The level has just risen.
		return 0, false
	}
	last := len(v.epochs) - 1
	u, known := v.blocks[key]
	v.touches++
	if !known {
		if len(v.blocks) < 2*v.maxBlocks { // Only a giant prompt gets so far past the bound.
			v.blocks[key] = use{uint16(last), v.now}
			v.epochs[last] += v.weight
		}
		return 0, false
	}
	if from := int(u.epoch); from != v.from {
		v.from, v.distance = from, v.epochs[from]/2
		for _, tokens := range v.epochs[from+1:] {
			v.distance += tokens
		}
	}
	if v.from != last {
		v.blocks[key] = use{uint16(last), u.first}
		v.epochs[v.from] -= v.weight
		v.epochs[last] += v.weight
	}
	return v.distance, v.now-u.first >= v.now-v.placed
}

// sweep drops the blocks that have left the sample, and the oldest beyond three
// quarters of the bound. It joins epochs that are small for their age.
func (h *history) sweep(capacity, blockSize int) {
	const dropped = -1
	weight := float64(blockSize << h.level)
	counts := make([]int, len(h.epochs))
	for key, u := range h.blocks {
		if sampled(key, h.level) {
			counts[u.epoch]++
		}
	}
	var joined []float64 // Newest first.
	into, kept := make([]int, len(counts)), 0
	for i, count := range slices.Backward(counts) {
		tokens, last := float64(count)*weight, len(joined)-1
		if kept += count; kept > h.maxBlocks/4*3 {
			into[i] = dropped
			continue
		}
		if last < 0 || joined[last]+tokens > epochShare*max(float64(capacity), float64(kept)*weight) {
			joined, last = append(joined, 0), last+1
		}
		into[i], joined[last] = last, joined[last]+tokens
	}
	for key, u := range h.blocks {
		if into[u.epoch] == dropped || !sampled(key, h.level) {
			delete(h.blocks, key)
		} else {
			h.blocks[key] = use{uint16(len(joined) - 1 - into[u.epoch]), u.first}
		}
	}
	slices.Reverse(joined)
	h.epochs = joined
}
