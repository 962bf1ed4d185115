package proxy

import (
	"errors"
	"io"
	"math/bits"
	"net/http"
	"os"
	"sync"
	"time"

	"github.com/stoker-llm/stoker/internal/access"
)

const (
	minBufferBits = 11 // 2 KiB
	maxBufferBits = 23 // 8 MiB. Larger buffers are not kept.
	// trustedLength is the most that is set aside for a body before it arrives.
	trustedLength = 1 << 20
	// maxTrusted is how many bodies at once get that trust. The rest get memory as
	// their bytes come, so that clients who promise much and send nothing hold little.
	maxTrusted = 64
	// smallBody is the length below which a body is always trusted.
	smallBody = 16 << 10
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

var errBodyMemory = errors.New("too many request bodies are held")

// A meter counts a body's bytes, as they arrive, against the bound on all bodies.
type meter struct {
	io.Reader
	proxy *Proxy
	bytes int64
}

func (m *meter) Read(b []byte) (int, error) {
	n, err := m.Reader.Read(b)
	m.bytes += int64(n)
	if m.proxy.bodyBytes.Add(int64(n)) > m.proxy.MaxBodyMemory && m.bytes <= m.proxy.MaxBody {
		return n, errBodyMemory
	}
	return n, err
}

func (m *meter) release() { m.proxy.bodyBytes.Add(-m.bytes) }

// readBody reads a request's whole body through its meter. The caller frees it.
func (p *Proxy) readBody(r *http.Request, metered *meter) (*buffer, *failure) {
	if r.ContentLength > p.MaxBody {
		return nil, p.tooLarge()
	}
	length := r.ContentLength
	if length >= smallBody {
		if p.bodyBytes.Load()+length > p.MaxBodyMemory {
			return nil, p.tooManyBodies()
		}
		defer p.awaited.Add(-1)
		if p.awaited.Add(1) > maxTrusted {
			length = -1
		}
	}
	body, err := readUpTo(metered, length, p.MaxBody)
	if errors.Is(err, io.EOF) {
		return body, nil
	}
	body.free()
	switch {
	case err == nil:
		return nil, p.tooLarge()
	case errors.Is(err, errBodyMemory):
		return nil, p.tooManyBodies()
	case errors.Is(err, os.ErrDeadlineExceeded):
		return nil, fail(http.StatusRequestTimeout, "request_timeout", "the request body did not arrive within %v", access.RequestTimeout)
	}
	return nil, fail(http.StatusBadRequest, "invalid_body", "reading the request body: %v", err)
}

func (p *Proxy) tooManyBodies() *failure {
	f := fail(http.StatusTooManyRequests, "router_full", "the router is at its limit of %d bytes of requests held at once (--max-body-memory)", p.MaxBodyMemory)
	f.retryAfter = time.Second
	return f
}

func (p *Proxy) tooLarge() *failure {
	return fail(http.StatusRequestEntityTooLarge, "request_too_large", "the request body is over the limit of %d bytes (--max-body)", p.MaxBody)
}
