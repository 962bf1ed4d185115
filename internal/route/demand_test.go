package route

import (
	"testing"
	"time"
)

func TestDemandCountsEachRequestOnce(t *testing.T) {
	f := newFleetWith(t, Config{MaxQueue: 1}, 1)
	f.SetRules(batchRules)
	f.Demand(f.clock)
	running := f.occupy("w0")
	f.submit(ask(text(1, 1600)))
	for range 3 { // It is refused, and comes back twice.
		equal(t, "refused", f.submit(ask(text(2, 1600))).err != nil, true)
	}
	f.submit(batch(3))
	f.mustReserve(&Request{Model: testModel, Light: true}).Release(f.clock, served)
	f.mustReserve(&Request{Model: testModel, Light: true, Clerical: true}).Release(f.clock, served)
	d := f.Demand(f.clock)[0]
	equal(t, "arrivals, others, waiting and running", [4]int{d.Arrivals, d.Others, d.Waiting, d.Crews[0].Running}, [4]int{3, 1, 1, 1})
	equal(t, "some yield", d.Yielding > 0, true)
	f.drain(running)
	d = f.Demand(f.clock)[0]
	equal(t, "arrivals, and jobs", [2]int{d.Arrivals, len(d.Crews[0].Jobs)}, [2]int{0, 2})
}

func TestAJobKnowsWhatCameBetweenItsTurns(t *testing.T) {
	const history = 32_000
	f := newFleet(t, "predictive", 2)
	f.Demand(f.clock)
	f.run(ask(text(1, history)))
	f.pass(10 * time.Second)
	for range 3 { // The same conversation counts once, however often it comes.
		f.run(ask(text(2, 2*history)))
	}
	f.run(ask(text(1, history), text(3, 1600)))
	jobs := f.Demand(f.clock)[0].Crews[0].Jobs
	last := jobs[len(jobs)-1]
	within(t, "history", last.History, history, 10)
	within(t, "held", last.Held, history, 10)
	equal(t, "held by the other", last.Common, 0)
	within(t, "distance, with half of its own period", last.Distance, 2.5*history, 10)
}

func TestACordonedWorkerKeepsOnlyItsConversations(t *testing.T) {
	f := newFleet(t, "predictive", 2)
	for _, w := range f.w {
		f.store(w, text(1, 1600))
	}
	f.store(f.w[0], text(2, 16_000))
	f.Cordon([]string{"w0"})
	for id := range 6 {
		equal(t, "a new conversation", f.run(ask(text(1, 1600), text(10+id, 1600))).Worker.id, "w1")
	}
	equal(t, "its own", f.run(ask(text(2, 16_000), text(3, 160))).Worker.id, "w0")
	f.w[1].SetRoutable(false)
	equal(t, "with no other", f.run(ask(text(4, 1600))).Worker.id, "w0")
	f.w[1].SetRoutable(true)
	f.Cordon(nil)
	f.occupy("w1")
	equal(t, "after the cordon", f.run(ask(text(5, 1600))).Worker.id, "w0")
}
