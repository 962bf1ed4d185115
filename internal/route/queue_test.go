package route

import (
	"errors"
	"slices"
	"testing"
	"time"
)

// occupy gives a worker a prefill of about a second.
func (f *fleet) occupy(id string) *Reservation {
	return f.mustReserve(pinned(id, ask(text(1e6+f.workers[id].space.traffic.admitted, 9600))))
}

// drain serves running, and then each request that leaves the queue, one at a time.
func (f *fleet) drain(running *Reservation) {
	for i := 0; ; i++ {
		f.prefill(running, 10_000)
		running.Release(f.clock, served)
		if i == len(f.sent) {
			return
		}
		running = f.sent[i].res
	}
}

func from(tenant string, priority int, req *Request) *Request {
	req.Tenant, req.Priority = tenant, priority
	return req
}

func TestNoWaitWhileAWorkerIsFree(t *testing.T) {
	f := newFleet(t, "", 4)
	f.load("w3", 200, 1600)
	for i := range 4 {
		if s := f.submit(ask(text(i, 9600))); s.res == nil {
			t.Fatalf("request %d waits", i)
		}
	}
	if s := f.submit(ask(text(9, 9600))); s.waiter == nil {
		t.Fatal("a request was sent to a busy fleet")
	}
	w := f.add()
	if len(f.sent) != 1 || f.sent[0].res.Worker != w {
		t.Errorf("%d requests went to a new worker", len(f.sent))
	}
}

func TestWaiterForItsCacheHoldsUpNobody(t *testing.T) {
	f := newFleet(t, "", 2)
	for i := range 2 * lookAhead {
		f.store(f.w[0], text(i, 64_000))
	}
	f.occupy("w0")
	other := f.occupy("w1")
	for i := range 2 * lookAhead {
		f.submit(ask(text(i, 64_160)))
	}
	cold := f.submit(ask(text(999, 3200)))
	other.FirstToken(f.clock.Add(500 * time.Millisecond))
	if cold.res == nil || cold.res.Worker != f.w[1] {
		t.Errorf("the request behind the look-ahead got %+v", cold.res)
	}
}

func TestQueueBindsLate(t *testing.T) {
	for early := range 2 {
		f := newFleet(t, "", 2)
		running := []*Reservation{f.occupy("w0"), f.occupy("w1")}
		s := f.submit(ask(text(1, 1600)))
		f.pass(600 * time.Millisecond)
		running[early].FirstToken(f.clock)
		if s.res == nil || s.res.Worker != f.w[early] {
			t.Errorf("w%d came free first, and the request got %+v", early, s.res)
		}
	}
}

func TestOnlyPredictiveQueues(t *testing.T) {
	for _, policy := range Policies() {
		f := newFleet(t, policy, 1)
		f.occupy("w0")
		equal(t, policy+" queues", f.submit(ask(text(1, 1600))).waiter != nil, policy == "predictive")
		if f.submit(&Request{Model: testModel, Light: true}).res == nil {
			t.Errorf("%s held a light request", policy)
		}
	}
}

func TestPriorityFirstThenShortWork(t *testing.T) {
	f := newFleet(t, "", 1)
	running := f.occupy("w0")
	low, long := f.submit(from("", -1, ask(text(1, 1600)))), f.submit(ask(text(2, 16_000)))
	short, high := f.submit(ask(text(3, 1600))), f.submit(from("", 1, ask(text(4, 32_000))))
	f.drain(running)
	if !slices.Equal(f.sent, []*submission{high, short, long, low}) {
		for _, s := range f.sent {
			t.Errorf("sent priority %d, %d tokens", s.req.Priority, s.res.PromptTokens)
		}
	}
	f.checkIdle()
}

func TestLongWorkDoesNotStarve(t *testing.T) {
	for name, tenant := range map[string]func(int) string{
		"one tenant":            func(int) string { return "" },
		"a new tenant for each": func(i int) string { return string(rune('a' + i)) },
	} {
		f := newFleet(t, "", 1)
		running := f.occupy("w0")
		long, start := f.submit(ask(text(1, 16_000))), f.clock
		for i := 0; long.res == nil; i++ {
			if f.clock.Sub(start) > 20*time.Second {
				t.Fatalf("%s: 2 s of work has waited 20 s", name)
			}
			f.submit(from(tenant(i), 0, ask(text(10+i, 3200))))
			f.prefill(running, 10_000)
			running = f.sent[i].res
		}
	}
}

func TestTenantsShareEqually(t *testing.T) {
	f := newFleet(t, "", 1)
	running := f.occupy("w0")
	for i := range 100 {
		f.submit(from("flood", 0, ask(text(i, 3200))))
	}
	for i := range 10 {
		f.submit(from("modest", 0, ask(text(100+i, 6400))))
	}
	f.drain(running)
	tokens := map[string]float64{}
	for _, s := range f.sent[:24] {
		tokens[s.req.Tenant] += float64(s.res.PromptTokens)
	}
	near(t, "the modest tenant's tokens", tokens["modest"], tokens["flood"])
}

func TestFullQueueRefusesTheLeastDeserving(t *testing.T) {
	f := newFleetWith(t, Config{MaxQueue: 4}, 1)
	f.occupy("w0")
	var flood []*submission
	for i := range 5 {
		flood = append(flood, f.submit(from("flood", 0, ask(text(i, 16_000)))))
	}
	var full *QueueFullError
	if !errors.As(flood[4].err, &full) || full.RetryAfter < 5*time.Second || full.RetryAfter > 9*time.Second {
		t.Fatalf("behind 7 s of work, the fifth got %v", flood[4].err)
	}
	if f.submit(from("low", -1, ask(text(7, 1600)))).err == nil {
		t.Error("a lower priority got into a full queue")
	}
	if f.submit(from("modest", 0, ask(text(8, 1600)))).waiter == nil || f.submit(from("flood", 1, ask(text(9, 1600)))).waiter == nil {
		t.Error("the flood kept others out")
	}
	if !slices.Equal(f.refused, []*submission{flood[3], flood[2]}) || !errors.As(flood[3].err, &full) {
		t.Errorf("%d were pushed out, with %v", len(f.refused), flood[3].err)
	}
	stats := f.Stats()
	equal(t, "queued", stats.Queued, 4)
	equal(t, "refused", stats.Refused, 4)
}

func TestTheQueuesDefaultBoundFollowsTheFleet(t *testing.T) {
	f := newFleet(t, "predictive", 2)
	equal(t, "the bound for 2 ranks", f.maxQueue(), 4096)
	large := f.add(func(c *WorkerConfig) { c.Ranks = 62 })
	equal(t, "the bound for 64", f.maxQueue(), 16384)
	large.Remove()
	equal(t, "the bound for 2 again", f.maxQueue(), 4096)
}

func TestWaitersFailWhenNoWorkerIsLeft(t *testing.T) {
	for name, lose := range map[string]func(*Worker){"removed": (*Worker).Remove, "unroutable": func(w *Worker) { w.SetRoutable(false) }} {
		f := newFleet(t, "", 1)
		f.occupy("w0")
		for i := range 100 {
			f.submit(ask(text(i, 1600)))
		}
		lose(f.w[0])
		equal(t, name, len(f.refused), 100)
		equal(t, name, f.refused[0].err, ErrNoWorker)
	}
}

func TestLostSignalHoldsNobodyForEver(t *testing.T) {
	for _, stream := range []bool{true, false} {
		for _, events := range []bool{true, false} {
			f := newFleet(t, "", 1, func(c *WorkerConfig) { c.Events = events })
			f.teach(f.w[0], 20, true, 10_000, 50)
			first := ask(text(1, 9600))
			first.Stream = stream
			f.mustReserve(first)
			s := f.submit(ask(text(2, 1600)))
			f.pass(500 * time.Millisecond)
			equal(t, "sent during the prefill", s.res != nil, false)
			f.pass(2 * time.Second)
			equal(t, "sent after twice its time", s.res != nil, true)
		}
	}
}

func TestStoreEventsShowAnUnstreamedPrefill(t *testing.T) {
	f := newFleet(t, "", 1)
	f.mustReserve(unstreamed(ask(text(1, 48_000))))
	probe := ask(text(2, 1600))
	s, before := f.submit(probe), f.candidate("w0", probe).CostMS
	f.pass(100 * time.Millisecond)
	f.store(f.w[0], text(1, 32_000))
	if after := f.candidate("w0", probe).CostMS; after > 0.6*before || s.res != nil {
		t.Errorf("with two thirds stored the cost went from %.0f to %.0f ms, and the waiter has %+v", before, after, s.res)
	}
	f.store(f.w[0], text(1, 48_000))
	equal(t, "sent at the last store", s.res != nil, true)
}

func TestSlotsAreNotOverfilled(t *testing.T) {
	f := newFleet(t, "", 1, noEvents, func(c *WorkerConfig) { c.Slots = 2 })
	first := f.mustReserve(ask(text(1, 160)))
	f.prefill(first, 10_000)
	f.load("w0", 1, 160)
	s := f.submit(ask(text(2, 160)))
	f.pass(time.Minute)
	equal(t, "sent with both slots taken", s.res != nil, false)
	first.Release(f.clock, served)
	equal(t, "sent when one came free", s.res != nil, true)
}

func TestWaiterGivesUpOnStuckSlots(t *testing.T) {
	f := newFleet(t, "", 2, noEvents, func(c *WorkerConfig) { c.Slots = 1 })
	f.run(pinned("w0", ask(text(1, 32_000))))
	f.load("w0", 1, 160)
	s := f.submit(ask(text(1, 32_160)))
	equal(t, "waits for its cache", s.waiter != nil, true)
	if f.pass(time.Minute); s.res == nil || s.res.Worker != f.w[1] {
		t.Errorf("after a minute it has %+v", s.res)
	}
}

func TestFaultLoadLeakOnCancel(t *testing.T) {
	f := newFleet(t, "", 4)
	var all []*submission
	for i := range 1000 {
		all = append(all, f.submit(ask(text(1, 160), text(10+i, 1600))))
	}
	var cancelled [3]int // While queued, before the first token, and after it.
	for i, s := range all {
		if i%3 == 0 {
			s = all[len(all)-1-i/3]
		}
		switch {
		case s.waiter != nil && s.waiter.Cancel():
			cancelled[0]++
		case s.res != nil:
			if cancelled[1+i%2]++; i%2 == 1 {
				f.prefill(s.res, 10_000)
			}
			s.res.Release(f.clock, failed)
		}
	}
	for _, s := range all {
		if s.waiter == nil || !s.waiter.Cancel() {
			s.res.Release(f.clock, failed)
		}
	}
	if slices.Min(cancelled[:]) == 0 {
		t.Errorf("cancelled at each stage: %v", cancelled)
	}
	f.checkIdle()
}

func TestReadyMayCallTheRouter(t *testing.T) {
	f := newFleet(t, "", 1)
	running, released := f.occupy("w0"), 0
	for i := range 5 {
		_, _, _ = f.Submit(f.clock, ask(text(i, 1600)), func(res *Reservation, _ error) {
			res.Release(f.clock, failed)
			released++
		})
	}
	running.Release(f.clock, failed)
	equal(t, "released", released, 5)
	f.checkIdle()
}

func TestQueueWorkForAnEventIsBounded(t *testing.T) {
	f, picks := newFleet(t, "", 64), 0
	f.policy.pick = func(c *choice) *target {
		picks++
		return pickPredictive(c)
	}
	for _, w := range f.w {
		f.occupy(w.ID())
	}
	for i := range 2000 {
		f.submit(ask(text(i, 3200)))
	}
	equal(t, "decisions while no worker is ready", picks, 2000)
	f.add()
	if picks -= 2000; len(f.sent) != 1 || picks > 1+lookAhead+minLookAhead {
		t.Errorf("one free worker took %d requests, after %d decisions", len(f.sent), picks)
	}
}
