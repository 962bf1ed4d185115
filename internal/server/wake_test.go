package server_test

import (
	"context"
	"errors"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/access"
	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/fleet/kube"
	"github.com/stoker-llm/stoker/internal/prompt/builtin"
	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/sim/mock"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// With the interval quick, a model is idle after 0.3 s. With leisurely, a cordon lasts 6 s. With frozen, only news changes the advice.
const quick, leisurely, frozen = 5 * time.Millisecond, 64 * time.Millisecond, time.Hour

func scalesEvery(interval time.Duration) func(*server.Config) {
	return func(c *server.Config) { c.Scale.Interval = interval }
}

func wakes(c *server.Config) { c.WakeTimeout = time.Hour }

// scaleUp gives the routers a new worker, and waits until it is ready in each.
func scaleUp(t *testing.T, name string, config mock.Config, routers ...*rig) *mock.Server {
	t.Helper()
	engines, _ := startMocks(t, 1, config)
	for _, r := range routers {
		r.enlist(engines[0].Spec() + ",id=" + name)
		r.await(name+" to be ready", func() bool { return r.workers()[name].State == health.Ready })
	}
	return engines[0]
}

func (r *rig) enlist(text string) {
	r.t.Helper()
	spec, err := engine.ParseSpec(text)
	if err == nil {
		_, err = r.Fleet.Add(spec)
	}
	if err != nil {
		r.t.Fatal(err)
	}
}

func scaleDown(name string, routers ...*rig) {
	for _, r := range routers {
		<-r.Fleet.Worker(name).Drain()
	}
}

// keda returns the pods wanted, or the negated status of an error.
func (r *rig) keda(query string) int {
	got := r.do(http.MethodGet, r.AdminURL+"/scale/keda?"+query, nil)
	if got.status != http.StatusOK {
		return -got.status
	}
	return int(got.get("wanted").Int())
}

func (r *rig) awaitKEDA(query string, want int) {
	r.t.Helper()
	defer func() {
		if r.t.Failed() {
			r.t.Logf("wanted %d from /scale/keda?%s, and /scale gives %s", want, query, r.do(http.MethodGet, r.AdminURL+"/scale", nil).body)
		}
	}()
	r.await("the size", func() bool { return r.keda(query) == want })
}

func (r *rig) awaitHeld(n int) {
	r.t.Helper()
	r.await("requests to be held", func() bool { return r.Fleet.Catalog.Held() == n })
}

func (r *rig) listedModels() string {
	return r.do(http.MethodGet, r.URL+"/v1/models", nil).get("data.#.id").Raw
}

// ask sends a chat for a model in the background.
func (r *rig) ask(model string) <-chan reply {
	answer := make(chan reply, 1)
	go func() { answer <- r.post(chatPath, with(chat("Hello"), "model", model)) }()
	return answer
}

func (r *rig) wantStatus(what string, got reply, status int, text string) {
	r.t.Helper()
	if got.status != status || !strings.Contains(got.body, text) {
		r.t.Errorf("%s got %d %.300s, want %d and %q", what, got.status, got.body, status, text)
	}
}

// awaitIdleTime returns when another model, which it adds, has been idle for long enough to want no workers.
func (r *rig) awaitIdleTime(model string) {
	r.t.Helper()
	scaleUp(r.t, model, mock.Config{Model: model}, r)
	r.awaitKEDA("model="+model, 0)
}

func TestAModelGoesToZeroAndWakes(t *testing.T) {
	t.Parallel()
	r, config := start(t, nil, wakes, scalesEvery(quick)), mock.Config{Adapters: []string{"tuned"}}
	scaleUp(t, "first", config, r)
	r.ok(chatPath, chat("Hello"))
	r.awaitKEDA("", 0)
	scaleDown("first", r)

	r.wantStatus("/health", r.do(http.MethodGet, r.URL+"/health", nil), 200, "")
	if got := r.listedModels(); got != `["stoker-mock","tuned"]` {
		t.Errorf("the models are %s", got)
	}
	r.wantStatus("a mistyped name", <-r.ask("stoker-mokc"), 404, "does not exist")
	r.wantStatus("bad JSON", r.post(chatPath, "{"), 400, "")
	r.wantStatus("/explain", r.do(http.MethodPost, r.AdminURL+"/explain", chat("Hello")), 503, "")
	if calls := r.Fleet.Catalog.Calls(time.Now()); len(calls) > 1 || r.keda("") != 0 || r.metric("stoker_workers_wanted") != 0 {
		t.Errorf("something has woken the model: %v", calls)
	}

	var answers []<-chan reply
	for i := range 24 {
		answers = append(answers, r.ask([]string{builtin.Model, "tuned", ""}[i%3]))
	}
	r.awaitHeld(len(answers))
	r.awaitKEDA("model=tuned", 1)
	if held, wanted := r.metric("stoker_wake_held_requests"), r.metric("stoker_workers_wanted", `model="stoker-mock"`, `role=""`); held != 24 || wanted != 1 {
		t.Errorf("the metrics give %v held and %v wanted", held, wanted)
	}
	scaleUp(t, "second", config, r)
	for _, answer := range answers {
		r.wantStatus("a held request", <-answer, 200, "choices")
	}
	r.awaitKEDA("", 0)
}

func TestTheSizingRuleHearsOfASleep(t *testing.T) {
	t.Parallel()
	s := &script{}
	s.advise(1, 1, "")
	r := start(t, nil, wakes, s.use)
	scaleUp(t, "first", mock.Config{}, r)
	s.await(t, "the rule to hear of the sleep", func() bool { return s.supply.Slept })
	r.await("the rule to hear no more of it", func() (awake bool) {
		r.ok(chatPath, chat("Hello"))
		s.edit(func() { awake = !s.supply.Slept })
		return awake
	})
}

func TestAModelWithRequestsNeverWantsZero(t *testing.T) {
	t.Parallel()
	r := start(t, nil, wakes, scalesEvery(quick), func(c *server.Config) { c.Fleet.Patience = time.Hour })
	scaleUp(t, "gone", mock.Config{Model: "held"}, r)
	r.awaitKEDA("model=held", 0)
	scaleDown("gone", r)
	busy := scaleUp(t, "busy", mock.Config{Model: "running"}, r)
	busy.PauseRank(0)
	held, running := r.ask("held"), r.ask("running")
	r.awaitHeld(1)
	r.await("the request to run", func() bool { return r.inFlight() == 1 })

	r.awaitIdleTime("clock")
	if a, b := r.keda("model=held"), r.keda("model=running"); a != 1 || b != 1 {
		t.Errorf("%d are wanted for a held request, and %d for a running one", a, b)
	}
	busy.Resume()
	scaleUp(t, "back", mock.Config{Model: "held"}, r)
	r.wantStatus("the held request", <-held, 200, "")
	r.wantStatus("the running request", <-running, 200, "")
}

func TestARouterThatKnowsNoModelWakesTheFleetAtOnce(t *testing.T) {
	t.Parallel()
	key, err := access.ParseKey("key-of-the-client")
	if err != nil {
		t.Fatal(err)
	}
	r := start(t, nil, wakes, scalesEvery(frozen), func(c *server.Config) { c.Proxy.Keyring = access.NewKeyring([]access.Key{key}, "") })
	r.wantStatus("/health", r.do(http.MethodGet, r.URL+"/health", nil), 200, "")
	r.wantStatus("a request with no key", <-r.ask(builtin.Model), 401, "")
	if calls := r.Fleet.Catalog.Calls(time.Now()); len(calls) > 0 || r.keda("") != -503 || r.keda("model=m") != -404 {
		t.Errorf("before any request, the calls are %v and KEDA gets %d", calls, r.keda(""))
	}

	// The client leaves, which frees its place and leaves its call.
	ctx, leave := context.WithCancel(t.Context())
	left := make(chan error)
	go func() {
		_, err := r.open(ctx, http.MethodPost, r.URL+chatPath, chat("Hello"), "Authorization", "Bearer key-of-the-client") //nolint:bodyclose // There is none.
		left <- err
	}()
	r.awaitHeld(1)
	leave()
	if err := <-left; !errors.Is(err, context.Canceled) {
		t.Fatal(err)
	}
	r.awaitHeld(0)
	for _, query := range []string{"", "model=stoker-mock", "model=stoker-mock&role=prefill", "role=decode"} {
		r.awaitKEDA(query, 1)
	}
	r.await("the hang-up to be counted", func() bool { return r.metric("stoker_requests_total", `"499"`) == 1 })
}

func TestAnAutoscalersQuestionMakesAModelKnown(t *testing.T) {
	t.Parallel()
	r := start(t, nil, wakes, scalesEvery(frozen))
	scaleUp(t, "awake", mock.Config{}, r)
	r.wantStatus("a name that nobody has asked about", <-r.ask("asleep"), 404, "")
	if a, b := r.keda("model=asleep"), r.keda("model=other"); a != -404 || b != -404 {
		t.Errorf("unknown models read as %d and %d", a, b)
	}
	// The question takes effect a moment after its answer.
	var answer <-chan reply
	r.await("the request to be held", func() bool {
		answer = r.ask("asleep")
		r.await("an outcome", func() bool { return len(answer)+r.Fleet.Catalog.Held() > 0 })
		return len(answer) == 0
	})
	r.awaitKEDA("model=asleep", 1)
	if got, models := r.keda("model=other"), r.listedModels(); got != -404 || models != `["stoker-mock"]` {
		t.Errorf("another model reads as %d, and the models are %s", got, models)
	}
	scaleUp(t, "woken", mock.Config{Model: "asleep"}, r)
	r.wantStatus("the held request", <-answer, 200, "")
}

func TestHeldRequestsAreBounded(t *testing.T) {
	t.Parallel()
	late := start(t, nil, func(c *server.Config) { c.WakeTimeout = 20 * time.Millisecond })
	got := <-late.ask("m")
	late.wantStatus("a request that timed out", got, 503, "was not ready within 20ms (--wake-timeout)")
	if got.header.Get("Retry-After") == "" {
		t.Error("there is no Retry-After")
	}
	late.awaitKEDA("", 1)

	r := start(t, nil, wakes, func(c *server.Config) { c.Route.MaxQueue, c.Proxy.MaxBody, c.Proxy.MaxBodyMemory = 2, 4<<10, 8<<10 })
	first := r.ask(builtin.Model)
	r.awaitHeld(1)
	r.wantStatus("a request over the bytes", r.post(chatPath, chat(strings.Repeat("a", 2<<10))), 503, "no more requests can be held")
	second := r.ask(builtin.Model)
	r.awaitHeld(2)
	r.wantStatus("a request over the number", <-r.ask(builtin.Model), 503, "no more requests can be held")
	scaleUp(t, "w", mock.Config{}, r)
	r.wantStatus("the first", <-first, 200, "")
	r.wantStatus("the second", <-second, 200, "")
}

func TestAShutdownEndsHeldRequests(t *testing.T) {
	t.Parallel()
	r := start(t, nil, wakes)
	answer := r.ask("m")
	r.awaitHeld(1)
	over, cancel := context.WithCancel(t.Context())
	cancel()
	r.Shutdown(over)
	r.wantStatus("the held request", <-answer, 503, "shutting_down")
}

func TestEveryRoleWakes(t *testing.T) {
	t.Parallel()
	r := start(t, nil, wakes, scalesEvery(quick))
	prefill, decode := mock.Config{Engine: mock.SGLang, Role: gauge.Prefill}, mock.Config{Engine: mock.SGLang, Role: gauge.Decode}
	scaleUp(t, "p", prefill, r)
	scaleUp(t, "d", decode, r)
	r.awaitKEDA("role=decode", 0)
	scaleDown("p", r)
	scaleDown("d", r)
	if got := r.keda("model=stoker-mock"); got != -400 {
		t.Errorf("a model with two roles reads as %d", got)
	}
	answer := r.ask(builtin.Model)
	r.awaitKEDA("role=prefill", 1)
	r.awaitKEDA("role=decode", 1)
	scaleUp(t, "p2", prefill, r)
	r.awaitHeld(1) // It cannot serve alone.
	scaleUp(t, "d2", decode, r)
	r.wantStatus("the held request", <-answer, 200, "")
}

func TestAWorkerThatStaysListedWakesToo(t *testing.T) {
	t.Parallel()
	r := start(t, nil, wakes, scalesEvery(quick))
	worker := scaleUp(t, "w", mock.Config{}, r)
	r.awaitKEDA("", 0)
	worker.Close()
	r.await("it to be down", func() bool { return !r.Fleet.Catalog.Workers()[0].Usable })
	answer := r.ask(builtin.Model)
	r.awaitKEDA("", 1)
	again, err := worker.Restart()
	if err != nil {
		t.Fatal(err)
	}
	defer again.Close()
	r.wantStatus("the held request", <-answer, 200, "")
}

func TestWithoutWakingACrashedFleetIsStillWanted(t *testing.T) {
	t.Parallel()
	r := start(t, nil, scalesEvery(frozen))
	if got := r.keda(""); got != -503 {
		t.Errorf("a router with no worker reads as %d", got)
	}
	scaleUp(t, "a", mock.Config{}, r)
	scaleUp(t, "b", mock.Config{}, r)
	r.awaitKEDA("", 2)
	scaleDown("a", r)
	scaleDown("b", r)
	r.await("the reason", func() bool { return strings.Contains(r.size().Why, "no worker serves now") })
	if size := r.size(); size.Workers != 0 || size.Wanted != 2 || r.listedModels() != "[]" {
		t.Errorf("the size is %+v, and the models are %s", size, r.listedModels())
	}
	r.wantStatus("/health", r.do(http.MethodGet, r.URL+"/health", nil), 503, "")
	r.wantStatus("a request", <-r.ask(builtin.Model), 503, "expected back")
}

func TestAWakeUpOutlastsItsClientWhileThePodStarts(t *testing.T) {
	t.Parallel()
	var s script
	r := start(t, nil, s.use, func(c *server.Config) { c.WakeTimeout = time.Millisecond })
	s.setPods(kube.Pod{Name: "a", Workload: "engines", Workers: []string{"a"}})
	scaleUp(t, "a", mock.Config{}, r)
	r.awaitKEDA("", 0)
	s.setPods()
	scaleDown("a", r)
	r.wantStatus("the request", <-r.ask(builtin.Model), 503, "--wake-timeout")

	// Its creation lies ahead, so that it is never given up on.
	pod := kube.Pod{Name: "b", Workload: "engines", Created: time.Now().Add(time.Hour), Stuck: "no node has a GPU"}
	s.setPods(pod)
	s.pass(t, 70)
	if size := r.size(); size.Wanted != 1 || size.Starting != 0 || !strings.Contains(size.Why, pod.Stuck) {
		t.Errorf("after the idle time, the size is %+v", size)
	}
	pod.Created = time.Now().Add(-time.Hour)
	s.setPods(pod)
	r.awaitKEDA("", 0)
}

func TestARouterThatCouldNotSeeAWokenWorkerIsNotReady(t *testing.T) {
	t.Parallel()
	c, address := startCluster(t), "127.0.0.1:"+testenv.Port(t)
	c.refuse(http.StatusForbidden, "list pods")
	unlisted, alone := start(t, nil, wakes, c.following(kube.Config{})), start(t, nil, wakes, joins("nats://"+address))
	unlisted.awaitPodFinding(kube.Forbidden, "pods")
	healthOf := func(r *rig) reply { return r.do(http.MethodGet, r.URL+"/health", nil) }
	unlisted.wantStatus("with no list of pods, /health", healthOf(unlisted), 503, "")
	alone.wantStatus("with no bus, /health", healthOf(alone), 503, "")

	c.refuse(0, "list pods")
	host := start(t, nil, func(c *server.Config) { c.Bus.Listen = address })
	for _, r := range []*rig{unlisted, alone} {
		r.await("the router to be ready", func() bool { return healthOf(r).status == 200 })
	}
	c.refuse(http.StatusServiceUnavailable, "list pods", "watch pods")
	host.Close()
	unlisted.awaitPodFinding(kube.Unreachable, "last list")
	alone.await("the bus to be missed", func() bool { return !alone.Bus.Connected() })
	for _, r := range []*rig{unlisted, alone} {
		r.wantStatus("in a later outage, /health", healthOf(r), 200, "")
	}
}
