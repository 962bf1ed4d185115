package server_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/sim/mock"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// impatient shortens the health rules' times, and leaves --stream-idle-timeout at its default.
func impatient(c *server.Config) {
	c.Fleet.PollInterval, c.Fleet.Patience, c.Route.Policy = 50*time.Millisecond, 300*time.Millisecond, "round-robin"
}

// inTurn sends each of n workers about two requests, streamed and not, which must all be served.
func (r *rig) inTurn(n int) (served map[string]int) {
	var mu sync.Mutex
	var calls sync.WaitGroup
	served = map[string]int{}
	for i := range 2 * n {
		calls.Go(func() {
			got := r.ok(chatPath, with(chat(words(i, 20)), "stream", i < n))
			if strings.Contains(got.body, `"error"`) {
				r.t.Errorf("the reply was %s", got.body)
			}
			mu.Lock()
			defer mu.Unlock()
			served[got.worker()]++
		})
	}
	calls.Wait()
	return served
}

func (r *rig) awaitService(worker string) {
	r.t.Helper()
	r.await(worker+" to serve again", func() bool { return r.ok(chatPath, chat("again")).worker() == worker })
}

// midStream starts a long stream, and pauses its engine after the first byte.
func (r *rig) midStream(engines []*mock.Server, body object) (paused *mock.Server, rest func() string) {
	r.t.Helper()
	resp, err := r.open(r.t.Context(), http.MethodPost, r.URL+chatPath, with(with(body, "max_tokens", 100), "stream", true))
	if err != nil {
		r.t.Fatal(err)
	}
	r.t.Cleanup(func() { resp.Body.Close() })
	if _, err := io.ReadFull(resp.Body, make([]byte, 1)); err != nil {
		r.t.Fatal(err)
	}
	for _, paused = range engines {
		if id(paused.URL()) == resp.Header.Get("X-Stoker-Worker") {
			break
		}
	}
	paused.Pause()
	return paused, func() string {
		text, _ := io.ReadAll(resp.Body)
		return string(text)
	}
}

func TestRequestsLeaveAHungEngineAndItReturns(t *testing.T) {
	watchedBothWays(t, func(t *testing.T, start starter) {
		engines, urls := startMocks(t, 2, mock.Config{Speedup: 2})
		r := start(t, urls, impatient)
		for range 3 {
			r.inTurn(2)
		}
		hung, rest := r.midStream(engines, chat("a long reply"))
		r.inTurn(2)
		if text := rest(); strings.Count(text, `"content":" `) != 100 || strings.Contains(text, `"error"`) {
			t.Errorf("the stream went on with %s", text)
		}
		if w := r.workers()[id(hung.URL())]; w.State != health.Ejected || !strings.Contains(w.Problem, "delivered no token") {
			t.Errorf("the hung worker is %+v", w)
		}
		hung.Resume()
		r.awaitService(id(hung.URL()))
	})
}

func TestAStreamThatCannotMoveWaitsForItsEngine(t *testing.T) {
	t.Parallel()
	engines, urls := startMocks(t, 2, mock.Config{Speedup: 2})
	r := start(t, urls, impatient)
	r.inTurn(2)
	hung, rest := r.midStream(engines, with(chat("a trainer's"), "return_token_ids", true))
	r.awaitState(id(hung.URL()), health.Ejected)
	hung.Resume()
	if text := rest(); !strings.Contains(text, `"length"`) || strings.Contains(text, `"error"`) {
		t.Errorf("the stream went on with %s", text)
	}
}

func TestOneHungRankLosesOnlyItsOwnTraffic(t *testing.T) {
	t.Parallel()
	engines, urls := startMocks(t, 2, mock.Config{Ranks: 2})
	r := start(t, urls, impatient)
	for range 3 {
		r.inTurn(4)
	}
	engines[0].PauseRank(1)
	r.inTurn(4)
	if served, w := r.inTurn(4), r.workers()[id(urls[0])]; served[w.ID] == 0 || w.State != health.Ready || !strings.Contains(w.Problem, "rank 1") {
		t.Errorf("it served %d, and is %+v", served[w.ID], w)
	}
	engines[0].Resume()
	r.await("the rank to return", func() bool { return !r.workers()[id(urls[0])].Silent })
}

func TestARequestThatCannotLeaveAHungEngineIsToldWhy(t *testing.T) {
	t.Parallel()
	var hung atomic.Bool
	hanging := startStub(t, func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		if hung.Load() {
			<-r.Context().Done()
		}
		_, _ = io.WriteString(w, goodReply)
	})
	_, spare := startFallible(t, 1)
	r := start(t, []string{hanging.URL, spare[0]}, impatient, func(c *server.Config) { c.Proxy.StreamIdleTimeout = time.Second })
	for range 10 {
		r.ok(chatPath, `{"model":"m","max_tokens":1,"messages":[{"role":"user","content":"hi"}]}`)
	}
	hung.Store(true)
	got := r.post(chatPath, `{"model":"m","stream":true,"messages":[{"role":"user","content":"hi"}]}`, "X-Stoker-Worker", id(hanging.URL))
	if got.status != http.StatusGatewayTimeout || !strings.Contains(got.body, "has stopped answering") {
		t.Errorf("a pinned request got %d %s", got.status, got.body)
	}
}

func TestASleepingEngineGetsNothingUntilItWakes(t *testing.T) {
	for name, c := range map[string]struct {
		engine            mock.Engine
		sleep, wake, says string
		lacks             []string
	}{
		"asleep":             {mock.VLLM, "/sleep", "/wake_up", "asleep", []string{"/is_paused"}},
		"only in its metric": {mock.VLLM, "/sleep", "/wake_up", "engine_sleep_state", []string{"/is_paused", "/is_sleeping"}},
		"paused":             {mock.VLLM, "/pause", "/resume", "paused", nil},
		"SGLang":             {mock.SGLang, "/pause_generation", "/continue_generation", "paused", nil},
	} {
		t.Run(name, func(t *testing.T) {
			watchedBothWays(t, func(t *testing.T, start starter) {
				engines, urls := startMocks(t, 2, mock.Config{Engine: c.engine, NoEvents: true})
				for _, path := range c.lacks {
					engines[0].Fail(path, http.StatusNotFound)
				}
				r := start(t, urls, impatient)
				r.do(http.MethodPost, urls[0]+c.sleep, nil)
				r.inTurn(2) // Some of these come before the router knows, and must move.
				r.awaitState(id(urls[0]), health.Down)
				// A pause that falls between the readings of two pages is at first taken for a sleep.
				testenv.Await(t, "a problem that says "+c.says, func() bool { return strings.Contains(r.workers()[id(urls[0])].Problem, c.says) })
				if served := r.inTurn(2)[id(urls[0])]; served > 0 {
					t.Errorf("it served %d", served)
				}
				r.do(http.MethodPost, urls[0]+c.wake, nil)
				r.awaitService(id(urls[0]))
			})
		})
	}
}

func TestAnEngineThatFailsAtOnceIsEjectedWhateverItsStatus(t *testing.T) {
	t.Parallel()
	for _, status := range []int{200, 400, 401, 429, 500, 503} {
		t.Run(fmt.Sprint(status), func(t *testing.T) {
			t.Parallel()
			engines, urls := startMocks(t, 2, mock.Config{NoEvents: true})
			r := start(t, urls, impatient)
			engines[0].FailAll(status)
			lost := 0
			r.await("an ejection", func() bool {
				if got := r.post(chatPath, chat("hi")); !got.get("choices").Exists() {
					lost++
				}
				return r.workers()[id(urls[0])].State == health.Ejected
			})
			if r.inTurn(2); (lost > 0) != (status == http.StatusBadRequest) {
				t.Errorf("%d requests were lost", lost)
			}
			engines[0].FailAll(0)
			r.awaitService(id(urls[0]))
		})
	}
}

// The engines serve one request at a time and report no load, so that a canary waits like any other.
func TestLongWorkOnASoundEngineIsNeverCut(t *testing.T) {
	t.Parallel()
	for name, long := range map[string]object{
		"an unstreamed reply": {"model": "m", "prompt": "long"},
		"a first prefill":     {"model": "m", "prompt": "long" + words(1, 8000), "stream": true, "max_tokens": 1},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var begun atomic.Int32
			finish, done := context.WithCancel(t.Context())
			defer done()
			var urls []string
			for range 2 {
				var busy atomic.Bool
				urls = append(urls, startStub(t, func(w http.ResponseWriter, r *http.Request) {
					if body, _ := io.ReadAll(r.Body); strings.Contains(string(body), `"long`) {
						begun.Add(1)
						busy.Store(true)
					}
					if busy.Load() {
						<-finish.Done()
					}
					_, _ = io.WriteString(w, goodReply)
				}).URL)
			}
			r := start(t, urls, impatient)
			var call sync.WaitGroup
			call.Go(func() { r.ok("/v1/completions", long) })
			r.await("the busy one to be avoided", func() bool { return r.workers()[id(urls[0])].Silent || r.workers()[id(urls[1])].Silent })
			time.Sleep(5 * r.Fleet.Patience) // A stall would have been found by now.
			done()
			call.Wait()
			if n := begun.Load(); n != 1 || r.metric("stoker_worker_ejections_total") > 0 {
				t.Errorf("it was begun %d times, and the workers are %+v", n, r.workers())
			}
		})
	}
}

// Nothing in the request shows that it keeps an engine from all else for half as long again as a stall takes to be found.
func TestWorkThatNobodyForesawIsCutOnceAtMost(t *testing.T) {
	t.Parallel()
	var begun atomic.Int32
	var firstAt atomic.Pointer[time.Time]
	var urls []string
	for range 4 {
		var turn sync.Mutex
		urls = append(urls, startStub(t, func(w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			turn.Lock()
			defer turn.Unlock()
			if strings.Contains(string(body), "blocks") {
				if begun.Add(1) == 1 {
					firstAt.Store(new(time.Now()))
					<-r.Context().Done()
					return
				}
				time.Sleep(time.Since(*firstAt.Load()) * 3 / 2)
			}
			_, _ = io.WriteString(w, goodReply)
		}).URL)
	}
	r := start(t, urls, impatient)
	for range 20 {
		r.ok("/v1/completions", object{"model": "m", "prompt": "hi", "max_tokens": 1})
	}
	r.ok("/v1/completions", object{"model": "m", "prompt": "blocks", "max_tokens": 1})
	if n := begun.Load(); n != 2 {
		t.Errorf("it was begun %d times", n)
	}
}
