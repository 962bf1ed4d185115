package engine

import (
	"encoding/binary"
	"errors"
	"slices"

	"github.com/tinylib/msgp/msgp"
	"github.com/zeebo/xxh3"

	"github.com/stoker-llm/stoker/kv"
)

// The MessagePack tags that the fast paths test for.
const (
	tagNil    = 0xc0
	tagUint8  = 0xcc
	tagUint32 = 0xce
	tagUint64 = 0xcf
	tagInt64  = 0xd3
)

// A cursor reads MessagePack values. After its first error it has no more
// data, and every read gives a zero value. What it returns refers to the data.
type cursor struct {
	data []byte
	err  error
}

func (c *cursor) advance(rest []byte, err error) {
	c.data = rest
	if err != nil {
		c.fail(err)
	}
}

func (c *cursor) fail(err error) {
	c.data = nil
	if c.err == nil {
		c.err = err
	}
}

func (c *cursor) peek() msgp.Type { return msgp.NextType(c.data) }

// null consumes the next value if it is nil.
func (c *cursor) null() bool {
	if len(c.data) == 0 || c.data[0] != tagNil {
		return false
	}
	c.data = c.data[1:]
	return true
}

// skip returns the encoding of the next value.
func (c *cursor) skip() []byte {
	data := c.data
	if c.advance(msgp.Skip(data)); c.err != nil {
		return nil
	}
	return data[:len(data)-len(c.data)]
}

// array returns the length of an array, which is at most the bytes that are left.
func (c *cursor) array() int { return c.length(msgp.ReadArrayHeaderBytes(c.data)) }

// object returns the number of pairs in a map.
func (c *cursor) object() int { return c.length(msgp.ReadMapHeaderBytes(c.data)) }

func (c *cursor) length(n uint32, rest []byte, err error) int {
	if err == nil && uint64(n) > uint64(len(rest)) {
		err = msgp.ErrShortBytes
	}
	if c.advance(rest, err); err != nil {
		return 0
	}
	return int(n)
}

// text returns a string. A value of any other type is skipped, and gives nil.
func (c *cursor) text() []byte {
	if c.peek() != msgp.StrType {
		c.skip()
		return nil
	}
	text, rest, err := msgp.ReadStringZC(c.data)
	c.advance(rest, err)
	return text
}

// integer returns an integer of either sign as 64 bits.
func (c *cursor) integer() uint64 {
	if c.peek() == msgp.UintType {
		n, rest, err := msgp.ReadUint64Bytes(c.data)
		c.advance(rest, err)
		return n
	}
	n, rest, err := msgp.ReadInt64Bytes(c.data)
	c.advance(rest, err)
	return uint64(n)
}

// count returns a small natural number. Any other value is skipped, and gives -1.
func (c *cursor) count() int {
	if kind := c.peek(); kind != msgp.IntType && kind != msgp.UintType {
		c.skip()
	} else if n := c.integer(); n <= MaxBlockSize {
		return int(n)
	}
	return -1
}

// hash returns an engine's name for a block. A digest gives its last 8 bytes,
// which is the integer that vLLM would send in its place.
func (c *cursor) hash() kv.EngineHash {
	if data := c.data; len(data) >= 9 && (data[0] == tagUint64 || data[0] == tagInt64) {
		c.data = data[9:]
		return kv.EngineHash(binary.BigEndian.Uint64(data[1:]))
	}
	switch c.peek() {
	case msgp.BinType:
		digest, rest, err := msgp.ReadBytesZC(c.data)
		c.advance(rest, err)
		if len(digest) >= 8 {
			return kv.EngineHash(binary.BigEndian.Uint64(digest[len(digest)-8:]))
		}
		return kv.EngineHash(xxh3.Hash(digest))
	case msgp.StrType:
		return kv.EngineHash(xxh3.Hash(c.text()))
	}
	return kv.EngineHash(c.integer())
}

var errPairs = errors.New("token_ids holds arrays that are not pairs")

// tokens reads an array of token ids into dst. An array of EAGLE's overlapping
// pairs gives the tokens that they cover, one more than there are pairs.
func (c *cursor) tokens(dst []uint32) (_ []uint32, pairs bool) {
	n := c.array()
	dst = slices.Grow(dst[:0], n+1)[:n]
	if n == 0 || c.peek() != msgp.ArrayType {
		for done := 0; done < n && c.err == nil; {
			if done += c.plainTokens(dst[done:]); done < n {
				dst[done] = uint32(c.integer())
				done++
			}
		}
		return dst, false
	}
	dst = dst[:n+1]
	for i := 0; i < n && c.err == nil; i++ {
		if c.array() != 2 {
			c.fail(errPairs)
		}
		dst[i] = uint32(c.integer())
		dst[i+1] = uint32(c.integer())
	}
	return dst, true
}

// plainTokens reads unsigned integers of up to 32 bits into dst, and returns
// how many it could. Token ids are most of an event's bytes, and their widths
// vary at random, so it does not branch on the width. It takes each next tag
// from the word that it has already loaded, to shorten the chain of loads.
func (c *cursor) plainTokens(dst []uint32) int {
	data, at, n := c.data, uint(0), 0
	if len(data) < 8 {
		return 0
	}
	forms, last := &tokenForms, uint(len(data)-8)
	for tag := data[0]; n < len(dst) && at <= last; n++ {
		form := &forms[tag]
		if form.size == 0 {
			break
		}
		word := binary.BigEndian.Uint64(data[at:at+8]) >> (form.shift & 63)
		tag, dst[n] = byte(word), uint32(word>>8)&form.mask
		at += uint(form.size)
	}
	c.data = data[at:]
	return n
}

// A tokenForm says how to cut an unsigned integer, and the byte after it, out
// of the 8 bytes that start at its tag.
type tokenForm struct {
	size, shift uint8
	mask        uint32
}

// tokenForms has the form of each tag. A size of 0 marks any other kind of value.
var tokenForms = func() (forms [256]tokenForm) {
	for tag := range 0x80 {
		forms[tag] = tokenForm{size: 1, shift: 48, mask: 0x7f}
	}
	for tag := tagUint8; tag <= tagUint32; tag++ {
		width := uint8(1) << (tag - tagUint8)
		forms[tag] = tokenForm{size: 1 + width, shift: 48 - 8*width, mask: uint32(uint64(1)<<(8*width) - 1)}
	}
	return forms
}()
