package server_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/bus/bustest"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

const poison = `{"model":"m","stream":true,"messages":[{"role":"user","content":"poison"}]}`

// tryOf gives a body the ids that a client may make anew for each try.
func tryOf(body string) string {
	return fmt.Sprintf(`{"request_id":"%d","rid":"%[1]d",%s`, time.Now().UnixNano(), body[1:])
}

// A harm is what poison does to an engine. Die closes its port and its connections.
type harm func(w http.ResponseWriter, r *http.Request, die func())

func crash(_ http.ResponseWriter, _ *http.Request, die func()) {
	time.Sleep(100 * time.Millisecond)
	die()
}

// startMortal starts engines that serve all but poison, and returns a count of those that it has reached.
func startMortal(t *testing.T, n int, harm harm) (urls []string, reached *atomic.Int32) {
	reached = new(atomic.Int32)
	for range n {
		var stub atomic.Pointer[httptest.Server]
		var poisoned atomic.Bool
		stub.Store(startStub(t, func(w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			r.Body = io.NopCloser(strings.NewReader(string(body)))
			if !strings.Contains(string(body), "poison") {
				serveWell(w, r)
				return
			}
			if !poisoned.Swap(true) {
				reached.Add(1)
			}
			harm(w, r, func() { stub.Load().Listener.Close(); stub.Load().CloseClientConnections() })
		}))
		urls = append(urls, stub.Load().URL)
	}
	return urls, reached
}

// refusesPoison sends it, as a client that gives up after a while, and reports whether it was told not to try again.
func (r *rig) refusesPoison(patience time.Duration) bool {
	ctx, cancel := context.WithTimeout(r.t.Context(), patience)
	defer cancel()
	resp, err := r.open(ctx, http.MethodPost, r.URL+chatPath, tryOf(poison), "X-Stainless-Retry-Count", time.Now().String())
	if err != nil {
		return false
	}
	defer resp.Body.Close()
	body, _ := io.ReadAll(resp.Body)
	return resp.StatusCode == http.StatusUnprocessableEntity && resp.Header.Get("X-Should-Retry") == "false" && strings.Contains(string(body), "request_kills_engines")
}

func TestPoisonReachesFourEngines(t *testing.T) {
	t.Parallel()
	for name, harm := range map[string]harm{
		"they die at once":       crash,
		"they die behind agents": crash,
		"they answer 500, and die later": func(w http.ResponseWriter, r *http.Request, die func()) {
			time.Sleep(20 * time.Millisecond)
			answer(500)(w, r)
			time.AfterFunc(700*time.Millisecond, die)
		},
		"they die in mid-stream": func(w http.ResponseWriter, r *http.Request, die func()) {
			emit(w, strings.Repeat(token, 300))
			crash(w, r, die)
		},
		"they hang until the client has left, and are killed": func(_ http.ResponseWriter, r *http.Request, die func()) {
			<-r.Context().Done()
			die()
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			urls, reached := startMortal(t, 8, harm)
			r := startDiagnosed(t, strings.Contains(name, "agents"), urls)
			patience := time.Minute
			if strings.Contains(name, "hang") {
				patience = 800 * time.Millisecond
			}
			r.await("the refusal", func() bool { return r.refusesPoison(patience) || reached.Load() > 4 })
			if reached.Load() != 4 {
				t.Errorf("it reached %d engines", reached.Load())
			}
			r.ok(chatPath, streamed)
		})
	}
}

func TestRoutersCountPoisonTogether(t *testing.T) {
	t.Parallel()
	urls, reached := startMortal(t, 12, crash)
	routers := startReplicas(t, bustest.Start(t), 3, urls)
	routers[0].refusesPoison(time.Minute)
	for _, r := range routers {
		r.await("the other routers' news", func() bool { return r.down() == 4 })
	}
	var clients sync.WaitGroup
	for _, r := range routers {
		clients.Go(func() {
			if !r.refusesPoison(time.Minute) {
				t.Error("a router did not refuse it")
			}
		})
	}
	if clients.Wait(); reached.Load() != 4 {
		t.Errorf("it reached %d engines", reached.Load())
	}
}

func (r *rig) down() (n int) {
	for _, w := range r.workers() {
		if w.State == "down" {
			n++
		}
	}
	return n
}

func TestOfficialClientsDoNotRetryPoison(t *testing.T) {
	t.Parallel()
	python := testenv.Python(t)
	urls, reached := startMortal(t, 12, crash)
	r := start(t, urls)
	if out, err := exec.Command(python, "testdata/poison.py", r.URL).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	r.await("the reports", func() bool { return r.metric("stoker_requests_total", `code="422"`) >= 2 })
	if refusals := r.metric("stoker_requests_total", `code="422"`); refusals != 2 || reached.Load() != 8 {
		t.Errorf("two requests were refused %v times, and reached %d engines", refusals, reached.Load())
	}
}
