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
	*buffer
	proxy   *Proxy
	counted int64
	// whole says that the buffer has all of the body.
	whole, closed bool
}

func (p *Proxy) newHold(reply *upstream.Reply) *hold {
	return &hold{Reply: reply, buffer: newBuffer(0), proxy: p}
}

// grow makes the buffer hold at least size bytes, and reports whether there was room.
func (h *hold) grow(size int) bool {
	if size <= cap(h.data) {
		return true
	}
	size = 1 << bits.Len(uint(size-1))
	if size > smallReply {
		more := int64(size) - h.counted
		if h.proxy.bodyBytes.Add(more) > h.proxy.MaxBodyMemory/replyShare {
			h.proxy.bodyBytes.Add(-more)
			return false
		}
		h.counted += more
	}
	h.resize(size)
	return true
}

// shrink gives back the memory that a large event needed.
func (h *hold) shrink() {
	if cap(h.data) > smallReply && len(h.data) < smallReply {
		h.resize(smallReply)
		h.uncount()
	}
}

func (h *hold) uncount() {
	if h.counted != 0 {
		h.proxy.bodyBytes.Add(-h.counted)
		h.counted = 0
	}
}

// readAll reads until the body ends, or limit bytes are held, or there is no room for more.
func (h *hold) readAll(limit int) error {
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
	h.free()
	h.uncount()
}
