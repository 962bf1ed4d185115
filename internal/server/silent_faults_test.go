package server_test

import (
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

// shortGuesses makes predictions expire, and silence show, within a test's time.
func shortGuesses(c *server.Config) { c.Route.PredictedTTL = time.Second }

func TestFaultEventLag(t *testing.T) {
	t.Parallel()
	// With this lag, only the router's own decisions can keep the siblings together.
	_, urls := startMocks(t, 4, mock.Config{Speedup: 1, EventLag: time.Hour})
	r := start(t, urls, func(c *server.Config) { c.Route.PredictedTTL = time.Minute })
	prefix := words(1, 8000)
	homes := make([]string, 8)
	var sent sync.WaitGroup
	for i := range homes {
		sent.Go(func() { homes[i] = r.ok(chatPath, with(chat(prefix+words(10+i, 50)), "stream", true)).worker() })
	}
	sent.Wait()
	if got := r.cached(chat(prefix), homes[0]); got.Device != 0 || len(slices.Compact(slices.Clone(homes))) != 1 {
		t.Errorf("the siblings went to %v, of which the first holds %+v", homes, got)
	}

	r = start(t, urls, shortGuesses)
	home := r.ok(chatPath, with(chat(prefix), "stream", true)).worker()
	r.await("the unconfirmed guess to expire", func() bool { return r.cached(chat(prefix), home).Predicted == 0 })
}

// The router hears another engine's events, so none is ever of a prompt that it sent.
func TestFaultHashMismatchRaisesAWarning(t *testing.T) {
	t.Parallel()
	_, urls := startMocks(t, 2, mock.Config{})
	r := startCold(t, nil)
	events := r.do(http.MethodGet, urls[1]+"/kv_event_sources", nil).get("0.endpoint").Str
	r = start(t, []string{urls[0] + ",replay=off,events=" + events}, shortGuesses)
	for seed := range 12 {
		r.do(http.MethodPost, urls[1]+chatPath, chat(words(100+seed, 100)))
		r.ok(chatPath, with(chat(words(seed, 100)), "stream", true))
	}
	r.await("the warning", func() bool {
		return r.metric("stoker_worker_mismatched_ranks") == 1 && strings.Contains(r.log.String(), "events never match")
	})
}

func TestFaultDataParallelRanksThatStaySilent(t *testing.T) {
	t.Parallel()
	// Ranks 1 to 3 dial port 0, where nobody can listen.
	engines, urls := startMocks(t, 1, mock.Config{Ranks: 4, NoReplay: true, Events: []string{"tcp://*:0", "tcp://127.0.0.1:0", "tcp://127.0.0.1:0", "tcp://127.0.0.1:0"}})
	r, worker := startCold(t, urls, shortGuesses), id(urls[0])
	r.await("rank 0's subscription", func() bool { return r.Fleet.Ready() && engines[0].RankStats(0).Subscribers == 1 })
	seed := 0
	burst := func() {
		var sent sync.WaitGroup
		for range 16 {
			seed++
			body := with(chat(words(seed, 100)), "stream", true)
			sent.Go(func() { r.ok(chatPath, body) })
		}
		sent.Wait()
	}
	r.await("the three to be flagged", func() bool {
		burst()
		time.Sleep(200 * time.Millisecond)
		return slices.Equal(r.workers()[worker].SilentRanks, []uint32{1, 2, 3})
	})
	for rank := 1; rank < 4; rank++ {
		before := engines[0].RankStats(rank).Served
		r.await("a flagged rank to get traffic", func() bool { burst(); return engines[0].RankStats(rank).Served > before })
	}
}

func TestFaultMultimodalKey(t *testing.T) {
	_, urls := startMocks(t, 1, mock.Config{})
	r, worker := start(t, urls), id(urls[0])
	const before, after = 800, 1600 // Tokens around the image.
	body := func(image string) object {
		return with(chat(), "messages", []object{
			{"role": "system", "content": words(1, before)},
			{"role": "user", "content": []object{
				{"type": "image_url", "image_url": object{"url": "data:image/png;base64," + image}},
				{"type": "text", "text": words(2, after)},
			}},
		})
	}
	r.await("the same image to match in full", func() bool {
		r.ok(chatPath, body("AAAAsameend0"))
		got := r.cached(body("AAAAsameend0"), worker)
		return got.Device >= before-16 && got.Predicted >= before+after-16
	})
	if got := r.cached(body("BAAAsameend0"), worker); got.Device < before-16 || max(got.Device, got.Predicted) > before+16 {
		t.Errorf("with another image after %d tokens, the match is %+v", before, got)
	}
}

// TestFaultLoadAccounting has the routes that a mock engine serves.
func TestFaultLoadAccountingOnTheOtherRoutes(t *testing.T) {
	const requests, workers = 48, 4
	for _, path := range []string{"/v1/responses/input_tokens", "/v1/tokenize", "/detokenize", "/v1/detokenize", "/rerank", "/v2/rerank", "/score"} {
		t.Run(path, func(t *testing.T) {
			held := make(chan struct{})
			var urls []string
			for range workers {
				urls = append(urls, startStub(t, func(w http.ResponseWriter, req *http.Request) {
					if req.Header.Get("X-Hold") != "" {
						<-held
					}
					_, _ = io.WriteString(w, "{}")
				}).URL)
			}
			r := start(t, urls)
			var sent sync.WaitGroup
			defer sent.Wait()
			release := sync.OnceFunc(func() { close(held) })
			defer release()
			for range requests {
				sent.Go(func() { r.ok(path, object{"model": "m", "input": words(1, 40)}, "X-Hold", "1") })
			}
			r.await("all to be counted", func() bool { return r.inFlight() == requests })
			for _, w := range r.workers() {
				if w.InFlight < requests/workers/2 {
					t.Errorf("%s has only %d of %d requests", w.ID, w.InFlight, requests)
				}
			}
			release()
			r.await("all to be released", func() bool { return r.inFlight() == 0 })
		})
	}
}
