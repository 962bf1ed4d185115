package health

import (
	"cmp"
	"fmt"
	"log/slog"
	"slices"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/route"
)

// A rig is a board over a real router, with workers that are ready. Most tests trouble the first.
type rig struct {
	t       *testing.T
	now     time.Time
	board   *Board
	router  *route.Router
	w       *Worker
	workers []*Worker
	// verdicts holds what a worker makes of a canary, if not Passed, and asked counts them.
	verdicts map[*Worker]gauge.Verdict
	asked    map[*Worker]int
}

func newRig(t *testing.T, workers int) *rig {
	router, err := route.New(route.Config{Policy: "round-robin"})
	if err != nil {
		t.Fatal(err)
	}
	r := &rig{t: t, now: time.Unix(1000, 0), router: router, board: &Board{Interval: time.Second, FrozenTimeout: time.Minute}}
	r.verdicts, r.asked = map[*Worker]gauge.Verdict{}, map[*Worker]int{}
	for range workers {
		r.add().Admit(r.now)
	}
	return r
}

func (r *rig) add() *Worker {
	added, err := r.router.Add(route.WorkerConfig{ID: fmt.Sprint(len(r.workers)), Models: []string{"m"}})
	if err != nil {
		r.t.Fatal(err)
	}
	w := r.board.Add(added, slog.New(slog.DiscardHandler))
	w.SetModels([]string{"m"})
	r.workers = append(r.workers, w)
	r.w = r.workers[0]
	return w
}

// pass lets time go by, with a tick only when the first worker asks for one. It returns the tasks and their times.
func (r *rig) pass(d time.Duration) map[Task][]time.Duration {
	tasks, start := map[Task][]time.Duration{}, r.now
	for {
		duties, next := r.w.Tick(r.now)
		for _, duty := range duties {
			tasks[duty.Task] = append(tasks[duty.Task], r.now.Sub(start))
			if duty.Task == Ask {
				r.asked[r.workers[slices.IndexFunc(r.workers, func(w *Worker) bool { return w.route == duty.Worker })]]++
			}
		}
		if r.answer() {
			continue
		}
		if next.IsZero() || next.After(start.Add(d)) {
			r.now = start.Add(d)
			return tasks
		}
		r.now = next
	}
}

// answer gives each canary its verdict at once, or when its time is up. It reports whether there was any.
func (r *rig) answer() (answered bool) {
	for _, w := range r.workers {
		for n, rank := range w.ranks {
			verdict := cmp.Or(r.verdicts[w], gauge.Passed)
			if c := rank.canary; c.awaited() && (verdict != gauge.Unanswered || r.now.Sub(c.askedAt) >= r.board.CanaryTimeout()) {
				w.Answered(r.now, uint32(n), gauge.Canary{Verdict: verdict})
				answered = true
			}
		}
	}
	return answered
}

// share returns how many of 100 requests go to the first worker.
func (r *rig) share() (n int) {
	for range 100 {
		if res, err := r.router.Reserve(r.now, &route.Request{Model: "m", Light: true}); err == nil {
			if res.Release(r.now, route.Outcome{}); res.Worker.ID() == "0" {
				n++
			}
		}
	}
	return n
}

func (r *rig) want(state State, share int) {
	r.t.Helper()
	if got := r.share(); r.w.State() != state || got != share {
		r.t.Errorf("the worker is %s with %d%% of requests, want %s with %d%%", r.w.State(), got, state, share)
	}
}

func (r *rig) occupy() *route.Reservation {
	res, err := r.router.Reserve(r.now, &route.Request{Model: "m", Pin: "0"})
	if err != nil {
		r.t.Fatal(err)
	}
	return res
}

func TestAWorkerGetsNothingUntilItIsAdmitted(t *testing.T) {
	r := newRig(t, 0)
	r.add().Report(r.now, gauge.Health{Fault: gauge.Unhealthy, Problem: "loading"})
	r.want(Starting, 0)
	if problem := r.w.Status(r.now).Problem; problem != "loading" {
		t.Errorf("its problem is %q", problem)
	}
	r.w.Report(r.now, gauge.Health{})
	r.add().Admit(r.now)
	r.want(Starting, 0)
	r.w.Admit(r.now)
	r.want(Ready, 50) // It is new, and not back, so it has no slow start.
}

func TestOnlyAWorkerThatTakesNoConnectionsIsNeverTried(t *testing.T) {
	for fault, alone := range map[gauge.Fault]int{gauge.Unhealthy: 100, gauge.Unresponsive: 100, "of a later release": 100, gauge.Closed: 0} {
		r := newRig(t, 2)
		r.w.Report(r.now, gauge.Health{Fault: fault})
		r.want(Down, 0)
		r.workers[1].Remove()
		if r.want(Down, alone); r.w.Usable() != (alone > 0) {
			t.Errorf("with the fault %q, usable is %v", fault, r.w.Usable())
		}
	}
}

func TestTheRoutersOwnConnectionOutweighsTheMonitor(t *testing.T) {
	r := newRig(t, 1)
	r.w.Dialled(r.now, gauge.Unresponsive, "no route")
	r.w.Report(r.now, gauge.Health{})
	r.want(Down, 0)
	r.w.Dialled(r.now, gauge.NoFault, "")
	r.want(Ready, 100)
}

func TestAWorkerThatIsBackStartsSlowly(t *testing.T) {
	r := newRig(t, 2)
	r.w.Report(r.now, gauge.Health{Fault: gauge.Closed})
	r.w.Report(r.now, gauge.Health{})
	if share := r.share(); share == 0 || share > 10 || !r.w.Status(r.now).Recovering {
		t.Errorf("it got %d%% at once", share)
	}
	r.pass(slowStart * time.Second)
	r.want(Ready, 50)
}

func TestClientsThatHearFromAnEngineExcuseItsLateChecks(t *testing.T) {
	r := newRig(t, 2)
	r.w.Heard(r.now)
	r.w.Report(r.now, gauge.Health{Fault: gauge.Unresponsive, Silent: true})
	r.want(Ready, 50)
	r.pass(excusesSilence)
	r.want(Ready, 0)
	r.w.Heard(r.now)
	r.pass(time.Second)
	r.want(Ready, 50)
	r.pass(excusesTimeouts)
	r.want(Down, 0)

}

func TestOnlyACheckThatPassesEndsAFault(t *testing.T) {
	for _, first := range []gauge.Fault{gauge.Unhealthy, gauge.Closed, gauge.Unresponsive} {
		r := newRig(t, 2)
		r.w.Report(r.now, gauge.Health{Fault: first})
		r.w.Heard(r.now)
		r.w.Report(r.now, gauge.Health{Fault: gauge.Unresponsive})
		r.pass(time.Second)
		r.want(Down, 0)
	}
	r := newRig(t, 2)
	r.w.Heard(r.now)
	r.w.Report(r.now, gauge.Health{Fault: gauge.Unhealthy})
	r.want(Down, 0) // Its own word is not excused.
}

func TestWhenHangingRequestsAreSwept(t *testing.T) {
	for name, c := range map[string]struct {
		fault         gauge.Fault
		workers       int
		frozenTimeout time.Duration
		sweeps        int // In two minutes.
	}{
		"a closed port, and somewhere to go": {gauge.Closed, 2, time.Minute, 41},
		"a closed port, and nowhere to go":   {gauge.Closed, 1, time.Minute, 3},
		"a frozen engine":                    {gauge.Unresponsive, 2, time.Minute, 3},
		"a frozen engine, with no limit":     {gauge.Unresponsive, 2, 0, 0},
		"an engine that answers":             {gauge.Unhealthy, 2, time.Minute, 0},
		"a sound engine":                     {gauge.NoFault, 2, time.Minute, 0},
	} {
		r := newRig(t, c.workers)
		r.board.FrozenTimeout = c.frozenTimeout
		r.occupy()
		r.w.Report(r.now, gauge.Health{Fault: c.fault})
		if got := r.pass(2 * time.Minute)[Sweep]; len(got) != c.sweeps {
			t.Errorf("%s: swept at %v", name, got)
		}
	}
}

func TestADrain(t *testing.T) {
	r := newRig(t, 2)
	res := r.occupy()
	r.w.Drain(r.now, r.now.Add(time.Second))
	if !r.w.Resume(r.now) || len(r.pass(time.Minute)[BreakOff]) > 0 {
		t.Error("a drain outlived its undoing")
	}
	r.want(Ready, 50)

	for _, deadline := range []time.Time{r.now.Add(time.Hour), r.now.Add(time.Second), r.now.Add(time.Minute), {}} {
		r.w.Drain(r.now, deadline)
	}
	r.want(Draining, 0)
	duties := r.pass(2 * time.Second)
	if breaks := duties[BreakOff]; len(breaks) == 0 || breaks[0] != time.Second+drainTick || len(duties[Leave]) > 0 {
		t.Errorf("with a request in flight, the duties were %v", duties)
	}
	res.Release(r.now, route.Outcome{})
	if len(r.pass(0)[Leave]) != 1 || r.w.Resume(r.now) || len(r.board.byModel["m"]) != 1 || r.share() != 0 {
		t.Error("it did not leave for good")
	}
}
