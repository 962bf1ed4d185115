// Package upstream sends HTTP/1.1 requests to one engine over kept connections.
//
// It does all I/O on the caller's goroutine. net/http's Transport runs two more
// goroutines for each connection and hands every request across them, which
// costs CPU on each request and memory on each open stream. The head of a reply is
// still parsed by net/http.
package upstream

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"sync"
	"sync/atomic"
	"time"

	"github.com/stoker-llm/stoker/internal/util/leanconn"
)

const (
	// maxIdleTime is below the 5 seconds after which vLLM closes an idle connection.
	maxIdleTime  = 4 * time.Second
	maxIdleConns = 256
	// crossingTime is how soon a close must follow a request to have crossed it on the wire.
	crossingTime = 50 * time.Millisecond
)

// After either of these errors, the engine has seen nothing of the request.
var (
	// ErrUnreachable marks a failure to connect.
	ErrUnreachable = errors.New("cannot connect")
	// ErrExhausted marks a lack of file descriptors, ports or memory on this machine.
	ErrExhausted = errors.New("cannot open a connection")
)

// ErrCrossed means that a living engine closed a kept connection as a request set out, which it may or may not have seen.
var ErrCrossed = errors.New("the connection closed as the request set out")

// A Pool holds the connections to one engine. It is safe for concurrent use.
type Pool struct {
	place atomic.Pointer[place]

	mu   sync.Mutex
	idle []*conn // Oldest first.
	busy map[*conn]struct{}
}

// A place is where an engine is reached.
type place struct {
	address, host, prefix string
	tls                   *tls.Config
	resolution
}

// NewPool returns a pool for the engine whose routes are under base. A nil
// secure means the system's certificate authorities.
func NewPool(base *url.URL, secure *tls.Config) *Pool {
	p := &Pool{busy: map[*conn]struct{}{}}
	p.Move(base, secure)
	return p
}

// Move sends later requests to another base. Those under way run on.
func (p *Pool) Move(base *url.URL, secure *tls.Config) {
	to := &place{host: base.Host, prefix: base.EscapedPath()}
	port := "80"
	if base.Scheme == "https" {
		port, to.tls = "443", cmp.Or(secure.Clone(), &tls.Config{})
		to.tls.ServerName = base.Hostname()
	}
	if base.Port() != "" {
		port = base.Port()
	}
	to.address = net.JoinHostPort(base.Hostname(), port)
	if literal, err := netip.ParseAddrPort(to.address); err == nil {
		to.found.Store(&finding{address: unmapped(literal)})
	}
	p.place.Store(to)
}

// A Request is what Do sends. Header holds finished lines, each ending in
// CRLF, and neither Host nor Content-Length.
type Request struct {
	Method, Target string
	Header, Body   []byte
	// These are for AbortMovable. Movable says that another engine could take the request over,
	// which is not done before StaysUntil.
	Rank       uint32
	Movable    bool
	StaysUntil time.Time
	// Once says that the engine must not get the request twice, so that Do returns ErrCrossed where it would send it again.
	Once bool
}

// A Reply is an engine's answer. The caller must close it.
type Reply struct {
	Status int
	Header http.Header
	// Length is the size of the body, or -1 when the engine did not say.
	Length int64
	// Unframed is set when only the closing of the connection ends the body, so
	// that a cut one looks whole.
	Unframed bool

	body     io.Reader
	chunks   chunked
	conn     *conn
	pool     *Pool
	detach   func() bool
	reusable bool
	drained  bool
}

// Do sends a request and waits for the head of the reply. The request's slices
// are free once it returns. When ctx ends the connection is closed, which makes
// an engine abort its work.
func (p *Pool) Do(ctx context.Context, req *Request) (*Reply, error) {
	var stale error
	if c := p.takeIdle(); c != nil {
		sent := time.Now()
		reply, err := p.exchange(ctx, c, req)
		// An engine may close an idle connection just as a request sets out.
		// Only then does the request go again, on a new one.
		if err == nil || c.heard || ctx.Err() != nil || errors.Is(err, net.ErrClosed) || time.Since(sent) > crossingTime {
			return reply, err
		}
		stale = err
	}
	c, err := p.dial(ctx)
	if err != nil {
		return nil, cmp.Or(stale, err) // The engine may have died of the request.
	}
	if stale != nil && req.Once {
		p.finish(c, true)
		return nil, ErrCrossed
	}
	return p.exchange(ctx, c, req)
}

func (p *Pool) exchange(ctx context.Context, c *conn, req *Request) (*Reply, error) {
	c.active.Store(true)
	c.cutFor.Store(nil)
	c.movable.Store(req.Movable)
	p.mu.Lock()
	c.rank, c.staysUntil = req.Rank, req.StaysUntil
	p.busy[c] = struct{}{}
	p.mu.Unlock()
	detach := context.AfterFunc(ctx, func() { c.Close() })
	// An engine that refuses a request may answer and hang up before it has
	// read the body, so a failed write is an error only if no reply follows.
	writeErr := c.send(req)
	resp, err := c.receive() //nolint:bodyclose // Reply.Close closes or keeps the connection.
	if err != nil {
		detach()
		p.finish(c, false)
		return nil, c.explain(errors.Join(writeErr, err))
	}
	r := &Reply{
		Status: resp.StatusCode, Header: resp.Header, Length: resp.ContentLength, Unframed: resp.ContentLength < 0 && resp.TransferEncoding == nil,
		body: resp.Body, conn: c, pool: p, detach: detach, reusable: writeErr == nil && !resp.Close,
	}
	if resp.TransferEncoding != nil && resp.Body != http.NoBody {
		r.chunks.source, r.body = c.reader, &r.chunks
	}
	return r, nil
}

// Read reads the body, and returns as soon as any of it has arrived.
func (r *Reply) Read(b []byte) (int, error) {
	n, err := r.body.Read(b)
	if n == 0 && errors.Is(err, leanconn.ErrNotReady) {
		return 0, err
	}
	r.drained = err == io.EOF
	r.conn.active.Store(true)
	if err == nil {
		return n, nil
	}
	return n, r.conn.explain(unquoted(err))
}

// Socket returns the connection beneath any TLS, for leanconn.Follow.
func (r *Reply) Socket() net.Conn { return r.conn.socket }

// SetMovable changes what the request said.
func (r *Reply) SetMovable(movable bool) { r.conn.movable.Store(movable) }

// Ready reports whether some of the body has already arrived.
func (r *Reply) Ready() bool { return r.conn.reader.Buffered() > 0 }

// SetDeadline makes reads fail after t, with os.ErrDeadlineExceeded.
func (r *Reply) SetDeadline(t time.Time) {
	_ = r.conn.SetReadDeadline(t) // It fails only when closed, and then so does Read.
}

// Close keeps the connection if the body was read to its end, and else hangs up.
func (r *Reply) Close() {
	r.pool.finish(r.conn, r.detach() && r.reusable && r.drained && r.conn.reader.Buffered() == 0)
}

// Reach reports whether a connection can be made now. It sends no request.
func (p *Pool) Reach(ctx context.Context) error {
	c, err := p.dial(ctx)
	if err == nil {
		c.Close()
	}
	return err
}

// AbortMovable fails a rank's movable requests with a CutError.
func (p *Pool) AbortMovable(rank uint32, reason string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for c := range p.busy {
		if c.rank == rank && c.movable.Load() && time.Until(c.staysUntil) <= 0 {
			c.cut(reason)
		}
	}
}

// AbortSilent fails, with a CutError, every request that has had nothing from the engine since the call before.
func (p *Pool) AbortSilent(reason string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for c := range p.busy {
		if !c.active.Swap(false) {
			c.cut(reason)
		}
	}
}

// Abort breaks off every request that is under way.
func (p *Pool) Abort() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for c := range p.busy {
		c.Close()
	}
}

// Prune closes the connections that have been idle too long to use.
func (p *Pool) Prune() { p.closeIdle(maxIdleTime) }

// Close closes every idle connection.
func (p *Pool) Close() { p.closeIdle(0) }

func (p *Pool) closeIdle(age time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for len(p.idle) > 0 && time.Since(p.idle[0].idleSince) >= age {
		p.idle[0].Close()
		p.idle[0], p.idle = nil, p.idle[1:]
	}
}

// takeIdle returns the newest idle connection that is still open, or nil.
func (p *Pool) takeIdle() *conn {
	for {
		c := p.pop()
		if c == nil || c.place == p.place.Load() && leanconn.Quiet(c.raw) {
			return c
		}
		c.Close()
	}
}

func (p *Pool) pop() *conn {
	p.mu.Lock()
	defer p.mu.Unlock()
	last := len(p.idle) - 1
	if last < 0 || time.Since(p.idle[last].idleSince) >= maxIdleTime {
		return nil
	}
	c := p.idle[last]
	p.idle[last], p.idle = nil, p.idle[:last]
	return c
}

// finish ends a connection's exchange, and keeps or closes it.
func (p *Pool) finish(c *conn, keep bool) {
	p.mu.Lock()
	delete(p.busy, c)
	if keep = keep && len(p.idle) < maxIdleConns && c.SetDeadline(time.Time{}) == nil; keep {
		c.idleSince = time.Now()
		p.idle = append(p.idle, c)
	}
	p.mu.Unlock()
	if !keep {
		c.Close()
	}
}
