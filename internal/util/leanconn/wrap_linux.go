package leanconn

import (
	"io"
	"net"
	"os"
	"sync"
	"syscall"
	"unsafe"
)

// maxLean is the longest copy that is made unannounced. The scheduler cannot
// hand the thread's processor to other work meanwhile.
const maxLean = 128 << 10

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
	lean := &conn{TCPConn: tcp, raw: raw, reading: call{number: syscall.SYS_READ}, writing: call{number: syscall.SYS_WRITE}}
	lean.reading.attempt, lean.writing.attempt = lean.reading.try, lean.writing.try
	return lean
}

type conn struct {
	*net.TCPConn
	raw              syscall.RawConn
	reading, writing call
}

// A call holds the arguments and results of one direction, so that none is allocated.
type call struct {
	sync.Mutex
	number  uintptr
	attempt func(fd uintptr) bool
	data    []byte
	done    int
	errno   syscall.Errno
}

// try reports false when the socket is not ready for the rest.
func (c *call) try(fd uintptr) bool {
	for {
		rest := c.data[c.done:]
		n, _, errno := syscall.RawSyscall(c.number, fd, uintptr(unsafe.Pointer(&rest[0])), uintptr(len(rest)))
		switch errno {
		case 0:
			c.done += int(n)
			if c.number == syscall.SYS_READ || c.done == len(c.data) {
				return true
			}
		case syscall.EINTR:
		case syscall.EAGAIN:
			return false
		default:
			c.errno = errno
			return true
		}
	}
}

func (c *conn) run(k *call, op string, wait func(func(uintptr) bool) error, data []byte) (int, error) {
	k.Lock()
	defer k.Unlock()
	k.data, k.done, k.errno = data, 0, 0
	err := wait(k.attempt)
	k.data = nil
	if failed, ok := err.(*net.OpError); ok { //nolint:errorlint // RawConn returns one directly.
		failed.Op = op
	} else if k.errno != 0 {
		err = &net.OpError{Op: op, Net: "tcp", Source: c.LocalAddr(), Addr: c.RemoteAddr(), Err: os.NewSyscallError(op, k.errno)}
	}
	return k.done, err
}

func (c *conn) Read(b []byte) (int, error) {
	if len(b) == 0 || len(b) > maxLean {
		return c.TCPConn.Read(b)
	}
	n, err := c.run(&c.reading, "read", c.raw.Read, b)
	if n == 0 && err == nil {
		err = io.EOF
	}
	return n, err
}

func (c *conn) Write(b []byte) (int, error) {
	if len(b) == 0 || len(b) > maxLean {
		return c.TCPConn.Write(b)
	}
	return c.run(&c.writing, "write", c.raw.Write, b)
}
