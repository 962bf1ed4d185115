package proxy

import (
	"errors"
	"io"
	"math/bits"

	"github.com/stoker-llm/stoker/internal/engine/upstream"
)

const (
	// smallReply is the memory that any reply may have. More than that counts against MaxBodyMemory.
	smallReply = 32 << 10
	// maxHeldReply is the most of an unstreamed reply that is read before any is
	// sent. Up to this size, an engine that dies costs a retry and not the answer.
	maxHeldReply = 4 << 20
	// maxHeldEvent is the most of an unfinished event that is held back.
	maxHeldEvent = 1 << 20
	// Replies get memory only while all bodies take under one part in replyShare of
	// MaxBodyMemory, so that clients who do not read leave the rest to requests.
	replyShare = 4
)

// A hold is an engine's reply, with the part of it that has been read and not yet sent.
// A reply that finds no room is relayed as it comes, through the memory that it has.
type hold struct {
	*upstream.Reply
	counted
	// whole says that the buffer has all of the body.
	whole, closed bool
}

func (p *Proxy) newHold(reply *upstream.Reply) *hold {
	return &hold{Reply: reply, counted: counted{buffer: newBuffer(0), proxy: p}}
}

// A counted is a buffer whose memory, beyond smallReply, counts against MaxBodyMemory.
type counted struct {
	*buffer
	proxy *Proxy
	bytes int64
}

// grow makes the buffer hold at least size bytes, and reports whether there was room.
func (c *counted) grow(size int) bool {
	if size <= cap(c.data) {
		return true
	}
	size = 1 << bits.Len(uint(size-1))
	if size > smallReply {
		more := int64(size) - c.bytes
		if c.proxy.bodyBytes.Add(more) > c.proxy.MaxBodyMemory/replyShare {
			c.proxy.bodyBytes.Add(-more)
			return false
		}
		c.bytes += more
	}
	c.resize(size)
	return true
}

// shrink gives back the memory that a large event needed.
func (c *counted) shrink() {
	if cap(c.data) > smallReply && len(c.data) < smallReply {
		c.resize(smallReply)
		c.uncount()
	}
}

func (c *counted) uncount() {
	if c.bytes != 0 {
		c.proxy.bodyBytes.Add(-c.bytes)
		c.bytes = 0
	}
}

// drop frees the memory, if there is any.
func (c *counted) drop() {
	if c.buffer != nil {
		c.free()
		c.uncount()
		c.buffer = nil
	}
}

// readAll reads until the body ends, or limit bytes are held, or there is no room for more.
func (h *hold) readAll(limit int) error {
	if h.whole {
		return nil
	}
	if h.Length >= int64(limit) || !h.grow(int(h.Length)+1) {
		limit = smallReply
	}
	for len(h.data) < limit && h.grow(len(h.data)+1) {
		if err := h.fill(h.Reply); errors.Is(err, io.EOF) {
			h.whole = true
			h.hangUp()
			break
		} else if err != nil {
			return err
		}
	}
	return nil
}

func (h *hold) hangUp() {
	if !h.closed {
		h.closed = true
		h.Close()
	}
}

// drop frees the connection and the memory. It is called once.
func (h *hold) drop() {
	h.hangUp()
	h.counted.drop()
}
