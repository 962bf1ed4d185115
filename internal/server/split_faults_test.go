package server_test

import (
	"net/http"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

// onFirst has whichever of the sides is first sent a request act on it, and then returns that side.
func onFirst(sides []*side, act func(*side, *http.Request)) (first func() *side) {
	var chosen atomic.Pointer[side]
	for _, s := range sides {
		s.before.Store(new(func(r *http.Request) {
			if chosen.CompareAndSwap(nil, s) {
				act(s, r)
			}
		}))
	}
	return chosen.Load
}

// ignore keeps a request from the engine until its client has left.
func ignore(r *http.Request) {
	<-r.Context().Done()
	panic(http.ErrAbortHandler)
}

func kill(s *side, r *http.Request) {
	go s.Close()
	ignore(r)
}

func without(sides []*side, gone *side) []*side {
	return slices.DeleteFunc(slices.Clone(sides), func(s *side) bool { return s == gone })
}

// wantRetries checks how many retries there have been, and that the pair took the blame for all of them or for none.
func (r *splitRig) wantRetries(all, unpaired int) {
	r.t.Helper()
	if a, u := r.metric("stoker_retries_total"), r.metric("stoker_retries_total", "unpaired"); int(a) != all || int(u) != unpaired {
		r.t.Errorf("there were %v retries, %v of them as unpaired; want %d and %d", a, u, all, unpaired)
	}
}

// wantBlamed checks that there has been one retry, for this worker's fault.
func (r *splitRig) wantBlamed(s *side) {
	r.t.Helper()
	r.wantRetries(1, 0)
	if !regexp.MustCompile(`trying another worker" \S+ worker=` + s.id + " ").MatchString(r.log.String()) {
		r.t.Errorf("the retry is not put down to %s", s.id)
	}
}

// These are the faults that users of other routers have reported. Some must wait for a time limit, so all run together.
func TestReportedFaultsOfSplitRequests(t *testing.T) {
	together(t, map[string]func(*testing.T){
		"the lease ends before the decoder reads":            leaseEndsBeforeTheRead,
		"siblings' blocks stay pinned":                       siblingsStayPinned,
		"the prefiller restarts between the halves":          prefillerRestarts,
		"the decoder crashes in its handshake":               decoderCrashesInHandshake,
		"a stream sticks on the decoder":                     sticksOnDecoder(chatPath, true),
		"a Responses stream sticks on the decoder":           sticksOnDecoder(responsesPath, true),
		"an unstreamed request sticks on the decoder":        sticksOnDecoder(chatPath, false),
		"min_tokens makes the prefiller refuse":              cappedDespite("min_tokens"),
		"max_completion_tokens is left uncapped":             cappedDespite("max_completion_tokens"),
		"a client leaves between the halves":                 clientLeavesBetween,
		"the prefiller fails and nobody cancels the decoder": prefillerFails,
		"the router waits for a prefiller with no decoder":   decoderIsUnreachable,
		"both engines stall at a high rate":                  highRate,
		"the halves never meet":                              halvesNeverMeet,
		"a pinned request loses its prefiller":               pinnedLosesPrefiller,
		"a hang-up never reaches vLLM's prefiller":           hangUpReachesBoth(pullFlow),
		"a hang-up never reaches SGLang's prefiller":         hangUpReachesBoth(sglangFlow),
	}, func(t *testing.T, test func(*testing.T)) { test(t) })
}

func leaseEndsBeforeTheRead(t *testing.T) {
	r := startSplit(t, mock.Config{NoRenewals: true}, 1, 1)
	r.d.Pause()
	body := asking(chatPath, 1, true)
	result, _ := r.inBackground(body)
	r.await("the blocks to be given up", func() bool { return r.p.Handovers().Freed == 1 })
	r.p.ExpireLeases()
	r.d.Resume()
	r.wantText(chatPath, body, result())
	r.settled()
}

func siblingsStayPinned(t *testing.T) {
	r := startSplit(t, pullFlow, 1, 1)
	if got := r.served(chatPath, with(asking(chatPath, 1, false), "n", 3)); got.prefiller() != "" {
		t.Error("a request for three choices was split")
	}
	r.settled()
}

func prefillerRestarts(t *testing.T) {
	r := startSplit(t, pullFlow, 1, 1)
	onFirst(r.decoders, func(*side, *http.Request) { restartWith(t, r.p.Server, func(*mock.Config) {}) })
	r.served(chatPath, asking(chatPath, 1, true))
	r.wantRetries(1, 1)
	r.settled(r.d)
}

func decoderCrashesInHandshake(t *testing.T) {
	r := startSplit(t, pullFlow, 1, 2)
	dead := onFirst(r.decoders, kill)
	r.served(chatPath, asking(chatPath, 1, false))
	r.wantBlamed(dead())
	r.settled(without(r.sides(), dead())...) // The other decoder has freed the blocks.
}

func sticksOnDecoder(path string, stream bool) func(*testing.T) {
	return func(t *testing.T) {
		r := startSplit(t, mock.Config{Push: true}, 1, 1)
		stuck := make(chan struct{})
		defer close(stuck)
		r.p.onRead.Store(new(func() { <-stuck }))
		r.served(path, asking(path, 1, stream))
		r.wantRetries(1, 1)
		r.settled(r.d)
	}
}

func cappedDespite(field string) func(*testing.T) {
	return func(t *testing.T) {
		r := startSplit(t, pullFlow, 1, 1)
		r.served(chatPath, with(asking(chatPath, 1, true), field, 8))
		r.wantRetries(0, 0)
		if p, d := r.p.last(), r.d.last(); p.Get(field).Exists() || p.Get("max_tokens").Raw != "1" || d.Get(field).Raw != "8" {
			t.Errorf("the halves are %s and %s", p.Raw, d.Raw)
		}
	}
}

func clientLeavesBetween(t *testing.T) {
	r := startSplit(t, pullFlow, 1, 1)
	reached := onFirst(r.decoders, func(_ *side, r *http.Request) { ignore(r) })
	_, hangUp := r.inBackground(asking(chatPath, 1, true))
	r.await("the decoder's turn", func() bool { return reached() != nil })
	hangUp()
	r.settled()
}

func prefillerFails(t *testing.T) {
	r := startSplit(t, sglangFlow, 2, 1)
	sick := onFirst(r.prefillers, func(s *side, _ *http.Request) {
		r.await("the decoder to join", func() bool { return s.Handovers().Rooms == 1 })
		s.Fail(chatPath, http.StatusInternalServerError)
	})
	r.served(chatPath, asking(chatPath, 1, true))
	r.wantBlamed(sick())
	r.settled()
	if seen := r.d.requests(); len(seen) != 2 || seen[0].Get("bootstrap_room").Raw == seen[1].Get("bootstrap_room").Raw {
		t.Errorf("the decoder had %v, want two rooms", seen)
	}
}

func decoderIsUnreachable(t *testing.T) {
	r := startSplit(t, sglangFlow, 1, 1, func(c *server.Config) { c.Fleet.PollInterval = time.Minute })
	r.d.Close()
	if got := r.post(chatPath, asking(chatPath, 1, true)); got.status != http.StatusServiceUnavailable && got.status != http.StatusBadGateway {
		t.Errorf("with no decoder the reply is %d %s", got.status, got.body)
	}
	r.settled(r.p)
}

func highRate(t *testing.T) {
	r := startSplit(t, mock.Config{Engine: mock.SGLang, CacheTokens: 2048, Speedup: 100}, 2, 2)
	var clients sync.WaitGroup
	for i := range 96 {
		clients.Go(func() { r.served(chatPath, asking(chatPath, i, i%2 == 0)) })
	}
	clients.Wait()
	r.wantRetries(0, 0)
	r.settled()
}

func halvesNeverMeet(t *testing.T) {
	r := startSplit(t, sglangFlow, 2, 2)
	r.warmUp()
	onFirst(r.decoders, func(_ *side, request *http.Request) { ignore(request) })
	r.served(chatPath, asking(chatPath, 1, true))
	r.wantRetries(1, 1)
	r.settled()
}

func pinnedLosesPrefiller(t *testing.T) {
	r := startSplit(t, sglangFlow, 2, 1)
	onFirst(r.prefillers, kill)
	body := asking(chatPath, 1, true)
	r.wantText(chatPath, body, r.post(chatPath, body, "X-Stoker-Worker", r.d.id))
}

func hangUpReachesBoth(config mock.Config) func(*testing.T) {
	return func(t *testing.T) {
		r := startSplit(t, config, 1, 1)
		r.p.Pause()
		_, hangUp := r.inBackground(asking(chatPath, 1, false))
		r.await("the prefill", func() bool { s := r.p.Stats(); return s.Waiting+s.Running > 0 })
		hangUp()
		r.settled()
		r.wantRetries(0, 0)
	}
}

func TestAFailedTransferBlamesNeitherWorker(t *testing.T) {
	together(t, bothEngines, func(t *testing.T, config mock.Config) {
		r := startSplit(t, config, 1, 1)
		sent := 0
		everyRequest(func(path string, body object) {
			var failed atomic.Bool
			r.p.onRead.Store(new(func() {
				if !failed.Swap(true) {
					panic(http.ErrAbortHandler)
				}
			}))
			again := r.served(path, body)
			sent++
			r.wantRetries(sent, sent)
			// A success also keeps the two from being set apart.
			if sound := r.served(path, body); strings.Count(again.body, "\n\n") != strings.Count(sound.body, "\n\n") {
				t.Errorf("%s has events of the failed attempt: %s", path, again.body)
			}
		})
		r.await("the reservations to end", func() bool { return r.inFlight() == 0 })
	})
}

func TestAPairThatCannotWorkServesPlainRequests(t *testing.T) {
	together(t, map[string]func(*testing.T, *splitRig){
		"the prefiller refuses": func(_ *testing.T, r *splitRig) { r.p.Fail(chatPath, http.StatusBadRequest) },
		"the prefiller names no blocks": func(t *testing.T, r *splitRig) {
			gateway := startGateway(t, []string{r.p.URL()}, replacing(`"remote_block_ids"`, `"other"`))
			r.rig = start(t, []string{gateway + ",role=prefill", r.d.Spec()}, alwaysSplit)
		},
	}, func(t *testing.T, spoil func(*testing.T, *splitRig)) {
		r := startSplit(t, pullFlow, 1, 1)
		spoil(t, r)
		for seed := range 5 {
			if got := r.served(chatPath, asking(chatPath, seed, seed%2 == 0)); got.prefiller() != "" || got.worker() != r.d.id {
				t.Errorf("the reply has the headers %v", got.header)
			}
		}
		r.wantRetries(3, 3) // By then they are kept apart.
		r.settled(r.d)
	})
}

func TestAClientsMistakeLeavesNoBlocks(t *testing.T) {
	together(t, map[string]mock.Config{"pull": pullFlow, "push": {Push: true}}, func(t *testing.T, config mock.Config) {
		config.MaxContext = 1000
		r := startSplit(t, config, 1, 1)
		for i, path := range []string{chatPath, completionsPath, messagesPath} { // The prefiller has room for its one token.
			if got := r.post(path, with(asking(path, i, i == 0), "max_tokens", 999)); got.status != http.StatusBadRequest {
				t.Errorf("%s gave %d %s", path, got.status, got.body)
			}
		}
		r.settled(r.p)
	})
}

func TestPushedBlocksAreTakenByAnotherDecoder(t *testing.T) {
	t.Parallel()
	r := startSplit(t, mock.Config{Push: true}, 1, len(generatingPaths)+1)
	for i, path := range generatingPaths {
		onFirst(r.prefillers, func(*side, *http.Request) {
			for _, d := range r.decoders {
				if r.workers()[d.id].InFlight == 1 {
					d.Close()
				}
			}
		})
		r.served(path, asking(path, i, false))
		r.settled(r.p)
	}
	r.wantRetries(len(generatingPaths), 0)
}

func TestNoHalfIsSentTwice(t *testing.T) {
	together(t, bothEngines, func(t *testing.T, config mock.Config) {
		r := startSplit(t, config, 1, 2)
		for _, d := range r.decoders { // Each is left with a kept connection.
			r.served(chatPath, asking(chatPath, 1, false), "X-Stoker-Worker", d.id)
		}
		dropped := onFirst(r.decoders, func(*side, *http.Request) { panic(http.ErrAbortHandler) })
		r.served(chatPath, asking(chatPath, 2, false))
		if seen := dropped().requests(); len(seen) > 2 && seen[1].Raw == seen[2].Raw {
			t.Errorf("the decoder was twice sent %s", seen[1].Raw)
		}
		r.settled()
	})
}

// warmUp has every worker serve, since the silence of one that never has is borne for much longer.
func (r *splitRig) warmUp() {
	r.examined(len(r.sides()))
	for i, s := range slices.Repeat(r.sides(), 3) {
		r.ok(chatPath, asking(chatPath, 100+i, true), "X-Stoker-Worker", s.id)
	}
}

func TestARequestLeavesItsPrefiller(t *testing.T) {
	type trouble struct {
		mock.Config
		act func(*splitRig, *side, *http.Request)
	}
	cases := map[string]trouble{}
	for name, config := range bothEngines {
		cases[name+" dies"] = trouble{config, func(_ *splitRig, s *side, r *http.Request) { kill(s, r) }}
		cases[name+" freezes"] = trouble{config, func(_ *splitRig, s *side, _ *http.Request) { s.Pause() }}
		cases[name+" is drained"] = trouble{config, func(r *splitRig, s *side, request *http.Request) {
			r.Fleet.Worker(s.id).DrainWithin(0)
			ignore(request)
		}}
	}
	together(t, cases, func(t *testing.T, c trouble) {
		r := startSplit(t, c.Config, 2, 1, impatient)
		r.warmUp()
		left := onFirst(r.prefillers, func(s *side, request *http.Request) { c.act(r, s, request) })
		r.served(chatPath, asking(chatPath, 1, true))
		r.wantBlamed(left())
		r.settled(without(r.sides(), left())...)
	})
}

func TestSGLangsPrefillerIsNotBlamedForItsDecoder(t *testing.T) {
	together(t, map[string]func(*splitRig, *side){
		"it freezes": func(_ *splitRig, d *side) { d.Pause() },
		"it dies in the transfer": func(r *splitRig, d *side) {
			for _, p := range r.prefillers {
				p.onRead.Store(new(d.Close))
			}
		},
	}, func(t *testing.T, spoil func(*splitRig, *side)) {
		r := startSplit(t, sglangFlow, 2, 2, impatient)
		r.warmUp()
		lost := onFirst(r.decoders, func(d *side, _ *http.Request) { spoil(r, d) })
		r.served(chatPath, asking(chatPath, 1, true))
		r.wantBlamed(lost())
		r.settled(without(r.sides(), lost())...)
	})
}

func TestASplitStreamOutlivesItsDecoder(t *testing.T) {
	together(t, bothEngines, func(t *testing.T, config mock.Config) {
		config.IgnoreContinue = true // So the sequel must give its prompt as tokens.
		r := &splitRig{one: startSide(t, config, gauge.NoRole), p: startSide(t, config, gauge.Prefill)}
		config.Role = gauge.Decode
		f, atOnce := startFaultyAs(t, 2, config), config.Engine == mock.SGLang
		r.rig = start(t, []string{r.p.Spec(), f.urls[0] + ",role=decode", f.urls[1] + ",role=decode"}, alwaysSplit)
		body := with(asking(chatPath, 1, true), "vllm_xargs", object{"kv_transfer_params": "own"})
		f.expect(fault{6, die})
		got, want := outcomeOf(r.ok(chatPath, body).body), r.expected(chatPath, body)
		if got.text != want.text || got.failure != "" || gjson.Get(got.usage, "total_tokens").Raw != gjson.Get(want.usage, "total_tokens").Raw {
			t.Errorf("got %+v, want %+v", got, want)
		}
		sequel := gjson.Parse(f.seen()[len(f.seen())-1])
		if !sequel.Get("kv_transfer_params.prompt_token_ids").Exists() && !atOnce || sequel.Get("bootstrap_room").Exists() != atOnce || strings.Contains(sequel.Raw, `"own"`) {
			t.Errorf("the sequel is %s", sequel.Raw)
		}
		if n := r.metric("stoker_migrations_total"); n != 1 {
			t.Errorf("there were %v migrations", n)
		}
		r.settled(r.p)
	})
}
