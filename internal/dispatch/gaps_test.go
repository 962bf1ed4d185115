package dispatch

import (
	"fmt"
	"slices"
	"testing"
)

// ask sends a request that only the giver serves, and returns the workers that were tried.
func (r *rig) ask(route string, fault Fault, giver string) (tried []string) {
	call := r.Begin(r.now, "id", route)
	call.Describe(new(light))
	defer call.End(r.now, 200)
	for {
		attempt, err := call.Reserve(r.now, nil)
		if err == nil {
			if tried = append(tried, attempt.WorkerID()); attempt.WorkerID() == giver {
				attempt.Finish(r.now, true)
				return tried
			}
		}
		if err != nil || !attempt.Fail(r.now, Failure{Fault: fault}) || !call.Retry() {
			call.GiveUp()
			return tried
		}
	}
}

func TestAWorkerIsAskedOnceForWhatItLacks(t *testing.T) {
	const workers = 40
	r := newRig(t, workers, Limits{})
	r.budget.balance, r.budget.at = -1e9, r.now
	for round := range 3 {
		var others []string
		for range 500 {
			tried := r.ask("messages", Lacking, "w7")
			if tried[len(tried)-1] != "w7" || round > 0 && len(tried) > 2 {
				t.Fatalf("in round %d a request tried %v", round, tried)
			}
			others = append(others, tried[:len(tried)-1]...)
		}
		if len(others) != workers-1 || distinct(others) != workers-1 {
			t.Fatalf("in round %d these were asked in vain: %v", round, others)
		}
		r.now = r.now.Add(gapTerm)
	}
	for id, w := range r.workers {
		if w.failed != 0 {
			t.Errorf("%s was blamed", id)
		}
	}
	if tried := r.ask("messages", Lacking, "w8"); !slices.Contains(tried, "w8") {
		t.Errorf("a worker that has gained the route was not found: %v", tried)
	}
	if tried := r.ask("chat", Lacking, "w9"); !slices.Contains(tried, "w9") {
		t.Errorf("a worker was passed over for another route: %v", tried)
	}
}

func TestARetryGoesOnWhenItsWorkerProvesToLackTheRouteMeanwhile(t *testing.T) {
	r := newRig(t, 3, DefaultLimits)
	r.workers["w2"].SetRoutable(false)
	retried, other := r.begin(prompt(100)), r.begin(prompt(100))
	defer retried.End(r.now, 200)
	defer other.End(r.now, 200)
	broken, lacking := r.reserve(retried), r.reserve(other)
	broken.Fail(r.now, Failure{Fault: Broken})
	retried.Retry()
	if _, err := retried.Reserve(r.now, func() {}); err == nil {
		t.Fatal("the retry did not wait for the other worker's slot")
	}
	lacking.Fail(r.now, Failure{Fault: Lacking})
	r.workers["w2"].SetRoutable(true)
	other.Retry()
	r.reserve(other).Finish(r.now, true)
	if got := r.reserve(retried).WorkerID(); got != "w2" {
		t.Errorf("it went to %s", got)
	}
}

func TestWhatEveryWorkerRefusesBothersFew(t *testing.T) {
	for fault, first := range map[Fault]int{Lacking: 12, Refused: 4} {
		r := newRig(t, 12, DefaultLimits)
		for i, want := range []int{first, 2, 2, first} {
			if tried := r.ask("route", fault, "none"); len(tried) != want {
				t.Errorf("fault %d: request %d tried %v", fault, i, tried)
			}
			r.now = r.now.Add(unanimousTerm * 2 / 5)
		}
	}
}

func TestGapsAreBoundedAndForgotten(t *testing.T) {
	r := newRig(t, 2, DefaultLimits)
	for i := range maxServices + 10 {
		r.ask(fmt.Sprint(i), Lacking, "none")
	}
	full := len(r.gaps.table)
	r.now = r.now.Add(gapMemory)
	if r.ask("another", Lacking, "none"); full != maxServices || len(r.gaps.table) != 1 {
		t.Errorf("the table held %d, and later %d", full, len(r.gaps.table))
	}
}
