package route

import (
	"errors"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/kv"
)

const testHistory = 400_000 // A worker's cache holds two.

// thrashing returns a worker whose cache has just thrashed, and the running turns of the two conversations that fill it.
func thrashing(t *testing.T, config Config) (*fleet, [2]*Reservation) {
	config.PredictedTTL, config.MaxHold = testTTL, DefaultMaxHold
	f := newFleetWith(t, config, 1)
	var running [2]*Reservation
	for i := range running {
		history := text(i+1, testHistory)
		f.run(ask(history))
		f.publish(f.w[0], 0, kv.Removed, kv.Device, history)
		f.pass(2 * testTTL)
		running[i] = f.mustReserve(ask(history, text(10+i, 1000)))
		f.prefill(running[i], 10_000)
	}
	f.w[0].space.conversations.thrashUntil += 2 * DefaultMaxHold.Seconds() // As if more histories were lost meanwhile.
	return f, running
}

func newcomer() *Request { return ask(text(3, testHistory)) }

func (f *fleet) mustHold() *submission {
	f.Helper()
	s := f.submit(newcomer())
	f.pass(time.Second)
	if s.res != nil || s.err != nil || f.Stats().Queued == 0 {
		f.Fatalf("a conversation with no room was not held: %+v", s)
	}
	return s
}

func TestHoldEnds(t *testing.T) {
	for name, c := range map[string]struct {
		change func(*fleet, [2]*Reservation)
		after  time.Duration
	}{
		"at its bound":             {func(*fleet, [2]*Reservation) {}, DefaultMaxHold - time.Second},
		"at a shutdown":            {func(f *fleet, _ [2]*Reservation) { f.StopHolding() }, 0},
		"when a conversation ends": {func(f *fleet, running [2]*Reservation) { running[0].Release(f.clock, served) }, activeSeconds * time.Second},
		"when a turn fails":        {func(f *fleet, running [2]*Reservation) { running[0].Release(f.clock, failed) }, 0},
		"when a worker joins":      {func(f *fleet, _ [2]*Reservation) { f.add() }, 0},
		"when the worker is idle": {func(f *fleet, running [2]*Reservation) {
			running[0].Release(f.clock, served)
			running[1].Release(f.clock, served)
		}, 0},
	} {
		t.Run(name, func(t *testing.T) {
			f, running := thrashing(t, Config{})
			s := f.mustHold()
			c.change(f, running)
			if c.after > 0 {
				f.pass(c.after - time.Second)
				equal(t, "sent early", s.res != nil, false)
				f.pass(time.Second)
			}
			f.pass(200 * time.Millisecond)
			equal(t, "sent", s.res != nil, true)
			for _, res := range append(running[:], s.res) {
				res.Release(f.clock, served)
			}
			f.checkIdle()
		})
	}
}

func TestWhoIsNeverHeld(t *testing.T) {
	for name, edit := range map[string]func(*Request){
		"a turn whose history is cached": func(r *Request) { *r = *ask(text(1, testHistory), text(10, 1000), text(20, 300_000)) },
		"a short prompt":                 func(r *Request) { *r = *ask(text(4, 4000)) },
		"another tenant":                 func(r *Request) { r.Tenant = "other" },
		"a higher priority":              func(r *Request) { r.Priority = 1 },
		"a retry":                        func(r *Request) { r.Resumed = true },
		"a pinned request":               func(r *Request) { r.Pin = "w0" },
		"one with an allow-list":         func(r *Request) { r.Only = []string{"w0"} },
	} {
		f, _ := thrashing(t, Config{})
		f.mustHold()
		req := newcomer()
		edit(req)
		equal(t, name+" was sent at once", f.submit(req).res != nil, true)
	}
}

func TestNothingIsHeldWhileHistoriesStayCached(t *testing.T) {
	f := newFleet(t, "predictive", 1)
	for i := range 2 {
		f.run(ask(text(i+1, testHistory)))
		f.prefill(f.mustReserve(ask(text(i+1, testHistory), text(10+i, 1000))), 10_000)
	}
	equal(t, "sent at once", f.submit(newcomer()).res != nil, true)
}

func TestHeldRequestsLeave(t *testing.T) {
	f, _ := thrashing(t, Config{})
	cancelled, orphan := f.mustHold(), f.mustHold()
	equal(t, "cancelled", cancelled.waiter.Cancel(), true)
	equal(t, "queued", f.Stats().Queued, 1)
	f.w[0].Remove()
	f.pass(time.Second)
	equal(t, "told that no worker is left", errors.Is(orphan.err, ErrNoWorker), true)
	equal(t, "answers", len(f.sent)+len(f.refused), 1)
}

func TestHoldingLeavesHalfOfTheQueueFree(t *testing.T) {
	f, _ := thrashing(t, Config{MaxQueue: 4})
	f.mustHold()
	f.mustHold()
	f.submit(newcomer())
	equal(t, "sent", len(f.sent) > 0, true)
	equal(t, "refused", f.Stats().Refused, 0)
}

func TestNothingIsHeldUnderAChosenTTFT(t *testing.T) {
	f, _ := thrashing(t, Config{Objective: Objective{TTFT: 2 * time.Second, StrictTTFT: true}})
	equal(t, "sent at once", f.submit(newcomer()).res != nil, true)
}

func TestHeldRequestsAreNotRefused(t *testing.T) {
	f, _ := thrashing(t, Config{Objective: Objective{TTFT: 2 * time.Second}})
	for range 200 {
		f.mustHold()
	}
	equal(t, "queued", f.Stats().Queued, 200)
	equal(t, "a short prompt was sent at once", f.submit(ask(text(4, 4000))).res != nil, true)
}
