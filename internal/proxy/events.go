package proxy

import (
	"bytes"
	"cmp"
	"errors"
	"net/http"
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
func (r *relay) sift(events []byte) ([]byte, *attemptError) {
	out, stitching := events[:0], r.body.stitching()
	if stitching {
		out = nil
	}
	for len(events) > 0 && (!stitching || !r.reader.ended) { // Nothing can be stitched on after the end.
		event, data := firstEvent(events)
		if events = events[len(event):]; data == "" || isPing(data) {
			out = append(out, event...)
			continue
		}
		if e := r.engineFailure(event, data); e != nil {
			return out, e
		}
		r.reader.readEvent(data)
		switch {
		case r.hides(data):
			continue
		case stitching && r.reader.failure == 0:
			var err error
			if out, err = r.body.transcript.Stitch(out, data); err != nil {
				return out, &attemptError{cause: err}
			}
			continue
		case r.body.transcript != nil:
			r.body.transcript.Note(data)
		}
		out, r.out.sent = append(out, event...), someEvents
	}
	return out, nil
}

// engineFailure returns an error for an event that says the engine has failed, as vLLM's does when its core dies.
func (r *relay) engineFailure(event []byte, data string) *attemptError {
	switch {
	case r.reader.ended || r.reader.failure != 0:
	case isError(data):
		if status := errorStatus(data); !r.final(status) {
			return &attemptError{cause: errErrorEvent, status: status, event: bytes.Clone(event)}
		}
	case r.out.sent != someEvents && data == "[DONE]":
		return &attemptError{cause: errNoAnswer, status: http.StatusBadGateway}
	case r.endpoint.chunked() && isAborted(data):
		return &attemptError{cause: errAborted}
	}
	return nil
}

// isPing knows an event that only keeps the connection open.
func isPing(data string) bool {
	const longest = 64
	if len(data) > longest || data == "[DONE]" {
		return false
	}
	kind := gjson.Get(data, "type").Str
	return data[0] != '{' || data == "{}" || kind == "ping" || kind == "keepalive"
}

// clientErrors gives the status for each name that the APIs have for an error that is not the server's.
var clientErrors = map[string]int{
	"invalid_request_error": http.StatusBadRequest, "invalid_prompt": http.StatusBadRequest, "context_length_exceeded": http.StatusBadRequest,
	"BadRequestError":      http.StatusBadRequest,
	"authentication_error": http.StatusUnauthorized, "permission_error": http.StatusForbidden,
	"not_found_error": http.StatusNotFound, "request_too_large": http.StatusRequestEntityTooLarge,
	"rate_limit_error": http.StatusTooManyRequests, "rate_limit_exceeded": http.StatusTooManyRequests,
}

// errorStatus returns the 4xx status that an error of any API stands for, or else 502.
func errorStatus(data string) int {
	for _, path := range []string{"error.code", "response.error.code", "code", "error.type", "type"} {
		code := gjson.Get(data, path)
		switch status := cmp.Or(int(code.Int()), clientErrors[code.Str]); status / 100 {
		case 4:
			return status
		case 5:
			return http.StatusBadGateway
		}
	}
	return http.StatusBadGateway
}

// isError knows the error of any API, as an event or as a whole reply. Older engines send the error's own members flat.
func isError(data string) bool {
	if !strings.Contains(data, `"error"`) && !strings.HasPrefix(data, `{"detail":`) {
		return false
	}
	for key, value := range gjson.Parse(data).ForEach {
		switch key.Str {
		case "error", "detail":
			if value.IsObject() || value.Str != "" {
				return true
			}
		case "type", "object":
			if value.Str == "error" || value.Str == "response.failed" {
				return true
			}
		}
	}
	return false
}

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
func (r *relay) hides(data string) bool {
	if !r.hidesUsage || !strings.Contains(data, `_tokens"`) {
		return false
	}
	// An engine that puts usage in other chunks is set to send it unasked.
	r.hidesUsage = gjson.Get(data, "choices").Raw == "[]"
	return r.hidesUsage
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
