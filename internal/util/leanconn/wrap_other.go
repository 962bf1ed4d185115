//go:build !linux

package leanconn

import "net"

// Wrap returns c: other systems take calls only through their C library.
func Wrap(c net.Conn) net.Conn { return c }
