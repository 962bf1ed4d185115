package server_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/admin"
	"github.com/stoker-llm/stoker/internal/agent"
	"github.com/stoker-llm/stoker/internal/bus"
	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/observe/diagnose"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/prompt/builtin"
	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/sim/mock"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// A diagnosedRig is a router whose findings a test follows while it sends traffic.
type diagnosedRig struct {
	*rig
	sent int
}

// A requestSource returns its nth request.
type requestSource func(n int) object

func fastPolls(c *server.Config) {
	c.Fleet.PollInterval, c.Route.PredictedTTL = 100*time.Millisecond, 2*time.Second
}

// startDiagnosed starts a router before the workers, which it watches itself or through agents.
func startDiagnosed(t *testing.T, agents bool, specs []string, edits ...func(*server.Config)) *diagnosedRig {
	t.Helper()
	edits = append(edits, fastPolls)
	var r *rig
	if agents {
		r = startCold(t, nil, append(edits, func(c *server.Config) { c.Bus.Listen = "127.0.0.1:0" })...)
		for _, spec := range specs {
			startAgent(t, r.Bus.URL(), spec)
		}
	} else {
		r = startCold(t, specs, edits...)
	}
	r.await("the workers", func() bool {
		workers := r.Fleet.Workers()
		return len(workers) == len(specs) && !slices.ContainsFunc(workers, func(w *fleet.Worker) bool { return w.Status().State != health.Ready })
	})
	return &diagnosedRig{rig: r}
}

// bothWays runs a test with workers that the router watches, and with workers behind agents.
func bothWays(t *testing.T, test func(t *testing.T, agents bool)) {
	together(t, map[string]bool{"direct": false, "agents": true}, test)
}

// together runs a subtest for each case, all at once, since they mostly wait.
func together[T any](t *testing.T, cases map[string]T, test func(*testing.T, T)) {
	t.Parallel()
	var running sync.WaitGroup
	for name, c := range cases {
		running.Go(func() { t.Run(name, func(t *testing.T) { test(t, c) }) })
	}
	running.Wait()
}

func (r *rig) findings() []diagnose.Finding {
	var d admin.Diagnosis
	if err := json.Unmarshal([]byte(r.do(http.MethodGet, r.AdminURL+"/diagnosis", nil).body), &d); err != nil || d.Findings == nil {
		r.t.Fatalf("GET /diagnosis has no list: %v", err)
	}
	return d.Findings
}

// send sends a workload's next request. It may fail while an engine restarts.
func (c *diagnosedRig) send(traffic requestSource) {
	c.sent++
	c.post(chatPath, traffic(c.sent))
}

// finds sends traffic until a finding of this kind is the only one, for up to 30 seconds.
func (c *diagnosedRig) finds(kind string, traffic requestSource, workers ...string) diagnose.Finding {
	c.t.Helper()
	var found []diagnose.Finding
	slices.Sort(workers)
	defer func() {
		if c.t.Failed() {
			c.t.Logf("findings: %+v", found)
		}
	}()
	c.await(kind, func() bool {
		c.send(traffic)
		found = c.findings()
		return len(found) == 1 && found[0].Kind == kind && slices.Equal(found[0].Workers, workers)
	})
	if got := c.metric("stoker_findings", kind); got != 1 {
		c.t.Errorf("stoker_findings = %v", got)
	}
	if lines := strings.Count(c.log.String(), "finding="+kind); lines < 1 || lines > max(len(workers), 1) {
		c.t.Errorf("%d log lines name the finding", lines)
	}
	return found[0]
}

// clears sends traffic until there is no finding.
func (c *diagnosedRig) clears(traffic requestSource) {
	c.t.Helper()
	c.await("the findings to clear", func() bool {
		var clients sync.WaitGroup
		for range 4 { // Some take a hundred requests.
			c.sent++
			body := traffic(c.sent)
			clients.Go(func() { c.post(chatPath, body) })
		}
		clients.Wait()
		return len(c.findings()) == 0
	})
}

func wantText(t *testing.T, got string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(got, part) {
			t.Errorf("%q lacks %q", got, part)
		}
	}
}

func instructed(system, user string) object {
	return with(chat(), "messages", []object{{"role": "system", "content": system}, {"role": "user", "content": user}})
}

func uniquePrompts(n int) object { return chat(words(n, 400)) }
func sharedSystem(n int) object  { return instructed(words(-1-n%3, 400), words(n, 100)) }

// conversations takes turns among five, each of which ends after six.
func conversations(n int) object {
	texts, first := []string{}, 1000*(n%5)+10*(n/30)
	for turn := range 2*(n%30/5) + 1 {
		texts = append(texts, words(first+turn, 80))
	}
	return chat(texts...)
}

// documents puts four of six, all of one length and so all aligned, in any order.
func documents(n int) object {
	var text string
	for _, document := range rand.New(rand.NewPCG(uint64(n), 1)).Perm(6)[:4] {
		text += words(-10-document, 192)
	}
	return instructed(words(-1, 100), text+words(n, 20))
}

func TestAHealthyFleetHasNoFindings(t *testing.T) {
	together(t, map[string]requestSource{
		"unique prompts": uniquePrompts, "conversations": conversations, "shared system prompts": sharedSystem, "documents": documents,
		"one prompt": func(int) object { return uniquePrompts(1) },
		"streams":    func(n int) object { return with(conversations(n), "stream", true) },
		"idle":       nil,
	}, func(t *testing.T, traffic requestSource) {
		_, urls := startMocks(t, 2, mock.Config{Ranks: 2})
		c := startDiagnosed(t, strings.HasSuffix(t.Name(), "conversations"), urls)
		send := func() {
			if traffic != nil {
				c.send(traffic)
			}
		}
		send()
		first := time.Now()
		c.await("enough traffic, and the two seconds in which silence is noticed", func() bool {
			send()
			return time.Since(first) > 2*time.Second && (traffic == nil || c.sent >= 60)
		})
		c.pollsWhile(send)
		if found := c.findings(); len(found) > 0 || strings.Contains(c.log.String(), "finding=") {
			t.Errorf("findings: %+v", found)
		}
	})
}

func TestEventsOffIsNamed(t *testing.T) {
	bothWays(t, func(t *testing.T, agents bool) {
		off, urls := startStoppable(t, 2, mock.Config{NoEvents: true})
		_, others := startMocks(t, 2, mock.Config{})
		c := startDiagnosed(t, agents, append(urls, others[0], others[1]+",events=off"))
		f := c.finds(diagnose.EventsOff, sharedSystem, id(urls[0]), id(urls[1]))
		wantText(t, f.Flag, `--kv-events-config '{"enable_kv_cache_events":true,`, "replay_endpoint")
		for _, e := range off {
			restartWith(t, e, func(c *mock.Config) { c.NoEvents = false })
		}
		c.clears(sharedSystem)
	})
}

// refusingPort hangs up on every connection until it is closed.
func refusingPort(t *testing.T) net.Listener {
	listener, err := net.Listen("tcp", "127.0.0.1:"+testenv.Port(t))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			conn.Close()
		}
	}()
	return listener
}

func TestUnreachableEventsAreNamed(t *testing.T) {
	bothWays(t, func(t *testing.T, agents bool) {
		engines, urls := startStoppable(t, 1, mock.Config{})
		blocked := refusingPort(t)
		c := startDiagnosed(t, agents, []string{urls[0] + ",events=" + blocked.Addr().String()})
		wantText(t, c.finds(diagnose.EventsUnreachable, sharedSystem, id(urls[0])).Cure, "events=")
		blocked.Close()
		restartWith(t, engines[0], func(c *mock.Config) { c.Events = []string{fmt.Sprint("tcp://*:", blocked.Addr().(*net.TCPAddr).Port)} })
		c.clears(sharedSystem)
	})
}

func TestPrefixCachingOffIsNamed(t *testing.T) {
	bothWays(t, func(t *testing.T, agents bool) {
		engines, urls := startStoppable(t, 1, mock.Config{NoPrefixCache: true})
		c := startDiagnosed(t, agents, urls)
		if f := c.finds(diagnose.PrefixCacheOff, sharedSystem, id(urls[0])); f.Flag != "--enable-prefix-caching" {
			t.Errorf("flag %q", f.Flag)
		}
		c.await("the engine's silence to be noticed", func() bool {
			c.send(sharedSystem)
			return len(c.workers()[id(urls[0])].SilentRanks) > 0
		})
		c.finds(diagnose.PrefixCacheOff, sharedSystem, id(urls[0]))
		restartWith(t, engines[0], func(c *mock.Config) { c.NoPrefixCache = false })
		c.clears(sharedSystem)
	})
}

// startGateway puts a server before engines. It takes turns among them with chats,
// and edits the replies.
func startGateway(t *testing.T, urls []string, edit func(path string, reply []byte) []byte) string {
	var turn atomic.Int64
	transport := &http.Transport{}
	front := httptest.NewServer(&httputil.ReverseProxy{
		Transport:    transport,
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, _ error) { w.WriteHeader(http.StatusBadGateway) },
		Rewrite: func(r *httputil.ProxyRequest) {
			i := 0
			if r.In.URL.Path == chatPath {
				i = int(turn.Add(1)) % len(urls)
			}
			target, _ := url.Parse(urls[i])
			r.SetURL(target)
		},
		ModifyResponse: func(resp *http.Response) error {
			body, err := io.ReadAll(resp.Body)
			resp.Body.Close()
			resp.Body, resp.ContentLength = io.NopCloser(bytes.NewReader(edit(resp.Request.URL.Path, body))), -1
			resp.Header.Del("Content-Length")
			return err
		},
	})
	t.Cleanup(func() { front.Close(); transport.CloseIdleConnections() })
	return front.URL
}

func replacing(old, with string) func(string, []byte) []byte {
	return func(_ string, reply []byte) []byte { return bytes.ReplaceAll(reply, []byte(old), []byte(with)) }
}

func TestAnEngineThatReusesNothingAndDoesNotSaySoIsNamed(t *testing.T) {
	t.Parallel()
	_, urls := startMocks(t, 1, mock.Config{NoPrefixCache: true, NoEvents: true})
	llama := startGateway(t, urls, replacing(`"owned_by":"vllm"`, `"owned_by":"llamacpp"`))
	if f := startDiagnosed(t, false, []string{llama}).finds(diagnose.PrefixCacheOff, sharedSystem, id(llama)); f.Flag != "--cache-prompt" {
		t.Errorf("flag %q", f.Flag)
	}
}

// alteredModel returns a folder with the built-in model, and one replacement made in one of its files.
func alteredModel(t *testing.T, file, old, with string) string {
	t.Helper()
	dir := t.TempDir()
	text, err := fs.ReadFile(builtin.Files(), file)
	if err != nil || !bytes.Contains(text, []byte(old)) || os.CopyFS(dir, builtin.Files()) != nil {
		t.Fatalf("cannot copy the model, or %s lacks %q: %v", file, old, err)
	}
	if err := os.WriteFile(filepath.Join(dir, file), replacing(old, with)("", text), 0o600); err != nil {
		t.Fatal(err)
	}
	return dir
}

func alteredCodec(t *testing.T, file, old, with string) *prompt.Codec {
	t.Helper()
	return load(t, alteredModel(t, file, old, with))
}

func load(t *testing.T, nameOrDir string) *prompt.Codec {
	t.Helper()
	codec, err := prompt.Load(t.Context(), nameOrDir)
	if err != nil {
		t.Fatal(err)
	}
	return codec
}

func TestATokenizerOrTemplateThatDisagreesIsNamed(t *testing.T) {
	for kind, change := range map[string][3]string{
		diagnose.TokenizerDiffers: {"tokenizer.json", `"add_prefix_space":false`, `"add_prefix_space":true`},
		diagnose.TemplateDiffers:  {"chat_template.jinja", `message.role + '\n'`, `message.role + ':\n'`},
	} {
		t.Run(kind, func(t *testing.T) {
			bothWays(t, func(t *testing.T, agents bool) {
				_, urls := startMocks(t, 1, mock.Config{})
				odd, oddURLs := startStoppable(t, 1, mock.Config{Tokenizer: builtin.Model, Codec: alteredCodec(t, change[0], change[1], change[2])})
				c := startDiagnosed(t, agents, append(urls, oddURLs...))
				wantText(t, c.finds(kind, uniquePrompts, id(oddURLs[0])).Cure, "--tokenizer")
				if odd[0].Close(); agents {
					c.awaitState(id(oddURLs[0]), "")
				}
				restartWith(t, odd[0], func(c *mock.Config) { c.Codec = nil })
				c.clears(uniquePrompts)
				before := c.metric("stoker_prompts_total", "local")
				c.await("the router to trust its own tokens", func() bool {
					c.send(uniquePrompts)
					return c.metric("stoker_prompts_total", "local") > before
				})
			})
		})
	}
}

func TestATemplateThatDisagreesOnlyOnToolsIsNamedWhenToolsAreUsed(t *testing.T) {
	t.Parallel()
	_, urls := startMocks(t, 1, mock.Config{Tokenizer: builtin.Model, Codec: alteredCodec(t, "chat_template.jinja", "You may call", "Call")})
	c := startDiagnosed(t, false, urls)
	tools := []object{{"type": "function", "function": object{"name": "clock"}}}
	f := c.finds(diagnose.TemplateDiffers, func(n int) object { return with(uniquePrompts(n), "tools", tools) })
	wantText(t, f.Problem, "on some requests")
	c.clears(uniquePrompts)
}

func TestASilentRankIsNamed(t *testing.T) {
	bothWays(t, func(t *testing.T, agents bool) {
		engines, urls := startStoppable(t, 1, mock.Config{Ranks: 3, SilentRanks: []int{1}})
		c := startDiagnosed(t, agents, urls)
		wantText(t, c.finds(diagnose.SilentRank, uniquePrompts, id(urls[0])).Problem, "rank 1 of")
		restartWith(t, engines[0], func(c *mock.Config) { c.SilentRanks = nil })
		c.clears(uniquePrompts)
	})
}

func TestABlockSizeThatChangedIsNamed(t *testing.T) {
	bothWays(t, func(t *testing.T, agents bool) {
		for _, workers := range []int{1, 2} {
			engines, urls := startStoppable(t, workers, mock.Config{})
			c := startDiagnosed(t, agents, urls)
			c.store(sharedSystem(0), id(urls[0]))
			c.letPollsPass()
			if engines[0].Close(); agents {
				c.awaitState(id(urls[0]), "")
				c.letPollsPass()
			}
			changed := restartWith(t, engines[0], func(c *mock.Config) { c.BlockSize = 32 })
			if f := c.finds(diagnose.BlockSizeChanged, sharedSystem, id(urls[0])); f.Flag != "--block-size 16" {
				t.Errorf("flag %q", f.Flag)
			}
			restartWith(t, changed, func(c *mock.Config) { c.BlockSize = 16 })
			c.clears(sharedSystem)
		}
	})
}

// letPollsPass waits until the diagnosis has polled often enough to raise a finding, or to withdraw one.
func (r *rig) letPollsPass() {
	r.t.Helper()
	r.pollsWhile(func() {})
}

// pollsWhile is letPollsPass with work to repeat meanwhile.
func (r *rig) pollsWhile(work func()) {
	r.t.Helper()
	goal := r.Doctor.Polls() + 10
	r.await("ten polls", func() bool {
		work()
		return r.Doctor.Polls() >= goal
	})
}

func TestABlockSizeThatEventsContradictIsNamed(t *testing.T) {
	bothWays(t, func(t *testing.T, agents bool) {
		_, urls := startMocks(t, 1, mock.Config{BlockSize: 48})
		c := startDiagnosed(t, agents, []string{urls[0] + ",block-size=16"})
		wantText(t, c.finds(diagnose.BlockSizeChanged, sharedSystem, id(urls[0])).Cure, "block-size=48")
	})
}

func TestATimestampInTheSystemPromptIsNamed(t *testing.T) {
	together(t, map[string]func(n int) string{
		"of one length":   func(n int) string { return time.Unix(int64(n)*61, 0).UTC().Format(time.DateTime) },
		"of many lengths": func(n int) string { return fmt.Sprint(n, strings.Repeat(".", n*7%23)) },
	}, func(t *testing.T, stamp func(int) string) {
		_, urls := startMocks(t, 2, mock.Config{})
		c := startDiagnosed(t, false, urls)
		f := c.finds(diagnose.PromptsDiffer, func(n int) object { return instructed(words(-1, 40)+stamp(n)+words(-2, 400), words(n, 50)) })
		wantText(t, f.Cure, "timestamp")
		c.clears(func(n int) object { return instructed(words(-1, 40)+words(-2, 400), words(n, 50)+stamp(n)) })
	})
}

func TestLostEventsAreNamed(t *testing.T) {
	bothWays(t, func(t *testing.T, agents bool) {
		engines, urls := startMocks(t, 1, mock.Config{NoReplay: true})
		c := startDiagnosed(t, agents, urls)
		f := c.finds(diagnose.EventsLost, func(n int) object {
			engines[0].DropEvents(n % 2)
			return uniquePrompts(n)
		}, id(urls[0]))
		wantText(t, f.Cure, "replay_endpoint")
		engines[0].DropEvents(0)
		c.clears(uniquePrompts)
	})
}

// A router that joins late with no replay never learns the block that every prompt starts with.
func TestEventsFromBeforeTheRouterAreNotBlamedOnTheTokenizer(t *testing.T) {
	t.Parallel()
	_, urls := startMocks(t, 1, mock.Config{NoReplay: true})
	traffic := func(n int) object { return instructed(words(-1, 400), words(n, 100)) }
	startDiagnosed(t, false, urls).send(traffic)
	c := startDiagnosed(t, false, urls)
	c.await("the events to match nothing, and the gap to be old", func() bool {
		c.send(traffic)
		status := c.Fleet.Worker(id(urls[0])).Status()
		return len(status.MismatchedRanks) > 0 && !status.Info.Feed.Lost
	})
	c.letPollsPass()
	if found := c.findings(); len(found) != 1 || found[0].Kind != diagnose.EventsLost {
		t.Errorf("findings: %+v", found)
	}
}

func TestTheEventsOfAnotherEngineAreNamed(t *testing.T) {
	t.Parallel()
	engines, urls := startMocks(t, 2, mock.Config{})
	other := engines[1].Config()
	c := startDiagnosed(t, false, []string{urls[0] + ",events=" + other.Events[0] + ",replay=" + other.Replay[0]})
	c.do(http.MethodPost, urls[1]+chatPath, uniquePrompts(-1))
	c.finds(diagnose.EventsUnmatched, uniquePrompts, id(urls[0]))
}

func TestUndecodableEventsAreNamed(t *testing.T) {
	bothWays(t, func(t *testing.T, agents bool) {
		engines, urls := startMocks(t, 1, mock.Config{})
		startDiagnosed(t, agents, urls).finds(diagnose.EventsUndecodable, func(n int) object {
			engines[0].PublishRaw([]byte("not a batch"))
			return uniquePrompts(n)
		}, id(urls[0]))
	})
}

func TestAnEngineThatCountsNoCachedTokensIsNamed(t *testing.T) {
	t.Parallel()
	_, urls := startMocks(t, 1, mock.Config{})
	var mended atomic.Bool
	front := startGateway(t, urls, func(path string, reply []byte) []byte {
		if mended.Load() {
			return reply
		}
		return replacing("prompt_tokens_details", "other_details")(path, reply)
	})
	c := startDiagnosed(t, false, []string{front})
	if f := c.finds(diagnose.NoCachedCounts, sharedSystem, id(front)); f.Flag != "--enable-prompt-tokens-details" {
		t.Errorf("flag %q", f.Flag)
	}
	mended.Store(true)
	c.clears(sharedSystem)
}

func TestMispredictionsAreNamed(t *testing.T) {
	t.Parallel()
	_, urls := startMocks(t, 2, mock.Config{})
	balancer := startGateway(t, urls, func(_ string, reply []byte) []byte { return reply })
	c := startDiagnosed(t, false, []string{balancer})
	// The engine whose events are read gets each prompt first, and the other gets it next.
	f := c.finds(diagnose.Mispredicted, func(n int) object { return uniquePrompts(n / 2) }, id(balancer))
	wantText(t, f.Cure, "load balancer")
}

// The engine's prompt starts with a line that changes and that Stoker does not see, so only what is before it hits.
func TestWrongGuessesOfAnEngineWithNoEventsAreNamed(t *testing.T) {
	t.Parallel()
	_, urls := startMocks(t, 1, mock.Config{NoEvents: true})
	count := regexp.MustCompile(`"cached_tokens":[1-9]\d*`)
	llama := startGateway(t, urls, func(path string, reply []byte) []byte {
		return count.ReplaceAll(replacing(`"owned_by":"vllm"`, `"owned_by":"llamacpp"`)(path, reply), []byte(`"cached_tokens":24`))
	})
	c := startDiagnosed(t, false, []string{llama}, giving(load(t, builtin.Model)))
	wantText(t, c.finds(diagnose.Mispredicted, sharedSystem, id(llama)).Problem, "no KV events")
	if got := c.misses(); got.Mispredicted < 5*got.Hit || got.Evicted > got.Mispredicted/10 {
		t.Errorf("the account is %+v", got.Account)
	}
}

func TestACacheThatIsTooSmallIsNamed(t *testing.T) {
	t.Parallel()
	_, urls := startMocks(t, 1, mock.Config{CacheTokens: 2048})
	c := startDiagnosed(t, false, urls)
	f := c.finds(diagnose.CacheTooSmall, func(n int) object { return uniquePrompts(n % 15) })
	wantText(t, f.Problem, "hit rate is 0%", "4 times the cache")
	c.clears(func(int) object { return chat(words(0, 1800)) })
}

func TestAnIndexAtItsCapIsNamed(t *testing.T) {
	t.Parallel()
	_, urls := startMocks(t, 1, mock.Config{})
	c := startDiagnosed(t, false, urls, func(c *server.Config) { c.Route.MaxIndexBlocks = 256 })
	wantText(t, c.finds(diagnose.IndexFull, uniquePrompts).Cure, "--max-index-blocks")
}

func TestAgentsOfAnotherFleetAreNamed(t *testing.T) {
	t.Parallel()
	_, urls := startMocks(t, 1, mock.Config{})
	c := startDiagnosed(t, true, nil)
	spec, err := engine.ParseSpec(urls[0])
	if err != nil {
		t.Fatal(err)
	}
	foreign, err := agent.Start(agent.Config{Worker: spec, Bus: bus.Config{URL: c.Bus.URL(), Fleet: "prod"}, Log: slog.New(slog.DiscardHandler)})
	if err != nil {
		t.Fatal(err)
	}
	defer foreign.Close()
	wantText(t, c.finds(diagnose.OtherFleet, uniquePrompts).Problem, `"default"`, `"prod"`)
	startAgent(t, c.Bus.URL(), urls[0])
	c.clears(uniquePrompts)
}
