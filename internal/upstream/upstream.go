// Package upstream sends HTTP/1.1 requests to one engine over kept connections.
//
// It does all I/O on the caller's goroutine. net/http's Transport runs two more
// goroutines for each connection and hands every request across them, which
// costs CPU on each request and memory on each open stream. The reply is still
// parsed by net/http.
package upstream

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"sync"
	"time"

	"github.com/stoker-llm/stoker/internal/leanconn"
)

const (
	dialTimeout = 5 * time.Second
	// maxIdleTime is below the 5 seconds after which vLLM closes an idle connection.
	maxIdleTime  = 4 * time.Second
	maxIdleConns = 256
	maxHeadBytes = 1 << 20
	// maxCopiedBody is the largest body that is joined to the head for one plain write.
	maxCopiedBody = 1 << 10
)

// ErrUnreachable marks a failure to connect: the engine has seen nothing of the request.
var ErrUnreachable = errors.New("cannot connect")

// A Pool holds the connections to one engine. It is safe for concurrent use.
type Pool struct {
	address, host, prefix string
	tls                   *tls.Config

	mu   sync.Mutex
	idle []*conn // Oldest first.
}

// NewPool returns a pool for the engine whose routes are under base.
func NewPool(base *url.URL) *Pool {
	p := &Pool{host: base.Host, prefix: base.EscapedPath()}
	port := "80"
	if base.Scheme == "https" {
		port, p.tls = "443", &tls.Config{ServerName: base.Hostname()}
	}
	if base.Port() != "" {
		port = base.Port()
	}
	p.address = net.JoinHostPort(base.Hostname(), port)
	return p
}

// A Request is what Do sends. Header holds finished lines, each ending in
// CRLF, and neither Host nor Content-Length.
type Request struct {
	Method, Target string
	Header, Body   []byte
}

// A Reply is an engine's answer. The caller must close it.
type Reply struct {
	Status int
	Header http.Header
	// Length is the size of the body, or -1 when the engine did not say.
	Length int64

	body     io.Reader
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
	if c := p.takeIdle(); c != nil {
		reply, err := p.exchange(ctx, c, req)
		// An engine may close an idle connection at any moment. If it said
		// nothing, the request goes again on a new one.
		if err == nil || c.heard || ctx.Err() != nil {
			return reply, err
		}
	}
	c, err := p.dial(ctx)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrUnreachable, err)
	}
	return p.exchange(ctx, c, req)
}

func (p *Pool) exchange(ctx context.Context, c *conn, req *Request) (*Reply, error) {
	detach := context.AfterFunc(ctx, func() { c.Close() })
	// An engine that refuses a request may answer and hang up before it has
	// read the body, so a failed write is an error only if no reply follows.
	writeErr := c.send(p, req)
	resp, err := c.receive() //nolint:bodyclose // Reply.Close closes or keeps the connection.
	if err != nil {
		detach()
		c.Close()
		return nil, errors.Join(writeErr, err)
	}
	return &Reply{
		Status: resp.StatusCode, Header: resp.Header, Length: resp.ContentLength,
		body: resp.Body, conn: c, pool: p, detach: detach, reusable: writeErr == nil && !resp.Close,
	}, nil
}

// Read reads the body, and returns as soon as any of it has arrived.
func (r *Reply) Read(b []byte) (int, error) {
	n, err := r.body.Read(b)
	r.drained = err == io.EOF
	return n, err
}

// Ready reports whether some of the body has already arrived.
func (r *Reply) Ready() bool { return r.conn.reader.Buffered() > 0 }

// SetDeadline makes reads fail after t, with os.ErrDeadlineExceeded.
func (r *Reply) SetDeadline(t time.Time) {
	_ = r.conn.SetReadDeadline(t) // It fails only when closed, and then so does Read.
}

// Close keeps the connection if the body was read to its end, and else hangs up.
func (r *Reply) Close() {
	if r.detach() && r.reusable && r.drained && r.conn.reader.Buffered() == 0 {
		r.SetDeadline(time.Time{})
		r.pool.putIdle(r.conn)
		return
	}
	r.conn.Close()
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

func (p *Pool) takeIdle() *conn {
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

func (p *Pool) putIdle(c *conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.idle) == maxIdleConns {
		c.Close()
		return
	}
	c.idleSince = time.Now()
	p.idle = append(p.idle, c)
}

func (p *Pool) dial(ctx context.Context) (*conn, error) {
	dialer := &net.Dialer{Timeout: dialTimeout}
	dial := dialer.DialContext
	if p.tls != nil {
		dial = (&tls.Dialer{NetDialer: dialer, Config: p.tls}).DialContext
	}
	socket, err := dial(ctx, "tcp", p.address)
	if err != nil {
		return nil, err
	}
	socket = leanconn.Wrap(socket)
	c := &conn{Conn: socket, limit: io.LimitedReader{R: socket}}
	c.reader = bufio.NewReaderSize(&c.limit, 2048)
	return c, nil
}

type conn struct {
	net.Conn
	limit     io.LimitedReader // Bounds the head of a reply.
	reader    *bufio.Reader
	head      []byte
	heard     bool // The engine has sent something since the last request.
	idleSince time.Time
}

func (c *conn) send(p *Pool, req *Request) error {
	c.head = c.head[:0]
	for _, part := range []string{req.Method, " ", p.prefix, req.Target, " HTTP/1.1\r\nHost: ", p.host, "\r\nContent-Length: "} {
		c.head = append(c.head, part...)
	}
	c.head = append(strconv.AppendInt(c.head, int64(len(req.Body)), 10), "\r\n"...)
	c.head = append(append(c.head, req.Header...), "\r\n"...)
	if len(req.Body) <= maxCopiedBody {
		c.head = append(c.head, req.Body...)
		_, err := c.Write(c.head)
		return err
	}
	_, err := (&net.Buffers{c.head, req.Body}).WriteTo(c.Conn)
	return err
}

func (c *conn) receive() (*http.Response, error) {
	c.limit.N = maxHeadBytes
	for {
		resp, err := http.ReadResponse(c.reader, nil)
		c.heard = c.limit.N < maxHeadBytes
		if err != nil {
			return nil, fmt.Errorf("reading the reply: %w", err)
		}
		if resp.StatusCode >= http.StatusOK { // Interim replies have no body.
			c.limit.N = 1<<63 - 1
			return resp, nil
		}
	}
}
