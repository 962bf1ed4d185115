package server_test

import (
	"bufio"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/sim/mock"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

const (
	streamed = `{"model":"m","stream":true,"messages":[{"role":"user","content":"hi"}]}`
	token    = "data: {\"type\":\"x_delta\",\"choices\":[{\"delta\":{\"content\":\"a\"}}]}\n\n"
)

// emit sends one chunk of an event stream.
func emit(w http.ResponseWriter, chunk string) {
	w.Header().Set("Content-Type", "text/event-stream; charset=utf-8")
	_, _ = io.WriteString(w, chunk)
	w.(http.Flusher).Flush()
}

func TestFaultDroppedFields(t *testing.T) {
	const body = "{ \"seed\":18446744073709551615,\"z\":null ,\r\n\"model\":\"m\",\"return_token_ids\":true,\"t\":1.0e0," +
		`"messages":[{"role":"user","content":"<é\u00e9\ud83d>","x":{"b":[],"a":null}}]}` + "\n"
	stub := startStub(t, func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("X-Seen", fmt.Sprint(r.URL.RawQuery, r.Header["X-Custom"], r.Header["Authorization"], r.Header["X-Private"], r.Header["X-Stoker-Priority"]))
		w.Header().Set("Content-Type", "application/problem+json")
		got, _ := io.ReadAll(r.Body)
		w.WriteHeader(http.StatusUnprocessableEntity)
		_, _ = w.Write(got)
	})
	r := start(t, []string{stub.URL})
	for _, path := range []string{chatPath, "/v1/completions", "/v1/responses", "/v1/messages", "/v1/embeddings", "/v1/rerank"} {
		got := r.post(path+"?a=%20b", body, "X-Custom", "1", "Authorization", "Bearer k", "Connection", "x-private", "X-Private", "1", "X-Stoker-Priority", "5")
		if got.status != 422 || got.body != body || got.header.Get("Content-Type") != "application/problem+json" || got.worker() != id(stub.URL) {
			t.Errorf("%s: got %d %q %v", path, got.status, got.body, got.header)
		}
		if seen := got.header.Get("X-Seen"); seen != "a=%20b[1] [Bearer k] [] []" {
			t.Errorf("%s: the engine saw %s", path, seen)
		}
	}
	if r.workers()[id(stub.URL)].State != "ready" {
		t.Error("a client's error was held against the worker")
	}
}

func TestEachChunkIsFlushedAtOnce(t *testing.T) {
	for name, chunks := range map[string][]string{
		"text/event-stream": {
			": ping\n\n", token, "data: {\"tool_calls\":[{\"index\":1}]}\r\n\r\n", "data: " + strings.Repeat("x", 3<<20) + "\n\n", token + token, "data: [DONE]\n\n",
		},
		"application/x-ndjson": {"{}\n", "{", "}\n"},
	} {
		next := make(chan struct{})
		stub := startStub(t, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Type", name)
			for _, chunk := range append([]string{""}, chunks...) {
				_, _ = io.WriteString(w, chunk)
				w.(http.Flusher).Flush()
				select {
				case <-next:
				case <-r.Context().Done():
				}
			}
		})
		r := start(t, []string{stub.URL})
		ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
		defer cancel()
		resp, err := r.open(ctx, http.MethodPost, r.URL+chatPath, streamed)
		if err != nil {
			t.Fatal(err)
		}
		defer resp.Body.Close()
		for _, want := range chunks {
			next <- struct{}{}
			got := make([]byte, len(want))
			if _, err := io.ReadFull(resp.Body, got); err != nil || string(got) != want {
				t.Fatalf("%s: got %.80q, %v; want %.80q", name, got, err, want)
			}
		}
		close(next)
		if rest, err := io.ReadAll(resp.Body); len(rest) > 0 || err != nil {
			t.Errorf("%s: after the last chunk came %q, %v", name, rest, err)
		}
	}
}

func TestFaultSSEErrors(t *testing.T) {
	stub := startStub(t, func(w http.ResponseWriter, _ *http.Request) {
		emit(w, strings.Repeat(token, 5)+`data: {"choi`)
		panic(http.ErrAbortHandler)
	})
	r := start(t, []string{stub.URL})
	for path, want := range map[string][2]string{
		chatPath:        {`data: {"error":{"code":"worker_failed"`, "}\n\ndata: [DONE]\n\n"},
		"/v1/messages":  {"event: error\ndata: {\"error\":{\"message\":", "\"type\":\"api_error\"},\"type\":\"error\"}\n\n"},
		"/v1/responses": {"event: error\ndata: {\"code\":\"worker_failed\"", "\"type\":\"error\"}\n\n"},
	} {
		if got := r.post(path, streamed).body; !strings.HasPrefix(got, strings.Repeat(token, 5)+want[0]) || !strings.HasSuffix(got, want[1]) {
			t.Errorf("%s: %q", path, got)
		}
	}
	if got := r.metric("stoker_requests_total", `code="502"`); got != 3 || r.inFlight() != 0 {
		t.Errorf("%v failures counted, %d in flight", got, r.inFlight())
	}
}

func TestFaultSSETermination(t *testing.T) {
	for path, last := range map[string]string{
		chatPath:        "data: [DONE]\n\n",
		"/v1/messages":  "event: message_stop\ndata: {\"type\":\"message_stop\"}\n\n",
		"/v1/responses": "event: response.completed\ndata: {\"type\":\"response.completed\"}\n\n",
	} {
		stub := startStub(t, func(w http.ResponseWriter, _ *http.Request) {
			emit(w, token+last)
			panic(http.ErrAbortHandler)
		})
		if got := start(t, []string{stub.URL}).post(path, streamed).body; got != token+last {
			t.Errorf("%s: %q", path, got)
		}
	}
}

func TestAnUnstreamedReplyIsWholeOrAnError(t *testing.T) {
	stub := startStub(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Query().Has("large") {
			_, _ = io.WriteString(w, strings.Repeat(" ", 9<<20))
		}
		_, _ = io.WriteString(w, `{"choices":`)
		w.(http.Flusher).Flush()
		if r.URL.Query().Has("die") {
			panic(http.ErrAbortHandler)
		}
		_, _ = io.WriteString(w, "[]}")
	})
	r := start(t, []string{stub.URL})
	if got := r.post(chatPath+"?die", `{"model":"m"}`); got.status != 502 || got.get("error.code").Str != "worker_failed" {
		t.Errorf("a cut reply gave %d %s", got.status, got.body)
	}
	if got := r.ok(chatPath+"?large", `{"model":"m"}`); got.body != strings.Repeat(" ", 9<<20)+`{"choices":[]}` {
		t.Errorf("a large reply came as %d bytes", len(got.body))
	}
	resp, err := r.open(t.Context(), http.MethodPost, r.URL+chatPath+"?large&die", `{"model":"m"}`)
	if err != nil {
		t.Fatal(err)
	}
	defer resp.Body.Close()
	if _, err := io.Copy(io.Discard, resp.Body); err == nil {
		t.Error("a large reply that was cut looked whole")
	}
}

func TestFaultTimeOuts(t *testing.T) {
	const idle = time.Second
	stub := startStub(t, func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		if r.URL.Query().Has("stall") {
			emit(w, token+token+token)
			<-r.Context().Done()
			return
		}
		emit(w, ": prefilling\n\n")
		time.Sleep(idle * 3 / 2)
		for range 15 {
			emit(w, token)
			time.Sleep(idle / 10)
		}
	})
	r := start(t, []string{stub.URL}, func(c *server.Config) { c.Proxy.StreamIdleTimeout = idle })
	if got := r.post(chatPath+"?stall", streamed).body; !strings.Contains(got, "--stream-idle-timeout") || r.inFlight() != 0 {
		t.Errorf("a stalled stream gave %q", got)
	}
	if got := r.post(chatPath, streamed).body; got != ": prefilling\n\n"+strings.Repeat(token, 15) {
		t.Errorf("a long prefill and a steady stream gave %q", got)
	}
}

func TestAClientThatStopsReadingFreesItsWorker(t *testing.T) {
	stub := startStub(t, func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		for range 4000 {
			emit(w, strings.Repeat(token, 1000))
		}
		<-r.Context().Done()
	})
	r := start(t, []string{stub.URL}, func(c *server.Config) { c.Proxy.StreamIdleTimeout = 200 * time.Millisecond })
	resp, err := r.open(t.Context(), http.MethodPost, r.URL+chatPath, streamed)
	if err != nil {
		t.Fatal(err)
	}
	defer resp.Body.Close()
	r.await("the release", func() bool { return r.inFlight() == 0 })
}

func TestFaultBigBodies(t *testing.T) {
	stub := startStub(t, func(w http.ResponseWriter, r *http.Request) {
		sum := sha256.New()
		_, _ = io.Copy(sum, r.Body)
		fmt.Fprintf(w, "%x", sum.Sum(nil))
	})
	body := `{"model":"m","prompt":"` + strings.Repeat("word ", 6_000_000) + `"}`
	r := start(t, []string{stub.URL}, func(c *server.Config) { c.Proxy.MaxBody = int64(len(body)) })
	if got := r.ok("/v1/completions", body).body; got != fmt.Sprintf("%x", sha256.Sum256([]byte(body))) {
		t.Errorf("the engine got another body: %.100s", got)
	}
	small := start(t, []string{stub.URL}, func(c *server.Config) { c.Proxy.MaxBody = 5000 })
	for size, want := range map[int]int{5000: 200, 5001: 413} {
		body := `{"model":"m"}` + strings.Repeat(" ", size-13)
		// The first has a length; the second is sent in chunks.
		for _, reader := range []io.Reader{strings.NewReader(body), bufio.NewReader(strings.NewReader(body))} {
			resp, err := small.client.Post(small.URL+chatPath, "application/json", reader)
			if err != nil {
				t.Fatal(err)
			}
			text, _ := io.ReadAll(resp.Body)
			resp.Body.Close()
			if resp.StatusCode != want || want == 413 && !strings.Contains(string(text), "5000 bytes (--max-body)") {
				t.Errorf("%d bytes gave %d %s", size, resp.StatusCode, text)
			}
		}
	}
}

func TestBadInput(t *testing.T) {
	stub := startStub(t, func(_ http.ResponseWriter, r *http.Request) { t.Errorf("the engine got %s", r.URL) })
	r := start(t, []string{stub.URL})
	for _, c := range []struct {
		body    string
		headers []string
		status  int
		names   string
	}{
		{`{"model":"m",`, nil, 400, "JSON"},
		{``, nil, 400, "JSON"},
		{`[]`, nil, 400, "object"},
		{`{"a":` + strings.Repeat("[", 100_000), nil, 400, "nest"},
		{`{"model":"gpt<9>"}`, nil, 404, "gpt<9>"},
		{`{"model":"m"}`, []string{"X-Stoker-Worker", "nobody"}, 400, "nobody"},
		{`{"model":"m"}`, []string{"X-Stoker-Priority", "101"}, 400, "-100 to 100"},
		{`{"model":"m"}`, []string{"X-Stoker-Priority", "high"}, 400, "high"},
	} {
		for path, shape := range map[string]string{chatPath: "error.code", "/v1/messages": "type"} {
			got := r.post(path, c.body, c.headers...)
			if got.status != c.status || !strings.Contains(got.get("error.message").Str, c.names) || got.get(shape).Str == "" || got.get("error.type").Str == "" {
				t.Errorf("%s %.30q %v: got %d %s", path, c.body, c.headers, got.status, got.body)
			}
		}
	}
	for _, path := range []string{"/reset_prefix_cache", "/v1/load_lora_adapter", "/sleep", "/metrics", "/v1/responses/..%2F..%2Fsleep%3F/cancel"} {
		if got := r.post(path, `{"model":"m"}`); got.status != 404 || !got.get("error.message").Exists() {
			t.Errorf("%s gave %d %s", path, got.status, got.body)
		}
	}
	if got := r.do(http.MethodGet, r.URL+chatPath, nil); got.status != 405 {
		t.Errorf("GET gave %d", got.status)
	}
}

func TestOfficialClients(t *testing.T) {
	python := testenv.Python(t)
	_, urls := startMocks(t, 2, mock.Config{})
	if out, err := exec.Command(python, "testdata/clients.py", start(t, urls).URL).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
}
