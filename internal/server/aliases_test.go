package server_test

import (
	"fmt"
	"io"
	"math"
	"net/http"
	"strconv"
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/fleet/rules"
	"github.com/stoker-llm/stoker/internal/prompt/builtin"
	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

const toMock = "aliases: {a: " + builtin.Model + "}"

func TestAnEngineGetsTheClientsBytesWithItsOwnName(t *testing.T) {
	t.Parallel()
	stub := startStub(t, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		w.Header().Set("X-Body", strconv.Quote(string(body)))
		_, _ = io.WriteString(w, `{"choices":[]}`)
	})
	r := start(t, []string{stub.URL}, newRules(t, "aliases: {org/gpt-4.1:x: m}").use)
	check := func(path, body, kind string) {
		got := r.ok(path, fmt.Sprintf(body, "org/gpt-4.1:x"), "Content-Type", kind).header.Get("X-Body")
		if want := strconv.Quote(fmt.Sprintf(body, "m")); got != want {
			t.Errorf("%s: the engine got %s, want %s", path, got, want)
		}
	}
	for _, path := range append([]string{"/v1/embeddings", "/tokenize", "/v1/messages/count_tokens", "/v1/rerank", "/pooling", "/generate"}, generatingPaths...) {
		check(path, " {\"temperature\": 1.0,\n \"model\" : \"%s\", \"x\": {\"model\": \"org/gpt-4.1:x\"}}\n", "application/json")
	}
	check("/v1/audio/transcriptions", "--b\r\nContent-Disposition: form-data; name=\"model\"\r\n\r\n%s\r\n--b\r\n"+
		"Content-Disposition: form-data; name=\"file\"; filename=\"f\"\r\n\r\nRIFF\r\n--b--\r\n", "multipart/form-data; boundary=b")
}

func TestAliasesAreListedAndExplainedAndShareTheirModelsCache(t *testing.T) {
	t.Parallel()
	r := start(t, nil, newRules(t, "aliases: {org/a: m, m2: {m2: 1, m: 1}, lost: gone, half: {gone: 99, m: 1, m2: 0}}\nmodels: {org/a: {}, typo: {}, m: {}}").use)
	scaleUp(t, "m", mock.Config{Model: "m"}, r)
	scaleUp(t, "m2", mock.Config{Model: "m2"}, r)
	if got := r.listedModels(); got != `["m","half","lost","m2","org/a"]` {
		t.Errorf("the models are %s", got)
	}
	list := r.do(http.MethodGet, r.URL+"/v1/models", nil, "Anthropic-Version", "2023-06-01")
	if got := list.get("[has_more,last_id,data.0.type,data.4.display_name,data.4.created_at]").Raw; got != `[false,"org/a","model","org/a","1970-01-01T00:00:00Z"]` {
		t.Errorf("Anthropic's list has %s", got)
	}
	if one := r.do(http.MethodGet, r.URL+"/v1/models/org/a", nil); one.get("id").Str != "org/a" || one.get("max_model_len").Int() != list.get("data.0.max_model_len").Int() {
		t.Errorf("the entry is %s", one.body)
	}

	ask := func(model string) object { return with(chat(words(1, 200)), "model", model) }
	r.ok(chatPath, ask("m"))
	if got := r.ok(chatPath, ask("org/a")); got.predicted() < 190 || got.get("model").Str != "m" {
		t.Errorf("%d tokens were predicted, and the reply is %s", got.predicted(), got.body)
	}
	r.wantStatus("/explain", r.do(http.MethodPost, r.AdminURL+"/explain", ask("org/a")), 200, `"model":"m"`)
	for _, model := range []string{"m", "m2"} {
		r.wantStatus("a pinned request", r.post(chatPath, ask("m2"), "X-Stoker-Worker", model), 200, `"model":"`+model+`"`)
	}

	r.wantStatus("/explain", r.do(http.MethodPost, r.AdminURL+"/explain", ask("lost")), 503, "alias")
	r.wantStatus("an absent model", <-r.ask("lost"), 503, `the alias \"lost\" stands for it`)
	for seed := range 8 {
		r.wantStatus("one absent model of three", r.post(chatPath, with(chat(words(seed, 5)), "model", "half")), 200, `"model":"m"`)
	}
	r.awaitRulesFinding(rules.AliasAbsent, `"lost" stands for "gone", which no worker can serve, so its requests get 503`, true)
	r.awaitRulesFinding(rules.AliasAbsent, `"half" stands for "gone", which no worker can serve, so its other models`, true)
	r.awaitRulesFinding(rules.RuleUnused, `"org/a", which is an alias`, true)
	r.awaitRulesFinding(rules.RuleUnused, `"typo", which no worker serves`, true)
	scaleUp(t, "gone", mock.Config{Model: "gone"}, r)
	r.wantStatus("a model that has come", <-r.ask("lost"), 200, `"model":"gone"`)
	r.awaitRulesFinding(rules.AliasAbsent, "", false)
}

func TestRetriesAndMigrationGoThroughAnAlias(t *testing.T) {
	t.Parallel()
	f := startFaulty(t, 3)
	r := start(t, f.urls, newRules(t, toMock).use)
	want := outcomeOf(r.ok(chatPath, asking(chatPath, 1, true)).body)
	f.expect(fault{0, answer(503)}, fault{4, die})
	if got := outcomeOf(r.ok(chatPath, with(asking(chatPath, 1, true), "model", "a")).body); got.text != want.text || got.failure != "" || len(f.seen()) < 3 {
		t.Errorf("after %d tries got %+v, want %+v", len(f.seen()), got, want)
	}
}

func TestAPairServesAnAlias(t *testing.T) {
	t.Parallel()
	r := startSplit(t, pullFlow, 1, 1, newRules(t, toMock).use)
	if got := r.wantText(chatPath, asking(chatPath, 1, true), r.post(chatPath, with(asking(chatPath, 1, true), "model", "a"))); got.prefiller() != r.p.id {
		t.Errorf("the prefiller was %q", got.prefiller())
	}
}

func TestAnAliasWakesItsModel(t *testing.T) {
	t.Parallel()
	r := start(t, nil, wakes, scalesEvery(quick), newRules(t, "aliases: {a: {m: 1000000, other: 1}}").use)
	scaleUp(t, "other", mock.Config{Model: "other"}, r)
	scaleUp(t, "first", mock.Config{Model: "m"}, r)
	r.awaitKEDA("model=m", 0)
	scaleDown("first", r)
	held := r.ask("a")
	r.awaitHeld(1)
	r.awaitKEDA("model=m", 1)
	scaleUp(t, "second", mock.Config{Model: "m"}, r)
	r.wantStatus("the held request", <-held, 200, `"model":"m"`)
}

// A canary is two routers that share nothing but their rules and an engine each of "chat" and "v2".
type canary struct {
	t       *testing.T
	file    rulesFile
	routers []*rig
}

func startCanary(t *testing.T, weights string) canary {
	c := canary{t: t, file: newRules(t, "aliases: {chat: "+weights+"}")}
	var specs []string
	for _, model := range []string{"chat", "v2"} {
		engines, _ := startMocks(t, 1, mock.Config{Model: model, Adapters: []string{model + "-tuned"}})
		specs = append(specs, engines[0].Spec()+",id="+model)
	}
	c.routers = []*rig{start(t, specs, c.file.use), start(t, specs, c.file.use)}
	return c
}

// model sends a request for the alias to the routers in turn, and returns the model that answers.
func (c canary) model(turn int, path string, body object, headers ...string) string {
	c.t.Helper()
	return c.routers[turn%2].ok(path, with(with(body, "model", "chat"), "max_tokens", 1), headers...).get("model").Str
}

// heard waits until both routers know that a model has a prompt of at least so many tokens.
func (c canary) heard(body object, model string, tokens int) {
	c.t.Helper()
	for _, r := range c.routers {
		r.await("the engine's events", func() bool { return r.cached(with(body, "model", "chat"), model).Device >= tokens-16 })
	}
}

func wantShare(t *testing.T, what string, got, n int, share float64) {
	t.Helper()
	if mean := share * float64(n); math.Abs(float64(got)-mean) > 3*math.Sqrt(mean*(1-share)) {
		t.Errorf("the canary got %d of %d %s, want about %.0f", got, n, what, mean)
	}
}

func TestAConversationKeepsItsModelOnEveryRouter(t *testing.T) {
	t.Parallel()
	c := startCanary(t, "{chat: 70, v2: 30}")
	const n = 60
	var byText, bySession int
	for i := range n {
		text, session := "Question "+strconv.Itoa(i), []string{"X-Session-Id", strconv.Itoa(i)}
		first := c.model(i, messagesPath, object{"system": "cch=1\nBe brief.", "messages": []object{
			{"role": "user", "content": []object{{"type": "text", "text": text, "cache_control": object{"type": "ephemeral"}}}},
		}})
		if later := c.model(i+1, messagesPath, object{"system": "cch=2\nBe brief.", "messages": turns(text, "Yes", "Why?")}); later != first {
			t.Errorf("%s moved from %s to %s", text, first, later)
		}
		named := c.model(i, chatPath, chat("Hi"), session...)
		if later := c.model(i+1, chatPath, chat("A summary so far", "Yes", "Why?"), session...); later != named {
			t.Errorf("session %d moved from %s to %s", i, named, later)
		}
		byText, bySession = byText+strings.Count(first, "v2"), bySession+strings.Count(named, "v2")
	}
	wantShare(t, "conversations", byText, n, 0.3)
	wantShare(t, "sessions", bySession, n, 0.3)
}

func TestAStoredResponseKeepsItsModelOnEveryRouter(t *testing.T) {
	t.Parallel()
	c, seen := startCanary(t, "{chat: 1, chat-tuned: 1, v2: 1}"), map[string]bool{}
	for i := range 16 {
		first := c.routers[0].ok(responsesPath, object{"model": "chat", "input": words(i, 5), "max_output_tokens": 1})
		began := first.get("model").Str
		seen[began] = true
		for turn := range 2 {
			if got := c.model(turn, responsesPath, object{"input": "Why?", "max_output_tokens": 1, "previous_response_id": first.get("id").Str}); got != began {
				t.Errorf("router %d moved a conversation from %s to %s", turn, began, got)
			}
		}
	}
	if len(seen) != 3 {
		t.Errorf("only %v began any", seen)
	}
}

func TestGrowingCompletionsKeepTheirModelThoughTheyShareAPreamble(t *testing.T) {
	t.Parallel()
	c, canaries := startCanary(t, "{chat: 1, v2: 1}"), 0
	const n = 30
	for i := range n {
		text := words(0, 64) + words(i+1, 48)
		first := c.model(0, completionsPath, object{"prompt": text})
		c.heard(object{"prompt": text}, first, 112)
		if later := c.model(1, completionsPath, object{"prompt": text + words(i+100, 32)}); later != first {
			t.Errorf("prompt %d moved from %s to %s", i, first, later)
		}
		canaries += strings.Count(first, "v2")
	}
	wantShare(t, "prompts", canaries, n, 0.5)
}

func TestConversationsUnderWayOutlastAChangeOfWeights(t *testing.T) {
	t.Parallel()
	c := startCanary(t, "{chat: 1, v2: 1}")
	conversation := func(seed int, more ...string) object {
		messages := append([]object{{"role": "system", "content": words(0, 64)}}, turns(append([]string{words(seed+1, 48)}, more...)...)...)
		return object{"messages": messages}
	}
	var began []string
	for i := range 12 {
		began = append(began, c.model(i, chatPath, conversation(i)))
		c.heard(conversation(i), began[i], 112)
	}
	if all := strings.Join(began, " "); !strings.Contains(all, "v2") || !strings.Contains(all, "chat") {
		t.Fatalf("they began on %s", all)
	}
	c.file.change("aliases: {chat: {chat: 1, v2: 0}}", c.routers...)
	for i, model := range began {
		if got := c.model(i+1, chatPath, conversation(i, "Yes", "Why?")); got != model {
			t.Errorf("conversation %d moved from %s to %s", i, model, got)
		}
		if first, later := c.model(i, chatPath, conversation(100+i)), c.model(i+1, chatPath, conversation(100+i, "Yes", "Why?")); first != "chat" || later != "chat" {
			t.Errorf("a new conversation went to %s and %s", first, later)
		}
	}
	c.file.change("aliases: {chat: {chat: 1}}", c.routers...)
	for i := range began {
		if got := c.model(i, chatPath, conversation(i, "Yes", "Why?")); got != "chat" {
			t.Errorf("conversation %d is still on %s", i, got)
		}
	}
}

func TestASaltedConversationOutlastsAChangeOfWeights(t *testing.T) {
	t.Parallel()
	var specs []string
	for _, model := range []string{"chat", "v2"} {
		engines, _ := startMocks(t, 1, mock.Config{Model: model})
		specs = append(specs, engines[0].Spec())
	}
	file := newRules(t, "aliases: {chat: {chat: 0, v2: 1}}")
	r := start(t, specs, file.use, withKeys(t, "k"), func(c *server.Config) { c.Proxy.SaltPerKey = true })
	send := func(texts ...string) reply {
		return r.ok(chatPath, with(with(chat(texts...), "model", "chat"), "max_tokens", 1), "X-Api-Key", "k")
	}
	r.await("the prompt to be cached", func() bool { return send(words(1, 100)).predicted() > 0 })
	file.change("aliases: {chat: {chat: 1, v2: 0}}", r)
	if got := send(words(1, 100), "Yes", "Why?").get("model").Str; got != "v2" {
		t.Errorf("it moved to %s", got)
	}
}
