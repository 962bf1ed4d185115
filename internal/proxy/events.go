package proxy

import (
	"bytes"
	"errors"
	"strings"

	"github.com/tidwall/gjson"
)

// An engine may say in a stream that it has failed.
var (
	errErrorEvent = errors.New("the engine sent an error event")
	errAborted    = errors.New("the engine aborted the request")
)

// sift reads whole events and returns those for the client, in the same memory
// unless a migration rewrites them. It stops at one after which the reply is of no more use.
func (x *exchange) sift(events []byte) ([]byte, *setback) {
	out, stitching := events[:0], x.transcript != nil && x.transcript.Stitching()
	if stitching {
		out = nil
	}
	for len(events) > 0 {
		event, data := firstEvent(events)
		if events = events[len(event):]; data == "" {
			out = append(out, event...)
			continue
		}
		if s := x.engineSetback(event, data); s != nil {
			return out, s
		}
		x.reader.readEvent(data)
		switch {
		case x.hides(data):
			continue
		case stitching && !x.reader.failed:
			var err error
			if out, err = x.transcript.Stitch(out, data); err != nil {
				return out, &setback{cause: err}
			}
			continue
		case x.transcript != nil:
			x.transcript.Note(data)
		}
		out, x.sent = append(out, event...), someEvents
	}
	return out, nil
}

// engineSetback returns a setback for an event that says the engine has failed, as vLLM's does when its core dies.
func (x *exchange) engineSetback(event []byte, data string) *setback {
	switch {
	case !x.chunked() || x.reader.ended || x.reader.failed:
	case isError(data):
		if code := gjson.Get(data, "error.code").Int(); code < 400 || code >= 500 {
			return &setback{cause: errErrorEvent, words: bytes.Clone(event)}
		}
	case isAborted(data):
		return &setback{cause: errAborted}
	}
	return nil
}

func isError(data string) bool { return strings.HasPrefix(data, `{"error":`) }

// isAborted reports whether a chunk or a whole reply was cut off by its engine, as at
// a shutdown. A client that asks for token ids is a trainer, and goes on from there itself.
func isAborted(data string) bool {
	if !strings.Contains(data, `"abort"`) {
		return false
	}
	choice := gjson.Get(data, `choices.#(finish_reason=="abort")`)
	return choice.Exists() && !choice.Get("token_ids").IsArray()
}

// hides reports whether a chunk is the usage that only the router asked for.
func (x *exchange) hides(data string) bool {
	if !x.hidesUsage || !strings.Contains(data, `_tokens"`) {
		return false
	}
	// An engine that puts usage in other chunks is set to send it unasked.
	x.hidesUsage = gjson.Get(data, "choices").Raw == "[]"
	return x.hidesUsage
}

// firstEvent returns the first event with its blank line, and the data of its last data line.
func firstEvent(events []byte) (event []byte, data string) {
	n := 0
	for line := range bytes.Lines(events) {
		n += len(line)
		if text, ok := bytes.CutPrefix(line, []byte("data:")); ok {
			data = view(bytes.TrimSpace(text))
		} else if string(line) == "\n" || string(line) == "\r\n" {
			break
		}
	}
	return events[:n], data
}

// wholeEvents returns the length of the longest prefix of data that ends in a blank line.
func wholeEvents(data []byte) int {
	for end := len(data); end > 0; end = bytes.LastIndexByte(data[:end-1], '\n') + 1 {
		if bytes.HasSuffix(data[:end], []byte("\n\n")) || bytes.HasSuffix(data[:end], []byte("\n\r\n")) {
			return end
		}
	}
	return 0
}
