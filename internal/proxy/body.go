package proxy

import (
	"errors"
	"io"
	"net/http"
	"os"
	"time"

	"github.com/stoker-llm/stoker/internal/access"
	"github.com/stoker-llm/stoker/internal/proxy/migrate"
)

const (
	// maxTrusted is how many bodies at once get memory set aside before they arrive. The rest get memory as
	// their bytes come, so that clients who promise much and send nothing hold little.
	maxTrusted = 64
	// smallBody is the length below which a body is always trusted.
	smallBody = 16 << 10
)

// A requestBody is what another worker would need to take a request over. It is held for as long as one might.
type requestBody struct {
	buffer *buffer // Nil once dropped.
	meter  meter
	// transcript is the reply so far, or nil unless the stream may be migrated.
	transcript *migrate.Stream
	// sampled says that the router may ask for usage that the client did not.
	sampled bool
	// verbatim says that it is a form or empty, and so has no fields for the router to set or take out.
	verbatim bool
}

// read takes in the body of a request whose class has this priority. A class below the usual may wait for
// hours, so it leaves half of the memory to others.
func (b *requestBody) read(p *Proxy, r *http.Request, priority int) (f *failure) {
	b.meter = meter{Reader: r.Body, proxy: p, limit: p.MaxBodyMemory}
	if priority < 0 {
		b.meter.limit = max(p.MaxBodyMemory/2, p.MaxBody)
	}
	b.buffer, f = p.readBody(r, &b.meter)
	return f
}

// drop gives up the body, and with it any later attempt.
func (b *requestBody) drop() {
	if b.buffer != nil {
		b.buffer.free()
	}
	if b.meter.proxy != nil {
		b.meter.release()
	}
	*b = requestBody{}
}

// sequence returns the number of a Responses stream's next event, or 0 if that is unknown.
func (b *requestBody) sequence() int {
	if b.transcript == nil {
		return 0
	}
	return b.transcript.Sequence()
}

// stitching reports whether the stream has moved, so that its events are rewritten.
func (b *requestBody) stitching() bool { return b.transcript != nil && b.transcript.Stitching() }

// textBytes grows whenever an attempt at a stream that may be migrated has got further than any before it.
func (b *requestBody) textBytes() int {
	if b.transcript == nil {
		return 0
	}
	return b.transcript.Reach()
}

var errBodyMemory = errors.New("too many request bodies are held")

// A meter counts a body's bytes, as they arrive, against the bound on all bodies.
type meter struct {
	io.Reader
	proxy *Proxy
	bytes int64
	limit int64 // On all bodies, with this one.
	// lobbied is how much of the lobby's memory it holds.
	lobbied int64
}

func (m *meter) Read(b []byte) (int, error) {
	n, err := m.Reader.Read(b)
	m.bytes += int64(n)
	if m.proxy.bodyBytes.Add(int64(n)) > m.limit && m.bytes <= m.proxy.MaxBody {
		return n, errBodyMemory
	}
	return n, err
}

func (m *meter) release() {
	m.proxy.bodyBytes.Add(-m.bytes)
	if m.lobbied > 0 {
		m.proxy.lobby.memory.Release(m.lobbied)
	}
}

// readBody reads a request's whole body through its meter. The caller frees it.
func (p *Proxy) readBody(r *http.Request, metered *meter) (*buffer, *failure) {
	if r.ContentLength > p.MaxBody {
		return nil, p.tooLarge()
	}
	length := r.ContentLength
	if length >= smallBody {
		if p.bodyBytes.Load()+length > metered.limit {
			return nil, tooManyBodies(metered.limit)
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
		return nil, tooManyBodies(metered.limit)
	case errors.Is(err, os.ErrDeadlineExceeded):
		return nil, fail(http.StatusRequestTimeout, "request_timeout", "the request body did not arrive within %v", access.RequestTimeout)
	}
	return nil, fail(http.StatusBadRequest, "invalid_body", "reading the request body: %v", err)
}

func tooManyBodies(limit int64) *failure {
	f := fail(http.StatusTooManyRequests, "router_full", "the router is at its limit of %d bytes of requests held at once (--max-body-memory)", limit)
	f.retryAfter = time.Second
	return f
}

func (p *Proxy) tooLarge() *failure {
	return fail(http.StatusRequestEntityTooLarge, "request_too_large", "the request body is over the limit of %d bytes (--max-body)", p.MaxBody)
}
