package loadgen

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/stoker-llm/stoker/internal/prompt/builtin"
	"github.com/stoker-llm/stoker/internal/sim/mock"
	"github.com/stoker-llm/stoker/internal/sim/workload"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func startMock(t *testing.T, config mock.Config) *mock.Server {
	t.Helper()
	engine, err := mock.Start(config)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(engine.Close)
	return engine
}

func atOnce(n int) (t workload.Trace) {
	for i := range n {
		t = append(t, workload.Request{InputTokens: 10, OutputTokens: 3, IDs: []uint64{uint64(i)}, TokensPerID: 512})
	}
	return t
}

func TestEveryWordFitsTheTable(t *testing.T) {
	for i, w := range words {
		if got := string(w.text[:w.length]); got != " "+builtin.Words[i] {
			t.Errorf("word %d is %q", i, got)
		}
	}
}

func TestTextReproducesLengthsAndSharing(t *testing.T) {
	requests := workload.Trace{
		{InputTokens: 1301, OutputTokens: 5, IDs: []uint64{1, 2, 3}, TokensPerID: 512},
		{InputTokens: 1301, OutputTokens: 1, IDs: []uint64{1, 2, 4}, TokensPerID: 512},
		{InputTokens: 700, OutputTokens: 70, IDs: []uint64{5, 2}, TokensPerID: 512},
	}
	engine := startMock(t, mock.Config{NoDelay: true, APIKey: "key"})
	// One engine serves both: a replay must not find the other's prompts.
	for _, completions := range []bool{true, true, false} {
		result, err := Run(t.Context(), Config{URL: engine.Config().Listen + "/v1/", APIKey: "key", Completions: completions}, requests)
		if err != nil || len(result.Samples) != 3 || len(result.Failures)+result.Unreported > 0 || result.Model != builtin.Model {
			t.Fatalf("got %+v, %v", result, err)
		}
		var prompt, cached, output int
		for _, s := range result.Samples {
			prompt, cached, output = prompt+s.PromptTokens, cached+s.CachedTokens, output+s.OutputTokens
		}
		if template := prompt - 3302; cached != 1024 || output != 76 || completions != (template == 0) || template < 0 || template > 3*40 {
			t.Errorf("completions %v: %d prompt tokens, %d cached, %d output", completions, prompt, cached, output)
		}
	}
}

func TestLoopIsOpenAndInEngineTime(t *testing.T) {
	requests := atOnce(20)
	requests[19].Arrival = 5 * time.Second
	// No request is answered before the last has come, which a closed loop would never send.
	var arrived sync.WaitGroup
	arrived.Add(len(requests))
	engine := startMock(t, mock.Config{NoDelay: true, OnRequest: func(r *http.Request, _ []byte) {
		if r.Method == http.MethodPost {
			arrived.Done()
			arrived.Wait()
		}
	}})
	result, err := Run(t.Context(), Config{URL: engine.URL(), EngineSpeedup: 100}, requests)
	if err != nil {
		t.Fatal(err)
	}
	if first, last := result.Samples[0], result.Samples[19]; first.TTFT < 5*time.Second || last.Arrival != 5*time.Second {
		t.Errorf("got %+v and %+v", first, last)
	}
}

func TestInterruptKeepsWhatEnded(t *testing.T) {
	requests := atOnce(3)
	requests[1].OutputTokens, requests[2].Arrival = 100_000, time.Hour
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	result, err := Run(ctx, Config{URL: startMock(t, mock.Config{}).URL(), Progress: func(int, int) { interrupt() }}, requests)
	if err != nil || len(result.Samples) != 1 || result.Samples[0].Failed || !strings.HasPrefix(result.Notes()[0], "Stopped early: 2 requests") {
		t.Errorf("got %+v, %v", result, err)
	}
}

const (
	token = `data: {"choices":[{"delta":{"content":"error"},"finish_reason":null}]}` + "\n\n"
	end   = `data: {"choices":[{"delta":{},"finish_reason":"stop"}]}` + "\n\n"
	done  = "data: [DONE]\n\n"
)

func TestReplies(t *testing.T) {
	for _, c := range []struct {
		status     int
		body, want string
	}{
		{200, token + token + end + done, "10 in, 0 cached, 2 out"},
		{200, ": ping\r\n\r\n" + strings.ReplaceAll(token+done, "data: ", "data:"), "10 in, 0 cached, 1 out"},
		{200, token + end + `data: {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 4}}}`, "7 in, 4 cached, 5 out"},
		{200, `{"choices":[{"message":{"content":"a"},"finish_reason":"stop"}],"usage":{"completion_tokens":6}}`, "10 in, 0 cached, 6 out"},
		{200, token + token, "the reply broke off before its end"},
		{200, `data: {"choices":[{"delta":{"role":"assistant","content":""}}]}` + "\n\n" + done, "the reply had no tokens"},
		{200, token + `data: {"error":{"message":"engine died"}}` + "\n\n" + done, "error in the reply: engine died"},
		{200, token + strings.Replace(end, "stop", "abort", 1) + done, `the reply ended with finish_reason "abort"`},
		{429, `{"error":{"message":"queue\nfull"}}`, "status 429: queue full"},
		{503, ``, "status 503: Service Unavailable"},
	} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			if strings.HasPrefix(c.body, "{") {
				w.Header().Set("Content-Type", "application/json")
			}
			w.WriteHeader(c.status)
			fmt.Fprint(w, c.body)
		}))
		result, err := Run(t.Context(), Config{URL: server.URL, Model: "m"}, atOnce(1))
		server.Close()
		if err != nil {
			t.Fatal(err)
		}
		got := strings.Join(result.Causes(), "")
		if s := result.Samples[0]; !s.Failed {
			got = fmt.Sprintf("%d in, %d cached, %d out", s.PromptTokens, s.CachedTokens, s.OutputTokens)
		}
		if got != c.want {
			t.Errorf("%q: got %q, want %q", c.body, got, c.want)
		}
	}
}

func TestStalledRequestTimesOut(t *testing.T) {
	engine := startMock(t, mock.Config{})
	engine.Pause()
	result, err := Run(t.Context(), Config{URL: engine.URL(), Timeout: 50 * time.Millisecond}, atOnce(2))
	if err != nil || result.Failures["timed out"] != 2 {
		t.Errorf("got %+v, %v", result, err)
	}
}

func TestBadEndpoints(t *testing.T) {
	engine := startMock(t, mock.Config{APIKey: "key"})
	check := func(url, want string) {
		if _, err := Run(t.Context(), Config{URL: url}, atOnce(1)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", url, err, want)
		}
	}
	check("ftp://"+engine.Config().Listen, "not an HTTP URL")
	check(engine.URL(), "--api-key: status 401")
	check(engine.URL()+"/elsewhere", "lists no model")
	engine.Close()
	check(engine.URL(), "connection refused")
}

func FuzzAnswer(f *testing.F) {
	f.Add(token+end+done, false)
	f.Add(`{"choices":[{"text":"a","finish_reason":"stop"}],"usage":{"prompt_tokens":1}}`, true)
	f.Fuzz(func(t *testing.T, body string, whole bool) {
		var a answer
		if a.read(strings.NewReader(body), whole) == nil && (a.chunks < 1 || a.last.Before(a.first)) {
			t.Errorf("accepted %+v", a)
		}
	})
}

func BenchmarkPrompt(b *testing.B) {
	r := workload.Request{InputTokens: 200 * 512, IDs: make([]uint64, 200), TokensPerID: 512}
	var text []byte
	for b.Loop() {
		text = appendPrompt(text[:0], &r, 1)
	}
	b.SetBytes(int64(len(text)))
}
