package agent

import (
	"errors"
	"fmt"
	"io"
	"mime"
	"net/http"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/stoker-llm/stoker/internal/util/httpjson"
)

const (
	// maxPush bounds a body. The tokens of a prompt of two million fit.
	maxPush = 16 << 20
	// maxPushMemory bounds the bytes of all the bodies that are held, and pushTimeout how long one may take to arrive.
	maxPushMemory = 4 * maxPush
	pushTimeout   = 30 * time.Second
)

var errPushMemory = fmt.Errorf("the agent is at its limit of %d bytes of pushes held at once", maxPushMemory)

// An intake reads the bodies that an engine pushes.
type intake struct {
	held   atomic.Int64
	taking sync.Mutex // A body takes several times its size to parse.
}

// A meter counts a body's bytes as they arrive.
type meter struct {
	io.ReadCloser
	held  *atomic.Int64
	bytes int64
}

func (m *meter) Read(b []byte) (int, error) {
	n, err := m.ReadCloser.Read(b)
	m.bytes += int64(n)
	if m.held.Add(int64(n)) > maxPushMemory {
		return n, errPushMemory
	}
	return n, err
}

// route makes a route of a function that takes all of a body or none of it.
func (in *intake) route(take func(body []byte) error) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		// A web page cannot send this type to another origin unasked.
		if kind, _, _ := mime.ParseMediaType(r.Header.Get("Content-Type")); kind != "application/json" {
			httpjson.Error(w, http.StatusUnsupportedMediaType, errors.New("the Content-Type must be application/json"))
			return
		}
		_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(pushTimeout)) // It fails only when closed.
		metered := &meter{ReadCloser: r.Body, held: &in.held}
		defer func() { in.held.Add(-metered.bytes) }()
		r.Body = metered
		body, status, err := httpjson.ReadBody(r, maxPush)
		switch {
		case errors.Is(err, errPushMemory):
			status = http.StatusTooManyRequests
			w.Header().Set("Retry-After", "1")
		case errors.Is(err, os.ErrDeadlineExceeded):
			status, err = http.StatusRequestTimeout, fmt.Errorf("the body did not arrive within %v", pushTimeout)
		case err == nil:
			status, err = http.StatusBadRequest, in.inTurn(take, body)
		}
		if err != nil {
			httpjson.Error(w, status, fmt.Errorf("%.400s", err.Error())) // It may quote the body.
			return
		}
		w.WriteHeader(http.StatusNoContent)
	}
}

func (in *intake) inTurn(take func(body []byte) error, body []byte) error {
	in.taking.Lock()
	defer in.taking.Unlock()
	return take(body)
}
