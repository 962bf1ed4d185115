package server_test

import (
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/access"
	"github.com/stoker-llm/stoker/internal/bus/bustest"
	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

// A gate stands before an engine, and asks for one of its keys, if it has any, on the routes under /v1.
type gate struct {
	url      string
	keys     atomic.Pointer[[]string]
	admitted atomic.Value // The key of the last POST that passed.
	loading  atomic.Bool
	// While mute is set the metrics page is empty, and muted counts the requests for it.
	mute  atomic.Bool
	muted atomic.Int32
}

func startGate(t *testing.T, engine string, keys ...string) *gate {
	g := new(gate)
	g.accept(keys...)
	base, _ := url.Parse(engine)
	forward := httputil.NewSingleHostReverseProxy(base)
	forward.Transport, forward.ErrorHandler = &http.Transport{DisableKeepAlives: true}, func(http.ResponseWriter, *http.Request, error) {}
	front := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch key, keys := access.Credential(r.Header), *g.keys.Load(); {
		case g.loading.Load():
			w.WriteHeader(http.StatusServiceUnavailable)
		case g.mute.Load() && r.URL.Path == "/metrics":
			g.muted.Add(1)
		case len(keys) > 0 && strings.HasPrefix(r.URL.Path, "/v1") && !slices.Contains(keys, key):
			w.WriteHeader(http.StatusUnauthorized)
		default:
			if r.URL.Path == chatPath {
				g.admitted.Store(key)
			}
			forward.ServeHTTP(w, r)
		}
	}))
	t.Cleanup(func() { front.CloseClientConnections(); front.Close() })
	g.url = front.URL
	return g
}

func (g *gate) accept(keys ...string) { g.keys.Store(&keys) }

func rewrite(t *testing.T, path string, lines ...string) {
	t.Helper()
	if err := os.WriteFile(path+".new", []byte("# A list.\n"+strings.Join(lines, "\n")+"\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	if err := os.Rename(path+".new", path); err != nil {
		t.Fatal(err)
	}
}

// startListed starts a router on a file of workers, and returns what rewrites that.
func startListed(t *testing.T, lines ...string) (*rig, func(...string)) {
	path := filepath.Join(t.TempDir(), "workers")
	rewrite(t, path, lines...)
	r := startCold(t, nil, func(c *server.Config) { c.Discovery.File, c.Discovery.FileInterval = path, 10*time.Millisecond })
	return r, func(lines ...string) { rewrite(t, path, lines...) }
}

// serveUntil sends chats, all of which must be served, until done.
func (r *rig) serveUntil(what string, done func() bool) {
	r.t.Helper()
	r.await(what, func() bool { return r.ok(chatPath, chat("hello")).status != http.StatusOK || done() })
}

func (r *rig) logged(text string, times int) func() bool {
	return func() bool { return strings.Count(r.log.String(), text) >= times }
}

// pausedStream begins a stream that its engine has paused, and returns what reads it to its end.
func (r *rig) pausedStream(engine *mock.Server) (finish func()) {
	engine.Pause()
	done := make(chan string, 1)
	go func() {
		var text []byte
		if resp, err := r.open(context.Background(), http.MethodPost, r.URL+chatPath, with(chat("hi"), "stream", true)); err == nil {
			text, _ = io.ReadAll(resp.Body)
			resp.Body.Close()
		}
		done <- string(text)
	}()
	r.await("the stream", func() bool { return r.inFlight() == 1 })
	return func() {
		r.t.Helper()
		engine.Resume()
		if text := <-done; strings.Contains(text, `"error"`) || !strings.HasSuffix(text, "data: [DONE]\n\n") {
			r.t.Errorf("the stream was %q", text)
		}
	}
}

func TestAKeyChangesInEitherOrder(t *testing.T) {
	t.Parallel()
	_, urls := startMocks(t, 1, mock.Config{})
	g := startGate(t, urls[0], "first")
	line, body := g.url+",replay=off,api-key=", chat(words(1, 200))
	r, list := startListed(t, line+"first")
	r.awaitState(id(g.url), health.Ready)
	r.serveUntil("events", func() bool {
		return r.ok(chatPath, chat(time.Now().String(), words(2, 40))).status == 200 && r.workers()[id(g.url)].IndexedBlocks > 0
	})
	r.store(body, id(g.url))
	uses := func(key string) func() bool { return func() bool { return g.admitted.Load() == key } }

	g.accept("first", "second")
	list(line + "second")
	r.serveUntil("a key that the engine has", uses("second"))
	g.accept("second")

	list(line + "mistyped")
	r.serveUntil("the warning", func() bool {
		return strings.Contains(strings.Join(r.workers()[id(g.url)].Warnings, ""), "refuses the worker's new key")
	})
	list(line + "third")
	r.serveUntil("the change", r.logged("new_key=true", 3))
	r.serveUntil("the key before", uses("second"))
	g.accept("third")
	r.serveUntil("a key that the file had first", uses("third"))

	g.accept("fourth")
	list(line + "fourth")
	r.await("a key that the engine had first", func() bool { return r.post(chatPath, chat("hello")).status == http.StatusOK })
	if r.cached(body, id(g.url)).Device < 192 || strings.Contains(r.log.String(), "fourth") {
		t.Error("the index was lost, or a key was logged")
	}
}

func TestTheKeyOfAgentsEnginesFollowsItsFile(t *testing.T) {
	t.Parallel()
	_, urls := startMocks(t, 1, mock.Config{})
	g, b, path := startGate(t, urls[0], "old"), bustest.Start(t), filepath.Join(t.TempDir(), "key")
	rewrite(t, path, "old")
	startAgent(t, b.URL, urls[0]+",advertise="+g.url)
	r := startCold(t, nil, joining(b.URL), func(c *server.Config) { c.Files, c.EngineKeyFile = new(access.Files), path })
	r.awaitState(id(g.url), health.Ready)
	rewrite(t, path, "new")
	r.serveUntil("the change", r.logged("reloaded a file", 1))
	r.ok(chatPath, chat("hello"))
	g.accept("new")
	r.ok(chatPath, chat("hello"))
}

func TestSettingsChangeUnderAStreamAndKeepTheIndex(t *testing.T) {
	t.Parallel()
	engines, urls := startMocks(t, 1, mock.Config{})
	r, worker, body := start(t, urls), id(urls[0]), chat(words(1, 200))
	r.store(body, worker)
	finish := r.pausedStream(engines[0])
	add := func(spec string, want int) {
		t.Helper()
		if got := r.do(http.MethodPost, r.AdminURL+"/workers", object{"spec": spec}); got.status != want {
			t.Fatalf("%s: got %d %s, want %d", spec, got.status, got.body, want)
		}
	}
	add(urls[0], http.StatusConflict)
	add(urls[0]+",replay=off,duplicates=set,cache-tokens=64000,store="+filepath.Join(t.TempDir(), "s"), http.StatusOK)
	r.await("the capacity", func() bool { return r.workers()[worker].CacheTokens == 64000 })
	r.await("the store to be tried", r.logged("the store does not answer", 1))
	r.do(http.MethodDelete, r.AdminURL+"/workers/"+worker, nil)
	add(urls[0]+",replay=off,cache-tokens=32000", http.StatusCreated)
	r.await("the next capacity", func() bool { return r.workers()[worker].CacheTokens == 32000 })
	if w := r.workers()[worker]; w.State != health.Ready || r.cached(body, worker).Device < 192 {
		t.Errorf("the worker is %+v", w)
	}
	finish()
}

func TestAWorkerMovesWhenItsNewAddressAnswers(t *testing.T) {
	t.Parallel()
	engines, urls := startMocks(t, 2, mock.Config{})
	same, other, body := startGate(t, urls[0]), startGate(t, urls[1]), chat(words(1, 200))
	r, list := startListed(t, urls[0]+",id=w")
	r.awaitState("w", health.Ready)
	r.store(body, "w")
	list(same.url + ",id=w,replay=off")
	r.serveUntil("the same engine's new address", r.logged("worker ready", 2))
	if r.workers()["w"].URL != same.url || r.cached(body, "w").Device < 192 {
		t.Errorf("the worker is %+v", r.workers()["w"])
	}

	other.loading.Store(true)
	list(other.url + ",id=w")
	r.serveUntil("the change", r.logged("worker will move", 2))
	r.ok(chatPath, chat("hello"))
	finish := r.pausedStream(engines[0])
	other.loading.Store(false)
	r.await("the move", func() bool { return r.workers()["w"].URL == other.url })
	r.serveUntil("the other engine's cache", func() bool { return r.cached(body, "w").Device == 0 && other.admitted.Load() != nil })
	finish()

	list(other.url + ",id=renamed")
	r.serveUntil("the new id", func() bool { return r.workers()["w"].ID == "" })
}
