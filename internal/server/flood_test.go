package server_test

import (
	"io"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stoker-llm/stoker/internal/server"
)

func TestAFloodThatWaitsKeepsNobodyOut(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		clients, bodyBytes, refused int
		edit                        func(*server.Config)
	}{
		"the workers":           {120, 0, 0, func(*server.Config) {}},
		"the memory for bodies": {30, 20 << 10, 0, func(c *server.Config) { c.Proxy.MaxBody, c.Proxy.MaxBodyMemory = 64<<10, 256<<10 }},
		"the connections":       {40, 0, 25, func(c *server.Config) { c.MaxConnections = 30 }},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var reached atomic.Int32
			release := make(chan struct{})
			stub := startStub(t, func(w http.ResponseWriter, r *http.Request) {
				if body, _ := io.ReadAll(r.Body); strings.Contains(string(body), "nightly") {
					reached.Add(1)
					select {
					case <-release:
					case <-r.Context().Done():
					}
				}
				_, _ = io.WriteString(w, `{"choices":[{"message":{"content":"Hi"}}]}`)
			})
			r := start(t, []string{stub.URL}, c.edit, newRules(t, "classes: {batch: {priority: -50, slo-ttft: 0}}").use)
			body := func(text string) string {
				return `{"model":"m","messages":[{"role":"user","content":"` + text + `"}]}` + strings.Repeat(" ", c.bodyBytes)
			}
			var flood sync.WaitGroup
			var served, refused atomic.Int32
			defer flood.Wait()
			finish := sync.OnceFunc(func() { close(release) })
			defer finish()
			for i := range c.clients {
				id := strings.Repeat("x", i+1)
				flood.Go(func() {
					switch got := r.post(chatPath, body("nightly "+id), "X-Stoker-Class", "batch", "X-Request-Id", id); got.status {
					case http.StatusOK:
						served.Add(1)
					case http.StatusTooManyRequests:
						refused.Add(1)
					}
				})
				r.await("its arrival", func() bool {
					return r.do(http.MethodGet, r.AdminURL+"/decisions?id="+id, nil).get("decisions.0").Exists()
				})
			}
			r.await("the flood's start", func() bool { return reached.Load() > 0 && int(refused.Load()) >= c.refused })
			if c.bodyBytes == 0 && c.refused == 0 {
				r.await("the flood in the metric", func() bool { return r.metric("stoker_model_queue_requests", `class="batch"`) > 0 })
			}
			r.ok(chatPath, body("Hello"))
			if c.refused == 0 && int(reached.Load()) == c.clients {
				t.Error("the other request did not pass any of the flood")
			}
			finish()
			flood.Wait()
			if int(refused.Load()) != c.refused || int(served.Load()) != c.clients-c.refused {
				t.Errorf("of %d, %d were served and %d refused", c.clients, served.Load(), refused.Load())
			}
		})
	}
}
