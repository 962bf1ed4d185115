package server_test

import (
	"io"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/observe/diagnose"
	"github.com/stoker-llm/stoker/internal/server"
)

const (
	unstreamed = `{"model":"m","messages":[{"role":"user","content":"hi"}]}`
	goodReply  = `{"choices":[{"message":{"content":"a"}}],"error":null}`
)

// serveWell answers any API with one token.
func serveWell(w http.ResponseWriter, r *http.Request) {
	if body, _ := io.ReadAll(r.Body); strings.Contains(string(body), `"stream":true`) {
		emit(w, token+"data: [DONE]\n\n")
		return
	}
	_, _ = io.WriteString(w, goodReply)
}

// page answers with status 200, and with no length.
func page(kind, body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", kind)
		w.(http.Flusher).Flush()
		_, _ = io.WriteString(w, body)
	}
}

// startStubs starts n stubs, and tells the handler which one it is.
func startStubs(t *testing.T, n int, handle func(i int, w http.ResponseWriter, r *http.Request)) (urls []string) {
	for i := range n {
		urls = append(urls, startStub(t, func(w http.ResponseWriter, r *http.Request) { handle(i, w, r) }).URL)
	}
	return urls
}

func TestAnErrorBeforeOutputIsTriedElsewhere(t *testing.T) {
	t.Parallel()
	const plain, own = "application/json", "own words"
	for name, c := range map[string]struct {
		path, body string
		fail       http.HandlerFunc
		status     int
		words      string
	}{
		"401":               {chatPath, unstreamed, answer(401), 401, own},
		"403":               {chatPath, streamed, answer(403), 403, own},
		"404":               {"/v1/messages", unstreamed, answer(404), 404, own},
		"405":               {"/v1/rerank", unstreamed, answer(405), 405, own},
		"408":               {chatPath, unstreamed, answer(408), 408, own},
		"429":               {chatPath, unstreamed, answer(429), 429, own},
		"501":               {"/v1/embeddings", unstreamed, answer(501), 501, own},
		"a redirect":        {chatPath, unstreamed, answer(300), 300, own},
		"an error body":     {chatPath, unstreamed, page(plain, "{\n \"error\": {\"message\": \"own words\"}}"), 200, own},
		"one for a stream":  {chatPath, streamed, page(plain, `{"error":{"message":"own words","code":500}}`), 200, own},
		"one of Messages":   {"/v1/messages", unstreamed, page(plain, `{"type":"error","message":"own words"}`), 200, own},
		"an empty body":     {chatPath, unstreamed, page(plain, ""), 200, ""},
		"no choice":         {chatPath, unstreamed, page(plain, `{"id":"own words","choices": []}`), 200, own},
		"a web page":        {"/v1/responses", streamed, page("text/html", "<p>own words"), 200, own},
		"an empty stream":   {chatPath, streamed, say(""), 200, "worker_failed"},
		"only the end":      {chatPath, streamed, say("data: [DONE]\n\n"), 200, "worker_failed"},
		"a 429 in a stream": {chatPath, streamed, say(`data: {"error":{"message":"own words","code":429}}` + "\n\n"), 200, own},
		"a Messages event":  {"/v1/messages", streamed, say(`data: {"type":"ping"}` + "\n\nevent: error\n" + `data: {"type":"error","error":{"message":"own words"}}` + "\n\n"), 200, own},
		"a Responses event": {"/v1/responses", streamed, say(`data: {"response":{"error":{"message":"own words"}},"type":"response.failed"}` + "\n\n"), 200, own},
		"a long page of errors": {chatPath, unstreamed, func(w http.ResponseWriter, _ *http.Request) {
			http.Error(w, strings.Repeat("x", 5<<20)+own, http.StatusInternalServerError)
		}, 500, own},
	} {
		t.Run(name, func(t *testing.T) {
			var failures atomic.Int32
			r := start(t, startStubs(t, 2, func(_ int, w http.ResponseWriter, r *http.Request) {
				if failures.Add(-1) >= 0 {
					c.fail(w, r)
				} else {
					serveWell(w, r)
				}
			}))
			failures.Store(2)
			if got := r.post(c.path, c.body); got.status != c.status || !strings.Contains(got.body, c.words) || failures.Load() != 0 {
				t.Errorf("when both fail, got %d %.200q after %d attempts", got.status, got.body, 2-failures.Load())
			}
			failures.Store(1)
			if got := r.ok(c.path, c.body).body; !strings.Contains(got, `"content":"a"`) || strings.Contains(got, own) {
				t.Errorf("when one fails, got %.200q", got)
			}
			r.await("one served request", func() bool { return r.metric("stoker_requests_total", `code="200"`) == 1 && r.inFlight() == 0 })
		})
	}
}

func TestAClientsMistakeIsNeverTriedElsewhere(t *testing.T) {
	t.Parallel()
	const continuing = `{"model":"m","input":"hi","previous_response_id":"resp_gone"}`
	for name, c := range map[string]struct {
		path, body string
		fail       http.HandlerFunc
	}{
		"400":                {chatPath, unstreamed, answer(400)},
		"413":                {chatPath, unstreamed, answer(413)},
		"422":                {chatPath, streamed, answer(422)},
		"400 under 200":      {chatPath, unstreamed, page("application/json", `{"error":{"message":"own words","code":400}}`)},
		"400 in a stream":    {"/v1/messages", streamed, say(`data: {"type":"error","error":{"type":"invalid_request_error","message":"own words"}}` + "\n\n")},
		"a response of none": {"/v1/responses", continuing, answer(404)},
	} {
		var attempts atomic.Int32
		r := start(t, startStubs(t, 2, func(_ int, w http.ResponseWriter, r *http.Request) { attempts.Add(1); c.fail(w, r) }))
		if got := r.post(c.path, c.body); !strings.Contains(got.body, "own words") || attempts.Load() != 1 {
			t.Errorf("%s: got %d %q after %d attempts", name, got.status, got.body, attempts.Load())
		}
	}
}

func TestOnlyTokensPutOffTheIdleLimit(t *testing.T) {
	t.Parallel()
	const role = `data: {"choices":[{"delta":{"role":"assistant"}}]}` + "\n\n"
	const filler = ": ping\n\ndata: {\"type\":\"ping\"}\n\ndata: {\"choices\":[]}\n\ndata: {\"choices\":[{\"delta\":{}}]}\n\n"
	stub := startStub(t, func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		emit(w, map[string]string{"stall": token, "prefill": role}[r.URL.RawQuery])
		for i := 0; r.Context().Err() == nil && (i < 30 || r.URL.RawQuery == "stall"); i++ {
			emit(w, filler)
			time.Sleep(20 * time.Millisecond)
		}
		emit(w, "data: [DONE]\n\n")
	})
	r := start(t, []string{stub.URL}, func(c *server.Config) { c.Proxy.StreamIdleTimeout = 200 * time.Millisecond })
	if got := r.ok(chatPath+"?prefill", streamed).body; strings.Contains(got, "error") || r.metric("stoker_time_to_first_token_seconds_count") != 0 {
		t.Errorf("a stream with no token yet was cut, or had a first token: %q", got[max(len(got)-200, 0):])
	}
	for _, path := range []string{chatPath, "/v1/messages"} {
		if got := r.ok(path+"?stall", streamed).body; !strings.Contains(got, "--stream-idle-timeout") {
			t.Errorf("%s ended with %q", path, got[max(len(got)-200, 0):])
		}
	}
}

func TestFaultOneWorkers4xx(t *testing.T) {
	t.Parallel()
	const workers = 12
	var inVain [workers]atomic.Int32
	urls := startStubs(t, workers, func(i int, w http.ResponseWriter, r *http.Request) {
		if i == 0 || i != 7 && r.URL.Path == "/v1/messages" { // The first has nothing at all.
			if body, _ := io.ReadAll(r.Body); strings.Contains(string(body), `"hi"`) {
				inVain[i].Add(1)
			}
			http.NotFound(w, r)
			return
		}
		serveWell(w, r)
	})
	r := start(t, urls, func(c *server.Config) { c.Route.Policy = "round-robin" })
	servers := map[string]bool{}
	for range 60 {
		r.ok("/v1/messages", unstreamed)
	}
	for range 60 {
		servers[r.ok(chatPath, unstreamed).worker()] = true
	}
	for i := range workers {
		if n := inVain[i].Load(); n > 2 || i != 0 && (n > 1 || !servers[id(urls[i])] || r.workers()[id(urls[i])].Ejections != 0) {
			t.Errorf("worker %d was asked in vain %d times, and is %+v", i, n, r.workers()[id(urls[i])])
		}
	}
	if n := strings.Count(r.log.String(), "worker="+id(urls[1])+` route="POST /v1/messages"`); n != 1 {
		t.Errorf("one worker's lack was logged %d times", n)
	}
	r.await("the finding", func() bool {
		return slices.ContainsFunc(r.Doctor.Findings(), func(f diagnose.Finding) bool {
			return f.Kind == diagnose.RouteMissing && slices.Contains(f.Workers, id(urls[1])) && strings.Contains(f.Problem, "/v1/messages")
		})
	})
}
