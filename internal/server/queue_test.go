package server_test

import (
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/observe/diagnose"
	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/sim/mock"
	"github.com/stoker-llm/stoker/internal/sim/workload"
)

func TestAFullQueueAnswers429(t *testing.T) {
	_, urls := startMocks(t, 1, mock.Config{Speedup: 1})
	r := start(t, urls, func(c *server.Config) { c.Route.MaxQueue = 2 })
	const requests = 20
	replies := make(chan reply, requests)
	for seed := range requests {
		go func() { replies <- r.post(chatPath, with(chat(words(seed, 12_000)), "stream", true)) }()
	}
	counts := map[int]int{}
	for range requests {
		got := <-replies
		counts[got.status]++
		if got.status == http.StatusTooManyRequests && (got.header.Get("Retry-After") == "" || got.get("error.type").Str != "rate_limit_error") {
			t.Errorf("refusal: %v %s", got.header, got.body)
		}
	}
	if counts[200] < 3 || counts[429] == 0 || float64(counts[429]) != r.metric("stoker_queue_refused_total") || counts[200]+counts[429] != requests {
		t.Errorf("statuses: %v", counts)
	}
}

func TestAnOverloadIsLoggedAndIsAFindingWhileItLasts(t *testing.T) {
	t.Parallel()
	_, urls := startMocks(t, 1, mock.Config{Speedup: 1})
	r := start(t, urls, fastPolls, func(c *server.Config) { c.Route.Objective.StrictTTFT = true })
	overloaded := func() bool {
		return slices.ContainsFunc(r.findings(), func(f diagnose.Finding) bool { return f.Kind == diagnose.Overloaded && f.Workers[0] == id(urls[0]) })
	}
	var clients sync.WaitGroup
	var refusal atomic.Pointer[reply]
	sent := 0
	r.await("a refusal and the finding", func() bool {
		sent++
		body := with(chat(words(sent, 4000)), "stream", true)
		clients.Go(func() {
			if got := r.post(chatPath, body); got.status != http.StatusOK {
				refusal.Store(&got)
			}
		})
		time.Sleep(30 * time.Millisecond) // The engine takes 200 ms for each.
		return refusal.Load() != nil && overloaded()
	})
	clients.Wait()
	if got := refusal.Load(); got.status != http.StatusTooManyRequests || got.header.Get("Retry-After") == "" {
		t.Errorf("refusal: %d %v %s", got.status, got.header, got.body)
	}
	wantText(t, r.lookUp(refusal.Load().header.Get("X-Request-Id"), "refused").Get("problem").Str, "overloaded")
	r.await("the end", func() bool { return !overloaded() })
	wantText(t, r.log.String(), "have been overloaded since", "the overload has ended")
}

func TestRecordingKeepsSharingAndNoText(t *testing.T) {
	path := filepath.Join(t.TempDir(), "trace.jsonl")
	recorder, err := workload.OpenRecorder(path)
	if err != nil {
		t.Fatal(err)
	}
	engines, urls := startMocks(t, 1, mock.Config{})
	r := start(t, urls, func(c *server.Config) { c.Recorder = recorder })
	first := r.ok(chatPath, chat("xylophone"+words(1, 3000)))
	r.post(chatPath, with(chat("refused"), "model", "absent"))
	r.ok(chatPath, with(chat("xylophone"+words(1, 3000), "fine", words(2, 1000)), "stream", true))
	r.await("both lines", func() bool { return r.metric("stoker_recorded_requests_total", "written") == 2 })
	if err := recorder.Close(); err != nil {
		t.Fatal(err)
	}
	source, err := (&workload.Flags{Trace: path, Speedup: 1}).Load("")
	if err != nil {
		t.Fatal(err)
	}
	requests := source.Requests
	if source.Model != "stoker-mock" || source.Ranks != 1 || source.BlockSize != engines[0].Config().BlockSize || source.CacheTokens != engines[0].Config().CacheTokens {
		t.Errorf("the recording names %q and %+v", source.Model, source.Fleet)
	}
	if got := requests[0]; got.InputTokens != int(first.get("usage.prompt_tokens").Int()) || got.OutputTokens != 4 {
		t.Errorf("recorded %d in and %d out for %s", got.InputTokens, got.OutputTokens, first.body)
	}
	if rate := requests.PooledHitRate(1<<20, 16); rate < 0.40 || rate > 0.44 {
		t.Errorf("the recording replays with hit rate %.2f, want about 3,000 in 7,000", rate)
	}
	if text, _ := os.ReadFile(path); strings.Contains(string(text), "xylophone") {
		t.Error("the recording holds text")
	}
}
