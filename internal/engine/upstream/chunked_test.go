package upstream

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"net/http/httputil"
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/util/leanconn"
)

// A halting gives its text in pieces, and is not ready before each.
type halting struct {
	text  string
	piece int
	ready bool
}

func (h *halting) Read(b []byte) (int, error) {
	h.ready = !h.ready
	if h.ready {
		return 0, leanconn.ErrNotReady
	} else if h.text == "" {
		return 0, io.EOF
	}
	n := copy(b, h.text[:min(h.piece, len(h.text))])
	h.text = h.text[n:]
	return n, nil
}

// decode returns the body, and what follows it.
func decode(text string, piece, readSize int) (body, rest string, err error) {
	source := &halting{text: text, piece: piece}
	c := chunked{source: bufio.NewReaderSize(source, 2048)}
	var all []byte
	for buffer := make([]byte, readSize); err == nil || errors.Is(err, leanconn.ErrNotReady); {
		var n int
		n, err = c.Read(buffer)
		all = append(all, buffer[:n]...)
	}
	held, _ := c.source.Peek(c.source.Buffered())
	return string(all), string(held) + source.text, err
}

var chunkedBodies = []struct {
	text, body string
	err        error
}{
	{"2\r\nab\r\nA\r\n0123456789\r\n0\r\n\r\n", "ab0123456789", io.EOF},
	{"2 ;x=y\r\n\r\n\r\n000\r\nA: b\r\nC: d\r\n\r\n", "\r\n", io.EOF},
	{"1000\r\n" + strings.Repeat("x", 4096) + "\r\n0\r\n\r\n", strings.Repeat("x", 4096), io.EOF},
	{"2\r\nab\r\n", "ab", io.ErrUnexpectedEOF},
	{"3\r\nab", "ab", io.ErrUnexpectedEOF},
	{"0\r\n", "", io.ErrUnexpectedEOF},
	{"1\r\nab\r\n0\r\n\r\n", "a", errMalformed},
	{"2\nab\r\n0\r\n\r\n", "", errMalformed},
	{"-2\r\nab\r\n", "", errMalformed},
	{"\r\n", "", errMalformed},
	{"10000000000000000\r\n", "", errMalformed},
	{"1;" + strings.Repeat("x", 2048) + "\r\n", "", bufio.ErrBufferFull},
}

func TestAChunkedBodyIsReadHoweverItIsCut(t *testing.T) {
	for _, c := range chunkedBodies {
		next := ""
		if errors.Is(c.err, io.EOF) {
			next = "HTTP"
		}
		for _, piece := range []int{1, 2, 3, 7, 1 << 20} {
			for _, readSize := range []int{1, 5, 8192} {
				if body, rest, err := decode(c.text+next, piece, readSize); body != c.body || !errors.Is(err, c.err) || next != "" && rest != next {
					t.Errorf("%.40q in pieces of %d gave %.40q, %.40q and %v", c.text, piece, body, rest, err)
				}
			}
		}
	}
	if _, _, err := decode("0\r\n"+strings.Repeat("A: b\r\n", maxHeadBytes), 1<<20, 1); !errors.Is(err, errMalformed) {
		t.Errorf("endless trailers gave %v", err)
	}
}

func FuzzChunked(f *testing.F) {
	for _, c := range chunkedBodies {
		f.Add(c.text, uint8(2), uint8(4))
	}
	f.Fuzz(func(t *testing.T, text string, piece, readSize uint8) {
		body, _, err := decode(text, int(piece)+1, int(readSize)+1)
		if whole, _, wholeErr := decode(text, len(text), 1<<12); body != whole || !errors.Is(err, wholeErr) {
			t.Fatalf("got %q and %v in pieces, but %q and %v whole", body, err, whole, wholeErr)
		}
		if want, theirs := io.ReadAll(httputil.NewChunkedReader(strings.NewReader(text))); errors.Is(err, io.EOF) && theirs == nil && body != string(want) {
			t.Fatalf("got %q, want %q", body, want)
		}
		var coded bytes.Buffer
		w := httputil.NewChunkedWriter(&coded)
		for part := range strings.SplitAfterSeq(text, "\n") {
			_, _ = io.WriteString(w, part)
		}
		w.Close()
		if body, _, err := decode(coded.String()+"\r\n", int(piece)+1, int(readSize)+1); body != text || !errors.Is(err, io.EOF) {
			t.Fatalf("coded by net/http, it gave %q and %v", body, err)
		}
	})
}
