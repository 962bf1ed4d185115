package server_test

import (
	"context"
	"encoding/json"
	"io"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/prompt/builtin"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

const (
	completionsPath, responsesPath, messagesPath = "/v1/completions", "/v1/responses", "/v1/messages"
	// splitUser marks a test's own requests, as opposed to the router's canaries and exams.
	splitUser = "split-test"
)

var (
	generatingPaths = []string{chatPath, completionsPath, responsesPath, messagesPath}

	pullFlow, sglangFlow = mock.Config{}, mock.Config{Engine: mock.SGLang}
	everyFlow            = map[string]mock.Config{
		"pull": pullFlow, "push": {Push: true}, "push in 0.36": {Push: true, Version: "0.36.0"}, "SGLang": sglangFlow,
	}
	bothEngines = map[string]mock.Config{"vLLM": pullFlow, "SGLang": sglangFlow}
)

// A side is a mock engine that keeps the test's requests.
type side struct {
	*mock.Server
	id string
	// before, if set, is called with each of them before it is served.
	before atomic.Pointer[func(r *http.Request)]
	// onRead is the mock's OnRead.
	onRead atomic.Pointer[func()]

	mu sync.Mutex
	// tokenized has the copies that the router has sent to learn their tokens.
	seen, tokenized []seenRequest
}

type seenRequest struct {
	path   string
	header http.Header
	gjson.Result
}

func startSide(t *testing.T, config mock.Config, role gauge.Role) *side {
	s := new(side)
	config.Role = role
	config.OnRequest = func(r *http.Request, body []byte) {
		if !strings.Contains(string(body), splitUser) {
			return
		}
		list, relayed := &s.tokenized, r.Header.Get("Via") != ""
		if relayed {
			list = &s.seen
		}
		s.mu.Lock()
		*list = append(*list, seenRequest{r.URL.Path, r.Header.Clone(), gjson.ParseBytes(body)})
		s.mu.Unlock()
		if before := s.before.Load(); before != nil && relayed {
			(*before)(r)
		}
	}
	config.OnRead = func() {
		if onRead := s.onRead.Load(); onRead != nil {
			(*onRead)()
		}
	}
	engines, urls := startStoppable(t, 1, config)
	s.Server, s.id = engines[0], id(urls[0])
	return s
}

func (s *side) requests() []seenRequest {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.seen[:len(s.seen):len(s.seen)]
}

func (s *side) tokenizeCalls() []seenRequest {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.tokenized
}

func (s *side) last() seenRequest {
	seen := s.requests()
	return seen[len(seen)-1]
}

// A splitRig is a router that always splits, with its engines. P and d are the first of each role.
type splitRig struct {
	*rig
	p, d                 *side
	prefillers, decoders []*side
	specs                []string
	// one is an engine with no role, which says what a reply should be.
	one *side
}

func alwaysSplit(c *server.Config) { c.Route.Disaggregate = route.SplitAlways }

func seldomPolls(c *server.Config) { c.Fleet.PollInterval = time.Second }

func startSplit(t *testing.T, config mock.Config, prefillers, decoders int, edits ...func(*server.Config)) *splitRig {
	r := &splitRig{one: startSide(t, config, gauge.NoRole)}
	for range prefillers {
		r.prefillers = append(r.prefillers, startSide(t, config, gauge.Prefill))
	}
	for range decoders {
		r.decoders = append(r.decoders, startSide(t, config, gauge.Decode))
	}
	for _, s := range r.sides() {
		r.specs = append(r.specs, s.Spec())
	}
	r.p, r.d, r.rig = r.prefillers[0], r.decoders[0], start(t, r.specs, append([]func(*server.Config){alwaysSplit, seldomPolls}, edits...)...)
	return r
}

func (r *splitRig) sides() []*side {
	return append(r.prefillers[:len(r.prefillers):len(r.prefillers)], r.decoders...)
}

func (r reply) prefiller() string { return r.header.Get("X-Stoker-Prefill-Worker") }

// asking returns a greedy request for a route, whose prompt depends on the seed.
func asking(path string, seed int, stream bool) object {
	text := words(seed, 100)
	body := object{"model": builtin.Model, "temperature": 0, "stream": stream, "user": splitUser, "max_tokens": 12, "messages": turns(text)}
	switch path {
	case completionsPath:
		body["prompt"] = text
		delete(body, "messages")
	case responsesPath:
		body["input"], body["max_output_tokens"] = text, 12
		delete(body, "messages")
		delete(body, "max_tokens")
	}
	if stream && (path == chatPath || path == completionsPath) {
		body["stream_options"] = object{"include_usage": true}
	}
	return body
}

// An outcome is what a client makes of a reply of any API, streamed or not.
type outcome struct{ text, usage, failure string }

func outcomeOf(body string) (o outcome) {
	usage := object{}
	for line := range strings.Lines(body) {
		e := gjson.Parse(strings.TrimPrefix(line, "data: "))
		for _, choice := range e.Get("choices").Array() {
			o.text += choice.Get("text").Str + choice.Get("delta.content").Str + choice.Get("message.content").Str
		}
		o.text += e.Get("delta.text").Str + e.Get("content.0.text").Str + e.Get("output.0.content.0.text").Str
		if e.Get("type").Str == "response.output_text.delta" {
			o.text += e.Get("delta").Str
		}
		for _, path := range []string{"usage", "message.usage", "response.usage"} {
			for name, count := range e.Get(path).Map() {
				usage[name] = count.Value()
			}
		}
		o.failure += e.Get("error.message").Str + e.Get("response.error.message").Str
	}
	counts, _ := json.Marshal(usage)
	o.usage = string(counts)
	return o
}

// expected returns what one engine makes of a request.
func (r *splitRig) expected(path string, body any) outcome {
	r.t.Helper()
	got := r.do(http.MethodPost, r.one.URL()+path, body)
	want := outcomeOf(got.body)
	if got.status != http.StatusOK || want.text == "" || want.usage == "{}" {
		r.t.Errorf("one engine answers %s with %d %.300s", path, got.status, got.body)
	}
	return want
}

// wantText checks that a reply has one engine's text, and no error.
func (r *splitRig) wantText(path string, body any, got reply) reply {
	r.t.Helper()
	if o, want := outcomeOf(got.body), r.expected(path, body); got.status != http.StatusOK || o.text != want.text || o.failure != "" {
		r.t.Errorf("%s gave %d %+v, want the text %q", path, got.status, o, want.text)
	}
	return got
}

// served posts a request that must get one engine's text.
func (r *splitRig) served(path string, body any, headers ...string) reply {
	r.t.Helper()
	return r.wantText(path, body, r.post(path, body, headers...))
}

// inBackground posts a chat. Result waits for its reply, and hangUp leaves before that.
func (r *rig) inBackground(body any) (result func() reply, hangUp func()) {
	ctx, cancel := context.WithCancel(r.t.Context())
	done := make(chan reply, 1)
	go func() {
		var got reply
		if resp, err := r.open(ctx, http.MethodPost, r.URL+chatPath, body); err == nil {
			data, _ := io.ReadAll(resp.Body) // What came before a failure is the reply.
			resp.Body.Close()
			got = reply{resp.StatusCode, resp.Header, string(data)}
		}
		done <- got
	}()
	return func() reply { defer cancel(); return <-done }, func() { cancel(); <-done }
}

// settled waits until the router and these engines, or all, hold nothing. It checks that they met none of the hazards.
func (r *splitRig) settled(sides ...*side) {
	r.t.Helper()
	if sides == nil {
		sides = r.sides()
	}
	r.await("the reservations to end", func() bool { return r.inFlight() == 0 })
	for _, s := range sides {
		r.await(s.id+" to hold nothing", func() bool {
			h, stats := s.Handovers(), s.Stats()
			return h.Pinned+h.Rooms+h.Awaiting+stats.Running+stats.Waiting == 0
		})
		if h := s.Handovers(); h.Expired+h.LateReads+h.WrongReads > 0 || h.Crashed {
			r.t.Errorf("%s ended with %+v", s.id, h)
		}
	}
}

// everyRequest calls try with each route, streamed and not.
func everyRequest(try func(path string, body object)) {
	for i, path := range generatingPaths {
		try(path, asking(path, 2*i, false))
		try(path, asking(path, 2*i+1, true))
	}
}
