package mock

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tidwall/gjson"
	"go.uber.org/goleak"

	"github.com/stoker-llm/stoker/internal/prompt/builtin"
	"github.com/stoker-llm/stoker/internal/sim/model"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const chatPath = "/v1/chat/completions"

func start(tb testing.TB, config Config) *Server {
	tb.Helper()
	s, err := Start(config)
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(s.Close)
	return s
}

// send makes a POST, or a GET if there is no body. Headers come in pairs.
func send(ctx context.Context, s *Server, path, body string, headers ...string) (*http.Response, error) {
	method := http.MethodPost
	if body == "" {
		method = http.MethodGet
	}
	request, err := http.NewRequestWithContext(ctx, method, s.URL()+path, strings.NewReader(body))
	if err != nil {
		return nil, err
	}
	for i := 0; i < len(headers); i += 2 {
		request.Header.Set(headers[i], headers[i+1])
	}
	request.Close = true
	return http.DefaultClient.Do(request)
}

func exchange(tb testing.TB, s *Server, path, body string, headers ...string) (int, string) {
	tb.Helper()
	reply, err := send(tb.Context(), s, path, body, headers...)
	if err != nil {
		tb.Fatal(err)
	}
	defer reply.Body.Close()
	text, err := io.ReadAll(reply.Body)
	if err != nil {
		tb.Fatal(err)
	}
	return reply.StatusCode, string(text)
}

func ask(tb testing.TB, s *Server, path, body string, headers ...string) gjson.Result {
	tb.Helper()
	status, text := exchange(tb, s, path, body, headers...)
	if status != http.StatusOK {
		tb.Fatalf("%s: status %d: %s", path, status, text)
	}
	return gjson.Parse(text)
}

// completionOf returns a request whose prompt is n tokens, with further fields.
func completionOf(word string, n int, fields string) string {
	return fmt.Sprintf(`{"prompt":"%s"%s}`, strings.Repeat(" "+word, n), fields)
}

func cachedTokens(reply gjson.Result) int64 {
	return reply.Get("usage.prompt_tokens_details.cached_tokens").Int()
}

func TestOfficialClients(t *testing.T) {
	s := start(t, Config{Speedup: 20, BlockSize: 16, APIKey: "key"})
	t.Setenv("PYTHONDONTWRITEBYTECODE", "") // Compiling the clients takes far longer than using them.
	if out, err := exec.Command(testenv.Python(t), "testdata/clients.py", s.URL()).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
}

func TestCachesAreKeptApart(t *testing.T) {
	s := start(t, Config{NoDelay: true, BlockSize: 128, Ranks: 2, Adapters: []string{"x"}})
	for _, c := range [][2]string{{"", "0"}, {"", "1"}, {`,"cache_salt":"x"`, "0"}, {`,"cache_salt":"y"`, "0"}, {`,"model":"x"`, "0"}} {
		for _, want := range []int64{0, 128} { // The last token is computed again.
			if got := cachedTokens(ask(t, s, "/v1/completions", completionOf("the", 256, c[0]), "X-Data-Parallel-Rank", c[1])); got != want {
				t.Errorf("%q: %d cached, want %d", c, got, want)
			}
		}
	}
	if got, want := s.RankStats(1), (Stats{Served: 2, PromptTokens: 512, CachedTokens: 128, Batches: 1}); got != want {
		t.Errorf("rank 1 has %+v, want %+v", got, want)
	}
	for range 2 {
		ask(t, s, "/v1/completions", completionOf("of", 1, ""))
	}
	if got := s.RankStats(1).Served; got != 3 {
		t.Errorf("rank 1 served %d, want one of two requests with no header too", got)
	}
}

func TestContinuedMessageGivesTheSameText(t *testing.T) {
	for _, family := range []string{builtin.Model, "smollm2", "llama3"} {
		t.Run(family, func(t *testing.T) {
			if family != builtin.Model {
				family = testenv.Tokenizer(t, family)
			}
			a := start(t, Config{NoDelay: true, Tokenizer: family})
			b := start(t, Config{NoDelay: true, Codec: a.Config().Codec})
			chat := func(s *Server, messages, fields string) string {
				return ask(t, s, chatPath, `{"messages":[`+messages+`],`+fields+`}`).Get("choices.0.message.content").Str
			}
			const question = `{"role":"user","content":"Why?"}`
			whole, first := chat(a, question, `"max_tokens":30`), chat(a, question, `"max_tokens":7`)
			rest := chat(b, question+`,{"role":"assistant","content":"`+first+`"}`,
				`"max_tokens":23,"continue_final_message":true,"add_generation_prompt":false`)
			if first+rest != whole || len(strings.Fields(whole)) != 30 {
				t.Errorf("%q + %q is not %q", first, rest, whole)
			}
			if other := chat(a, `{"role":"user","content":"How?"}`, `"max_tokens":30`); other == whole {
				t.Error("two prompts got one answer")
			}
		})
	}
}

func TestRoutes(t *testing.T) {
	s := start(t, Config{NoDelay: true, MaxContext: 4096})
	const messages = `"messages":[{"role":"user","content":"Hello"}]`
	ids := ask(t, s, "/tokenize", `{"prompt":" the water"}`).Get("tokens").Raw
	chatIDs := ask(t, s, "/tokenize", `{`+messages+`}`).Get("tokens")
	for _, c := range []struct{ path, body, query, want string }{
		{"/detokenize", `{"tokens":` + ids + `}`, "prompt", " the water"},
		{"/v1/completions", `{"prompt":` + ids + `}`, "[usage.prompt_tokens,usage.completion_tokens,choices.0.finish_reason]", `[2,16,"length"]`},
		{"/v1/completions", `{"prompt":[` + ids + `,[1]],"n":2,"max_tokens":1}`, "[choices.#,usage.prompt_tokens,usage.completion_tokens]", "[4,3,4]"},
		{"/v1/completions", `{"prompt":[" the water"],"return_token_ids":true}`, "choices.0.prompt_token_ids", ids},
		{"/v1/completions", `{"prompt":"a","max_tokens":9,"max_tokens":2}`, "usage.completion_tokens", "2"},
		{"/v1/completions/render", `{"prompt":" the water"}`, "0.token_ids", ids},
		{chatPath + "/render", `{` + messages + `}`, "token_ids", chatIDs.Raw},
		{chatPath, `{` + messages + `,"return_token_ids":true,"unknown":{"x":null}}`, "prompt_token_ids", chatIDs.Raw},
		{chatPath, `{` + messages + `,"max_tokens":null}`, "[id,choices.0.finish_reason]", `["chatcmpl-abc","stop"]`},
		{chatPath, `{` + messages + `,"ignore_eos":true}`, "usage.total_tokens", "4096"},
		{chatPath, `{` + messages + `,"max_tokens":9,"max_completion_tokens":3}`, "usage.completion_tokens", "3"},
		{chatPath, `{"messages":[{"role":"user","content":[{"type":"image_url","image_url":{"url":"data:image/png;base64,AA=="}}]}],"max_tokens":1}`, "usage.completion_tokens", "1"},
		{"/v1/messages/count_tokens", `{"model":"stoker-mock",` + messages + `}`, "input_tokens", chatIDs.Get("#").String()},
		{"/v1/rerank", `{"query":" cold water","documents":[" big house"," cold water"],"top_n":1}`, "results.#.index", "[1]"},
		{"/v1/score", `{"text_1":"a","text_2":["b","c"]}`, "data.#.object", `["score","score"]`},
		{"/score", `{"queries":"a","documents":"b"}`, "data.#", "1"},
		{"/v1/load_lora_adapter", `{"lora_name":"x","lora_path":"/x"}`, "", ""},
		{"/v1/models", "", "data.#.[id,root,parent,max_model_len]", `[["stoker-mock","stoker-mock",null,4096],["x","/x","stoker-mock",null]]`},
		{"/v1/unload_lora_adapter", `{"lora_name":"x"}`, "", ""},
		{"/v1/models", "", "data.#", "1"},
		{"/load", "", "server_load", "0"},
	} {
		if got := ask(t, s, c.path, c.body, "X-Request-Id", "abc").Get(c.query).String(); got != c.want {
			t.Errorf("%s %s: %s is %s, want %s", c.path, c.body, c.query, got, c.want)
		}
	}
}

func TestRefusals(t *testing.T) {
	s := start(t, Config{NoDelay: true, MaxContext: 100})
	for _, c := range []struct {
		path, body string
		status     int
		want       string
	}{
		{chatPath, `{"messages":`, 400, `"type":"Bad Request"`},
		{chatPath, `{}`, 400, "Field required: messages"},
		{chatPath, `{"messages":[]}`, 400, "at least one message"},
		{"/v1/completions", `{"prompt":"a","model":"m"}`, 404, `{"error":{"code":404,"message":"The model ` + "`m`" + ` does not exist.","param":"model","type":"NotFoundError"}}`},
		{"/v1/completions", `{"prompt":""}`, 400, "cannot be empty"},
		{"/v1/completions", `{"prompt":[4000000000]}`, 400, "out of vocabulary"},
		{"/v1/completions", `{"prompt":"a","max_tokens":0}`, 400, "at least 1"},
		{"/v1/completions", `{"prompt":"a","n":1e30}`, 400, "sequences"},
		{"/v1/completions", `{"prompt":"a","stream_options":{}}`, 400, "Stream options"},
		{"/v1/completions", completionOf("the", 90, `,"stream":true,"max_tokens":11`), 400, "maximum context length is 100"},
		{"/v1/completions", completionOf("the", 90, `,"max_tokens":10`), 400, "data_parallel_rank 1 is out of range"},
		{"/v1/responses", `{"input":"a","previous_response_id":"resp_x"}`, 404, "resp_x"},
		{"/v1/responses/resp_x", "", 404, "resp_x"},
		{"/v1/messages", `{"model":"stoker-mock","messages":[]}`, 400, `{"error":{"message":"Field required: max_tokens","type":"Bad Request"},"type":"error"}`},
		{"/detokenize", `{"tokens":[-1]}`, 400, "token ids"},
		{"/v1/unload_lora_adapter", `{"lora_name":"x"}`, 404, "cannot be found"},
		{"/server_info", "", 404, `{"detail":"Not Found"}`},
	} {
		if status, got := exchange(t, s, c.path, c.body, "X-Data-Parallel-Rank", "1"); status != c.status || !strings.Contains(got, c.want) {
			t.Errorf("%s %s: got %d %s, want %d %s", c.path, c.body, status, got, c.status, c.want)
		}
	}
	if status, _ := exchange(t, start(t, Config{APIKey: "key"}), "/v1/models", ""); status != http.StatusUnauthorized {
		t.Errorf("no key: status %d", status)
	}
}

func TestBadConfig(t *testing.T) {
	taken := start(t, Config{}).Config()
	for _, config := range []Config{
		{Ranks: -1}, {Speedup: -1}, {BlockSize: -1}, {CacheTokens: 1}, {CacheTokens: 64, MaxContext: 65}, {Adapters: []string{""}},
		{Listen: taken.Listen}, {Replay: taken.Replay}, {Events: []string{"ipc://x"}}, {Ranks: 2, Events: taken.Events},
	} {
		if s, err := Start(config); err == nil {
			s.Close()
			t.Errorf("%+v started", config)
		}
	}
}

func TestHangUpAborts(t *testing.T) {
	s := start(t, Config{CacheTokens: 1 << 16})
	ctx, hangUp := context.WithCancel(t.Context())
	reply, err := send(ctx, s, "/v1/completions", completionOf("the", 100, `,"stream":true,"max_tokens":60000`))
	if err != nil {
		t.Fatal(err)
	}
	defer reply.Body.Close()
	for lines, n := bufio.NewScanner(reply.Body), 0; n < 10; n++ { // Tokens come long before the end.
		if !lines.Scan() {
			t.Fatal(lines.Err())
		}
	}
	if ask(t, s, "/reset_prefix_cache", "{}").Get("success").Bool() {
		t.Error("a busy engine was reset")
	}
	s.Pause()
	var clients sync.WaitGroup
	clients.Go(func() {
		if reply, err := send(ctx, s, "/v1/completions", completionOf("of", 100, "")); err == nil {
			reply.Body.Close()
			t.Error("a paused engine answered")
		}
	})
	testenv.Await(t, "a waiting request", func() bool { return s.Stats().Waiting == 1 })
	if _, metrics := exchange(t, s, "/metrics", ""); !strings.Contains(metrics, `vllm:num_requests_running{engine="0",model_name="stoker-mock"} 1`) {
		t.Errorf("metrics:\n%s", metrics)
	}
	hangUp()
	clients.Wait()
	testenv.Await(t, "two aborts", func() bool { return s.Stats().Aborted == 2 })
	s.Resume()
	ask(t, s, "/v1/completions", completionOf("to", 1, ""))
	if got := s.Stats(); got.Running+got.Waiting != 0 || got.Served != 1 {
		t.Errorf("got %+v", got)
	}
}

func TestTerminate(t *testing.T) {
	for _, engine := range []Engine{VLLM, SGLang} {
		s := start(t, Config{Engine: engine})
		reply, err := send(t.Context(), s, "/v1/completions", completionOf("the", 1, `,"stream":true,"max_tokens":60000`))
		if err != nil {
			t.Fatal(err)
		}
		s.Terminate()
		health, err := send(t.Context(), s, "/health", "")
		if err == nil {
			health.Body.Close()
		}
		if (err != nil) != (engine == VLLM) || err == nil && health.StatusCode != http.StatusServiceUnavailable {
			t.Errorf("%s: /health gives %v, %v", engine, health, err)
		}
		if stats := s.Stats(); stats.Running+stats.Waiting != 1 {
			t.Errorf("%s dropped its stream: %+v", engine, stats)
		}
		reply.Body.Close()
	}
}

// In a bubble the clock is exact, so late timers can be staged.
func TestVirtualTimeDoesNotDrift(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		engine, err := model.New(model.Config{})
		if err != nil {
			t.Fatal(err)
		}
		r := newRank(&Config{Speedup: 2, Coalesce: 5 * time.Millisecond}, 0, engine)
		wake, begin := make(chan struct{}, 1), time.Now()
		q := &sequence{Request: model.Request{PromptTokens: 1000, OutputTokens: 101}, wake: wake}
		r.submit([]*sequence{q})
		<-wake
		if got, want := time.Since(begin), 56500*time.Microsecond/2; (got - want).Abs() > time.Microsecond {
			t.Errorf("first token after %v, want %v", got, want)
		}
		r.timer.Stop()
		time.Sleep(200 * time.Millisecond)
		r.do(func() {})
		wakes := 0
		for ; q.ready.Load() < 101; wakes++ {
			<-wake
		}
		// Passes take just over 3 ms, so the last 34 tokens come in pairs.
		want := (56500 + 100*6050 + 105050*0.04) * time.Microsecond / 2
		if got := time.Since(begin); (got-want).Abs() > time.Microsecond || wakes < 17 || wakes > 20 {
			t.Errorf("last token after %v and %d wake-ups, want %v and about 18", got, wakes, want)
		}
	})
}

func TestHookSeesTheRawRequest(t *testing.T) {
	seen := make(chan string, 1)
	s := start(t, Config{NoDelay: true, OnRequest: func(r *http.Request, body []byte) { seen <- r.Header.Get("X-Test") + string(body) }})
	const body = `{ "prompt" : "a", "seed": 18446744073709551615 }`
	ask(t, s, "/v1/completions", body, "X-Test", "1")
	if got := <-seen; got != "1"+body {
		t.Errorf("the hook saw %s", got)
	}
}

func TestResponseStoreIsBounded(t *testing.T) {
	var store responseStore
	body := make([]byte, maxStoredBytes/2)
	for _, id := range []string{"a", "b", "c"} {
		store.put(id, storedResponse{body: body})
	}
	if _, err := store.get("a"); err == nil || len(store.byID) != 2 {
		t.Errorf("it keeps %v", store.order)
	}
	for i := range maxStoredResponses + 5 {
		store.put(fmt.Sprint(i), storedResponse{})
	}
	if len(store.byID) != maxStoredResponses || store.bytes != 0 {
		t.Errorf("it keeps %d responses of %d bytes", len(store.byID), store.bytes)
	}
}

func FuzzRoutes(f *testing.F) {
	paths := []string{
		chatPath, "/v1/completions", "/v1/responses", "/v1/messages", "/v1/embeddings", "/v1/rerank", "/score",
		"/tokenize", "/detokenize", "/v1/completions/render",
	}
	for i := range paths {
		f.Add(uint8(i), `{"model":"stoker-mock","messages":[{"role":"user","content":"a"}],"prompt":[[1],"b"],"input":["c"],`+
			`"max_tokens":2,"n":2,"query":"d","queries":"e","documents":["f"],"tokens":[1],"stream":false}`)
	}
	handler := start(f, Config{NoDelay: true, MaxContext: 256}).routes()
	f.Fuzz(func(t *testing.T, path uint8, body string) {
		reply := httptest.NewRecorder()
		handler.ServeHTTP(reply, httptest.NewRequest(http.MethodPost, paths[int(path)%len(paths)], strings.NewReader(body)))
		for line := range strings.Lines(reply.Body.String()) {
			line = strings.TrimPrefix(strings.TrimSpace(line), "data: ")
			if line != "" && line != "[DONE]" && !strings.HasPrefix(line, "event: ") && !gjson.Valid(line) {
				t.Errorf("the reply has %q", line)
			}
		}
	})
}

func BenchmarkLongPrompt(b *testing.B) {
	handler := start(b, Config{NoDelay: true}).routes()
	var text strings.Builder
	for random, n := rand.New(rand.NewPCG(1, 1)), 0; n < 100_000; n++ {
		text.WriteString(" " + builtin.Words[random.IntN(len(builtin.Words))])
	}
	for i := 0; b.Loop(); i++ {
		head := strings.NewReader(fmt.Sprintf(`{"stream":true,"max_tokens":400,"messages":[{"role":"user","content":"%d`, i))
		request := httptest.NewRequest(http.MethodPost, chatPath, io.MultiReader(head, strings.NewReader(text.String()), strings.NewReader(`"}]}`)))
		request.ContentLength = head.Size() + int64(text.Len()) + 4
		handler.ServeHTTP(httptest.NewRecorder(), request)
	}
}
