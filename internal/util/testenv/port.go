package testenv

import (
	"testing"

	"github.com/stoker-llm/stoker/internal/util/freeport"
)

// Port returns a port of 127.0.0.1 that stays the test's, bound or not, until it ends.
func Port(tb testing.TB) string {
	tb.Helper()
	port, err := freeport.Reserve()
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() { freeport.Release(port) })
	return port
}

// Endpoints returns n ZMQ endpoints to bind, each with a Port.
func Endpoints(tb testing.TB, n int) (endpoints []string) {
	tb.Helper()
	for range n {
		endpoints = append(endpoints, "tcp://*:"+Port(tb))
	}
	return endpoints
}
