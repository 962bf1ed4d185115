package zmtp

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"syscall"
	"time"
)

// The pause between attempts doubles from minPause to maxPause.
const (
	minPause = 50 * time.Millisecond
	maxPause = 2 * time.Second
)

// A Mode says which side of a subscription binds.
type Mode uint8

const (
	// Connect dials a publisher that has bound the endpoint.
	Connect Mode = iota
	// Bind binds the endpoint and waits for a publisher to connect.
	Bind
	// BindOrConnect binds the endpoint, or turns into Connect if a publisher has bound it.
	BindOrConnect
)

// ErrTaken means that another socket has bound the endpoint.
var ErrTaken = errors.New("the address is taken")

// A Subscriber yields one connection to a publisher after another. When it
// binds, a second publisher waits in the kernel's queue until the first is gone,
// so the messages of two never mix. It is not safe for concurrent use.
type Subscriber struct {
	Endpoint Endpoint
	Mode     Mode
	Options  Options

	listener deadlineListener
	pause    time.Duration
	lastTry  time.Time
}

type deadlineListener interface {
	net.Listener
	SetDeadline(time.Time) error
}

// Next makes one attempt to reach the publisher and subscribe. It first backs
// off, for longer each time, unless the last connection lasted. The caller
// closes the Conn before it calls Next again. The Conn is closed when ctx ends.
func (s *Subscriber) Next(ctx context.Context) (*Conn, error) {
	if err := s.backOff(ctx); err != nil {
		return nil, err
	}
	options := s.Options.withDefaults()
	if s.Mode == Connect {
		return Dial(ctx, s.Endpoint, Sub, options)
	}
	if err := s.bind(ctx, options); err != nil {
		if errors.Is(err, ErrTaken) && s.Mode == BindOrConnect {
			if conn, err := Dial(ctx, s.Endpoint, Sub, options); err == nil {
				s.Mode = Connect // Never take the address from a publisher that is restarting.
				return conn, nil
			}
		}
		return nil, err
	}
	return s.accept(ctx, options)
}

// Close gives up the endpoint, if it is bound.
func (s *Subscriber) Close() error {
	if s.listener == nil {
		return nil
	}
	return s.listener.Close()
}

func (s *Subscriber) backOff(ctx context.Context) error {
	if time.Since(s.lastTry) > maxPause {
		s.pause = 0
	}
	// The jitter keeps a fleet's subscribers from moving in step.
	select {
	case <-time.After(s.pause - rand.N(s.pause/4+1)):
	case <-ctx.Done():
	}
	s.pause, s.lastTry = min(max(2*s.pause, minPause), maxPause), time.Now()
	return ctx.Err()
}

func (s *Subscriber) bind(ctx context.Context, options Options) error {
	if s.listener != nil {
		return nil
	}
	config := net.ListenConfig{KeepAliveConfig: options.keepAlive()}
	network, address := s.Endpoint.netAddress()
	listener, err := config.Listen(ctx, network, address)
	switch {
	case errors.Is(err, syscall.EADDRINUSE):
		return fmt.Errorf("cannot bind %s: %w", s.Endpoint, ErrTaken)
	case errors.Is(err, syscall.EADDRNOTAVAIL):
		return fmt.Errorf("cannot bind %s: it is not an address of this machine", s.Endpoint)
	case err != nil:
		return err
	}
	s.listener = listener.(deadlineListener) // Both TCP and Unix listeners are.
	return nil
}

func (s *Subscriber) accept(ctx context.Context, options Options) (*Conn, error) {
	listener := s.listener
	if err := listener.SetDeadline(time.Now().Add(2 * options.Heartbeat)); err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, func() { _ = listener.SetDeadline(time.Now()) })() // It fails only once closed.
	conn, err := listener.Accept()
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return nil, fmt.Errorf("no publisher has connected to %s", s.Endpoint)
	}
	if err != nil {
		return nil, err
	}
	return open(ctx, conn, Sub, options)
}
