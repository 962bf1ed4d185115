package activity

import (
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/observe/misses"
	"github.com/stoker-llm/stoker/internal/route"
)

// A router gives a Log its counts.
type router struct{ queued, waited, hits atomic.Int64 }

func (r *router) watch(tb testing.TB) *Log {
	l := Watch(Config{
		Expects: func(_ time.Time, model string) bool { return model == "m" },
		Stats:   func() route.Stats { return route.Stats{Queued: int(r.queued.Load()), Waited: uint64(r.waited.Load())} },
		Tokens: func() misses.Account {
			n := r.hits.Load()
			return misses.Account{PromptTokens: 3 * n, Hit: n, Evicted: 2 * n}
		},
	})
	tb.Cleanup(l.Close)
	return l
}

func report(status int, ttft time.Duration) *dispatch.Report {
	now := time.Now()
	r := &dispatch.Report{
		Status: status, Arrived: now.Add(-ttft), Ended: now, CachedTokens: -1, Worker: "w", Model: "m",
		Attempts: 1, Tries: []dispatch.Try{{Worker: "w", Result: dispatch.Served}},
		Request: &route.Request{Model: "m"}, Reservation: &route.Reservation{Candidates: 2, Occupancy: 1, PromptTokens: 1000},
	}
	if ttft > 0 {
		r.FirstToken = now
	}
	return r
}

func decide(r *dispatch.Report) (d decision) {
	d.take(r)
	return d
}

func summary(t *testing.T, l *Log, window string) Summary {
	t.Helper()
	synctest.Wait()
	s, err := l.Summary(window)
	if err != nil {
		t.Fatal(err)
	}
	return s
}

func TestEachRequestIsCountedOnceInEveryWindow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var r router
		l := r.watch(t)
		for _, status := range []int{200, 200, 429, 502, 503, 400, 499} {
			l.Observe(report(status, 0))
			r.hits.Add(10)
			r.waited.Add(1)
			time.Sleep(7 * time.Second)
		}
		r.queued.Store(9) // A burst shorter than a step.
		time.Sleep(700 * time.Millisecond)
		r.queued.Store(2)
		time.Sleep(10300 * time.Millisecond)
		want := Point{
			AtMS: time.Now().UnixMilli(), Seconds: 60, Requests: 7, Served: 2, Refused: 1, Failed: 2, ClientErrors: 2,
			Tokens: misses.Account{PromptTokens: 210, Hit: 70, Evicted: 140}, QueuePeak: 9, Waited: 7,
		}
		for _, window := range []string{"", "5m", "1h", "24h"} {
			if s := summary(t, l, window); s.Total != want || len(s.Points) != 10 || s.Queued != 2 {
				t.Errorf("window %q has %d points, %d queued and\n%+v, want 10, 2 and\n%+v", window, len(s.Points), s.Queued, s.Total, want)
			}
		}
		if _, err := l.Summary("week"); err == nil || !strings.Contains(err.Error(), "week") {
			t.Errorf("an unknown window gave %v", err)
		}
	})
}

func TestHistoryKeepsJustItsWindow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := new(router).watch(t)
		for range 26 * 60 {
			time.Sleep(time.Second)
			l.Observe(report(200, 0))
			time.Sleep(59 * time.Second)
		}
		for window, minutes := range map[string]uint64{"5m": 5, "1h": 60, "24h": 24 * 60} {
			s := summary(t, l, window)
			inOrder := slices.IsSortedFunc(s.Points, func(a, b Point) int { return int(a.AtMS - b.AtMS) })
			if s.Total.Requests != minutes || s.Total.Seconds != s.WindowSeconds || len(s.Points) > 73 || !inOrder {
				t.Errorf("window %s has %d points (in order: %v) and %+v", window, len(s.Points), inOrder, s.Total)
			}
		}
	})
}

func TestPercentilesAreWithinTheStatedError(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for range 200 {
		var counted latencies
		exact := make([]float64, 1+random.IntN(500))
		for i := range exact {
			d := time.Duration(math.Pow(10, 5.1+7*random.Float64())) // From 0.13 ms to 21 minutes.
			counted.add(d)
			exact[i] = milliseconds(d)
		}
		slices.Sort(exact)
		p := counted.percentiles()
		for percent, got := range map[int]float64{50: p.P50, 90: p.P90, 99: p.P99} {
			if want := exact[(len(exact)*percent+99)/100-1]; math.Abs(got/want-1) > 0.05 {
				t.Fatalf("p%d of %d times = %v, want %v", percent, len(exact), got, want)
			}
		}
	}
	var extremes latencies
	extremes.add(1)
	extremes.add(math.MaxInt64)
	if extremes[0] != 1 || extremes[bins-1] != 1 {
		t.Error("extreme times are not in the end bins")
	}
}

func TestTroubleOutlastsLaterSuccesses(t *testing.T) {
	l := new(router).watch(t)
	retried := report(200, 0)
	retried.Retries = 1
	for _, r := range []*dispatch.Report{report(502, 0), report(400, 0), retried} {
		l.Observe(r)
	}
	for i := range 1000 {
		r := report(200, 20*time.Millisecond)
		r.ID, r.CachedTokens = strconv.Itoa(i), i
		l.Observe(r)
	}
	got := l.Decisions()
	if len(got.Latest) != mostShown {
		t.Fatalf("%d decisions were kept", len(got.Latest))
	}
	for i, d := range got.Latest {
		if d.ID != strconv.Itoa(999-i) || *d.CachedTokens != 999-i || d.TTFTMS != 20 || d.Outcome != "served" {
			t.Errorf("decision %d is %+v", i, d)
		}
	}
	if len(got.Troubled) != 2 || got.Troubled[0].Retries != 1 || got.Troubled[1].Outcome != "failed" || got.Troubled[1].CachedTokens != nil {
		t.Errorf("the troubled ones are %+v", got.Troubled)
	}
}

func TestWhy(t *testing.T) {
	fetching := func(cached int) func(*decision) {
		return func(d *decision) {
			d.held, d.elsewhere, d.expected, d.fetched, d.fetchedFrom, d.cached = 100, 800, 800, 700, "b", cached
			d.counted = true
		}
	}
	for want, edit := range map[string]func(*decision){
		"No worker held any of the prompt, so load decided: this one was idle.":     func(*decision) {},
		"It held 90% of the prompt; the next best held none.":                       func(d *decision) { d.confirmed, d.predicted, d.held = 900, 900, 900 },
		"It held 90% of the prompt, 50% in host memory or on disk":                  func(d *decision) { d.confirmed, d.predicted, d.held = 400, 400, 900 },
		"A request just before had sent 50% of the prompt here":                     func(d *decision) { d.predicted = 500 },
		"Earlier requests had sent under 1% of the prompt here":                     func(d *decision) { d.predicted, d.blind = 5, true },
		"Another worker held more of the prompt (80% against 10%)":                  func(d *decision) { d.held, d.elsewhere = 100, 800 },
		"the same 10% of the prompt, so load decided: this one had 2 in flight":     func(d *decision) { d.held, d.elsewhere, d.occupancy = 100, 100, 3 },
		"the better choice. Its store was asked to fetch 70% of the prompt from b.": fetching(784),
		"from b, but the engine computed some of that.":                             fetching(400),
		"from b, but the engine computed that.":                                     fetching(100),
		"Pinned here":                                                               func(d *decision) { d.pinned, d.candidates = true, 1 },
		"The only worker":                                                           func(d *decision) { d.candidates = 1 },
		"It generates no text":                                                      func(d *decision) { d.light = true },
		"An earlier attempt failed":                                                 func(d *decision) { d.migrations = 1 },
		"Finding a worker took 1.5 s":                                               func(d *decision) { d.wait = 1_500_000 },
		"b held more of the prompt (80% against 10%), but it was draining.": func(d *decision) {
			d.held, d.candidates, d.barred = 100, 1, route.Barred{Worker: "b", Tokens: 800, By: route.BarDraining}
		},
	} {
		d := decide(report(200, 0))
		if edit(&d); !strings.Contains(d.why("predictive"), want) {
			t.Errorf("got %q, want %q", d.why("predictive"), want)
		}
	}
	// A baseline must not be said to have weighed the cache.
	if d := decide(report(200, 0)); !strings.HasPrefix(d.why("random"), "Chosen by the random policy.") {
		t.Errorf("under another policy: %q", d.why("random"))
	}
}

func TestEachRefusalHasItsOwnSentence(t *testing.T) {
	l := new(router).watch(t)
	for _, c := range []struct {
		status     int
		code, want string
	}{
		{400, "invalid_json", "not valid"}, {401, "invalid_api_key", "API key"}, {404, "model_not_found", "no worker has"},
		{429, "queue_full", "queue was full"}, {429, "overloaded", "overloaded"}, {429, "rate_limit_exceeded", "rate limit"}, {429, "router_full", "memory"},
		{499, "client_closed_request", "client left"}, {503, "no_worker", "No worker of its model"}, {418, "a_new_code", "418 and the code a_new_code"},
	} {
		l.Observe(&dispatch.Report{ID: c.code, Status: c.status, Refusal: c.code, Model: "a client's text"})
		listed, found := l.Decisions().Latest[0], l.Find(c.code, nil).Latest[0]
		if !strings.Contains(listed.Why, c.want) || listed.Model != "" || found.Problem != listed.Why || found.Error != c.code || found.Model != "a client's text" {
			t.Errorf("%s is listed as %+v, and found as %+v", c.code, listed, found)
		}
	}
}

func TestObserveDoesNotAllocate(t *testing.T) {
	l, r := new(router).watch(t), report(502, time.Second)
	if n := testing.AllocsPerRun(1000, func() { l.Observe(r) }); n != 0 {
		t.Errorf("%v allocations a request", n)
	}
}
