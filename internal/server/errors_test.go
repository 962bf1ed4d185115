package server_test

import (
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

func TestAnErrorReplyIsNoFirstTokenHoweverItIsFramed(t *testing.T) {
	const refusal = `{"error":{"message":"bad"}}`
	stub := startStub(t, func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		body := refusal
		switch r.URL.RawQuery {
		case "events":
			w.Header().Set("Content-Type", "text/event-stream")
			body = token
		case "huge":
			body += strings.Repeat(" ", 5<<20)
		}
		w.WriteHeader(http.StatusBadRequest)
		w.(http.Flusher).Flush() // So that it has no length.
		_, _ = io.WriteString(w, body)
	})
	r := start(t, []string{stub.URL})
	for framing, want := range map[string]string{"chunked": refusal, "events": token, "huge": refusal} {
		if got := r.post(chatPath+"?"+framing, streamed); got.status != 400 || !strings.HasPrefix(got.body, want) {
			t.Errorf("%s: got %d %.100s", framing, got.status, got.body)
		}
	}
	r.await("the reports", func() bool { return r.metric("stoker_requests_total", `code="400"`) == 3 })
	if tokens, speed := r.metric("stoker_time_to_first_token_seconds_count"), r.metric("stoker_worker_prefill_tokens_per_second"); tokens != 0 || speed != 0 {
		t.Errorf("refusals gave %v first tokens, and taught a speed of %v", tokens, speed)
	}
}

func TestAnErrorInsideAStreamIsCountedAsWhoseItIs(t *testing.T) {
	for _, c := range []struct{ path, event, code string }{
		{chatPath, `{"error":{"message":"bad","type":"BadRequestError","code":400}}`, "400"},
		{chatPath, `{"error":{"message":"bad","type":"invalid_request_error","code":null}}`, "400"},
		{chatPath, `{"error":{"message":"bad","type":"invalid_request_error","code":500}}`, "502"},
		{chatPath, `{"object": "error", "message": "bad", "code": 400}`, "400"},
		{"/v1/completions", `{"error":{"message":"bad","code":422}}`, "422"},
		{"/v1/messages", `{"type":"error","error":{"type":"invalid_request_error","message":"bad"}}`, "400"},
		{"/v1/messages", `{"type":"error","error":{"type":"api_error","message":"bad"}}`, "502"},
		{"/v1/responses", `{"type":"response.failed","response":{"error":{"code":"invalid_prompt","message":"bad"}}}`, "400"},
		{"/v1/responses", `{"type":"error","code":"server_error","message":"bad"}`, "502"},
	} {
		r := start(t, []string{startStub(t, say("data: "+c.event+"\n\n")).URL})
		if got := r.ok(c.path, streamed).body; !strings.Contains(got, c.event) {
			t.Errorf("the client got %q for %s", got, c.event)
		}
		r.await("the report", func() bool { return r.metric("stoker_requests_total") == 1 })
		if r.metric("stoker_requests_total", `code="`+c.code+`"`) != 1 || r.metric("stoker_request_duration_seconds_count") != 0 {
			t.Errorf("%s was not counted as an unserved %s", c.event, c.code)
		}
	}
}

func TestTheRouterIsToldHowManyChoicesARequestHas(t *testing.T) {
	_, urls := startMocks(t, 1, mock.Config{})
	r := start(t, urls)
	parsed, err := prompt.Parse(prompt.Completion, []byte(`{"prompt":"hi","n":8}`))
	if err != nil {
		t.Fatal(err)
	}
	if req, err := r.Fleet.Catalog.Describe(t.Context(), parsed); err != nil || req.Choices != 8 {
		t.Errorf("got %+v, %v", req, err)
	}
}

func TestNothingSpoilsAMigratedStreamAfterItsEnd(t *testing.T) {
	const end = `data: {"choices":[{"index":0,"delta":{"content":" x"},"finish_reason":"stop"}]}` + "\n\ndata: [DONE]\n\n"
	f := startFaulty(t, 2)
	for _, after := range []string{"data: ping\n\n", "data: " + strings.Repeat("x", 2<<20)} {
		r := start(t, f.urls)
		f.expect(fault{3, die}, fault{0, say(end + after)})
		if got := readStream(r.ok(chatPath, streaming(chat("hi"))).body); got.failure != "" || got.finishes != "stop" || got.dones != 1 {
			t.Errorf("got %+v", got)
		}
		r.await("the report", func() bool { return r.metric("stoker_requests_total", `code="200"`) == 1 })
	}
}
