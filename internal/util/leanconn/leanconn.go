// Package leanconn makes small reads and writes on TCP connections cheaper.
//
// Go announces each system call to its scheduler, in case the call blocks. A
// router is idle between tokens, so nearly every announcement wakes the
// scheduler's monitor thread, which then polls for a while. A socket's calls
// never block, so on Linux this package makes the short ones unannounced.
package leanconn

import "net"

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
