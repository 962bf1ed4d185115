package server_test

import (
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus/testutil/promlint"

	"github.com/stoker-llm/stoker/internal/prompt/builtin"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

func TestAWorkerMayComeUpLate(t *testing.T) {
	engines, urls := startStoppable(t, 1, mock.Config{})
	engines[0].Close()
	r := startCold(t, urls)
	health := func() int { return r.do(http.MethodGet, r.URL+"/health", nil).status }
	if got := r.post(chatPath, chat("hello")); got.status != 503 || health() != 503 || r.do(http.MethodGet, r.URL+"/live", nil).status != 200 {
		t.Errorf("with no worker up: chat %d, health %d", got.status, health())
	}
	r.await("the cause", func() bool { return strings.Contains(r.workers()[id(urls[0])].Problem, "refused") })
	again, err := engines[0].Restart()
	if err != nil {
		t.Fatal(err)
	}
	defer again.Close()
	r.await("readiness", func() bool { return health() == 200 })
	r.store(chat(words(1, 100)), id(urls[0]))
}

func TestADeadWorkerCostsNoRequest(t *testing.T) {
	engines, urls := startStoppable(t, 2, mock.Config{})
	r, body := start(t, urls), chat(words(1, 2000))
	r.store(body, id(urls[0]))
	engines[0].Close()
	if got := r.ok(chatPath, body).worker(); got != id(urls[1]) {
		t.Errorf("served by %q", got)
	}
	if got := r.post(chatPath, body, "X-Stoker-Worker", id(urls[0])); got.status != 503 {
		t.Errorf("a pin to the dead worker gave %d %s", got.status, got.body)
	}
	if got := r.workers()[id(urls[0])]; got.State != "down" || got.InFlight != 0 {
		t.Errorf("dead worker = %+v", got)
	}
}

func TestModelsAndAdapters(t *testing.T) {
	_, a := startMocks(t, 2, mock.Config{Model: "org/a"})
	_, b := startMocks(t, 1, mock.Config{Model: "b"})
	r := start(t, append(a, b...))
	for range 4 {
		if got := r.ok(chatPath, with(chat("hello"), "model", "b")).worker(); got != id(b[0]) {
			t.Errorf("model b went to %s", got)
		}
	}
	if got := r.post(chatPath, with(chat("hello"), "model", "b"), "X-Stoker-Worker", id(a[0])); got.status != 400 {
		t.Errorf("a pin to another model's worker gave %d", got.status)
	}
	if got := r.post(chatPath, with(chat("hello"), "model", 5)); got.get("error.code").Str != "model_required" {
		t.Errorf("a request with no model gave %d %s", got.status, got.body)
	}
	listed := func() (names []string) {
		for _, name := range r.do(http.MethodGet, r.URL+"/v1/models", nil).get("data.#.id").Array() {
			names = append(names, name.Str)
		}
		slices.Sort(names)
		return names
	}
	r.do(http.MethodPost, a[1]+"/v1/load_lora_adapter", object{"lora_name": "tuned", "lora_path": "tuned"})
	r.await("the adapter", func() bool { return slices.Equal(listed(), []string{"b", "org/a", "tuned"}) })
	for seed := range 4 {
		if got := r.ok(chatPath, with(chat(words(seed, 50)), "model", "tuned")).worker(); got != id(a[1]) {
			t.Errorf("the adapter's request went to %s", got)
		}
	}
	if got := r.do(http.MethodGet, r.URL+"/v1/models/org/a", nil); got.get("id").Str != "org/a" {
		t.Errorf("one model = %s", got.body)
	}
	r.do(http.MethodPost, a[1]+"/v1/unload_lora_adapter", object{"lora_name": "tuned"})
	r.await("the adapter to go", func() bool { return slices.Equal(listed(), []string{"b", "org/a"}) })
}

func TestAShortContextIsNoCandidate(t *testing.T) {
	_, short := startMocks(t, 3, mock.Config{MaxContext: 256})
	_, long := startMocks(t, 1, mock.Config{MaxContext: 2048})
	r := start(t, append(short, long...))
	r.await("the self-check", func() bool {
		r.ok(chatPath, chat("hello"))
		return r.metric("stoker_prompts_total", `method="local"`) > 0
	})
	for seed := range 8 {
		if got := r.ok(chatPath, chat(words(seed, 1000))).worker(); got != id(long[0]) {
			t.Errorf("a long prompt went to %s", got)
		}
	}
	body := chat(words(1, 3000))
	if got, want := r.post(chatPath, body), r.do(http.MethodPost, long[0]+chatPath, body); got.status != 400 || got.body != want.body {
		t.Errorf("a prompt that fits nowhere gave %d %s, want the engine's %s", got.status, got.body, want.body)
	}
}

func TestAddAndDrain(t *testing.T) {
	engines, urls := startMocks(t, 2, mock.Config{})
	r := start(t, nil)
	add := func(spec string) reply { return r.do(http.MethodPost, r.AdminURL+"/workers", object{"spec": spec}) }
	remove := func(worker string) int { return r.do(http.MethodDelete, r.AdminURL+"/workers/"+worker, nil).status }
	if got := add(id(urls[0]) + "/v1/,id=a"); got.status != 201 || got.get("url").Str != urls[0] {
		t.Fatalf("adding = %d %s", got.status, got.body)
	}
	if got := add(urls[1] + ",id=a"); got.status != 409 || !strings.Contains(got.body, urls[0]) || !strings.Contains(got.body, urls[1]) {
		t.Errorf("a second worker with the id gave %d %s", got.status, got.body)
	}
	if got := add(urls[1] + ",evnts=off"); got.status != 400 || !strings.Contains(got.body, "evnts") {
		t.Errorf("a mistyped override gave %d %s", got.status, got.body)
	}
	if got := r.do(http.MethodPost, r.AdminURL+"/workers", object{"spec": urls[1]}, "Sec-Fetch-Site", "cross-site"); got.status != 403 {
		t.Errorf("another site's page got %d", got.status)
	}
	r.await("readiness", r.Fleet.Ready)

	engines[0].Pause()
	done := make(chan reply)
	go func() { done <- r.post(chatPath, chat(words(1, 100))) }()
	r.await("the request", func() bool { return r.inFlight() == 1 })
	if got := remove("a"); got != 202 || r.workers()["a"].State != "draining" || r.post(chatPath, chat("hello")).status != 503 {
		t.Errorf("draining gave %d, %+v", got, r.workers())
	}
	engines[0].Resume()
	if got := <-done; got.status != 200 {
		t.Errorf("the running request got %d", got.status)
	}
	r.await("the removal", func() bool { return len(r.workers()) == 0 })
	if blocks := r.metric("stoker_index_blocks"); blocks != 0 || remove("a") != 404 {
		t.Errorf("%v blocks outlived the worker", blocks)
	}
	if add(urls[1]+",id=a").status != 201 || remove("a") != 200 || len(r.workers()) != 0 {
		t.Errorf("the id was not free again, or an idle worker did not go at once: %+v", r.workers())
	}
}

func TestMetrics(t *testing.T) {
	_, urls := startMocks(t, 1, mock.Config{})
	r := start(t, urls)
	for path, body := range bodies {
		for _, stream := range []bool{false, true} {
			before := r.metric("stoker_tokens_total", `kind="reported_cached"`)
			request := with(with(body(words(1, 500)), "stream", stream), "stream_options", object{"include_usage": true})
			if !stream {
				delete(request, "stream_options")
			}
			r.ok(path, request)
			r.ok(path, request)
			r.await(path+"'s cached tokens", func() bool { return r.metric("stoker_tokens_total", `kind="reported_cached"`)-before >= 496 })
		}
	}
	r.await("prompt counts that equal the engine's", func() bool {
		return r.metric("stoker_tokens_total", `kind="prompt"`, builtin.Model) == r.metric("stoker_tokens_total", `kind="reported_prompt"`)
	})
	page := r.do(http.MethodGet, r.AdminURL+"/metrics", nil)
	if problems, err := promlint.New(strings.NewReader(page.body)).Lint(); err != nil || len(problems) > 0 {
		t.Errorf("promlint: %v %v", problems, err)
	}
}
