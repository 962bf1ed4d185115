package activity

import (
	"encoding/binary"
	"math"
	"strings"
)

const (
	// maxRecord bounds an encoded decision. Its names are cut as far as that takes, but never its id.
	maxRecord = 640
	// MaxID is the length of the longest id that the front door gives a request.
	MaxID = 128
	// longestName is enough for any worker's id.
	longestName = 255
	ellipsis    = "…"
)

// A codec writes a decision's fields as bytes, or reads them back, so that one list of fields serves for both.
type codec struct {
	data    []byte
	reading bool
	longest int // Of the names that are written.
}

// encode appends the decision to an empty buffer, in at most maxRecord bytes.
func (d *decision) encode(buffer []byte) []byte {
	for longest := longestName; ; longest = longest * 3 / 4 {
		c := codec{data: buffer, longest: longest}
		if d.code(&c); len(c.data) <= maxRecord || longest == 0 {
			return c.data
		}
	}
}

// decode reads what encode wrote, and returns the bytes after it.
func (d *decision) decode(data []byte) (rest []byte) {
	c := codec{data: data, reading: true}
	d.code(&c)
	return c.data
}

func (d *decision) code(c *codec) {
	c.text(&d.id, MaxID)
	for _, name := range [...]*string{&d.route, &d.model, &d.origin.Alias, &d.origin.Class, &d.origin.Key, &d.origin.Tenant, &d.fetchedFrom, &d.barred.Worker} {
		c.text(name, c.longest)
	}
	c.text(&d.refusal, 32)
	c.flags(&d.placed, &d.pinned, &d.light, &d.blind, &d.counted)
	for _, n := range [...]*int64{&d.arrived, &d.took, &d.ttft, &d.wait} {
		number(c, n, math.MaxInt64)
	}
	for _, n := range [...]*int{
		&d.status, &d.attempts, &d.retries, &d.migrations, &d.cached, &d.output, &d.transferred, &d.candidates, &d.occupancy,
		&d.prompt, &d.confirmed, &d.predicted, &d.held, &d.elsewhere, &d.fetched, &d.expected, &d.barred.Tokens,
	} {
		number(c, n, 1<<28-1)
	}
	number(c, &d.barred.By, math.MaxUint8)
	for i := range d.tries() {
		t := &d.tried[i]
		c.text(&t.Worker, c.longest)
		c.text(&t.Prefiller, c.longest)
		c.flags(&t.PrefillerFailed)
		number(c, &t.Rank, math.MaxUint16)
		number(c, &t.PrefillerRank, math.MaxUint16)
		number(c, &t.Status, 999)
		number(c, &t.Result, math.MaxUint8)
		number(c, &t.Fault, math.MaxUint8)
		number(c, &t.Began, math.MaxInt64)
		number(c, &t.Ended, math.MaxInt64)
	}
}

// number codes a value, which is taken to lie between 0 and most.
func number[T ~int | ~int64 | ~uint32 | ~uint8](c *codec, value *T, most T) {
	if !c.reading {
		c.data = binary.AppendUvarint(c.data, uint64(min(max(*value, 0), most)))
		return
	}
	n, size := binary.Uvarint(c.data)
	*value, c.data = T(n), c.data[size:]
}

func (c *codec) flags(flags ...*bool) {
	var bits uint8
	for i, flag := range flags {
		if *flag {
			bits |= 1 << i
		}
	}
	number(c, &bits, math.MaxUint8)
	for i, flag := range flags {
		*flag = bits>>i&1 == 1
	}
}

// text codes up to so many bytes of a string. One that was cut is read back with an ellipsis.
func (c *codec) text(s *string, longest int) {
	length := min(len(*s), longest)
	head := 2 * length
	if length < len(*s) {
		head++
	}
	number(c, &head, math.MaxInt)
	if !c.reading {
		c.data = append(c.data, (*s)[:length]...)
		return
	}
	*s, c.data = string(c.data[:head/2]), c.data[head/2:]
	if head%2 == 1 {
		*s = strings.ToValidUTF8(*s, "") + ellipsis
	}
}
