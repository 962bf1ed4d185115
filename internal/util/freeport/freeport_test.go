package freeport

import (
	"errors"
	"net"
	"runtime"
	"syscall"
	"testing"
)

func TestAReservedPortIsOnlyTheCallers(t *testing.T) {
	port, err := Reserve()
	if err != nil {
		t.Fatal(err)
	}
	defer Release(port)
	for range 2 {
		runtime.GC()
		if lock(port) == nil {
			t.Fatal("the port was reserved twice")
		}
		if _, err := net.Dial("tcp", "127.0.0.1:"+port); !errors.Is(err, syscall.ECONNREFUSED) {
			t.Fatalf("with no server, a connection gave %v", err)
		}
		listener, err := net.Listen("tcp", "127.0.0.1:"+port)
		if err != nil {
			t.Fatal(err)
		}
		listener.Close()
	}
}

func TestAPortWithAServerIsPassedOver(t *testing.T) {
	port, err := Reserve()
	if err != nil {
		t.Fatal(err)
	}
	listener, err := net.Listen("tcp", "127.0.0.1:"+port)
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	Release(port)
	if lock(port) == nil {
		t.Error("the server's port was reserved")
	}
}
