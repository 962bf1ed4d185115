package server_test

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"io"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/tidwall/gjson"
	"go.uber.org/goleak"

	"github.com/stoker-llm/stoker/internal/admin"
	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/prompt/builtin"
	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/sim/mock"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type object = map[string]any

const chatPath = "/v1/chat/completions"

// A rig is a running router with a client.
type rig struct {
	*server.Server
	t      *testing.T
	client *http.Client
	log    *logBuffer
}

type logBuffer struct {
	mu   sync.Mutex
	text strings.Builder
}

func (b *logBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *logBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}

func startMocks(t *testing.T, n int, config mock.Config) (engines []*mock.Server, urls []string) {
	t.Helper()
	config.NoDelay = config.Speedup == 0
	config.BlockSize = cmp.Or(config.BlockSize, 16)
	config.CacheTokens = cmp.Or(config.CacheTokens, 1<<18)
	for range n {
		started, err := mock.Start(config)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(started.Close)
		engines, urls = append(engines, started), append(urls, started.URL())
	}
	return engines, urls
}

// startStub starts a plain OpenAI server of the model "m", which hands every POST to handle.
func startStub(t *testing.T, handle http.HandlerFunc) *httptest.Server {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /v1/models", func(w http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(w, `{"object":"list","data":[{"id":"m","object":"model"}]}`)
	})
	mux.HandleFunc("POST /", handle)
	mux.HandleFunc("GET /", http.NotFound)
	stub := httptest.NewServer(mux)
	t.Cleanup(func() { stub.CloseClientConnections(); stub.Close() })
	return stub
}

// startCold starts a router and does not wait for its workers.
func startCold(t *testing.T, specs []string, edits ...func(*server.Config)) *rig {
	t.Helper()
	r := &rig{t: t, log: &logBuffer{}, client: &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 256}}}
	config := server.DefaultConfig().OnFreePorts()
	config.Log, config.Fleet.PollInterval = slog.New(slog.NewTextHandler(r.log, nil)), 100*time.Millisecond
	for _, text := range specs {
		spec, err := engine.ParseSpec(text)
		if err != nil {
			t.Fatal(err)
		}
		config.Workers = append(config.Workers, spec)
	}
	for _, edit := range edits {
		edit(&config)
	}
	var err error
	r.Server, err = server.Start(config)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		r.client.CloseIdleConnections()
		r.Close()
		if t.Failed() {
			t.Log(r.log)
		}
	})
	return r
}

// start starts a router and waits until every worker is ready and heard.
func start(t *testing.T, specs []string, edits ...func(*server.Config)) *rig {
	t.Helper()
	r := startCold(t, specs, edits...)
	for _, w := range r.Fleet.Workers() {
		r.await(w.ID+" to be ready", func() bool {
			status := w.Status()
			ready := status.State == health.Ready && status.Events == (len(status.Streams) > 0)
			for _, stream := range status.Streams {
				ready = ready && stream.Connected
			}
			return ready
		})
	}
	return r
}

func (r *rig) await(what string, done func() bool) {
	r.t.Helper()
	testenv.Await(r.t, what, done)
}

type reply struct {
	status int
	header http.Header
	body   string
}

func (r reply) get(path string) gjson.Result { return gjson.Get(r.body, path) }
func (r reply) worker() string               { return r.header.Get("X-Stoker-Worker") }

func (r reply) predicted() int {
	n, _ := strconv.Atoi(r.header.Get("X-Stoker-Predicted-Tokens"))
	return n
}

// open sends a request whose body is a string or a value for JSON. Headers come as name, value pairs.
func (r *rig) open(ctx context.Context, method, url string, body any, headers ...string) (*http.Response, error) {
	var data []byte
	if text, ok := body.(string); ok {
		data = []byte(text)
	} else if body != nil {
		data, _ = json.Marshal(body)
	}
	req, err := http.NewRequestWithContext(ctx, method, url, bytes.NewReader(data))
	if err != nil {
		return nil, err
	}
	req.Header.Set("Content-Type", "application/json")
	for i := 0; i < len(headers); i += 2 {
		req.Header.Set(headers[i], headers[i+1])
	}
	return r.client.Do(req)
}

func (r *rig) do(method, url string, body any, headers ...string) reply {
	r.t.Helper()
	resp, err := r.open(r.t.Context(), method, url, body, headers...)
	if err != nil {
		r.t.Error(err)
		return reply{}
	}
	defer resp.Body.Close()
	data, err := io.ReadAll(resp.Body)
	if err != nil {
		r.t.Error(err)
	}
	return reply{resp.StatusCode, resp.Header, string(data)}
}

func (r *rig) post(path string, body any, headers ...string) reply {
	r.t.Helper()
	return r.do(http.MethodPost, r.URL+path, body, headers...)
}

// ok posts a request that must succeed.
func (r *rig) ok(path string, body any, headers ...string) reply {
	r.t.Helper()
	got := r.post(path, body, headers...)
	if got.status != http.StatusOK {
		r.t.Errorf("POST %s = %d %.300s", path, got.status, got.body)
	}
	return got
}

func (r *rig) workers() map[string]admin.Worker {
	var list struct{ Workers []admin.Worker }
	if err := json.Unmarshal([]byte(r.do(http.MethodGet, r.AdminURL+"/workers", nil).body), &list); err != nil {
		r.t.Fatal(err)
	}
	workers := map[string]admin.Worker{}
	for _, w := range list.Workers {
		workers[w.ID] = w
	}
	return workers
}

func (r *rig) inFlight() (n int) {
	for _, w := range r.workers() {
		n += w.InFlight
	}
	return n
}

// cached returns what /explain says that a worker holds of a prompt, on its best rank.
func (r *rig) cached(body any, worker string) (best admin.CachedTokens) {
	var e admin.Explanation
	if err := json.Unmarshal([]byte(r.do(http.MethodPost, r.AdminURL+"/explain", body).body), &e); err != nil {
		r.t.Fatal(err)
	}
	for _, c := range e.Workers {
		if c.ID == worker && c.CachedTokens.Device >= best.Device {
			best = c.CachedTokens
		}
	}
	return best
}

// store puts a prompt in a worker's cache and waits until the router knows.
func (r *rig) store(body any, worker string) {
	r.t.Helper()
	whole := int(r.ok(chatPath, body, "X-Stoker-Worker", worker).get("usage.prompt_tokens").Int()) - r.workers()[worker].BlockSize
	r.await("the store events", func() bool { return r.cached(body, worker).Device > whole })
}

// metric sums the series of a metric whose lines hold every given label.
func (r *rig) metric(name string, labels ...string) (sum float64) {
lines:
	for line := range strings.Lines(r.do(http.MethodGet, r.AdminURL+"/metrics", nil).body) {
		if !strings.HasPrefix(line, name+"{") && !strings.HasPrefix(line, name+" ") {
			continue
		}
		for _, label := range labels {
			if !strings.Contains(line, label) {
				continue lines
			}
		}
		value, _ := strconv.ParseFloat(strings.TrimSpace(line[strings.LastIndexByte(line, ' '):]), 64)
		sum += value
	}
	return sum
}

func id(url string) string { return strings.TrimPrefix(url, "http://") }

// words returns n tokens of text that depend on the seed alone.
func words(seed, n int) string {
	random := rand.New(rand.NewPCG(uint64(seed), 0))
	var text strings.Builder
	for range n {
		text.WriteString(" " + builtin.Words[random.IntN(len(builtin.Words))])
	}
	return text.String()
}

// turns makes messages that alternate between user and assistant.
func turns(texts ...string) (messages []object) {
	for i, text := range texts {
		messages = append(messages, object{"role": []string{"user", "assistant"}[i%2], "content": text})
	}
	return messages
}

func chat(texts ...string) object {
	return object{"model": builtin.Model, "max_tokens": 4, "messages": turns(texts...)}
}

func with(body object, key string, value any) object {
	body[key] = value
	return body
}
