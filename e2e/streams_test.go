//go:build e2e

package e2e

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"

	"github.com/stoker-llm/stoker/internal/admin"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// temperatures has one at which the router may replay a request, and one at which it must
// continue the reply. The scripted models keep to their script at both.
var temperatures = []float64{0, 0.01}

// shortLimit ends a reply in the middle of its text.
const shortLimit = 80

// TestStreams breaks replies that reason and call tools, and wants the official SDKs to see no difference.
func TestStreams(t *testing.T) {
	starting := func(v vllm, args ...string) func(*testing.T, string) server {
		return func(t *testing.T, weights string) server {
			return v.start(t, weights, append(args, "--enable-auto-tool-choice", "--kv-cache-memory-bytes=200000000")...)
		}
	}
	vllmWith := func(args ...string) func(*testing.T, string) server { return starting(vllm{install: "vllm"}, args...) }
	for _, s := range []scripted{
		{
			engine: "vllm", model: "qwen3", terminate: func(pid int) int { return pid },
			start: vllmWith("--reasoning-parser=qwen3", "--tool-call-parser=hermes"),
		},
		{
			// On its own, SGLang's first process would let the streams finish.
			engine: "sglang", model: "qwen3", terminate: func(pid int) int { return -pid },
			start: func(t *testing.T, weights string) server {
				return startSGLang(t, weights, "--reasoning-parser=qwen3", "--tool-call-parser=qwen", "--max-running-requests=32")
			},
		},
		// These two take no tokens on their chat routes.
		{engine: "vllm", release: "-0.36", model: "qwen3", start: starting(vllm{install: "vllm-new"}, "--reasoning-parser=qwen3", "--tool-call-parser=hermes")},
		{engine: "vllm", release: "-rust", model: "qwen3", start: starting(
			vllm{install: "vllm-new", env: []string{"VLLM_USE_RUST_FRONTEND=1"}}, "--reasoning-parser=qwen3", "--tool-call-parser=hermes",
		)},
		{engine: "vllm", model: "gptoss", start: vllmWith("--reasoning-parser=openai_gptoss", "--tool-call-parser=openai", "--dtype=bfloat16")},
		{engine: "vllm", model: "deepseek", start: vllmWith(
			"--reasoning-parser=deepseek_v3", "--tool-call-parser=deepseek_v32", "--tokenizer-mode=deepseek_v32",
			`--default-chat-template-kwargs={"thinking":true}`,
		)},
	} {
		t.Run(s.engine+s.release+"-"+s.model, s.check)
	}
}

// A scripted is an engine with one of the models of scripts/engines/make_scripted.py.
type scripted struct {
	engine, release, model string
	start                  func(t *testing.T, weights string) server
	// terminate says whom SIGTERM goes to. With none, the engine gets no signals.
	terminate func(pid int) int
}

func (s scripted) check(t *testing.T) {
	weights := testenv.Installed(t, "scripted", s.model)
	first := s.start(t, weights)
	first.awaitHealth(t)
	asks := s.asks(t, weights, first)
	t.Run("cut", func(t *testing.T) { sweep(t, first, asks) })
	if s.terminate == nil {
		return
	}
	asks = asks[:3]
	t.Run("signals", func(t *testing.T) {
		second := s.start(t, weights)
		t.Run("killed", func(t *testing.T) { signalStreams(t, first, second, asks, -first.cmd.Process.Pid, syscall.SIGKILL) })
		first.kill()
		t.Run("terminated", func(t *testing.T) {
			signalStreams(t, second, s.start(t, weights), asks, s.terminate(second.cmd.Process.Pid), syscall.SIGTERM)
		})
	})
}

// An ask is a request, and the events with which an undisturbed engine answers it.
type ask struct {
	name, api, body string
	calm            []string
	calls           bool // The reply gets as far as its calls.
	// preamble says that the text may be Harmony's note before a call, which a client cannot tell
	// from an answer. Only a replay can go on from there.
	preamble bool
}

// asks begins with one request with tools for each API.
func (s scripted) asks(t *testing.T, weights string, e server) (asks []*ask) {
	add := func(name, recording string, edit func(string) string) {
		body, err := os.ReadFile(filepath.Join(testenv.Root(t), "internal", "proxy", "dialect", "testdata", s.engine+"-qwen3-"+recording+".json"))
		if err != nil {
			t.Fatal(err)
		}
		api, _, _ := strings.Cut(recording, "-")
		a := &ask{name: name, api: api}
		a.body, _ = sjson.Set(edit(string(body)), "model", weights)
		a.calls = strings.Contains(a.body, `"tools"`) && gjson.Get(a.body, "max_tokens").Int() != shortLimit
		a.preamble = a.calls && s.model == "gptoss"
		asks = append(asks, a)
	}
	same := func(body string) string { return body }
	brief := func(body string) string {
		body, _ = sjson.Delete(strings.Replace(body, "Save the answer.", "Answer briefly.", 1), "tools")
		body, _ = sjson.Delete(body, "max_tokens")
		return body
	}
	add("chat", "chat-usage", same)
	add("messages", "messages", same)
	add("responses", "responses", same)
	add("chat with no tools or limit", "chat-usage", brief)
	if s.model == "qwen3" {
		if s.release != "-rust" { // It has no such tools.
			add("responses with a custom tool", "responses-custom", same)
		}
		add("messages at their limit", "messages", func(body string) string {
			body, _ = sjson.Set(body, "max_tokens", shortLimit)
			return body
		})
	}
	for _, a := range asks { // One at a time, so that no event has two tokens.
		(&trial{ask: a}).run(t, e.url, func(event string) { a.calm = append(a.calm, event) })
	}
	return asks
}

// A trial is one stream, which will be disturbed.
type trial struct {
	*ask
	point       string
	temperature float64
	header      http.Header
	got         string
}

func (r *trial) run(t *testing.T, base string, each func(event string)) {
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	defer cancel()
	body, _ := sjson.Set(r.body, "temperature", r.temperature)
	req, _ := http.NewRequestWithContext(ctx, http.MethodPost, base+"/v1/"+strings.Replace(r.api, "chat", "chat/completions", 1), strings.NewReader(body))
	maps.Copy(req.Header, r.header)
	req.Header.Set("Content-Type", "application/json")
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		t.Errorf("%v: %v", r, err)
		return
	}
	defer resp.Body.Close()
	for events := bufio.NewReader(resp.Body); err == nil; {
		var event string
		event, err = readEvent(events)
		if r.got += event; each != nil && err == nil {
			each(event)
		}
	}
	if resp.StatusCode != http.StatusOK || !errors.Is(err, io.EOF) {
		t.Errorf("%v: status %d, and %v after %s", r, resp.StatusCode, err, r.got[max(len(r.got)-400, 0):])
	}
}

func (r *trial) String() string {
	return fmt.Sprintf("%s at temperature %v, %s", r.name, r.temperature, r.point)
}

func readEvent(from *bufio.Reader) (event string, err error) {
	for line := ""; line != "\n" && err == nil; event += line {
		line, err = from.ReadString('\n')
	}
	return event, err
}

// compareTrials wants each stream to give an SDK what the undisturbed one does.
func compareTrials(t *testing.T, trials []*trial) {
	folder := t.TempDir()
	for n, r := range trials {
		own := filepath.Join(folder, r.name+"."+r.api)
		if err := errors.Join(
			os.MkdirAll(own, 0o700),
			os.WriteFile(filepath.Join(own, "calm"), []byte(strings.Join(r.calm, "")), 0o600),
			os.WriteFile(filepath.Join(own, strconv.Itoa(n)), []byte(r.got), 0o600),
		); err != nil {
			t.Fatal(err)
		}
	}
	var results map[string]struct {
		Error  string
		Faults []string
		Said   struct{ Reasoning, Text, Calls string }
	}
	python(t, &results, "../../internal/server/testdata/accumulate.py", folder)
	ended := 0
	for n, r := range trials {
		own := r.name + "." + r.api + "/"
		calm := results[own+"calm"].Said
		if !strings.Contains(calm.Reasoning, "what happens next") || !strings.Contains(calm.Text, "def plan") ||
			r.calls != strings.Contains(calm.Calls, `{"city": "Zürich", "days": 3}`) {
			t.Fatalf("%s does not follow the script even when undisturbed: %+v", r.name, calm)
		}
		got := results[own+strconv.Itoa(n)]
		for _, fault := range got.Faults {
			t.Errorf("%v: %s", r, fault)
		}
		if got.Error != "" {
			if ended++; !r.preamble || r.temperature == 0 || got.Said.Text == "" {
				t.Errorf("%v: %s\nThe stream ends with %s", r, got.Error, r.got[max(len(r.got)-1500, 0):])
			}
		}
	}
	t.Logf("of %d streams, %d ended with an error", len(trials), ended)
}

const cutHeader = "X-Cut-After"

// A cutter breaks the connection of the first request that has each value of cutHeader,
// after the number of events with which that value begins.
type cutter struct {
	seen sync.Map
	cuts atomic.Int64
}

// front returns the URL of a new relay to an engine.
func (c *cutter) front(t *testing.T, e server) string {
	target, _ := url.Parse(e.url)
	whole := httputil.NewSingleHostReverseProxy(target)
	whole.ErrorLog = log.New(io.Discard, "", 0) // The router gives up slow health checks.
	relay := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var left int
		_, err := fmt.Sscan(r.Header.Get(cutHeader), &left)
		if _, seen := c.seen.LoadOrStore(r.Header.Get(cutHeader), true); seen || err != nil {
			whole.ServeHTTP(w, r)
			return
		}
		r.RequestURI, r.URL.Scheme, r.URL.Host = "", target.Scheme, target.Host
		resp, err := http.DefaultClient.Do(r)
		if err != nil {
			t.Error(err)
			return
		}
		defer resp.Body.Close()
		w.Header().Set("Content-Type", resp.Header.Get("Content-Type"))
		w.WriteHeader(resp.StatusCode)
		for events := bufio.NewReader(resp.Body); left > 0 && err == nil; left-- {
			var event string
			event, err = readEvent(events)
			_, _ = io.WriteString(w, event)
			_ = http.NewResponseController(w).Flush()
		}
		c.cuts.Add(1)
		panic(http.ErrAbortHandler)
	}))
	t.Cleanup(func() { relay.CloseClientConnections(); relay.Close() })
	return relay.URL
}

var eventValues = regexp.MustCompile(`: ?("(\\.|[^"\\])*"|\d+)`)

// sweep cuts streams at even steps, and the sampled ones also on both sides of each change in the kind of event.
func sweep(t *testing.T, e server, asks []*ask) {
	var c cutter
	var workers []string
	for range 4 { // Some will be ejected for their cuts.
		workers = append(workers, "--worker="+c.front(t, e))
	}
	r := startRouter(t, len(workers), workers...)
	var trials []*trial
	for i, a := range asks {
		changes := func(n int) bool {
			return n > 0 && eventValues.ReplaceAllString(a.calm[n-1], "") != eventValues.ReplaceAllString(a.calm[n], "")
		}
		for n := range a.calm {
			for _, temperature := range temperatures {
				if (n+5*i)%24 == 0 || temperature > 0 && ((n+5*i)%12 == 0 || changes(n) || changes(n-1)) {
					header := http.Header{cutHeader: {fmt.Sprint(n, len(trials))}}
					trials = append(trials, &trial{ask: a, point: fmt.Sprintf("cut after %d events", n), temperature: temperature, header: header})
				}
			}
		}
	}
	var running sync.WaitGroup
	slots := make(chan struct{}, 12)
	for _, next := range trials {
		slots <- struct{}{}
		running.Go(func() { next.run(t, r.url, nil); <-slots })
	}
	running.Wait()
	if int(c.cuts.Load()) != len(trials) {
		t.Errorf("%d of %d streams were cut", c.cuts.Load(), len(trials))
	}
	compareTrials(t, trials)
}

// signalStreams signals an engine while it writes the reasoning of some streams, the text of others and the calls of the rest.
func signalStreams(t *testing.T, victim, spare server, asks []*ask, pid int, signal syscall.Signal) {
	victim.awaitHealth(t)
	spare.awaitHealth(t)
	// The victim counts as two workers, since a router with only one holds no calls back.
	r := startRouter(t, 2, "--worker", victim.url, "--worker", strings.Replace(victim.url, "127.0.0.1", "localhost", 1))
	var trials []*trial
	var running sync.WaitGroup
	defer running.Wait()
	// begin starts a group of streams, and returns a function that waits until each has a word.
	begin := func(point string) (reach func(word string)) {
		var mu sync.Mutex
		seen := map[*trial]string{}
		for _, a := range asks {
			for _, temperature := range temperatures {
				next := &trial{ask: a, point: point, temperature: temperature}
				trials = append(trials, next)
				running.Go(func() {
					next.run(t, r.url, func(string) { mu.Lock(); seen[next] = next.got; mu.Unlock() })
				})
			}
		}
		return func(word string) {
			testenv.Await(t, "the word"+word, func() bool {
				mu.Lock()
				defer mu.Unlock()
				lacks := func(got string) bool { return !strings.Contains(got, word) }
				return len(seen) == len(asks)*len(temperatures) && !slices.ContainsFunc(slices.Collect(maps.Values(seen)), lacks)
			})
		}
	}
	calling := begin("in a call")
	calling(" offer")
	writing := begin("in the text")
	calling(" return")
	reasoning := begin("in the reasoning")
	calling(" by")
	writing(" keep")
	reasoning(" wants")

	// The spare joins only now, so that every stream began on the victim, which stands still meanwhile.
	_ = syscall.Kill(-victim.cmd.Process.Pid, syscall.SIGSTOP)
	added, err := http.Post(r.admin+"/workers", "application/json", strings.NewReader(`{"spec":"`+spare.url+`"}`))
	if err != nil {
		t.Fatal(err)
	}
	added.Body.Close()
	r.await(t, "the spare", func() bool {
		return slices.ContainsFunc(r.workers(), func(w admin.Worker) bool { return strings.HasSuffix(spare.url, w.ID) && w.State == "ready" })
	})
	_ = syscall.Kill(pid, signal)
	_ = syscall.Kill(-victim.cmd.Process.Pid, syscall.SIGCONT)
	running.Wait()

	moved := map[string]bool{}
	for _, line := range regexp.MustCompile(`continuing a stream on another worker" request_id=\w+`).FindAllString(r.output(), -1) {
		moved[line] = true
	}
	if len(moved) != len(trials) {
		t.Errorf("%d of %d streams moved", len(moved), len(trials))
	}
	compareTrials(t, trials)
}
