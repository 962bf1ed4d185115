package wire

import (
	"encoding/binary"
	"errors"
	"math"
)

// A reader takes fields off the front of a message. After a failure every field is zero.
type reader struct {
	data   []byte
	failed bool
}

func (r *reader) fail() { r.data, r.failed = nil, true }

func (r *reader) bytes(n int) []byte {
	if n < 0 || n > len(r.data) {
		r.fail()
		return nil
	}
	field := r.data[:n]
	r.data = r.data[n:]
	return field
}

func (r *reader) rest() []byte { return r.bytes(len(r.data)) }

func (r *reader) byte() byte {
	if field := r.bytes(1); !r.failed {
		return field[0]
	}
	return 0
}

func (r *reader) uint64() uint64 {
	if field := r.bytes(8); !r.failed {
		return binary.LittleEndian.Uint64(field)
	}
	return 0
}

func (r *reader) uvarint() uint64 {
	value, n := binary.Uvarint(r.data)
	if n <= 0 {
		r.fail()
		return 0
	}
	r.data = r.data[n:]
	return value
}

func (r *reader) varint() int64 {
	zigzag := r.uvarint()
	return int64(zigzag>>1) ^ -int64(zigzag&1)
}

// count reads a number that must not exceed limit.
func (r *reader) count(limit int) int {
	n := r.uvarint()
	if n > uint64(limit) {
		r.fail()
		return 0
	}
	return int(n)
}

// id reads an event id or a counter, to which it is safe to add.
func (r *reader) id() uint64 { return uint64(r.count(math.MaxInt64)) }

func (r *reader) finish() error {
	if r.failed || len(r.data) > 0 {
		return errors.New("the message is cut short, too long, or has a number out of range")
	}
	return nil
}
