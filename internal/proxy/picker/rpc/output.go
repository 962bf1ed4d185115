package rpc

import (
	"bytes"
	"encoding/binary"
	"math"
	"net/url"
	"strconv"
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
	"google.golang.org/grpc/status"
)

const (
	contentType = "application/grpc"
	// Calls wait while maxPending bytes have yet to be written, and at twice that so does reading.
	maxPending = 256 << 10
	// writeTimeout is how long a client may leave its socket unread.
	writeTimeout = time.Minute
)

// An output is the frames that a connection has yet to write, and what the client's settings allow. The connection's lock guards it.
type output struct {
	pending, spare []byte
	flushing       bool
	deadline       time.Time
	// window is the connection's, and callWindow what a new call starts with.
	window, callWindow int64
	// room, if not nil, is closed when a window has grown or pending has shrunk.
	room    chan struct{}
	encoder *hpack.Encoder
	block   bytes.Buffer
}

// Write never fails, and so neither do the framer's methods.
func (o *output) Write(frame []byte) (int, error) {
	o.pending = append(o.pending, frame...)
	return len(frame), nil
}

func (o *output) madeRoom() {
	if o.room != nil {
		close(o.room)
		o.room = nil
	}
}

func (o *output) nextRoom() <-chan struct{} {
	if o.room == nil {
		o.room = make(chan struct{})
	}
	return o.room
}

func (c *conn) write(frames func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	frames()
}

// flush writes what is pending, unless another goroutine is doing so.
func (c *conn) flush() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for !c.flushing && len(c.pending) > 0 {
		frames := c.pending
		c.pending, c.flushing = c.spare[:0], true
		c.madeRoom()
		c.mu.Unlock()
		if time.Until(c.deadline) < writeTimeout/2 { // Moving a deadline costs a timer.
			c.deadline = time.Now().Add(writeTimeout)
			_ = c.socket.SetWriteDeadline(c.deadline)
		}
		if _, err := c.socket.Write(frames); err != nil {
			c.socket.Close() // The reader then ends every call.
		}
		c.mu.Lock()
		c.spare, c.flushing = frames, false
	}
}

// awaitRoom keeps a client that sends and does not read from filling memory with answers.
func (c *conn) awaitRoom() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.flushing && len(c.pending) > 2*maxPending {
		room := c.nextRoom()
		c.mu.Unlock()
		<-room
		c.mu.Lock()
	}
}

func (c *conn) widen(id uint32, bytes int64) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	window := &c.window
	if call := c.calls[id]; call != nil {
		window = &call.window
	} else if id != 0 {
		return nil
	}
	*window += bytes
	if *window > math.MaxInt32 {
		return http2.ConnectionError(http2.ErrCodeFlowControl)
	}
	c.madeRoom()
	return nil
}

// settle takes the client's settings.
func (c *conn) settle(f *http2.SettingsFrame) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	err := f.ForeachSetting(func(s http2.Setting) error {
		switch s.ID {
		case http2.SettingInitialWindowSize:
			for _, call := range c.calls {
				call.window += int64(s.Val) - c.callWindow
			}
			c.callWindow = int64(s.Val)
			c.madeRoom()
		case http2.SettingHeaderTableSize:
			c.encoder.SetMaxDynamicTableSize(s.Val)
		}
		return s.Valid()
	})
	if err != nil {
		return err
	}
	return c.framer.WriteSettingsAck()
}

// The methods below are called with the lock held.

// writeHeaders takes names and values in turn.
func (c *conn) writeHeaders(id uint32, last bool, fields ...string) {
	c.block.Reset()
	for i := 0; i < len(fields); i += 2 {
		_ = c.encoder.WriteField(hpack.HeaderField{Name: fields[i], Value: fields[i+1]})
	}
	_ = c.framer.WriteHeaders(http2.HeadersFrameParam{StreamID: id, BlockFragment: c.block.Bytes(), EndStream: last, EndHeaders: true})
}

// writeData writes as much as there is room for, and returns the rest.
func (c *conn) writeData(call *Call, data []byte) (rest []byte) {
	if !call.answered {
		call.answered = true
		c.writeHeaders(call.id, false, ":status", "200", "content-type", contentType)
	}
	for len(data) > 0 && len(c.pending) < maxPending {
		n := min(int64(len(data)), frameSize, c.window, call.window)
		if n <= 0 {
			break
		}
		_ = c.framer.WriteData(call.id, false, data[:n])
		data, c.window, call.window = data[n:], c.window-n, call.window-n
	}
	return data
}

func (c *conn) writeEnd(call *Call, s *status.Status) {
	const maxText = 1000 // With its escapes, it fits in a frame.
	text := s.Message()
	fields := []string{":status", "200", "content-type", contentType, "grpc-status", strconv.Itoa(int(s.Code()))}
	if text != "" {
		fields = append(fields, "grpc-message", url.PathEscape(text[:min(len(text), maxText)]))
	}
	if call.answered {
		fields = fields[4:]
	}
	c.writeHeaders(call.id, true, fields...)
}

// prefixSize is the length of what stands before each message: a byte that says whether it is compressed, and its length.
const prefixSize = 5

// framed returns a message with its prefix, for which it has been appended to prefixSize bytes.
func framed(message []byte) []byte {
	message[0] = 0
	binary.BigEndian.PutUint32(message[1:], uint32(len(message)-prefixSize))
	return message
}
