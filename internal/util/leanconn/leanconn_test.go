package leanconn

import (
	"errors"
	"net"
	"syscall"
	"testing"

	"golang.org/x/net/nettest"
)

func pipe() (a, b net.Conn, stop func(), err error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, nil, nil, err
	}
	defer listener.Close()
	if a, err = net.Dial("tcp", listener.Addr().String()); err != nil {
		return nil, nil, nil, err
	}
	b, err = Listener{listener}.Accept()
	return Wrap(a), b, func() { a.Close(); b.Close() }, err
}

func TestItIsANetConn(t *testing.T) { nettest.TestConn(t, pipe) }

// net/http tells a client's hang-up from other errors by the operation's name.
func TestAResetLooksAsUsual(t *testing.T) {
	a, b, stop, err := pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer stop()
	if err := a.(interface{ SetLinger(int) error }).SetLinger(0); err != nil {
		t.Fatal(err)
	}
	a.Close()
	_, err = b.Read(make([]byte, 1))
	if failed, ok := errors.AsType[*net.OpError](err); !ok || failed.Op != "read" || !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("got %v", err)
	}
}
