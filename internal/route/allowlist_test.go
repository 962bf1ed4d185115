package route

import (
	"errors"
	"slices"
	"testing"
	"time"
)

func only(req *Request, ids ...string) *Request {
	req.Only = ids
	return req
}

func TestOnlyBindsEveryPolicy(t *testing.T) {
	for _, policy := range Policies() {
		f := newFleet(t, policy, 4)
		f.store(f.w[0], text(1, 16_000))
		for i := range 20 {
			res := f.mustReserve(only(ask(text(1, 16_000), text(100+i, 1600)), "w3", "w1", "w3", "none"))
			if id := res.Worker.ID(); id != "w1" && id != "w3" || res.Candidates != 2 {
				t.Errorf("%s chose %s of %d candidates", policy, id, res.Candidates)
			}
		}
		equal(t, policy+": candidates for no list", f.mustReserve(only(ask())).Candidates, 4)
	}
}

func TestOnlyWithStandingsPinsAndAvoid(t *testing.T) {
	f := newFleet(t, "", 5)
	f.w[2].SetStanding(Standing{Standby: true})
	f.w[3].SetRoutable(false)
	f.w[4].SetStanding(Standing{Routable: true, Silent: true})
	f.add(func(c *WorkerConfig) { c.Models = []string{"other"} })
	for name, c := range map[string]struct {
		req  *Request
		want string
	}{
		"routable before standby": {only(ask(), "w2", "w1"), "w1"},
		"standby alone":           {only(ask(), "w2", "w3"), "w2"},
		"standby before silent":   {only(ask(), "w4", "w2"), "w2"},
		"standby before avoided":  {&Request{Model: testModel, Avoid: []string{"w1"}, Only: []string{"w1", "w2"}}, "w2"},
		"avoided before unlisted": {&Request{Model: testModel, Avoid: []string{"w1"}, Only: []string{"w1"}}, "w1"},
		"a listed pin":            {pinned("w0", only(ask(), "w1", "w0")), "w0"},
		"an unlisted pin":         {pinned("w0", only(ask(), "w1")), ""},
		"none routable":           {only(ask(), "w3", "w5", "none"), ""},
	} {
		e, peekErr := f.Peek(f.clock, c.req)
		s := f.submit(c.req)
		s.res.Release(f.clock, failed)
		res, err := f.Reserve(f.clock, c.req)
		res.Release(f.clock, failed)
		if c.want == "" {
			equal(t, name, [...]error{peekErr, s.err, err}, [...]error{ErrNoWorker, ErrNoWorker, ErrNoWorker})
		} else if s.res == nil || res == nil || e.Chosen != c.want || s.res.Worker.ID() != c.want || res.Worker.ID() != c.want {
			t.Errorf("%s: got %q, %+v and %+v, want %s", name, e.Chosen, s.res, res, c.want)
		}
	}
	f.checkIdle()
}

func TestWaitersForABusyWorkerHoldUpNobody(t *testing.T) {
	for name, behind := range map[string]*Request{
		"unrestricted": ask(text(999, 3200)),
		"restricted":   only(ask(text(999, 3200)), "w0", "w1"),
	} {
		f := newFleet(t, "", 2)
		running := f.occupy("w0")
		other := f.mustReserve(pinned("w1", ask(text(998, 96_000))))
		for i := range 2 * lookAhead {
			f.submit(only(ask(text(i, 160)), "w0"))
		}
		// It expects w0 to come free first.
		s := f.submit(behind)
		equal(t, name+": wants", s.waiter.wants.worker, f.w[0])
		other.Release(f.clock, failed)
		if len(f.sent) != 1 || s.res == nil || s.res.Worker != f.w[1] {
			t.Fatalf("%s: %d were sent, and the request behind the look-ahead got %+v", name, len(f.sent), s.res)
		}
		s.res.Release(f.clock, failed)
		if s := f.submit(ask(text(997, 3200))); s.res == nil {
			t.Fatalf("%s: a newcomer waits beside an idle worker", name)
		} else {
			s.res.Release(f.clock, failed)
		}

		f.sent = nil
		f.drain(running)
		equal(t, name+": sent", len(f.sent), 2*lookAhead)
		if slices.ContainsFunc(f.sent, func(s *submission) bool { return s.res.Worker != f.w[0] }) {
			t.Errorf("%s: a waiter left its list", name)
		}
		equal(t, name+": restricted waiters left", f.pools[testModel].restricted, 0)
		f.checkIdle()
	}
}

func TestARestrictedWaiterDoesNotStarve(t *testing.T) {
	for _, tenant := range []string{"", "another"} {
		f := newFleet(t, "", 2)
		running := []*Reservation{f.occupy("w0"), f.occupy("w1")}
		s := f.submit(only(ask(text(0, 3200)), "w0"))
		// Shorter requests come faster than both workers can serve them.
		for i := 1; s.res == nil; i++ {
			if i == 50 {
				t.Fatalf("the waiter was passed by %d requests of tenant %q", len(f.sent), tenant)
			}
			for j := range 3 {
				running = append(running, f.submit(from(tenant, 0, ask(text(3*i+j, 1600)))).res)
			}
			f.pass(160 * time.Millisecond)
			for _, sent := range f.sent {
				running = append(running, sent.res)
			}
			for _, res := range running {
				res.FirstToken(f.clock)
			}
		}
		equal(t, "worker", s.res.Worker, f.w[0])
	}
}

func TestARestrictedWaiterFollowsItsWorkersWhileTheRestAreBusy(t *testing.T) {
	f := newFleet(t, "", 3)
	f.occupy("w0")
	f.occupy("w1")
	f.w[2].SetStanding(Standing{Standby: true})
	for i := range 2 * lookAhead {
		f.submit(ask(text(i, 160)))
	}
	stranded, first := f.submit(only(ask(text(100, 9600)), "w1")), f.submit(only(ask(text(101, 9600)), "w1", "w2"))
	f.w[1].SetRoutable(false)
	equal(t, "with no worker left", stranded.err, ErrNoWorker)
	if first.res == nil || first.res.Worker != f.w[2] {
		t.Fatalf("with only a standby worker left, got %+v", first.res)
	}

	second := f.submit(only(ask(text(102, 9600)), "w2"))
	equal(t, "waits for the standby worker", second.waiter != nil, true)
	first.res.FirstToken(f.clock)
	if second.res == nil || second.res.Worker != f.w[2] {
		t.Errorf("once the standby worker was free, got %+v", second.res)
	}
}

func TestAnEmptyListAllowsNoWorker(t *testing.T) {
	f := newFleet(t, "predictive", 2)
	req := ask(text(1, 160))
	req.Only = []string{}
	if _, err := f.Reserve(f.clock, req); !errors.Is(err, ErrNoWorker) {
		t.Errorf("got %v", err)
	}
}
