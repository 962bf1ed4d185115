package peer

import (
	"iter"
	"net"

	"github.com/zeebo/xxh3"

	"github.com/stoker-llm/stoker/internal/store"
)

const (
	// pieceBytes is part of the protocol: a block is hashed in pieces of this size, so
	// that each end can hash a piece while the processor's cache still has it.
	pieceBytes = 256 << 10
	// One system call moves about groupBytes, which fit that cache, or maxPieces, whose spans are within IOV_MAX.
	groupBytes, maxPieces = 512 << 10, 256
)

// A piece is part of a block, or all of a small one.
type piece struct {
	block       int
	bytes       []byte
	first, last bool
}

// groups yields the pieces of blocks, as many at a time as make one system call. It reuses the slice.
func groups(blocks [][]byte) iter.Seq[[]piece] {
	return func(yield func([]piece) bool) {
		var group []piece
		size := 0
		for i, block := range blocks {
			for start := 0; start < len(block); start += pieceBytes {
				end := min(start+pieceBytes, len(block))
				group, size = append(group, piece{i, block[start:end], start == 0, end == len(block)}), size+end-start
				if size < groupBytes && len(group) < maxPieces {
					continue
				}
				if !yield(group) {
					return
				}
				group, size = group[:0], 0
			}
		}
		if len(group) > 0 {
			yield(group)
		}
	}
}

// A stream is the blocks that answer one Read, each followed by a checksum of its space, its key and its bytes.
type stream struct {
	space store.Space
	keys  []store.Key
	sum   uint64 // Of the current block, so far.
	sums  [maxPieces][sumSize]byte
	spans [][]byte
}

// add takes a piece into the checksum.
func (s *stream) add(p piece) {
	var b [prefixSize]byte
	if p.first {
		s.sum = xxh3.Hash(append(appendSpace(b[:0], s.space), s.keys[p.block][:]...))
	}
	s.sum = xxh3.Hash(le.AppendUint64(le.AppendUint64(b[:0], s.sum), xxh3.Hash(p.bytes)))
}

// layOut returns where the bytes of a group lie, in their order on the wire.
func (s *stream) layOut(group []piece) [][]byte {
	s.spans = s.spans[:0]
	for i, p := range group {
		s.spans = append(s.spans, p.bytes)
		if p.last {
			s.spans = append(s.spans, s.sums[i][:])
		}
	}
	return s.spans
}

// sendBlocks writes a header and then the blocks, straight from where they lie.
func (c *conn) sendBlocks(header []byte, space store.Space, keys []store.Key, blocks [][]byte) error {
	if _, err := c.Write(header); err != nil {
		return err
	}
	s := &stream{space: space, keys: keys}
	for group := range groups(blocks) {
		for i, p := range group {
			s.add(p)
			le.PutUint64(s.sums[i][:], s.sum)
		}
		spans := net.Buffers(s.layOut(group))
		if _, err := spans.WriteTo(c.Conn); err != nil {
			return err
		}
	}
	return nil
}

// receiveBlocks reads straight into buffers. It returns how many of the first are sound, and how many bytes came.
func (c *conn) receiveBlocks(space store.Space, keys []store.Key, buffers [][]byte) (good, bytes int, err error) {
	s := &stream{space: space, keys: keys}
	for group := range groups(buffers) {
		n, err := c.fill(s.layOut(group))
		bytes += n
		for i, p := range group {
			if n -= len(p.bytes) + sumSize*int(bit(p.last)); n < 0 {
				return good, bytes, err
			}
			if s.add(p); !p.last {
				continue
			}
			if s.sum != le.Uint64(s.sums[i][:]) {
				return good, bytes, errDamaged
			}
			good++
		}
	}
	return good, bytes, nil
}
