package server_test

import (
	"encoding/json"
	"net/http"
	"testing"

	"github.com/stoker-llm/stoker/internal/admin"
	"github.com/stoker-llm/stoker/internal/bus/bustest"
	"github.com/stoker-llm/stoker/internal/observe/misses"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

func (r *rig) misses() (s misses.Summary) {
	if err := json.Unmarshal([]byte(r.do(http.MethodGet, r.AdminURL+"/misses", nil).body), &s); err != nil {
		r.t.Fatal(err)
	}
	return s
}

// account returns what a request adds to the miss account.
func (r *rig) account(body object, headers ...string) misses.Account {
	r.t.Helper()
	before := r.misses().Account
	r.ok(chatPath, body, headers...)
	var now misses.Account
	r.await("the request to be counted", func() bool { now = r.misses().Account; return now != before })
	return misses.Account{
		PromptTokens: now.PromptTokens - before.PromptTokens, Hit: now.Hit - before.Hit, FirstSeen: now.FirstSeen - before.FirstSeen,
		Evicted: now.Evicted - before.Evicted, Elsewhere: now.Elsewhere - before.Elsewhere, Mispredicted: now.Mispredicted - before.Mispredicted,
	}
}

func TestEachKindOfMissIsCounted(t *testing.T) {
	t.Parallel()
	engines, urls := startMocks(t, 2, mock.Config{})
	r, a, b := start(t, urls), id(urls[0]), id(urls[1])
	body := chat(words(1, 320)) // The template adds 8 tokens.
	want := func(name, worker string, body object, want misses.Account) {
		t.Helper()
		want.PromptTokens = 328
		if r.account(body, "X-Stoker-Worker", worker) != want {
			t.Errorf("%s: want %+v more, got %+v", name, want, r.misses())
		}
	}
	holds := func(worker string, tokens int) {
		r.await("the events", func() bool { return r.cached(body, worker).Device == tokens })
	}
	reset := func(url string) { r.do(http.MethodPost, url+"/reset_prefix_cache", nil) }

	want("new", a, body, misses.Account{FirstSeen: 328})
	holds(a, 320)
	want("again", a, body, misses.Account{Hit: 320, FirstSeen: 8})
	want("streamed with no count", a, with(chat(words(1, 320)), "stream", true), misses.Account{Hit: 320, FirstSeen: 8})
	want("on another worker", b, body, misses.Account{Elsewhere: 320, FirstSeen: 8})
	holds(b, 320)
	reset(urls[0])
	reset(urls[1])
	holds(a, 0)
	holds(b, 0)
	want("after a reset", a, body, misses.Account{Evicted: 320, FirstSeen: 8})
	holds(a, 320)
	engines[0].DropEvents(1)
	reset(urls[0])
	want("after a reset whose event is lost", a, body, misses.Account{Mispredicted: 320, FirstSeen: 8})

	r.post(chatPath, with(chat("refused"), "max_tokens", -1))
	r.ok("/tokenize", body)
	s := r.misses()
	if s.PromptTokens != 6*328 || len(s.Models) != 1 || s.Models[0].Account != s.Account || len(s.Workers) != 2 ||
		s.Workers[0].PromptTokens+s.Workers[1].PromptTokens != s.PromptTokens || len(s.LargerCache) != 3 {
		t.Errorf("the summary is %+v", s)
	}
	if got := r.metric("stoker_miss_tokens_total", `cause="hit"`, `model="stoker-mock"`); got != 640 {
		t.Errorf("the metric has %v hits", got)
	}
}

func TestARetriedOrMigratedRequestIsCountedOnce(t *testing.T) {
	t.Parallel()
	faulty := startFaulty(t, 3)
	r := start(t, faulty.urls)
	for i, plan := range [][]fault{{{0, answer(http.StatusBadGateway)}}, {{20, die}}} {
		faulty.expect(plan...)
		got := r.account(with(with(chat(words(i, 320)), "stream", true), "max_tokens", 40))
		if len(faulty.seen()) != 2 || got.PromptTokens != 328 || got.Hit+got.FirstSeen+got.Evicted+got.Elsewhere+got.Mispredicted != 328 {
			t.Errorf("%d attempts added %+v", len(faulty.seen()), got)
		}
	}
}

func TestAnotherRoutersPromptCountsAsSeen(t *testing.T) {
	t.Parallel()
	_, urls := startMocks(t, 1, mock.Config{})
	routers := startReplicas(t, bustest.Start(t), 2, urls)
	seed := 0
	routers[1].await("a prompt to count as evicted", func() bool { // The first may outrun the other router's news.
		seed++
		body := chat(words(seed, 320))
		routers[0].account(body)
		routers[1].await("the store events", func() bool { return routers[1].cached(body, id(urls[0])).Device == 320 })
		routers[0].do(http.MethodPost, urls[0]+"/reset_prefix_cache", nil)
		routers[1].await("the reset", func() bool { return routers[1].cached(body, id(urls[0])).Device == 0 })
		return routers[1].account(body).Evicted == 320
	})
	if got := routers[1].misses().PromptTokens; got != int64(seed)*328 {
		t.Errorf("%d requests of its own came to %d tokens", seed, got)
	}
}

func TestAnEngineWithNoEventsIsAccountedByPrediction(t *testing.T) {
	t.Parallel()
	_, urls := startMocks(t, 1, mock.Config{NoEvents: true})
	r, body := start(t, urls), with(chat(words(1, 320)), "stream", true)
	r.await("the tokenizer's self-check", func() bool { return r.metric("stoker_tokenizer_checks_total") > 1 })
	r.account(body)
	if got := r.account(body); got != (misses.Account{PromptTokens: 328, Hit: 320, FirstSeen: 8}) {
		t.Errorf("got %+v", got)
	}
}

func TestTheHeaderCountsEveryTier(t *testing.T) {
	t.Parallel()
	_, urls := startMocks(t, 1, mock.Config{HostTokens: 1 << 16})
	r, body, worker := start(t, urls), chat(words(1, 320)), id(urls[0])
	r.store(body, worker)
	r.do(http.MethodPost, urls[0]+"/reset_prefix_cache", nil)
	r.await("the reset", func() bool { return r.cached(body, worker) == admin.CachedTokens{Host: 320} })
	if got := r.ok(chatPath, body, "X-Stoker-Worker", worker); got.predicted() != 320 {
		t.Errorf("the header has %d tokens", got.predicted())
	}
	r.await("the metric to agree", func() bool { return r.metric("stoker_tokens_total", `"predicted"`) == 320 })
}
