package access

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"

	"github.com/stoker-llm/stoker/internal/util/httpjson"
)

// A refusal is an error that a port gives before any route is known. Its body
// reads as OpenAI's, as Anthropic's and as the admin API's.
type refusal struct {
	status  int
	message string
}

func (f refusal) body() any {
	kind := "invalid_request_error"
	switch f.status {
	case http.StatusUnauthorized:
		kind = "authentication_error"
	case http.StatusForbidden:
		kind = "permission_error"
	case http.StatusServiceUnavailable:
		kind = "server_error"
	}
	return map[string]any{"type": "error", "error": map[string]string{"type": kind, "message": f.message}}
}

func (f refusal) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	httpjson.Write(w, f.status, f.body())
}

// send writes a whole reply, on a connection that is about to close.
func (f refusal) send(w io.Writer) error {
	body, _ := json.Marshal(f.body()) // Strings cannot fail.
	body = append(body, '\n')
	_, err := fmt.Fprintf(w, "HTTP/1.1 %d %s\r\nContent-Type: application/json\r\nContent-Length: %d\r\nConnection: close\r\n\r\n%s",
		f.status, http.StatusText(f.status), len(body), body)
	return err
}
