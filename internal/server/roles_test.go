package server_test

import (
	"bytes"
	"net"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/observe/diagnose"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

func splitAlways(c *server.Config) { c.Route.Disaggregate = route.SplitAlways }

// startWithRole starts an engine, and returns its spec with the role's name as its id.
func startWithRole(t *testing.T, config mock.Config, role gauge.Role) (*mock.Server, string) {
	config.Role = role
	engines, urls := startMocks(t, 1, config)
	spec := urls[0] + ",id=" + role.String()
	if config.Engine != mock.SGLang {
		spec += ",role=" + role.String()
	}
	return engines[0], spec
}

// awaitFinding waits until a worker has a finding of this kind, and returns it.
func (r *rig) awaitFinding(kind, worker string) (found diagnose.Finding) {
	r.t.Helper()
	r.await(kind, func() bool {
		for _, found = range r.findings() {
			if found.Kind == kind && strings.Contains(strings.Join(found.Workers, " "), worker) {
				return true
			}
		}
		return false
	})
	return found
}

func TestBothHalvesShowWhereverARequestDoes(t *testing.T) {
	type fleet struct {
		config mock.Config
		agents bool
	}
	sglang := mock.Config{Engine: mock.SGLang}
	together(t, map[string]fleet{"vLLM": {}, "vLLM's agents": {agents: true}, "SGLang": {sglang, false}, "SGLang's agents": {sglang, true}}, func(t *testing.T, f fleet) {
		_, p := startWithRole(t, f.config, gauge.Prefill)
		_, d := startWithRole(t, f.config, gauge.Decode)
		r := startDiagnosed(t, f.agents, []string{p, d}, splitAlways)
		admin := func(path string) reply { return r.do(http.MethodGet, r.AdminURL+path, nil) }
		const requests = 30
		for n := range requests {
			r.ok(chatPath, with(sharedSystem(n), "stream", n%2 == 0))
		}
		body := sharedSystem(requests)
		r.await("the prefiller's events", func() bool { return r.cached(body, "prefill").Device >= 384 })
		e := r.do(http.MethodPost, r.AdminURL+"/explain", body)
		if e.get("chosen").Str != "decode" || e.get("prefill_worker").Str != "prefill" || e.get("transfer_tokens").Int() == 0 ||
			e.get(`workers.#(role=="prefill").prefill_cost_ms`).Num <= 0 || e.get(`workers.#(role=="decode").decode_cost_ms`).Num <= 0 {
			t.Errorf("the explanation is %s", e.body)
		}
		r.await("the count", func() bool { return r.metric("stoker_split_requests_total") == requests })
		r.ok(chatPath, body, "X-Request-Id", "last")
		polls := r.Doctor.Polls()
		r.await("some polls", func() bool { return r.Doctor.Polls() > polls+4 })

		last := admin("/decisions").get(`decisions.#(id=="last")`)
		if last.Get("worker").Str != "decode" || last.Get("prefill_worker").Str != "prefill" || last.Get("transfer_tokens").Int() == 0 ||
			last.Get("cached_tokens").Int() < 384 || last.Get("predicted_tokens").Int() != last.Get("cached_tokens").Int() {
			t.Errorf("the decision is %s", last)
		}
		account := admin("/misses")
		if account.get("workers.#.id").Raw != `["prefill"]` || account.get("hit").Int() < 384*(requests-3) || account.get("mispredicted").Int() != 0 {
			t.Errorf("the account is %s", account.body)
		}
		if r.metric("stoker_tokens_total", "transferred") == 0 || r.metric("stoker_tokens_total", "predicted") < 384 {
			t.Error("the tokens are not counted for their halves")
		}
		for id, w := range r.workers() {
			if w.Role != id || len(w.Warnings) > 0 || w.State != health.Ready {
				t.Errorf("a worker is %+v", w)
			}
		}
		if found := r.findings(); len(found) > 0 {
			t.Errorf("a sound fleet has the findings %+v", found)
		}
	})
}

func TestARoleChangesInPlace(t *testing.T) {
	t.Parallel()
	_, urls := startMocks(t, 1, mock.Config{Role: gauge.Both})
	r := start(t, urls)
	worker, body := id(urls[0]), chat(words(1, 200))
	r.store(body, worker)
	for _, role := range []string{"decode", ""} {
		spec := strings.TrimSuffix(urls[0]+",role="+role, ",role=")
		if got := r.do(http.MethodPost, r.AdminURL+"/workers", object{"spec": spec}); got.status != http.StatusOK {
			t.Fatalf("got %d %s", got.status, got.body)
		}
		r.await("the role "+role, func() bool { return r.workers()[worker].Role == role })
		if r.cached(body, worker).Device == 0 {
			t.Error("the index is lost")
		}
	}
}

func TestHalfOfAnSGLangPairIsNotReady(t *testing.T) {
	bothWays(t, func(t *testing.T, agents bool) {
		sglang := mock.Config{Engine: mock.SGLang}
		prefiller, p := startWithRole(t, sglang, gauge.Prefill)
		r := startDiagnosed(t, agents, []string{p + ",role=decode"})
		if got := r.do(http.MethodGet, r.URL+"/health", nil); got.status != http.StatusServiceUnavailable || !strings.Contains(got.body, "prefill worker has no partner") {
			t.Errorf("/health gave %d %s", got.status, got.body)
		}
		wantText(t, r.awaitFinding(diagnose.NoPair, "prefill").Cure, "--disaggregation-mode decode")
		wantText(t, r.awaitFinding(diagnose.RoleRefused, "prefill").Problem, "role=decode", "--disaggregation-mode prefill")
		if host, port := r.Fleet.Worker("prefill").Bootstrap(); net.JoinHostPort(host, strconv.Itoa(port)) != id(prefiller.URL()) {
			t.Errorf("decoders are sent to %s and %d", host, port)
		}

		_, unlike := startWithRole(t, mock.Config{Engine: mock.SGLang, BlockSize: 32}, gauge.Decode)
		r.do(http.MethodPost, r.AdminURL+"/workers", object{"spec": unlike})
		wantText(t, r.awaitFinding(diagnose.NoPair, "decode").Problem, "transfer mode", "--page-size 16", "--page-size 32")
		if r.Fleet.Ready() {
			t.Error("engines that cannot pair make the router ready")
		}
		_, d := startWithRole(t, sglang, gauge.Decode)
		r.do(http.MethodPost, r.AdminURL+"/workers", object{"spec": d + "2"})
		r.await("readiness", r.Fleet.Ready)
	})
}

func TestEveryRoleServesACanary(t *testing.T) {
	t.Parallel()
	httpClient := engine.NewHTTPClient(nil)
	defer httpClient.CloseIdleConnections()
	for _, config := range []mock.Config{{Ranks: 2}, {Ranks: 2, Engine: mock.SGLang}} {
		for _, role := range []gauge.Role{gauge.Prefill, gauge.Decode} {
			_, text := startWithRole(t, config, role)
			spec, _ := engine.ParseSpec(text)
			client := engine.NewClient(spec, httpClient)
			info, err := client.Probe(t.Context())
			if got := client.Canary(t.Context(), &info, 1); err != nil || got.Verdict != gauge.Passed {
				t.Errorf("%s as %s: %+v, %v", info.Kind, role, got, err)
			}
		}
	}
}

func TestHandoversThatKeepFailingAreNamed(t *testing.T) {
	t.Parallel()
	_, p := startWithRole(t, mock.Config{}, gauge.Prefill)
	_, d := startWithRole(t, mock.Config{Push: true}, gauge.Decode)
	r := startDiagnosed(t, false, []string{p, d}, splitAlways)
	found := r.finds(diagnose.HandoverFails, uniquePrompts, "prefill")
	wantText(t, found.Problem+found.Cure, "reach decode", "VLLM_NIXL_SIDE_CHANNEL_HOST")
}

func TestTheOnlySGLangPairIsNamedIfItCannotMeet(t *testing.T) {
	t.Parallel()
	prefiller, _ := startWithRole(t, mock.Config{Engine: mock.SGLang}, gauge.Prefill)
	decoder, d := startWithRole(t, mock.Config{Engine: mock.SGLang}, gauge.Decode)
	port := func(s *mock.Server) []byte {
		return []byte(`_port":` + strings.TrimPrefix(s.URL(), "http://127.0.0.1:"))
	}
	front := startGateway(t, []string{prefiller.URL()}, func(_ string, reply []byte) []byte {
		return bytes.ReplaceAll(reply, port(prefiller), port(decoder)) // The decoder looks for the room in itself.
	})
	r := startDiagnosed(t, false, []string{front + ",id=prefill", d})
	wantText(t, r.finds(diagnose.HandoverFails, uniquePrompts, "prefill").Cure, "--disaggregation-bootstrap-port")
}

func TestSGLangSwitchesItsRole(t *testing.T) {
	bothWays(t, func(t *testing.T, agents bool) {
		running, _ := startWithRole(t, mock.Config{Engine: mock.SGLang}, gauge.Prefill)
		var switched atomic.Bool
		front := startGateway(t, []string{running.URL()}, func(_ string, reply []byte) []byte {
			if switched.Load() {
				return bytes.ReplaceAll(reply, []byte(`mode":"prefill"`), []byte(`mode":"decode"`))
			}
			return reply
		})
		r := startDiagnosed(t, agents, []string{front})
		for _, role := range []string{"prefill", "decode"} {
			r.await(role, func() bool { return r.workers()[id(front)].Role == role })
			switched.Store(true)
		}
	})
}

func TestAPrefillerOnLoopbackIsNamedIfADecoderIsNot(t *testing.T) {
	t.Parallel()
	_, p := startWithRole(t, mock.Config{Engine: mock.SGLang}, gauge.Prefill)
	_, d := startWithRole(t, mock.Config{Engine: mock.SGLang}, gauge.Decode)
	r := startDiagnosed(t, false, []string{p, d + ",advertise=gpu2.invalid:8000"}) // Nobody dials a decoder's.
	wantText(t, r.awaitFinding(diagnose.HandoverFails, "prefill").Cure, "advertise=")
}
