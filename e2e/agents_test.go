//go:build e2e

package e2e

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/admin"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// startCluster starts three nats-server processes that form one cluster.
func startCluster(t *testing.T) (nodes []*process, urls []string) {
	var routes []string
	for range 3 {
		routes = append(routes, "nats://127.0.0.1:"+testenv.Port(t))
	}
	for i, route := range routes {
		port := testenv.Port(t)
		urls = append(urls, "nats://fleet:secret@127.0.0.1:"+port)
		nodes = append(nodes, spawn(t, nil, testenv.Installed(t, "nats", "nats-server"), "--addr", "127.0.0.1", "--port", port, "--user", "fleet", "--pass", "secret",
			"--name", fmt.Sprint("n", i), "--cluster_name", "test", "--cluster", route, "--routes", strings.Join(routes, ",")))
	}
	for _, node := range nodes {
		node.await(t, "the cluster", func() bool { return strings.Count(node.output(), "Route connection created") >= 2 })
	}
	return nodes, urls
}

// startEngines runs `stoker mock` and returns its engines' URLs.
func startEngines(t *testing.T, n int, args ...string) (urls []string) {
	p := stoker(t, append([]string{"mock", "--listen", "127.0.0.1:0", "--count", fmt.Sprint(n)}, args...)...)
	p.await(t, "the mock engines", func() bool {
		urls = regexp.MustCompile(`(?m)^http://\S+$`).FindAllString(p.output(), -1)
		return len(urls) == n && strings.Contains(p.output(), "serving")
	})
	return urls
}

func postJSON(url string, body any) (reply string, worker string, err error) {
	data, _ := json.Marshal(body)
	resp, err := http.Post(url, "application/json", bytes.NewReader(data))
	if err != nil {
		return "", "", err
	}
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	if err == nil && resp.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s: %s: %s", url, resp.Status, text)
	}
	return string(text), resp.Header.Get("X-Stoker-Worker"), err
}

func tokenPrompt(seed, tokens int) map[string]any {
	random, prompt := rand.New(rand.NewPCG(uint64(seed), 0)), make([]int, tokens)
	for i := range prompt {
		prompt[i] = random.IntN(250)
	}
	return map[string]any{"prompt": prompt, "max_tokens": 1}
}

// confirmed returns the tokens of a prompt that events have shown each worker to hold.
func (r router) confirmed(t *testing.T, body any) map[string]int {
	t.Helper()
	reply, _, err := postJSON(r.admin+"/explain", body)
	if err != nil {
		t.Fatal(err)
	}
	tokens := map[string]int{}
	for _, w := range gjson.Get(reply, "workers").Array() {
		tokens[w.Get("id").Str] = int(w.Get("cached_tokens.device").Int())
	}
	return tokens
}

func TestClusterSurvivesKills(t *testing.T) {
	nodes, urls := startCluster(t)
	engines := startEngines(t, 4, "--block-size", "16", "--speedup", "4")
	// Each process is told of one node, and so must learn of the others to outlive it.
	var agents []*process
	for i, url := range engines {
		agents = append(agents, stoker(t, "agent", "--worker", url, "--bus", urls[i%3]))
	}
	var routers []router
	for _, url := range urls {
		routers = append(routers, startRouter(t, len(engines), "--bus", url))
	}

	var served, failed atomic.Int64
	var doomed, stop atomic.Bool
	var clients sync.WaitGroup
	defer func() { stop.Store(true); clients.Wait() }()
	for client := range 9 {
		clients.Go(func() {
			for n := 0; !stop.Load() && (client%3 != 2 || !doomed.Load()); n++ {
				body := tokenPrompt(100*client+n%40, 400)
				body["max_tokens"], body["stream"] = 20, true
				reply, _, err := postJSON(routers[client%3].url+"/v1/completions", body)
				if err == nil && strings.HasSuffix(reply, "data: [DONE]\n\n") && !strings.Contains(reply, `"error"`) {
					served.Add(1)
				} else if (client%3 != 2 || !doomed.Load()) && failed.Add(1) < 5 {
					t.Errorf("a request to a living router failed: %v %.200s", err, reply)
				}
			}
		})
	}
	living, probes := routers, 0
	// settled waits for more traffic, and until each living router follows exactly these engines.
	settled := func(engines ...string) {
		t.Helper()
		goal := served.Load() + 100
		routers[0].await(t, "traffic", func() bool { return served.Load() >= goal || t.Failed() })
		for _, r := range living {
			r.await(t, "the workers", func() bool {
				workers := r.workers()
				return len(workers) == len(engines) && !slices.ContainsFunc(workers, func(w admin.Worker) bool { return w.State != "ready" })
			})
		}
		for _, url := range engines {
			probes--
			if _, _, err := postJSON(url+"/v1/completions", tokenPrompt(probes, 161)); err != nil {
				t.Fatal(err)
			}
			for _, r := range living {
				r.await(t, "an event", func() bool {
					return r.confirmed(t, tokenPrompt(probes, 161))[strings.TrimPrefix(url, "http://")] == 160
				})
			}
		}
	}
	settled(engines...)
	nodes[0].kill()
	settled(engines...)
	agents[1].kill()
	for _, r := range living {
		r.await(t, "the lease to end", func() bool { return strings.Contains(r.output(), "an agent is silent") })
		if len(r.workers()) != len(engines) {
			t.Errorf("with an agent dead, a router has %+v", r.workers())
		}
	}
	stoker(t, "agent", "--worker", engines[1], "--bus", strings.Join(urls, ","))
	doomed.Store(true)
	routers[2].kill()
	living = routers[:2]
	settled(engines...)
	_ = agents[0].cmd.Process.Signal(syscall.SIGTERM)
	settled(engines[1:]...)
	if <-agents[0].exited; !agents[0].cmd.ProcessState.Success() {
		t.Errorf("the drained agent ended with %v", agents[0].cmd.ProcessState)
	}

	nodes[1].kill()
	nodes[2].kill()
	time.Sleep(10 * time.Second) // The outage is longer than a lease.
	goal := served.Load() + 100
	routers[0].await(t, "traffic after the leases' end", func() bool { return served.Load() >= goal || t.Failed() })
	stop.Store(true)
	clients.Wait()
	for _, r := range living {
		if len(r.workers()) != 3 {
			t.Errorf("with no bus, a router has %+v", r.workers())
		}
		r.await(t, "no reservations", func() bool {
			return !slices.ContainsFunc(r.workers(), func(w admin.Worker) bool { return w.InFlight > 0 })
		})
	}
	t.Logf("%d requests were served, and %d failed", served.Load(), failed.Load())
}

func TestClusterGivesANewRouterAMillionBlocks(t *testing.T) {
	const workers, prompts, blockSize, blocks = 64, 32, 4, 512 // Blocks in a prompt.
	_, urls := startCluster(t)
	engines := startEngines(t, workers, "--block-size", fmt.Sprint(blockSize), "--cache-tokens", "128Ki", "--speedup", "0")
	prompt := func(engine, n int) map[string]any { return tokenPrompt(engine*prompts+n, blockSize*blocks+1) }
	for i, url := range engines {
		stoker(t, "agent", "--worker", url, "--bus", urls[i%3])
		for n := range prompts {
			if _, _, err := postJSON(url+"/v1/completions", prompt(i, n)); err != nil {
				t.Fatal(err)
			}
		}
	}
	exact := func(r router) func() bool {
		return func() bool {
			return len(slices.DeleteFunc(r.workers(), func(w admin.Worker) bool { return w.IndexedBlocks != prompts*blocks })) == workers
		}
	}
	first := startRouter(t, workers, "--bus", urls[0])
	first.await(t, "the agents to read their engines", exact(first))

	began := time.Now()
	late := startRouter(t, workers, "--bus", urls[1])
	late.await(t, "the index", exact(late))
	t.Logf("a new router had all %d blocks %v after it was started", workers*prompts*blocks, time.Since(began).Round(time.Millisecond))
	for i, url := range engines {
		for worker, tokens := range late.confirmed(t, prompt(i, i%prompts)) {
			if (tokens == blockSize*blocks) != ("http://"+worker == url) {
				t.Errorf("%s is said to have %d tokens of a prompt sent to %s", worker, tokens, url)
			}
		}
	}
}

func TestVLLMThroughAnAgent(t *testing.T) {
	engine := startVLLM(t, nil, kvEvents(t, false))
	_, urls := startCluster(t)
	listen := "127.0.0.1:" + testenv.Port(t)
	agent := stoker(t, "agent", "--worker", engine.url, "--bus", urls[0], "--listen", listen) // Before its engine is up.
	// A simulated engine of the same model gives the router a wrong choice to make.
	decoy := startEngines(t, 1, "--model", model, "--tokenizer", model, "--block-size", fmt.Sprint(vllmBlockSize))[0]
	stoker(t, "agent", "--worker", decoy+",id=0-decoy", "--bus", urls[1])
	engine.awaitHealth(t)
	server{agent, "http://" + listen}.awaitHealth(t)

	ask := func(url, topic string) (prompt, cached int, worker string) {
		text := strings.Repeat("Tell me more about "+topic+", and be brief. ", 40)
		reply, worker, err := postJSON(url+"/v1/chat/completions", map[string]any{
			"model": model, "max_tokens": 1, "messages": []map[string]string{{"role": "user", "content": text}},
		})
		if err != nil {
			t.Fatal(err)
		}
		return int(gjson.Get(reply, "usage.prompt_tokens").Int()), int(gjson.Get(reply, "usage.prompt_tokens_details.cached_tokens").Int()), worker
	}
	events := regexp.MustCompile(`(?m)^stoker_agent_events_total\{result="published"\} (\d+)`)
	published := func() string { return events.FindStringSubmatch(page(t, "http://"+listen+"/metrics"))[1] }
	// With no replay, events count only once the agent's subscription has reached the engine.
	n := 0
	agent.await(t, "the first event", func() bool {
		n++
		if _, _, err := postJSON(engine.url+"/v1/completions", tokenPrompt(n, 2*vllmBlockSize)); err != nil {
			t.Fatal(err)
		}
		return published() != "0"
	})
	topics := []string{"rivers", "bread", "comets", "chess"}
	for _, topic := range topics {
		before := published()
		ask(engine.url, topic)
		agent.await(t, "the events", func() bool { return published() != before })
	}

	r := startRouter(t, 2, "--bus", urls[2])
	for _, topic := range topics {
		if prompt, cached, worker := ask(r.url, topic); "http://"+worker != engine.url || cached < prompt-vllmBlockSize {
			t.Errorf("a prompt of %d tokens went to %s, which had %d cached", prompt, worker, cached)
		}
	}
	agent.await(t, "a hit rate", func() bool { return gjson.Get(page(t, "http://"+listen+"/load"), "loads.0.prefix_hit_rate").Num > 0.2 })
	t.Logf("%+v", r.workers())
}
