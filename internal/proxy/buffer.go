package proxy

import (
	"errors"
	"io"
	"math/bits"
	"sync"

	"github.com/stoker-llm/stoker/internal/prompt"
)

const (
	minBufferBits = 11 // 2 KiB
	maxBufferBits = 23 // 8 MiB. Larger buffers are not kept.
	// trustedLength is the most that is set aside for a body before it arrives.
	trustedLength = 1 << 20
)

// A buffer is pooled by size, so that a small request never holds a large one's memory.
type buffer struct{ data []byte }

var buffers [maxBufferBits + 1]sync.Pool

func newBuffer(capacity int) *buffer {
	class := max(bits.Len(uint(max(capacity, 1)-1)), minBufferBits)
	if class > maxBufferBits {
		return &buffer{make([]byte, 0, capacity)}
	}
	if b, ok := buffers[class].Get().(*buffer); ok {
		return b
	}
	return &buffer{make([]byte, 0, 1<<class)}
}

func (b *buffer) free() {
	if class := bits.Len(uint(cap(b.data) - 1)); class <= maxBufferBits {
		b.data = b.data[:0]
		buffers[class].Put(b)
	}
}

// resize moves the contents to memory of about this capacity.
func (b *buffer) resize(capacity int) {
	other := newBuffer(capacity)
	b.data, other.data = append(other.data, b.data...), b.data
	other.free()
}

// fill reads once, after making room if there is none.
func (b *buffer) fill(r io.Reader) error {
	if len(b.data) == cap(b.data) {
		b.resize(2 * len(b.data))
	}
	n, err := r.Read(b.data[len(b.data):cap(b.data)])
	b.data = b.data[:len(b.data)+n]
	return err
}

// readUpTo reads until r ends, which gives io.EOF, or the buffer holds more
// than limit bytes, which gives nil. The length is what r is said to hold, or -1.
func readUpTo(r io.Reader, length, limit int64) (*buffer, error) {
	b := newBuffer(int(min(length+1, trustedLength)))
	for int64(len(b.data)) <= limit {
		if len(b.data) == cap(b.data) && length >= int64(len(b.data)) {
			b.resize(int(min(length+1, 8*int64(len(b.data)))))
		}
		if err := b.fill(r); err != nil && (!errors.Is(err, io.EOF) || int64(len(b.data)) <= limit) {
			return b, err
		}
	}
	return b, nil
}

// edited returns a request's body with these fields set.
func edited(parsed *prompt.Request, fields ...prompt.Field) *buffer {
	size := parsed.Size()
	for _, field := range fields {
		size += len(field.Name) + len(field.Value) + len(`,"":`)
	}
	b := newBuffer(size)
	b.data = parsed.AppendWith(b.data, fields...)
	return b
}
