package server_test

import (
	"bufio"
	"fmt"
	"io"
	"mime/multipart"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stoker-llm/stoker/internal/access"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/prompt/builtin"
	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

// A postLog keeps the method, target and body of the requests that engines get from clients.
type postLog struct {
	mu   sync.Mutex
	seen []string
}

func (l *postLog) note(r *http.Request, body []byte) {
	if r.Header.Get("Via") != "" {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.seen = append(l.seen, fmt.Sprintf("%s %s %s", r.Method, r.RequestURI, body))
	}
}

func (l *postLog) take() (seen []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	seen, l.seen = l.seen, nil
	return seen
}

func keyed(t *testing.T, lines ...string) func(*server.Config) {
	return func(c *server.Config) {
		path := filepath.Join(t.TempDir(), "keys")
		rewrite(t, path, lines...)
		c.Files, c.Proxy.Keyring = new(access.Files), access.NewKeyring(nil, "")
		if err := c.Proxy.Keyring.Follow(c.Files, path); err != nil {
			t.Fatal(err)
		}
	}
}

func tokenIDs(seed, n int) (ids []int) {
	for i := range n {
		ids = append(ids, 300+(seed*31+i*7)%200)
	}
	return ids
}

// audioForm has its fields after the file, which holds what looks like another model's field.
func audioForm(fields ...string) (body, contentType string) {
	var text strings.Builder
	form := multipart.NewWriter(&text)
	file, _ := form.CreateFormFile("file", "a.wav")
	_, _ = io.WriteString(file, "RIFF\x00\xff\r\n--x\r\nContent-Disposition: form-data; name=\"model\"\r\n\r\nwrong\r\n")
	for pair := range slices.Chunk(fields, 2) {
		_ = form.WriteField(pair[0], pair[1])
	}
	_ = form.Close()
	return text.String(), form.FormDataContentType()
}

func TestFaultRoutesReachTheirModelAndAreCharged(t *testing.T) {
	t.Parallel()
	log := new(postLog)
	_, urls := startMocks(t, 1, mock.Config{OnRequest: log.note})
	_, others := startMocks(t, 1, mock.Config{Model: "other"})
	r := start(t, append(others, urls...), keyed(t, "k,name=team,pin"), func(c *server.Config) { c.Proxy.SaltPerKey, c.Proxy.AccessLog = true, true })
	charged := func(kind string) int { return int(r.metric("stoker_key_tokens_total", `kind="`+kind+`"`)) }
	texts, total := []string{words(1, 20), words(2, 30)}, 0
	for path, c := range map[string]struct {
		body  object
		count string
	}{
		"/pooling":                   {object{"input": texts}, "usage.prompt_tokens"},
		"/classify":                  {object{"input": texts}, "usage.prompt_tokens"},
		"/v2/embed":                  {object{"texts": texts}, "meta.billed_units.input_tokens"},
		"/v1/chat/completions/batch": {object{"messages": [][]object{turns(texts[0]), turns(texts[1])}, "max_tokens": 2}, "usage.prompt_tokens"},
		"/inference/v1/generate":     {object{"token_ids": tokenIDs(1, 50), "sampling_params": object{"max_tokens": 2}}, "usage.prompt_tokens"},
	} {
		got := r.ok(path, with(c.body, "model", builtin.Model), "X-Api-Key", "k")
		if seen := log.take(); got.worker() != id(urls[0]) || got.get(c.count).Int() < 50 || len(seen) != 1 || !strings.Contains(seen[0], `"cache_salt":`) {
			t.Errorf("%s: the engine got %.200q, and %s answered %.200s", path, seen, got.worker(), got.body)
		}
		total += int(got.get(c.count).Int())
		r.await("the charge for "+path, func() bool { return charged("prompt") == total })
	}
	for _, path := range []string{"/v1/audio/transcriptions", "/v1/audio/translations"} {
		for stream, want := range map[string]string{"false": `"seconds":1`, "true": "data: [DONE]\n\n"} {
			body, kind := audioForm("model", builtin.Model, "stream", stream)
			before, got := charged("output"), r.ok(path, body, "Content-Type", kind, "X-Api-Key", "k")
			if seen := log.take(); !strings.Contains(got.body, want) || !slices.Equal(seen, []string{"POST " + path + " " + body}) {
				t.Errorf("%s: the engine got %q, and answered %s", path, seen, got.body)
			}
			r.await("the charge for a transcript", func() bool { return charged("output") >= before+10 })
		}
	}
	body, kind := audioForm("model", "absent")
	unnamed := object{"token_ids": []int{5}, "sampling_params": object{"max_tokens": 1}}
	for want, got := range map[string]reply{
		"model_not_found": r.post("/v1/audio/transcriptions", body, "Content-Type", kind, "X-Api-Key", "k"),
		"invalid_api_key": r.post("/v1/audio/transcriptions", body, "Content-Type", kind),
		"invalid_form":    r.post("/v1/audio/transcriptions", body[:len(body)-9], "Content-Type", kind, "X-Api-Key", "k"),
		"model_required":  r.post("/inference/v1/generate", unnamed, "X-Api-Key", "k"),
	} {
		if got.get("error.code").Str != want {
			t.Errorf("got %d %s, want %s", got.status, got.body, want)
		}
	}
	if got := r.ok("/inference/v1/generate?model=other", unnamed, "X-Api-Key", "k"); got.worker() != id(others[0]) {
		t.Errorf("the model in the query led to %s", got.worker())
	}
	r.ok("/inference/v1/generate", unnamed, "X-Api-Key", "k", "X-Stoker-Worker", id(others[0]))
	r.await("the key in the access log", r.logged("key=team tenant=", 10))
}

func TestFaultGenerateRoutesFollowTheirCache(t *testing.T) {
	t.Parallel()
	sglang := func(field string, prompt func(seed int) any) func(int) object {
		return func(seed int) object {
			return object{field: prompt(seed), "sampling_params": object{"max_new_tokens": 3}}
		}
	}
	for _, c := range []struct {
		engine         mock.Engine
		path           string
		body           func(seed int) object
		prompt, output int
	}{
		{mock.VLLM, "/inference/v1/generate", func(seed int) object {
			return object{"token_ids": tokenIDs(seed, 400), "sampling_params": object{"max_tokens": 3}}
		}, 400, 3},
		{mock.SGLang, "/generate", sglang("input_ids", func(seed int) any { return tokenIDs(seed, 400) }), 400, 3},
		{mock.SGLang, "/generate", sglang("text", func(seed int) any { return words(seed, 400) }), 400, 3},
		{mock.SGLang, "/generate", sglang("input_ids", func(seed int) any { return [][]int{tokenIDs(seed, 400), tokenIDs(9, 10)} }), 410, 6},
	} {
		_, urls := startMocks(t, 2, mock.Config{Engine: c.engine})
		r := start(t, urls, keyed(t, "k,pin"))
		for seed, url := range urls {
			r.ok(c.path, c.body(seed), "X-Api-Key", "k", "X-Stoker-Worker", id(url))
			r.await("the events", func() bool { return r.workers()[id(url)].IndexedBlocks >= 24 })
		}
		for seed, url := range urls {
			for _, stream := range []bool{false, true} {
				got := r.ok(c.path, with(c.body(seed), "stream", stream), "X-Api-Key", "k")
				if got.worker() != id(url) || got.predicted() < 384 || stream != strings.HasSuffix(got.body, "data: [DONE]\n\n") || strings.Contains(got.body, `"error"`) {
					t.Errorf("%s went to %s with %d predicted, and got %s", c.path, got.worker(), got.predicted(), got.body)
				}
			}
		}
		r.await("the charges for "+c.path, func() bool { return r.metric("stoker_key_tokens_total", `kind="output"`) == float64(6*c.output) })
		if charged, hits := r.metric("stoker_key_tokens_total", `kind="prompt"`), r.metric("stoker_key_tokens_total", `kind="cached"`); int(charged) != 6*c.prompt || hits < 2*384 {
			t.Errorf("%s: %v prompt tokens were charged, %v of them cached", c.path, charged, hits)
		}
		if n := r.metric("stoker_prompts_total", `method="local"`); n < 4 {
			t.Errorf("%s: %v prompts were hashed by their tokens", c.path, n)
		}
		if n := r.metric("stoker_time_to_first_token_seconds_count"); n != 2 {
			t.Errorf("%s: %v first tokens were seen", c.path, n)
		}
	}
}

func TestGenerateRoutesOnWorkersWithRoles(t *testing.T) {
	t.Parallel()
	r := startSplit(t, sglangFlow, 1, 1)
	for _, stream := range []bool{false, true} {
		got := r.ok("/generate", object{"input_ids": tokenIDs(1, 40), "stream": stream, "sampling_params": object{"max_new_tokens": 3}})
		if got.prefiller() != r.p.id || !strings.Contains(got.body, `"completion_tokens":3`) {
			t.Errorf("SGLang's pair gave %s, with the prefiller %q", got.body, got.prefiller())
		}
	}
	log := new(postLog)
	engines, _ := startMocks(t, 1, mock.Config{Role: gauge.Decode, OnRequest: log.note})
	decoder := start(t, []string{engines[0].Spec()})
	armed := object{"max_tokens": 1, "extra_args": object{"kv_transfer_params": object{"do_remote_decode": true}, "own": 1}}
	decoder.ok("/inference/v1/generate", object{"token_ids": tokenIDs(1, 40), "sampling_params": armed})
	if seen := log.take(); len(seen) != 1 || !strings.Contains(seen[0], `"extra_args":{"own":1}`) {
		t.Errorf("the engine got %q", seen)
	}
	body, kind := audioForm()
	decoder.ok("/v1/audio/transcriptions", body, "Content-Type", kind)
	body, kind = audioForm("vllm_xargs", `{"kv_transfer_params":"x"}`)
	if got := decoder.post("/v1/audio/transcriptions", body, "Content-Type", kind); got.status != http.StatusBadRequest {
		t.Errorf("a form with a transfer field got %d %s", got.status, got.body)
	}
}

func TestFaultBodiesAndClients(t *testing.T) {
	t.Parallel()
	log := new(postLog)
	_, urls := startMocks(t, 1, mock.Config{OnRequest: log.note})
	r := start(t, urls, keyed(t, "k"), func(c *server.Config) { c.Proxy.SaltPerKey, c.Proxy.UsageSample = true, 1 })
	const odd = `"logit_bias":{"5":-Infinity, "6": Infinity},"x":[NaN,1]`
	r.ok(chatPath, `{"messages":[{"role":"user","content":"hi"}],"stream":true,"max_tokens":2,`+odd+`}`, "X-Api-Key", "k", "Content-Encoding", "identity")
	if seen := log.take(); len(seen) != 1 || !strings.Contains(seen[0], odd) || !strings.Contains(seen[0], "cache_salt") || !strings.Contains(seen[0], "include_usage") {
		t.Errorf("the engine got %q", seen)
	}
	for _, coding := range []string{"gzip", "br", "zstd"} {
		if got := r.post(messagesPath, "\x1f\x8b", "X-Api-Key", "k", "Content-Encoding", coding); got.status != 415 || !strings.Contains(got.get("error.message").Str, `"`+coding+`"`) {
			t.Errorf("%s: %d %s", coding, got.status, got.body)
		}
	}
	if got := r.do(http.MethodGet, r.URL+responsesPath, nil, "Connection", "Upgrade", "Upgrade", "WebSocket"); got.status != http.StatusUpgradeRequired {
		t.Errorf("a WebSocket got %d %s", got.status, got.body)
	}
}

func TestForwardedPaths(t *testing.T) {
	t.Parallel()
	log, proceed := new(postLog), make(chan struct{})
	handle := func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		switch log.note(r, body); r.URL.RawQuery {
		case "fail":
			http.Error(w, "no", http.StatusInternalServerError)
		case "die":
			die(w, r)
		case "lines":
			w.Header().Set("Content-Type", "application/x-ndjson")
			_, _ = io.WriteString(w, "{}\n")
			_ = http.NewResponseController(w).Flush()
			<-proceed
		case "events":
			w.Header().Set("Content-Type", "text/event-stream")
			_, _ = io.WriteString(w, "data: plain\n\n")
		default:
			_, _ = io.WriteString(w, `{"usage":{"prompt_tokens":7}}`)
		}
	}
	r := start(t, []string{startStub(t, handle).URL, startStub(t, handle).URL}, keyed(t, "k"), func(c *server.Config) {
		c.Proxy.Forward = []string{"/api/run", "/api/run", chatPath, "/v1/responses/compact"}
	})
	form, kind := audioForm("model", "m")
	for body, kind := range map[string]string{`{"model": "m"}`: "application/json", "": "", form: kind} {
		if r.ok("/api/run?a=b", body, "X-Api-Key", "k", "Content-Type", kind); !slices.Equal(log.take(), []string{"POST /api/run?a=b " + body}) {
			t.Errorf("the body %q did not reach the engine as it was", body)
		}
	}
	r.await("the charges", func() bool { return r.metric("stoker_key_tokens_total", `kind="prompt"`) == 21 })
	for query, want := range map[string]int{"fail": 500, "die": 502, "events": 200} {
		got := r.post("/api/run?"+query, "{}", "X-Api-Key", "k")
		if got.status != want || r.metric("stoker_retries_total") > 0 || query == "events" && got.body != "data: plain\n\n" {
			t.Errorf("%s: %d %q, after %q", query, got.status, got.body, log.take())
		}
	}
	resp, err := r.open(t.Context(), http.MethodPost, r.URL+"/api/run?lines", "{}", "X-Api-Key", "k")
	if err != nil {
		t.Fatal(err)
	}
	defer resp.Body.Close()
	if line, err := bufio.NewReader(resp.Body).ReadString('\n'); line != "{}\n" {
		t.Errorf("the first line was %q: %v", line, err)
	}
	close(proceed)
	log.take()
	for want, got := range map[int]reply{
		401: r.post("/api/run", "{}"), 400: r.post("/api/run", "[]", "X-Api-Key", "k"), 404: r.post("/api/run", `{"model":"x"}`, "X-Api-Key", "k"),
		405: r.do(http.MethodHead, r.URL+"/api/run", nil, "X-Api-Key", "k"), 426: r.do(http.MethodGet, r.URL+"/api/run", nil, "Upgrade", "websocket"),
	} {
		if got.status != want {
			t.Errorf("got %d %s, want %d", got.status, got.body, want)
		}
	}
	for _, path := range []string{
		"/sleep", "/api/run/", "/api/run/x", "/API/run", "/api/run/../../sleep", "/api/run/%2e%2e/%2e%2e/sleep", "/api/run%2f..%2f..%2fsleep", "//sleep",
		"/api/run;/../../sleep", "/generate/../flush_cache", "/v1/load_lora_adapter", "/v1/responses/..%2f..%2fsleep%3f/cancel", "/v1/responses/%2e%2e/cancel",
	} {
		if got := r.post(path, "{}", "X-Api-Key", "k"); got.status != http.StatusNotFound || len(log.take()) > 0 {
			t.Errorf("%s: %d %s", path, got.status, got.body)
		}
	}
}
