package server_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/prompt/builtin"
	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

// bodies makes each API's request for a conversation.
var bodies = map[string]func(texts ...string) object{
	chatPath:       chat,
	"/v1/messages": chat,
	"/v1/completions": func(texts ...string) object {
		return object{"model": builtin.Model, "max_tokens": 4, "prompt": strings.Join(texts, "")}
	},
	"/v1/responses": func(texts ...string) object {
		return object{"model": builtin.Model, "max_output_tokens": 4, "input": turns(texts...)}
	},
}

func TestFaultTokenizerPathMissing(t *testing.T) {
	for name, config := range map[string]mock.Config{"events": {}, "predicted": {NoEvents: true}} {
		t.Run(name, func(t *testing.T) {
			_, urls := startMocks(t, 4, config)
			r := start(t, urls)
			r.examined(len(urls)) // An exam changes how prompts are hashed.
			seed := 0
			for path, body := range bodies {
				for _, url := range urls {
					seed++
					r.ok(path, with(body(words(seed, 2000)), "stream", seed%2 == 0), "X-Stoker-Worker", id(url))
					second := r.ok(path, body(words(seed, 2000), " fine", " and then"))
					if second.worker() != id(url) || second.predicted() < 1984 {
						t.Errorf("%s: turn 2 went to %s with %d tokens predicted; turn 1 was on %s", path, second.worker(), second.predicted(), id(url))
					}
				}
			}
			if got := r.workers()[id(urls[0])]; got.Index != name || got.IndexedBlocks == 0 {
				t.Errorf("worker = %+v, want blocks in a %s index", got, name)
			}
		})
	}
}

func TestAPlainServerIsRoutedByItsText(t *testing.T) {
	var urls []string
	for range 3 {
		urls = append(urls, startStub(t, func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "{}") }).URL)
	}
	r := start(t, urls)
	for seed, url := range urls {
		r.ok(chatPath, with(chat(words(seed, 2000)), "model", "m"), "X-Stoker-Worker", id(url))
	}
	for seed, url := range slices.Backward(urls) {
		if got := r.ok(chatPath, with(chat(words(seed, 2000), "fine", "and then"), "model", "m")).worker(); got != id(url) {
			t.Errorf("turn 2 went to %s, turn 1 to %s", got, id(url))
		}
	}
	if got := r.metric("stoker_prompts_total", `method="bytes"`); got != 6 {
		t.Errorf("%v prompts counted as hashed by bytes, want 6", got)
	}
}

// Each mock has its own hash seed, and these differ in block size too.
func TestFaultHashMismatch(t *testing.T) {
	_, small := startMocks(t, 2, mock.Config{BlockSize: 16})
	_, large := startMocks(t, 1, mock.Config{BlockSize: 528})
	r := start(t, append(small, large...))
	for _, url := range append(small, large...) {
		r.store(chat(words(1, 2000)), id(url))
		next := chat(words(1, 2000), words(2, 600), " and then")
		confirmed := r.cached(next, id(url)).Device
		got := r.ok(chatPath, next, "X-Stoker-Worker", id(url)).get("usage.prompt_tokens_details.cached_tokens").Int()
		if confirmed == 0 || int(got) != confirmed {
			t.Errorf("%s: confirmed %d tokens, and the engine had %d", url, confirmed, got)
		}
	}
}

func TestFaultWrongBlockSize(t *testing.T) {
	_, urls := startMocks(t, 1, mock.Config{BlockSize: 528})
	r := start(t, []string{urls[0] + ",block-size=16"})
	r.ok(chatPath, chat(words(1, 2000)))
	r.await("the events' block size", func() bool { return r.cached(chat(words(1, 2000)), id(urls[0])).Device == 3*528 })
}

func TestFaultTenancyAndAdapters(t *testing.T) {
	_, urls := startMocks(t, 1, mock.Config{Adapters: []string{"x", "y"}})
	r, worker := start(t, urls), id(urls[0])
	for _, field := range [][2]string{{"model", builtin.Model}, {"cache_salt", "a"}, {"cache_salt", "b"}, {"model", "x"}, {"model", "y"}, {"cache_salt", "x"}} {
		body := with(chat(words(1, 500)), field[0], field[1])
		if got := r.cached(body, worker); got.Device != 0 || got.Predicted != 0 {
			t.Errorf("%v shares %+v with an earlier key space", field, got)
		}
		r.store(body, worker) // Its events match only if the salt reached the engine.
	}
}

func TestFaultIndexDrift(t *testing.T) {
	_, urls := startMocks(t, 2, mock.Config{})
	r, body := start(t, urls), chat(words(1, 2000))
	r.store(body, id(urls[0]))
	r.store(body, id(urls[1]))
	r.do(http.MethodPost, urls[0]+"/reset_prefix_cache", nil)
	r.await("the clear", func() bool { got := r.cached(body, id(urls[0])); return got.Device+got.Predicted == 0 })
	if got := r.ok(chatPath, body); got.worker() != id(urls[1]) || got.predicted() < 2000 {
		t.Errorf("went to %s with %d tokens predicted, want the worker that still holds it", got.worker(), got.predicted())
	}
}

func TestFaultEngineRestart(t *testing.T) {
	for _, config := range []mock.Config{{}, {NoReplay: true}, {NoEvents: true}} {
		engines, urls := startStoppable(t, 1, config)
		r, worker, body := start(t, urls), id(urls[0]), chat(words(1, 500))
		held := func(body object) int { got := r.cached(body, worker); return max(got.Device, got.Predicted) }
		r.ok(chatPath, body)
		r.await("the prompt to be known", func() bool { return held(body) > 0 })
		again, err := engines[0].Restart()
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(again.Close)
		r.await("the old cache to be forgotten", func() bool { return r.workers()[worker].State == "ready" && held(body) == 0 })
		if !config.NoEvents {
			r.await("the subscription", func() bool { return again.Stats().Subscribers > 0 })
			r.store(chat(words(2, 500)), worker)
		}
	}
}

func TestFaultLateJoinAndLostEvents(t *testing.T) {
	engines, urls := startMocks(t, 1, mock.Config{})
	early := start(t, urls)
	early.store(chat(words(1, 500)), id(urls[0]))
	late := start(t, urls, func(c *server.Config) { c.Route.PredictedTTL = 0 })
	late.await("the replay", func() bool { return late.cached(chat(words(1, 500)), id(urls[0])).Device >= 496 })

	engines[0].DropEvents(1)
	late.ok(chatPath, chat(words(2, 500)))
	late.store(chat(words(3, 500)), id(urls[0]))
	if got := late.cached(chat(words(2, 500)), id(urls[0])); got.Device < 496 || got.Predicted != 0 {
		t.Errorf("the dropped batch gave %+v, want it replayed", got)
	}
}

func TestFaultDataParallelRanks(t *testing.T) {
	engines, urls := startMocks(t, 1, mock.Config{Ranks: 4})
	r, worker, body := start(t, urls), id(urls[0]), chat(words(1, 2000))
	r.ok(chatPath, body, "X-Stoker-Worker", worker, "X-Data-Parallel-Rank", "2")
	r.await("the store events", func() bool { return r.cached(body, worker).Device >= 2000 })
	got := r.ok(chatPath, body)
	if served := engines[0].RankStats(2).Served; served != 2 || got.get("usage.prompt_tokens_details.cached_tokens").Int() < 2000 {
		t.Errorf("rank 2 served %d of 2; the second reply was %s", served, got.body)
	}
}

func TestUnreachableEventsFallBackToPrediction(t *testing.T) {
	_, urls := startMocks(t, 1, mock.Config{})
	r := startCold(t, []string{urls[0] + ",events=ipc://" + t.TempDir() + "/absent"})
	r.await("the fallback", func() bool { w := r.workers()[id(urls[0])]; return w.State == "ready" && w.Index == "predicted" })
	r.ok(chatPath, chat(words(1, 500)))
	if got := r.cached(chat(words(1, 500)), id(urls[0])); got.Predicted < 496 || !strings.Contains(r.log.String(), "events=") {
		t.Errorf("cached = %+v, and the log must name the cure", got)
	}
}

func TestFaultHerding(t *testing.T) {
	_, urls := startMocks(t, 4, mock.Config{Speedup: 2})
	r := start(t, urls)
	const sessions = 64
	homes := make([]string, sessions)
	body := func(session int, more ...string) object {
		messages := append([]object{{"role": "system", "content": words(-1, 4000)}}, turns(append([]string{words(session, 1500)}, more...)...)...)
		return with(chat(), "messages", messages)
	}
	var first sync.WaitGroup
	for session := range sessions {
		first.Go(func() { homes[session] = r.ok(chatPath, with(body(session), "stream", true)).worker() })
	}
	first.Wait()
	counts := map[string]int{}
	for session, home := range homes {
		counts[home]++
		if got := r.ok(chatPath, body(session, " fine", " and then")).worker(); got != home {
			t.Errorf("session %d moved from %s to %s", session, home, got)
		}
	}
	for worker, n := range counts {
		if n > sessions*35/100 {
			t.Errorf("%s has %d of %d sessions", worker, n, sessions)
		}
	}
}

func TestFaultLoadAccounting(t *testing.T) {
	const requests = 200
	text := words(1, 40)
	all := map[string]object{
		"/v1/embeddings":            {"input": text},
		"/v1/rerank":                {"query": text, "documents": []string{text}},
		"/v1/score":                 {"text_1": text, "text_2": text},
		"/tokenize":                 {"prompt": text},
		"/v1/messages/count_tokens": chat(text),
	}
	for path, body := range bodies {
		// With replies of a few tokens, a pile of cached requests would cost next to nothing.
		all[path] = with(with(body(text), "max_tokens", 256), "max_output_tokens", 256)
	}
	for path, body := range all {
		t.Run(path, func(t *testing.T) {
			held := make(chan struct{})
			_, urls := startMocks(t, 4, mock.Config{OnRequest: func(req *http.Request, _ []byte) {
				if req.Header.Get("X-Hold") != "" {
					<-held
				}
			}})
			r := start(t, urls)
			var sent sync.WaitGroup
			defer sent.Wait()
			release := sync.OnceFunc(func() { close(held) })
			defer release()
			body["model"] = builtin.Model
			for range requests {
				sent.Go(func() { r.ok(path, body, "X-Hold", "1") })
			}
			r.await("all to be counted", func() bool { return r.inFlight() == requests })
			for _, w := range r.workers() {
				if w.InFlight < requests/8 {
					t.Errorf("%s has only %d of %d requests", w.ID, w.InFlight, requests)
				}
			}
			release()
			r.await("all to be released", func() bool { return r.inFlight() == 0 })
		})
	}
}

func TestFaultLoadLeakOnCancel(t *testing.T) {
	engines, urls := startMocks(t, 2, mock.Config{Speedup: 1, Coalesce: 100 * time.Millisecond})
	r := start(t, urls)
	inEngines := func() int {
		a, b := engines[0].Stats(), engines[1].Stats()
		return a.Running + a.Waiting + b.Running + b.Waiting
	}
	// wave opens 100 requests, and cancels them all once they are where they should be.
	wave := func(where string, body func(i int) object, there func() bool) {
		ctx, cancel := context.WithCancel(t.Context())
		var sent sync.WaitGroup
		defer sent.Wait()
		defer cancel()
		for i := range 100 {
			sent.Go(func() {
				if resp, err := r.open(ctx, http.MethodPost, r.URL+chatPath, with(with(body(i), "max_tokens", 5000), "ignore_eos", true)); err == nil {
					_, _ = io.Copy(io.Discard, resp.Body)
					resp.Body.Close()
				}
			})
		}
		r.await("requests to be "+where, there)
		cancel()
		r.await("every counter to return to 0 after cancelling "+where, func() bool {
			return r.inFlight()+inEngines()+r.Fleet.Router.Stats().Queued == 0
		})
	}
	for round := range 4 {
		streams := float64(100 * (round + 1))
		wave("in mid-stream", func(int) object { return with(chat("hello"), "stream", true) }, func() bool {
			return r.metric("stoker_time_to_first_token_seconds_count") == streams
		})
		wave("before headers", func(int) object { return chat("hello") }, func() bool { return inEngines() == 100 })
	}
	if aborted := engines[0].Stats().Aborted + engines[1].Stats().Aborted; aborted != 800 {
		t.Errorf("the engines saw %d aborts, want 800", aborted)
	}
	for round := range 2 {
		wave("queued", func(i int) object { return with(chat(words(100*round+i, 8000)), "stream", true) }, func() bool {
			queued := r.Fleet.Router.Stats().Queued
			return queued > 0 && queued+r.inFlight() == 100
		})
	}
	r.await("1,000 hang-ups in the metrics", func() bool { return r.metric("stoker_requests_total", `code="499"`) == 1000 })
}

func TestResponsesStayWithTheirEngine(t *testing.T) {
	_, urls := startMocks(t, 4, mock.Config{})
	policy := func(c *server.Config) { c.Route.Policy = "round-robin" }
	r := start(t, urls, policy)
	for i, stream := range []bool{false, true, false, true} {
		first := r.ok("/v1/responses", with(bodies["/v1/responses"](fmt.Sprint("hello ", i)), "stream", stream))
		_, rest, _ := strings.Cut(first.body, `"resp_`)
		suffix, _, _ := strings.Cut(rest, `"`)
		response := "resp_" + suffix
		// A new router has never seen the response, and has to find it.
		for _, via := range []*rig{r, start(t, urls, policy)} {
			if got := via.do(http.MethodGet, via.URL+"/v1/responses/"+response, nil); got.get("id").Str != response {
				t.Errorf("retrieving %s = %d %s", response, got.status, got.body)
			}
			if got := via.ok("/v1/responses", with(bodies["/v1/responses"]("more"), "previous_response_id", response)); got.worker() != first.worker() {
				t.Errorf("the follow-up went to %s, and %s holds the response", got.worker(), first.worker())
			}
		}
	}
	if got := r.do(http.MethodGet, r.URL+"/v1/responses/resp_none", nil); got.status != http.StatusNotFound {
		t.Errorf("an unknown response gave %d %s", got.status, got.body)
	}
}

func TestExplainChangesNothing(t *testing.T) {
	_, urls := startMocks(t, 3, mock.Config{})
	r := start(t, urls, func(c *server.Config) { c.Route.Policy = "round-robin" })
	for seed := range 6 {
		body := chat(words(seed, 100))
		r.do(http.MethodPost, r.AdminURL+"/explain", body)
		explained := r.do(http.MethodPost, r.AdminURL+"/explain", body)
		got := r.ok(chatPath, body)
		if explained.get("chosen").Str != got.worker() || got.predicted() != 0 || explained.get("prompt_tokens").Int() != got.get("usage.prompt_tokens").Int() {
			t.Errorf("explained %s; then %s served %s", explained.body, got.worker(), got.body)
		}
	}
}
