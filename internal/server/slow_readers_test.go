package server_test

import (
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/server"
)

func TestRepliesThatFindNoRoomAreRelayedAsTheyCome(t *testing.T) {
	t.Parallel()
	padding := strings.Repeat("x", 900<<10)
	replies := map[string]string{
		chatPath:        `{"choices":[{"message":{"content":"` + padding + `"}}],"usage":{"prompt_tokens":5,"completion_tokens":700}}`,
		"/v1/responses": token + `data: {"response":{"text":"` + padding + `"},"type":"response.completed"}` + "\n\n",
	}
	rest := make(chan struct{})
	stub := startStub(t, func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		if r.URL.Path != chatPath {
			w.Header().Set("Content-Type", "text/event-stream")
		}
		reply := replies[r.URL.Path]
		_, _ = io.WriteString(w, reply[:len(reply)/2])
		w.(http.Flusher).Flush()
		select {
		case <-rest:
			_, _ = io.WriteString(w, reply[len(reply)/2:])
		case <-r.Context().Done():
		}
	})
	r := start(t, []string{stub.URL}, func(c *server.Config) { c.Proxy.MaxBody, c.Proxy.MaxBodyMemory = 1<<20, 1<<20 })
	for path, body := range map[string]string{chatPath: unstreamed, "/v1/responses": streamed} {
		resp, err := r.open(t.Context(), http.MethodPost, r.URL+path, body)
		if err != nil {
			t.Fatal(err)
		}
		defer resp.Body.Close()
		first := make([]byte, 200<<10) // It would never come if the router held it all.
		if _, err := io.ReadFull(resp.Body, first); err != nil {
			t.Fatal(err)
		}
		if path == chatPath && r.inFlight() != 0 {
			t.Error("a reply that is made still counts as its worker's load")
		}
		if got := r.post(path, `{"model":"none"}`+strings.Repeat(" ", 700<<10)); got.status != http.StatusNotFound {
			t.Errorf("%s: meanwhile a large request got %d %s", path, got.status, got.body)
		}
		rest <- struct{}{}
		if last, err := io.ReadAll(resp.Body); err != nil || string(first)+string(last) != replies[path] {
			t.Errorf("%s: got %d bytes, and %v", path, len(first)+len(last), err)
		}
	}
	r.awaitMetric("stoker_requests_total", 2, `code="200"`)
	if output := r.metric("stoker_tokens_total", "output"); output < 700 {
		t.Errorf("%v output tokens were counted", output)
	}
}
