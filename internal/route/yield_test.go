package route

import (
	"errors"
	"testing"
	"time"
)

var batchRules = Rules{Classes: map[string]Terms{"batch": {TTFT: new(time.Duration(0))}}}

func batch(id int) *Request {
	req := from("", -50, ask(text(id, 1600)))
	req.Class = "batch"
	return req
}

func TestRequestsThatYieldHaveTheirOwnBound(t *testing.T) {
	f := newFleetWith(t, Config{MaxQueue: 3, Objective: DefaultObjective}, 1)
	f.SetRules(batchRules)
	running := f.occupy("w0")
	for id := range 3 {
		equal(t, "a request of the batch waits", f.submit(batch(id)).waiter != nil, true)
	}
	_, full := errors.AsType[*QueueFullError](f.submit(batch(3)).err)
	equal(t, "a fourth is refused", full, true)
	other := f.submit(ask(text(9, 1600)))
	equal(t, "another waits", other.waiter != nil, true)
	equal(t, "queued", f.Stats().Queued, 4)
	equal(t, "queued in the class", f.Waiting()[Cohort{testModel, "batch"}], 3)
	f.drain(running)
	equal(t, "the first to be sent", f.sent[0], other)
	equal(t, "sent", len(f.sent), 4)
	f.checkIdle()
}

func TestRequestsThatYieldEndWithTheirWorkers(t *testing.T) {
	for name, lose := range map[string]func(*Worker){"down": func(w *Worker) { w.SetRoutable(false) }, "removed": (*Worker).Remove} {
		f := newFleet(t, "predictive", 1)
		f.SetRules(batchRules)
		f.occupy("w0")
		s, cancelled := f.submit(batch(1)), f.submit(batch(2))
		equal(t, "cancelled", cancelled.waiter.Cancel(), true)
		lose(f.w[0])
		f.pass(time.Second)
		equal(t, name, s.err, ErrNoWorker)
	}
}

func TestAnotherRoutersRequestKeepsItsClass(t *testing.T) {
	f := newFleet(t, "predictive", 1)
	f.SetRules(batchRules)
	f.occupy("w0")
	req := *batch(1)
	req.Class, req.ClassMark = "", ClassMark("batch")
	f.Mirror(req).Submit(f.clock)
	equal(t, "those that yield", f.queue.spareLength, 1)
}
