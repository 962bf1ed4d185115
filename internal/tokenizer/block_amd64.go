package tokenizer

import "golang.org/x/sys/cpu"

var canClassify = cpu.X86.HasAVX2

// classify sorts the bytes of a block with vector instructions. It needs canClassify.
//
//go:noescape
func classify(masks *blockMasks, block *[blockBytes]byte)
