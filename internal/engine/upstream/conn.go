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
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/stoker-llm/stoker/internal/util/leanconn"
)

const (
	dialTimeout = 5 * time.Second
	// maxHeadBytes bounds the head of an engine's reply. A larger one fails the attempt.
	maxHeadBytes = 1 << 20
)

type conn struct {
	net.Conn
	place     *place
	socket    net.Conn // Beneath any TLS.
	raw       syscall.RawConn
	limit     io.LimitedReader // Bounds the head of a reply.
	reader    *bufio.Reader
	heard     bool        // The engine has sent something since the last request.
	active    atomic.Bool // It has carried a request, or some of a reply, since AbortSilent last looked.
	idleSince time.Time

	// These are of the present request.
	rank       uint32
	staysUntil time.Time
	movable    atomic.Bool
	cutFor     atomic.Pointer[CutError]
}

func (p *Pool) dial(ctx context.Context) (*conn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	to := p.place.Load()
	tcp, err := new(net.Dialer).DialContext(ctx, "tcp", to.address)
	if err != nil {
		return nil, dialError(err)
	}
	socket := leanconn.Wrap(tcp)
	c := &conn{Conn: socket, socket: socket, place: to}
	c.raw, err = tcp.(*net.TCPConn).SyscallConn()
	if err == nil && to.tls != nil {
		secure := tls.Client(c.Conn, to.tls)
		c.Conn, err = secure, secure.HandshakeContext(ctx)
	}
	if err != nil {
		tcp.Close()
		return nil, dialError(err)
	}
	c.limit.R, c.reader = c.Conn, bufio.NewReaderSize(&c.limit, 2048)
	return c, nil
}

func dialError(err error) error {
	for _, ours := range []syscall.Errno{syscall.EMFILE, syscall.ENFILE, syscall.EADDRNOTAVAIL, syscall.ENOBUFS, syscall.ENOMEM} {
		if errors.Is(err, ours) {
			return fmt.Errorf("%w: %w", ErrExhausted, err)
		}
	}
	return fmt.Errorf("%w: %w", ErrUnreachable, err)
}

// A CutError is that of a request which the router gave up waiting for. It counts as os.ErrDeadlineExceeded.
type CutError struct {
	// Reason goes on from the worker's name, as in "has closed its port".
	Reason string
}

func (e *CutError) Error() string { return "the engine " + e.Reason }
func (e *CutError) Unwrap() error { return os.ErrDeadlineExceeded }

func (c *conn) cut(reason string) {
	c.cutFor.Store(&CutError{reason})
	_ = c.SetDeadline(time.Now()) // It fails only when closed.
}

// explain replaces the error that a cut has caused.
func (c *conn) explain(err error) error {
	if cut := c.cutFor.Load(); cut != nil && errors.Is(err, os.ErrDeadlineExceeded) {
		return cut
	}
	return err
}

var messages = sync.Pool{New: func() any { return new([]byte) }}

func (c *conn) send(req *Request) (err error) {
	pooled := messages.Get().(*[]byte)
	defer messages.Put(pooled)
	m := (*pooled)[:0]
	for _, part := range []string{req.Method, " ", c.place.prefix, req.Target, " HTTP/1.1\r\nHost: ", c.place.host, "\r\nContent-Length: "} {
		m = append(m, part...)
	}
	m = append(strconv.AppendInt(m, int64(len(req.Body)), 10), "\r\n"...)
	m = append(append(m, req.Header...), "\r\n"...)
	if len(m)+len(req.Body) <= leanconn.MaxLean { // The copy costs less than a call that is announced.
		m = append(m, req.Body...)
		_, err = c.Write(m)
	} else {
		_, err = (&net.Buffers{m, req.Body}).WriteTo(c.Conn)
	}
	*pooled = m
	return err
}

func (c *conn) receive() (*http.Response, error) {
	c.limit.N = maxHeadBytes
	for {
		resp, err := http.ReadResponse(c.reader, nil)
		c.heard = c.limit.N < maxHeadBytes
		if err != nil && c.limit.N == 0 {
			return nil, fmt.Errorf("the head of the reply is over the limit of %d bytes", maxHeadBytes)
		} else if err != nil {
			return nil, fmt.Errorf("reading the reply: %w", unquoted(err))
		}
		if resp.StatusCode >= http.StatusOK { // Interim replies have no body.
			c.limit.N = 1<<63 - 1
			return resp, nil
		}
	}
}

var errMalformed = errors.New("it is not valid HTTP")

// unquoted keeps an error of the connection, and replaces one of net/http's
// parser. Those quote the engine's bytes, which may hold a prompt or a key.
func unquoted(err error) error {
	if err == nil || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return err
	}
	if _, ok := errors.AsType[net.Error](err); ok {
		return err
	}
	return errMalformed
}
