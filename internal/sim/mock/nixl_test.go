package mock

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/util/freeport"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

const completionsPath = "/v1/completions"

// A shape is what the tests of split requests need to know of an API.
type shape struct{ path, prompt, limit, text, cached string }

var (
	chatShape = shape{chatPath, `"messages":[{"role":"user","content":%q}]`, "max_tokens", "choices.0.message.content", "usage.prompt_tokens_details.cached_tokens"}
	textShape = shape{completionsPath, `"prompt":%q`, "max_tokens", "choices.0.text", "usage.prompt_tokens_details.cached_tokens"}
	shapes    = []shape{
		chatShape, textShape,
		{"/v1/responses", `"request_id":"resp_1","input":%q`, "max_output_tokens", "output.0.content.0.text", "usage.input_tokens_details.cached_tokens"},
		{"/v1/messages", `"model":"stoker-mock","messages":[{"role":"user","content":%q}]`, "max_tokens", "content.0.text", "usage.cache_read_input_tokens"},
	}
)

// body returns a request whose prompt is a word 100 times, with further fields.
func (a shape) body(word string, limit int, fields string) string {
	return fmt.Sprintf(`{`+a.prompt+`,%q:%d%s}`, strings.Repeat(" "+word, 100), a.limit, limit, fields)
}

// A pair is a prefiller and a decoder, with an engine that has no role to say what is right.
type pair struct {
	*testing.T
	p, d, alone *Server
}

func startPair(t *testing.T, config Config, edits ...func(p, d *Config)) pair {
	config.NoDelay, config.NoEvents, config.BlockSize, config.CacheTokens = true, true, 16, 4096
	alone := start(t, config)
	config.Codec = alone.Config().Codec
	p, d := config, config
	p.Role, d.Role = gauge.Prefill, gauge.Decode
	for _, edit := range edits {
		edit(&p, &d)
	}
	return pair{t, start(t, p), start(t, d), alone}
}

func (e pair) right(a shape, word string) string {
	return ask(e, e.alone, a.path, a.body(word, 8, "")).Get(a.text).Str
}

const remoteDecode = `,"kv_transfer_params":{"do_remote_decode":true,"transfer_id":"t"}`

// prefill returns the field that the decoder needs.
func (e pair) prefill(a shape, word, fields string, headers ...string) string {
	e.Helper()
	parameters := ask(e, e.p, a.path, a.body(word, 1, remoteDecode+fields), headers...).Get(transferField).Raw
	return `,"kv_transfer_params":{"transfer_id":"t",` + parameters[1:]
}

// decode returns the decoder's text for the prompt of "the".
func (e pair) decode(fields string) string {
	e.Helper()
	return ask(e, e.d, completionsPath, textShape.body("the", 8, fields)).Get(textShape.text).Str
}

func (e pair) await(s *Server, want Handovers) {
	e.Helper()
	testenv.Await(e, fmt.Sprintf("%+v", want), func() bool { return s.Handovers() == want })
}

// A pending is a request whose reply has not been read.
type pending struct {
	hangUp context.CancelFunc
	done   chan struct{}
	status int
	text   string
}

func begin(t testing.TB, s *Server, path, body string, headers ...string) *pending {
	ctx, cancel := context.WithCancel(t.Context())
	p := &pending{hangUp: cancel, done: make(chan struct{})}
	go func() {
		defer close(p.done)
		if reply, err := send(ctx, s, path, body, headers...); err == nil {
			defer reply.Body.Close()
			text, _ := io.ReadAll(reply.Body)
			p.status, p.text = reply.StatusCode, string(text)
		}
	}()
	return p
}

func (p *pending) reply() (int, gjson.Result) {
	<-p.done
	return p.status, gjson.Parse(p.text)
}

func TestNIXLPairAnswersAsOneEngine(t *testing.T) {
	for _, config := range []Config{{}, {Push: true}, {Version: "0.36.0"}, {Version: "0.36.0", Push: true}} {
		config.Ranks = 2
		e := startPair(t, config)
		for i, a := range shapes {
			word := []string{"the", "of", "and", "to"}[i]
			headers := []string{"X-Request-Id", "one", "X-Data-Parallel-Rank", "1"}
			for range 2 { // With no rank header on Responses, each rank takes a turn.
				ask(t, e.p, a.path, a.body(word, 1, ""), headers...)
			}
			reply := ask(t, e.d, a.path, a.body(word, 8, e.prefill(a, word, "", headers...)), "X-Request-Id", "one")
			if got, want := reply.Get(a.text).Str, e.right(a, word); got != want || want == "" || reply.Get(a.cached).Int() != 96 {
				t.Errorf("%+v, %s: got %s, want %q and the prefiller's hit of 96", config.build(), a.path, reply, want)
			}
		}
		e.await(e.p, Handovers{Sent: 4})
		e.await(e.d, Handovers{Received: 4})
		if _, page := exchange(t, e.d, "/metrics", ""); !strings.Contains(page, "vllm:nixl_xfer_time_seconds_count") || !strings.Contains(page, "kv_fetch_by_stage") {
			t.Errorf("the decoder's metrics lack NIXL's:\n%s", page)
		}
		if !ask(t, e.p, "/reset_prefix_cache", "{}").Get("success").Bool() {
			t.Error("the prefiller still holds blocks")
		}
	}
}

func TestPrefillersRules(t *testing.T) {
	e := startPair(t, Config{})
	if status, text := exchange(t, e.p, chatPath, chatShape.body("the", 1, remoteDecode+`,"min_tokens":5`)); status != http.StatusBadRequest {
		t.Errorf("with min_tokens: %d %s", status, text)
	}
	if got := ask(t, e.p, chatPath, chatShape.body("the", 1, remoteDecode+`,"max_completion_tokens":5`)).Get("usage.completion_tokens").Int(); got != 5 {
		t.Errorf("%d tokens, want max_completion_tokens' 5", got)
	}
	if _, text := exchange(t, e.p, chatPath, chatShape.body("the", 1, remoteDecode+`,"stream":true`)); strings.Contains(text, transferField) {
		t.Errorf("a stream has parameters: %s", text)
	}
	e.await(e.p, Handovers{Pinned: 2})
	if ask(t, e.p, "/reset_prefix_cache", "{}").Get("success").Bool() {
		t.Error("pinned blocks were reset")
	}
	untold := strings.Replace(e.prefill(textShape, "of", ""), "remote_prefill_cached_tokens", "x", 1)
	if got := cachedTokens(ask(t, e.d, completionsPath, textShape.body("of", 8, untold))); got != 100 {
		t.Errorf("%d cached, want the whole prompt", got)
	}
}

func TestLeases(t *testing.T) {
	t.Run("a refusal frees them if the schema fits", func(t *testing.T) {
		e := startPair(t, Config{})
		fields := e.prefill(textShape, "the", "")
		exchange(t, e.d, completionsPath, `{"model":"none"`+fields+`}`)
		e.decode(fields)
		if status, _ := exchange(t, e.d, completionsPath, `{"model":"none","prompt":"a"`+e.prefill(textShape, "of", "")+`}`); status != http.StatusNotFound {
			t.Errorf("status %d", status)
		}
		e.await(e.p, Handovers{Sent: 1, Freed: 1})
	})
	t.Run("the decoder's queue renews, and an abort there frees", func(t *testing.T) {
		e := startPair(t, Config{}, func(_, d *Config) { d.Lease = 6 * time.Millisecond })
		e.d.Pause()
		request := begin(t, e.d, completionsPath, textShape.body("the", 8, e.prefill(textShape, "the", "")))
		testenv.Await(t, "a renewal", func() bool { return e.p.Handovers().Renewed > 0 })
		request.hangUp()
		testenv.Await(t, "the blocks to be freed", func() bool { h := e.p.Handovers(); return h.Freed == 1 && h.Pinned == 0 })
	})
	t.Run("a late read gives wrong text", func(t *testing.T) {
		e := startPair(t, Config{Lease: time.Millisecond})
		fields := e.prefill(textShape, "the", "")
		e.await(e.p, Handovers{Expired: 1})
		if e.decode(fields) == e.right(textShape, "the") {
			t.Error("freed blocks gave the right text")
		}
		e.await(e.p, Handovers{Expired: 1, LateReads: 1})
	})
	t.Run("0.36 checks the deadline", func(t *testing.T) {
		e := startPair(t, Config{Lease: time.Microsecond, Version: "0.36.0"})
		fields := e.prefill(textShape, "the", "")
		e.await(e.p, Handovers{Expired: 1})
		if status, text := exchange(t, e.d, completionsPath, textShape.body("the", 8, fields)); status != http.StatusInternalServerError {
			t.Errorf("%d %s", status, text)
		}
	})
	t.Run("siblings stay pinned, and are read from freed blocks", func(t *testing.T) {
		e := startPair(t, Config{})
		e.decode(`,"n":2` + e.prefill(textShape, "the", `,"n":2`))
		e.await(e.p, Handovers{Pinned: 1, Sent: 1, LateReads: 1})
		e.await(e.d, Handovers{Received: 2, WrongReads: 1})
	})
}

func TestAnotherPromptsBlocksPoisonTheCache(t *testing.T) {
	e := startPair(t, Config{})
	if got, want := e.decode(e.prefill(textShape, "of", "")), e.right(textShape, "of"); got != want {
		t.Errorf("got %q, want the other prompt's %q", got, want)
	}
	if e.decode("") == e.right(textShape, "the") {
		t.Error("a plain request is right after it")
	}
	ask(t, e.d, "/reset_prefix_cache", "{}")
	for range 2 {
		if e.decode("") != e.right(textShape, "the") {
			t.Error("the poison outlasts the blocks")
		}
	}
}

func TestAClientsParametersKillTheEngine(t *testing.T) {
	for _, fields := range []string{"", `,"model":"none"`} {
		e := startPair(t, Config{})
		body := textShape.body("the", 8, `,"kv_transfer_params":{"do_remote_prefill":true}`+fields)
		begin(t, e.alone, completionsPath, body).reply()
		begin(t, e.d, completionsPath, body).reply()
		testenv.Await(t, "the port to close", func() bool { status, _ := begin(t, e.d, "/health", "").reply(); return status == 0 })
		if !e.d.Handovers().Crashed || e.alone.Handovers().Crashed {
			t.Errorf("the decoder has %+v, and an engine with no connector %+v", e.d.Handovers(), e.alone.Handovers())
		}
	}
}

func TestFailedReads(t *testing.T) {
	port, err := freeport.Reserve()
	if err != nil {
		t.Fatal(err)
	}
	var e pair
	for name, c := range map[string]struct {
		edit    func(p, d *Config)
		between func()
	}{
		"the prefiller dies":      {between: func() { e.p.Close() }},
		"it dies during the read": {edit: func(p, _ *Config) { p.OnRead = func() { e.p.Close() } }},
		"releases differ":         {edit: func(p, _ *Config) { p.Version = "0.33.0" }},
		"modes differ":            {edit: func(p, _ *Config) { p.Push = true }},
		"it restarts": {func(p, _ *Config) { p.Listen = "127.0.0.1:" + port }, func() {
			e.p.Close()
			start(e, e.p.Config())
		}},
	} {
		for _, recompute := range []bool{false, true} {
			t.Run(fmt.Sprint(name, ", recompute ", recompute), func(t *testing.T) {
				e = startPair(t, Config{Recompute: recompute}, func(p, d *Config) {
					if c.edit != nil {
						c.edit(p, d)
					}
				})
				fields := e.prefill(chatShape, "the", "")
				if c.between != nil {
					c.between()
				}
				status, text := exchange(t, e.d, chatPath, chatShape.body("the", 8, fields))
				if recompute && gjson.Get(text, chatShape.text).Str != e.right(chatShape, "the") || !recompute && status != http.StatusInternalServerError {
					t.Errorf("%d %s", status, text)
				}
				e.await(e.d, Handovers{Failed: 1})
				status, text = exchange(t, e.d, chatPath, chatShape.body("the", 8, `,"stream":true`+fields))
				events := strings.Split(text, "\n\n")
				if !recompute && (status != http.StatusOK || len(events) != 4 || !strings.Contains(events[0], `"role"`) || !strings.HasPrefix(events[1], `data: {"error"`)) {
					t.Errorf("the stream: %d %s", status, text)
				}
			})
		}
	}
}

func TestPushPairsByID(t *testing.T) {
	e := startPair(t, Config{Push: true})
	fields := e.prefill(textShape, "the", "", "X-Request-Id", "one")
	request := begin(t, e.d, completionsPath, textShape.body("of", 8, fields), "X-Request-Id", "two")
	e.await(e.d, Handovers{Awaiting: 1})
	e.prefill(textShape, "of", "", "X-Request-Id", "two")
	if _, reply := request.reply(); reply.Get(textShape.text).Str != e.right(textShape, "of") {
		t.Errorf("got %s", reply)
	}
	e.await(e.p, Handovers{Pinned: 1, Sent: 1})
}

func TestPushWaitsForADeadPrefiller(t *testing.T) {
	var e pair
	e = startPair(t, Config{Push: true, OnRead: func() { e.p.Close() }})
	request := begin(t, e.d, completionsPath, textShape.body("the", 8, e.prefill(textShape, "the", "", "X-Request-Id", "one")), "X-Request-Id", "one")
	select {
	case <-request.done:
		t.Errorf("the decoder answered: %d %s", request.status, request.text)
	case <-time.After(100 * time.Millisecond):
	}
	e.await(e.d, Handovers{Awaiting: 1})
}

func TestBlocksStayPinnedWhileOnTheLink(t *testing.T) {
	reading := make(chan struct{})
	e := startPair(t, Config{LinkSpeed: 1, OnRead: func() { close(reading) }})
	request := begin(t, e.d, completionsPath, textShape.body("the", 8, e.prefill(textShape, "the", "")))
	<-reading
	e.await(e.d, Handovers{Awaiting: 1})
	request.hangUp()
	e.await(e.p, Handovers{Freed: 1})
}

func TestOnlyTheOwnHostIsAPeer(t *testing.T) {
	own := netip.MustParseAddr("192.0.2.1")
	for host, want := range map[string]bool{"localhost": true, "127.0.0.2": true, "::1": true, "192.0.2.1": true, "192.0.2.2": false, "peer.invalid": false, "": false} {
		if _, err := peerAddress(host, "80", own); (err == nil) != want {
			t.Errorf("%q: %v", host, err)
		}
	}
	if _, err := peerAddress("127.0.0.1", "80/path", own); err == nil {
		t.Error("a path passes for a port")
	}
}
