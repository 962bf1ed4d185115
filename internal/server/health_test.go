package server_test

import (
	"context"
	"io"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/bus/bustest"
	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

// A fallible engine is one whose health checks and requests can each be made to fail.
type fallible struct {
	url                     string
	unhealthy, broken, hung atomic.Bool
	requests, canaries      atomic.Int32
}

// startFallible also answers 500 to ?poison, and hangs up on ?deadly.
func startFallible(t *testing.T, n int) (engines []*fallible, urls []string) {
	for range n {
		p := &fallible{}
		p.url = startAiling(t, func(w http.ResponseWriter, r *http.Request) {
			probe := r.Method == http.MethodGet
			if body, _ := io.ReadAll(r.Body); isCanary(body) {
				p.canaries.Add(1)
			} else if !probe {
				p.requests.Add(1)
			}
			switch {
			case probe && p.hung.Load():
				<-r.Context().Done()
			case probe && p.unhealthy.Load(), !probe && p.broken.Load(), r.URL.Query().Has("poison"):
				w.WriteHeader(http.StatusInternalServerError)
			case r.URL.Query().Has("deadly"):
				panic(http.ErrAbortHandler)
			case !probe:
				_, _ = io.WriteString(w, goodReply)
			}
		})
		engines, urls = append(engines, p), append(urls, p.url)
	}
	return engines, urls
}

func isCanary(body []byte) bool { return strings.Contains(string(body), `"Hello"`) }

const plainRequest = `{"model":"m"}`

// sendUntil sends requests, all of which must succeed, until done.
func (r *rig) sendUntil(what string, done func() bool) {
	r.t.Helper()
	r.await(what, func() bool { return r.ok(chatPath, plainRequest).status != http.StatusOK || done() })
}

func TestAnEjectedWorkerIsTestedWithNoClientsRequest(t *testing.T) {
	t.Parallel()
	engines, urls := startFallible(t, 3)
	r := start(t, urls, func(c *server.Config) { c.Fleet.PollInterval = 20 * time.Millisecond })
	sick := engines[0]
	sick.broken.Store(true)
	r.sendUntil("an ejection", func() bool { return r.workers()[id(sick.url)].State == health.Ejected })
	failed, tested := sick.requests.Load(), sick.canaries.Load()
	r.sendUntil("several tests", func() bool { return sick.canaries.Load() > tested+10 })
	if w := r.workers()[id(sick.url)]; sick.requests.Load() != failed || w.State != health.Ejected || w.Ejections != 1 || !strings.Contains(w.Problem, "status 500") {
		t.Errorf("it failed %d requests and then %d more, and is %+v", failed, sick.requests.Load()-failed, w)
	}
	sick.broken.Store(false)
	r.await("it to serve again", func() bool { return r.ok(chatPath, plainRequest).worker() == id(sick.url) })
}

func TestPoisonRequestsDoNotEjectTheFleet(t *testing.T) {
	t.Parallel()
	_, urls := startFallible(t, 4)
	r := start(t, urls, func(c *server.Config) { c.Fleet.PollInterval = time.Minute }) // Nobody comes back during the test.
	for _, poison := range []string{"?poison", "?deadly"} {
		for i := range 100 {
			if r.post(chatPath+poison, plainRequest); i%10 == 0 {
				r.ok(chatPath, plainRequest)
			}
		}
		ejected := 0
		for _, w := range r.workers() {
			ejected += w.Ejections
		}
		if ejected > 0 {
			t.Errorf("%s ejected %d of 4", poison, ejected)
		}
	}
}

// A starter starts a router for some engines, and waits until they are ready.
type starter func(t *testing.T, urls []string, edits ...func(*server.Config)) *rig

// watchedBothWays runs a test with engines that the router watches, and with engines that agents do.
func watchedBothWays(t *testing.T, test func(*testing.T, starter)) {
	t.Parallel()
	behindAgents := func(t *testing.T, urls []string, edits ...func(*server.Config)) *rig {
		b := bustest.Start(t)
		r := startCold(t, nil, append(edits, joining(b.URL))...)
		for _, url := range urls {
			startAgent(t, b.URL, url)
			r.awaitState(id(url), health.Ready)
		}
		return r
	}
	for name, start := range map[string]starter{"directly": start, "behind agents": behindAgents} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, start)
		})
	}
}

func TestThePoolIsNeverEmptiedByProbesOrEjection(t *testing.T) {
	watchedBothWays(t, poolIsNeverEmptied)
}

func poolIsNeverEmptied(t *testing.T, start starter) {
	engines, urls := startFallible(t, 2)
	r := start(t, urls, func(c *server.Config) { c.Fleet.PollInterval = 50 * time.Millisecond })
	state := func(i int) string { return string(r.workers()[id(urls[i])].State) }
	engines[0].unhealthy.Store(true)
	r.await("one to be down", func() bool { return state(0) == "down" })
	for range 10 {
		if got := r.ok(chatPath, plainRequest).worker(); got != id(urls[1]) {
			t.Fatal("a worker that is down served while another was ready")
		}
	}
	engines[1].unhealthy.Store(true)
	r.await("both to be down", func() bool { return state(1) == "down" })
	r.ok(chatPath, plainRequest)
	if got := r.do(http.MethodGet, r.URL+"/health", nil); got.status != http.StatusOK {
		t.Errorf("/health gave %d while requests succeed", got.status)
	}

	for _, p := range engines {
		p.unhealthy.Store(false)
	}
	r.await("both to be ready", func() bool { return state(0) == "ready" && state(1) == "ready" })
	engines[0].broken.Store(true)
	r.sendUntil("an ejection", func() bool { return state(0) == "ejected" })
	engines[0].broken.Store(false)
	engines[1].broken.Store(true)
	r.ok(chatPath, plainRequest)
}

func TestAFrozenEngineIsAvoidedAndABusyOneIsNot(t *testing.T) { watchedBothWays(t, frozenIsAvoided) }

func frozenIsAvoided(t *testing.T, start starter) {
	engines, urls := startFallible(t, 3)
	r := start(t, urls)
	frozen, busy := id(urls[0]), id(urls[1])
	engines[0].hung.Store(true)
	engines[1].hung.Store(true)
	r.await("the frozen one to be found silent", func() bool {
		r.ok(chatPath, plainRequest, "X-Stoker-Worker", busy)
		return r.workers()[frozen].Silent
	})
	served := map[string]int{}
	for range 60 {
		served[r.ok(chatPath, plainRequest).worker()]++
	}
	if served[frozen] > 0 || served[busy] == 0 {
		t.Errorf("the frozen one got %d requests, and the busy one %d", served[frozen], served[busy])
	}
	engines[0].hung.Store(false)
	engines[1].hung.Store(false)
}

func TestRequestsLeaveAnEngineThatClosesItsPortAndHangs(t *testing.T) {
	t.Parallel()
	var arrived atomic.Int32
	closing := startStub(t, func(_ http.ResponseWriter, r *http.Request) {
		if _, _ = io.Copy(io.Discard, r.Body); r.URL.Path == chatPath {
			arrived.Add(1)
			<-r.Context().Done()
		}
	})
	r := start(t, []string{closing.URL})
	var calls sync.WaitGroup
	defer calls.Wait()
	for _, body := range []any{plainRequest, streamed} {
		calls.Go(func() { r.ok(chatPath, body) })
	}
	r.await("both requests", func() bool { return arrived.Load() == 2 })
	_, spare := startFallible(t, 1)
	r.do(http.MethodPost, r.AdminURL+"/workers", object{"spec": spare[0]})
	closing.Listener.Close()
	closing.Config.SetKeepAlivesEnabled(false) // It closes the idle connections, as uvicorn does.
	r.await("the requests to move", func() bool { return r.inFlight() == 0 })
}

func TestADrainMovesTheStreamsThatOutlastItsGrace(t *testing.T) {
	t.Parallel()
	engines, urls := startMocks(t, 2, mock.Config{Speedup: 1})
	r := start(t, urls)
	body := with(with(chat(words(1, 50)), "max_tokens", 100), "stream", true)
	resp, err := r.open(t.Context(), http.MethodPost, r.URL+chatPath, body)
	if err != nil {
		t.Fatal(err)
	}
	defer resp.Body.Close()
	first, from := make([]byte, 1), resp.Header.Get("X-Stoker-Worker")
	if _, err := io.ReadFull(resp.Body, first); err != nil {
		t.Fatal(err)
	}
	for i, url := range urls {
		if id(url) == from {
			engines[i].Pause()
		}
	}
	for grace, want := range map[string]int{"soon": 400, "-1s": 400} {
		if got := r.do(http.MethodDelete, r.AdminURL+"/workers/"+from+"?grace="+grace, nil); got.status != want || r.workers()[from].State != "ready" {
			t.Errorf("grace=%s gave %d %s", grace, got.status, got.body)
		}
	}
	r.do(http.MethodDelete, r.AdminURL+"/workers/"+from+"?grace=50ms", nil)
	if rest, _ := io.ReadAll(resp.Body); strings.Count(string(rest), `"content":" `) != 100 || strings.Contains(string(rest), `"error"`) {
		t.Errorf("the stream went on with %s", rest)
	}
	r.await("the worker to go", func() bool { return len(r.workers()) == 1 })
}

func TestShutdownServesLateRequestsAndEndsStreamsWithAnError(t *testing.T) {
	t.Parallel()
	stub := startStub(t, func(w http.ResponseWriter, r *http.Request) {
		if _, _ = io.Copy(io.Discard, r.Body); r.URL.Query().Has("endless") {
			emit(w, token)
			<-r.Context().Done()
		}
	})
	for _, c := range []struct {
		delay time.Duration
		late  int
	}{{time.Hour, http.StatusOK}, {0, http.StatusServiceUnavailable}} {
		r := start(t, []string{stub.URL}, func(config *server.Config) { config.ShutdownDelay = c.delay })
		var calls sync.WaitGroup
		calls.Go(func() {
			if got := r.post(chatPath+"?endless", streamed).body; !strings.HasPrefix(got, token) || !strings.Contains(got, "shutting_down") || !strings.HasSuffix(got, "[DONE]\n\n") {
				t.Errorf("the stream was %q", got)
			}
		})
		r.await("the first token", func() bool { return r.metric("stoker_time_to_first_token_seconds_count") == 1 })
		grace, end := context.WithCancel(t.Context())
		calls.Go(func() {
			if r.Shutdown(grace) {
				t.Error("Shutdown says that all finished")
			}
		})
		r.await("/health to fail", func() bool { return r.do(http.MethodGet, r.URL+"/health", nil).status == http.StatusServiceUnavailable })
		r.await("a late request's answer, which closes its connection", func() bool {
			resp, err := r.open(t.Context(), http.MethodPost, r.URL+chatPath, plainRequest)
			return err == nil && resp.Body.Close() == nil && resp.StatusCode == c.late && resp.Close
		})
		end()
		calls.Wait()
	}
}
