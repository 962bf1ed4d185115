package upstream

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"strconv"

	"github.com/stoker-llm/stoker/internal/util/leanconn"
)

// A chunked reads a body in the chunked coding. Unlike net/http's reader, it keeps
// its place after leanconn.ErrNotReady, and never waits while it has bytes to return.
type chunked struct {
	source *bufio.Reader
	// left is what remains of a chunk's data. The line that follows is of the kind next.
	left         uint64
	next         lineKind
	trailerBytes int
	err          error
}

type lineKind uint8

const (
	sizeLine lineKind = iota
	dataEnd
	trailerLine
)

func (c *chunked) Read(b []byte) (n int, err error) {
	for err = c.err; err == nil; {
		if c.left == 0 {
			held, _ := c.source.Peek(c.source.Buffered())
			if end := bytes.IndexByte(held, '\n'); end >= 0 {
				err = c.readLine(held[:end])
				_, _ = c.source.Discard(end + 1) // It is held.
				continue
			} else if n > 0 {
				break
			}
			_, err = c.source.Peek(len(held) + 1)
		} else if n == len(b) || n > 0 && c.source.Buffered() == 0 {
			break
		} else {
			var more int
			more, err = c.source.Read(b[n:][:min(uint64(len(b)-n), c.left)])
			n, c.left = n+more, c.left-uint64(more)
		}
		switch {
		case err == nil:
		case errors.Is(err, leanconn.ErrNotReady):
			return n, err
		case errors.Is(err, io.EOF):
			err = io.ErrUnexpectedEOF
		}
	}
	c.err = err
	return n, err
}

// readLine takes a line without its last byte. It returns io.EOF for the one that ends the body.
func (c *chunked) readLine(line []byte) error {
	line, crlf := bytes.CutSuffix(line, []byte("\r"))
	switch {
	case c.next == trailerLine && len(line) == 0:
		return io.EOF
	case c.next == trailerLine:
		c.trailerBytes += len(line)
		if c.trailerBytes > maxHeadBytes {
			return errMalformed
		}
	case !crlf, c.next == dataEnd && len(line) > 0:
		return errMalformed
	case c.next == dataEnd:
		c.next = sizeLine
	default:
		digits, _, _ := bytes.Cut(line, []byte(";"))
		size, err := strconv.ParseUint(string(bytes.TrimRight(digits, " \t")), 16, 64)
		if err != nil {
			return errMalformed
		}
		c.left, c.next = size, dataEnd
		if size == 0 {
			c.next = trailerLine
		}
	}
	return nil
}
