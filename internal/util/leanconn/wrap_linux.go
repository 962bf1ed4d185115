package leanconn

import (
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Wrap returns a connection that behaves as c does. Only a *net.TCPConn gains.
func Wrap(c net.Conn) net.Conn {
	tcp, ok := c.(*net.TCPConn)
	if !ok {
		return c
	}
	raw, err := tcp.SyscallConn()
	if err != nil {
		return c
	}
	// These calls skip the checks that read and write make of a file.
	lean := &conn{TCPConn: tcp, raw: raw, reading: call{number: unix.SYS_RECVFROM}, writing: call{number: unix.SYS_SENDTO}}
	lean.reading.attempt, lean.writing.attempt = lean.reading.try, lean.writing.try
	return lean
}

type conn struct {
	*net.TCPConn
	raw              syscall.RawConn
	reading, writing call
	// backlog is what a write has left over during Follow. The lock of writing guards it.
	backlog []byte

	// The runtime tells of a close or a deadline only those who wait in a read, so these tell the follower.
	mu           sync.Mutex
	readDeadline time.Time
	watcher      atomic.Pointer[follower]
}

// A call holds the arguments and results of one direction, so that none is allocated.
type call struct {
	sync.Mutex
	// follower, unless nil, forbids waiting.
	follower *follower
	number   uintptr
	attempt  func(fd uintptr) bool
	data     []byte
	done     int
	errno    syscall.Errno
}

// try reports false when it must wait for the socket to be ready for the rest.
func (c *call) try(fd uintptr) bool {
	for {
		rest := c.data[c.done:]
		n, _, errno := syscall.RawSyscall6(c.number, fd, uintptr(unsafe.Pointer(&rest[0])), uintptr(min(len(rest), MaxLean)), unix.MSG_NOSIGNAL, 0, 0)
		switch {
		case errno == 0:
			c.done += int(n)
			if c.number == unix.SYS_RECVFROM || c.done == len(c.data) {
				return true
			}
		case errno == syscall.EINTR:
		case errno == syscall.EAGAIN && c.follower == nil:
			return false
		default:
			c.errno = errno
			return true
		}
	}
}

// run returns ErrNotReady where it may not wait.
func (c *conn) run(k *call, op string, data []byte) (n int, err error) {
	k.data, k.done, k.errno = data, 0, 0
	if k == &c.reading {
		err = c.raw.Read(k.attempt)
	} else {
		err = c.raw.Write(k.attempt)
	}
	k.data = nil
	if failed, ok := err.(*net.OpError); ok { //nolint:errorlint // RawConn returns one directly.
		failed.Op = op
	} else if k.errno == syscall.EAGAIN {
		err = ErrNotReady
	} else if k.errno != 0 {
		err = &net.OpError{Op: op, Net: "tcp", Source: c.LocalAddr(), Addr: c.RemoteAddr(), Err: os.NewSyscallError(op, k.errno)}
	}
	return k.done, err
}

func (c *conn) Read(b []byte) (int, error) {
	c.reading.Lock()
	defer c.reading.Unlock()
	f := c.reading.follower
	switch {
	case len(b) == 0, len(b) > MaxLean && f == nil:
		return c.TCPConn.Read(b)
	case f != nil && !f.mayRead():
		return 0, ErrNotReady
	}
	n, err := c.run(&c.reading, "read", b)
	if n == 0 && err == nil {
		err = io.EOF
	}
	if f != nil {
		f.drained = n < min(len(b), MaxLean)
	}
	return n, err
}

func (c *conn) Write(b []byte) (int, error) {
	c.writing.Lock()
	defer c.writing.Unlock()
	return c.write(b)
}

func (c *conn) write(b []byte) (n int, err error) {
	f := c.writing.follower
	if len(b) == 0 || len(b) > MaxLean && f == nil {
		return c.TCPConn.Write(b)
	}
	if c.backlog == nil {
		if n, err = c.run(&c.writing, "write", b); c.writing.errno != syscall.EAGAIN {
			return n, err
		}
	}
	c.backlog = append(c.backlog, b[n:]...)
	f.recall()
	return len(b), nil
}

func (c *conn) Close() error {
	defer c.recall()
	return c.TCPConn.Close()
}

func (c *conn) SetDeadline(t time.Time) error {
	defer c.noteDeadline(t)
	return c.TCPConn.SetDeadline(t)
}

func (c *conn) SetReadDeadline(t time.Time) error {
	defer c.noteDeadline(t)
	return c.TCPConn.SetReadDeadline(t)
}

func (c *conn) noteDeadline(t time.Time) {
	c.mu.Lock()
	c.readDeadline = t
	c.mu.Unlock()
	c.recall()
}

func (c *conn) recall() {
	if f := c.watcher.Load(); f != nil {
		f.recall()
	}
}

func peek(fd uintptr) error {
	var b byte
	if _, _, errno := syscall.RawSyscall6(unix.SYS_RECVFROM, fd, uintptr(unsafe.Pointer(&b)), 1, unix.MSG_PEEK, 0, 0); errno != 0 {
		return errno
	}
	return nil
}
