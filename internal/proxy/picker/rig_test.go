package picker_test

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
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

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/prompt/builtin"
	"github.com/stoker-llm/stoker/internal/proxy/picker/envoytest"
	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/sim/mock"
	"github.com/stoker-llm/stoker/internal/util/freeport"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

type object = envoytest.Object

const chatPath = "/v1/chat/completions"

// One Envoy serves every test. Each listener has ports for a picker, and for engines if its cluster is static.
var shared struct {
	once     sync.Once
	envoy    *envoytest.Envoy
	err      error
	gateways map[string]envoytest.Gateway
	plain    chan string // The names of the listeners that have the usual settings, and are free.
}

func TestMain(m *testing.M) {
	goleak.VerifyTestMain(closing{m})
}

type closing struct{ *testing.M }

func (m closing) Run() int {
	code := m.M.Run()
	if shared.envoy != nil {
		shared.envoy.Close()
	}
	return code
}

func reserve(n int) (addresses []string) {
	for range n {
		port, err := freeport.Reserve()
		shared.err, addresses = cmp.Or(shared.err, err), append(addresses, "127.0.0.1:"+port)
	}
	return addresses
}

func venv(t *testing.T) string {
	testenv.Installed(t, "py", "bin", "envoy")
	return testenv.Installed(t, "py")
}

func startEnvoy(venv string) {
	open := object{"failure_mode_allow": true}
	shared.gateways = map[string]envoytest.Gateway{
		"trusting":      {Trusting: true},
		"plaintext":     {Plaintext: true},
		"impatient":     {Filter: object{"message_timeout": "0.2s"}},
		"fallbacks":     {Engines: reserve(2)},
		"outside":       {Engines: reserve(2), Subsets: true},
		"open":          {Filter: open},
		"open, checked": {Filter: open, HealthCheck: true, Engines: reserve(1)},
		"open, by name": {Filter: open, HealthCheck: true},
		"two pickers":   {Pickers: reserve(2), HealthCheck: true, Subsets: true},
		"observing":     {Filter: object{"observability_mode": true}, Modes: object{"request_body_mode": "STREAMED", "response_body_mode": "STREAMED"}},
	}
	for _, wrong := range wrongModes {
		shared.gateways[wrong.setting+" "+wrong.value] = envoytest.Gateway{Modes: object{wrong.setting: wrong.value}}
	}
	const plain = 32
	shared.plain = make(chan string, plain)
	for i := range plain {
		shared.gateways[fmt.Sprint("plain", i)] = envoytest.Gateway{Subsets: true}
		shared.plain <- fmt.Sprint("plain", i)
	}
	for name, g := range shared.gateways {
		if g.Pickers == nil {
			g.Pickers = reserve(1)
			shared.gateways[name] = g
		}
	}
	if shared.err == nil {
		shared.envoy, shared.err = envoytest.Start(venv, shared.gateways)
	}
}

// A gateway is one of Envoy's listeners, with a client.
type gateway struct {
	envoytest.Gateway
	t         *testing.T
	name, url string
	client    *http.Client
}

// listener returns the listener of a name, or with none a plain one.
func listener(t *testing.T, name string) *gateway {
	t.Helper()
	installed := venv(t)
	shared.once.Do(func() { startEnvoy(installed) })
	if shared.err != nil {
		t.Fatal(shared.err)
	}
	if name == "" {
		name = <-shared.plain
		t.Cleanup(func() { shared.plain <- name })
	}
	g := &gateway{Gateway: shared.gateways[name], t: t, name: name, url: shared.envoy.URLs[name], client: &http.Client{Transport: &http.Transport{}}}
	t.Cleanup(g.client.CloseIdleConnections)
	return g
}

// A rig is a router that is a gateway's picker.
type rig struct {
	*server.Server
	*gateway
	log *logBuffer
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

type edit = func(*server.Config)

// start starts a picker behind a plain listener, and waits until its workers are ready.
func start(t *testing.T, specs []string, edits ...edit) *rig {
	t.Helper()
	return listener(t, "").start(specs, edits...)
}

// startAlone starts a picker with no Envoy.
func startAlone(t *testing.T, specs []string, edits ...edit) *rig {
	t.Helper()
	g := &gateway{Gateway: envoytest.Gateway{Pickers: []string{"127.0.0.1:0"}}, t: t, client: &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}}
	return g.start(specs, edits...)
}

func (g *gateway) start(specs []string, edits ...edit) *rig {
	t := g.t
	t.Helper()
	r := &rig{gateway: g, log: &logBuffer{}}
	config := server.DefaultConfig().OnFreePorts()
	config.Log, config.Fleet.PollInterval = slog.New(slog.NewTextHandler(r.log, nil)), 200*time.Millisecond
	config.Picker.Address, config.Picker.Plaintext = g.Pickers[0], g.Plaintext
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
		if r.Close(); t.Failed() {
			t.Log(r.log)
		}
	})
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

// unpolled leaves it to requests to show what becomes of an engine.
func unpolled(c *server.Config) { c.Fleet.PollInterval = time.Hour }

func (g *gateway) await(what string, done func() bool) {
	g.t.Helper()
	testenv.Await(g.t, what, done)
}

// startMocks starts an engine on each address, which may be empty. It returns their addresses, which are also their workers' ids.
func startMocks(t *testing.T, config mock.Config, addresses ...string) (engines []*mock.Server, ids []string) {
	t.Helper()
	config.NoDelay, config.BlockSize, config.CacheTokens = config.Speedup == 0, 16, 1<<18
	for _, address := range addresses {
		config.Listen = address
		started, err := mock.Start(config)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(started.Close)
		engines, ids = append(engines, started), append(ids, strings.TrimPrefix(started.URL(), "http://"))
	}
	return engines, ids
}

// startStub starts a plain OpenAI server of the built-in model, which hands every POST to handle.
func startStub(t *testing.T, handle http.HandlerFunc) (stub *httptest.Server, id string) {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /v1/models", func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintf(w, `{"object":"list","data":[{"id":%q,"object":"model"}]}`, builtin.Model)
	})
	mux.HandleFunc("POST /", handle)
	mux.HandleFunc("GET /", http.NotFound)
	stub = httptest.NewServer(mux)
	t.Cleanup(func() { stub.CloseClientConnections(); stub.Close() })
	return stub, stub.Listener.Addr().String()
}

const (
	answer     = `{"choices":[{"index":0,"message":{"content":"Hi"},"finish_reason":"stop"}],"usage":{"prompt_tokens":9,"completion_tokens":1}}`
	tokenEvent = "data: {\"choices\":[{\"index\":0,\"delta\":{\"content\":\"Hi\"}}]}\n\n"
	lastEvent  = "data: [DONE]\n\n"
)

// A sighting is a request as an engine got it.
type sighting struct {
	*http.Request
	body string
}

// startRecorder starts a stub that answers at once, and tells what it was sent.
func startRecorder(t *testing.T) (seen chan sighting, id string) {
	seen = make(chan sighting, 64)
	_, id = startStub(t, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		seen <- sighting{r, string(body)}
		_, _ = io.WriteString(w, answer)
	})
	return seen, id
}

// next returns what a recorder saw of a request that has been answered.
func next(t *testing.T, seen chan sighting) sighting {
	t.Helper()
	if len(seen) == 0 {
		t.Fatal("the engine got no request")
	}
	return <-seen
}

// startFeeder starts a stub that streams one token, and then whatever it is fed until the channel closes.
func startFeeder(t *testing.T) (feed chan string, stub *httptest.Server, id string) {
	feed = make(chan string)
	stub, id = startStub(t, func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		w.Header().Set("Content-Type", "text/event-stream")
		for text, more := tokenEvent, true; more; {
			_, _ = io.WriteString(w, text)
			w.(http.Flusher).Flush()
			select {
			case text, more = <-feed:
			case <-r.Context().Done():
				return
			}
		}
	})
	return feed, stub, id
}

type reply struct {
	status int
	header http.Header
	body   string
	err    error
}

func (r reply) get(path string) gjson.Result { return gjson.Get(r.body, path) }
func (r reply) worker() string               { return r.header.Get("X-Stoker-Worker") }

func (r reply) predicted() int {
	n, _ := strconv.Atoi(r.header.Get("X-Stoker-Predicted-Tokens"))
	return n
}

// open sends a request whose body is a string or a value for JSON. Headers come as name, value pairs.
func (g *gateway) open(ctx context.Context, method, url string, body any, headers ...string) (*http.Response, error) {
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
	return g.client.Do(req)
}

func (g *gateway) do(method, url string, body any, headers ...string) reply {
	ctx, cancel := context.WithTimeout(g.t.Context(), time.Minute)
	defer cancel()
	resp, err := g.open(ctx, method, url, body, headers...)
	if err != nil {
		return reply{err: err}
	}
	defer resp.Body.Close()
	data, err := io.ReadAll(resp.Body)
	return reply{resp.StatusCode, resp.Header, string(data), err}
}

func (g *gateway) post(path string, body any, headers ...string) reply {
	return g.do(http.MethodPost, g.url+path, body, headers...)
}

// ok posts a request that must succeed.
func (g *gateway) ok(path string, body any, headers ...string) reply {
	g.t.Helper()
	return g.want(g.post(path, body, headers...), http.StatusOK)
}

// want checks a reply's status, and that its body has these texts.
func (g *gateway) want(got reply, status int, texts ...string) reply {
	g.t.Helper()
	ok := got.status == status && got.err == nil
	for _, text := range texts {
		ok = ok && strings.Contains(got.body, text)
	}
	if !ok {
		g.t.Errorf("got %d %.400s (%v), want %d with %q", got.status, got.body, got.err, status, texts)
	}
	return got
}

// begin starts a stream, and reads its first event. Rest reads the others.
func (g *gateway) begin(body object, headers ...string) (rest func() (string, error), hangUp func()) {
	g.t.Helper()
	ctx, hangUp := context.WithTimeout(g.t.Context(), time.Minute)
	resp, err := g.open(ctx, http.MethodPost, g.url+chatPath, with(body, "stream", true), headers...)
	if err != nil {
		g.t.Fatal(err)
	}
	g.t.Cleanup(func() { hangUp(); resp.Body.Close() })
	events := bufio.NewReader(resp.Body)
	for range 2 {
		if line, err := events.ReadString('\n'); err != nil {
			g.t.Fatalf("status %d, %q: %v", resp.StatusCode, line, err)
		}
	}
	return func() (string, error) {
		text, err := io.ReadAll(events)
		return string(text), err
	}, hangUp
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

// awaitEnded waits until so many requests have been counted under a status, and checks that no worker is still held.
func (r *rig) awaitEnded(status, n int) {
	r.t.Helper()
	r.await(fmt.Sprintf("%d requests to end with %d", n, status), func() bool { return r.metric("stoker_requests_total", fmt.Sprintf(`"%d"`, status)) == float64(n) })
	for _, w := range r.Fleet.Workers() {
		if n := w.Status().InFlight; n != 0 {
			r.t.Errorf("%s still has %d requests", w.ID, n)
		}
	}
}

func (r *rig) state(id string) health.State { return r.Fleet.Worker(id).Status().State }

// words returns n tokens of text that depend on the seed alone.
func words(seed, n int) string {
	random := rand.New(rand.NewPCG(uint64(seed), 0))
	var text strings.Builder
	for range n {
		text.WriteString(" " + builtin.Words[random.IntN(len(builtin.Words))])
	}
	return text.String()
}

func chat(texts ...string) object {
	var messages []object
	for i, text := range texts {
		messages = append(messages, object{"role": []string{"user", "assistant"}[i%2], "content": text})
	}
	return object{"model": builtin.Model, "max_tokens": 4, "messages": messages}
}

func with(body object, key string, value any) object {
	body[key] = value
	return body
}

// subset returns the header with which Envoy gives the picker a list of endpoints.
func subset(endpoints ...string) []string {
	list, _ := json.Marshal(append([]string{}, endpoints...))
	return []string{envoytest.SubsetHeader, string(list)}
}
