package main_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/access/accesstest"
	"github.com/stoker-llm/stoker/internal/admin"
	"github.com/stoker-llm/stoker/internal/prompt/builtin"
)

// canary is in every key and prompt of secretsNeverShow.
const canary = "canary"

// echoes are the ways in which an engine fails while it quotes what it was sent, in place of ECHO.
var echoes = map[string]string{
	"refusal":      "HTTP/1.1 400 Bad Request\r\n\r\n{\"error\":{\"message\":\"ECHO\"}}",
	"error":        "HTTP/1.1 500 ECHO\r\n\r\n{\"error\":{\"message\":\"ECHO\"}}",
	"overload":     "HTTP/1.1 503 ECHO\r\nRetry-After: ECHO\r\n\r\nECHO",
	"not HTTP":     "ECHO\r\n",
	"bad status":   "HTTP/1.1 ECHO\r\n\r\n",
	"bad header":   "HTTP/1.1 200 OK\r\nECHO\r\n\r\n",
	"bad length":   "HTTP/1.1 200 OK\r\nContent-Length: ECHO\r\n\r\n",
	"bad encoding": "HTTP/1.1 200 OK\r\nTransfer-Encoding: ECHO\r\n\r\n",
	"bad chunk":    "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nECHO\r\n",
	"bad trailer":  "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nECHO\r\n\r\n",
	"cut":          "HTTP/1.1 200 OK\r\nContent-Length: 9999\r\n\r\nECHO",
	"bad event":    streamHead + "data: ECHO\n\n",
	"error event":  streamHead + token + "data: {\"error\":{\"message\":\"ECHO\",\"code\":500}}\n\n",
	"cut stream":   streamHead + token,
	"stall":        streamHead + token,
}

const (
	streamHead = "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n"
	token      = `data: {"id":"c","choices":[{"index":0,"text":"ECHO","delta":{"content":"ECHO"}}]}` + "\n\n"
)

// echo fails in the way that the request's X-Fault header names.
func echo(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	quoted := regexp.MustCompile(canary+`-\w+`).FindAllString(string(body)+r.Header.Get("Authorization"), -1)
	c, _, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return
	}
	defer c.Close()
	fault := r.Header.Get("X-Fault")
	_, _ = io.WriteString(c, strings.ReplaceAll(echoes[fault], "ECHO", strings.Join(quoted, "+")))
	if fault == "stall" {
		_, _ = io.Copy(io.Discard, c) // Until the router gives up.
	}
}

// Keys and prompts stay out of the log, the admin port, traces, the recorded trace and our own errors, whatever fails.
func (b binary) secretsNeverShow(t *testing.T) {
	var spans process // Only its buffer is used.
	collector := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { _, _ = io.Copy(&spans, r.Body) }))
	t.Cleanup(collector.Close)
	model, record := t.TempDir(), filepath.Join(t.TempDir(), "record")
	if err := os.CopyFS(model, builtin.Files()); err != nil {
		t.Fatal(err)
	}
	accesstest.Write(t, filepath.Join(model, "chat_template.jinja"),
		`{% set text = messages[-1].content %}{% if refuse %}{{ raise_exception(text) }}{% elif tools %}{{ text + 1 }}{% endif %}{{ text }}`)
	keys := accesstest.File(t, "canary-named,name=n,pin\ncanary-limited,rpm=1\n")
	flags := []string{
		"--api-key=canary-key", "--api-key-file", keys, "--salt-per-key", "--tenant-secret-file", accesstest.File(t, "canary-tenant"),
		"--admin-token=canary-admin", "--engine-api-key=canary-agents", "--tokenizer", model, "--record", record,
		"--access-log", "--otlp-endpoint", collector.URL, "--max-body=1MiB", "--stream-idle-timeout=300ms",
	}
	for _, credentials := range []string{"http://%s,api-key=canary-engine", "http://user:canary-password@%s"} {
		engine := newEngine(t, echo)
		engine.Start()
		flags = append(flags, "--worker", fmt.Sprintf(credentials, engine.Listener.Addr()))
	}
	p := b.serve(t, small, flags...)
	shown := map[string]string{}
	operator := bearer("canary-admin")
	look := func() {
		for _, pattern := range admin.Patterns() {
			if path, ok := strings.CutPrefix(pattern, "GET "); ok && !strings.Contains(path, "{") {
				got := p.admin(path, operator...)
				if shown[pattern] += got.body; got.status != 200 && !strings.HasSuffix(path, "/") {
					t.Errorf("%s gave %d %s", pattern, got.status, got.body)
				}
			}
		}
	}

	const text = "canary-prompt"
	key, body := bearer("canary-key"), chat(text)
	p.chat(body, bearer("canary-limited")...)
	for i, c := range []struct {
		status       int
		target, body string
		headers      []string
	}{
		{401, chatPath + "?api_key=canary-key", body, nil},
		{401, chatPath, body, bearer("canary-wrong")},
		{401, chatPath, body, []string{"Authorization", "canary-key"}},
		{429, chatPath, body, bearer("canary-limited")},
		{403, chatPath, body, bearer("canary-key", "X-Stoker-Priority", "1")},
		{400, chatPath, body, bearer("canary-named", "X-Stoker-Worker", "absent")},
		{400, chatPath, body[:len(body)-4], key},
		{400, chatPath, text, key},
		{400, chatPath, `"` + text + `"`, key},
		{400, chatPath, strings.Repeat(`{"`+text+`":`, 300), key},
		{404, chatPath, `{"model":"absent",` + body[1:], key},
		{404, "/v1/absent?api_key=canary-key", body, key},
		{413, chatPath, chat(strings.Repeat(text, 81_000)), key},
		{431, chatPath, body, bearer(strings.Repeat("canary-key", 8000))},
		// The template fails on these, and then the engine.
		{502, chatPath, `{"chat_template_kwargs":{"refuse":true},` + body[1:], key},
		{502, chatPath, `{"tools":[{"function":{"name":"canary-tool"}}],` + body[1:], key},
		{502, "/v1/messages", `{"messages":[{"role":"user","content":[{"type":"canary-type"}]}]}`, key},
		{502, "/v1/completions?api_key=canary-key", `{"prompt":["` + text + `",-1],"cache_salt":"canary-salt"}`, key},
	} {
		request := fmt.Sprintf("POST %s HTTP/1.1\r\nHost: h\r\nContent-Length: %d\r\n", c.target, len(c.body))
		for j := 0; j < len(c.headers); j += 2 {
			request += c.headers[j] + ": " + c.headers[j+1] + "\r\n"
		}
		got := answer(p.dial(p.url, request+"\r\n"+c.body))
		p.want(got, c.status, "")
		shown[fmt.Sprint("error ", i)] = fmt.Sprint(got)
	}
	for fault, raw := range echoes {
		for _, path := range []string{chatPath, "/v1/completions", "/v1/responses", "/v1/messages"} {
			if fault == "stall" && path != chatPath {
				continue // The token is a chat's, and only a stream that has begun can stall.
			}
			request := fmt.Sprintf(`{"stream":%t,"prompt":%q,"input":%q,`, strings.HasPrefix(raw, streamHead), text, text) + body[1:]
			got := p.send(http.MethodPost, p.url+path, strings.NewReader(request), bearer("canary-key", "X-Fault", fault)...)
			if got.status == 0 || got.status == 502 {
				shown[fault+" on "+path] = got.body // The rest are the engine's own words.
			}
		}
		look()
	}
	for i, c := range [][2]string{
		{"/explain", body}, {"/explain", body[:len(body)-4]}, {"/workers", `{"spec":"canary-typo:canary-password@"}`},
		{"/workers", `{"spec":"ftp://127.0.0.1:1,api-key=canary-engine"}`}, {"/workers", `{"spec":"127.0.0.1:1,apikey=canary-engine"}`},
	} {
		for _, token := range []string{"canary-admin", "canary-wrong"} {
			shown[fmt.Sprint("admin error ", i)] += p.send(http.MethodPost, p.adminURL+c[0], strings.NewReader(c[1]), bearer(token)...).body
		}
	}
	accesstest.Write(t, keys, "canary-one,canary-two\n")
	p.awaitLog("last good content stays")
	p.await("spans", func() bool { return strings.Contains(spans.log(), "/v1/messages") })
	look()
	recorded, _ := os.ReadFile(record)
	shown["the log"], shown["traces"], shown["--record"] = p.log(), spans.log(), string(recorded)
	for place, text := range shown {
		for _, leak := range regexp.MustCompile(`.{0,120}`+canary+`.{0,40}`).FindAllString(text, 8) {
			t.Errorf("%s shows %q", place, leak)
		}
	}
}
