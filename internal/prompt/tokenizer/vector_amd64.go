//go:build !purego

package tokenizer

import (
	"unsafe"

	"golang.org/x/sys/cpu"
)

// hasVectors says that the functions below may be called. Each does the work
// of a portable one, and checks no bounds. Every processor with BMI2 has LZCNT.
var hasVectors = cpu.X86.HasAVX2 && cpu.X86.HasBMI1 && cpu.X86.HasBMI2 && cpu.X86.HasPOPCNT

// bitIndexes lists the bits that are set in each byte.
var bitIndexes = func() (lists [256][8]uint8) { //nolint:unused // The assembly reads it.
	for set := range lists {
		list := lists[set][:0]
		for i := range uint8(8) {
			if set>>i&1 != 0 {
				list = append(list, i)
			}
		}
	}
	return lists
}()

//go:noescape
func vectorClassify(masks *blockMasks, block *[blockBytes]byte)

// vectorListBits is for appendBits. It may write to all of out.
//
//go:noescape
func vectorListBits(out *[blockBytes]int, set uint64, base int) (n int)

// vectorSetKeys sets the keys and hashes of a probe, and prefetches their slots. Each word must have keyBytes of text from its start.
//
//go:noescape
func vectorSetKeys(p *probe, c wordCache, text []byte, bounds []int)

// vectorReadSlots needs at least one word.
//
//go:noescape
func vectorReadSlots(p *probe, c wordCache, words int, out []uint32) (n, misses int)

// vectorFillSlot writes the state last. It needs no atomic stores, since the processor keeps stores in order.
//
//go:noescape
func vectorFillSlot(s *cacheSlot, k *cacheKey, ids []uint32, state uint32)

// vectorLocate sets the slot of each hash, and prefetches it from a table with slots of slotBytes.
//
//go:noescape
func vectorLocate(p *perfectHash, hashes []uint64, slots []uint32, table unsafe.Pointer, slotBytes int)

//go:noescape
func vectorAnswer(b *mergeBatch, rules *merges)

// vectorNextSteps needs at least one step.
//
//go:noescape
func vectorNextSteps(b *mergeBatch, steps []mergeStep) (n int)

//go:noescape
func vectorJoin(b *mergeBatch, rules *merges, steps []mergeStep)

// vectorListIDs is for appendIDs. It may write to all of out.
//
//go:noescape
func vectorListIDs(out, ids *[maxBatchSymbols]uint32, places uint64) (n int)
