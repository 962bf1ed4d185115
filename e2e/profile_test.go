//go:build e2e

package e2e

import (
	"bufio"
	"bytes"
	"encoding/json"
	"math"
	"math/rand/v2"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/prompt/builtin"
	"github.com/stoker-llm/stoker/internal/sim/report"
)

// TestProfileOfARealEngine compares times, so it needs a quiet machine. It has one
// engine, since two would slow each other on a small one, as no simulated engine does.
func TestProfileOfARealEngine(t *testing.T) {
	engine := startVLLM(t, nil, kvEvents(t, true), "--max-model-len=1024", "--kv-cache-memory-bytes=110000000")
	engine.awaitHealth(t)
	checkReplay(t, 150*time.Second, engine.url)
}

// TestProfileOfMocks has unequal workers, which are like no built-in profile.
func TestProfileOfMocks(t *testing.T) {
	path := filepath.Join(t.TempDir(), "truth.json")
	const truth = `{"model":"` + model + `","block_size":32,
		"timing_ms":{"request":40,"prefill_token":0.9,"prefill_pair":0.0003,"step":8,"step_token":0.002},
		"workers":[{"cache_tokens":2816},{"cache_tokens":2816,"prefill_pace":1.5,"decode_pace":1.5}]}`
	if err := os.WriteFile(path, []byte(truth), 0o600); err != nil {
		t.Fatal(err)
	}
	engines := stoker(t, "mock", "--profile", path, "--listen", "127.0.0.1:0")
	engines.await(t, "the mocks", func() bool { return strings.Contains(engines.output(), "serving") })
	checkReplay(t, 45*time.Second, strings.Fields(engines.output())[:2]...)
}

// checkReplay records chats with some engines, and then simulates them from the recording and the profile alone.
func checkReplay(t *testing.T, duration time.Duration, engines ...string) {
	recording, profile := filepath.Join(t.ArtifactDir(), "traffic.jsonl"), filepath.Join(t.ArtifactDir(), "profile.json")
	args, random := []string{"--record", recording}, rand.New(rand.NewPCG(0, 0))
	var prefill time.Duration
	for _, url := range engines {
		args = append(args, "--worker", url)
		for range 3 { // An engine's first requests are slow. The last shows how much traffic it can take.
			sample, _ := say(t, url, []message{{"user", someWords(random, 150)}}, 4)
			prefill = sample.TTFT
		}
	}
	r := startRouter(t, len(engines), args...)
	r.awaitSelfCheck(t)

	// The users' conversations do not all fit in the caches, and their prompts keep the engines busy for about half of the time.
	const usersPerEngine = 8
	var samples []report.Sample
	var mu sync.Mutex
	var users sync.WaitGroup
	system, start := message{"system", someWords(random, 80)}, time.Now()
	for user := range usersPerEngine * len(engines) {
		users.Go(func() {
			random := rand.New(rand.NewPCG(1, uint64(user)))
			var history []message
			for !t.Failed() {
				think := time.Duration(random.Float64() * 4 * usersPerEngine * float64(prefill))
				if time.Since(start)+think > duration {
					return
				}
				time.Sleep(think)
				if len(history) == 0 || len(history) > 8 || random.IntN(6) == 0 {
					history = []message{system, {"user", someWords(random, 60+random.IntN(200))}}
				} else {
					history = append(history, message{"user", someWords(random, 15+random.IntN(50))})
				}
				sent := time.Since(start)
				sample, reply := say(t, r.url, history, 12+random.IntN(36))
				sample.Arrival, history = sent, append(history, message{"assistant", reply})
				mu.Lock()
				samples = append(samples, sample)
				mu.Unlock()
			}
		})
	}
	users.Wait()
	learned := page(t, r.admin+"/profile")
	if err := os.WriteFile(profile, []byte(learned), 0o600); err != nil {
		t.Fatal(err)
	}
	r.signal(t, syscall.SIGTERM)
	<-r.exited

	out, err := exec.Command(stokerPath(t), "sim", "--trace", recording, "--profile", profile, "--json").CombinedOutput()
	var result report.Report
	if err != nil || json.Unmarshal(out, &result) != nil {
		t.Fatalf("sim: %v\n%s", err, out)
	}
	live, simulated := report.Summarize("live", samples, report.DefaultObjective), result.Runs[0]
	t.Logf("%s%q", learned, result.Notes)
	for _, run := range []report.Run{live, simulated} {
		t.Logf("%-10s %d requests, hit rate %.3f, TTFT mean %.0f ms (p50 %.0f, p90 %.0f), %.1f ms between tokens",
			run.Policy, run.Requests, run.HitRate, run.TTFT.Mean, run.TTFT.P50, run.TTFT.P90, run.ITL.Mean)
	}
	if simulated.Requests != live.Requests || simulated.Errors > 0 || math.Abs(simulated.HitRate-live.HitRate) > 0.03 || math.Abs(simulated.TTFT.Mean/live.TTFT.Mean-1) > 0.2 {
		t.Error("the simulation must serve the same requests, with a hit rate within 3 points and a mean TTFT within 20%")
	}
	queued := 0
	for _, s := range samples {
		for _, other := range samples {
			if s.Arrival > other.Arrival && s.Arrival < other.Arrival+other.TTFT {
				queued++
				break
			}
		}
	}
	evicted := simulated.Misses.Share(simulated.Misses.Evicted)
	t.Logf("%d requests came during another's prefill, and %.3f of the prompt tokens had been evicted", queued, evicted)
	if live.HitRate < 0.3 || evicted < 0.02 || queued < live.Requests/10 {
		t.Error("the traffic had too little reuse, eviction or queueing to show anything")
	}
}

type message struct {
	Role    string `json:"role"`
	Content string `json:"content"`
}

func someWords(random *rand.Rand, n int) string {
	words := make([]string, n)
	for i := range words {
		words[i] = builtin.Words[random.IntN(len(builtin.Words))]
	}
	return strings.Join(words, " ")
}

// say streams one reply of so many tokens, as its client sees it.
func say(t *testing.T, url string, messages []message, tokens int) (sample report.Sample, reply string) {
	body, _ := json.Marshal(map[string]any{
		"model": model, "messages": messages, "max_tokens": tokens, "ignore_eos": true, "temperature": 0,
		"stream": true, "stream_options": map[string]bool{"include_usage": true},
	})
	start := time.Now()
	resp, err := http.Post(url+"/v1/chat/completions", "application/json", bytes.NewReader(body))
	if err != nil {
		t.Error(err)
		return report.Sample{Failed: true}, ""
	}
	defer resp.Body.Close()
	for lines := bufio.NewScanner(resp.Body); lines.Scan(); {
		event := gjson.Parse(strings.TrimPrefix(lines.Text(), "data: "))
		if event.Get("choices.0").Exists() && sample.TTFT == 0 {
			sample.TTFT = time.Since(start)
		}
		reply += event.Get("choices.0.delta.content").Str
		if usage := event.Get("usage"); usage.IsObject() {
			sample.PromptTokens, sample.OutputTokens = int(usage.Get("prompt_tokens").Int()), int(usage.Get("completion_tokens").Int())
			sample.CachedTokens = int(usage.Get("prompt_tokens_details.cached_tokens").Int())
		}
	}
	if sample.E2E = time.Since(start); sample.OutputTokens != tokens {
		t.Errorf("%s, with %d of %d tokens", resp.Status, sample.OutputTokens, tokens)
	}
	return sample, reply
}
