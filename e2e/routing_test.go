//go:build e2e

package e2e

import (
	"io"
	"net/http"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// A turn is one record of testdata/conversations.py.
type turn struct {
	Conversation, Turn                 int
	Worker                             string
	TTFT                               float64
	Counted, Confirmed, Prompt, Cached int
}

// converse runs the conversations and returns the mean TTFT of the later turns.
func converse(t *testing.T, r router, api, policy string) (turns []turn, laterTTFT float64) {
	python(t, &turns, "conversations.py", r.url, r.admin, api)
	var firstTTFT, firsts, cached, prompt float64
	for _, x := range turns {
		if x.Turn == 0 {
			firstTTFT, firsts = firstTTFT+x.TTFT, firsts+1
		} else {
			laterTTFT, cached, prompt = laterTTFT+x.TTFT, cached+float64(x.Cached), prompt+float64(x.Prompt)
		}
	}
	laterTTFT /= float64(len(turns)) - firsts
	t.Logf("%s: mean TTFT %.0f ms on first turns, %.0f ms on later ones, whose hit rate is %.2f", policy, 1000*firstTTFT/firsts, 1000*laterTTFT, cached/prompt)
	return turns, laterTTFT
}

func checkSticky(t *testing.T, turns []turn) {
	last, used := map[int]turn{}, map[string]bool{}
	for _, x := range turns {
		if before := last[x.Conversation]; x.Turn > 0 && (x.Worker != before.Worker || x.Cached < before.Prompt-vllmBlockSize) {
			t.Errorf("%+v did not reuse %+v", x, before)
		}
		if x.Counted != x.Prompt {
			t.Errorf("the router counted other tokens than the engine: %+v", x)
		}
		last[x.Conversation], used[x.Worker] = x, true
	}
	if len(used) != 2 {
		t.Errorf("the conversations used only %v", used)
	}
}

func checkIndex(t *testing.T, r router, want string) {
	for _, w := range r.workers() {
		if w.Index != want || w.IndexedBlocks == 0 {
			t.Errorf("worker %+v, want blocks in a %s index", w, want)
		}
	}
}

func page(t *testing.T, url string) string {
	resp, err := http.Get(url)
	if err != nil {
		t.Fatal(err)
	}
	defer resp.Body.Close()
	text, _ := io.ReadAll(resp.Body)
	return string(text)
}

func TestVLLM(t *testing.T) {
	a, b := startVLLM(t, nil, kvEvents(t, true)), startVLLM(t, nil, kvEvents(t, true))
	workers := []string{"--worker", a.url, "--worker", b.url}
	r := startRouter(t, 0, workers...) // Before its engines are up.
	a.awaitHealth(t)
	b.awaitHealth(t)
	r.awaitSelfCheck(t)
	r.await(t, "both workers", func() bool { w := r.workers(); return w[0].State == "ready" && w[1].State == "ready" })
	for _, engine := range []server{a, b} { // An engine's first request is slow, under any policy.
		resp, err := http.Post(engine.url+"/v1/completions", "application/json", strings.NewReader(`{"prompt":"Hello","max_tokens":2}`))
		if err != nil {
			t.Fatal(err)
		}
		resp.Body.Close()
	}

	var routed float64
	t.Run("conversations", func(t *testing.T) {
		var turns []turn
		turns, routed = converse(t, r, "chat", "predictive")
		checkSticky(t, turns)
		for _, x := range turns {
			if want := min(x.Confirmed, (x.Prompt-1)/vllmBlockSize*vllmBlockSize); x.Cached != want {
				t.Errorf("the engine had %d tokens cached, and events confirmed %d: %+v", x.Cached, want, x)
			}
		}
		checkIndex(t, r, "events")
	})

	t.Run("other APIs", func(t *testing.T) {
		checkSequels(t, r)
		if faults := regexp.MustCompile(`(?m)^stoker_(tokenizer_faults|event_batches_total.*undecodable).* [1-9].*`).FindAllString(page(t, r.admin+"/metrics"), -1); faults != nil {
			t.Errorf("faults: %q", faults)
		}
	})

	t.Run("a hang-up aborts", func(t *testing.T) {
		body := `{"prompt":"Count:","max_tokens":4000,"ignore_eos":true,"stream":true}`
		resp, err := http.Post(r.url+"/v1/completions", "application/json", strings.NewReader(body))
		if err != nil {
			t.Fatal(err)
		}
		engine, running := "http://"+resp.Header.Get("X-Stoker-Worker"), regexp.MustCompile(`(?m)^vllm:num_requests_running\S* 1`)
		r.await(t, "the request to run", func() bool { return running.MatchString(page(t, engine+"/metrics")) })
		resp.Body.Close()
		testenv.AwaitWithin(t, 20*time.Second, "the engine to stop generating", func() bool { return !running.MatchString(page(t, engine+"/metrics")) })
	})

	t.Run("a new router replays the events", func(t *testing.T) {
		before := r.workers()
		r.kill()
		t.Log(r.output())
		late := startRouter(t, 2, workers...)
		late.await(t, "the same index", func() bool {
			now := late.workers()
			return now[0].IndexedBlocks >= before[0].IndexedBlocks && now[1].IndexedBlocks >= before[1].IndexedBlocks
		})
	})

	t.Run("round-robin", func(t *testing.T) {
		for _, engine := range []server{a, b} {
			if err := call(http.MethodPost, engine.url+"/reset_prefix_cache", nil); err != nil {
				t.Fatal(err)
			}
		}
		_, blind := converse(t, startRouter(t, 2, append(workers, "--policy", "round-robin")...), "chat", "round-robin")
		t.Logf("later turns start %.1f times sooner under predictive", blind/routed)
	})
}

func TestLlamaCpp(t *testing.T) {
	a, b := startLlamaCpp(t), startLlamaCpp(t)
	r := startRouter(t, 2, "--worker", a.url, "--worker", b.url)
	turns, _ := converse(t, r, "chat", "predictive")
	checkSticky(t, turns)
	checkIndex(t, r, "predicted")
	t.Log(r.output())
}

func TestSGLang(t *testing.T) {
	a, b := startSGLang(t, model, kvEvents(t, true)), startSGLang(t, model, kvEvents(t, true))
	a.awaitHealth(t)
	b.awaitHealth(t)
	t.Run("conversations", func(t *testing.T) {
		r := startRouter(t, 2, "--worker", a.url, "--worker", b.url)
		r.awaitSelfCheck(t)
		for _, api := range []string{"chat", "messages"} {
			turns, _ := converse(t, r, api, "predictive")
			checkSticky(t, turns)
			for _, x := range turns {
				// The blocks of the last reply may still be on their way.
				if x.Confirmed > x.Cached || x.Confirmed < x.Cached-vllmBlockSize {
					t.Errorf("%s: the engine had %d tokens cached, and events confirmed %d: %+v", api, x.Cached, x.Confirmed, x)
				}
			}
		}
		checkIndex(t, r, "events")
		if n, findings := r.hashedElsewhere(t), r.findings(t); n > 0 || findings != nil {
			t.Errorf("%v prompts were not hashed locally, and the router finds %q", n, findings)
		}
	})
	t.Run("killed", func(t *testing.T) { signalMidStream(t, a, b, "SIGKILL") })
}

// checkSequels verifies that on each of the other APIs a second turn finds its cache, as predicted.
func checkSequels(t *testing.T, r router) {
	t.Helper()
	var sequels map[string]struct {
		Stuck             bool
		Predicted, Cached int
	}
	python(t, &sequels, "apis.py", r.url)
	for api, x := range sequels {
		if !x.Stuck || x.Cached < 192 || x.Predicted != x.Cached {
			t.Errorf("%s: %+v", api, x)
		}
	}
}
