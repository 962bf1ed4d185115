// Package bustest gives tests a real bus on a loopback port.
package bustest

import (
	"log/slog"
	"sync"
	"testing"

	"github.com/stoker-llm/stoker/internal/bus"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// A Server is a bus that lasts until the test ends.
type Server struct {
	// URL stays the same across Stop and Start.
	URL  string
	t    testing.TB
	stop func()
}

// Start starts a server on a port that stays reserved while it is stopped.
func Start(t testing.TB) *Server {
	s := &Server{URL: "127.0.0.1:" + testenv.Port(t), t: t}
	s.Start()
	return s
}

// Start starts a stopped server again.
func (s *Server) Start() {
	s.t.Helper()
	b, err := bus.Open(bus.Config{Listen: s.URL}, "test server", slog.New(slog.DiscardHandler))
	if err != nil {
		s.t.Fatal(err)
	}
	s.URL, s.stop = b.URL(), sync.OnceFunc(b.Close)
	s.t.Cleanup(s.stop)
}

// Stop stops the server, and so cuts every connection.
func (s *Server) Stop() { s.stop() }

// Join returns a new connection, which is closed when the test ends.
func (s *Server) Join() *bus.Bus {
	s.t.Helper()
	b, err := bus.Open(bus.Config{URL: s.URL}, "test", slog.New(slog.DiscardHandler))
	if err != nil {
		s.t.Fatal(err)
	}
	s.t.Cleanup(b.Close)
	return b
}
