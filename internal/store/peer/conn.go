package peer

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// A conn is a connection whose other end has proved itself. It carries the dialler's requests, which are answered in order.
type conn struct {
	// Conn is socket, or TLS over it.
	net.Conn
	socket net.Conn
	// raw is nil with TLS.
	raw syscall.RawConn
	// id is that of the store at the other end.
	id string
	// patience is how long that store may send nothing, or take nothing.
	patience time.Duration
}

// Close does not wait to tell the other end, as TLS would.
func (c *conn) Close() error { return c.socket.Close() }

// bind closes the connection when ctx ends. Unbind reports whether it is still open.
func (c *conn) bind(ctx context.Context) (unbind func() bool) {
	return context.AfterFunc(ctx, func() { c.Close() })
}

func (c *conn) send(k kind, body []byte) error {
	_ = c.SetWriteDeadline(time.Now().Add(c.patience)) // It fails only on a closed socket, as the write then will.
	_, err := c.Write(encodeFrame(k, body))
	return err
}

// receive reads the reply to a request of a kind, which may take so long to begin.
func (c *conn) receive(k kind, limit int, wait time.Duration) ([]byte, error) {
	got, body, err := readFrame(&patientReader{c, wait}, limit)
	if err == nil && got != k {
		err = fmt.Errorf("%w: a reply of type %d came for a request of type %d", errMalformed, got, k)
	}
	return body, err
}

func (c *conn) call(k kind, body []byte, limit int) ([]byte, error) {
	if err := c.send(k, body); err != nil {
		return nil, err
	}
	return c.receive(k, limit, c.patience)
}

// A patientReader fails when nothing has come for a while.
type patientReader struct {
	conn *conn
	wait time.Duration
}

func (r *patientReader) Read(p []byte) (int, error) {
	_ = r.conn.SetReadDeadline(time.Now().Add(r.wait))
	r.wait = r.conn.patience
	return r.conn.Read(p)
}

// fill reads into all of the spans, with as few system calls as it can. It returns how many bytes came, and changes spans.
func (c *conn) fill(spans [][]byte) (total int, err error) {
	for len(spans) > 0 && err == nil {
		var n int
		_ = c.SetReadDeadline(time.Now().Add(c.patience))
		n, err = c.readv(spans)
		for total += n; len(spans) > 0 && n >= len(spans[0]); spans = spans[1:] {
			n -= len(spans[0])
		}
		if len(spans) > 0 {
			spans[0] = spans[0][n:]
		}
	}
	if len(spans) == 0 {
		err = nil
	}
	return total, err
}

func (c *conn) readv(spans [][]byte) (n int, err error) {
	if c.raw == nil {
		return c.Read(spans[0])
	}
	read := func(fd uintptr) bool {
		for err = unix.EINTR; errors.Is(err, unix.EINTR); {
			n, err = unix.Readv(int(fd), spans)
		}
		return !errors.Is(err, unix.EAGAIN)
	}
	// To be woken once for all of the spans, and not for each packet, saves about a tenth of a fetch's CPU time.
	raised := false
	waited := c.raw.Read(func(fd uintptr) bool {
		if read(fd) {
			return true
		}
		size := 0
		for _, span := range spans {
			size += len(span)
		}
		raised = true
		wakeAt(fd, min(size, groupBytes))
		return false
	})
	if raised {
		_ = c.raw.Control(func(fd uintptr) { // It fails only on a closed socket.
			wakeAt(fd, 1)
			if errors.Is(waited, os.ErrDeadlineExceeded) && read(fd) {
				waited = nil // The peer is slow, but not silent.
			}
		})
	}
	switch {
	case waited != nil:
		return 0, waited
	case err != nil:
		return 0, os.NewSyscallError("readv", err)
	case n == 0:
		return 0, io.ErrUnexpectedEOF
	}
	return n, nil
}

// wakeAt keeps a socket from being readable until it has so many bytes. If that fails, its reader only wakes more often.
func wakeAt(fd uintptr, bytes int) {
	_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVLOWAT, bytes)
}

// explain words a connection's failure for an operator, with no port that changes at each try.
func explain(err error) string {
	if op, ok := errors.AsType[*net.OpError](err); ok {
		err = op.Err
	}
	switch {
	case errors.Is(err, os.ErrDeadlineExceeded) || errors.Is(err, context.DeadlineExceeded):
		return "it does not answer"
	case errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE):
		return "it closed the connection"
	case errors.Is(err, syscall.ECONNREFUSED):
		return "nothing listens at its address"
	}
	return printable(err.Error())
}
