package peer

import (
	"errors"
	"net"
	"os"
	"testing"
	"time"
)

func TestFillTellsASlowPeerFromASilentOne(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	ok(t, err)
	defer listener.Close()
	sender, err := net.Dial("tcp", listener.Addr().String())
	ok(t, err)
	defer sender.Close()
	socket, err := listener.Accept()
	ok(t, err)
	defer socket.Close()
	c := &conn{Conn: socket, socket: socket, patience: 500 * time.Millisecond}
	c.raw, err = socket.(*net.TCPConn).SyscallConn()
	ok(t, err)
	sendSoon := func(text string) {
		time.AfterFunc(10*time.Millisecond, func() { _, _ = sender.Write([]byte(text)) }) // A failure shows in the read.
	}

	sendSoon("abc")
	if n, err := c.fill([][]byte{make([]byte, groupBytes)}); n != 3 || !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("got %d bytes and %v, want the 3 that came and then a timeout", n, err)
	}
	sendSoon("d")
	_, err = (&patientReader{c, 10 * time.Second}).Read(make([]byte, 1))
	ok(t, err) // A short reply still wakes its reader.
}
