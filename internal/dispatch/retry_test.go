package dispatch

import (
	"maps"
	"slices"
	"testing"
	"time"
)

func TestHowFarEachFaultIsRetried(t *testing.T) {
	for name, c := range map[string]struct {
		fault          Fault
		workers, tries int
		limits         Limits
		counts         map[string]int
	}{
		"a break":                      {Broken, 8, 4, DefaultLimits, map[string]int{"broken": 3}},
		"a stall":                      {Stalled, 8, 4, DefaultLimits, map[string]int{"stalled": 3}},
		"an error":                     {Errored, 8, 4, DefaultLimits, map[string]int{"error": 3}},
		"a 429":                        {Declined, 8, 4, DefaultLimits, map[string]int{"error": 3}},
		"an abort":                     {Aborted, 8, 4, DefaultLimits, map[string]int{"broken": 3}},
		"a hopeless one":               {Hopeless, 8, 1, DefaultLimits, map[string]int{}},
		"retries are off":              {Broken, 8, 1, Limits{}, map[string]int{}},
		"no connection costs no retry": {Unreachable, 20, 16, Limits{}, map[string]int{"unreachable": 15}},
		"nor does a drain":             {Drained, 20, 16, Limits{}, map[string]int{"broken": 15}},
		"the only worker":              {Broken, 1, 1, DefaultLimits, map[string]int{}},
		"an error never goes back":     {Errored, 2, 2, DefaultLimits, map[string]int{"error": 1}},
		"a break may, by turns":        {Broken, 2, 4, DefaultLimits, map[string]int{"broken": 3}},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, c.workers, c.limits)
			tried := r.failAll(prompt(100), always(c.fault))
			distinct := len(slices.Compact(slices.Sorted(slices.Values(tried))))
			if len(tried) != c.tries || distinct != min(c.tries, c.workers) || len(slices.Compact(tried)) != c.tries || !maps.Equal(r.counts, c.counts) {
				t.Errorf("tried %v, and counted %v", tried, r.counts)
			}
		})
	}
}

func TestAPinnedRequestNeverMovesAndAListIsNeverLeft(t *testing.T) {
	r := newRig(t, 5, DefaultLimits)
	pinned := prompt(100)
	pinned.Pin = "w2"
	if tried := r.failAll(pinned, always(Unreachable)); !slices.Equal(tried, []string{"w2"}) {
		t.Errorf("a pinned request went to %v", tried)
	}
	for _, begun := range []bool{false, true} {
		limited := prompt(100)
		limited.Only = []string{"w1", "w3"}
		tried := r.failAll(limited, func(n int) Failure { return Failure{Fault: Errored, Begun: begun} })
		if slices.Sort(tried); !slices.Equal(tried, limited.Only) {
			t.Errorf("a request for %v went to %v", limited.Only, tried)
		}
	}
}

func TestHowFarAStreamIsMigrated(t *testing.T) {
	for name, c := range map[string]struct {
		bytes  int // Of new text in each attempt.
		limits Limits
		tries  int
	}{
		"while it gets somewhere":     {progressBytes, DefaultLimits, 9},
		"when it only kills engines":  {progressBytes - 1, DefaultLimits, 4},
		"once, with retries off":      {1, Limits{MaxMigrations: 8}, 2},
		"not with migration off":      {progressBytes, Limits{MaxRetries: 3}, 1},
		"whatever the budget is left": {progressBytes, Limits{MaxRetries: 3, MaxMigrations: 2}, 3},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, 3, c.limits)
			r.budget.balance, r.budget.at = -1000, r.now
			tried := r.failAll(prompt(100), func(n int) Failure { return Failure{Begun: true, TextBytes: n * c.bytes} })
			if len(tried) != c.tries || r.counts["continued true"] != c.tries-1 || r.counts["continued false"] != 1 {
				t.Errorf("tried %v, and counted %v", tried, r.counts)
			}
		})
	}
}

func TestWhoIsBlamed(t *testing.T) {
	for fault, want := range map[Fault][3]int{ // Misses; failures once another has served it; and failures to connect.
		Broken: {1, 1, 0}, Stalled: {1, 1, 0}, Errored: {1, 1, 0}, Refused: {1, 1, 0},
		Declined: {1, 0, 0}, Lacking: {1, 0, 0}, Aborted: {1, 0, 0}, Drained: {}, Unreachable: {0, 0, 1},
	} {
		for _, served := range []bool{true, false} {
			r := newRig(t, 2, DefaultLimits)
			call := r.begin(prompt(100))
			first := r.reserve(call)
			first.Fail(r.now, Failure{Fault: fault})
			w := first.Worker.(*fakeWorker)
			call.Retry()
			second := r.reserve(call)
			second.Finish(r.now, served)
			second.Finish(r.now, served)
			call.End(r.now, 200)
			want := want
			if !served {
				want[1] = 0
			}
			if got := [3]int{w.missed, w.failed, w.unreachable}; got != want || (second.Worker.(*fakeWorker).succeeded == 1) != served {
				t.Errorf("fault %d, served %v: got %v, want %v", fault, served, got, want)
			}
		}
	}
}

func TestASequelPassesOverWorkersThatDoNotSuit(t *testing.T) {
	for _, suited := range []string{"w1", "w2", "w3", "none"} {
		r := newRig(t, 4, DefaultLimits)
		req := prompt(100)
		req.Priority, req.Tenant = 7, "t"
		call := r.begin(req)
		for id, w := range r.workers {
			w.SetRoutable(id == "w0")
		}
		r.reserve(call).Fail(r.now, Failure{Begun: true, TextBytes: 10})
		for _, w := range r.workers {
			w.SetRoutable(true)
		}
		sequel := Sequel{Request: prompt(110), Suits: func(w Worker) bool { return w.(*fakeWorker).ID() == suited }}
		call.Continue(sequel)
		attempt, err := call.Reserve(r.now, func() {})
		if (err == nil) == (suited == "none") || err == nil && (attempt.WorkerID() != suited || r.held() != 1) || sequel.Request.Priority != 7 || sequel.Request.Tenant != "t" {
			t.Errorf("with %s suited, got %+v, %v", suited, attempt, err)
		}
		call.End(r.now, 200)
	}
}

func TestARewordedSeamIsTriedAgainOnTheSameWorkerForNothing(t *testing.T) {
	r := newRig(t, 1, Limits{})
	call := r.begin(prompt(100))
	if !r.reserve(call).Fail(r.now, Failure{Fault: Reworded, Begun: true}) || !call.Continue(Sequel{Request: prompt(110)}) {
		t.Fatal("it was not allowed")
	}
	r.reserve(call).Finish(r.now, true)
	if report := call.End(r.now, 200); report.Retries+report.Migrations+len(r.counts)+r.workers["w0"].failed != 0 {
		t.Errorf("it was counted: %+v, %v", report, r.counts)
	}
}

func TestTheBudgetHoldsRetriesToAShareOfRequests(t *testing.T) {
	const requests, each = 1000, 10 * time.Millisecond
	r := newRig(t, 8, DefaultLimits)
	retries := -requests
	for range requests {
		r.now = r.now.Add(each)
		retries += len(r.failAll(prompt(100), always(Errored)))
	}
	// What was saved, the share, and what ten seconds earn.
	if want := maxSavedRetries + requests/5 + 10*freeRetriesPerSecond; retries < want-5 || retries > want+5 || r.counts["refused"] == 0 {
		t.Errorf("%d retries, want about %d; counted %v", retries, want, r.counts)
	}
}

func TestEveryRequestOfADyingEngineMayBorrowARetry(t *testing.T) {
	r := newRig(t, 2, DefaultLimits)
	var attempts []*Attempt
	for range 3 * maxSavedRetries {
		attempts = append(attempts, r.reserve(r.begin(new(light))))
	}
	for _, a := range attempts {
		if !a.Fail(r.now, Failure{}) || !a.leg.call.Retry() {
			t.Fatal("a retry was not allowed")
		}
		r.reserve(a.leg.call)
	}
	for _, a := range attempts {
		a.leg.call.End(r.now, 200)
	}
}

func TestGivingUpSaysWhetherAnyEngineWasReached(t *testing.T) {
	for _, first := range []Fault{Unreachable, Broken} {
		r := newRig(t, 2, DefaultLimits)
		call := r.begin(prompt(100))
		r.reserve(call).Fail(r.now, Failure{Fault: first})
		call.Retry()
		r.reserve(call).Fail(r.now, Failure{Fault: Unreachable})
		if reached := call.GiveUp(); reached != (first == Broken) {
			t.Errorf("after fault %d, reached is %v", first, reached)
		}
		call.End(r.now, 503)
	}
}

func TestAFailingClientLeavesOthersTheirRetries(t *testing.T) {
	for _, fault := range []Fault{Errored, Declined, Broken} {
		r := newRig(t, 8, DefaultLimits)
		good := r.begin(new(light))
		attempt := r.reserve(good)
		r.now = r.now.Add(lasting)
		const requests = 1000
		tries := 0
		for range requests {
			tries += len(r.failAll(new(light), always(fault)))
		}
		if most := 2*requests + requests/5 + maxSavedRetries + 5; tries > most || r.counts["refused"] == 0 {
			t.Errorf("fault %d: the failing requests were tried %d times, want at most %d", fault, tries, most)
		}
		r.budget.balance = -1000
		for range DefaultLimits.MaxRetries {
			_ = r.serve(r.begin(new(light)))
			attempt.Reservation.Worker.SetRoutable(false)
			if !attempt.Fail(r.now, Failure{}) || !good.Retry() {
				t.Fatal("a retry was not allowed")
			}
			attempt = r.reserve(good)
		}
		good.End(r.now, 200)
	}
}

func TestRetriesThatEndInAnAnswerCostNothing(t *testing.T) {
	r := newRig(t, 4, DefaultLimits)
	for range 10 * maxSavedRetries {
		if tried := r.ask("route", Errored, "w0"); !slices.Contains(tried, "w0") {
			t.Fatalf("a request got only as far as %v", tried)
		}
	}
}
