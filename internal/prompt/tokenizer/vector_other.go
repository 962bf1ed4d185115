//go:build !amd64 || purego

package tokenizer

import "unsafe"

// With hasVectors false, the functions below are never called.
const hasVectors = false

func vectorClassify(*blockMasks, *[blockBytes]byte)                      { panic(noVectors) }
func vectorListBits(*[blockBytes]int, uint64, int) int                   { panic(noVectors) }
func vectorSetKeys(*probe, wordCache, []byte, []int)                     { panic(noVectors) }
func vectorReadSlots(*probe, wordCache, int, []uint32) (n, misses int)   { panic(noVectors) }
func vectorFillSlot(*cacheSlot, *cacheKey, []uint32, uint32)             { panic(noVectors) }
func vectorLocate(*perfectHash, []uint64, []uint32, unsafe.Pointer, int) { panic(noVectors) }
func vectorAnswer(*mergeBatch, *merges)                                  { panic(noVectors) }
func vectorNextSteps(*mergeBatch, []mergeStep) int                       { panic(noVectors) }
func vectorListIDs(_, _ *[maxBatchSymbols]uint32, _ uint64) int          { panic(noVectors) }
func vectorJoin(*mergeBatch, *merges, []mergeStep)                       { panic(noVectors) }

const noVectors = "tokenizer: this build has no vector code"
