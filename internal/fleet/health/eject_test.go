package health

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/route"
)

// missUntilEjected has the first worker miss up to 100 requests while its peers serve. If retried, they serve those too.
func (r *rig) missUntilEjected(retried bool) (misses int) {
	for ; r.w.State() == Ready && misses < 100; misses++ {
		r.w.Missed(r.now, 0)
		if retried {
			r.w.Failed(r.now, errors.New("it broke"))
		}
		for _, peer := range r.workers[1:] {
			peer.Succeeded(r.now)
		}
		r.pass(100 * time.Millisecond)
	}
	return misses
}

func TestWhatEjectsAWorkerThatMisses(t *testing.T) {
	for name, c := range map[string]struct {
		retried, occupied bool
		own, peers        gauge.Verdict
		want              State
	}{
		"others serve what it fails":          {retried: true, want: Ejected},
		"it rejects the canary too":           {own: gauge.Failed, want: Ejected},
		"it says 429 with nothing to do":      {own: gauge.Busy, want: Ejected},
		"it says 429 because it is full":      {own: gauge.Busy, occupied: true, want: Ready},
		"it gets one client's bad requests":   {want: Ready},
		"no worker serves the canary":         {own: gauge.Failed, peers: gauge.Failed, want: Ready},
		"the canary does not suit its engine": {own: gauge.Unfit, want: Ready},
	} {
		r := newRig(t, 3)
		r.verdicts = map[*Worker]gauge.Verdict{r.w: c.own, r.workers[1]: c.peers, r.workers[2]: c.peers}
		if c.occupied {
			r.occupy()
		}
		misses := r.missUntilEjected(c.retried)
		if r.w.State() != c.want || c.want == Ejected && misses != tooMany {
			t.Errorf("%s: it is %s after %d misses", name, r.w.State(), misses)
		}
		if share := r.share(); share > 10 {
			t.Errorf("%s: it still gets %d%%", name, share)
		}
	}
}

func TestANewEngineIsNotBlamedForTheLastOnesEnd(t *testing.T) {
	r := newRig(t, 3)
	r.occupy()
	r.w.Drain(r.now, time.Time{})
	died := r.now
	for range remembered {
		r.w.Missed(died, 0)
	}
	r.pass(time.Second)
	r.w.Resume(r.now)
	for range remembered {
		r.w.Failed(died, errors.New("it broke"))
	}
	r.pass(time.Second)
	if got := r.w.record.get(); r.w.State() != Ready || got.misses()+got.failures() > 0 {
		t.Errorf("it is %s, with the record %+v", r.w.State(), got)
	}
}

func TestAFloodOfBadRequestsHidesNoWorkerThatRejectsAll(t *testing.T) {
	for verdict, want := range map[gauge.Verdict]State{gauge.Failed: Ejected, gauge.Passed: Ready} {
		r := newRig(t, 2)
		r.verdicts[r.w] = verdict
		for i := range 100 {
			r.w.Missed(r.now, 0)
			if r.workers[1].Missed(r.now, 0); i%10 == 0 {
				r.workers[1].Succeeded(r.now)
			}
			r.pass(10 * time.Millisecond)
		}
		if r.w.State() != want {
			t.Errorf("it is %s, want %s", r.w.State(), want)
		}
	}
}

func TestWhoIsEjected(t *testing.T) {
	ejected := func(seed uint64, rates []float64) (out []int) {
		r, random := newRig(t, len(rates)), rand.New(rand.NewPCG(seed, 0))
		for step := range 700 { // Too short for any to return.
			n := random.IntN(len(rates))
			r.w = r.workers[n]
			if r.w.State() != Ready {
				continue
			}
			if step < 300 || random.Float64() >= rates[n] {
				r.w.Succeeded(r.now)
			} else {
				r.w.Missed(r.now, 0)
				if served := 1 - math.Pow(slices.Min(rates), 3); random.Float64() < served {
					r.w.Failed(r.now, errors.New("it broke"))
				}
			}
			if r.pass(10 * time.Millisecond); r.w.State() == Ejected {
				out = append(out, n)
			}
		}
		slices.Sort(out)
		return out
	}
	for seed := range uint64(10) {
		for _, c := range []struct {
			rates []float64
			want  []int
		}{
			{[]float64{1}, nil},
			{[]float64{1, 0}, []int{0}},
			{[]float64{0, 0.4, 0, 0}, []int{1}},
			{[]float64{1, 1, 0, 1}, []int{0, 1, 3}},
			{[]float64{0.02, 0.02, 0.02, 0.02}, nil},
		} {
			if got := ejected(seed, c.rates); !slices.Equal(got, c.want) {
				t.Errorf("seed %d: of workers that fail %v, %v were ejected", seed, c.rates, got)
			}
		}
		// Failures that all share may cost a worker or two before the pattern shows.
		for _, rate := range []float64{0.3, 0.6, 1} {
			if got := ejected(seed, slices.Repeat([]float64{rate}, 8)); len(got) > 4 {
				t.Errorf("seed %d: when all fail %v, %v were ejected", seed, rate, got)
			}
		}
	}
}

func TestEjectionsDoubleUpToALimitAndAreForgiven(t *testing.T) {
	r := newRig(t, 3)
	eject := func(seconds time.Duration) {
		t.Helper()
		r.missUntilEjected(true)
		r.pass(seconds*time.Second - 200*time.Millisecond)
		r.want(Ejected, 0)
		if r.pass(200 * time.Millisecond); r.w.State() != Ready {
			t.Errorf("it is %s after %d s", r.w.State(), seconds)
		}
	}
	for _, seconds := range []time.Duration{5, 10, 20, 20} {
		eject(seconds)
	}
	r.pass((cleanSlate + 1) * time.Second)
	eject(5)
}

func TestAnEjectedWorkerReturnsByTheCanary(t *testing.T) {
	for name, c := range map[string]struct {
		own, peers gauge.Verdict
		want       State
	}{
		"it still fails":          {gauge.Failed, gauge.Passed, Ejected},
		"it hangs":                {gauge.Unanswered, gauge.Passed, Ejected},
		"no canary suits it":      {gauge.Unfit, gauge.Passed, Ready},
		"no canary suits any":     {gauge.Failed, gauge.Failed, Ready},
		"all are too slow for it": {gauge.Unanswered, gauge.Unanswered, Ready},
	} {
		r := newRig(t, 2)
		r.verdicts = map[*Worker]gauge.Verdict{r.w: c.own, r.workers[1]: c.peers}
		r.missUntilEjected(true)
		if r.pass(time.Hour); r.w.State() != c.want || r.asked[r.workers[1]] > 2 {
			t.Errorf("%s: it is %s, and its peer was asked %d times", name, r.w.State(), r.asked[r.workers[1]])
		}
		delete(r.verdicts, r.w)
		if r.pass(3 * time.Second); r.w.State() != Ready {
			t.Errorf("%s: mended, it is %s", name, r.w.State())
		}
	}
}

func TestARestartEndsAnEjectionAndMakesTheNextNoLonger(t *testing.T) {
	for _, reports := range [][]gauge.Health{{{Restarts: 1}}, {{Fault: gauge.Closed}, {}}} {
		r := newRig(t, 3)
		r.missUntilEjected(true)
		for _, health := range reports {
			r.w.Report(r.now, health)
		}
		if r.w.State() != Ready {
			t.Errorf("after %+v it is %s", reports, r.w.State())
		}
		r.missUntilEjected(true)
		if r.pass(5 * time.Second); r.w.Status(r.now).Ejections != 2 || r.w.State() != Ready {
			t.Errorf("after %+v: %+v", reports, r.w.Status(r.now))
		}
	}
}

func TestAWorkerIsJudgedOnlyBesideItsOwnModel(t *testing.T) {
	r := newRig(t, 3)
	r.w.SetModels([]string{"other"})
	if r.missUntilEjected(true); r.w.State() != Ready {
		t.Errorf("a model's only worker is %s", r.w.State())
	}
}

// send puts a request on the first worker.
func (r *rig) send(req route.Request, promptTokens int) *route.Reservation {
	req.Model, req.Pin, req.Prompts = "m", "0", []route.Prompt{{Tokens: promptTokens}}
	res, err := r.router.Reserve(r.now, &req)
	if err != nil {
		r.t.Fatal(err)
	}
	return res
}

// learn has the first worker serve prompts at 10,000 tokens a second, and replies at 50.
func (r *rig) learn() {
	for i := range 40 {
		tokens := 1000 << (i % 5)
		res := r.send(route.Request{Stream: true}, tokens)
		r.now = r.now.Add(20*time.Millisecond + time.Duration(tokens)*100*time.Microsecond)
		res.FirstToken(r.now)
		r.now = r.now.Add(time.Second)
		res.Release(r.now, route.Outcome{Served: true, OutputTokens: 51})
	}
}

func TestWhenTheRequestsOfASilentWorkerMove(t *testing.T) {
	const never = 0
	stream := route.Request{Stream: true}
	for name, c := range map[string]struct {
		request      route.Request
		promptTokens int
		unlearned    bool
		loads        []gauge.Load
		own, peer    gauge.Verdict
		least, most  time.Duration // In seconds, of the first five minutes.
	}{
		"a short prompt":                {request: stream, promptTokens: 100, least: 5, most: 7},
		"a prompt of 15 s":              {request: stream, promptTokens: 100_000, least: 45, most: 120},
		"a prompt at an unknown speed":  {request: stream, promptTokens: 8000, unlearned: true, most: never},
		"every engine hangs":            {request: stream, promptTokens: 100, peer: gauge.Unanswered, most: never},
		"it serves the canary":          {request: route.Request{MaxTokens: 10}, own: gauge.Passed, most: never},
		"it has no room for the canary": {request: stream, promptTokens: 100, own: gauge.Busy, least: 5, most: 7},
		"it fails the canary":           {request: stream, promptTokens: 100, own: gauge.Failed, least: 5, most: 7},
		"unstreamed replies fill it":    {loads: []gauge.Load{{Running: 1}}, own: gauge.Busy, most: never},
		"a short unstreamed reply":      {request: route.Request{MaxTokens: 10}, least: 5, most: 8},
		"a reply of 40 s may fill it":   {request: route.Request{MaxTokens: 2000}, least: 120, most: 200},
		"so may eight replies of 5 s":   {request: route.Request{MaxTokens: 250, Choices: 8}, least: 120, most: 200},
		"a reply with no limit may":     {loads: []gauge.Load{{Running: 1, Waiting: 1}}, most: never},
		"it has room, and no limit":     {loads: []gauge.Load{{Running: 1}}, least: 5, most: 7},
		"its counter has stopped":       {request: route.Request{MaxTokens: 2000}, loads: []gauge.Load{{Computed: 1}, {Computed: 2, Waiting: 1}}, least: 5, most: 7},
	} {
		r := newRig(t, 2)
		r.verdicts = map[*Worker]gauge.Verdict{r.w: gauge.Unanswered, r.workers[1]: c.peer}
		if c.own != 0 {
			r.verdicts[r.w] = c.own
		}
		if !c.unlearned {
			r.learn()
		}
		for _, load := range c.loads {
			r.w.route.ReportLoad(r.now, load)
		}
		r.send(c.request, c.promptTokens)
		moves := r.pass(5 * time.Minute)[Move]
		switch {
		case c.most == never && (len(moves) > 0 || r.w.State() != Ready):
			t.Errorf("%s: it is %s, and requests moved %d times", name, r.w.State(), len(moves))
		case c.most != never && (len(moves) == 0 || moves[0] < c.least*time.Second || moves[0] > c.most*time.Second || r.w.State() != Ejected):
			t.Errorf("%s: it is %s, and requests moved after %v", name, r.w.State(), moves[:min(len(moves), 1)])
		}
	}
}

func TestOnlyAWorkerThatDeliversNothingIsAsked(t *testing.T) {
	r := newRig(t, 2)
	r.pass(time.Minute)
	res := r.send(route.Request{Stream: true}, 100)
	for i := range uint64(60) {
		if r.pass(time.Second); i < 30 {
			res.Delivered(r.now)
		} else {
			r.w.route.ReportLoad(r.now, gauge.Load{Computed: i})
		}
	}
	res.Release(r.now, route.Outcome{})
	if r.pass(time.Minute); len(r.asked) > 0 {
		t.Errorf("it was asked %d times", r.asked[r.w])
	}
}

func TestHangUpsDoNotEraseASilence(t *testing.T) {
	r := newRig(t, 2)
	r.verdicts[r.w] = gauge.Unanswered
	for range 3 {
		r.pass(time.Minute)
		res := r.send(route.Request{Stream: true}, 1)
		r.pass(700 * time.Millisecond)
		res.Release(r.now, route.Outcome{})
	}
	r.pass(2 * time.Second)
	r.want(Ready, 0)
	r.pass(5 * time.Second)
	r.want(Ejected, 0)
}

func TestFirstTokensAloneDoNotHideAStall(t *testing.T) {
	r := newRig(t, 2)
	r.verdicts[r.w] = gauge.Unanswered
	for range 10 {
		if r.w.State() == Ready {
			r.send(route.Request{Stream: true}, 1).FirstToken(r.now)
		}
		r.pass(time.Second)
	}
	r.want(Ejected, 0)
}

func TestOneRankThatHangsLeavesTheOthersInService(t *testing.T) {
	for _, workers := range []int{1, 2} {
		r := newRig(t, workers)
		r.w.route.Update(route.WorkerConfig{ID: "0", Models: []string{"m"}, Ranks: 2})
		r.verdicts[r.w] = gauge.Unanswered
		r.send(route.Request{Stream: true, PinRank: new(uint32(1))}, 1)
		if moves := r.pass(10 * time.Second)[Move]; (len(moves) > 0) != (workers > 1) || r.w.State() != Ready {
			t.Errorf("one of %d is %s, and requests moved %d times", workers, r.w.State(), len(moves))
		}
		ranks := func() (got [2]int) {
			for range 10 {
				res := r.send(route.Request{Light: true}, 1)
				res.Release(r.now, route.Outcome{})
				got[res.Rank]++
			}
			return got
		}
		if got := ranks(); got[1] > 0 {
			t.Errorf("the ranks got %v", got)
		}
		delete(r.verdicts, r.w)
		if r.pass(3 * time.Second); ranks()[1] == 0 {
			t.Error("the rank did not come back")
		}
	}
}

func TestASleepingWorkerLosesItsRequestsAndIsAskedNothing(t *testing.T) {
	r := newRig(t, 2)
	r.send(route.Request{}, 100_000)
	r.w.Report(r.now, gauge.Health{Fault: gauge.Asleep, Problem: "asleep"})
	r.want(Down, 0)
	if moves := r.pass(time.Minute)[Move]; len(moves) == 0 || moves[0] > 3*time.Second || len(r.asked) > 0 {
		t.Errorf("requests moved after %v, and %d workers were asked", moves[:min(len(moves), 1)], len(r.asked))
	}
	r.w.Report(r.now, gauge.Health{})
	r.pass(slowStart * time.Second)
	r.want(Ready, 50)
}

func TestWhatDoesNotPutOffAMove(t *testing.T) {
	for name, meanwhile := range map[string]func(*rig){
		"answers that need no model": func(r *rig) {
			r.send(route.Request{Light: true, Clerical: true}, 0).Release(r.now, route.Outcome{Served: true})
		},
		"later prompts": func(r *rig) { r.send(route.Request{Stream: true}, 2000) },
	} {
		r := newRig(t, 2)
		r.learn()
		r.verdicts[r.w] = gauge.Unanswered
		r.send(route.Request{Stream: true}, 100)
		for second := 0; r.w.State() == Ready; second++ {
			if second > 10 {
				t.Fatalf("%s: it is still ready", name)
			}
			meanwhile(r)
			r.pass(time.Second)
		}
	}
}

func TestAVideoIsGivenTimeThatItsTokensDoNotExplain(t *testing.T) {
	r := newRig(t, 2)
	r.learn()
	r.verdicts[r.w] = gauge.Unanswered
	if _, err := r.router.Reserve(r.now, &route.Request{Model: "m", Pin: "0", Stream: true, Prompts: []route.Prompt{{Tokens: 300, Media: true}}}); err != nil {
		t.Fatal(err)
	}
	if moves := r.pass(time.Minute)[Move]; len(moves) == 0 || moves[0] < 30*time.Second {
		t.Errorf("it was moved after %v", moves[:min(len(moves), 1)])
	}
}

func TestAWitnessIsFoundBeyondManyHungPeers(t *testing.T) {
	r := newRig(t, maxPeers+3)
	hung := r.workers[:maxPeers+1]
	for i, w := range hung {
		r.verdicts[w] = gauge.Unanswered
		if _, err := r.router.Reserve(r.now, &route.Request{Model: "m", Pin: fmt.Sprint(i), Stream: true}); err != nil {
			t.Fatal(err)
		}
	}
	for range 20 {
		for _, w := range hung {
			r.w = w
			r.pass(time.Second / maxPeers)
		}
	}
	if i := slices.IndexFunc(hung, func(w *Worker) bool { return w.State() != Ejected }); i >= 0 {
		t.Errorf("worker %d is %s", i, hung[i].State())
	}
}
