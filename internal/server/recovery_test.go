package server_test

import (
	"bufio"
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/prompt/builtin"
	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

// A fault hits one generation after it has sent so many events.
type fault struct {
	after int
	then  func(http.ResponseWriter, *http.Request)
}

func die(http.ResponseWriter, *http.Request)       { panic(http.ErrAbortHandler) }
func stall(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }
func stopShort(http.ResponseWriter, *http.Request) {}

func say(events string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { emit(w, events) }
}

func answer(status int) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { http.Error(w, "the engine's own words", status) }
}

const (
	deadCore = "data: {\"error\":{\"message\":\"EngineCore encountered an issue.\",\"code\":500}}\n\ndata: [DONE]\n\n"
	aborted  = "data: {\"choices\":[{\"index\":0,\"delta\":{},\"finish_reason\":\"abort\"}]}\n\ndata: [DONE]\n\n"
)

// A faultyFleet is mock engines behind relays, whose generations meet the planned faults in turn.
type faultyFleet struct {
	urls []string

	mu     sync.Mutex
	plan   []fault
	bodies []string
}

func startFaulty(t *testing.T, n int) *faultyFleet { return startFaultyAs(t, n, mock.Config{}) }

func startFaultyAs(t *testing.T, n int, config mock.Config) *faultyFleet {
	f := &faultyFleet{}
	_, urls := startMocks(t, n, config)
	client := &http.Client{Transport: &http.Transport{}}
	for _, url := range urls {
		relay := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { f.relay(w, r, client, url) }))
		t.Cleanup(func() { relay.CloseClientConnections(); relay.Close(); client.CloseIdleConnections() })
		f.urls = append(f.urls, relay.URL)
	}
	return f
}

func (f *faultyFleet) expect(plan ...fault) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.plan, f.bodies = plan, nil
}

func (f *faultyFleet) seen() []string {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Clone(f.bodies)
}

func (f *faultyFleet) relay(w http.ResponseWriter, r *http.Request, client *http.Client, url string) {
	body, _ := io.ReadAll(r.Body)
	next := fault{after: -1}
	if f.mu.Lock(); slices.Contains([]string{chatPath, "/v1/completions", "/v1/messages", "/v1/responses"}, r.URL.Path) {
		f.bodies = append(f.bodies, string(body))
		if len(f.plan) > 0 {
			next, f.plan = f.plan[0], f.plan[1:]
		}
	}
	f.mu.Unlock()
	if next.after == 0 {
		w.Header().Set("X-Fault", "1")
		time.Sleep(60 * time.Millisecond) // Or it would pass for a kept connection that closed as the request set out.
		next.then(w, r)
		return
	}
	req, _ := http.NewRequestWithContext(r.Context(), r.Method, url+r.URL.Path, bytes.NewReader(body))
	resp, err := client.Do(req)
	if err != nil {
		panic(http.ErrAbortHandler)
	}
	defer resp.Body.Close()
	maps.Copy(w.Header(), resp.Header)
	w.WriteHeader(resp.StatusCode)
	for lines := bufio.NewReader(resp.Body); err == nil; {
		var line string
		line, err = lines.ReadString('\n')
		if _, _ = io.WriteString(w, line); line == "\n" {
			w.(http.Flusher).Flush()
			next.after--
			if next.after == 0 {
				next.then(w, r)
				return
			}
		}
	}
}

// A transcript is what a client makes of a stream of chunks.
type transcript struct {
	text, finishes, usage, failure string
	ids, roles, dones              int
}

func readStream(body string) (got transcript) {
	ids := map[string]bool{}
	for event := range strings.SplitSeq(strings.TrimSuffix(body, "\n\n"), "\n\n") {
		data := strings.TrimPrefix(event, "data: ")
		chunk := gjson.Parse(data)
		switch {
		case data == "[DONE]":
			got.dones++
			continue
		case !gjson.Valid(data) || got.dones > 0:
			got.failure += "bad event " + data
		case chunk.Get("error").Exists():
			got.failure += chunk.Get("error.message").Str
			continue
		}
		ids[chunk.Get("id").Str+chunk.Get("created").Raw] = true
		got.text += chunk.Get("choices.0.delta.content").Str + chunk.Get("choices.0.text").Str
		got.finishes += chunk.Get("choices.0.finish_reason").Str
		got.roles += strings.Count(data, `"role"`)
		if usage := chunk.Get("usage"); usage.Exists() {
			got.usage += usage.Get("[prompt_tokens,completion_tokens,total_tokens]").Raw
		}
	}
	got.ids = len(ids)
	return got
}

func streaming(body object) object {
	return with(with(with(body, "stream", true), "max_tokens", 12), "stream_options", object{"include_usage": true})
}

func TestAStreamGoesOnFromEveryEvent(t *testing.T) {
	f := startFaulty(t, 2)
	for name, c := range map[string]struct {
		path string
		body object
	}{
		"chat":          {chatPath, streaming(chat(words(1, 40)))},
		"no usage":      {chatPath, with(chat(words(2, 40)), "stream", true)},
		"newer limit":   {chatPath, with(streaming(chat(words(3, 40))), "max_completion_tokens", 6)},
		"prefilled":     {chatPath, with(with(streaming(chat(words(4, 40), "So")), "continue_final_message", true), "add_generation_prompt", false)},
		"completion":    {"/v1/completions", streaming(object{"prompt": words(5, 40)})},
		"default limit": {"/v1/completions", object{"prompt": []string{words(6, 40)}, "stream": true}},
		"token ids":     {"/v1/completions", streaming(object{"prompt": []int{400, 500, 600}})},
		"stop strings":  {chatPath, with(streaming(chat(words(7, 40))), "stop", []string{"\n\n"})},
	} {
		t.Run(name, func(t *testing.T) {
			r := start(t, f.urls)
			f.expect()
			whole := r.ok(c.path, c.body).body
			want := readStream(whole)
			if want.text == "" || want.ids != 1 || want.dones != 1 {
				t.Fatalf("the undisturbed stream is %+v", want)
			}
			for after := range strings.Count(whole, "\n\n") {
				r = start(t, f.urls) // The last one may have ejected a worker.
				f.expect(fault{after, die})
				if got := readStream(r.ok(c.path, c.body).body); got != want {
					t.Errorf("cut after %d events: got %+v, want %+v; the engines saw %q", after, got, want, f.seen())
				}
				r.await("the release", func() bool { return r.inFlight() == 0 })
				r.Close()
			}
		})
	}
}

func TestEveryWayOfFailingIsSurvived(t *testing.T) {
	f, body := startFaulty(t, 4), streaming(chat(words(1, 40)))
	want := readStream(start(t, f.urls).ok(chatPath, body).body)
	for name, c := range map[string]struct {
		plan                []fault
		retries, migrations float64
	}{
		"a dead core":                 {[]fault{{4, say(deadCore)}}, 0, 1},
		"a dead core, at once":        {[]fault{{0, say(deadCore)}}, 1, 0},
		"an abort":                    {[]fault{{4, say(aborted)}}, 0, 1},
		"a stall":                     {[]fault{{4, stall}}, 0, 1},
		"a clean but early end":       {[]fault{{4, stopShort}}, 0, 1},
		"half an event":               {[]fault{{4, func(w http.ResponseWriter, r *http.Request) { emit(w, `data: {"id":`); die(w, r) }}}, 0, 1},
		"a 503, then a reset":         {[]fault{{0, answer(503)}, {0, die}}, 2, 0},
		"a 429":                       {[]fault{{0, answer(429)}}, 1, 0},
		"half an event, then the end": {[]fault{{4, say(`data: {"id":`)}}, 0, 1},
		"three deaths in a stream":    {[]fault{{3, die}, {3, die}, {3, die}}, 0, 3},
		"a 500 to the sequel":         {[]fault{{3, die}, {0, answer(500)}}, 1, 1},
	} {
		t.Run(name, func(t *testing.T) {
			r := start(t, f.urls, func(config *server.Config) {
				if name == "a stall" {
					config.Proxy.StreamIdleTimeout = time.Second
				}
			})
			f.expect(c.plan...)
			if got := readStream(r.ok(chatPath, body).body); got != want {
				t.Errorf("got %+v, want %+v", got, want)
			}
			retries, migrations := r.metric("stoker_retries_total"), r.metric("stoker_migrations_total", "continued")
			if served := r.metric("stoker_requests_total", `code="200"`); retries != c.retries || migrations != c.migrations || served != 1 || r.inFlight() != 0 {
				t.Errorf("counted %v retries, %v migrations and %v served, with %d in flight", retries, migrations, served, r.inFlight())
			}
		})
	}
}

func TestStreamsThatCannotGoOnEndWithAnError(t *testing.T) {
	const call = `data: {"id":"x","choices":[{"index":0,"delta":{"tool_calls":[{"index":0,"function":{"name":"f"}}]}}]}` + "\n\n"
	f := startFaulty(t, 2)
	base := func() object { return streaming(chat(words(1, 40))) }
	for want, c := range map[string]struct {
		body object
		plan []fault
		edit func(*server.Config)
	}{
		"failed before it finished":     {body: with(base(), "n", 2), plan: []fault{{4, die}}},
		"its output is structured":      {body: with(base(), "response_format", object{"type": "json_object"}), plan: []fault{{4, die}}},
		"a tool call was under way":     {body: base(), plan: []fault{{4, func(w http.ResponseWriter, r *http.Request) { emit(w, call); die(w, r) }}}, edit: func(c *server.Config) { c.Proxy.HoldToolCalls = 0 }},
		"refused to take over":          {body: base(), plan: []fault{{4, die}, {0, answer(400)}}},
		"worker \"":                     {body: with(base(), "n", 2), plan: []fault{{4, say(aborted)}}},
		"\" failed":                     {body: base(), plan: slices.Repeat([]fault{{2, die}}, 4)},
		"EngineCore encountered":        {body: with(base(), "n", 2), plan: []fault{{4, say(deadCore)}}},
		"before it finished the reply":  {body: base(), plan: []fault{{4, die}}, edit: func(c *server.Config) { c.Recovery.MaxMigrations = 0 }},
		"failed before it finished the": {body: base(), plan: []fault{{4, die}, {4, die}}, edit: func(c *server.Config) { c.Recovery.MaxMigrations = 1 }},
		"it finished the reply":         {body: base(), plan: []fault{{4, die}}, edit: func(c *server.Config) { c.Proxy.MaxBody, c.Proxy.MaxBodyMemory = 600, 600 }},
	} {
		if c.edit == nil {
			c.edit = func(*server.Config) {}
		}
		r := start(t, f.urls, c.edit)
		f.expect(c.plan...)
		got := readStream(r.ok(chatPath, c.body).body)
		if !strings.Contains(got.failure, want) || got.dones != 1 || got.finishes != "" || len(f.seen()) != len(c.plan) {
			t.Errorf("%s: got %+v after %d attempts", want, got, len(f.seen()))
		}
		if r.metric("stoker_requests_total", `code="502"`) != 1 || r.metric("stoker_migrations_total", "failed") != 1 || r.inFlight() != 0 {
			t.Errorf("%s: it was not counted as one failure", want)
		}
	}
}

func TestAStreamNeverMerelyStops(t *testing.T) {
	f := startFaulty(t, 2)
	r := start(t, f.urls)
	f.expect(fault{3, stopShort})
	if got := r.ok("/v1/messages", with(chat("hi"), "stream", true), "X-Stoker-Worker", id(f.urls[0])).body; !strings.Contains(got, "event: error") {
		t.Errorf("a Messages stream with no last event gave %q", got)
	}
	f.expect(fault{3, func(w http.ResponseWriter, r *http.Request) { emit(w, "data: "+strings.Repeat("x", 3<<20)); die(w, r) }})
	resp, err := r.open(t.Context(), http.MethodPost, r.URL+chatPath, streaming(chat("hi")))
	if err != nil {
		t.Fatal(err)
	}
	defer resp.Body.Close()
	if body, err := io.ReadAll(resp.Body); err == nil {
		t.Errorf("a break inside a huge event ended with %q", body[max(len(body)-200, 0):])
	}
}

func TestFaultDroppedFieldsOnRetry(t *testing.T) {
	const odd = `"seed":18446744073709551615,"z":null,"t":1.0e0,"x":{"b" : [],"a":"<\u00e9\ud83d>"}`
	f := startFaulty(t, 3)
	r := start(t, f.urls)
	body := `{` + odd + `, "stream":true,"max_tokens":9,"messages":[{"role":"user","content":"hi","y":null} ]}`
	f.expect(fault{0, answer(502)}, fault{3, die})
	r.ok(chatPath, body)
	seen := f.seen()
	if len(seen) != 3 || seen[0] != body || seen[1] != body || !strings.Contains(seen[2], odd) || !strings.Contains(seen[2], `"content":"hi","y":null}`) {
		t.Errorf("the engines saw %q", seen)
	}
}

func TestWhatIsAndIsNotRetried(t *testing.T) {
	f := startFaulty(t, 5)
	messages := object{"model": builtin.Model, "max_tokens": 4, "stream": true, "messages": turns("hi")}
	for name, c := range map[string]struct {
		path             string
		body             object
		plan             []fault
		headers          []string
		status, attempts int
	}{
		"a reset": {chatPath, chat("hi"), []fault{{0, die}}, nil, 200, 2},
		"an abort": {chatPath, chat("hi"), []fault{{0, func(w http.ResponseWriter, _ *http.Request) {
			_, _ = io.WriteString(w, `{"choices":[{"finish_reason":"abort"}]}`)
		}}}, nil, 200, 2},
		"a 500":                 {chatPath, chat("hi"), []fault{{0, answer(500)}}, nil, 200, 2},
		"a head and no event":   {"/v1/messages", messages, []fault{{0, func(w http.ResponseWriter, r *http.Request) { emit(w, ": ping\n\n"); die(w, r) }}}, nil, 200, 2},
		"the client's error":    {chatPath, chat("hi"), []fault{{0, answer(400)}}, nil, 400, 1},
		"an error on every try": {chatPath, chat("hi"), slices.Repeat([]fault{{0, answer(500)}}, 5), nil, 500, 4},
		"a pinned request":      {chatPath, chat("hi"), []fault{{0, answer(503)}}, []string{"X-Stoker-Worker", id(f.urls[0])}, 503, 1},
	} {
		r := start(t, f.urls)
		f.expect(c.plan...)
		got := r.post(c.path, c.body, c.headers...)
		if got.status != c.status || len(f.seen()) != c.attempts || strings.Contains(got.body, `"error"`) || r.inFlight() != 0 {
			t.Errorf("%s: got %d %q after %d attempts", name, got.status, got.body, len(f.seen()))
		}
		if own := strings.Contains(got.body, "own words") && got.header.Get("X-Fault") == "1"; own != (c.status != 200) {
			t.Errorf("%s: got %q %v", name, got.body, got.header)
		}
	}
}

func TestTheBudgetBoundsRetriesWhenEverythingFails(t *testing.T) {
	var attempts atomic.Int64
	var urls []string
	for range 3 {
		urls = append(urls, startStub(t, func(w http.ResponseWriter, r *http.Request) { attempts.Add(1); answer(500)(w, r) }).URL)
	}
	const requests = 600
	r, began := start(t, urls), time.Now()
	for range requests {
		if got := r.post(chatPath, `{"model":"m"}`); got.status != 500 {
			t.Fatalf("got %d %s", got.status, got.body)
		}
	}
	most := 101 + requests/5 + int64(11*time.Since(began).Seconds()) + 1
	if retries := attempts.Load() - requests; retries > most || retries < 100+requests/6 || r.metric("stoker_retries_refused_total") == 0 {
		t.Errorf("%d retries, want at most %d", retries, most)
	}
}

func TestEveryStreamOfADeadEngineMoves(t *testing.T) {
	const streams = 150
	engines, urls := startStoppable(t, 2, mock.Config{Speedup: 20})
	engines[0].Pause()
	r := start(t, urls[:1])
	var clients sync.WaitGroup
	for i := range streams {
		clients.Go(func() {
			if got := readStream(r.ok(chatPath, streaming(chat(words(i, 5)))).body); got.failure != "" || got.finishes != "length" {
				t.Errorf("got %+v", got)
			}
		})
	}
	r.await("the streams", func() bool { return r.inFlight()+int(r.metric("stoker_queue_requests")) == streams })
	r.do(http.MethodPost, r.AdminURL+"/workers", object{"spec": urls[1]})
	r.await("the second worker", func() bool { return r.workers()[id(urls[1])].State == "ready" })
	engines[0].Close()
	clients.Wait()
}

func TestASampleOfStreamsAsksForUsageUnseen(t *testing.T) {
	f := startFaulty(t, 1)
	r := start(t, f.urls, func(c *server.Config) { c.Proxy.UsageSample = 2 })
	body := with(with(chat(words(1, 40)), "stream", true), "stream_options", object{"other": 1})
	plain, _ := json.Marshal(body)
	first, second := readStream(r.ok(chatPath, body).body), readStream(r.ok(chatPath, body).body)
	if seen := f.seen(); first != second || second.usage != "" || seen[0] != string(plain) || !strings.Contains(seen[1], `{"other":1,"include_usage":true}`) {
		t.Errorf("got %+v and %+v; the engine saw %q", first, second, seen)
	}
	r.await("the count", func() bool { return r.metric("stoker_tokens_total", "reported_cached") >= 32 })
}

func TestFaultToolCallsPassUnchanged(t *testing.T) {
	var events string
	for i, part := range []string{`"id":"a","function":{"name":"f","arguments":"{\"x"}`, `"id":"b","function":{"name":"g"}`, `"function":{"arguments":"\":1}"}`, `"function":{"arguments":"{}"}`} {
		events += fmt.Sprintf(`data: {"id":"c","choices":[{"index":0,"delta":{"tool_calls":[{"index":%d,%s}]}}]}`+"\n\n", i%2, part)
	}
	events += `data: {"id":"c","choices":[{"index":0,"delta":{},"finish_reason":"tool_calls"}]}` + "\n\ndata: [DONE]\n\n"
	if got := start(t, []string{startStub(t, say(events)).URL}).ok(chatPath, streamed).body; got != events {
		t.Errorf("got %q", got)
	}
	// After a migration the stream is ours: both calls keep their indexes, and the choice gets the reason that the engine left out.
	f := startFaulty(t, 2)
	r := start(t, f.urls)
	calls := events[:strings.LastIndex(events, `data: {"id"`)]
	f.expect(fault{3, die}, fault{0, say(calls + `data: {"choices":[],"usage":{"prompt_tokens":9,"completion_tokens":5,"total_tokens":14}}` + "\n\ndata: [DONE]\n\n")})
	body := r.ok(chatPath, streaming(chat("hi"))).body
	if got := readStream(body); got.finishes != "tool_calls" || got.ids != 1 || got.usage != "[7,7,14]" || strings.Count(body, `"tool_calls":[{"index":1,`) != 2 {
		t.Errorf("got %+v from %s", got, body)
	}
}
