package dispatch

import (
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/route"
)

// newPairs has prefillers, named p0 and so on, and as many decoders, which split every request.
func newPairs(t *testing.T, each int, atOnce bool, limits Limits) *rig {
	r := newRigWith(t, route.Config{Disaggregate: route.SplitAlways}, 0, limits)
	for i := range each {
		for prefix, role := range map[string]gauge.Role{"p": gauge.Prefill, "d": gauge.Decode} {
			r.add(route.WorkerConfig{ID: prefix + string(rune('0'+i)), Pairing: gauge.Pairing{Role: role, Build: gauge.Build{AtOnce: atOnce}}})
		}
	}
	return r
}

func TestASplitCallReleasesEachHalfOnce(t *testing.T) {
	r := newPairs(t, 1, false, DefaultLimits)
	call := r.begin(prompt(100))
	a := r.reserve(call)
	if r.held() != 2 {
		t.Fatalf("%d reservations are held", r.held())
	}
	if a.Prefill.Done(r.now, 64) <= 0 || a.Prefill.Done(r.now, -1) != 0 || r.held() != 1 {
		t.Errorf("%d reservations are held after the prefill", r.held())
	}
	a.FirstToken(r.now)
	a.Progress(r.now, Usage{Prompt: 100, Cached: 100, Output: 5})
	a.Finish(r.now, true)
	if got := call.End(r.now, 200); got.Worker != "d0" || got.PrefillWorker != "p0" || got.CachedTokens != 64 || r.workers["p0"].succeeded != 1 {
		t.Errorf("got %+v", got)
	}
	left := r.begin(prompt(100))
	r.reserve(left)
	left.End(r.now, 499) // The rig sees that both halves are freed.
}

func TestOnlyTheHalfThatFailedIsBlamed(t *testing.T) {
	for _, atOnce := range []bool{false, true} {
		for culprit, failure := range map[string]Failure{"p": {Fault: Broken, Prefiller: true}, "d": {Fault: Errored}, "nobody": {Fault: Unpaired}} {
			limits := Limits{} // A pair that the router chose to make costs the request no retry.
			if atOnce {
				limits = DefaultLimits
			}
			r := newPairs(t, 2, atOnce, limits)
			call := r.begin(prompt(100))
			first := r.reserve(call)
			if !first.Fail(r.now, failure) || r.held() != 0 || !call.Retry() {
				t.Fatalf("at once %v, %s: no retry, with %d held", atOnce, culprit, r.held())
			}
			second := r.reserve(call)
			if (second.Prefill != nil) != atOnce || culprit == "d" && second.Worker == first.Worker || culprit == "p" && atOnce && second.Prefill.Worker == first.Prefill.Worker {
				t.Errorf("at once %v, %s: the retry has %s and %+v", atOnce, culprit, second.WorkerID(), second.Prefill)
			}
			second.Finish(r.now, true)
			call.End(r.now, 200)
			for id, w := range r.workers {
				want := 0
				if strings.HasPrefix(id, culprit) && (id == first.WorkerID() || id == first.Prefill.WorkerID()) {
					want = 1
				}
				if w.failed != want || w.missed != want {
					t.Errorf("at once %v, %s: %s has %d failures and %d misses", atOnce, culprit, id, w.failed, w.missed)
				}
			}
		}
	}
}

func TestOnlySoundRequestsCountAgainstAPair(t *testing.T) {
	for _, sound := range []bool{false, true} {
		r := newPairs(t, 1, false, DefaultLimits)
		for range 3 {
			call := r.begin(prompt(100))
			r.reserve(call).Fail(r.now, Failure{Fault: Unpaired})
			call.Retry()
			r.reserve(call).Finish(r.now, sound)
			call.End(r.now, 400)
		}
		if got := r.workers["p0"].Status().Unpaired; (len(got) > 0) != sound {
			t.Errorf("sound %v: the prefiller is kept from %v", sound, got)
		}
	}
}

func TestARequestThatKillsPrefillersIsStopped(t *testing.T) {
	r, killed := newPairs(t, 8, true, DefaultLimits), 0
	for range 8 {
		call := r.begin(prompt(100))
		call.Identify(7)
		for a, err := call.Reserve(r.now, nil); err == nil; a, err = call.Reserve(r.now, nil) {
			a.Fail(r.now, Failure{Fault: Broken, Prefiller: true})
			r.now, killed = r.now.Add(1e6), killed+1
			w := r.workers[a.Prefill.WorkerID()]
			w.SetRoutable(false)
			w.life = Life{ID: w.ID(), DownAt: r.now, OutAt: r.now}
			if !call.Retry() {
				break
			}
		}
		call.End(r.now, 502)
	}
	if killed != minReach {
		t.Errorf("it killed %d prefillers, want %d", killed, minReach)
	}
}

func TestAFailedHandoverRulesOutNeitherWorker(t *testing.T) {
	r := newPairs(t, 2, true, DefaultLimits)
	call := r.begin(prompt(100))
	first := r.reserve(call)
	first.Fail(r.now, Failure{Fault: Unpaired})
	call.Retry()
	r.reserve(call).Fail(r.now, Failure{Fault: Errored, Prefiller: true})
	call.Retry()
	if third := r.reserve(call); third.Prefill.Worker != first.Prefill.Worker {
		t.Errorf("the third attempt went to %s", third.Prefill.WorkerID())
	}
	call.End(r.now, 499)
}

func TestTheOnlyPairIsTriedAgainAndNamedIfItKeepsFailing(t *testing.T) {
	r := newPairs(t, 1, true, DefaultLimits)
	equalTries := func(f Failure, want int) {
		if got := r.failAll(prompt(100), func(int) Failure { return f }); len(got) != want {
			t.Errorf("%+v: %d attempts, want %d", f, len(got), want)
		}
	}
	equalTries(Failure{Fault: Broken, Prefiller: true}, 2)
	equalTries(Failure{Fault: Unpaired}, 1+DefaultLimits.MaxRetries)
	if got := r.workers["p0"].Status().Unpaired; len(got) != 1 {
		t.Errorf("the prefiller is kept from %v", got)
	}
}
