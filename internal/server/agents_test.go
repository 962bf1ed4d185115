package server_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/stoker-llm/stoker/internal/agent"
	"github.com/stoker-llm/stoker/internal/bus"
	"github.com/stoker-llm/stoker/internal/bus/bustest"
	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

func startAgent(t *testing.T, busURL, worker string) *agent.Agent {
	t.Helper()
	spec, err := engine.ParseSpec(worker)
	if err != nil {
		t.Fatal(err)
	}
	a, err := agent.Start(agent.Config{
		Worker: spec, Bus: bus.Config{URL: busURL}, Listen: "127.0.0.1:0", PollInterval: 50 * time.Millisecond, Log: slog.New(slog.DiscardHandler),
	})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(a.Close)
	return a
}

func joining(url string) func(*server.Config) { return func(c *server.Config) { c.Bus.URL = url } }

func (r *rig) awaitState(worker string, state health.State) {
	r.t.Helper()
	r.await(fmt.Sprintf("%s to be %q", worker, state), func() bool { return r.workers()[worker].State == state })
}

func TestALateRouterLearnsTheCacheFromTheAgent(t *testing.T) {
	_, urls := startMocks(t, 1, mock.Config{Ranks: 2, APIKey: "engine-secret"})
	withKey := func(c *server.Config) { c.EngineKey = "engine-secret" }
	first := startCold(t, nil, withKey, func(c *server.Config) { c.Bus.Listen = "127.0.0.1:0" })
	var mu sync.Mutex
	var traffic []byte
	if _, err := first.Bus.Conn().Subscribe(">", func(m *nats.Msg) { mu.Lock(); traffic = append(traffic, m.Data...); mu.Unlock() }); err != nil {
		t.Fatal(err)
	}
	startAgent(t, first.Bus.URL(), urls[0]+",api-key=engine-secret")
	worker, body := id(urls[0]), chat(words(1, 500))
	first.awaitState(worker, health.Ready)
	first.store(body, worker)

	late := startCold(t, nil, withKey, joining(first.Bus.URL()))
	late.awaitState(worker, health.Ready)
	if w := late.workers()[worker]; w.IndexedBlocks < 500/16 || w.Ranks != 2 || w.Index != "events" {
		t.Errorf("a worker was ready before its index: %+v", w)
	}
	late.await("the tokenizer's self-check", func() bool { return late.metric("stoker_tokenizer_checks_total") > 1 })
	late.await("the match", func() bool { return late.cached(body, worker).Device >= 496 })
	if got := late.ok(chatPath, body); got.get("usage.prompt_tokens_details.cached_tokens").Int() < 496 {
		t.Errorf("the request missed the cache: %s", got.body)
	}

	var tokens []byte
	for _, token := range late.ok("/tokenize", body).get("tokens").Array()[100:104] {
		tokens = binary.LittleEndian.AppendUint32(tokens, uint32(token.Int()))
	}
	mu.Lock()
	defer mu.Unlock()
	if !bytes.Contains(traffic, []byte(urls[0])) || bytes.Contains(traffic, []byte("engine-secret")) || bytes.Contains(traffic, tokens) {
		t.Errorf("the bus carried %q", traffic)
	}
}

func TestAnAgentWaitsForItsEngineAndItsBus(t *testing.T) {
	engines, urls := startStoppable(t, 1, mock.Config{})
	b, worker, body := bustest.Start(t), id(urls[0]), chat(words(1, 100))
	engines[0].Close()
	b.Stop()
	startAgent(t, b.URL, urls[0])
	r := startCold(t, nil, joining(b.URL))
	b.Start()
	for running := engines[0]; r.Roster.Stats().Left < 2; {
		var err error
		if running, err = running.Restart(); err != nil {
			t.Fatal(err)
		}
		t.Cleanup(running.Close)
		r.awaitState(worker, health.Ready)
		r.await("an empty index", func() bool { return r.workers()[worker].IndexedBlocks == 0 })
		r.store(body, worker)
		running.Close()
		r.awaitState(worker, "")
	}
}

func TestARouterPollsNoEngineOfAnAgentAndServesWithNoBus(t *testing.T) {
	var polls atomic.Int64
	engines, urls := startStoppable(t, 1, mock.Config{OnRequest: func(r *http.Request, _ []byte) {
		if r.Method == http.MethodGet {
			polls.Add(1)
		}
	}})
	b, worker := bustest.Start(t), id(urls[0])
	a := startAgent(t, b.URL, urls[0])
	r := startCold(t, nil, joining(b.URL))
	r.awaitState(worker, health.Ready)
	b.Stop()
	a.Close()
	engines[0].Close()
	polls.Store(0)
	r.post(chatPath, chat("hello"))
	r.awaitState(worker, health.Down)
	again, err := engines[0].Restart()
	if err != nil {
		t.Fatal(err)
	}
	defer again.Close()
	r.awaitState(worker, health.Ready)
	r.pollsWhile(func() { r.ok(chatPath, chat("hello")) }) // The diagnosis and the fleet poll at one rate.
	if n := polls.Load(); n != 0 {
		t.Errorf("the router polled the engine %d times", n)
	}
}

func TestAnAgentDrains(t *testing.T) {
	engines, urls := startMocks(t, 1, mock.Config{})
	b, worker := bustest.Start(t), id(urls[0])
	a := startAgent(t, b.URL, urls[0])
	r := startCold(t, nil, joining(b.URL))
	r.awaitState(worker, health.Ready)
	engines[0].Pause()
	done := make(chan reply)
	go func() { done <- r.post(chatPath, chat("hello")) }()
	r.await("the agent to see the request", func() bool {
		load := r.do(http.MethodGet, a.URL+"/load", nil).get("loads.0")
		return load.Get("active_slots").Int()+load.Get("waiting").Int() == 1 && load.Get("total_blocks").Int() == 1<<18/16
	})
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	drained := make(chan bool, 1)
	go func() { drained <- a.Drain(ctx) }()
	r.awaitState(worker, health.Draining)
	if got := r.post(chatPath, chat("hello")); got.status != 503 || len(drained) > 0 {
		t.Errorf("while draining: status %d, drained %d", got.status, len(drained))
	}
	engines[0].Resume()
	if got := <-done; got.status != 200 || !<-drained {
		t.Errorf("the running request got %d", got.status)
	}
	r.awaitState(worker, "")
}

func TestRequestsOnAFrozenEngineEndAfterItsAgentLeaves(t *testing.T) {
	t.Parallel() // It waits for two health checks to time out.
	var frozen atomic.Bool
	url := startAiling(t, func(_ http.ResponseWriter, r *http.Request) {
		if _, _ = io.Copy(io.Discard, r.Body); r.Method == http.MethodPost || frozen.Load() {
			frozen.Store(true)
			<-r.Context().Done()
		}
	})
	b := bustest.Start(t)
	a := startAgent(t, b.URL, url)
	r := startCold(t, nil, joining(b.URL), func(c *server.Config) { c.Proxy.StreamIdleTimeout = time.Second })
	r.awaitState(id(url), health.Ready)
	done := make(chan reply)
	go func() { done <- r.post(chatPath, `{"model":"m"}`) }()
	r.await("the request", frozen.Load)
	a.Drain(t.Context())
	if got := <-done; got.status != 504 {
		t.Errorf("got %d %s", got.status, got.body)
	}
	r.awaitState(id(url), "")
}

func TestAnEnginePushesEventsAndLoad(t *testing.T) {
	stub := startStub(t, func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "{}") })
	b, worker := bustest.Start(t), id(stub.URL)
	a := startAgent(t, b.URL, stub.URL)
	r := startCold(t, nil, joining(b.URL))
	r.awaitState(worker, health.Ready)
	push := func(path, body string) reply {
		return r.do(http.MethodPost, a.URL+path, body)
	}
	prompt := object{"model": "m", "prompt": []int{1, 2, 3, 4, 5, 6, 7}}
	push("/events", `{"events":[{"type":"stored","block_hashes":[-1,"18446744073709551614"],"token_ids":[1,2,3,4]},
		{"type":"stored","parent_block_hash":-2,"block_hashes":[7],"token_ids":[5,6]},{"type":"stored","tier":"host","block_hashes":[7]}]}`)
	r.await("the blocks", func() bool { return r.cached(prompt, worker).Device == 6 })
	push("/events", `{"events":[{"type":"removed","block_hashes":[7]}]}`)
	r.await("the removal", func() bool { c := r.cached(prompt, worker); return c.Device == 4 && c.Host == 2 })
	push("/load", `{"active_slots":3,"waiting":2,"active_blocks":5,"total_blocks":10}`)
	r.await("the load", func() bool { return r.metric("stoker_worker_foreign_requests") == 5 })

	for want, c := range map[string][2]string{
		"want stored, removed": {"/events", `{"events":[{"type":"cleared"},{"type":"evicted"}]}`},
		"do not fill":          {"/events", `{"events":[{"type":"stored","block_hashes":[1,2],"token_ids":[1,2,3]}]}`},
		"64-bit integer":       {"/events", `{"events":[{"type":"removed","block_hashes":[1.5]}]}`},
		"the rank is 1":        {"/events", `{"rank":1,"events":[]}`},
		"unknown object":       {"/load", `{"running":1}`},
		"out of range":         {"/load", `{"waiting":-1}`},
		"from 0 to 1":          {"/load", `{"cache_usage":50}`},
		"over the limit":       {"/events", strings.Repeat(" ", 16<<20+1)},
	} {
		if got := push(c[0], c[1]); got.status/100 != 4 || !strings.Contains(got.get("error.message").Str, want) {
			t.Errorf("want an error with %q, got %d %s", want, got.status, got.body)
		}
	}
	if r.metric("stoker_bus_dropped_total") != 0 || r.cached(prompt, worker).Device != 4 {
		t.Error("a refused push had an effect")
	}
}

func TestAWorkerRecoversWhileTheBusIsAway(t *testing.T) {
	engines, urls := startFallible(t, 1)
	b, worker := bustest.Start(t), id(urls[0])
	startAgent(t, b.URL, urls[0])
	r := startCold(t, nil, joining(b.URL))
	r.awaitState(worker, health.Ready)
	engines[0].unhealthy.Store(true)
	r.awaitState(worker, health.Down)
	b.Stop()
	engines[0].unhealthy.Store(false)
	r.awaitState(worker, health.Ready)
}
