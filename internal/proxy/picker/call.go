package picker

import (
	"context"
	"slices"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
)

// A call is a gRPC stream whose waits can be given up. After that it must not be read again.
type call struct {
	stream grpc.ServerStream
	in     []byte
}

func (s *Server) process(_ any, stream grpc.ServerStream) error {
	defer s.streams.Add(-1)
	if s.streams.Add(1) > s.maxStreams {
		return status.Errorf(codes.ResourceExhausted, "the picker is at its limit of %d requests (--max-connections)", s.maxStreams)
	}
	from, _ := peer.FromContext(stream.Context())
	return s.serve(stream.Context(), &call{stream: stream}, from.Addr.String())
}

func within(ctx context.Context, work func() error) error {
	done := make(chan error, 1)
	go func() { done <- work() }()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Receive returns the next message, which is valid until the next call.
func (c *call) Receive(ctx context.Context) ([]byte, error) {
	if err := within(ctx, func() error { return c.stream.RecvMsg(&c.in) }); err != nil {
		return nil, err
	}
	return c.in, nil
}

// Send keeps nothing of the message.
func (c *call) Send(_ context.Context, message []byte) error {
	message = slices.Clone(message)
	return c.stream.SendMsg(&message)
}

// Answer sends what answer appends to dst for each message, until it wants no more. Answer is not called after it has returned.
func (c *call) Answer(ctx context.Context, answer func(dst, message []byte) (_ []byte, more bool)) error {
	var mu sync.Mutex
	stopped := false
	defer func() {
		mu.Lock()
		defer mu.Unlock()
		stopped = true
	}()
	return within(ctx, func() (err error) {
		var out []byte
		for more := true; more && err == nil; {
			if err := c.stream.RecvMsg(&c.in); err != nil {
				return err
			}
			mu.Lock()
			if more = !stopped; more {
				if out, more = answer(make([]byte, 0, len(c.in)+32), c.in); out != nil {
					err = c.stream.SendMsg(&out)
				}
			}
			mu.Unlock()
		}
		return err
	})
}
