package server_test

import (
	"log/slog"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stoker-llm/stoker/internal/agent"
	"github.com/stoker-llm/stoker/internal/bus"
	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/observe/diagnose"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/prompt/builtin"
	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

const (
	templateFile = "chat_template.jinja"
	// unseen is a folder that only the engine has.
	unseen = "/volume/of/the/engine"
)

// otherTemplate returns a folder with the built-in model, whose chats differ from their second token on.
func otherTemplate(t *testing.T) string {
	return alteredModel(t, templateFile, `message.role + '\n'`, `message.role + ':\n'`)
}

func giving(codec *prompt.Codec) func(*server.Config) {
	return func(c *server.Config) { c.Fleet.Codecs = map[string]*prompt.Codec{"": codec} }
}

// examined waits until the router knows the tokenizers of so many workers.
func (r *rig) examined(workers int) {
	r.t.Helper()
	r.await("the workers' exams", func() bool {
		n := 0
		for _, d := range r.Fleet.Catalog.Dialects(builtin.Model) {
			n += len(d.Workers)
		}
		return n == workers
	})
}

// wantLocal has a worker serve a conversation, whose second turn must be predicted exactly and cost no round trip.
func (r *rig) wantLocal(seed int, worker string) {
	r.t.Helper()
	fallen := func() float64 { return r.metric("stoker_prompts_total") - r.metric("stoker_prompts_total", "local") }
	before := fallen()
	r.store(chat(words(seed, 2000)), worker)
	got := r.ok(chatPath, chat(words(seed, 2000), "Yes.", "Go on."), "X-Stoker-Worker", worker)
	if cached := int(got.get("usage.prompt_tokens_details.cached_tokens").Int()); cached < 1900 || got.predicted() != cached {
		r.t.Errorf("%s had %d tokens cached and %d predicted", worker, cached, got.predicted())
	}
	if fell := fallen() - before; fell > 0 {
		r.t.Errorf("%v prompts were not hashed locally", fell)
	}
}

func TestAnEngineOfAnotherKindDoesNotSwitchTheTokenizerOff(t *testing.T) {
	t.Parallel()
	var strange atomic.Int64
	_, urls := startMocks(t, 1, mock.Config{})
	_, behind := startMocks(t, 1, mock.Config{OnRequest: func(r *http.Request, body []byte) {
		if r.URL.Path == "/tokenize" && strings.Contains(string(body), "add_special_tokens") {
			strange.Add(1)
		}
	}})
	// As llama.cpp does, it makes no tokens of a body that is meant for vLLM.
	llama := startGateway(t, behind, func(path string, reply []byte) []byte {
		if path == "/tokenize" {
			return []byte(`{"tokens":[]}`)
		}
		return replacing(`"owned_by":"vllm"`, `"owned_by":"llamacpp"`)(path, reply)
	})
	r := start(t, []string{urls[0], llama}, giving(load(t, builtin.Model)))
	r.examined(2)
	for n := range 40 {
		r.ok(chatPath, uniquePrompts(n))
	}
	r.wantLocal(100, id(urls[0]))
	if all, local := r.metric("stoker_prompts_total"), r.metric("stoker_prompts_total", "local"); local != all || strange.Load() > 0 {
		t.Errorf("%v of %v prompts were hashed locally, and llama.cpp got %d calls in vLLM's form", local, all, strange.Load())
	}
}

func TestEachWorkerIsHashedWithItsOwnTemplateThroughAnUpgrade(t *testing.T) {
	bothWays(t, func(t *testing.T, agents bool) {
		engines, urls := startStoppable(t, 2, mock.Config{})
		c, upgraded := startDiagnosed(t, agents, urls), otherTemplate(t)
		for i, e := range engines {
			if e.Close(); agents {
				c.awaitState(id(urls[i]), "")
			} else {
				c.await("the engine to be missed", func() bool { return c.workers()[id(urls[i])].State != health.Ready })
			}
			restartWith(t, e, func(c *mock.Config) { c.Codec, c.Tokenizer = nil, upgraded })
			c.awaitState(id(urls[i]), health.Ready)
			c.await("one dialect for each version", func() bool { return len(c.Fleet.Catalog.Dialects(builtin.Model)) == 2-i })
			c.examined(2)
			c.wantLocal(10*i, id(urls[0]))
			c.wantLocal(10*i+1, id(urls[1]))
		}
		if found := c.findings(); len(found) > 0 {
			t.Errorf("findings: %+v", found)
		}
	})
}

func TestTheFirstRequestsAreHashedAsLaterOnesAre(t *testing.T) {
	together(t, map[string]bool{"given": true, "named by the engine": false}, func(t *testing.T, given bool) {
		_, urls := startMocks(t, 3, mock.Config{})
		var edits []func(*server.Config)
		if given {
			edits = append(edits, giving(load(t, builtin.Model)))
		}
		r := startCold(t, urls, edits...)
		for r.do(http.MethodGet, r.URL+"/health", nil).status != http.StatusOK && !t.Failed() { // No pause, so as to be the first.
		}
		var clients sync.WaitGroup
		for n := range 18 {
			clients.Go(func() { r.ok(chatPath, uniquePrompts(n)) })
		}
		clients.Wait()
		if local := r.metric("stoker_prompts_total", "local"); local != 18 {
			t.Errorf("%v of 18 prompts were hashed locally", local)
		}
	})
}

// thinking returns a folder with the built-in model, whose template writes text after a place unless thinking is off.
func thinking(t *testing.T, place string) string {
	return alteredModel(t, templateFile, place, place+`{{- 'Do not think.' if enable_thinking is false }}`)
}

const thinkingOff = `{"enable_thinking":false}`

func TestADefaultThatChangesOnlyAPromptsEndNeedsNoFlag(t *testing.T) {
	t.Parallel()
	dir := thinking(t, `{%- if add_generation_prompt %}`)
	_, urls := startMocks(t, 1, mock.Config{Tokenizer: dir, Codec: load(t, dir).Under(prompt.Rules{Defaults: thinkingOff})})
	c := startDiagnosed(t, false, urls)
	c.examined(1)
	c.pollsWhile(func() { c.send(uniquePrompts) })
	if all, local := c.metric("stoker_prompts_total"), c.metric("stoker_prompts_total", "local"); local != all || len(c.findings()) > 0 {
		t.Errorf("%v of %v prompts were hashed locally; findings: %+v", local, all, c.findings())
	}
}

func TestADefaultThatChangesMoreIsNamedAndItsCureWorks(t *testing.T) {
	t.Parallel()
	dir := thinking(t, `{%- for message in messages %}`)
	_, urls := startMocks(t, 1, mock.Config{Tokenizer: dir, Codec: load(t, dir).Under(prompt.Rules{Defaults: thinkingOff})})
	wantText(t, startDiagnosed(t, false, urls).finds(diagnose.TemplateDiffers, uniquePrompts, id(urls[0])).Cure, "--chat-template-kwargs")
	cured := start(t, urls, func(c *server.Config) { c.Fleet.TemplateDefaults = map[string]string{builtin.Model: thinkingOff} })
	cured.examined(1)
	cured.wantLocal(-1, id(urls[0]))
}

func TestWeightsThatTheRouterCannotReadAreNamedAndBothCuresWork(t *testing.T) {
	t.Parallel()
	var longCalls atomic.Int64
	dir := otherTemplate(t)
	_, urls := startMocks(t, 1, mock.Config{Tokenizer: unseen, Codec: load(t, dir), OnRequest: func(r *http.Request, body []byte) {
		if r.URL.Path != chatPath && len(body) > 100_000 {
			longCalls.Add(1)
		}
	}})
	worker := id(urls[0])
	for _, agents := range []bool{false, true} {
		f := startDiagnosed(t, agents, urls).finds(diagnose.NoTokenizer, uniquePrompts, worker)
		wantText(t, f.Problem, unseen)
		wantText(t, f.Cure, "--tokenizer", "stoker agent")
	}

	given := start(t, urls, giving(load(t, dir)))
	given.wantLocal(-1, worker)

	behind := startCold(t, nil, func(c *server.Config) { c.Bus.Listen = "127.0.0.1:0" })
	spec, _ := engine.ParseSpec(urls[0])
	a, err := agent.Start(agent.Config{Worker: spec, Tokenizer: dir, Bus: bus.Config{URL: behind.Bus.URL()}, Log: slog.New(slog.DiscardHandler)})
	if err != nil {
		t.Fatal(err)
	}
	defer a.Close()
	behind.examined(1)
	behind.awaitState(worker, health.Ready)
	behind.wantLocal(-2, worker)
	if behind.store(chat(words(-3, 100_000)), worker); longCalls.Load() > 0 {
		t.Errorf("the engine was asked about a long prompt %d times", longCalls.Load())
	}
}

// As vLLM does for gpt-oss, the engine's /tokenize agrees with the template, by which it does not serve.
func TestTheCheckIsNotFooledByATokenizeRouteThatAgreesWithUs(t *testing.T) {
	for name, serving := range map[string]string{"more tokens": `'%s says, at some length and in a way that no template foresees:\n' % message.role`, "as many": `message.role + '\t'`} {
		t.Run(name, func(t *testing.T) {
			bothWays(t, func(t *testing.T, agents bool) {
				engines, urls := startStoppable(t, 1, mock.Config{
					Tokenizer: builtin.Model, TokenizeCodec: load(t, builtin.Model), NoRender: true,
					Codec: alteredCodec(t, templateFile, `message.role + '\n' + message.content`, `message.content[:200] + (`+serving+`) + message.content[200:]`),
				})
				c := startDiagnosed(t, agents, urls)
				if f := c.finds(diagnose.TokensUnconfirmed, uniquePrompts); f.Flag != "--enable-scale-out" {
					t.Errorf("flag %q", f.Flag)
				}
				if engines[0].Close(); agents {
					c.awaitState(id(urls[0]), "")
				}
				restartWith(t, engines[0], func(c *mock.Config) { c.NoRender = false })
				c.finds(diagnose.TemplateDiffers, uniquePrompts, id(urls[0]))
				c.store(uniquePrompts(-1), id(urls[0]))
			})
		})
	}
}

func TestATemplateThatCannotBeRenderedIsNamedAndItsCureWorks(t *testing.T) {
	t.Parallel()
	dir := alteredModel(t, templateFile, `{%- if tools %}`, `{%- call f() %}{% endcall %}{%- if tools %}`)
	_, urls := startMocks(t, 1, mock.Config{Tokenizer: dir, Codec: load(t, builtin.Model)})
	f := startDiagnosed(t, false, urls).finds(diagnose.TemplateFails, uniquePrompts)
	wantText(t, f.Problem, "call")
	start(t, urls, giving(load(t, builtin.Model))).wantLocal(-1, id(urls[0]))
}

func TestAnImageWeighsWhatTheEngineCountedForIt(t *testing.T) {
	t.Parallel()
	_, urls := startMocks(t, 2, mock.Config{ImageTokens: 8000})
	r := start(t, urls)
	photo := object{"role": "user", "content": []object{{"type": "image_url", "image_url": object{"url": "data:image/png;base64,AAAA"}}, {"type": "text", "text": words(1, 40)}}}
	first := r.ok(chatPath, with(chat(), "messages", []object{photo}))
	next := with(chat(), "messages", append([]object{photo}, turns("", "A cat.", "Whose?")[1:]...))
	r.await("the image's length to be learned", func() bool {
		return r.do(http.MethodPost, r.AdminURL+"/explain", next).get("prompt_tokens").Int() > 8000
	})
	second := r.ok(chatPath, next)
	cached := int(second.get("usage.prompt_tokens_details.cached_tokens").Int())
	if second.worker() != first.worker() || cached < 8000 || max(second.predicted()-cached, cached-second.predicted()) > 16 {
		t.Errorf("%s then %s, with %d tokens predicted and %d cached", first.worker(), second.worker(), second.predicted(), cached)
	}
}

func TestExplainTakesTheAPIAndChangesNothing(t *testing.T) {
	t.Parallel()
	_, urls := startMocks(t, 1, mock.Config{})
	r := start(t, urls)
	body := with(uniquePrompts(1), "tools", []object{{"name": "clock", "input_schema": object{"type": "object"}}})
	cached := func(api string) int64 {
		return r.do(http.MethodPost, r.AdminURL+"/explain?api="+api, body).get("workers.0.cached_tokens.device").Int()
	}
	r.ok("/v1/messages", body)
	r.await("the request's blocks", func() bool { return cached("messages") >= 400 && cached("") >= 400 })
	hashed, log := r.metric("stoker_prompts_total"), r.log.String()
	if got := cached("chat"); got != 0 {
		t.Errorf("as a chat, %d tokens are cached", got)
	}
	r.do(http.MethodPost, r.AdminURL+"/explain", with(uniquePrompts(1), "chat_template", "{% call f() %}{% endcall %}"))
	if r.metric("stoker_prompts_total") != hashed || r.log.String() != log {
		t.Error("explaining counted or logged a prompt")
	}
	for api, cause := range map[string]string{"mesages": "is none of", "responses": "input"} {
		if got := r.do(http.MethodPost, r.AdminURL+"/explain?api="+api, body); got.status != http.StatusBadRequest || !strings.Contains(got.body, cause) {
			t.Errorf("got %d %s", got.status, got.body)
		}
	}
}

func TestOneWorkerWithNoTokenizerDelaysNoRequest(t *testing.T) {
	t.Parallel()
	_, urls := startMocks(t, 1, mock.Config{})
	var asked atomic.Int64
	examinable := make(chan struct{})
	_, odd := startMocks(t, 1, mock.Config{Tokenizer: unseen, Codec: load(t, otherTemplate(t)), OnRequest: func(r *http.Request, body []byte) {
		if r.Method == http.MethodPost && r.URL.Path != chatPath {
			<-examinable
			asked.Add(int64(strings.Count(string(body), "A client's words")))
		}
	}})
	r := start(t, urls)
	r.examined(1)
	r.do(http.MethodPost, r.AdminURL+"/workers", object{"spec": odd[0]})
	r.awaitState(id(odd[0]), health.Ready)
	r.ok(chatPath, chat("A client's words"))
	close(examinable)
	r.examined(2)
	body := chat("A client's words" + words(1, 400))
	r.ok(chatPath, body, "X-Stoker-Worker", id(odd[0]))
	if got := r.ok(chatPath, body, "X-Stoker-Worker", id(odd[0])); got.predicted() == 0 || asked.Load() > 0 {
		t.Errorf("%d tokens are predicted, and the engine was asked about %d requests", got.predicted(), asked.Load())
	}
}

func TestTheTokensOfAnAdaptersRequestAreAskedOfItsHolder(t *testing.T) {
	t.Parallel()
	config := mock.Config{Tokenizer: unseen, Codec: load(t, builtin.Model)}
	_, urls := startMocks(t, 3, config)
	config.Adapters = []string{"sql"}
	_, holder := startMocks(t, 1, config)
	r := start(t, append(urls, holder...))
	r.examined(4)
	for n := range 10 {
		r.ok(chatPath, with(uniquePrompts(n), "model", "sql"))
		r.ok(chatPath, uniquePrompts(n))
	}
	if asked := r.metric("stoker_prompts_total", "engine"); asked != 20 {
		t.Errorf("engines tokenized %v of 20 prompts", asked)
	}
}
