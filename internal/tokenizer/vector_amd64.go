//go:build !purego

package tokenizer

import "golang.org/x/sys/cpu"

var canClassify = cpu.X86.HasAVX2

// classify sorts the bytes of a block with vector instructions. It needs canClassify.
//
//go:noescape
func classify(masks *blockMasks, block *[blockBytes]byte)

// lookUp is the function of that name in vector_other.go, with prefetching. It checks
// nothing: there must be 1 to batchWords words, each with 16 bytes of text from its start.
//
//go:noescape
func lookUp(p *probe, table wordTable, text []byte, bounds []int) (misses int)
