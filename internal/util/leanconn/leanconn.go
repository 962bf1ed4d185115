// Package leanconn makes small reads and writes on TCP connections cheaper.
//
// Go announces each system call to its scheduler, in case the call blocks. A
// router is idle between tokens, so nearly every announcement wakes the
// scheduler's monitor thread, which then polls for a while. A socket's calls
// never block, so on Linux this package makes the short ones unannounced.
//
// A goroutine for each stream also costs a wake-up for each token, often of a
// second thread, and a read that finds nothing. Follow spares both.
package leanconn

import (
	"errors"
	"net"
	"syscall"
)

// MaxLean is the longest copy that is made unannounced. The scheduler cannot
// hand the thread's processor to other work meanwhile.
const MaxLean = 128 << 10

// ErrNotReady is what a read gives, during Follow, where it would have waited.
// It is temporary, so crypto/tls and bufio keep their place.
var ErrNotReady net.Error = notReady{}

type notReady struct{}

func (notReady) Error() string   { return "nothing to read yet" }
func (notReady) Timeout() bool   { return false }
func (notReady) Temporary() bool { return true }

// Listener wraps each connection that its own Listener accepts.
type Listener struct{ net.Listener }

// Accept returns the next connection, wrapped.
func (l Listener) Accept() (net.Conn, error) {
	c, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return Wrap(c), nil
}

// Quiet reports whether a socket is open at both ends and has nothing to read. It does not wait.
func Quiet(socket syscall.RawConn) (quiet bool) {
	err := socket.Control(func(fd uintptr) { quiet = errors.Is(peek(fd), syscall.EAGAIN) })
	return quiet && err == nil
}
