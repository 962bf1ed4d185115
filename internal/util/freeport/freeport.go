// Package freeport reserves loopback TCP ports, for the tests and benchmarks that
// name a port before a server binds it, or stop a server and start it again.
//
// A port from binding port 0 will not do: while it is free, the system may give
// it to any listener or outgoing connection. So these come from below the range
// that systems choose from, and a UDP socket on the same number keeps other
// callers off it, in any process. Nothing is bound in TCP, so connections are
// refused while the server is down. On macOS, a bound TCP socket that does not
// listen would leave them hanging.
package freeport

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"strconv"
	"sync"
)

// Linux chooses from 32,768 up, macOS from 49,152 and gVisor from 16,000.
const first, count = 10_000, 6_000

// locks holds the UDP socket of each reserved port.
var locks sync.Map

// Reserve returns a port of 127.0.0.1 that is the caller's until Release, or until the process ends.
func Reserve() (port string, err error) {
	for i, start := 0, rand.IntN(count); i < count; i++ {
		port = strconv.Itoa(first + (start+i)%count)
		if err = lock(port); err == nil {
			return port, nil
		}
	}
	return "", fmt.Errorf("no port from %d to %d is free: %w", first, first+count-1, err)
}

func lock(port string) error {
	udp, err := net.ListenPacket("udp", "127.0.0.1:"+port)
	if err != nil {
		return err
	}
	tcp, err := net.Listen("tcp", "127.0.0.1:"+port)
	if err != nil {
		return errors.Join(err, udp.Close())
	}
	locks.Store(port, udp)
	return tcp.Close()
}

// Release gives a reserved port back.
func Release(port string) {
	if udp, ok := locks.LoadAndDelete(port); ok {
		udp.(net.PacketConn).Close()
	}
}
