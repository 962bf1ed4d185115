package access

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
)

// A refusal is an error that a port gives before any route is known. Its body
// reads as OpenAI's, as Anthropic's and as the admin API's.
type refusal struct {
	status  int
	message string
}

func (f refusal) body() []byte {
	kind := "invalid_request_error"
	switch f.status {
	case http.StatusUnauthorized:
		kind = "authentication_error"
	case http.StatusForbidden:
		kind = "permission_error"
	case http.StatusServiceUnavailable:
		kind = "server_error"
	}
	data, _ := json.Marshal(map[string]any{"type": "error", "error": map[string]string{"type": kind, "message": f.message}}) // Strings cannot fail.
	return append(data, '\n')
}

func (f refusal) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(f.status)
	_, _ = w.Write(f.body()) // A client that has left needs no error.
}

// send writes a whole reply, on a connection that is about to close.
func (f refusal) send(w io.Writer) error {
	body := f.body()
	_, err := fmt.Fprintf(w, "HTTP/1.1 %d %s\r\nContent-Type: application/json\r\nContent-Length: %d\r\nConnection: close\r\n\r\n%s",
		f.status, http.StatusText(f.status), len(body), body)
	return err
}
