package object

import (
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"math/bits"

	"github.com/zeebo/xxh3"

	"github.com/stoker-llm/stoker/internal/store"
	"github.com/stoker-llm/stoker/kv"
)

// docs/internals/s3-format.md describes these names and bytes, and changes with them.
const (
	magic   = "STOKERS3"
	version = 1

	headerSize = 40
	entrySize  = 40
	sumSize    = 8

	// A whole object has the most blocks that fit in these bounds, as a power of two, and at least one.
	objectBytes  = 8 << 20
	objectBlocks = 64
)

var le = binary.LittleEndian

var (
	errDamaged = errors.New("the object is damaged")
	errVersion = errors.New("the object has another version of the format")
)

// folderOf returns what the names of a space's objects start with.
func folderOf(space store.Space) string {
	return fmt.Sprintf("v%d/%016x-%d/", version, space.Namespace, space.BlockBytes)
}

func nameOf(space store.Space, last store.Key) string {
	return folderOf(space) + hex.EncodeToString(last[:])
}

// A span is the blocks of a prompt that one object holds, by their numbers from 0.
type span struct{ first, end int }

func (s span) blocks() int { return s.end - s.first }

func wholeObject(space store.Space) int {
	return 1 << (bits.Len32(min(max(objectBytes/space.BlockBytes, 1), objectBlocks)) - 1)
}

// cut returns the objects of a prefix: whole ones, and then its tail in falling powers of two. So where an
// object ends decides where it starts, and a prompt that leaves a prefix near its end still finds most of it.
func cut(space store.Space, blocks int) (spans []span) {
	for at, size := 0, wholeObject(space); size > 0; size /= 2 {
		for ; at+size <= blocks; at += size {
			spans = append(spans, span{at, at + size})
		}
	}
	return spans
}

// cover returns the objects that go on from a prompt's stored blocks, as far as they exist.
func cover(space store.Space, keys []store.Key, stored int, exists func(last store.Key) bool) (spans []span) {
	for at, size := 0, wholeObject(space); size > 0; size /= 2 {
		for ; at+size <= len(keys); at += size {
			if at+size <= stored {
				continue
			}
			if !exists(keys[at+size-1]) {
				break
			}
			spans = append(spans, span{at, at + size})
		}
	}
	return spans
}

func tableEnd(blocks int) int { return headerSize + blocks*entrySize + sumSize }

func objectSize(space store.Space, blocks int) int64 {
	return int64(tableEnd(blocks)) + int64(blocks)*int64(space.BlockBytes)
}

func seal(b []byte) []byte { return le.AppendUint64(b, xxh3.Hash(b)) }

func sealed(b []byte) bool { return le.Uint64(b[len(b)-sumSize:]) == xxh3.Hash(b[:len(b)-sumSize]) }

func appendHeader(b []byte, space store.Space, s span) []byte {
	b = le.AppendUint32(le.AppendUint32(append(b, magic...), version), uint32(s.blocks()))
	return seal(le.AppendUint32(le.AppendUint32(le.AppendUint64(b, space.Namespace), space.BlockBytes), uint32(s.first)))
}

// encode returns the object of a span, whose blocks have these entries and bytes.
func encode(space store.Space, s span, entries []store.Entry, blocks [][]byte) []byte {
	b := appendHeader(make([]byte, 0, objectSize(space, s.blocks())), space, s)
	for i, e := range entries {
		b = le.AppendUint64(le.AppendUint64(append(b, e.Key[:]...), uint64(e.Local)), uint64(e.Sequence))
		b = le.AppendUint64(b, xxh3.Hash(blocks[i]))
	}
	b = seal(b)
	for _, block := range blocks {
		b = append(b, block...)
	}
	return b
}

// A decoder reads an object's blocks in order. Its errors are errDamaged, errVersion or the reader's.
type decoder struct {
	r     io.Reader
	space store.Space
	table []byte
	at    int // The number of the next block.
}

// decode reads up to the first block, and checks that the object is that of a span of a prompt. Size is -1 if unknown.
func decode(r io.Reader, size int64, space store.Space, s span, keys []store.Key) (*decoder, error) {
	if size >= 0 && size < headerSize {
		return nil, fmt.Errorf("%w: it has only %d bytes", errDamaged, size)
	}
	b := make([]byte, tableEnd(s.blocks()))
	if _, err := io.ReadFull(r, b[:headerSize]); err != nil {
		return nil, err
	}
	switch header := b[:headerSize]; {
	case string(header[:len(magic)]) != magic || !sealed(header):
		return nil, fmt.Errorf("%w: its header has a wrong checksum", errDamaged)
	case le.Uint32(header[8:]) != version:
		return nil, fmt.Errorf("%w: %d, where this program knows only %d", errVersion, le.Uint32(header[8:]), version)
	case string(header) != string(appendHeader(nil, space, s)):
		return nil, fmt.Errorf("%w: its header is another object's", errDamaged)
	case size >= 0 && size != objectSize(space, s.blocks()):
		return nil, fmt.Errorf("%w: it has %d bytes, and should have %d", errDamaged, size, objectSize(space, s.blocks()))
	}
	if _, err := io.ReadFull(r, b[headerSize:]); err != nil {
		return nil, err
	}
	if !sealed(b) {
		return nil, fmt.Errorf("%w: its table has a wrong checksum", errDamaged)
	}
	for i, key := range keys[s.first:s.end] {
		if store.Key(b[headerSize+i*entrySize:]) != key {
			return nil, fmt.Errorf("%w: it holds other blocks", errDamaged)
		}
	}
	return &decoder{r, space, b[headerSize:], s.first}, nil
}

// read fills a buffer with a block of the span, and passes over any before it. After an error the buffer's contents mean nothing.
func (d *decoder) read(number int, buffer []byte) (store.Entry, error) {
	skipped := number - d.at
	if _, err := io.CopyN(io.Discard, d.r, int64(skipped)*int64(d.space.BlockBytes)); err != nil {
		return store.Entry{}, err
	}
	e := d.table[skipped*entrySize:]
	d.table, d.at = e[entrySize:], number+1
	if _, err := io.ReadFull(d.r, buffer); err != nil {
		return store.Entry{}, err
	}
	if xxh3.Hash(buffer) != le.Uint64(e[32:]) {
		return store.Entry{}, fmt.Errorf("%w: block %d has a wrong checksum", errDamaged, number)
	}
	return store.Entry{Block: store.Block{Key: store.Key(e), Local: kv.LocalHash(le.Uint64(e[16:])), Sequence: kv.SequenceHash(le.Uint64(e[24:]))}}, nil
}
