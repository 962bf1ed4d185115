//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// A splitTest compares the answers of a fleet that splits with those of one engine.
type splitTest struct {
	clients
	// cold and warm are one engine's answers to a new prompt, and to the same one again.
	cold, warm map[question]outcome
	asked      int
}

func newSplitTest(t *testing.T, alone half) *splitTest {
	s := &splitTest{clients: startClients(t), cold: map[question]outcome{}, warm: map[question]outcome{}}
	alone.awaitHealth(t)
	for _, api := range clientAPIs {
		for _, stream := range []bool{false, true} {
			q, body := question{api, stream}, fresh()
			cold, warm := s.ask(alone.url, q, body), s.ask(alone.url, q, body)
			if cold.Error != "" || len(cold.Text) < 2*textBeforeHold || cold.Cached != 0 || warm.Cached == 0 || warm.said != cold.said {
				t.Fatalf("%v: one engine answers %+v, and then %+v", q, cold, warm)
			}
			s.cold[q], s.warm[q] = cold, warm
		}
	}
	return s
}

// next takes the APIs in turn.
func (s *splitTest) next(stream bool) question {
	s.asked++
	return question{clientAPIs[s.asked%len(clientAPIs)], stream}
}

func (s *splitTest) checkSaid(t *testing.T, q question, got outcome) {
	t.Helper()
	if want := s.cold[q].said; got.said != want {
		t.Errorf("%v:\n got %+v\nwant %+v", q, got, want)
	}
}

// checkSplit wants the reply of one engine, and the engines to count the work as that of a pair.
func (s *splitTest) checkSplit(t *testing.T, f *front, q question, body fields, want outcome) {
	t.Helper()
	p, d := f.serving(prefill), f.serving(decode)
	moved := func() int { return d.sum(t, `vllm:prompt_tokens_by_source_total\{.*external_kv_transfer.*`) }
	least := want.Input - want.Cached
	if p.atOnce { // It counts only the transfers that end well.
		moved, least = func() int { return p.sum(t, `sglang:kv_transfer_total_mb_count.*`) }, 1
	}
	before := moved()
	got := s.ask(f.url, q, body)
	if want.Prefiller, want.Worker = p.id, d.id; got != want {
		t.Errorf("%v:\n got %+v\nwant %+v", q, got, want)
		return
	}
	testenv.Await(t, "the engines to count a transfer", func() bool { return moved() >= before+least })
}

// checkLeases waits until the pair holds nothing, and wants that not to be the work of a lease's end.
func checkLeases(t *testing.T, p, d half) {
	t.Helper()
	testenv.Await(t, "the pair to hold no blocks", func() bool { return p.idle(t) && d.idle(t) })
	if !p.atOnce && (p.sum(t, `vllm:nixl_num_kv_expired_reqs_total.*`) > 0 || strings.Contains(p.output(), "Releasing expired KV blocks")) {
		t.Fatal("a lease has expired")
	}
}

// living tests a pair that nothing disturbs but its clients.
func (s *splitTest) living(t *testing.T, p, d half) {
	introduce(t, p, d)
	run := func(name string, test func(*testing.T, *front)) {
		t.Run(name, func(t *testing.T) {
			test(t, startFront(t, p, d))
			checkLeases(t, p, d)
		})
	}
	run("every API", func(t *testing.T, f *front) {
		for q := range s.cold {
			body := fresh()
			s.checkSplit(t, f, q, body, s.cold[q])
			s.checkSplit(t, f, q, body, s.warm[q])
		}
		if kinds := f.findings(t); slices.ContainsFunc(kinds, func(kind string) bool { return kind != "events_off" }) {
			t.Errorf("the router finds fault with the pair: %v", kinds)
		}
	})
	run("a client's own fields", func(t *testing.T, f *front) {
		// The first ends vLLM. The second has SGLang wait for a prefiller that is not there.
		own := fields{"kv_transfer_params": fields{"do_remote_prefill": true}}
		if p.atOnce {
			own = fields{"bootstrap_host": "127.0.0.1", "bootstrap_port": 1, "bootstrap_room": 1}
		}
		for _, headers := range []fields{nil, {"X-Stoker-Worker": f.serving(decode).id}} {
			for _, api := range clientAPIs {
				q, body := question{api, headers != nil}, fresh()
				maps.Copy(body, own)
				s.checkSaid(t, q, s.begin(f.url, q, body, headers)())
			}
		}
	})
	if !p.atOnce {
		run("a request that only the decoder refuses", func(t *testing.T, f *front) {
			for _, api := range clientAPIs {
				body := fresh()
				body["max_tokens"], body["max_output_tokens"] = 5000, 5000 // Over the context, but the prefiller is asked for one token.
				if got := s.ask(f.url, question{api, false}, body); got.Status != http.StatusBadRequest || !got.JSON {
					t.Errorf("%s: got %+v, want 400", api, got)
				}
			}
		})
	}
	for _, stage := range stages(p.atOnce)[1:] {
		run("a hang-up "+stage.name, func(t *testing.T, f *front) {
			ctx, hangUp := context.WithCancel(t.Context())
			defer hangUp()
			// A reply that went on would outlast the wait for an idle pair.
			body := fields{"model": "smol", "prompt": strings.Repeat(promptMark+" ", 200), "max_tokens": 3000, "ignore_eos": true, "stream": true}
			maps.Copy(body, fresh())
			ended := make(chan struct{})
			resume := stage.reach(t, f, func() {
				go func() {
					defer close(ended)
					if resp, err := f.post(ctx, "/v1/completions", body); err == nil {
						<-ctx.Done()
						resp.Body.Close()
					}
				}()
			})
			hangUp()
			<-ended
			resume()
		})
	}
}

// A stage is a point in a split request's life.
type stage struct {
	name string
	// reach has a request begun, and returns when it is held at the stage. Resume lets it go on.
	reach func(t *testing.T, f *front, begin func()) (resume func())
}

// holding returns the way to a stage at which the request waits at some gates.
func holding(points ...point) func(*testing.T, *front, func()) func() {
	return func(t *testing.T, f *front, begin func()) func() {
		var gates []*gate
		for _, at := range points {
			gates = append(gates, f.hold(t, at.role, at.moment))
		}
		begin()
		for _, g := range gates {
			g.await(t)
		}
		return func() {
			for _, g := range gates {
				g.open()
			}
		}
	}
}

// awaitingBlocks is the way to the stage at which the decoder waits for blocks that do not come.
func awaitingBlocks(t *testing.T, f *front, begin func()) (resume func()) {
	if f.relays[0].atOnce {
		resume = holding(point{prefill, arriving})(t, f, begin)
	} else {
		askDecoder := holding(point{decode, arriving})(t, f, begin)
		group := -f.serving(prefill).cmd.Process.Pid
		if err := syscall.Kill(group, syscall.SIGSTOP); err != nil {
			t.Fatal(err)
		}
		resume = sync.OnceFunc(func() { _ = syscall.Kill(group, syscall.SIGCONT) })
		t.Cleanup(resume)
		askDecoder()
	}
	testenv.Await(t, "the decoder to wait for blocks", func() bool { return f.serving(decode).awaitsBlocks(t) })
	return resume
}

var (
	beforehand = stage{"beforehand", func(_ *testing.T, _ *front, begin func()) func() { return begin }}
	inTransfer = stage{"during the transfer", awaitingBlocks}
	midStream  = stage{"in mid-stream", holding(point{decode, streaming})}
)

func inPrefill(atOnce bool) stage {
	if atOnce {
		return stage{"during prefill", holding(point{prefill, working}, point{decode, working})}
	}
	return stage{"during prefill", holding(point{prefill, working})}
}

func stages(atOnce bool) []stage {
	between := stage{"between the requests", holding(point{decode, arriving})}
	if atOnce {
		between.reach = holding(point{prefill, working}, point{decode, arriving})
	}
	return []stage{beforehand, inPrefill(atOnce), between, inTransfer, midStream}
}

// disturb ends the worker of a role when a question has come to a stage, and returns the answer.
func (s *splitTest) disturb(t *testing.T, f *front, q question, at stage, role string, end func(*relay)) outcome {
	t.Helper()
	var wait func() outcome
	t.Cleanup(func() {
		if wait != nil { // The next test must not get this one's answer.
			f.kill()
			wait()
		}
	})
	resume := at.reach(t, f, func() { wait = s.begin(f.url, q, fresh(), nil) })
	end(f.serving(role))
	resume()
	return wait()
}

// cuts closes the relay of either half at each stage. Those that are left must be able to serve.
func (s *splitTest) cuts(t *testing.T, engines ...half) {
	for _, at := range stages(engines[0].atOnce) {
		for _, role := range []string{prefill, decode} {
			streams := []bool{false, true}
			if at.name == midStream.name {
				streams = map[string][]bool{prefill: {true}, decode: slices.Repeat([]bool{true}, len(clientAPIs))}[role]
			}
			for _, stream := range streams {
				q := s.next(stream)
				t.Run(role+" is cut off "+at.name+"/"+q.String(), func(t *testing.T) {
					s.checkSaid(t, q, s.disturb(t, startFront(t, engines...), q, at, role, (*relay).close))
				})
			}
		}
		s.asked++ // So that each API meets each role, streamed and not.
	}
}

// kill kills an engine at a stage, wants the answer of one engine, and returns those that are left.
func (s *splitTest) kill(t *testing.T, role string, at stage, engines ...half) (left []half) {
	t.Run(role+" is killed "+at.name, func(t *testing.T) {
		f, q := startFront(t, engines...), s.next(true)
		s.checkSaid(t, q, s.disturb(t, f, q, at, role, (*relay).kill))
		engines = slices.DeleteFunc(slices.Clone(engines), func(h half) bool { return h == f.serving(role).half })
	})
	return engines
}

// killLast kills an engine without which nothing can be served, and wants an error that the clients can read.
func (s *splitTest) killLast(t *testing.T, role string, at stage, engines ...half) {
	t.Run("the last "+role+" is killed "+at.name, func(t *testing.T) {
		f := startFront(t, engines...)
		check := func(got outcome) {
			if !got.JSON || got.Status != http.StatusBadGateway && got.Status != http.StatusServiceUnavailable {
				t.Errorf("got %+v, want 502 or 503 with a body", got)
			}
		}
		check(s.disturb(t, f, s.next(true), at, role, (*relay).kill))
		for _, api := range clientAPIs {
			check(s.ask(f.url, question{api, false}, fresh()))
		}
	})
}

// startInTurn returns a function that starts either half of a vLLM pair, each time at the same side channel.
func startInTurn(t *testing.T, install, connector string) func(role string) half {
	ports := map[string]string{prefill: testenv.Port(t), decode: testenv.Port(t)}
	return func(role string) half {
		return vllm{install: install}.startHalf(t, role, ports[role], nixl(connector, role))
	}
}

func testInTurn(t *testing.T, connector string) {
	if !onOwnNetwork(t) {
		return
	}
	start := startInTurn(t, "vllm", connector)
	p, d := start(prefill), start(decode)
	s := newSplitTest(t, d)
	s.living(t, p, d)
	s.cuts(t, p, d)

	s.kill(t, prefill, inTransfer, p, d)
	p = start(prefill)
	introduce(t, p, d)
	t.Run("a restarted prefiller", func(t *testing.T) {
		q := s.next(false)
		s.checkSplit(t, startFront(t, p, d), q, fresh(), s.cold[q])
	})
	s.kill(t, decode, midStream, p, d)
	s.killLast(t, prefill, inPrefill(false), p)
}

func TestSplitByPulling(t *testing.T) { testInTurn(t, "NixlConnector") }

func TestSplitByPushing(t *testing.T) { testInTurn(t, "NixlPushConnector") }

// TestSplitOnTheNewestRelease pushes, since vLLM 0.36 matches the two requests by another id than 0.32 does.
func TestSplitOnTheNewestRelease(t *testing.T) {
	if !onOwnNetwork(t) {
		return
	}
	start := startInTurn(t, "vllm-new", "NixlPushConnector")
	p, d := start(prefill), start(decode)
	newSplitTest(t, d).living(t, p, d)
}

// testEcho asks for what only SGLang's prefiller knows, and for a list of prompts, which needs a list of rooms.
func testEcho(t *testing.T, alone half, f *front) {
	// ask returns the text and the tokens of each choice, and all their logprobs.
	ask := func(s server, body fields) (texts map[int64]string, logprobs []float64) {
		resp, err := s.post(t.Context(), "/v1/completions", body)
		if err != nil {
			t.Fatal(err)
		}
		defer resp.Body.Close()
		reply, _ := io.ReadAll(resp.Body)
		texts, tokens := map[int64]string{}, map[int64]string{}
		for line := range strings.Lines(string(reply)) {
			for _, choice := range gjson.Get(strings.TrimPrefix(line, "data: "), "choices").Array() {
				index := choice.Get("index").Int()
				texts[index] += choice.Get("text").Str
				for i, token := range choice.Get("logprobs.tokens").Array() {
					tokens[index] += "|" + token.Str
					logprobs = append(logprobs, choice.Get(fmt.Sprint("logprobs.token_logprobs.", i)).Float())
				}
			}
		}
		for index := range texts {
			texts[index] += tokens[index]
		}
		return texts, logprobs
	}
	for _, extra := range []fields{{}, {"stream": true}, {"prompt": []string{"One, two,", "Red, green,"}}} {
		body := fields{"model": "smol", "prompt": "Once upon a time", "echo": true, "logprobs": 1, "max_tokens": 3, "temperature": 0}
		maps.Copy(body, extra)
		want, wantLogprobs := ask(alone.server, body)
		got, logprobs := ask(f.server, body)
		if !maps.Equal(got, want) || len(logprobs) == 0 || !(completion{logprobs: logprobs}).equals(completion{logprobs: wantLogprobs}) {
			t.Errorf("%v:\n got %v %v\nwant %v %v", extra, got, logprobs, want, wantLogprobs)
		}
	}
}

// TestSplitAtOnce tests SGLang. Each engine takes 4 GB, so at most three run together.
func TestSplitAtOnce(t *testing.T) {
	if !onOwnNetwork(t) {
		return
	}
	alone, p, d := startSGLangHalf(t, ""), startSGLangHalf(t, prefill), startSGLangHalf(t, decode)
	s := newSplitTest(t, alone)
	s.living(t, p, d)
	t.Run("a prompt's logprobs", func(t *testing.T) { testEcho(t, alone, startFront(t, p, d)) })
	alone.kill()
	spare := startSGLangHalf(t, prefill)
	s.cuts(t, p, p, d, d)
	checkLeases(t, p, d)

	spare.awaitHealth(t)
	left := s.kill(t, prefill, inTransfer, p, spare, d)
	spare = startSGLangHalf(t, decode)
	spare.awaitHealth(t)
	left = s.kill(t, decode, midStream, append(left, spare)...)
	s.killLast(t, decode, inPrefill(true), left...)
}
