package server_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/bus/bustest"
	"github.com/stoker-llm/stoker/internal/fleet/catalog"
	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

func TestAModelStillExistsWhileItsOnlyEngineRestarts(t *testing.T) {
	_, others := startMocks(t, 1, mock.Config{})
	engines, urls := startStoppable(t, 1, mock.Config{Model: "rare"})
	b := bustest.Start(t)
	startAgent(t, b.URL, urls[0])
	r := start(t, others, joining(b.URL))
	r.awaitState(id(urls[0]), health.Ready)
	engines[0].Close()
	r.awaitState(id(urls[0]), "")
	for model, want := range map[string]int{"rare": 503, "never": 404} {
		if got := r.post(chatPath, with(chat("hello"), "model", model)); got.status != want {
			t.Errorf("%s: got %d %s, want %d", model, got.status, got.body, want)
		}
	}
}

func TestAnEngineThatIsListedAndHasAnAgentIsUsedOnce(t *testing.T) {
	_, urls := startMocks(t, 1, mock.Config{})
	b := bustest.Start(t)
	r := start(t, urls, joining(b.URL))
	startAgent(t, b.URL, urls[0])
	r.await("the advice", func() bool { return strings.Contains(r.log.String(), "to use the agent, remove that worker") })
	<-r.Fleet.Worker(id(urls[0])).Drain()
	r.await("the agent's worker", func() bool { return r.Roster.Stats().Workers == 1 })
	r.awaitState(id(urls[0]), health.Ready)
}

// wantModel checks the status of a request for a model, and the cause that its error names.
func (r *rig) wantModel(model string, status int, cause string) {
	r.t.Helper()
	for _, got := range []reply{r.post(chatPath, with(chat("hello"), "model", model)), r.do(http.MethodGet, r.URL+"/v1/models/"+model, nil)} {
		if got.status != status || !strings.Contains(got.body, cause) || (status == 503) != (got.header.Get("Retry-After") != "") {
			r.t.Errorf("%s: got %d %s, want %d and %q", model, got.status, got.body, status, cause)
		}
	}
}

func TestAModelThatIsStartingOrReplacedIsNotUnknown(t *testing.T) {
	t.Parallel()
	_, others := startMocks(t, 1, mock.Config{})
	_, urls := startMocks(t, 1, mock.Config{Model: "rare"})
	first, second := startGate(t, urls[0]), startGate(t, urls[0])
	first.loading.Store(true)
	second.loading.Store(true)
	r, list := startListed(t, others[0], first.url)
	r.awaitState(id(others[0]), health.Ready)
	r.wantModel("rare", 503, id(first.url)+`\" has not yet said what it serves`)
	if err := r.Fleet.Catalog.Missing(time.Now().Add(catalog.MaxAbsence+time.Second), "typo"); !errors.Is(err, route.ErrUnknownModel) {
		t.Errorf("beside a worker that is long dead: %v", err)
	}
	first.loading.Store(false)
	r.awaitState(id(first.url), health.Ready)
	r.wantModel("typo", 404, "does not exist")

	list(others[0])
	r.awaitState(id(first.url), "")
	r.wantModel("rare", 503, "expected back")
	r.wantModel("typo", 404, "does not exist")
	list(others[0], second.url)
	r.awaitState(id(second.url), health.Starting)
	r.wantModel("rare", 503, "expected back")
	second.loading.Store(false)
	r.awaitState(id(second.url), health.Ready)
	r.wantModel("rare", 200, "")
}

func TestAModelWhoseAgentWaitsForItsEngineIsNotUnknown(t *testing.T) {
	t.Parallel()
	_, others := startMocks(t, 1, mock.Config{})
	_, urls := startMocks(t, 1, mock.Config{Model: "rare"})
	g, b := startGate(t, urls[0]), bustest.Start(t)
	g.loading.Store(true)
	startAgent(t, b.URL, g.url)
	r := start(t, others, joining(b.URL))
	r.wantModel("rare", 503, "an agent's engine has not yet said")
	g.loading.Store(false)
	r.awaitState(id(g.url), health.Ready)
	r.wantModel("typo", 404, "does not exist")
	start(t, others, joining(b.URL)).wantModel("rare", 200, "") // It need not have heard the agent yet.
}

// startAdapters starts an engine of the model "m" with the adapters that set gives it. While it has none at all, not even an empty list, it is down.
func startAdapters(t *testing.T, first ...string) (url string, set func([]string)) {
	var adapters atomic.Value
	adapters.Store(first)
	engine := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		loaded := adapters.Load().([]string)
		if loaded == nil {
			w.WriteHeader(http.StatusServiceUnavailable)
			return
		}
		models := []object{{"id": "m"}}
		for _, name := range loaded {
			models = append(models, object{"id": name, "parent": "m"})
		}
		_ = json.NewEncoder(w).Encode(object{"data": models})
	}))
	t.Cleanup(engine.Close)
	return engine.URL, func(loaded []string) { adapters.Store(loaded) }
}

func TestAnAdapterIsExpectedAfterARestartAndUnknownOnceUnloaded(t *testing.T) {
	for _, agents := range []bool{false, true} {
		t.Run(fmt.Sprint("agents=", agents), func(t *testing.T) {
			t.Parallel()
			url, set := startAdapters(t, "sql")
			var r *rig
			if agents {
				b := bustest.Start(t)
				startAgent(t, b.URL, url)
				r = startCold(t, nil, joining(b.URL))
			} else {
				r = startCold(t, []string{url})
			}
			lists := func(n int) func() bool { return func() bool { return len(r.workers()[id(url)].Models) == n } }
			r.awaitState(id(url), health.Ready)
			set(nil)
			r.awaitState(id(url), health.Down)
			set([]string{})
			r.await("the restart", lists(1))
			r.wantModel("sql", 503, "expected back")
			set([]string{"sql"})
			r.await("the adapter", lists(2))
			r.awaitState(id(url), health.Ready)
			set([]string{})
			r.await("the unloading", lists(1))
			r.wantModel("sql", 404, "does not exist")
		})
	}
}
