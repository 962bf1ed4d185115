package server_test

import (
	"net/http"
	"regexp"
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/sim/mock"
)

func TestDashboardFilesAreServedUnderAStrictPolicy(t *testing.T) {
	r := startCold(t, nil)
	page := r.do(http.MethodGet, r.AdminURL+"/", nil)
	if policy := page.header.Get("Content-Security-Policy"); !strings.Contains(policy, "default-src 'none'") || strings.Contains(policy, "unsafe") {
		t.Errorf("the policy is %q", policy)
	}
	links := regexp.MustCompile(`(?:src|href)="([^"]+)"`).FindAllStringSubmatch(page.body, -1)
	if len(links) == 0 {
		t.Fatalf("the page is %q", page.body)
	}
	for _, link := range links {
		if got := r.do(http.MethodGet, r.AdminURL+"/"+link[1], nil); got.status != http.StatusOK || got.header.Get("Content-Type") == "" {
			t.Errorf("%s gave %d, of type %q", link[1], got.status, got.header.Get("Content-Type"))
		}
	}
	for path, want := range map[string]int{"/assets/absent.js": 404, "/assets/": 404, "/assets/..%2findex.html": 404, "/activity?window=week": 400} {
		if got := r.do(http.MethodGet, r.AdminURL+path, nil); got.status != want || got.get("error.message").Str == "" {
			t.Errorf("%s gave %d %.100s, want %d", path, got.status, got.body, want)
		}
	}
}

func TestActivityAndDecisionsFollowTraffic(t *testing.T) {
	_, urls := startMocks(t, 2, mock.Config{})
	r := start(t, urls)
	body := chat(words(1, 500))
	r.store(body, id(urls[1]))
	r.ok(chatPath, with(body, "stream", true))

	var activity reply
	r.await("both requests in the history", func() bool {
		activity = r.do(http.MethodGet, r.AdminURL+"/activity", nil)
		return activity.get("total.served").Int() == 2 && activity.get("total.tokens.hit").Int() > 0
	})
	account := r.do(http.MethodGet, r.AdminURL+"/misses", nil)
	for field, tokens := range activity.get("total.tokens").Map() {
		if want := account.get(field); !want.Exists() || tokens.Int() != want.Int() {
			t.Errorf("the history has %v %s, and /misses %v", tokens, field, want)
		}
	}
	if activity.get("total.ttft_ms.p50").Num <= 0 {
		t.Errorf("the streamed reply has no time to first token: %s", activity.get("total"))
	}
	decisions := r.do(http.MethodGet, r.AdminURL+"/decisions", nil)
	held, pinned := decisions.get(`decisions.#(why%"It held 9?% of the prompt; the next best held none.*")`), decisions.get(`decisions.#(why%"Pinned*")`)
	if held.Get("worker").Str != id(urls[1]) || held.Get("predicted_tokens").Int() < 496 || pinned.Get("cached_tokens").Raw != "0" {
		t.Errorf("the decisions are %s", decisions.body)
	}
}
