package proxy

import (
	"bytes"
	"errors"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/migrate"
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
		case x.hidesUsage && isOnlyUsage(data):
			continue
		case stitching && !isError(data) && !x.reader.failed:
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
	case x.transcript != nil && strings.Contains(data, `"abort"`) && gjson.Get(data, "choices.0.finish_reason").Str == "abort":
		if parsed, err := x.parse(); err == nil && x.transcript.Obstacle(parsed) == nil && migrate.Known(x.worker.Kind()) && x.request.Pin == "" {
			return &setback{cause: errAborted}
		}
	}
	return nil
}

func isError(data string) bool { return strings.HasPrefix(data, `{"error":`) }

func isOnlyUsage(data string) bool {
	return strings.Contains(data, `_tokens"`) && gjson.Get(data, "choices").Raw == "[]"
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
