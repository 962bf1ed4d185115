// Package httpjson writes the JSON replies of the control ports, and reads their bodies.
package httpjson

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
)

// Write sends a value as one line of JSON. The rules are those of encoding/json,
// not of its v2: a nil list is null, and omitempty leaves out 0 and false. For
// other rules, pass the encoded text as a jsontext.Value.
func Write(w http.ResponseWriter, status int, value any) {
	text, err := json.Marshal(value)
	if err != nil {
		Error(w, http.StatusInternalServerError, err)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_, _ = w.Write(append(text, '\n')) // A client that has left needs no reply.
}

// Error sends {"error":{"message":…}}.
func Error(w http.ResponseWriter, status int, err error) {
	Write(w, status, map[string]any{"error": map[string]string{"message": err.Error()}})
}

// A Handler returns a status, and either an error or a value to send.
type Handler func(*http.Request) (int, any)

func (h Handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	status, reply := h(r)
	if err, failed := reply.(error); failed {
		Error(w, status, err)
		return
	}
	Write(w, status, reply)
}

// ReadBody returns a body of at most limit bytes, or the status and error with which to refuse it.
func ReadBody(r *http.Request, limit int64) (body []byte, status int, err error) {
	if r.ContentLength <= limit { // A client that awaits 100 Continue is otherwise spared the upload.
		body, err = io.ReadAll(http.MaxBytesReader(nil, r.Body, limit))
	}
	if _, over := errors.AsType[*http.MaxBytesError](err); over || r.ContentLength > limit {
		return nil, http.StatusRequestEntityTooLarge, fmt.Errorf("the request body is over the limit of %d bytes", limit)
	}
	if err != nil {
		return nil, http.StatusBadRequest, err
	}
	return body, http.StatusOK, nil
}
