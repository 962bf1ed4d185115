package dispatch

import (
	"errors"
	"reflect"
	"sync"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/route"
)

func TestTheReportCountsTheWholeReplyOnce(t *testing.T) {
	r := newRig(t, 2, DefaultLimits)
	at := func(seconds int) time.Time { return r.now.Add(time.Duration(seconds) * time.Second) }
	req := prompt(100)
	call := r.begin(req)
	first, _ := call.Reserve(at(1), nil)
	first.FirstToken(at(2))
	first.Progress(at(3), Usage{Prompt: -1, Cached: -1, Output: 10})
	first.Fail(at(4), Failure{Begun: true, TextBytes: 40})
	first.Progress(at(4), Usage{Output: 99})
	call.Continue(Sequel{Request: prompt(110), Carried: 10})
	second, _ := call.Reserve(at(5), nil)
	second.FirstToken(at(6))
	second.Progress(at(7), Usage{Prompt: 110, Cached: 108, Output: 5})
	if seen := call.Glance(at(7)); seen.Stage != Streaming || seen.OutputTokens != 15 || seen.Worker != second.WorkerID() || seen.Tries[1].Result != Running {
		t.Errorf("while it runs it is %+v", seen)
	}
	second.Finish(at(7), true)
	want := Report{
		ID: "id", Route: "route", Status: 200, Served: true, Arrived: r.now, Placed: at(1), FirstToken: at(2), Ended: at(8),
		Request: req, Reservation: second.Reservation, Worker: second.WorkerID(), PromptTokens: 100, CachedTokens: 100, OutputTokens: 15, Migrations: 1,
		Model: req.Model, Attempts: 2, Tries: []Try{
			{Worker: first.WorkerID(), Began: time.Second, Ended: 4 * time.Second, Result: Failed, Fault: Broken, Migrated: true},
			{Worker: second.WorkerID(), Began: 5 * time.Second, Ended: 7 * time.Second, Result: Served},
		},
	}
	if got := call.End(at(8), 200); !reflect.DeepEqual(*got, want) || r.reports != 1 || r.counts["first token"] != 1 || first.Worker.(*fakeWorker).heard != 1 {
		t.Errorf("got %+v\nwant %+v\nand counted %v", got, want, r.counts)
	}
}

func TestAStreamThatLacksOnlyItsEndIsServed(t *testing.T) {
	r := newRig(t, 1, DefaultLimits)
	call := r.begin(prompt(100))
	attempt := r.reserve(call)
	attempt.Progress(r.now, Usage{Prompt: -1, Cached: -1, Output: 13})
	attempt.Fail(r.now, Failure{Begun: true, TextBytes: 40})
	call.Complete(12)
	if got := call.End(r.now, 200); !got.Served || got.OutputTokens != 12 {
		t.Errorf("got %+v", got)
	}
}

func TestARequestThatIsRefusedEarlyIsStillReported(t *testing.T) {
	r := newRig(t, 1, DefaultLimits)
	if got := r.Begin(r.now, "id", "route").End(r.now, 401); got.Served || got.Request != nil || got.PromptTokens != -1 || r.reports != 1 {
		t.Errorf("got %+v", got)
	}
}

func TestAQueuedCallIsWokenOnce(t *testing.T) {
	r := newRig(t, 1, DefaultLimits)
	ahead, call, woken := r.begin(prompt(100)), r.begin(prompt(100)), 0
	r.reserve(ahead)
	for range 2 { // Asking early does no harm.
		if _, err := call.Reserve(r.now, func() { woken++ }); !errors.Is(err, ErrQueued) || r.held() != 2 || r.Tick(r.now).IsZero() {
			t.Fatalf("got %v, with %d held", err, r.held())
		}
	}
	ahead.End(r.now, 499)
	if r.reserve(call); woken != 1 || r.held() != 1 {
		t.Errorf("woken %d times, with %d held", woken, r.held())
	}
	call.End(r.now, 499)
}

func TestLeavingTheQueueRacesWithGettingAWorker(t *testing.T) {
	r := newRig(t, 1, DefaultLimits)
	r.config.Observers = nil
	for round := range 2000 {
		ahead, call := r.begin(prompt(100)), r.begin(prompt(100))
		r.reserve(ahead)
		if _, err := call.Reserve(r.now, func() {}); !errors.Is(err, ErrQueued) {
			t.Fatal(err)
		}
		var both sync.WaitGroup
		if both.Go(func() { ahead.End(r.now, 499) }); round%10 == 0 {
			both.Wait() // The answer has come, and is never taken.
		}
		call.End(r.now, 499)
		if both.Wait(); r.held() != 0 {
			t.Fatalf("round %d left a reservation", round)
		}
	}
}

func TestAnAnswerThatComesAfterTheCallHasLeftIsReleased(t *testing.T) {
	r := newRig(t, 1, DefaultLimits)
	reservation, err := r.router.Reserve(r.now, prompt(100))
	if err != nil {
		t.Fatal(err)
	}
	late := &ticket{waiter: tooLate{}, wake: func() { t.Error("a call that has left was woken") }}
	late.cancel(r.now)
	late.answer(reservation, nil)
}

type tooLate struct{}

func (tooLate) Cancel() bool { return false }

func TestAPromptThatFitsNowhereGoesToTheRoomiestWorkerItMay(t *testing.T) {
	r := newRig(t, 3, DefaultLimits)
	for want, only := range map[string][]string{"w2": nil, "w0": {"w0"}} {
		req := prompt(5000)
		req.Only = only
		call := r.begin(req)
		if got := r.reserve(call).WorkerID(); got != want {
			t.Errorf("it went to %s, want %s", got, want)
		}
		call.End(r.now, 400)
	}
}

func TestAModelThatIsExpectedBackHasNoWorker(t *testing.T) {
	r := newRig(t, 0, DefaultLimits)
	for expects, want := range map[bool]error{true: route.ErrNoWorker, false: route.ErrUnknownModel} {
		r.expects = expects
		call := r.begin(prompt(100))
		if _, err := call.Reserve(r.now, nil); !errors.Is(err, want) {
			t.Errorf("got %v, want %v", err, want)
		}
		call.End(r.now, 503)
	}
}
