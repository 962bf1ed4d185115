package server_test

import (
	"encoding/hex"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/tidwall/gjson"
	commonpb "go.opentelemetry.io/proto/otlp/common/v1"
	tracepb "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/protobuf/proto"

	"github.com/stoker-llm/stoker/internal/observe/tracing"
	"github.com/stoker-llm/stoker/internal/prompt/builtin"
	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

const (
	callerTrace  = "0af7651916cd43dd8448eb211c80319c"
	callerSpan   = "b7ad6b7169203331"
	callerParent = "00-" + callerTrace + "-" + callerSpan + "-01"
)

// A collector takes OTLP over HTTP.
type collector struct {
	*httptest.Server
	mu      sync.Mutex
	spans   []*tracepb.Span
	service map[string]string
	raw     strings.Builder
}

func startCollector(t *testing.T) *collector {
	c := new(collector)
	c.Server = httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		var data tracepb.TracesData // An export request has the same encoding.
		if err := proto.Unmarshal(body, &data); err != nil {
			t.Error(err)
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		c.raw.Write(body)
		for _, resource := range data.ResourceSpans {
			c.service = attributes(resource.Resource.Attributes)
			for _, scope := range resource.ScopeSpans {
				c.spans = append(c.spans, scope.Spans...)
			}
		}
	}))
	t.Cleanup(c.Close)
	return c
}

// await returns the spans of each kind, once there are n in all.
func (c *collector) await(r *rig, n int) (servers, clients []*tracepb.Span) {
	r.t.Helper()
	r.await(fmt.Sprint(n, " spans"), func() bool { c.mu.Lock(); defer c.mu.Unlock(); return len(c.spans) >= n })
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, span := range c.spans {
		switch span.Kind {
		case tracepb.Span_SPAN_KIND_SERVER:
			servers = append(servers, span)
		case tracepb.Span_SPAN_KIND_CLIENT:
			clients = append(clients, span)
		}
	}
	return servers, clients
}

func attributes(list []*commonpb.KeyValue) map[string]string {
	all := map[string]string{}
	for _, pair := range list {
		value := pair.Value.ProtoReflect()
		all[pair.Key] = value.Get(value.WhichOneof(value.Descriptor().Oneofs().Get(0))).String()
	}
	return all
}

func expectAttributes(t *testing.T, span *tracepb.Span, want map[string]string) {
	t.Helper()
	got := attributes(span.Attributes)
	for key, pattern := range want {
		if !regexp.MustCompile("^(" + pattern + ")$").MatchString(got[key]) {
			t.Errorf("%s is %q, want %s", key, got[key], pattern)
		}
	}
}

func tracedTo(t *testing.T, url string) func(*server.Config) {
	t.Setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
	return func(config *server.Config) {
		tracer, stop, err := tracing.Start(t.Context(), url, "v1.2.3", config.Log)
		if err != nil {
			t.Fatal(err)
		}
		config.Proxy.Tracer, config.Closers = tracer, append(config.Closers, stop)
	}
}

// startEcho starts an engine that replies with the headers that tracing is about.
func startEcho(t *testing.T) string {
	return startStub(t, func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("X-Request-Id", "the engine's")
		fmt.Fprintf(w, `{"id":%q,"parent":%q,"state":%q}`,
			strings.Join(r.Header["X-Request-Id"], " "), strings.Join(r.Header["Traceparent"], " "), strings.Join(r.Header["Tracestate"], " "))
	}).URL
}

func stubChat() object { return with(chat("hi"), "model", "m") }

func TestARequestHasOneIDAndAnEngineNeverSeesOneTwice(t *testing.T) {
	r := start(t, []string{startEcho(t)})
	seen := map[string]bool{}
	for _, c := range []struct {
		given string
		kept  bool
	}{
		{"", false}, {"", false}, {"job-7", true}, {"job-7", true}, {"Root=1-67891233-abcdef;Sampled=1", true}, {strings.Repeat("x", 128), true},
		{strings.Repeat("x", 129), false}, {"a b", false}, {`a"b`, false}, {"<b>", false}, {"café", false}, {"\xff", false},
	} {
		got := r.ok(chatPath, stubChat(), "X-Request-Id", c.given)
		id, sent := strings.Join(got.header["X-Request-Id"], " "), got.get("id").String()
		if c.kept && id != c.given || !c.kept && (!regexp.MustCompile(`^[0-9a-f]{32}$`).MatchString(id) || sent != id) {
			t.Errorf("%.20q: the reply has the id %q, and the engine got %q", c.given, id, sent)
		}
		if !strings.HasPrefix(sent, id) || strings.Contains(sent, " ") || seen[sent] {
			t.Errorf("%.20q: the engine got %q, after %v", c.given, sent, seen)
		}
		seen[sent] = true
	}
	if refused := r.post("/v1/messages", "{", "X-Request-Id", "bad-1"); refused.header.Get("X-Request-Id") != "bad-1" || refused.header.Get("Request-Id") != "bad-1" {
		t.Errorf("a refusal has the headers %v", refused.header)
	}
}

func TestTraceHeadersPassUntouchedWhenTracingIsOff(t *testing.T) {
	r := start(t, []string{startEcho(t)})
	if got := r.ok(chatPath, stubChat(), "Traceparent", callerParent, "Tracestate", "a=1,  b=2"); got.get("parent").String() != callerParent || got.get("state").String() != "a=1,  b=2" {
		t.Errorf("the engine got %s", got.body)
	}
	if got := r.ok(chatPath, stubChat()); got.get("parent").String() != "" {
		t.Errorf("the engine got %s", got.body)
	}
}

func TestTheTraceGoesOnToTheEngine(t *testing.T) {
	c := startCollector(t)
	r := start(t, []string{startEcho(t)}, tracedTo(t, c.URL))
	unsampled := r.ok(chatPath, stubChat(), "Traceparent", strings.TrimSuffix(callerParent, "1")+"0").get("parent").String()
	if !strings.HasPrefix(unsampled, "00-"+callerTrace) || !strings.HasSuffix(unsampled, "-00") {
		t.Errorf("of a trace that is not sampled, the engine got %q", unsampled)
	}
	got := r.ok(chatPath, stubChat(), "Traceparent", callerParent, "Tracestate", "a=1")
	servers, clients := c.await(r, 2)
	if len(servers) != 1 || len(clients) != 1 {
		t.Fatalf("the spans are %v and %v", servers, clients)
	}
	if s := servers[0]; hex.EncodeToString(s.TraceId) != callerTrace || hex.EncodeToString(s.ParentSpanId) != callerSpan || string(clients[0].ParentSpanId) != string(s.SpanId) {
		t.Errorf("the spans are %v and %v", s, clients[0])
	}
	if want := fmt.Sprintf("00-%s-%x-01", callerTrace, clients[0].SpanId); got.get("parent").String() != want || got.get("state").String() != "a=1" {
		t.Errorf("the engine got %s, want %s", got.body, want)
	}
	fresh := r.ok(chatPath, stubChat(), "Traceparent", "nonsense", "Tracestate", "a=1")
	if !regexp.MustCompile(`^00-\w{32}-\w{16}-0[13]$`).MatchString(fresh.get("parent").String()) || fresh.get("state").String() != "" {
		t.Errorf("after a malformed parent, the engine got %s", fresh.body)
	}
}

func TestSpansAndTheAccessLogDescribeARequestWithoutItsText(t *testing.T) {
	c, access := startCollector(t), new(logBuffer)
	_, urls := startMocks(t, 1, mock.Config{})
	r := start(t, urls, tracedTo(t, c.URL), func(config *server.Config) {
		config.Proxy.AccessLog, config.Log = true, slog.New(slog.NewJSONHandler(access, nil))
	})
	text := words(1, 200)
	r.store(chat(text), id(urls[0]))
	streamed := r.ok(chatPath, with(with(chat(text), "stream", true), "stream_options", object{"include_usage": true}), "X-Request-Id", "job-7", "Authorization", "Bearer sk-secret")
	usage := gjson.Parse(regexp.MustCompile(`\{[^\n]*"prompt_tokens"[^\n]*`).FindString(streamed.body)).Get("usage")
	prompt, cached, predicted := usage.Get("prompt_tokens").String(), usage.Get("prompt_tokens_details.cached_tokens").String(), fmt.Sprint(streamed.predicted())
	if len(cached) != 3 {
		t.Fatalf("the usage is %s", usage)
	}
	c.await(r, 4)
	// Text that is not UTF-8 must not spoil a batch.
	r.do(http.MethodGet, r.URL+"/v1/responses/%ff"+strings.Repeat("é", 500), nil)
	servers, clients := c.await(r, 5)

	worker, seconds := regexp.QuoteMeta(id(urls[0])), `\d[\d.e-]*`
	expectAttributes(t, servers[1], map[string]string{
		"http.route": chatPath, "http.response.status_code": "200", "stoker.request_id": "job-7", "stoker.worker": worker,
		"gen_ai.operation.name": "chat", "gen_ai.request.model": builtin.Model, "gen_ai.request.max_tokens": "4",
		"gen_ai.usage.input_tokens": prompt, "gen_ai.usage.cache_read.input_tokens": cached, "gen_ai.usage.output_tokens": "4",
		"stoker.predicted_tokens": predicted, "stoker.queue_wait": seconds, "gen_ai.response.time_to_first_chunk": seconds, "error.type": "",
	})
	expectAttributes(t, clients[1], map[string]string{"stoker.worker": worker, "server.address": "127.0.0.1", "http.response.status_code": "200"})
	if s := servers[1]; s.Name != "POST "+chatPath || len(s.Events) != 1 || s.Events[0].TimeUnixNano < clients[1].StartTimeUnixNano || s.EndTimeUnixNano < clients[1].EndTimeUnixNano {
		t.Errorf("the span is %v", s)
	}
	if c.service["service.name"] != "stoker" || c.service["service.version"] != "v1.2.3" {
		t.Errorf("the service is %v", c.service)
	}

	line := gjson.Get(access.String(), `..#(request_id=="job-7")`)
	for key, want := range map[string]string{
		"msg": "request", "trace_id": hex.EncodeToString(servers[1].TraceId), "route": "POST " + chatPath, "status": "200", "model": builtin.Model, "worker": id(urls[0]),
		"prompt_tokens": prompt, "predicted_tokens": predicted, "cached_tokens": cached, "output_tokens": "4",
	} {
		if line.Get(key).String() != want {
			t.Errorf("want %s=%s in %s", key, want, line)
		}
	}
	if wait, first := line.Get("wait_ms").Float(), line.Get("ttft_ms").Float(); wait <= 0 || first < wait || line.Get("duration_ms").Float() < first {
		t.Errorf("the times are out of order in %s", line)
	}
	if told := access.String() + c.raw.String(); strings.Contains(told, text[:20]) || strings.Contains(told, "secret") {
		t.Errorf("text or a key is in %q", told)
	}
}

func TestEachAttemptHasItsOwnSpanAndEngineID(t *testing.T) {
	c, sent := startCollector(t), make(chan string, 8)
	fails := func(w http.ResponseWriter, r *http.Request) {
		if sent <- r.Header.Get("X-Request-Id"); len(sent) == 1 {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
		_, _ = io.WriteString(w, "{}")
	}
	r := start(t, []string{startStub(t, fails).URL, startStub(t, fails).URL}, tracedTo(t, c.URL), func(config *server.Config) { config.Recovery.MaxRetries = 1 })
	requestID := r.ok(chatPath, stubChat()).header.Get("X-Request-Id")
	servers, clients := c.await(r, 3)
	if first, second := <-sent, <-sent; first != requestID || !strings.HasPrefix(second, requestID+"-") {
		t.Errorf("the engines got %q and %q for %q", first, second, requestID)
	}
	expectAttributes(t, clients[0], map[string]string{"error.type": "503", "http.request.resend_count": ""})
	expectAttributes(t, clients[1], map[string]string{"error.type": "", "http.request.resend_count": "1"})
	expectAttributes(t, servers[0], map[string]string{"error.type": "", "stoker.retries": "1"})
	if clients[0].Status.GetCode() != tracepb.Status_STATUS_CODE_ERROR || servers[0].Status.GetCode() == tracepb.Status_STATUS_CODE_ERROR {
		t.Errorf("the spans are %v and %v", clients[0], servers[0])
	}
	if want := fmt.Sprintf("request_id=%s trace_id=%x", requestID, servers[0].TraceId); !strings.Contains(r.log.String(), want) {
		t.Errorf("no line has %s", want)
	}
}

func TestAStuckCollectorHoldsNoRequest(t *testing.T) {
	t.Setenv("OTEL_BSP_MAX_QUEUE_SIZE", "8")
	t.Setenv("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "1")
	var batches atomic.Int64
	unstick := make(chan struct{})
	stuck := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		batches.Add(1)
		<-unstick
		w.WriteHeader(http.StatusBadRequest)
	}))
	t.Cleanup(stuck.Close)
	r := start(t, []string{startEcho(t)}, tracedTo(t, stuck.URL))
	for range 50 {
		r.ok(chatPath, stubChat())
	}
	close(unstick)
	r.await("a warning", func() bool { return strings.Contains(r.log.String(), "traces are lost") })
	r.Close()
	if n, lines := batches.Load(), strings.Count(r.log.String(), "traces are lost"); n > 16 || lines != 1 {
		t.Errorf("%d of 100 spans were kept by a queue of 8, and %d lines say so", n, lines)
	}
}
