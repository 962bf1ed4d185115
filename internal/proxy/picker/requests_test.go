package picker_test

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/access"
	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/prompt/builtin"
	"github.com/stoker-llm/stoker/internal/proxy/picker/envoytest"
	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

func TestConversationsFindTheirCachesInEveryAPI(t *testing.T) {
	t.Parallel()
	engines, ids := startMocks(t, mock.Config{}, "", "", "")
	r := start(t, ids, func(c *server.Config) { c.Proxy.AccessLog = true })
	requests := 0
	for path, body := range map[string]func(text string) object{
		chatPath:          func(text string) object { return chat(text) },
		"/v1/messages":    func(text string) object { return chat(text) },
		"/v1/completions": func(text string) object { return object{"prompt": text, "max_tokens": 4} },
		"/v1/responses":   func(text string) object { return object{"model": builtin.Model, "input": text, "max_output_tokens": 4} },
	} {
		for _, stream := range []bool{false, true} {
			history := words(requests, 600)
			turn := func(text string) reply {
				request := with(body(text), "stream", stream)
				if stream && strings.HasSuffix(path, "completions") {
					request["stream_options"] = object{"include_usage": true}
				}
				requests++
				return r.ok(path, request)
			}
			first, second := turn(history), turn(history+words(99, 40))
			if first.worker() == "" || second.worker() != first.worker() || second.predicted() < 560 {
				t.Errorf("%s, stream %t: went to %s and then %s, with %d tokens predicted", path, stream, first.worker(), second.worker(), second.predicted())
			}
		}
	}
	r.awaitEnded(http.StatusOK, requests)
	var prompt, cached int64
	for _, e := range engines {
		prompt, cached = prompt+int64(e.Stats().PromptTokens), cached+int64(e.Stats().CachedTokens)
	}
	r.await("the access log", func() bool { return strings.Count(r.log.String(), "output_tokens=4") == requests })
	if account := r.Doctor.Total(); account.PromptTokens != prompt || account.Hit != cached || cached < int64(requests/2*560) {
		t.Errorf("the miss account is %+v, and the engines had %d of %d tokens cached", account, cached, prompt)
	}
	if got := r.metric("stoker_time_to_first_token_seconds_count"); got != float64(requests/2) {
		t.Errorf("%v first tokens were timed, want one for each stream", got)
	}
}

func TestAStoredResponseIsFoundAgain(t *testing.T) {
	t.Parallel()
	_, ids := startMocks(t, mock.Config{}, "", "", "")
	r := start(t, ids)
	for seed := range 3 {
		made := r.ok("/v1/responses", object{"model": builtin.Model, "input": words(seed, 20), "max_output_tokens": 4})
		if got := r.want(r.do(http.MethodGet, r.url+"/v1/responses/"+made.get("id").Str, nil), http.StatusOK); got.worker() != made.worker() {
			t.Errorf("made on %s, and asked of %s", made.worker(), got.worker())
		}
	}
}

func TestEnginesGetTheClientsOwnBytes(t *testing.T) {
	t.Parallel()
	seen, id := startRecorder(t)
	r := listener(t, "trusting").start([]string{id})
	elsewhere, other := startRecorder(t)
	for _, size := range []int{0, 62<<10 - 61, 5 << 20} {
		body := `{ "messages": [{"role":"user","content":"\u0048i"}], "pad":"` + strings.Repeat("x", size) + `"}`
		got := r.ok(chatPath+"?a=b", body, envoytest.Destination, other, "X-Llm-D-Prefiller-Host-Port", other, "X-Prefiller-Host-Port", other,
			engine.RankHeader, "3", "X-Stoker-Priority", "1", "Authorization", "Bearer own", "X-Mine", "kept")
		s := next(t, seen)
		if s.body != body || s.RequestURI != chatPath+"?a=b" || got.body != answer {
			t.Errorf("sent %d bytes; the engine got %d at %s, and the client %.200q", len(body), len(s.body), s.RequestURI, got.body)
		}
		for name, want := range map[string]string{
			envoytest.Destination: id, "X-Llm-D-Prefiller-Host-Port": "", "X-Prefiller-Host-Port": "", engine.RankHeader: "", "X-Stoker-Priority": "",
			"Accept-Encoding": "", "Authorization": "Bearer own", "X-Mine": "kept",
		} {
			if got := strings.Join(s.Header.Values(name), ","); got != want {
				t.Errorf("%s: %q, want %q", name, got, want)
			}
		}
		if own := got.header.Get("X-Request-Id"); own == "" || !strings.HasPrefix(s.Header.Get("X-Request-Id"), own) {
			t.Errorf("the client has the id %q, and the engine %q", own, s.Header.Get("X-Request-Id"))
		}
	}
	if len(elsewhere) > 0 {
		t.Error("a client chose its own destination")
	}
}

func TestTrailersPassBothWays(t *testing.T) {
	t.Parallel()
	_, id := startStub(t, func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		w.Header().Set("Trailer", "X-Sum")
		_, _ = io.WriteString(w, answer)
		w.Header().Set("X-Sum", r.Trailer.Get("X-Sum")+" and back")
	})
	r := start(t, []string{id})
	req, _ := http.NewRequestWithContext(t.Context(), http.MethodPost, r.url+chatPath, io.MultiReader(strings.NewReader(`{"messages":[]}`)))
	req.Trailer = http.Header{"X-Sum": {"there"}}
	resp, err := r.client.Do(req)
	if err != nil {
		t.Fatal(err)
	}
	defer resp.Body.Close()
	if body, _ := io.ReadAll(resp.Body); string(body) != answer || resp.Trailer.Get("X-Sum") != "there and back" {
		t.Errorf("got %q with %v", body, resp.Trailer)
	}
	r.awaitEnded(http.StatusOK, 1)
}

func TestOtherRoutesAndBodilessRequestsPass(t *testing.T) {
	t.Parallel()
	seen, id := startRecorder(t)
	r := listener(t, "plaintext").start([]string{id})
	r.want(r.do(http.MethodGet, r.url+"/v1/models", nil), http.StatusOK, builtin.Model)
	for range 20 {
		r.want(r.do(http.MethodGet, r.url+"/nothing", nil), http.StatusNotFound, "404 page not found")
	}
	for _, body := range []string{"", "--form\r\nno JSON", `{"model":"unknown"}`} {
		if r.ok("/v1/unheard-of", body); next(t, seen).body != body {
			t.Errorf("the engine did not get %q", body)
		}
	}
	r.awaitEnded(http.StatusOK, 4)
	if n := r.metric("stoker_requests_total", `"other"`); n != 24 || r.state(id) != health.Ready {
		t.Errorf("%v requests were counted under one route, and the worker is %s", n, r.state(id))
	}
}

func TestRefusalsAreTheFrontDoors(t *testing.T) {
	t.Parallel()
	_, ids := startMocks(t, mock.Config{}, "")
	r := start(t, ids, func(c *server.Config) { c.Proxy.MaxBody = 100 << 10 })
	r.want(r.post(chatPath, "{"), http.StatusBadRequest, "invalid_json")
	r.want(r.post(chatPath, with(chat("Hi"), "model", "absent")), http.StatusNotFound, "model_not_found")
	r.want(r.post("/v1/messages", with(chat("Hi"), "model", "absent")), http.StatusNotFound, "not_found_error")
	r.want(r.post(chatPath, chat(strings.Repeat("x", 101<<10))), http.StatusRequestEntityTooLarge, "--max-body")
	<-r.Fleet.Worker(ids[0]).Drain()
	for _, got := range []reply{r.post(chatPath, chat("Hi")), r.do(http.MethodGet, r.url+"/v1/models", nil)} {
		r.want(got, http.StatusServiceUnavailable, "no_worker")
		if got.header.Get("Retry-After") == "" || got.header.Get("X-Llm-D-Request-Dropped-Reason") != "rejected-no-endpoints" {
			t.Errorf("headers: %v", got.header)
		}
	}
}

func TestOpenRequestsAreBounded(t *testing.T) {
	t.Parallel()
	_, _, id := startFeeder(t)
	r := start(t, []string{id}, func(c *server.Config) { c.MaxConnections = 1 })
	r.begin(chat("Hi"))
	r.want(r.post(chatPath, chat("Hi")), http.StatusServiceUnavailable, "--max-connections")
}

// slotted is an engine that takes four requests at once, so that the rest wait in the router for as long as it is paused.
var slotted = mock.Config{Engine: mock.LlamaCpp, Speedup: 50}

// fill sends streams until the one worker, which is slotted and paused, is full and so many more wait.
func (r *rig) fill(waiting int, headers ...string) (replies chan reply, sent int) {
	r.t.Helper()
	replies = make(chan reply, 64)
	for ; sent < 4+waiting; sent++ {
		body := with(chat(words(1+sent, 100)), "stream", true)
		go func() { replies <- r.post(chatPath, body, headers...) }()
		r.await("the request to arrive", func() bool {
			return r.Fleet.Workers()[0].Status().InFlight == min(sent+1, 4) && r.Fleet.Router.Stats().Queued == max(sent-3, 0)
		})
	}
	return replies, sent
}

func patient(c *server.Config) { c.Fleet.Patience = time.Hour }

func TestRequestsWaitInTheQueueOrAreShed(t *testing.T) {
	t.Parallel()
	engines, ids := startMocks(t, slotted, "")
	r := listener(t, "impatient").start(ids, patient, func(c *server.Config) { c.Route.MaxQueue = 2 })
	engines[0].Pause()
	replies, sent := r.fill(2)
	got := r.want(r.post(chatPath, with(chat(words(0, 100)), "stream", true)), http.StatusTooManyRequests, "queue_full")
	if got.header.Get("Retry-After") == "" || got.header.Get("X-Llm-D-Request-Dropped-Reason") != "rejected-saturated" {
		t.Errorf("headers: %v", got.header)
	}
	time.Sleep(500 * time.Millisecond) // Beyond Envoy's message_timeout.
	engines[0].Resume()
	for range sent {
		r.want(<-replies, http.StatusOK, lastEvent)
	}
	r.awaitEnded(http.StatusOK, sent)
}

func TestTheSubsetIsHonouredInEveryForm(t *testing.T) {
	t.Parallel()
	_, ids := startMocks(t, mock.Config{}, "", "", "")
	_, port, _ := net.SplitHostPort(ids[2])
	r := start(t, []string{ids[0], ids[1], "http://localhost:" + port + ",id=" + ids[2]})
	body := chat(words(1, 600))
	r.ok(chatPath, body, "X-Stoker-Worker", ids[0]) // Its cache would draw every request.
	for hint, want := range map[string]string{
		fmt.Sprintf(`[%q]`, ids[1]):                    ids[1],
		fmt.Sprintf(`["127.0.0.9:1", %q]`, ids[2]):     ids[2],
		fmt.Sprintf(`"127.0.0.9:1, %s,,junk"`, ids[1]): ids[1],
		fmt.Sprintf(`["[::ffff:127.0.0.1]:%s"]`, port): ids[2],
	} {
		for _, got := range []reply{r.post(chatPath, body, envoytest.SubsetHeader, hint), r.do(http.MethodGet, r.url+"/v1/models", nil, envoytest.SubsetHeader, hint)} {
			if r.want(got, http.StatusOK).worker() != want {
				t.Errorf("the subset %s led to %s", hint, got.worker())
			}
		}
	}
	r.ok(chatPath, body, subset("127.0.0.1")...)
	for _, hint := range []string{`[]`, `""`, `["127.0.0.9"]`, `["127.0.0.1:1"]`, `["junk"]`} {
		r.want(r.post(chatPath, body, envoytest.SubsetHeader, hint), http.StatusServiceUnavailable, "subset")
	}
	r.want(r.post(chatPath, body, append(subset(ids[1]), "X-Stoker-Worker", ids[0])...), http.StatusServiceUnavailable, "subset")
}

func TestAWorkerThatJoinsWhileARequestWaitsIsNotInItsSubset(t *testing.T) {
	t.Parallel()
	engines, ids := startMocks(t, slotted, "", "")
	r := start(t, ids[:1], patient)
	engines[0].Pause()
	replies, sent := r.fill(2, subset(ids[0])...)
	spec, _ := engine.ParseSpec(ids[1])
	if _, err := r.Fleet.Add(spec); err != nil {
		t.Fatal(err)
	}
	r.await("the new worker", func() bool { return r.state(ids[1]) == health.Ready })
	engines[0].Resume()
	for range sent {
		if got := r.want(<-replies, http.StatusOK); got.worker() != ids[0] {
			t.Errorf("a request went to %s", got.worker())
		}
	}
	r.awaitEnded(http.StatusOK, sent)
}

func TestARequestWakesAModelFromZero(t *testing.T) {
	t.Parallel()
	_, ids := startMocks(t, mock.Config{}, "", "")
	r := start(t, ids[:1], func(c *server.Config) { c.WakeTimeout = time.Minute })
	r.await("the model to be remembered", func() bool { return r.metric("stoker_workers_wanted") == 1 })
	<-r.Fleet.Worker(ids[0]).Drain()
	if got := r.dial().status("readiness"); got != "SERVING" {
		t.Errorf("with no worker the picker is %s", got)
	}
	r.want(r.do(http.MethodGet, r.url+"/v1/models", nil), http.StatusOK, builtin.Model)
	replies := make(chan reply, 1)
	go func() { replies <- r.post(chatPath, chat("Hi")) }()
	if time.Sleep(300 * time.Millisecond); len(replies) > 0 {
		t.Fatalf("the request was not held: %v", <-replies)
	}
	spec, _ := engine.ParseSpec(ids[1])
	if _, err := r.Fleet.Add(spec); err != nil {
		t.Fatal(err)
	}
	if got := r.want(<-replies, http.StatusOK); got.worker() != ids[1] {
		t.Errorf("%q served", got.worker())
	}
}

func TestTheRankIsNamed(t *testing.T) {
	t.Parallel()
	engines, ids := startMocks(t, mock.Config{Ranks: 2}, "")
	r := start(t, ids)
	body := chat(words(1, 600))
	r.ok(chatPath, body, "X-Stoker-Worker", ids[0], engine.RankHeader, "1")
	for range 3 {
		r.ok(chatPath, body)
	}
	if served := engines[0].RankStats(1).Served; served != 4 {
		t.Errorf("the rank with the cache served %d of 4", served)
	}
}

func TestOnlyWorkersThatServeAloneGetRequests(t *testing.T) {
	t.Parallel()
	var mu sync.Mutex
	var bodies []string
	record := func(r *http.Request, body []byte) {
		if mu.Lock(); r.URL.Path == chatPath {
			bodies = append(bodies, string(body))
		}
		mu.Unlock()
	}
	_, prefiller := startMocks(t, mock.Config{Role: gauge.Prefill}, "")
	_, decoder := startMocks(t, mock.Config{Role: gauge.Decode, OnRequest: record}, "")
	r := start(t, []string{prefiller[0] + ",role=prefill", decoder[0] + ",role=decode"}, func(c *server.Config) { c.Route.Disaggregate = "always" })
	for seed := range 4 {
		if got := r.ok(chatPath, with(chat(words(seed, 600)), "kv_transfer_params", object{"do_remote_prefill": true})); got.worker() != decoder[0] {
			t.Errorf("%s served a request whole", got.worker())
		}
	}
	if mu.Lock(); len(bodies) != 4 || strings.Contains(strings.Join(bodies, ""), "kv_transfer_params") {
		t.Errorf("the decoder got %.100q", bodies)
	}
	mu.Unlock()

	_, prefiller = startMocks(t, mock.Config{Engine: mock.SGLang, Role: gauge.Prefill}, "")
	_, decoder = startMocks(t, mock.Config{Engine: mock.SGLang, Role: gauge.Decode}, "")
	_, alone := startMocks(t, mock.Config{Engine: mock.SGLang}, "")
	r = start(t, []string{prefiller[0], decoder[0], alone[0]})
	for seed := range 6 {
		if got := r.ok(chatPath, chat(words(seed, 600))); got.worker() != alone[0] {
			t.Errorf("%s served a request whole", got.worker())
		}
	}
	<-r.Fleet.Worker(alone[0]).Drain()
	r.want(r.post(chatPath, chat("Hi")), http.StatusServiceUnavailable, "only in pairs")
	r.awaitEnded(http.StatusOK, 6)
}

func TestKeysAreCheckedAndGoNoFurther(t *testing.T) {
	t.Parallel()
	seen, id := startRecorder(t)
	key, err := access.ParseKey("client-secret-key,name=ann,rpm=2")
	if err != nil {
		t.Fatal(err)
	}
	r := start(t, []string{id + ",api-key=engine-secret"}, func(c *server.Config) {
		c.Proxy.Keyring, c.Proxy.SaltPerKey = access.NewKeyring([]access.Key{key}, ""), true
	})
	r.want(r.post(chatPath, chat("Hi")), http.StatusUnauthorized, "invalid_api_key")
	r.want(r.do(http.MethodGet, r.url+"/v1/models", nil), http.StatusUnauthorized)
	for range 2 {
		r.ok(chatPath, chat("Hi"), "Authorization", "Bearer client-secret-key")
		if s := next(t, seen); s.Header.Get("Authorization") != "" || !strings.Contains(s.body, `"cache_salt"`) || !strings.HasSuffix(s.body, "}") {
			t.Errorf("the engine got %v %s", s.Header, s.body)
		}
	}
	r.want(r.post(chatPath, chat("Hi"), "Authorization", "Bearer client-secret-key"), http.StatusTooManyRequests, "rate_limit_exceeded")
}

func TestTheFairnessHeaderNamesATenant(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"x-llm-d-inference-fairness-id", "x-gateway-inference-fairness-id"} {
		var mu sync.Mutex
		var order []string
		config := slotted
		config.OnRequest = func(r *http.Request, _ []byte) {
			if mu.Lock(); r.URL.Path == chatPath {
				order = append(order, r.Header.Get(name))
			}
			mu.Unlock()
		}
		engines, ids := startMocks(t, config, "")
		r := start(t, ids, patient)
		engines[0].Pause()
		replies, sent := r.fill(16, name, "flood")
		go func() { replies <- r.post(chatPath, with(chat(words(0, 110)), "stream", true), name, "quiet") }()
		r.await("the other tenant's request", func() bool { return r.Fleet.Router.Stats().Queued == 17 })
		engines[0].Resume()
		for range sent + 1 {
			r.want(<-replies, http.StatusOK)
		}
		if mu.Lock(); strings.Contains(strings.Join(order[len(order)-3:], " "), "quiet") {
			t.Errorf("with %s the order was %v", name, order)
		}
		mu.Unlock()
	}
}

func TestARequestIsFoundByItsIDWhileTheGatewayCarriesIt(t *testing.T) {
	t.Parallel()
	_, ids := startMocks(t, mock.Config{Speedup: 1}, "")
	r := start(t, ids)
	_, hangUp := r.begin(with(chat("Hi"), "max_tokens", 100_000), "X-Request-Id", "carried")
	found := func(want string) func() bool {
		return func() bool {
			return r.do(http.MethodGet, r.AdminURL+"/decisions?id=carried", nil).get("decisions.0.[status,stage,attempts.0.worker]").Raw == want
		}
	}
	r.await("the stream", found(`[0,"streaming","`+ids[0]+`"]`))
	hangUp()
	r.await("its end", found(`[499,"`+ids[0]+`"]`))
}

func TestEnginesOwnRoutesAndRefusalsAreAsAtTheFrontDoor(t *testing.T) {
	t.Parallel()
	_, ids := startMocks(t, mock.Config{Engine: mock.SGLang}, "", "")
	r := start(t, ids)
	history := words(1, 600)
	first := r.ok("/generate", object{"text": history, "sampling_params": object{"max_new_tokens": 2}})
	second := r.want(r.post("/generate", object{"text": history + " more", "stream": true, "sampling_params": object{"max_new_tokens": 2}}), http.StatusOK, "[DONE]")
	if second.worker() != first.worker() || second.predicted() < 560 {
		t.Errorf("went to %s and then %s, with %d tokens predicted", first.worker(), second.worker(), second.predicted())
	}
	const form = "--x\r\nContent-Disposition: form-data; name=file; filename=a\r\n\r\nRIFF\r\n--x--\r\n"
	r.want(r.post("/v1/audio/transcriptions", form, "Content-Type", "multipart/form-data; boundary=x"), http.StatusOK, "seconds")
	r.awaitEnded(http.StatusOK, 3)
	r.want(r.post(chatPath, "\x1f\x8b", "Content-Encoding", "gzip"), http.StatusUnsupportedMediaType, "gzip")
}
