package server_test

import (
	"bytes"
	"net"
	"net/http"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/observe/diagnose"
	"github.com/stoker-llm/stoker/internal/prompt/builtin"
	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/sim/mock"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// counting returns a mock's OnRequest that counts the requests for a path.
func counting(path string, n *atomic.Int64) func(*http.Request, []byte) {
	return func(r *http.Request, _ []byte) {
		if r.URL.Path == path {
			n.Add(1)
		}
	}
}

func TestAnEngineWithABrokenPageIsUsedAndNamed(t *testing.T) {
	bothWays(t, func(t *testing.T, agents bool) {
		engines, urls := startMocks(t, 1, mock.Config{CacheTokens: 1 << 16})
		engines[0].Fail("/metrics", http.StatusInternalServerError)
		c, worker := startDiagnosed(t, agents, urls), id(urls[0])
		c.ok(chatPath, chat("hello"))
		wantText(t, c.finds(diagnose.PageBroken, conversations, worker).Problem, "/metrics answers 500")

		engines[0].Fail("/metrics", 0)
		c.await("what the page tells", func() bool { return c.workers()[worker].CacheTokens == 1<<16 })
		c.clears(conversations)

		body := chat(words(1, 320))
		c.store(body, worker)
		engines[0].Fail("/metrics", http.StatusInternalServerError)
		engines[0].Fail("/kv_event_sources", http.StatusInternalServerError)
		c.await("the finding", func() bool { return len(c.findings()) == 1 })
		if w := c.workers()[worker]; w.CacheTokens != 1<<16 || w.State != health.Ready || c.cached(body, worker).Device != 320 {
			t.Errorf("what the pages had told is lost: %+v", w)
		}
	})
}

func TestRanksAndCapacityStayCurrent(t *testing.T) {
	bothWays(t, func(t *testing.T, agents bool) {
		engines, urls := startMocks(t, 1, mock.Config{Ranks: 3, CacheTokens: 1 << 16})
		var shrunk atomic.Bool
		front := startGateway(t, urls, func(_ string, reply []byte) []byte {
			if shrunk.Load() {
				return bytes.ReplaceAll(reply, []byte(`kv_cache_size_tokens="65536"`), []byte(`kv_cache_size_tokens="32768"`))
			}
			return reply
		})
		engines[0].Scale(2)
		c, worker := startDiagnosed(t, agents, []string{front}), id(front)
		engines[0].Scale(3)
		c.await("a third rank", func() bool { return c.workers()[worker].Ranks == 3 })
		body := chat(words(1, 320))
		c.ok(chatPath, body, "X-Stoker-Worker", worker, "X-Data-Parallel-Rank", "2")
		c.await("its events", func() bool { return c.cached(body, worker).Device == 320 })

		engines[0].Scale(1)
		shrunk.Store(true)
		c.await("one smaller rank", func() bool { w := c.workers()[worker]; return w.Ranks <= 1 && w.CacheTokens == 1<<15 })
		if got := c.ok(chatPath, body); got.predicted() != 0 {
			t.Errorf("%d tokens were expected of a rank that has gone", got.predicted())
		}
	})
}

func TestTheRustFrontEndIsVLLM(t *testing.T) {
	bothWays(t, func(t *testing.T, agents bool) {
		engines, urls := startMocks(t, 1, mock.Config{Engine: mock.VLLMRust, FirstRank: 4, Ranks: 4})
		c, worker, body := startDiagnosed(t, agents, urls), id(urls[0]), chat(words(1, 320))
		if w := c.workers()[worker]; w.Engine != "vllm" || w.Ranks != 4 || w.Index != "events" {
			t.Fatalf("got %+v", w)
		}
		c.ok(chatPath, body, "X-Stoker-Worker", worker, "X-Data-Parallel-Rank", "2")
		c.await("the events", func() bool { return c.cached(body, worker).Device == 320 })
		if c.ok(chatPath, body); engines[0].RankStats(2).CachedTokens != 320 {
			t.Errorf("rank 6 has %+v", engines[0].RankStats(2))
		}
	})
}

func TestAnEngineThatChoosesTheRankOfResponsesIsNamed(t *testing.T) {
	together(t, map[string]bool{"0.32.0": true, "0.33.0": false}, func(t *testing.T, ignores bool) {
		_, urls := startMocks(t, 1, mock.Config{Version: t.Name()[len(t.Name())-6:], Ranks: 4})
		c, worker := startDiagnosed(t, false, urls), id(urls[0])
		body := object{"model": builtin.Model, "input": words(1, 320), "max_output_tokens": 4}
		c.ok("/v1/responses", body)
		c.await("the events", func() bool { return c.cached(body, worker).Device == 320 })
		got := c.ok("/v1/responses", body)
		if cached := int(got.get("usage.input_tokens_details.cached_tokens").Int()); got.predicted() != cached || (cached == 0) != ignores {
			t.Errorf("%d tokens were predicted, and %d cached", got.predicted(), cached)
		}
		if ignores {
			wantText(t, c.finds(diagnose.RankIgnored, conversations, worker).Cure, "0.33")
		}
	})
}

func TestSGLangsProcessesAreOneLife(t *testing.T) {
	t.Parallel()
	var loads atomic.Int64
	engines, urls := startMocks(t, 1, mock.Config{
		Engine: mock.SGLang, Processes: 3, NoEvents: true, Listen: "127.0.0.1:" + testenv.Port(t), OnRequest: counting("/v1/loads", &loads),
	})
	r, body := start(t, urls), object{"prompt": slices.Repeat([]int{7}, 321), "max_tokens": 1}
	r.ok("/v1/completions", body)
	before := loads.Load()
	r.await("each process to answer twice", func() bool { return loads.Load() > before+6 })
	if got := r.cached(body, id(urls[0])); got.Predicted != 320 {
		t.Errorf("the router knows of %+v", got)
	}

	config := engines[0].Config()
	config.Processes = 1
	engines[0].Close()
	startMocks(t, 1, config)
	r.await("a true restart to show", func() bool {
		return r.workers()[id(urls[0])].State == health.Ready && r.cached(body, id(urls[0])).Predicted == 0
	})
}

func TestRanksOnOtherMachines(t *testing.T) {
	together(t, map[string]mock.Engine{"vLLM": mock.VLLM, "SGLang": mock.SGLang}, func(t *testing.T, kind mock.Engine) {
		// Both ranks' sockets are the test's own, on two addresses of loopback.
		probe, err := net.Listen("tcp", "127.0.0.2:0")
		if err != nil {
			t.Skip(err)
		}
		probe.Close()
		_, urls := startMocks(t, 1, mock.Config{Engine: kind, Ranks: 2, Hosts: []string{"127.0.0.1", "127.0.0.2"}, Events: testenv.Endpoints(t, 2), Replay: testenv.Endpoints(t, 2)})
		worker, body := id(urls[0]), chat(words(1, 320))
		wantText(t, startDiagnosed(t, false, urls).finds(diagnose.SilentRank, conversations, worker).Cure, "hosts=")
		if kind == mock.VLLM {
			r := start(t, []string{urls[0] + ",hosts=127.0.0.1+127.0.0.2"})
			r.ok(chatPath, body, "X-Stoker-Worker", worker, "X-Data-Parallel-Rank", "1")
			r.await("the other machine's events", func() bool { return r.cached(body, worker).Device == 320 })
		}
	})
}

func TestLlamaCppIsLeftToSleep(t *testing.T) {
	bothWays(t, func(t *testing.T, agents bool) {
		var props atomic.Int64
		engines, urls := startMocks(t, 1, mock.Config{Engine: mock.LlamaCpp, SleepAfter: 500 * time.Millisecond, OnRequest: counting("/props", &props)})
		c := startDiagnosed(t, agents, urls)
		c.await("the engine to sleep", engines[0].Asleep)
		before := props.Load()
		c.await("more polls than come between two refreshes", func() bool {
			if !engines[0].Asleep() {
				before = props.Load() // One reading may have been on its way.
			}
			return props.Load() > before+35
		})
		c.ok(chatPath, chat("hello"))
	})
}

func TestLlamaCppsSlotsShareOneContext(t *testing.T) {
	bothWays(t, func(t *testing.T, agents bool) {
		_, urls := startMocks(t, 1, mock.Config{Engine: mock.LlamaCpp, CacheTokens: 2048})
		c, worker := startDiagnosed(t, agents, urls), id(urls[0])
		if got := c.workers()[worker].CacheTokens; got != 2048 {
			t.Errorf("the capacity is %d", got)
		}
		prompt := func(n int) object { return object{"prompt": slices.Repeat([]int{n}, 1601), "max_tokens": 1} }
		for n := range 4 {
			c.ok("/v1/completions", prompt(n))
		}
		if got := c.cached(prompt(0), worker).Predicted; got != 1600 { // The real one moves idle slots to host memory.
			t.Errorf("%d tokens of the first slot's prompt are remembered", got)
		}
	})
}

func TestSGLangsOneTokenPagesAreNamedWhenTheyFillTheIndex(t *testing.T) {
	t.Parallel()
	_, urls := startMocks(t, 1, mock.Config{Engine: mock.SGLang, BlockSize: 1, CacheTokens: 1 << 16})
	c := startDiagnosed(t, false, urls, func(c *server.Config) { c.Route.MaxIndexBlocks = 4096 })
	if f := c.finds(diagnose.IndexFull, uniquePrompts); f.Flag != "--page-size 16" {
		t.Errorf("got %+v", f)
	}
}

func TestATemplateThatSGLangNamesByItsFileIsUsed(t *testing.T) {
	bothWays(t, func(t *testing.T, agents bool) {
		dir := otherTemplate(t)
		_, urls := startMocks(t, 1, mock.Config{Engine: mock.SGLang, Codec: load(t, dir), Tokenizer: builtin.Model, ChatTemplate: filepath.Join(dir, templateFile)})
		c := startDiagnosed(t, agents, urls)
		c.examined(1)
		c.wantLocal(1, id(urls[0]))
	})
}

func TestAnAdapterGoesByEachNameThatSGLangTakes(t *testing.T) {
	t.Parallel()
	_, plain := startMocks(t, 2, mock.Config{Engine: mock.SGLang, Model: "m"})
	_, holder := startMocks(t, 1, mock.Config{Engine: mock.SGLang, Model: "m", Adapters: []string{"sql"}})
	r, worker := start(t, append(plain, holder...)), id(holder[0])
	asking := func(model string) object { return with(chat(words(1, 320)), "model", model) }
	r.store(asking("m:sql"), worker)
	for i, body := range []object{asking("m:sql"), with(asking("m"), "lora_path", "sql"), with(asking("m"), "lora_path", []string{"sql"})} {
		got := r.ok(chatPath, body)
		if got.worker() != worker || got.predicted() != 320 || got.get("usage.prompt_tokens_details.cached_tokens").Int() != 320 {
			t.Errorf("name %d: %s was to have %d tokens, and gave %s", i, got.worker(), got.predicted(), got.get("usage"))
		}
	}
	if got := r.cached(asking("m"), worker); got.Device != 0 {
		t.Errorf("the base model is credited with %+v", got)
	}
	// The engine may have put an adapter aside that it would load again, so it is the judge.
	if got := r.post(chatPath, asking("m:other")); got.status != http.StatusNotFound || got.worker() == "" {
		t.Errorf("an unlisted adapter got %d from %q", got.status, got.worker())
	}
}

func TestANewAdapterIsServedAtOnce(t *testing.T) {
	bothWays(t, func(t *testing.T, agents bool) {
		// Requests wait for a look-up, and a poll in that time would hide its failure.
		_, urls := startMocks(t, 2, mock.Config{})
		c := start(t, urls, func(c *server.Config) { c.Fleet.PollInterval = time.Hour })
		if agents {
			c = startDiagnosed(t, true, urls).rig
		}
		for n := range 5 {
			name := "tuned" + strconv.Itoa(n)
			c.do(http.MethodPost, urls[n%2]+"/v1/load_lora_adapter", object{"lora_name": name, "lora_path": name})
			if got := c.ok(chatPath, with(chat("hello"), "model", name)).worker(); got != id(urls[n%2]) {
				t.Errorf("%s went to %s", name, got)
			}
		}
	})
}

func TestUnknownNamesShareTheirLookUps(t *testing.T) {
	t.Parallel()
	var lists atomic.Int64
	_, urls := startMocks(t, 1, mock.Config{OnRequest: counting("/v1/models", &lists)})
	r := start(t, urls, func(c *server.Config) { c.Fleet.PollInterval = time.Hour })
	before, began := lists.Load(), time.Now()
	var clients sync.WaitGroup
	for client := range 20 {
		clients.Go(func() {
			for n := range 6 {
				if got := r.post(chatPath, with(chat("hello"), "model", strconv.Itoa(6*client+n))); got.status != http.StatusNotFound {
					t.Errorf("got %d", got.status)
				}
			}
		})
	}
	clients.Wait()
	if n := lists.Load() - before; n == 0 || float64(n) > 5+2*time.Since(began).Seconds() {
		t.Errorf("the engine was asked %d times in %v", n, time.Since(began))
	}
}
