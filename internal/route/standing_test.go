package route

import (
	"errors"
	"testing"
	"time"
)

func avoiding(req *Request, ids ...string) *Request {
	req.Avoid, req.Resumed = ids, true
	return req
}

func TestARetryAvoidsTheWorkersThatFailedIt(t *testing.T) {
	for _, policy := range Policies() {
		f := newFleet(t, policy, 3)
		f.store(f.w[0], text(1, 8000))
		for range 10 {
			equal(t, policy, f.run(avoiding(ask(text(1, 8000)), "w0", "w1")).Worker, f.w[2])
			equal(t, policy+", when all have", f.run(avoiding(ask(text(1, 8000)), "w1", "w2", "w0")).Worker, f.w[1])
		}
		f.w[2].SetRoutable(false)
		f.w[1].SetRoutable(false)
		equal(t, policy+", with no other", f.run(avoiding(ask(text(1, 8000)), "w0")).Worker, f.w[0])
		f.checkIdle()
	}
}

func TestAResumedRequestGoesFirstAndIsNeverRefused(t *testing.T) {
	f := newFleetWith(t, Config{MaxQueue: 1}, 1)
	running := f.mustReserve(ask(text(1, 8000)))
	urgent := ask(text(2, 8000))
	urgent.Priority = 100
	fresh := f.submit(urgent)
	first, second := f.submit(avoiding(ask(text(3, 8000)))), f.submit(avoiding(ask(text(4, 8000))))
	if fresh.err == nil || first.waiter == nil || second.waiter == nil {
		t.Fatalf("the new request got %v, and the resumed ones %v and %v", fresh.err, first.err, second.err)
	}
	running.Release(f.clock, failed)
	first.res.Release(f.clock, failed)
	second.res.Release(f.clock, failed)
	equal(t, "sent", len(f.sent), 2)
	f.checkIdle()
}

func TestAnAvoidedRankServesOnlyARetryThatHasNoOther(t *testing.T) {
	f := newFleet(t, "round-robin", 3)
	f.w[2].AvoidRank(0, true)
	for i := range 6 {
		equal(t, "a first try went to it", f.run(ask(text(i, 100))).Worker == f.w[2], false)
		equal(t, "a retry's worker", f.run(avoiding(ask(text(i, 100)), "w0")).Worker, f.w[1])
		equal(t, "the last one's", f.run(avoiding(ask(text(i, 100)), "w0", "w1")).Worker, f.w[2])
	}
	f.checkIdle()
}

func TestAStandbyServesOnlyWhenNoOtherCan(t *testing.T) {
	f := newFleet(t, "round-robin", 2)
	f.w[0].SetStanding(Standing{Standby: true})
	for _, c := range []struct {
		other Standing
		want  int
	}{{Standing{Routable: true}, 1}, {Standing{Routable: true, Silent: true}, 0}, {Standing{}, 0}} {
		f.w[1].SetStanding(c.other)
		for i := range 4 {
			equal(t, "worker", f.run(ask(text(i, 100))).Worker, f.w[c.want])
		}
		equal(t, "a retry's worker", f.run(avoiding(ask(text(1, 100)), "w1")).Worker, f.w[0])
		res, err := f.Reserve(f.clock, pinned("w0", ask(text(1, 100))))
		equal(t, "the pin is refused", errors.Is(err, ErrPinNotRoutable), c.want == 1)
		res.Release(f.clock, failed)
	}
	f.checkIdle()
}

// The worker that is back is empty and idle, and stays so because it fails at once.
func TestASlowStartBoundsTheShareOfAWorkerThatLooksBest(t *testing.T) {
	for _, policy := range []string{"predictive", "least-loaded"} {
		f := newFleet(t, policy, 4)
		for _, w := range f.w[1:] {
			f.mustReserve(pinned(w.id, ask(text(-1, 50_000)))).FirstToken(f.clock)
		}
		f.w[0].StartSlowly(f.clock, 10*time.Second)
		var got [12]int
		for i := range 100 * len(got) {
			f.pass(10 * time.Millisecond)
			f.candidate("w0", ask(text(i, 1000))) // An explanation lists it all the while.
			res := f.mustReserve(ask(text(i, 1000)))
			if res.Release(f.clock, failed); res.Worker == f.w[0] {
				got[i/100]++
			}
		}
		if got[0] > 5 || got[5] < 10 || got[5] > 16 || got[9] > 26 || got[11] < 90 {
			t.Errorf("%s: of 100 requests a second, it got %v", policy, got)
		}
	}
}
