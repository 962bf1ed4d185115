// Package rpc serves gRPC streams, and can answer a message on the goroutine that read it.
//
// gRPC's own server hands each message from a reading goroutine to the stream's, and its answer
// on to a writing one. A picker answers a message for every token, and those wake-ups were most of
// its CPU time. Frames and headers are still parsed and written by golang.org/x/net/http2.
package rpc

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"github.com/stoker-llm/stoker/internal/util/pause"
)

// Config describes a Server.
type Config struct {
	// Handle runs on a goroutine of its own for each call. Its error, which may be a gRPC status, ends the call.
	Handle func(*Call) error
	// MaxCalls bounds the calls that run at once, MaxMessage the bytes of a message, and MaxMemory those of all that have not been received.
	MaxCalls, MaxMessage, MaxMemory int64
	// Mismatch, if not nil, is told of a client that uses TLS when the listener does not, or the other way round.
	Mismatch func(clientUsesTLS bool)
	Log      *slog.Logger
}

// A Server is a running gRPC server.
type Server struct {
	config   Config
	listener net.Listener
	// leaving ends with GoAway, and living with Close.
	leaving, living context.Context
	leave, stop     context.CancelFunc
	tasks           sync.WaitGroup
	ended           chan struct{}

	calls, memory atomic.Int64
	// open counts the connections on which a call may yet begin.
	open atomic.Int64
}

// Serve takes the listener's connections until GoAway or Close.
func Serve(listener net.Listener, config Config) *Server {
	s := &Server{config: config, listener: listener, ended: make(chan struct{})}
	s.living, s.stop = context.WithCancel(context.Background())
	s.leaving, s.leave = context.WithCancel(s.living)
	go func() {
		defer close(s.ended)
		defer s.tasks.Wait()
		for {
			socket, err := listener.Accept()
			if err == nil {
				s.open.Add(1)
				s.tasks.Go(newConn(s, socket).run)
			} else if errors.Is(err, net.ErrClosed) || !pause.For(s.leaving, 50*time.Millisecond) { // It may be out of descriptors.
				return
			}
		}
	}()
	return s
}

// GoAway closes the port, and tells clients to make their next calls elsewhere. Those under way run on.
func (s *Server) GoAway() {
	s.leave()
	s.listener.Close()
}

// Busy reports whether any call runs, or may still arrive on an open connection.
func (s *Server) Busy() bool { return s.open.Load() > 0 || s.calls.Load() > 0 }

// Ended is closed when every connection has ended, after GoAway or Close.
func (s *Server) Ended() <-chan struct{} { return s.ended }

// Close cuts every connection, and waits for the handlers.
func (s *Server) Close() {
	s.stop()
	s.listener.Close()
	<-s.ended
}

// survive is deferred, so that one request's panic does not end all others.
func (s *Server) survive() {
	if cause := recover(); cause != nil {
		s.config.Log.Error("panic in a gRPC call", "cause", cause, "stack", string(debug.Stack()))
	}
}
