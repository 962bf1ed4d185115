package access

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"sync"
	"sync/atomic"
	"time"
)

// A listener gives each connection a slot: one of open, or else of surplus.
type listener struct {
	net.Listener
	tls           *tls.Config
	headerTimeout time.Duration
	open, surplus chan struct{}
	closed        chan struct{}
	closing       sync.Once
}

func (l *listener) Accept() (net.Conn, error) {
	socket, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	c := &conn{Conn: socket, socket: socket, listener: l, slot: l.open}
	select {
	case l.open <- struct{}{}:
	default:
		select {
		case l.open <- struct{}{}:
		case l.surplus <- struct{}{}:
			c.slot = l.surplus
			time.AfterFunc(surplusLife, func() { socket.Close() })
		case <-l.closed:
			socket.Close()
			return nil, net.ErrClosed
		}
	}
	if l.tls == nil {
		return c, nil
	}
	secure := tls.Server(socket, l.tls)
	c.Conn = secure
	return secureConn{c, secure}, nil
}

func (l *listener) Close() error {
	l.closing.Do(func() { close(l.closed) })
	return l.Listener.Close()
}

// A conn puts words to the two refusals that net/http makes before any handler
// runs: it hangs up in silence on a slow head, and gives a large one a 431 that names no limit.
type conn struct {
	net.Conn
	socket   net.Conn // Beneath any TLS.
	listener *listener
	slot     chan struct{}
	unread   atomic.Bool // The last request was answered before the end of its body.

	// Only the connection's own goroutine changes these, and never while another reads or writes.
	inHead    bool // No request is being served.
	headBytes int
	refused   bool
	body      watchedBody
}

// An accepted is a conn or a secureConn.
type accepted interface{ base() *conn }

func (c *conn) base() *conn { return c }

func (c *conn) enter(state http.ConnState) {
	if state == http.StateClosed || state == http.StateHijacked {
		<-c.slot
		return
	}
	c.unread.Store(false)
	c.inHead, c.headBytes = state != http.StateActive, 0
}

func (c *conn) Read(b []byte) (int, error) {
	n, err := c.Conn.Read(b)
	if c.inHead {
		// An idle connection ends in silence, even if a stray line break followed its last request.
		c.headBytes += n
		if err != nil && c.headBytes > len("\r\n") && !c.refused && errors.Is(err, os.ErrDeadlineExceeded) {
			c.refused = true
			_ = c.SetWriteDeadline(time.Now().Add(time.Second)) // If it fails, so does the write.
			_ = refusal{http.StatusRequestTimeout, fmt.Sprintf("the request's headers did not arrive within %v", c.listener.headerTimeout)}.send(c.Conn)
		}
	}
	return n, err
}

// bare431 is net/http's whole reply to a head that is too large.
const bare431 = "HTTP/1.1 431 Request Header Fields Too Large\r\nContent-Type: text/plain; charset=utf-8\r\nConnection: close\r\n\r\n431 Request Header Fields Too Large"

func (c *conn) Write(b []byte) (int, error) {
	switch {
	case c.refused:
		return 0, net.ErrClosed
	case string(b) == bare431:
		message := fmt.Sprintf("the request's headers are over the limit of %d bytes or %d lines", maxHeaderBytes, maxHeaderLines)
		return len(b), refusal{http.StatusRequestHeaderFieldsTooLarge, message}.send(c.Conn)
	}
	return c.Conn.Write(b)
}

// A secureConn has the methods by which net/http knows TLS.
type secureConn struct {
	*conn
	secure *tls.Conn
}

func (c secureConn) HandshakeContext(ctx context.Context) error {
	return c.secure.HandshakeContext(ctx)
}
func (c secureConn) ConnectionState() tls.ConnectionState { return c.secure.ConnectionState() }
