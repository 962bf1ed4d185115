package server_test

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

const (
	halfCall = `data: {"id":"c","choices":[{"index":0,"delta":{"tool_calls":[{"index":0,"id":"%s","function":{"name":"f","arguments":"{"}}]}}]}` + "\n\n"
	restCall = `data: {"id":"c","choices":[{"index":0,"delta":{"tool_calls":[{"index":0,"function":{"arguments":"}"}}]},"finish_reason":"tool_calls"}]}` + "\n\ndata: [DONE]\n\n"
)

func holding(limit time.Duration) func(*server.Config) {
	return func(c *server.Config) { c.Proxy.HoldToolCalls = limit }
}

// lines opens a stream, and returns what gives its next line that is not blank.
func (r *rig) lines(path string, body any) func() string {
	resp, err := r.open(r.t.Context(), http.MethodPost, r.URL+path, body)
	if err != nil {
		r.t.Fatal(err)
	}
	r.t.Cleanup(func() { resp.Body.Close() })
	reader := bufio.NewReader(resp.Body)
	return func() (line string) {
		for err = nil; err == nil && strings.TrimSpace(line) == ""; {
			line, err = reader.ReadString('\n')
		}
		return line
	}
}

func TestACallWaitsForItsEndWithinBounds(t *testing.T) {
	t.Parallel()
	first := fmt.Sprintf(halfCall, "a")
	more := `data: {"id":"c","choices":[{"index":0,"delta":{"tool_calls":[{"index":0,"function":{"arguments":"` + strings.Repeat(" ", 999) + `"}}]}}]}` + "\n\n"
	for name, c := range map[string]struct {
		workers int
		limit   time.Duration
		events  string
		want    string // The client's first line, while the engine is silent.
	}{
		"the connection is kept alive": {2, time.Hour, first, ": keep-alive\n"},
		"the time is bounded":          {2, 100 * time.Millisecond, first, first},
		"the bytes are bounded":        {2, time.Hour, first + strings.Repeat(more, 5000), first},
		"it can be switched off":       {2, 0, first, first},
		"one worker gains nothing":     {1, time.Hour, first, first},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			goOn := make(chan struct{})
			urls := startStubs(t, c.workers, func(_ int, w http.ResponseWriter, r *http.Request) {
				emit(w, c.events)
				select {
				case <-goOn:
					emit(w, restCall)
				case <-r.Context().Done():
				}
			})
			next := start(t, urls, holding(c.limit)).lines(chatPath, streamed)
			line := next()
			if !strings.HasPrefix(c.want, line) || line == "" {
				t.Errorf("the first line is %q", line)
			}
			close(goOn)
			var all strings.Builder
			for ; line != ""; line = next() {
				if line[0] != ':' {
					all.WriteString(line + "\n")
				}
			}
			if all.String() != c.events+restCall {
				t.Errorf("the stream is %.500q", all.String())
			}
		})
	}
}

func TestALeavingWorkerHandsOverACallThatCanWaitNoLonger(t *testing.T) {
	t.Parallel()
	// The stubs have no tokenizer, so a stream with text must stay, and finishes where it is.
	for text, want := range map[string]string{"": "second", token: "first"} {
		var attempts atomic.Int32
		arrived, drained := make(chan string), make(chan struct{})
		r := start(t, startStubs(t, 2, func(_ int, w http.ResponseWriter, r *http.Request) {
			if attempts.Add(1) > 1 {
				emit(w, fmt.Sprintf(halfCall, "second")+restCall)
				return
			}
			arrived <- r.Host
			<-drained
			if emit(w, text+fmt.Sprintf(halfCall, "first")); text == "" {
				stall(w, r)
			}
			time.Sleep(300 * time.Millisecond)
			emit(w, restCall)
		}), holding(50*time.Millisecond))
		go func() {
			defer close(drained)
			r.Fleet.Worker(<-arrived).DrainWithin(time.Hour)
		}()
		if got := r.ok(chatPath, streamed).body; got != text+fmt.Sprintf(halfCall, want)+restCall {
			t.Errorf("after %q the stream is %q", text, got)
		}
	}
}

func TestAnEndInsideACallIsNoFinish(t *testing.T) {
	t.Parallel()
	const opening = `data: {"type":"message_start","message":{"id":"m"}}` + "\n\n" +
		`data: {"type":"content_block_start","index":0,"content_block":{"type":"tool_use","id":"a","name":"f","input":{}}}` + "\n\n" +
		`data: {"type":"content_block_delta","index":0,"delta":{"type":"input_json_delta","partial_json":"{\"cmd\":\"rm /tmp/"}}` + "\n\n"
	const abort = `data: {"type":"content_block_stop","index":0}` + "\n\n" + `data: {"type":"message_delta","delta":{"stop_reason":"end_turn"}}` + "\n\n" +
		`data: {"type":"message_stop"}` + "\n\n"
	for name, c := range map[string]struct {
		first, later http.HandlerFunc
	}{
		"SGLang's abort":          {say(opening + abort), say(opening + abort)},
		"a replay that only ends": {func(w http.ResponseWriter, r *http.Request) { emit(w, opening); die(w, r) }, say(opening)},
	} {
		var attempts atomic.Int32
		r := start(t, startStubs(t, 2, func(_ int, w http.ResponseWriter, r *http.Request) {
			if attempts.Add(1) == 1 {
				c.first(w, r)
			} else {
				c.later(w, r)
			}
		}), holding(0))
		got := r.ok("/v1/messages", strings.Replace(streamed, "{", `{"temperature":0,`, 1)).body
		if strings.Contains(got, "stop_reason") || !strings.Contains(got, "event: error") || attempts.Load() < 2 {
			t.Errorf("%s gave %q after %d attempts", name, got, attempts.Load())
		}
	}
}

func TestTokensWithNoTextAreNotWithheld(t *testing.T) {
	t.Parallel()
	const chunk = `data: {"choices":[{"index":0,"text":"","token_ids":[7]}]}` + "\n"
	r := start(t, startStubs(t, 2, func(_ int, w http.ResponseWriter, r *http.Request) { emit(w, chunk+"\n"); stall(w, r) }))
	if got := r.lines("/v1/completions", `{"prompt":"a","stream":true,"return_token_ids":true}`)(); got != chunk {
		t.Errorf("the first line is %q", got)
	}
}

func TestAStreamWithNoOutputIsSimplyRetried(t *testing.T) {
	t.Parallel()
	for path, c := range map[string]struct{ opening, rest string }{
		chatPath: {`data: {"id":"%d","choices":[{"delta":{"role":"assistant","content":""}}]}` + "\n\n", token + "data: [DONE]\n\n"},
		"/v1/messages": {
			`data: {"type":"message_start","message":{"id":"%d"}}` + "\n\n" + `data: {"type":"ping"}` + "\n\n" +
				`data: {"type":"content_block_start","index":0,"content_block":{"type":"text","text":""}}` + "\n\n",
			`data: {"type":"message_stop"}` + "\n\n",
		},
		"/v1/responses": {
			`data: {"type":"response.created","response":{"id":"%d"}}` + "\n\n" + `data: {"type":"response.in_progress"}` + "\n\n",
			`data: {"type":"response.completed"}` + "\n\n",
		},
	} {
		for _, fail := range []http.HandlerFunc{die, say(`data: {"type":"error","error":{"type":"internal_error","message":"dead"}}` + "\n\n")} {
			for _, migrations := range []int{0, 8} {
				var attempts atomic.Int32
				r := start(t, startStubs(t, 2, func(_ int, w http.ResponseWriter, r *http.Request) {
					n := attempts.Add(1)
					if emit(w, fmt.Sprintf(c.opening, n)); n == 1 {
						fail(w, r)
					} else {
						emit(w, c.rest)
					}
				}), func(c *server.Config) { c.Recovery.MaxMigrations = migrations })
				if got := r.ok(path, streamed).body; got != fmt.Sprintf(c.opening, 2)+c.rest || r.metric("stoker_retries_total") != 1 {
					t.Errorf("%s gave %q", path, got)
				}
			}
		}
	}
}

func TestAnUnreadableEventPassesAndKeepsItsStreamFromMoving(t *testing.T) {
	t.Parallel()
	const odd = "event: new\ndata: {\"type\":\"new\", \"x\":[1,}\n\n"
	f := startFaulty(t, 2)
	for _, path := range []string{chatPath, "/v1/messages"} {
		r := start(t, f.urls)
		f.expect(fault{3, func(w http.ResponseWriter, r *http.Request) { emit(w, odd); die(w, r) }})
		if got := r.ok(path, streaming(chat("hi"))).body; !strings.Contains(got, odd) || !strings.Contains(got, "an event that the router cannot read") || len(f.seen()) != 1 {
			t.Errorf("%s gave %q", path, got)
		}
	}
}

func TestAMovedResponseDoesNotClaimToBeStored(t *testing.T) {
	t.Parallel()
	engines, urls := startStoppable(t, 2, mock.Config{Speedup: 1})
	r := start(t, urls)
	next := r.lines("/v1/responses", object{"input": "hi", "stream": true, "store": true, "max_output_tokens": 200})
	last := next()
	for i, url := range urls {
		if r.workers()[id(url)].InFlight > 0 {
			engines[i].Close()
			break
		}
	}
	for line := last; line != ""; line = next() {
		last = line
	}
	final := reply{body: strings.TrimPrefix(last, "data: ")}
	if final.get("response.store").Raw != "false" || final.get("response.output.0.content.0.text").Str == "" {
		t.Fatalf("the last event is %s", last)
	}
	if got := r.post("/v1/responses", object{"input": "and?", "previous_response_id": final.get("response.id").Str}); got.status != http.StatusNotFound {
		t.Errorf("a request that continues it got %d %s", got.status, got.body)
	}
}

func TestABreakOnADrainingWorkerSpendsNoRetry(t *testing.T) {
	t.Parallel()
	var attempts atomic.Int32
	var router atomic.Pointer[rig]
	r := start(t, startStubs(t, 2, func(_ int, w http.ResponseWriter, r *http.Request) {
		if attempts.Add(1) == 1 {
			router.Load().Fleet.Worker(r.Host).Drain()
			emit(w, ": ping\n\n")
			die(w, r)
		}
		emit(w, token)
	}), func(c *server.Config) { c.Recovery.MaxRetries = 0 })
	router.Store(r)
	if got := r.ok(chatPath, streamed).body; !strings.HasSuffix(got, token) {
		t.Errorf("got %q", got)
	}
}

func TestAnErrorNamesTheEndOfAGraceTime(t *testing.T) {
	t.Parallel()
	urls := startStubs(t, 1, func(_ int, w http.ResponseWriter, r *http.Request) { emit(w, token); stall(w, r) })
	r := start(t, urls)
	next := r.lines(chatPath, streamed)
	next()
	r.Fleet.Worker(id(urls[0])).DrainWithin(time.Millisecond)
	if got := next(); !strings.Contains(got, "its grace time ended") {
		t.Errorf("the stream ended with %q", got)
	}
}

func TestAnOllamaStreamWithNoDoneHasFailed(t *testing.T) {
	t.Parallel()
	front := startStub(t, say(token+`data: {"choices":[{"index":0,"delta":{"content":""}}]}`+"\n\n"))
	front.Config.Handler.(*http.ServeMux).HandleFunc("GET /api/version", func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, `{"version":"0.20.0"}`) })
	r := start(t, []string{front.URL})
	if got := readStream(r.ok(chatPath, streamed).body); got.failure == "" || got.dones != 1 || r.metric("stoker_requests_total", `code="502"`) != 1 {
		t.Errorf("got %+v", got)
	}
}
