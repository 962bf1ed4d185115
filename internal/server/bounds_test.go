package server_test

import (
	"bufio"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/access"
	"github.com/stoker-llm/stoker/internal/agent"
	"github.com/stoker-llm/stoker/internal/bus"
	"github.com/stoker-llm/stoker/internal/bus/bustest"
	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

// upload sends a POST's head and so many of its bytes, and reads nothing meanwhile.
func upload(t *testing.T, base, path, headers string, length, sent int) net.Conn {
	t.Helper()
	c, err := net.Dial("tcp", id(base))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { c.Close() })
	_, err = fmt.Fprintf(c, "POST %s HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Type: application/json\r\nContent-Length: %d\r\n%s\r\n%s",
		path, length, headers, strings.Repeat(" ", sent))
	if err != nil {
		t.Errorf("%s: %v", path, err)
	}
	return c
}

func statusOf(c net.Conn) int {
	resp, err := http.ReadResponse(bufio.NewReader(c), nil)
	if err != nil {
		return 0
	}
	defer resp.Body.Close()
	_, _ = io.Copy(io.Discard, resp.Body)
	return resp.StatusCode
}

func TestEveryPortsRefusalReachesAnUploader(t *testing.T) {
	t.Parallel()
	_, urls := startMocks(t, 1, mock.Config{})
	key, _ := access.ParseKey("limited,rpm=1")
	other, _ := access.ParseKey("free")
	r := start(t, urls, func(c *server.Config) {
		c.Proxy.Keyring, c.Proxy.MaxBody = access.NewKeyring([]access.Key{key, other}, ""), 1<<20
	})
	r.ok(chatPath, chat("hello"), "Authorization", "Bearer limited")
	a := startAgent(t, bustest.Start(t).URL, urls[0])
	const size = 17 << 20
	for _, c := range []struct {
		base, path, headers string
		want                int
	}{
		{r.URL, chatPath, "", 401},
		{r.URL, chatPath, "X-Api-Key: limited\r\n", 429},
		{r.URL, chatPath, "X-Api-Key: free\r\n", 413},
		{r.URL, "/v1/nothing", "", 404},
		{r.AdminURL, "/explain", "", 413},
		{r.AdminURL, "/explain", "Sec-Fetch-Site: cross-site\r\n", 403},
		{a.URL, "/events", "", 413},
	} {
		sending, asking := upload(t, c.base, c.path, c.headers, size, size), upload(t, c.base, c.path, c.headers+"Expect: 100-continue\r\n", size, 0)
		if sent, asked := statusOf(sending), statusOf(asking); sent != c.want || asked != c.want {
			t.Errorf("%s %q: got %d, and %d when asking first; want %d", c.path, c.headers, sent, asked, c.want)
		}
	}
	if got := statusOf(upload(t, r.URL, chatPath, "X-Api-Key: free\r\nExpect: 100-continue\r\n", 1000, 0)); got != http.StatusContinue {
		t.Errorf("a request that may go on got %d", got)
	}
}

func TestAnAgentsPortBoundsWhatItHolds(t *testing.T) {
	t.Parallel()
	stub := startStub(t, func(http.ResponseWriter, *http.Request) {})
	a, r := startAgent(t, bustest.Start(t).URL, stub.URL), startCold(t, nil)
	push := func(body string) reply { return r.do(http.MethodPost, a.URL+"/events", body) }
	if got := push(`{"events":[{}` + strings.Repeat(",{}", 1<<18) + "]}"); got.status != 400 || !strings.Contains(got.body, "at most 262144 events") {
		t.Errorf("got %d %s", got.status, got.body)
	}
	var stalled []net.Conn
	for range 4 {
		stalled = append(stalled, upload(t, a.URL, "/events", "", 16<<20, 16<<20-1))
	}
	r.await("the limit", func() bool {
		extra := upload(t, a.URL, "/events", "", 16<<20, 16<<20)
		defer extra.Close()
		if statusOf(extra) == http.StatusTooManyRequests {
			return true
		}
		stalled = append(stalled, upload(t, a.URL, "/events", "", 16<<20, 16<<20-1))
		return false
	})
	for _, c := range stalled {
		c.Close()
	}
	r.await("room again", func() bool { return push(`{"events":null}`).status == http.StatusNoContent })
}

func TestAnAgentsPortNeedsItsToken(t *testing.T) {
	t.Parallel()
	spec, _ := engine.ParseSpec(startStub(t, func(http.ResponseWriter, *http.Request) {}).URL)
	tokens, _ := access.AdminToken("--admin-token", "secret")
	a, err := agent.Start(agent.Config{
		Worker: spec, Bus: bus.Config{URL: bustest.Start(t).URL}, Listen: "127.0.0.1:0", Access: access.Admin{Tokens: tokens}, Log: slog.New(slog.DiscardHandler),
	})
	if err != nil {
		t.Fatal(err)
	}
	defer a.Close()
	r := startCold(t, nil)
	r.await("the probes to pass", func() bool {
		return r.do(http.MethodGet, a.URL+"/health", nil).status == 200 && r.do(http.MethodGet, a.URL+"/live", nil).status == 200
	})
	for _, route := range []string{"GET /metrics", "GET /load", "POST /load", "POST /events"} {
		method, path, _ := strings.Cut(route, " ")
		without, with := r.do(method, a.URL+path, "{}"), r.do(method, a.URL+path, "{}", "Authorization", "Bearer secret")
		if without.status != 401 || with.status/100 != 2 {
			t.Errorf("%s: got %d, and %d with the token", route, without.status, with.status)
		}
	}
}

func TestWhatHasDepartedLeavesTheMetrics(t *testing.T) {
	t.Parallel()
	url, set := startAdapters(t, "departing-adapter", "staying")
	_, urls := startMocks(t, 1, mock.Config{Model: "departing-model"})
	r := start(t, []string{url, urls[0] + ",id=departing-worker"}, func(c *server.Config) { c.Scale.Interval = 2 * time.Millisecond })
	for _, model := range []string{"departing-adapter", "departing-model", "staying"} {
		r.ok(chatPath, with(chat(words(1, 100)), "model", model))
		r.await("the tokens of "+model, func() bool { return r.metric("stoker_tokens_total", model) > 0 })
	}
	r.await("the miss account", func() bool { return r.metric("stoker_miss_tokens_total", "departing-model") > 0 })
	total := r.Doctor.Total()
	set([]string{"staying"})
	r.Fleet.Worker("departing-worker").Drain()
	// A model's own series stay for as long as it is expected back, so that its alert can fire. Package metrics tests their going.
	r.await("the series to go", func() bool {
		return !slices.ContainsFunc(strings.Split(r.do(http.MethodGet, r.AdminURL+"/metrics", nil).body, "\n"), func(line string) bool {
			return strings.Contains(line, "departing") && (!strings.HasPrefix(line, "stoker_model_") || !strings.Contains(line, `model="departing-model"`))
		})
	})
	if r.metric("stoker_tokens_total", "staying") == 0 || r.Doctor.Total().PromptTokens < total.PromptTokens {
		t.Error("counts that should stay have gone")
	}
}
