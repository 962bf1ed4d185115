package rpc

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"math"
	"net"
	"strings"
	"sync"
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const (
	// These are HTTP/2's defaults. No frame is larger, in either direction.
	frameSize, frameHead, firstWindow, tableSize = 16384, 9, 65535, 4096
	// callWindow is how much a client may send on a call whose messages are not being received.
	callWindow, connWindow = 256 << 10, 16 << 20
	maxHeaderBytes         = 64 << 10
	prefaceTimeout         = 10 * time.Second
	// farewell is how long a client gets to confirm that it has heard GOAWAY, and then to hang up.
	farewell = time.Second
)

// A conn is one HTTP/2 connection. A Call's lock comes before its own.
type conn struct {
	server *Server
	socket net.Conn
	reader *bufio.Reader
	framer *http2.Framer

	// Only the reading goroutine uses these.
	unacked int // Bytes of the connection's window that have not been given back.
	answer  []byte

	mu     sync.Mutex
	calls  map[uint32]*Call
	lastID uint32
	// sealed says that no further call is taken.
	sealed bool
	output
}

func newConn(s *Server, socket net.Conn) *conn {
	c := &conn{server: s, socket: socket, reader: bufio.NewReaderSize(socket, 2*frameSize), calls: map[uint32]*Call{}}
	c.window, c.callWindow, c.encoder = firstWindow, firstWindow, hpack.NewEncoder(&c.block)
	c.framer = http2.NewFramer(&c.output, c.reader)
	c.framer.SetReuseFrames()
	c.framer.SetMaxReadFrameSize(frameSize)
	c.framer.MaxHeaderListSize, c.framer.ReadMetaHeaders = maxHeaderBytes, hpack.NewDecoder(tableSize, nil)
	return c
}

// run reads the connection to its end.
func (c *conn) run() {
	defer c.server.survive()
	defer c.close()
	defer context.AfterFunc(c.server.living, func() { c.socket.Close() })()
	_ = c.socket.SetDeadline(time.Now().Add(prefaceTimeout)) // If it fails, so does the read.
	preface := make([]byte, len(http2.ClientPreface))
	if _, err := io.ReadFull(c.reader, preface); err != nil || string(preface) != http2.ClientPreface {
		const tlsHandshake = 22
		record, plain := errors.AsType[tls.RecordHeaderError](err)
		plain = plain && strings.HasPrefix(http2.ClientPreface, string(record.RecordHeader[:]))
		if mismatch := c.server.config.Mismatch; mismatch != nil && (plain || preface[0] == tlsHandshake) {
			mismatch(!plain)
		}
		return
	}
	_ = c.socket.SetDeadline(time.Time{})
	c.write(func() {
		_ = c.framer.WriteSettings(http2.Setting{ID: http2.SettingInitialWindowSize, Val: callWindow}, http2.Setting{ID: http2.SettingMaxHeaderListSize, Val: maxHeaderBytes})
		_ = c.framer.WriteWindowUpdate(0, connWindow-firstWindow)
	})
	defer context.AfterFunc(c.server.leaving, c.goAway)()
	for {
		if !c.hasFrame() { // The answers to all that came together go out together, and none waits for more.
			c.flush()
			c.awaitRoom()
		}
		frame, err := c.framer.ReadFrame()
		if err == nil {
			err = c.take(frame)
		}
		if err == nil {
			continue
		}
		if bad, ok := errors.AsType[http2.StreamError](err); ok {
			c.write(func() { _ = c.framer.WriteRSTStream(bad.StreamID, bad.Code) })
			c.drop(bad.StreamID)
			continue
		}
		if code, ok := errors.AsType[http2.ConnectionError](err); ok {
			c.write(func() { _ = c.framer.WriteGoAway(c.lastID, http2.ErrCode(code), nil) })
			c.flush()
		}
		return
	}
}

// hasFrame reports whether a whole frame can be read without waiting.
func (c *conn) hasFrame() bool {
	if c.reader.Buffered() < frameHead {
		return false
	}
	head, _ := c.reader.Peek(frameHead)
	return c.reader.Buffered() >= frameHead+(int(head[0])<<16|int(head[1])<<8|int(head[2]))
}

func (c *conn) take(frame http2.Frame) error {
	switch f := frame.(type) {
	case *http2.DataFrame:
		c.unacked += int(f.Length)
		if c.unacked >= connWindow/4 {
			c.write(func() { _ = c.framer.WriteWindowUpdate(0, uint32(c.unacked)) })
			c.unacked = 0
		}
		if call := c.call(f.StreamID); call != nil {
			return call.take(f.Data(), int(f.Length), f.StreamEnded())
		}
	case *http2.MetaHeadersFrame:
		return c.begin(f)
	case *http2.RSTStreamFrame:
		c.drop(f.StreamID)
	case *http2.WindowUpdateFrame:
		return c.widen(f.StreamID, int64(f.Increment))
	case *http2.SettingsFrame:
		if !f.IsAck() {
			return c.settle(f)
		}
	case *http2.PingFrame:
		if !f.IsAck() {
			c.write(func() { _ = c.framer.WritePing(true, f.Data) })
		} else if c.server.leaving.Err() != nil {
			c.seal()
		}
	case *http2.PushPromiseFrame:
		return http2.ConnectionError(http2.ErrCodeProtocol)
	}
	return nil
}

func (c *conn) call(id uint32) *Call {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.calls[id]
}

// begin starts the call that a HEADERS frame opens.
func (c *conn) begin(f *http2.MetaHeadersFrame) error {
	if call := c.call(f.StreamID); call != nil {
		return call.take(nil, 0, true) // Trailers.
	}
	s := c.server
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case f.StreamID%2 == 0:
		return http2.ConnectionError(http2.ErrCodeProtocol)
	case f.StreamID <= c.lastID: // The trailers of a call that has ended.
		return nil
	case c.sealed:
		return http2.StreamError{StreamID: f.StreamID, Code: http2.ErrCodeRefusedStream}
	}
	c.lastID = f.StreamID
	call := &Call{Method: f.PseudoValue("path"), Client: c.socket.RemoteAddr().String(), conn: c, id: f.StreamID, window: c.callWindow, wake: make(chan struct{}, 1)}
	if f.StreamEnded() {
		call.err = io.EOF
	}
	isGRPC := false
	for _, field := range f.RegularFields() {
		isGRPC = isGRPC || field.Name == "content-type" && strings.HasPrefix(field.Value, contentType)
	}
	switch {
	case !isGRPC:
		c.writeHeaders(call.id, true, ":status", "415")
	case s.calls.Add(1) > s.config.MaxCalls:
		s.calls.Add(-1)
		c.writeEnd(call, status.Newf(codes.ResourceExhausted, "the port is at its limit of %d calls", s.config.MaxCalls))
	default:
		call.Context, call.cancel = context.WithCancel(context.Background())
		c.calls[call.id] = call
		s.tasks.Go(call.run)
	}
	return nil
}

// drop forgets a call, of which the client wants to hear no more.
func (c *conn) drop(id uint32) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if call := c.calls[id]; call != nil {
		c.remove(call)
	}
}

// remove is called with the lock held.
func (c *conn) remove(call *Call) {
	delete(c.calls, call.id)
	call.cancel()
	c.lingerIfDone()
}

// goAway first only warns the client, as its next calls may be on their way. The ping's answer follows the last of them.
func (c *conn) goAway() {
	time.AfterFunc(farewell, c.seal)
	c.write(func() {
		if !c.sealed {
			_ = c.framer.WriteGoAway(math.MaxInt32, http2.ErrCodeNo, nil)
			_ = c.framer.WritePing(false, [8]byte{})
		}
	})
	c.flush()
}

func (c *conn) seal() {
	c.write(func() {
		if !c.sealed {
			c.sealed = true
			c.server.open.Add(-1)
			_ = c.framer.WriteGoAway(c.lastID, http2.ErrCodeNo, nil)
			c.lingerIfDone()
		}
	})
	c.flush()
}

// lingerIfDone leaves it to the client to hang up, for a while. Closing first could discard what it has yet to read.
func (c *conn) lingerIfDone() {
	if c.sealed && len(c.calls) == 0 {
		_ = c.socket.SetReadDeadline(time.Now().Add(farewell))
	}
}

func (c *conn) close() {
	c.socket.Close()
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.sealed {
		c.sealed = true
		c.server.open.Add(-1)
	}
	for _, call := range c.calls {
		c.remove(call)
	}
}
