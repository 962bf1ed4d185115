package server_test

import (
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/observe/diagnose"
	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

func (r *rig) decisions(id string) reply {
	return r.do(http.MethodGet, r.AdminURL+"/decisions?id="+url.QueryEscape(id), nil)
}

// lookUp waits until the latest request with the id has this outcome or stage.
func (r *rig) lookUp(id, state string) (found gjson.Result) {
	r.t.Helper()
	r.await(id+" to be "+state, func() bool {
		found = r.decisions(id).get("decisions.0")
		return found.Get("outcome").Str == state || found.Get("stage").Str == state
	})
	return found
}

func TestALookUpGivesEachAttemptAndNoText(t *testing.T) {
	t.Parallel()
	f := startFaulty(t, 3)
	r := start(t, f.urls)
	quoting := func(status int) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) {
			http.Error(w, `{"error":{"message":"cannot take: xylophone"}}`, status)
		}
	}
	const name = "a+b;c=d/e"
	body := with(with(chat("xylophone"), "stream", true), "max_tokens", 40)
	f.expect(fault{0, quoting(500)}, fault{5, die})
	r.ok(chatPath, body, "X-Request-Id", name)
	got := r.lookUp(name, "served")
	if seen := got.Get("[attempts.#.outcome,attempts.#.status,attempts.#.number,retries,migrations,route]").Raw; seen != `[["error","broken","served"],[500],[1,2,3],1,1,"POST /v1/chat/completions"]` {
		t.Errorf("the request is %s", got)
	}
	r.await("the workers' counts", func() bool {
		first, second := r.workers()[got.Get("attempts.0.worker").Str], r.workers()[got.Get("attempts.1.worker").Str]
		return [...]int{first.Errors, first.Retries, first.Migrations, second.Errors, second.Retries, second.Migrations} == [...]int{1, 1, 0, 1, 0, 1}
	})

	f.expect(fault{0, quoting(400)})
	r.post(chatPath, body, "X-Request-Id", name)
	wantText(t, r.lookUp(name, "client_error").Get("problem").Str, "refused the request (status 400)")
	if both := r.decisions(name); both.get("decisions.#.status").Raw != "[400,200]" || both.get("troubled").Exists() || strings.Contains(both.body, "xylophone") {
		t.Errorf("the id's two requests are %s", both.body)
	}

	r.post(chatPath, with(chat("Hi"), "model", strings.Repeat("m", 100_000)), "X-Request-Id", "unknown")
	if got := r.lookUp("unknown", "client_error"); got.Get("error").Str != "model_not_found" || got.Get("model").Str != strings.Repeat("m", 255)+"…" {
		t.Errorf("the request for an unknown model is %.1000s", got.Raw)
	}
	for query, want := range map[string]int{"id=": 400, "id=" + strings.Repeat("x", 129): 400, "id=a;b": 400, "id=%ff%00": 200, "id=absent": 200} {
		if got := r.do(http.MethodGet, r.AdminURL+"/decisions?"+query, nil); got.status != want || want == 200 && got.get("decisions").Raw != "[]" {
			t.Errorf("%.20s gave %d %s", query, got.status, got.body)
		}
	}
}

func TestManyAttemptsKeepTheFirstAndTheLast(t *testing.T) {
	t.Parallel()
	f := startFaulty(t, 2)
	r := start(t, f.urls, func(c *server.Config) { c.Recovery.MaxRetries, c.Recovery.MaxMigrations = 20, 20 })
	f.expect(slices.Repeat([]fault{{3, die}}, dispatch.MaxTries)...)
	r.ok(chatPath, with(with(chat("Hi"), "stream", true), "max_tokens", 200), "X-Request-Id", "many")
	if got := r.lookUp("many", "served"); got.Get("attempts.#.number").Raw != "[1,2,3,4,5,6,7,9]" || got.Get("attempts.7.outcome").Str != "served" {
		t.Errorf("the request is %s", got)
	}
}

func TestARequestIsFoundExactlyOnceFromItsHoldToItsEnd(t *testing.T) {
	t.Parallel()
	r := startCold(t, nil, wakes)
	done := make(chan reply, 1)
	go func() {
		done <- r.post(chatPath, with(with(chat("Hi"), "stream", true), "max_tokens", 30), "X-Request-Id", "early")
	}()
	r.lookUp("early", "waking")
	engines, _ := startMocks(t, 1, mock.Config{Speedup: 1})
	r.enlist(engines[0].Spec())
	for outcome := "running"; outcome == "running"; {
		got := r.decisions("early")
		if outcome = got.get("decisions.0.outcome").Str; got.get("decisions.#").Int() != 1 {
			t.Fatalf("it is found as %s", got.body)
		}
	}
	if got := <-done; got.status != http.StatusOK || r.lookUp("early", "served").Get("output_tokens").Int() != 30 {
		t.Errorf("it got %d, and is found as %s", got.status, r.decisions("early").body)
	}
}

func TestDeadWorkersAndThenTheirModelAreFindings(t *testing.T) {
	bothWays(t, func(t *testing.T, agents bool) {
		engines, urls := startMocks(t, 2, mock.Config{})
		c := startDiagnosed(t, agents, urls)
		c.letPollsPass()
		for i, kind := range []string{diagnose.WorkerDown, diagnose.ModelDown} {
			if engines[i].Close(); !agents { // An agent withdraws its dead engine.
				wantText(t, c.awaitFinding(kind, id(urls[i])).Problem, "nothing listens on its port")
			}
		}
		if !agents {
			scaleDown(id(urls[0]), c.rig)
			scaleDown(id(urls[1]), c.rig)
		}
		c.await("the model to be missed", func() bool {
			found := c.findings()
			return len(found) == 1 && found[0].Kind == diagnose.ModelDown && len(found[0].Workers) == 2 && strings.Contains(found[0].Problem, "left the fleet")
		})
	})
}
