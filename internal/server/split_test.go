package server_test

import (
	"cmp"
	"encoding/hex"
	"encoding/json"
	"net/http"
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/bus/bustest"
	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

func TestASplitReplyIsThatOfOneEngine(t *testing.T) {
	together(t, everyFlow, func(t *testing.T, config mock.Config) {
		r := startSplit(t, config, 1, 1)
		sent := 0
		for range 2 { // The second time, the prefiller has the prompt cached.
			everyRequest(func(path string, body object) {
				got, want := r.ok(path, body, "X-Request-Id", "mine"), r.expected(path, body)
				if o := outcomeOf(got.body); o != want {
					t.Errorf("%s, stream %v: got %+v, want %+v", path, body["stream"], o, want)
				}
				if got.worker() != r.d.id || got.prefiller() != r.p.id || got.header.Get("X-Request-Id") != "mine" {
					t.Errorf("%s: the headers are %v", path, got.header)
				}
				if strings.Contains(got.body, "remote_") || strings.Contains(got.body, "bootstrap") {
					t.Errorf("%s: the reply shows the transfer: %s", path, got.body)
				}
				sent++
			})
		}
		r.settled()
		if h := r.d.Handovers(); h.Received != sent || r.metric("stoker_retries_total") != 0 {
			t.Errorf("of %d requests, the decoder has had %+v, with %v retries", sent, h, r.metric("stoker_retries_total"))
		}
		names := map[string]bool{}
		for i, p := range r.p.requests() {
			d := r.d.requests()[i]
			name := cmp.Or(p.Get("bootstrap_room").Raw, p.Get("kv_transfer_params.transfer_id").Str)
			if other := cmp.Or(d.Get("bootstrap_room").Raw, d.Get("kv_transfer_params.transfer_id").Str); name != other || names[name] {
				t.Errorf("the halves are named %q and %q, which should be alike and new", name, other)
			}
			names[name] = true
		}
	})
}

func TestTheHalvesGoToTheirReservedRanks(t *testing.T) {
	together(t, bothEngines, func(t *testing.T, config mock.Config) {
		config.Ranks, config.NoEvents = 4, true
		r := startSplit(t, config, 1, 1)
		r.examined(2)
		hits := 0
		for turn := range 16 {
			got := r.served(chatPath, with(asking(chatPath, 0, false), "messages", turns(words(turn%8, 1003))))
			hit := int(got.get("usage.prompt_tokens_details.cached_tokens").Int())
			if hits += hit; got.predicted() != hit {
				t.Errorf("the prefiller hit %d tokens, and %d were predicted", hit, got.predicted())
			}
			if p, d := r.p.last(), r.d.last(); p.header.Get(engine.RankHeader) == "" || d.header.Get(engine.RankHeader) == "" {
				t.Errorf("the halves had the headers %v and %v", p.header, d.header)
			}
		}
		if h := r.d.Handovers(); h.Received != 16 || h.Failed != 0 || hits == 0 {
			t.Errorf("the decoder has had %+v, and the prefiller %d hits", h, hits)
		}
	})
}

func TestWhatVLLMCannotSplitGoesWhole(t *testing.T) {
	t.Parallel()
	r := startSplit(t, pullFlow, 1, 1)
	first := r.ok(responsesPath, asking(responsesPath, 1, false))
	for _, body := range []object{
		with(asking(responsesPath, 2, false), "previous_response_id", first.get("id").Str),
		with(asking(responsesPath, 3, false), "request_id", "resp_mine"),
		with(asking(completionsPath, 4, false), "prompt", []string{words(4, 100), words(5, 100)}),
		with(asking(completionsPath, 6, false), "prompt_logprobs", 0),
	} {
		path := responsesPath
		if body["prompt"] != nil {
			path = completionsPath
		}
		if got := r.ok(path, body); got.prefiller() != "" {
			t.Errorf("%.200v was split", body)
		}
	}
	r.settled()
	for s, want := range map[*side]int{r.p: http.StatusNotFound, r.d: http.StatusOK} {
		if got := r.do(http.MethodGet, s.URL()+responsesPath+"/"+first.get("id").Str, nil); got.status != want || first.prefiller() == "" {
			t.Errorf("%s answers %d for the split response, want %d", s.id, got.status, want)
		}
	}
}

func TestSGLangSplitsEveryRequest(t *testing.T) {
	t.Parallel()
	r := startSplit(t, sglangFlow, 1, 1)
	r.served(completionsPath, with(asking(completionsPath, 1, false), "prompt", []string{words(1, 100), words(2, 100), words(3, 100)}))
	r.served(chatPath, asking(chatPath, 4, true), "X-Stoker-Worker", r.d.id)
	if got := r.post(chatPath, with(asking(chatPath, 5, false), "n", 2)); got.status != http.StatusBadRequest || !strings.Contains(got.body, "n > 1") {
		t.Errorf("with n of 2 the reply is %d %s, want the engine's refusal", got.status, got.body)
	}
	r.p.Fail(chatPath, http.StatusBadRequest) // The decoder would wait for it.
	if got := r.post(chatPath, asking(chatPath, 6, true)); got.status != http.StatusBadRequest {
		t.Errorf("the prefiller's refusal became %d %s", got.status, got.body)
	}
	r.settled()
	if n := r.metric("stoker_retries_total"); n != 0 {
		t.Errorf("there were %v retries", n)
	}
}

func TestSGLangsEchoHasThePromptsLogprobs(t *testing.T) {
	t.Parallel()
	p, d := startSide(t, sglangFlow, gauge.Prefill), startSide(t, sglangFlow, gauge.Decode)
	giving := func(s *side, tokens string) string {
		return startGateway(t, []string{s.URL()}, replacing(`"logprobs":null`, `"logprobs":{"tokens":`+tokens+`}`))
	}
	r := start(t, []string{giving(p, `["a","b","first"]`), giving(d, `["out"]`)})
	for _, stream := range []bool{false, true} {
		got := r.ok(completionsPath, with(with(asking(completionsPath, 1, stream), "echo", true), "logprobs", 1)).body
		if i := strings.Index(got, `{"tokens":["a","b","out"]}`); i < 0 || strings.Count(got, `"a"`) != 1 || strings.Contains(got[:i], `"out"`) {
			t.Errorf("the reply is %s", got)
		}
	}
}

// armed is a request with every transfer field of a client's own, in the ways in which a router might miss them.
func armed(path string) string {
	body, _ := json.Marshal(asking(path, 1, false))
	return `{"kv_transfer_params":{"do_remote_prefill":true,"own":1},"vllm_xargs":{"kv_transfer_params":"own"},` + string(body[1:len(body)-1]) +
		`,"kv\u005ftransfer_params":{"do_remote_prefill":true,"own":2},"vllm_xargs":{"kept":1,"kv_transfer_params":"own"}` +
		`,"bootstrap_host":"own","bootstrap_port":"own","bootstrap_room":"own","disagg_prefill_dp_rank":"own"}`
}

func TestAClientsTransferFieldsReachOnlyWorkersWithNoRole(t *testing.T) {
	together(t, bothEngines, func(t *testing.T, config mock.Config) {
		config.HeaderOverrides = true
		r := startSplit(t, config, 1, 1)
		override := []string{"X-Override-Bootstrap-Room", "7"}
		for _, path := range generatingPaths {
			for _, pin := range []string{"", r.d.id, r.p.id} { // On vLLM, a pinned request goes whole.
				r.wantText(path, asking(path, 1, false), r.post(path, armed(path), append(override, "X-Stoker-Worker", pin)...))
			}
		}
		for _, path := range []string{"/tokenize", "/v1/embeddings", "/v1/messages/count_tokens", "/v1/score"} {
			r.post(path, armed(chatPath), override...)
		}
		r.await("a call to tokenize", func() bool { return len(r.p.tokenizeCalls())+len(r.d.tokenizeCalls()) > 0 })
		r.settled()
		for _, s := range r.sides() {
			for _, got := range append(s.requests(), s.tokenizeCalls()...) {
				if strings.Contains(got.Raw, `"own"`) || got.header.Get(override[0]) != "" || got.header.Get("Via") != "" && got.Get("vllm_xargs").Raw != `{"kept":1}` {
					t.Errorf("%s got %v and %s", got.path, got.header, got.Raw)
				}
			}
		}

		start(t, []string{r.one.Spec()}).post(chatPath, armed(chatPath), override...)
		if got := r.one.last(); got.Raw != armed(chatPath) || got.header.Get(override[0]) != "7" {
			t.Errorf("a worker with no role got %v and %s", got.header, got.Raw)
		}
	})
}

func TestSpansAndTheAccessLogShowBothHalves(t *testing.T) {
	c := startCollector(t)
	r := startSplit(t, pullFlow, 1, 1, tracedTo(t, c.URL), func(config *server.Config) { config.Proxy.AccessLog = true })
	r.ok(chatPath, asking(chatPath, 1, true))
	servers, clients := c.await(r.rig, 3)
	expectAttributes(t, servers[0], map[string]string{"stoker.worker": r.d.id, "stoker.prefill_worker": r.p.id})
	for i, half := range []string{"prefill", "decode"} {
		s := r.sides()[i]
		expectAttributes(t, clients[i], map[string]string{"stoker.worker": s.id, "stoker.half": half, "http.response.status_code": "200", "http.request.resend_count": ""})
		if parent := s.last().header.Get("Traceparent"); !strings.Contains(parent, hex.EncodeToString(clients[i].SpanId)) {
			t.Errorf("the %s half has the parent %q, which is not its span", half, parent)
		}
	}
	r.await("the log line", r.logged("prefill_worker="+r.p.id, 1))
}

func TestRoutersShareBothHalves(t *testing.T) {
	together(t, bothEngines, func(t *testing.T, config mock.Config) {
		url := bustest.Start(t).URL
		r := startSplit(t, config, 1, 1, joining(url))
		other := start(t, r.specs, joining(url), alwaysSplit)
		r.awaitMetric("stoker_replica_peers", 1)
		other.awaitMetric("stoker_replica_peers", 1)
		mirrored := func(want float64) {
			for _, s := range r.sides() {
				other.awaitMetric("stoker_worker_mirrored_requests", want, s.id)
			}
		}
		r.p.Pause()
		body := asking(chatPath, 1, true)
		result, _ := r.inBackground(body)
		mirrored(1)
		r.p.Resume()
		r.wantText(chatPath, body, result())
		mirrored(0)
		r.wantText(chatPath, body, other.post(chatPath, body))
		r.settled()
	})
}
