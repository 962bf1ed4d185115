//go:build !purego

package tokenizer

import (
	"unsafe"

	"golang.org/x/sys/cpu"
)

var canClassify = cpu.X86.HasAVX2

// classify sorts the bytes of a block with vector instructions. It needs canClassify.
//
//go:noescape
func classify(masks *blockMasks, block *[blockBytes]byte)

// setKeys is the function of that name in vector_other.go. It checks nothing:
// there must be 1 to batchWords words, each with 16 bytes of text from its start.
//
//go:noescape
func setKeys(p *probe, text []byte, bounds []int)

// locate sets the slot of each hash, and prefetches it from a table with slots of slotBytes.
//
//go:noescape
func locate(p *perfectHash, hashes []uint64, slots []uint32, table unsafe.Pointer, slotBytes int)

// compare is the function of that name in vector_other.go. There must be 1 to batchWords words.
//
//go:noescape
func compare(p *probe, table *wordTable, n int) (misses int)

func nextSteps(words *[mergeBatchWords]batchWord, steps []mergeStep) int {
	if !cpu.X86.HasAVX2 {
		return portableNextSteps(words, steps)
	}
	return vectorNextSteps(words, steps)
}

// vectorNextSteps is portableNextSteps with AVX2. There must be at least one step.
//
//go:noescape
func vectorNextSteps(words *[mergeBatchWords]batchWord, steps []mergeStep) (n int)

// prefetch starts to load a slot into the processor's cache, and does not wait.
//
//go:noescape
func prefetch(slot *cacheSlot)
