package rpc

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"slices"
	"sync"

	"golang.org/x/net/http2"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/stoker-llm/stoker/internal/util/pause"
)

// An Answerer appends its answer to a message, if it has one, and says whether it wants the next. It keeps neither slice.
type Answerer func(dst, message []byte) (_ []byte, more bool)

// A Call is one stream of messages in each direction. Only its handler may call its methods.
type Call struct {
	// Method is a path such as "/package.Service/Method", and Client an address.
	Method, Client string
	// Context ends when the client drops the call.
	Context context.Context

	conn   *conn
	id     uint32
	cancel context.CancelFunc
	wake   chan struct{}
	torn   bool // Part of a message has been sent, and the rest never will be.

	// Guarded by the connection's lock.
	window   int64
	answered bool // Its headers have been written.

	mu sync.Mutex
	// prefix and partial are the message that is arriving, and ready those that have.
	prefix, partial []byte
	ready           [][]byte
	held            int64 // What those count against MaxMemory.
	unacked         int   // Bytes of the call's window that have not been given back.
	err             error // What follows the ready messages.
	// answerer is set while the handler waits in Answer. The reading goroutine leaves
	// it what there was no room to write in owed, and sets satisfied when it wants no more.
	answerer  Answerer
	owed      []byte
	satisfied bool
}

func (c *Call) run() {
	s, err := c.conn.server, status.Error(codes.Internal, "the server has failed")
	defer s.survive()
	defer func() {
		c.mu.Lock()
		s.memory.Add(-c.held)
		halfClosed := errors.Is(c.err, io.EOF)
		c.ready, c.partial, c.held, c.err = nil, nil, 0, io.ErrClosedPipe
		c.mu.Unlock()
		c.conn.write(func() {
			switch {
			case c.Context.Err() != nil:
			case c.torn:
				_ = c.conn.framer.WriteRSTStream(c.id, http2.ErrCodeInternal)
			default:
				if c.conn.writeEnd(c, status.Convert(err)); !halfClosed {
					_ = c.conn.framer.WriteRSTStream(c.id, http2.ErrCodeNo)
				}
			}
			c.conn.remove(c)
			s.calls.Add(-1)
		})
		c.conn.flush()
	}()
	err = s.config.Handle(c)
}

// Leaving reports whether the server waits for the call to end, after GoAway.
func (c *Call) Leaving() bool { return c.conn.server.leaving.Err() != nil }

// take is given a DATA frame by the reading goroutine. Its size includes any padding.
func (c *Call) take(data []byte, size int, last bool) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.unacked += size
	if c.unacked > callWindow {
		return http2.StreamError{StreamID: c.id, Code: http2.ErrCodeFlowControl}
	}
	for len(data) > 0 && c.err == nil {
		data = c.gather(data)
	}
	if last && c.err == nil {
		c.err = io.EOF
		if len(c.prefix) > 0 {
			c.err = io.ErrUnexpectedEOF
		}
	}
	if c.err != nil {
		pause.Wake(c.wake)
	}
	c.acknowledge()
	return nil
}

// gather takes what data has of the next message, and returns the rest.
func (c *Call) gather(data []byte) []byte {
	if missing := prefixSize - len(c.prefix); missing > 0 {
		n := min(missing, len(data))
		c.prefix, data = append(c.prefix, data[:n]...), data[n:]
		if n < missing {
			return nil
		}
	}
	s, size := c.conn.server, int64(binary.BigEndian.Uint32(c.prefix[1:]))
	switch {
	case c.partial != nil:
	case c.prefix[0] != 0:
		c.err = status.Error(codes.Unimplemented, "messages must not be compressed")
		return nil
	case size > s.config.MaxMessage:
		c.err = status.Errorf(codes.ResourceExhausted, "a message is over the limit of %d bytes", s.config.MaxMessage)
		return nil
	case c.answerer != nil && size <= int64(len(data)):
		c.prefix = c.prefix[:0]
		c.answer(data[:size])
		return data[size:]
	default:
		c.held += size
		if s.memory.Add(size) > s.config.MaxMemory {
			c.err = status.Errorf(codes.ResourceExhausted, "the port is at its limit of %d bytes of unread messages", s.config.MaxMemory)
			return nil
		}
		c.partial = make([]byte, 0, size)
	}
	n := min(int(size)-len(c.partial), len(data))
	c.partial = append(c.partial, data[:n]...)
	if len(c.partial) == int(size) {
		c.ready, c.partial, c.prefix = append(c.ready, c.partial), nil, c.prefix[:0]
		c.answerer = nil // Later messages must not overtake it.
		pause.Wake(c.wake)
	}
	return data[n:]
}

// answer does the handler's work on the reading goroutine.
func (c *Call) answer(message []byte) {
	conn := c.conn
	answer, more := c.answerer(append(conn.answer[:0], make([]byte, prefixSize)...), message)
	conn.answer = answer
	if len(answer) > prefixSize {
		conn.mu.Lock()
		rest := conn.writeData(c, framed(answer))
		conn.mu.Unlock()
		if len(rest) > 0 {
			c.owed = slices.Clone(rest)
		}
	}
	if !more || c.owed != nil {
		c.answerer, c.satisfied = nil, !more
		pause.Wake(c.wake)
	}
}

// acknowledge lets the client send more, unless a message waits to be received. It reports whether it wrote anything.
func (c *Call) acknowledge() bool {
	if c.unacked < callWindow/4 || len(c.ready) > 0 || c.err != nil {
		return false
	}
	c.conn.write(func() { _ = c.conn.framer.WriteWindowUpdate(c.id, uint32(c.unacked)) })
	c.unacked = 0
	return true
}

// Receive returns the next message, or io.EOF after the last.
func (c *Call) Receive(ctx context.Context) ([]byte, error) {
	for {
		if message, ok, err := c.next(nil); ok || err != nil {
			return message, err
		}
		if err := c.await(ctx, c.wake); err != nil {
			return nil, err
		}
	}
}

// next returns a message if one is ready. If none is, those that come go to the answerer, unless that is nil.
func (c *Call) next(answerer Answerer) (message []byte, ok bool, err error) {
	c.mu.Lock()
	if len(c.ready) == 0 {
		defer c.mu.Unlock()
		if c.err == nil {
			c.answerer = answerer
		}
		return nil, false, c.err
	}
	message, c.ready[0], c.ready = c.ready[0], nil, c.ready[1:]
	c.held -= int64(len(message))
	c.conn.server.memory.Add(-int64(len(message)))
	wrote := c.acknowledge()
	c.mu.Unlock()
	if wrote {
		c.conn.flush()
	}
	return message, true, nil
}

func (c *Call) await(ctx context.Context, event <-chan struct{}) error {
	select {
	case <-event:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-c.Context.Done():
		return c.Context.Err()
	}
}

// Send sends a message, of which it keeps nothing. It waits while the client has no room.
func (c *Call) Send(ctx context.Context, message []byte) error {
	var prefix [prefixSize]byte
	binary.BigEndian.PutUint32(prefix[1:], uint32(len(message)))
	return c.send(ctx, prefix[:], message)
}

func (c *Call) send(ctx context.Context, parts ...[]byte) error {
	if c.torn {
		return io.ErrShortWrite
	}
	c.torn = true
	for conn := c.conn; c.Context.Err() == nil; {
		var room <-chan struct{}
		conn.mu.Lock()
		for len(parts) > 0 && room == nil {
			parts[0] = conn.writeData(c, parts[0])
			if len(parts[0]) > 0 {
				room = conn.nextRoom()
			} else {
				parts = parts[1:]
			}
		}
		conn.mu.Unlock()
		conn.flush()
		if room == nil {
			c.torn = false
			return nil
		}
		if err := c.await(ctx, room); err != nil {
			return err
		}
	}
	return c.Context.Err()
}

// Answer gives each message to the answerer and sends its answers, until it wants no more. The answerer
// may run on the goroutine that reads for all of the connection's calls, and so must not wait.
// It runs for one message at a time, and never after Answer has returned.
func (c *Call) Answer(ctx context.Context, answerer Answerer) error {
	for more := true; more; {
		message, ok, err := c.next(answerer)
		var due []byte
		if ok {
			if due, more = answerer(make([]byte, prefixSize), message); len(due) > prefixSize {
				err = c.send(ctx, framed(due))
			}
		} else if err == nil {
			err = c.await(ctx, c.wake)
			c.mu.Lock()
			due, more = c.owed, !c.satisfied
			c.answerer, c.owed, c.satisfied = nil, nil, false
			c.mu.Unlock()
			if due != nil {
				err = c.send(ctx, due)
			} else if !more {
				err = nil
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}
