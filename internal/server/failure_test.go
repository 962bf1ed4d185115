package server_test

import (
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/prompt/builtin"
	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

func TestARequestThatKillsEnginesStopsAtMaxRetries(t *testing.T) {
	var poisoned atomic.Int32
	var urls []string
	for range 5 {
		var stub atomic.Pointer[httptest.Server]
		stub.Store(startStub(t, func(_ http.ResponseWriter, r *http.Request) {
			if r.URL.Query().Has("poison") {
				poisoned.Add(1)
				stub.Load().Listener.Close()
				panic(http.ErrAbortHandler)
			}
		}))
		urls = append(urls, stub.Load().URL)
	}
	r := start(t, urls)
	for _, url := range urls { // Leave a kept connection to each.
		r.ok(chatPath, `{"model":"m"}`, "X-Stoker-Worker", id(url))
	}
	if got := r.post(chatPath+"?poison", `{"model":"m"}`); got.status != 502 || poisoned.Load() != 4 {
		t.Errorf("got %d after %d engines had it", got.status, poisoned.Load())
	}
}

// startAiling starts a stub that hands its health checks, and every POST, to the test.
func startAiling(t *testing.T, handle http.HandlerFunc) string {
	mux := startStub(t, handle).Config.Handler.(*http.ServeMux)
	mux.HandleFunc("GET /health", handle)
	stub := httptest.NewServer(mux)
	t.Cleanup(stub.Close)
	return stub.URL
}

func TestAnUnhealthyEngineStaysOut(t *testing.T) {
	var refusals atomic.Int32
	var unhealthy atomic.Bool
	url := startAiling(t, func(w http.ResponseWriter, _ *http.Request) {
		if unhealthy.Load() {
			refusals.Add(1)
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	})
	r := start(t, []string{url})
	unhealthy.Store(true)
	r.await("several failed checks", func() bool { return refusals.Load() > 4 })
	if state, readies := r.workers()[id(url)].State, strings.Count(r.log.String(), "worker ready"); state != "down" || readies != 1 {
		t.Errorf("the worker is %s, and has been ready %d times", state, readies)
	}
	unhealthy.Store(false)
	r.await("its return", r.Fleet.Ready)
}

func TestFaultTimeOutsOnAFrozenEngine(t *testing.T) {
	t.Parallel() // It waits for several health checks to time out.
	var frozen atomic.Bool
	url := startAiling(t, func(_ http.ResponseWriter, r *http.Request) {
		if _, _ = io.Copy(io.Discard, r.Body); r.Method == http.MethodPost || frozen.Load() {
			frozen.Store(true)
			<-r.Context().Done()
		}
	})
	r := start(t, []string{url}, func(c *server.Config) { c.Proxy.StreamIdleTimeout = time.Second })
	if got := r.post(chatPath, `{"model":"m"}`); got.status != 504 {
		t.Errorf("got %d %s", got.status, got.body)
	}
	r.await("the release", func() bool { return r.inFlight() == 0 })
}

func TestStreamsThatFailQuietly(t *testing.T) {
	const engineError = "data: {\"error\":{\"message\":\"out of memory\"}}\n\ndata: [DONE]\n\n"
	stub := startStub(t, func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		switch r.URL.RawQuery {
		case "error":
			emit(w, token+engineError)
		case "late":
			emit(w, "data: {\"type\":\"response.created\"}\n\n")
			time.Sleep(1500 * time.Millisecond)
			panic(http.ErrAbortHandler)
		default: // Only the close ends these.
			w.Header().Set("Transfer-Encoding", "identity")
			emit(w, token+map[string]string{"whole": "data: [DONE]\n\n"}[r.URL.RawQuery])
		}
	})
	r := start(t, []string{stub.URL}, func(c *server.Config) { c.Proxy.StreamIdleTimeout = 300 * time.Millisecond })
	for target, want := range map[string]string{
		chatPath + "?error": token + engineError, chatPath + "?whole": token + "data: [DONE]\n\n",
		chatPath + "?cut": "worker_failed", "/v1/responses?late": "worker_failed",
	} {
		if got := r.post(target, streamed).body; !strings.Contains(got, want) {
			t.Errorf("%s gave %q", target, got)
		}
	}
	if failed, served := r.metric("stoker_requests_total", `code="502"`), r.metric("stoker_requests_total", `code="200"`); failed != 3 || served != 1 {
		t.Errorf("counted %v as failed and %v as served", failed, served)
	}
}

func TestBodiesHeldAtOnceAreBounded(t *testing.T) {
	held := make(chan struct{})
	stub := startStub(t, func(http.ResponseWriter, *http.Request) { <-held })
	r := start(t, []string{stub.URL}, func(c *server.Config) { c.Proxy.MaxBody, c.Proxy.MaxBodyMemory = 5000, 6000 })
	body, first := `{"model":"m"}`+strings.Repeat(" ", 4000), make(chan reply)
	go func() { first <- r.ok(chatPath, body) }()
	r.await("the first request", func() bool { return r.inFlight() == 1 })
	if got := r.post(chatPath, body); got.status != 429 || !strings.Contains(got.body, "--max-body-memory") {
		t.Errorf("got %d %s", got.status, got.body)
	}
	close(held)
	<-first
	r.ok(chatPath, body)
}

func TestMistakesInSetUpAreNamed(t *testing.T) {
	codec, err := prompt.Load(t.Context(), builtin.Model)
	if err != nil {
		t.Fatal(err)
	}
	_, urls := startMocks(t, 1, mock.Config{})
	r := start(t, urls, func(c *server.Config) { c.Fleet.Codecs = map[string]*prompt.Codec{"typo": codec} })
	if !strings.Contains(r.log.String(), `no worker serves" model=typo`) {
		t.Error("a tokenizer for an absent model went unremarked")
	}
	r.do(http.MethodPost, r.AdminURL+"/workers", object{"spec": r.URL + ",id=self"})
	r.await("the router to list itself", func() bool { return r.workers()["self"].State == "ready" })
	if got := r.post(chatPath, chat("hello"), "X-Stoker-Worker", "self"); got.status != http.StatusLoopDetected {
		t.Errorf("a loop gave %d %s", got.status, got.body)
	}
	if got := r.do(http.MethodGet, r.AdminURL+"/explain", nil); got.status != 405 {
		t.Errorf("GET /explain gave %d", got.status)
	}
}
