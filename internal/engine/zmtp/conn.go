// Package zmtp speaks the subscriber's and the dealer's side of ZeroMQ's wire
// protocol, ZMTP 3.0 and 3.1 with no security (https://rfc.zeromq.org/spec/37/).
//
// Unlike a ZeroMQ socket, a Conn is one connection, with no queue and no
// goroutine. Its user sees it end, and so knows when messages may have been lost.
//
// After a greeting of 64 bytes from each side, the stream is a series of frames:
//
//	flags   1 byte: 1 = more frames follow, 2 = long size, 4 = command
//	size    1 byte, or 8 bytes big-endian when long
//	body    size bytes; a command's is a 1-byte length, a name, then its data
package zmtp

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"os"
	"time"
)

const (
	flagMore = 1 << iota
	flagLong
	flagCommand
)

const (
	// maxFrames bounds the frames of one message. Engines send at most four.
	maxFrames = 16
	// The read buffer starts small, since a fleet has a thousand of them. It
	// doubles up to busyBuffer while reads fill it, and further only to hold one
	// message. Memory beyond keptBuffer is given back once that message is done.
	firstBuffer = 4 << 10
	busyBuffer  = 128 << 10
	keptBuffer  = 512 << 10
	// deadBeats is how many heartbeats in a row may pass in silence.
	deadBeats = 3
)

var (
	// ErrIdle means that no message came by Recv's deadline. The Conn is still good.
	ErrIdle = errors.New("no message came in time")
	// ErrTooLarge means that the peer began a message over Options.MaxMessage.
	ErrTooLarge = errors.New("message is too large")
	// ErrDead means that the peer no longer answers heartbeats.
	ErrDead = errors.New("the peer stopped answering")
)

// Options tunes a connection. Zero fields take their defaults.
type Options struct {
	// MaxMessage bounds the bytes of one message, all frames together. The
	// default, 32 MiB, holds the events of a prompt of several million tokens.
	MaxMessage int
	// Heartbeat is how often a silent peer is probed; after three probes it
	// counts as dead. It also bounds a dial, a handshake and a write. The
	// default is 5 seconds.
	Heartbeat time.Duration
}

func (o Options) withDefaults() Options {
	return Options{MaxMessage: cmp.Or(o.MaxMessage, 32<<20), Heartbeat: cmp.Or(o.Heartbeat, 5*time.Second)}
}

// keepAlive finds dead peers that speak ZMTP 3.0, which has no heartbeats.
func (o Options) keepAlive() net.KeepAliveConfig {
	return net.KeepAliveConfig{Enable: true, Idle: o.Heartbeat, Interval: o.Heartbeat, Count: deadBeats}
}

// A Conn is a connection to one peer. Only Close is safe for concurrent use.
// After any error but ErrIdle, the Conn must be closed.
type Conn struct {
	conn    net.Conn
	options Options
	release func() bool // Detaches the Conn from the context that would close it.
	modern  bool        // The peer speaks ZMTP 3.1 or later.

	buf        []byte // buf[start:end] has been read and not yet returned.
	start, end int
	filled     bool // The last read used all the room that it had.
	frames     [][]byte

	deadline time.Time // The read deadline that conn has now.
	nextBeat time.Time
	silent   int // Heartbeats since the last byte came.
}

// Close ends the connection and interrupts Recv.
func (c *Conn) Close() error {
	c.release()
	return c.conn.Close()
}

// Recv returns the frames of the next message, which are valid until the next
// call. It answers the peer's heartbeats and sends its own while it waits. A
// zero deadline means none.
func (c *Conn) Recv(deadline time.Time) ([][]byte, error) {
	for {
		command, err := c.next(deadline)
		if err != nil {
			return nil, err
		}
		if !command {
			return c.frames, nil
		}
		if err := c.obey(c.frames[0]); err != nil {
			return nil, err
		}
	}
}

// Send writes one message.
func (c *Conn) Send(frames ...[]byte) error {
	var out []byte
	for i, frame := range frames {
		var flags byte
		if i < len(frames)-1 {
			flags = flagMore
		}
		out = appendFrame(out, flags, frame)
	}
	return c.write(out)
}

// next reads a message or a command into c.frames.
func (c *Conn) next(deadline time.Time) (command bool, err error) {
	for {
		size, command, err := c.split(c.buf[c.start:c.end])
		if err != nil || size > 0 {
			c.start += size
			return command, err
		}
		if err := c.fill(deadline); err != nil {
			return false, err
		}
	}
}

// split cuts the first message of data into c.frames and returns its size on
// the wire, or 0 when data does not hold all of it.
func (c *Conn) split(data []byte) (size int, command bool, err error) {
	c.frames = c.frames[:0]
	room := uint64(c.options.MaxMessage)
	for len(data)-size >= 2 {
		flags, length, body := data[size], uint64(data[size+1]), size+2
		if flags&flagLong != 0 {
			if body = size + 9; body > len(data) {
				break
			}
			length = binary.BigEndian.Uint64(data[size+1:])
		}
		command = flags&flagCommand != 0
		switch {
		case flags > flagMore|flagLong|flagCommand, command && (size > 0 || flags&flagMore != 0):
			return 0, false, fmt.Errorf("a frame has the invalid flags %#x", flags)
		case length > room:
			return 0, false, fmt.Errorf("%w: the limit is %d bytes", ErrTooLarge, c.options.MaxMessage)
		case len(c.frames) == maxFrames:
			return 0, false, fmt.Errorf("%w: the limit is %d frames", ErrTooLarge, maxFrames)
		case length > uint64(len(data)-body):
			return 0, false, nil
		}
		room -= length
		size = body + int(length)
		c.frames = append(c.frames, data[body:size:size])
		if flags&flagMore == 0 {
			return size, command, nil
		}
	}
	return 0, false, nil
}

// fill reads at least one more byte.
func (c *Conn) fill(deadline time.Time) error {
	c.makeRoom()
	for {
		// The deadline moves once a heartbeat, not once a read.
		wake := c.nextBeat
		callers := !deadline.IsZero() && deadline.Before(wake)
		if callers {
			wake = deadline
		}
		if !wake.Equal(c.deadline) {
			c.deadline = wake
			if err := c.conn.SetReadDeadline(wake); err != nil {
				return err
			}
		}
		n, err := c.conn.Read(c.buf[c.end:])
		switch {
		case n > 0:
			c.end += n
			c.filled, c.silent = c.end == len(c.buf), 0
			return nil
		case !errors.Is(err, os.ErrDeadlineExceeded):
			return err
		case callers:
			return ErrIdle
		}
		if err := c.beat(); err != nil {
			return err
		}
	}
}

// makeRoom moves the unread bytes to the front of a buffer with space after
// them. The buffer grows with the bytes that arrive, never with a claimed size.
func (c *Conn) makeRoom() {
	unread := c.buf[c.start:c.end]
	switch size := len(c.buf); {
	case len(unread) == size, c.filled && size < busyBuffer:
		c.buf = make([]byte, max(2*size, firstBuffer))
	case len(unread) == 0 && size > keptBuffer:
		c.buf = make([]byte, busyBuffer)
		clear(c.frames[:cap(c.frames)])
	case c.start == 0:
		return
	}
	c.start, c.end, c.filled = 0, copy(c.buf, unread), false
}

// beat runs once a heartbeat, and probes a peer that was silent through the last.
func (c *Conn) beat() error {
	c.nextBeat = time.Now().Add(c.options.Heartbeat)
	c.silent++
	switch {
	case !c.modern || c.silent == 1:
		return nil
	case c.silent > 1+deadBeats:
		return ErrDead
	}
	return c.write(appendCommand(nil, "PING", []byte{0, 0})) // The two bytes ask for no time-out at the peer.
}

// obey acts on a command. Those that it does not know are ignored.
func (c *Conn) obey(command []byte) error {
	name, data, _ := cutShort(command)
	switch string(name) {
	case "PING": // Two bytes of time-out, then up to 16 to echo.
		return c.write(appendCommand(nil, "PONG", data[min(2, len(data)):min(18, len(data))]))
	case "ERROR":
		reason, _, _ := cutShort(data)
		return fmt.Errorf("the peer refused: %q", reason)
	}
	return nil
}

func (c *Conn) write(data []byte) error {
	if err := c.conn.SetWriteDeadline(time.Now().Add(c.options.Heartbeat)); err != nil {
		return err
	}
	_, err := c.conn.Write(data)
	return err
}

func appendFrame(dst []byte, flags byte, body []byte) []byte {
	if len(body) > 255 {
		dst = binary.BigEndian.AppendUint64(append(dst, flags|flagLong), uint64(len(body)))
	} else {
		dst = append(dst, flags, byte(len(body)))
	}
	return append(dst, body...)
}

func appendCommand(dst []byte, name string, data []byte) []byte {
	return appendFrame(dst, flagCommand, append(appendShort(nil, name), data...))
}

// appendShort appends a string after its length in one byte.
func appendShort(dst []byte, text string) []byte {
	return append(append(dst, byte(len(text))), text...)
}

// cutShort undoes appendShort.
func cutShort(data []byte) (text, rest []byte, ok bool) {
	if len(data) == 0 || int(data[0]) >= len(data) {
		return nil, nil, false
	}
	end := 1 + int(data[0])
	return data[1:end], data[end:], true
}
