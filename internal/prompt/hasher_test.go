package prompt

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stoker-llm/stoker/kv"
)

func shared(a, b []kv.LocalHash) (n int) {
	for n < min(len(a), len(b)) && a[n] == b[n] {
		n++
	}
	return n
}

func engineWith(codec *Codec) Remote {
	return func(_ context.Context, r *Request) (Answer, error) {
		tokens, err := codec.Tokens(nil, r)
		return Answer{Tokens: tokens}, err
	}
}

// A rig is a Hasher whose engine a test can change. It is used inside a synctest bubble.
type rig struct {
	*Hasher
	t      *testing.T
	engine atomic.Pointer[Remote]
	calls  atomic.Int64
	log    bytes.Buffer
}

func newRig(t *testing.T, engine Remote) *rig {
	g := &rig{t: t}
	g.engine.Store(&engine)
	g.Hasher = NewHasher(HasherConfig{Model: "m", Cache: NewCache(0), Log: slog.New(slog.NewTextHandler(&g.log, nil)),
		Remote: func(ctx context.Context, r *Request) (Answer, error) {
			g.calls.Add(1)
			return (*g.engine.Load())(ctx, r)
		}})
	t.Cleanup(g.Close)
	return g
}

// adopt gives the rig a codec, as the catalog does when it has examined the engine.
func (g *rig) adopt(codec *Codec) {
	exam, _ := Examine(g.t.Context(), "m", g.config.Remote)
	g.config.Codec = codec
	g.Take(exam)
}

// expect hashes r, lets any check end, and returns the blocks.
func (g *rig) expect(r *Request, method Method, counted bool) Blocks {
	g.t.Helper()
	b := g.Blocks(g.t.Context(), r, sixteens)
	synctest.Wait()
	if b.Method != method || b.Counted() != counted {
		g.t.Fatalf("%.60s: got %v, counted %v; want %v, %v\n%s", r.body.Raw(), b.Method, b.Counted(), method, counted, &g.log)
	}
	return b
}

func (g *rig) expectLog(lines int, parts ...string) {
	g.t.Helper()
	log := g.log.String()
	if strings.Count(log, "\n") != lines || strings.Contains(log, "SECRET") || slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(log, part) }) {
		g.t.Errorf("want %d lines with %q and no prompt, got:\n%s", lines, parts, log)
	}
}

func secretChat() *Request { return chatOf(say("user", strings.Repeat("SECRET ", 50))) }

func hang(ctx context.Context, _ *Request) (Answer, error) {
	<-ctx.Done()
	return Answer{}, ctx.Err()
}

// The "tokenizer path missing" fault.
func TestTurnTwoExtendsTurnOneOnEveryAPI(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	system, first := quote(words(random, 200)), words(random, 200)
	turns := []string{say("user", first), say("user", first) + "," + say("assistant", "Yes.") + "," + say("user", words(random, 200))}
	texts := []string{quote(first), quote(first + words(random, 200))}
	byEngine := NewHasher(HasherConfig{Remote: engineWith(builtInCodec())})
	for method, h := range map[Method]*Hasher{Local: localHasher(builtInCodec(), NewCache(0)), Engine: byEngine, Bytes: NewHasher(HasherConfig{})} {
		for api := range Other {
			var blocks [2]Blocks
			for i := range blocks {
				body := map[API]string{
					Chat:       `{"messages":[` + turns[i] + `],"tools":[{"function":{"name":"f","description":` + system + `}}]}`,
					Completion: `{"prompt":` + texts[i] + `}`,
					Responses:  `{"input":[` + turns[i] + `],"instructions":` + system + `}`,
					Messages:   `{"messages":[` + turns[i] + `],"system":` + system + `}`,
					Embeddings: `{"input":` + texts[i] + `}`,
				}[api]
				blocks[i] = h.Blocks(t.Context(), must(parse(api, body)), sixteens)
			}
			one, two := blocks[0], blocks[1]
			if len(one.Hashes) < 12 || shared(one.Hashes, two.Hashes) != len(one.Hashes) || two.Method != method || (two.Exact == len(two.Hashes)) != (method != Bytes) {
				t.Errorf("%v by %v: %d of %d blocks are shared; %d exact by %v", api, method, shared(one.Hashes, two.Hashes), len(one.Hashes), two.Exact, two.Method)
			}
		}
		if stats := h.config.Counters.Stats(); [...]uint64{stats.Local, stats.Engine, stats.Bytes}[method] != 2*uint64(Other) {
			t.Errorf("by %v: %+v", method, stats)
		}
	}
}

// The "tenancy" and "LoRA" faults.
func TestSaltsAndAdaptersShareNothing(t *testing.T) {
	history := say("user", words(rand.New(rand.NewPCG(1, 1)), 300))
	for _, h := range []*Hasher{localHasher(builtInCodec(), NewCache(0)), NewHasher(HasherConfig{})} {
		seen := map[kv.LocalHash]bool{}
		for _, layout := range []kv.Hasher{{}, {Salt: "X"}, {Salt: "Y"}, {Adapter: "X"}, {Adapter: "Y"}} {
			layout.BlockSize = 16
			r := must(parse(Chat, `{"cache_salt":`+quote(layout.Salt)+`,"messages":[`+history+`]}`))
			b := h.Blocks(t.Context(), r, kv.Hasher{BlockSize: 16, Adapter: layout.Adapter})
			if seen[b.Hashes[0]] || b.Method == Local && !slices.Equal(b.Hashes, layout.AppendSaltedOnce(nil, must(builtInCodec().Tokens(nil, r)))) {
				t.Errorf("%+v by %v has wrong hashes", layout, b.Method)
			}
			seen[b.Hashes[0]] = true
		}
	}
}

func imageMessage(text, image string) string {
	return `{"role":"user","content":[{"type":"text","text":` + quote(text) + `},{"type":"image_url","image_url":{"url":"data:image/png;base64,` + image + `"}}]}`
}

func imageChat(image string) *Request {
	random := rand.New(rand.NewPCG(1, 1))
	return chatOf(say("system", words(random, 160)), imageMessage(words(random, 160), image), say("assistant", words(random, 160)))
}

// The "multimodal key" fault.
func TestAMatchStopsAtADifferentImage(t *testing.T) {
	parts := withTemplate(`{% for m in messages %}<|im_start|>{% for p in m.content %}{{ p.text if p.type == 'text' else '<tool_call>' }}{% endfor %}{% endfor %}`)
	// A template that takes strings gets the image before its message's text.
	for exact, codec := range map[int]*Codec{11: builtInCodec(), 21: parts} {
		h := localHasher(codec, NewCache(0))
		blocks := func(image string) Blocks { return h.Blocks(t.Context(), imageChat(image), sixteens) }
		a, again, b := blocks("AAAAsameend"), blocks("AAAAsameend"), blocks("BAAAsameend")
		if a.Exact != exact || again.Exact != exact || shared(a.Hashes, b.Hashes) != exact || !slices.Equal(a.Hashes, again.Hashes) || a.Counted() {
			t.Errorf("%d and %d exact and %d shared, want %d", a.Exact, again.Exact, shared(a.Hashes, b.Hashes), exact)
		}
	}
	h := NewHasher(HasherConfig{Remote: engineWith(builtInCodec())})
	if a, b := h.Blocks(t.Context(), imageChat("A"), sixteens), h.Blocks(t.Context(), imageChat("B"), sixteens); a.Method != Bytes || shared(a.Hashes, b.Hashes) > len(a.Hashes)*3/4 {
		t.Errorf("by %v, %d of %d blocks are shared", a.Method, shared(a.Hashes, b.Hashes), len(a.Hashes))
	}
}

func TestOnlyASureLengthIsCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := newRig(t, engineWith(builtInCodec()))
		g.adopt(builtInCodec())
		for _, c := range []struct {
			api     API
			body    string
			tokens  int
			counted bool
		}{
			{Completion, `{"prompt":"abc"}`, 3, true},
			{Completion, `{"prompt":[1,2]}`, 2, true},
			{Completion, `{"prompt":"abc","truncate_prompt_tokens":2}`, 2, true},
			{Completion, `{"prompt":"abc","truncate_prompt_tokens":-1}`, 3, false},
			{Completion, `{"prompt":[[1,2],[3,4,5]]}`, 5, false},
			{Responses, `{"input":"a"}`, 9, true},
			{Responses, `{"input":"a","truncation":"auto"}`, 9, false},
			{Chat, `{"messages":[],"chat_template_kwargs":{"a":1}}`, 3, false}, // Not yet checked,
			{Chat, `{"messages":[],"chat_template_kwargs":{"a":1}}`, 3, true},  // and now it is.
		} {
			if b := g.expect(must(parse(c.api, c.body)), Local, c.counted); b.Tokens != c.tokens {
				t.Errorf("%s: %d tokens, want %d", c.body, b.Tokens, c.tokens)
			}
		}
		g.expect(must(parse(Chat, `{"tool_choice":"none",`+sameChat[Chat][1:])), Local, false)
		g.expect(imageChat("A"), Local, false)
		g.expect(must(parse(Chat, `{"messages":7}`)), Bytes, false)
		if b := g.expect(must(parse(Responses, `{"previous_response_id":"r","input":"`+strings.Repeat("a", 99)+`"}`)), Bytes, false); b.Hashes != nil {
			t.Error("the end of a prompt was hashed as its start")
		}
		g.expectLog(0)
	})
}

func TestDisagreementIsScopedToItsShape(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const messages = `{% for m in messages %}{{ m.content }}{% endfor %}`
		theirs := withTemplate(`{{ 'other' if tools }}` + messages)
		g := newRig(t, engineWith(theirs))
		g.adopt(withTemplate(messages))
		g.expect(secretChat(), Local, true)
		r := must(parse(Chat, sameChat[Chat]))
		if b := g.expect(r, Engine, true); b.Tokens != len(must(theirs.Tokens(nil, r))) {
			t.Errorf("got %d tokens", b.Tokens)
		}
		g.expectLog(1, "chat with tools", "responses with tools", "messages with tools", "--tokenizer")
	})
}

func TestASampleCatchesAChangeAndItsEnd(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := newRig(t, engineWith(builtInCodec()))
		g.adopt(builtInCodec())
		g.engine.Store(new(engineWith(withTemplate("changed"))))
		g.expect(secretChat(), Local, true)
		g.expect(secretChat(), Engine, true)
		g.engine.Store(new(engineWith(builtInCodec())))
		for range agreementsToRecover - 1 {
			time.Sleep(longestPause)
			g.expect(secretChat(), Engine, true)
		}
		time.Sleep(longestPause)
		g.Blocks(t.Context(), secretChat(), sixteens)
		synctest.Wait()
		g.expect(secretChat(), Local, true)
		if g.expectLog(2, "differ", "agree"); g.config.Counters.Stats().Mismatches != 1 {
			t.Errorf("%+v", g.config.Counters.Stats())
		}
	})
}

func TestSamplesAreFewAndCopyTheBody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := newRig(t, func(ctx context.Context, r *Request) (Answer, error) {
			time.Sleep(time.Millisecond)
			return engineWith(builtInCodec())(ctx, r)
		})
		g.adopt(builtInCodec())
		g.calls.Store(0)
		for range 600 {
			body := []byte(secretChat().body.Raw())
			g.expect(must(Parse(Chat, body)), Local, true)
			clear(body)
			time.Sleep(100 * time.Millisecond)
		}
		if calls := g.calls.Load(); calls < 4 || calls > 10 {
			t.Errorf("%d checks in a minute", calls)
		}
		g.engine.Store(new(Remote(hang)))
		time.Sleep(longestPause)
		g.expect(secretChat(), Local, true) // Close must end this check, or the bubble never does.
	})
}

func TestAnEngineThatIsDownIsLeftAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g, start := newRig(t, hang), time.Now()
		for range 50 {
			g.expect(secretChat(), Bytes, false)
		}
		if waited := time.Since(start); waited != maxFailures*engineTimeout || g.calls.Load() != maxFailures {
			t.Errorf("waited %v for %d calls", waited, g.calls.Load())
		}
		time.Sleep(shortestBackoff)
		for range 10 { // One of them tries the engine again.
			go g.Blocks(t.Context(), secretChat(), sixteens)
		}
		if time.Sleep(engineTimeout + time.Second); g.calls.Load() != maxFailures+1 {
			t.Errorf("%d calls", g.calls.Load())
		}
		g.engine.Store(new(engineWith(builtInCodec())))
		time.Sleep(longestBackoff)
		g.expect(secretChat(), Engine, true)
		g.expect(secretChat(), Engine, true)
		g.expectLog(1, "bytes of requests", "deadline exceeded") // That no codec is loaded is for the caller to say.
	})
}

func TestAHangUpOrARefusalIsNoOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := newRig(t, hang)
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		g.Blocks(ctx, secretChat(), sixteens)
		g.engine.Store(new(Remote(func(context.Context, *Request) (Answer, error) { return Answer{}, ErrRefused })))
		g.expect(secretChat(), Bytes, false)
		g.engine.Store(new(engineWith(builtInCodec())))
		g.expect(secretChat(), Engine, true)
	})
}

func TestAdoptTrustsACodecThatCannotBeChecked(t *testing.T) {
	for _, failure := range []error{ErrNoRemote, errors.New("connection refused")} {
		synctest.Test(t, func(t *testing.T) {
			g := newRig(t, func(context.Context, *Request) (Answer, error) { return Answer{}, failure })
			g.adopt(builtInCodec())
			g.expect(secretChat(), Local, false)
			g.engine.Store(new(engineWith(builtInCodec())))
			time.Sleep(longestBackoff)
			g.expect(secretChat(), Local, false)
			g.expect(secretChat(), Local, true)
		})
	}
}

func TestATemplateThatFailsFallsToTheEngine(t *testing.T) {
	for _, source := range []string{"", "{% call f() %}{% endcall %}", "{{ raise_exception(messages[0].content) }}", "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"} {
		synctest.Test(t, func(t *testing.T) {
			g := newRig(t, engineWith(builtInCodec()))
			g.adopt(withTemplate(source))
			for range 3 {
				g.expect(secretChat(), Engine, true)
			}
			g.expect(must(parse(Completion, `{"prompt":"a"}`)), Local, true)
			if g.expectLog(1, "template"); g.config.Counters.Stats().TemplateFailures != 3 {
				t.Errorf("%+v", g.config.Counters.Stats())
			}
		})
	}
}

// fakeRoutes answers these paths as an engine that runs the built-in model
// does, and notes each call.
func fakeRoutes(calls *[]string, paths ...string) PostFunc {
	return func(_ context.Context, path string, body []byte) (int, []byte, error) {
		if *calls = append(*calls, path); !slices.Contains(paths, path) {
			return 404, nil, nil
		}
		r := must(ParseAs("", bytes.Replace(body, []byte(`"content":`), []byte(`"prompt":0,"content":`), 1)))
		if content := r.body.Get("content"); content.Present() {
			r.prompt = content
		}
		codec := builtInCodec().Under(Rules{Server: map[string]Server{"/v1/tokenize": SGLang, "/apply-template": LlamaCpp}[path]})
		tokens, err := codec.Tokens(nil, r)
		if err != nil {
			return 400, []byte("SECRET"), nil
		}
		list := strings.ReplaceAll(fmt.Sprint(tokens), " ", ",")
		return 200, fmt.Appendf(nil, `{"tokens":%s,"token_ids":%[1]s,"prompt":%s}`, list, quote(must(renderText(codec, r)))), nil
	}
}

func TestRemotesRestateEveryRequest(t *testing.T) {
	var calls []string
	requests := sampleRequests()
	for server, remote := range map[Server]Remote{
		VLLM:     VLLMRemote(fakeRoutes(&calls, "/tokenize"), Rules{}),
		SGLang:   SGLangRemote(fakeRoutes(&calls, "/v1/tokenize"), Rules{Server: SGLang}),
		LlamaCpp: LlamaCppRemote(fakeRoutes(&calls, "/tokenize", "/apply-template"), Rules{Server: LlamaCpp}),
	} {
		for _, r := range append(probes("m"), requests...) {
			if got, err := remote(t.Context(), r); !slices.Equal(server.truncate(r, got.Tokens, 0, 0), must(builtInCodec().Under(Rules{Server: server}).Tokens(nil, r))) {
				t.Errorf("server %d: %v for %s", server, err, r.body.Raw())
			}
		}
	}
	if n := len(slices.DeleteFunc(calls, func(path string) bool { return !strings.HasSuffix(path, "/render") })); n != len(renderRoutes) {
		t.Errorf("absent routes were tried %d times", n)
	}
	calls = nil
	must(VLLMRemote(fakeRoutes(&calls, "/v1/chat/completions/render", "/tokenize"), Rules{})(t.Context(), secretChat()))
	if !slices.Equal(calls, []string{"/v1/chat/completions/render"}) {
		t.Errorf("called %v", calls)
	}
}

func TestRemoteErrors(t *testing.T) {
	for _, c := range []struct {
		status int
		reply  string
		want   error // nil for an outage
	}{{404, "", ErrNoRemote}, {200, "<html>", ErrNoRemote}, {200, `{"tokens":["a"]}`, ErrNoRemote}, {200, `{"tokens":[]}`, ErrRefused}, {400, "SECRET", ErrRefused}, {503, "SECRET", nil}} {
		_, err := SGLangRemote(func(context.Context, string, []byte) (int, []byte, error) { return c.status, []byte(c.reply), nil }, Rules{Server: SGLang})(t.Context(), secretChat())
		if isOutage(err) != (c.want == nil) || c.want != nil && !errors.Is(err, c.want) || strings.Contains(err.Error(), "SECRET") {
			t.Errorf("%d %s: got %v", c.status, c.reply, err)
		}
	}
}
