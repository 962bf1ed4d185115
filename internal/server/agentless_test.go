package server_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/bus/bustest"
	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

// awaitAgents waits until the nth agent has joined, and the router has its snapshot.
func (r *rig) awaitAgents(n uint64, worker string) {
	r.t.Helper()
	r.await("the agent", func() bool { s := r.Roster.Stats(); return s.Joined == n && s.Recovering == 0 })
	r.awaitState(worker, health.Ready)
}

// warm stores prompts until their events arrive, which a subscriber with no replay may miss at first.
func (r *rig) warm(worker string, seed int) {
	r.t.Helper()
	before := r.workers()[worker].IndexedBlocks
	r.await("events", func() bool {
		seed++
		return r.ok(chatPath, chat(words(seed, 40))).status != http.StatusOK || r.workers()[worker].IndexedBlocks > before
	})
}

func TestAnAgentsRestartKeepsTheIndexAndAnEnginesDoesNot(t *testing.T) {
	for name, c := range map[string]struct {
		spec   string
		config mock.Config
		drain  bool
	}{
		"replay":             {},
		"no replay":          {spec: ",replay=off"},
		"a short replay":     {config: mock.Config{ReplayBatches: 1}},
		"no replay, a drain": {spec: ",replay=off", drain: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			engines, urls := startStoppable(t, 1, c.config)
			b, worker, old, young := bustest.Start(t), id(urls[0]), chat(words(1, 200)), chat(words(2, 200))
			a := startAgent(t, b.URL, urls[0]+c.spec)
			r := startCold(t, nil, joining(b.URL))
			stop := func() {
				if c.drain {
					a.Drain(t.Context())
					r.awaitState(worker, "")
				}
				a.Close()
			}
			r.awaitAgents(1, worker)
			r.warm(worker, 100)
			r.store(old, worker)
			r.store(chat(words(3, 200)), worker)

			stop()
			a = startAgent(t, b.URL, urls[0]+c.spec+",cache-tokens=200000")
			r.awaitAgents(2, worker)
			if name == "replay" {
				r.await("the inherited blocks to give way to the replayed", func() bool {
					return strings.Contains(r.do(http.MethodGet, a.URL+"/metrics", nil).body, fmt.Sprintln("\nstoker_agent_blocks", r.workers()[worker].IndexedBlocks))
				})
			}
			r.warm(worker, 300)
			r.store(young, worker)
			if w := r.workers()[worker]; r.cached(old, worker).Device < 192 || w.CacheTokens != 200000 {
				t.Errorf("after the agent's restart the worker is %+v", w)
			}

			stop()
			restartWith(t, engines[0], func(*mock.Config) {})
			startAgent(t, b.URL, urls[0]+c.spec)
			r.awaitAgents(3, worker)
			if w := r.workers()[worker]; w.IndexedBlocks != 0 {
				t.Errorf("after the engine's restart the worker is %+v", w)
			}
		})
	}
}

func TestInheritedBlocksGoWhenTheCacheHasTurnedOver(t *testing.T) {
	t.Parallel()
	_, urls := startMocks(t, 1, mock.Config{CacheTokens: 2048})
	b, worker, old := bustest.Start(t), id(urls[0]), chat(words(1, 200))
	a := startAgent(t, b.URL, urls[0])
	r := startCold(t, nil, joining(b.URL))
	r.awaitAgents(1, worker)
	r.store(old, worker)
	a.Close()
	startAgent(t, b.URL, urls[0]+",replay=off")
	r.awaitAgents(2, worker)
	seed := 1
	r.await("the old blocks to go", func() bool {
		seed++
		return r.ok(chatPath, chat(words(seed, 500))).status != http.StatusOK || r.cached(old, worker).Device < 100
	})
	if seed < 5 {
		t.Errorf("they went after %d prompts", seed-1)
	}
}

func TestPushedBlocksOutliveTheirAgent(t *testing.T) {
	t.Parallel()
	stub := startStub(t, func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "{}") })
	b, worker := bustest.Start(t), id(stub.URL)
	r := startCold(t, nil, joining(b.URL))
	prompt := func(first int) object { return object{"model": "m", "prompt": []int{first, 0, 0}} }
	for life := 1; life <= 3; life++ {
		a := startAgent(t, b.URL, stub.URL)
		r.awaitAgents(uint64(life), worker)
		r.do(http.MethodPost, a.URL+"/events", fmt.Sprintf(`{"events":[{"type":"stored","block_hashes":[%d],"token_ids":[%[1]d,0]}]}`, life))
		r.await("the block", func() bool { return r.cached(prompt(life), worker).Device == 2 && r.Roster.Stats().Recovering == 0 })
		if r.cached(prompt(1), worker).Device != 2 {
			t.Errorf("agent %d lost the first block", life)
		}
		a.Close()
	}
}

func TestEnginesServeWithNoAgentsUntilTheyStopAnswering(t *testing.T) {
	t.Parallel() // It waits for a lease to end.
	engines, urls := startStoppable(t, 3, mock.Config{})
	front := startGate(t, urls[1]) // The router's checks never find it closed.
	b, body := bustest.Start(t), chat(words(1, 200))
	r := startCold(t, nil, joining(b.URL))
	stays, restarts, stops := id(urls[0]), id(front.url), id(urls[2])
	for i, url := range []string{urls[0], front.url, urls[2]} {
		a := startAgent(t, b.URL, url)
		r.awaitAgents(uint64(i+1), id(url))
		r.store(body, id(url))
		a.Close()
	}
	front.mute.Store(true) // So the router's first probe does not learn when the engine started.
	r.await("the leases to end", func() bool { return r.Roster.Stats().Expired == 3 })
	r.await("a probe", func() bool { return front.muted.Load() >= 3 })
	r.ok(chatPath, body, "X-Stoker-Worker", stops)
	engines[2].Close()
	restartWith(t, engines[1], func(*mock.Config) {})
	front.mute.Store(false)
	r.awaitState(stops, "")
	r.await("the restarted engine to lose its credit", func() bool { return r.workers()[restarts].IndexedBlocks == 0 })
	if got := r.ok(chatPath, body); got.worker() != stays || got.predicted() < 192 {
		t.Errorf("%s served it, with %d tokens predicted", got.worker(), got.predicted())
	}
	r.await("the roster to follow", func() bool { return r.Roster.Stats().Workers == 2 })
	if got := r.do(http.MethodPost, r.AdminURL+"/workers", object{"spec": front.url}); got.status != http.StatusCreated {
		t.Errorf("to watch an orphan's engine directly: %d %s", got.status, got.body)
	}
	a := startAgent(t, b.URL, urls[0])
	r.awaitAgents(4, stays)
	a.Drain(t.Context())
	r.awaitState(stays, "")
}

func TestAnAgentRegistersThousandsOfAdapters(t *testing.T) {
	t.Parallel()
	const adapters = 2500
	name := func(i int) string { return fmt.Sprintf("%s-%d", strings.Repeat("customer", 20), i) }
	page := []byte(`{"data":[{"id":"m"}`)
	for i := range adapters {
		page = fmt.Appendf(page, `,{"id":%q,"root":"/loras/%[1]s","parent":"m"}`, name(i))
	}
	page = append(page, "]}"...)
	engine := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/v1/models" {
			_, _ = w.Write(page)
		}
	}))
	t.Cleanup(engine.Close)
	b := bustest.Start(t)
	startAgent(t, b.URL, engine.URL)
	r := startCold(t, nil, joining(b.URL))
	r.awaitState(id(engine.URL), health.Ready)
	r.ok(chatPath, object{"model": name(adapters - 1)})
	if got := r.do(http.MethodGet, r.URL+"/v1/models/"+name(7), nil); got.get("root").Str != "/loras/"+name(7) {
		t.Errorf("an adapter's entry is %s", got.body)
	}
}
