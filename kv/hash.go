// Package kv names the blocks of an LLM engine's KV cache and describes the
// events that change it. Its hashes equal NVIDIA Dynamo's, bit for bit.
package kv

import (
	"encoding/binary"
	"slices"
	"strconv"
	"unsafe"

	"github.com/zeebo/xxh3"
)

// A LocalHash names the contents of one block, whatever comes before it.
type LocalHash uint64

// A SequenceHash names a block together with every block before it.
type SequenceHash uint64

// An EngineHash is an engine's own name for a block. It is opaque, and means
// something only to the rank that published it.
type EngineHash uint64

// An ImageHash names an image or any other input that is not text.
type ImageHash uint64

const baseSeed = 1337

// A Hasher cuts tokens into blocks and hashes them. BlockSize must be positive.
type Hasher struct {
	// BlockSize is the number of tokens in a block.
	BlockSize int
	// Eagle makes each block cover the next block's first token too, as the
	// cache of an engine with EAGLE speculative decoding does.
	Eagle bool
	// Adapter is the name of the LoRA adapter, or empty for the base model.
	Adapter string
	// Salt is the request's cache salt, or empty.
	Salt string
}

// Blocks returns the number of whole blocks in a prompt of n tokens.
func (h Hasher) Blocks(n int) int {
	if h.Eagle {
		n = max(n-1, 0)
	}
	return n / h.BlockSize
}

// Append appends the hash of each whole block of tokens to dst.
func (h Hasher) Append(dst []LocalHash, tokens []uint32) []LocalHash {
	n := h.Blocks(len(tokens))
	seed, data := h.seed(), littleEndian(tokens)
	stride, window := 4*h.BlockSize, 4*h.window()
	dst = slices.Grow(dst, n)
	for i := range n {
		dst = append(dst, LocalHash(xxh3.HashSeed(data[i*stride:][:window], seed)))
	}
	return dst
}

// AppendSaltedOnce is Append with the salt in the first block alone.
//
// vLLM names the salt only in the event for a prompt's first block, so a reader
// of events cannot salt the later ones without remembering every salted chain.
// A prefix index needs no more: prompts that differ in their first block share
// nothing. To continue a prompt, call Append on a Hasher with no Salt.
func (h Hasher) AppendSaltedOnce(dst []LocalHash, tokens []uint32) []LocalHash {
	if h.Salt != "" && len(tokens) >= h.window() {
		dst = h.Append(dst, tokens[:h.window()])
		tokens, h.Salt = tokens[h.BlockSize:], ""
	}
	return h.Append(dst, tokens)
}

// Block returns the hash of one block that holds these tokens and parts of
// these images. The order of the images does not matter.
func (h Hasher) Block(tokens []uint32, images ...ImageHash) LocalHash {
	data := slices.Clip(littleEndian(tokens))
	for _, image := range slices.Sorted(slices.Values(images)) {
		data = binary.LittleEndian.AppendUint64(data, uint64(image))
	}
	return LocalHash(xxh3.HashSeed(data, h.seed()))
}

func (h Hasher) window() int {
	if h.Eagle {
		return h.BlockSize + 1
	}
	return h.BlockSize
}

func (h Hasher) seed() uint64 {
	seed := uint64(baseSeed)
	if h.Adapter != "" {
		seed += xxh3.HashStringSeed(h.Adapter, 0)
	}
	if h.Salt != "" {
		seed += xxh3.HashStringSeed(h.Salt, 1)
	}
	return seed
}

// AppendSequence appends the sequence hash of each block of a prompt to dst.
// The blocks start at the prompt's first.
func AppendSequence(dst []SequenceHash, blocks []LocalHash) []SequenceHash {
	var last SequenceHash
	for i, block := range blocks {
		if i == 0 {
			last = SequenceHash(block)
		} else {
			last = last.Next(block)
		}
		dst = append(dst, last)
	}
	return dst
}

// Next returns the sequence hash of the block that follows s.
func (s SequenceHash) Next(block LocalHash) SequenceHash {
	var pair [16]byte
	binary.LittleEndian.PutUint64(pair[:8], uint64(s))
	binary.LittleEndian.PutUint64(pair[8:], uint64(block))
	return SequenceHash(xxh3.HashSeed(pair[:], baseSeed))
}

// HashImage turns an engine's identifier for an image into a hash. A 256-bit
// hexadecimal digest gives its first 64 bits; anything else is hashed.
func HashImage(id string) ImageHash {
	if len(id) == 64 && !slices.ContainsFunc([]byte(id), notHex) {
		first, _ := strconv.ParseUint(id[:16], 16, 64) // Sixteen hexadecimal digits always parse.
		return ImageHash(first)
	}
	return ImageHash(xxh3.HashString(id))
}

func notHex(c byte) bool {
	lower := c | 0x20
	return (c < '0' || c > '9') && (lower < 'a' || lower > 'f')
}

var hostIsLittleEndian = binary.NativeEndian.Uint16([]byte{1, 0}) == 1

// littleEndian returns the bytes that are hashed for tokens. The result may
// share their memory.
func littleEndian(tokens []uint32) []byte {
	if hostIsLittleEndian {
		return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(tokens))), 4*len(tokens))
	}
	data := make([]byte, 0, 4*len(tokens))
	for _, token := range tokens {
		data = binary.LittleEndian.AppendUint32(data, token)
	}
	return data
}
