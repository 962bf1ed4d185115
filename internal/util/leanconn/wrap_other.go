//go:build !linux

package leanconn

import (
	"net"
	"syscall"
	"time"
)

// Wrap returns c: other systems take calls only through their C library.
func Wrap(c net.Conn) net.Conn { return c }

// Follow returns at once, which leaves each stream to its own goroutine.
func Follow(_, _ net.Conn, _ time.Time, _ func() bool) (waited bool, err error) { return false, nil }

func peek(fd uintptr) error {
	_, _, err := syscall.Recvfrom(int(fd), make([]byte, 1), syscall.MSG_PEEK)
	return err
}
