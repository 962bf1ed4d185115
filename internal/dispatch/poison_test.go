package dispatch

import (
	"errors"
	"maps"
	"slices"
	"testing"
	"time"
)

const deadly = 0xdead << 32

func (r *rig) identified(fingerprint uint64) *Call {
	call := r.begin(new(light))
	call.Identify(fingerprint)
	return call
}

func (r *rig) kill(id string) {
	r.now = r.now.Add(time.Millisecond)
	r.workers[id].SetRoutable(false)
	r.workers[id].life = Life{ID: id, DownAt: r.now, OutAt: r.now}
}

func (r *rig) restartAll() {
	r.now = r.now.Add(time.Second)
	for _, w := range r.workers {
		w.SetRoutable(true)
		w.life.Ready = true
	}
}

// send has each attempt of one call fail after harm is done. It returns the workers that were reached, and the first Reserve's error.
func (r *rig) send(fingerprint uint64, fault Fault, harm func(id string)) (reached []string, err error) {
	call := r.identified(fingerprint)
	defer func() { call.End(r.now, 502) }()
	for {
		attempt, err := call.Reserve(r.now, nil)
		if errors.Is(err, ErrNoRetry) {
			return reached, nil
		} else if err != nil {
			return reached, err
		}
		reached = append(reached, attempt.WorkerID())
		harm(attempt.WorkerID())
		if !attempt.Fail(r.now, Failure{Fault: fault}) || !call.Retry() {
			return reached, nil
		}
	}
}

func harmless(string) {}

// serve has a call served, unless it gets an error.
func (r *rig) serve(call *Call) error {
	defer call.End(r.now, 200)
	attempt, err := call.Reserve(r.now, nil)
	if err != nil {
		return err
	}
	attempt.Finish(r.now, true)
	return nil
}

func distinct(ids []string) int { return len(slices.Compact(slices.Sorted(slices.Values(ids)))) }

func TestHowManyEnginesPoisonKills(t *testing.T) {
	for name, c := range map[string]struct {
		fault                   Fault
		workers, retries, kills int
	}{
		"by default":                  {Broken, 12, 3, 4},
		"after a 500":                 {Errored, 12, 3, 4},
		"by hanging":                  {Stalled, 12, 3, 4},
		"while its client times out":  {Abandoned, 12, 3, 4},
		"with retries off":            {Broken, 12, 0, 4},
		"with more retries":           {Broken, 12, 6, 7},
		"in a small fleet":            {Broken, 3, 3, 4},
		"in a fleet of just its size": {Broken, 4, 3, 4},
	} {
		r, kills := newRig(t, c.workers, Limits{MaxRetries: c.retries}), 0
		var err error
		for range 10 {
			_, err = r.send(deadly, c.fault, func(id string) { kills++; r.kill(id) })
			r.restartAll()
		}
		if kills != c.kills || !errors.Is(err, ErrPoison) {
			t.Errorf("%s: it killed %d, and then got %v", name, kills, err)
		}
		if err := r.serve(r.identified(deadly + 1)); err != nil {
			t.Errorf("%s: another request got %v", name, err)
		}
		r.now = r.now.Add(historyLife)
		if err := r.serve(r.identified(deadly)); err != nil {
			t.Errorf("%s: long after, it got %v", name, err)
		}
	}
}

func TestARequestThatGetsErrorsKeepsToItsEnginesAndIsNotRefused(t *testing.T) {
	for _, dieLater := range []bool{false, true} {
		r := newRig(t, 12, DefaultLimits)
		var all []string
		for range 5 {
			reached, err := r.send(deadly, Errored, harmless)
			if all = append(all, reached...); err != nil || len(reached) != 4 || distinct(all) != 4 {
				t.Fatalf("it has reached %v, and got %v", all, err)
			}
			r.now = r.now.Add(time.Second)
		}
		if dieLater {
			for _, id := range all[:4] {
				r.kill(id)
			}
		}
		r.now = r.now.Add(deathWindow)
		for _, id := range all[:4] { // Too late to be its doing.
			if !dieLater {
				r.kill(id)
			}
		}
		if err := r.serve(r.identified(deadly)); dieLater != errors.Is(err, ErrPoison) || !dieLater && err != nil {
			t.Errorf("with deaths in time %v, it got %v", dieLater, err)
		}
	}
}

func TestASuspectsEngineCountsThoughItsClientLeftFirst(t *testing.T) {
	r, kills := newRig(t, 8, DefaultLimits), 0
	for _, fault := range []Fault{Abandoned, Hopeless, Hopeless, Hopeless, Hopeless} {
		_, _ = r.send(deadly, fault, func(id string) { kills++; r.kill(id) })
	}
	if kills != 4 {
		t.Errorf("it killed %d", kills)
	}
}

func TestCopiesShareOneReach(t *testing.T) {
	r := newRig(t, 12, DefaultLimits)
	var attempts []*Attempt
	for range 3 {
		attempts = append(attempts, r.reserve(r.identified(deadly)))
	}
	var reached []string
	for ; len(attempts) > 0; attempts = attempts[1:] {
		a, call := attempts[0], attempts[0].leg.call
		if reached = append(reached, a.WorkerID()); a.Worker.(*fakeWorker).life.Ready {
			r.kill(a.WorkerID())
		}
		a.Fail(r.now, Failure{})
		call.Retry()
		if next, err := call.Reserve(r.now, nil); err == nil {
			attempts = append(attempts, next)
		} else {
			call.End(r.now, 502)
		}
	}
	if err := r.serve(r.identified(deadly)); distinct(reached) != 4 || !errors.Is(err, ErrPoison) {
		t.Errorf("they reached %v, and the next got %v", reached, err)
	}
}

func TestWhoIsNotTakenForPoison(t *testing.T) {
	for name, story := range map[string]func(*rig){
		"one that was served lately": func(r *rig) {
			_ = r.serve(r.identified(deadly))
			_, _ = r.send(deadly, Broken, r.kill)
		},
		"one that met a crash of the whole fleet": func(r *rig) {
			_, _ = r.send(deadly, Errored, harmless)
			for id := range r.workers {
				r.kill(id)
			}
		},
		"one whose client went on retrying while the fleet crashed": func(r *rig) {
			reached, _ := r.send(deadly, Broken, r.kill)
			rest := slices.DeleteFunc(slices.Sorted(maps.Keys(r.workers)), func(id string) bool { return slices.Contains(reached, id) })
			for _, id := range rest {
				r.kill(id)
			}
			r.restartAll()
			_, _ = r.send(deadly, Abandoned, r.kill)
		},
		"one of several in a small fleet that failed engine by engine": func(r *rig) {
			for _, id := range []string{"w4", "w5", "w6", "w7"} {
				r.kill(id)
			}
			r.now = r.now.Add(time.Second)
			reached, _ := r.send(deadly, Errored, harmless)
			r.kill(reached[0])
			_, _ = r.send(deadly+1, Broken, r.kill)
			if err := r.serve(r.identified(deadly)); errors.Is(err, ErrPoison) {
				r.t.Error("it was refused while the fleet was down")
			}
			r.restartAll()
			_ = r.serve(r.identified(deadly + 1))
		},
		"one whose engines were later taken out of the fleet": func(r *rig) {
			reached, _ := r.send(deadly, Errored, harmless)
			for _, id := range reached {
				r.workers[id].Remove()
				delete(r.workers, id)
			}
		},
		"one whose client gave up on engines that died much later": func(r *rig) {
			var reached []string
			for distinct(reached) < minReach {
				more, _ := r.send(deadly, Abandoned, harmless)
				reached = append(reached, more...)
			}
			r.now = r.now.Add(2 * deathWindow)
			for _, id := range reached {
				r.kill(id)
			}
			if err := r.serve(r.identified(deadly)); err != nil {
				r.t.Errorf("with other engines left, it got %v", err)
			}
		},
		"one that met orderly restarts": func(r *rig) {
			_, _ = r.send(deadly, Aborted, r.kill)
			_, _ = r.send(deadly, Drained, r.kill)
		},
		"one that met engines which were down already": func(r *rig) {
			for id, w := range r.workers {
				r.kill(id)
				w.SetRoutable(true)
			}
			r.now = r.now.Add(time.Second)
			_, _ = r.send(deadly, Errored, harmless)
		},
		"one of several that met the same dying engines": func(r *rig) {
			for id, w := range r.workers {
				w.SetRoutable(id < "w4")
			}
			reached, _ := r.send(deadly, Errored, harmless)
			_, _ = r.send(deadly+1, Errored, harmless)
			for _, id := range reached {
				r.kill(id)
			}
			r.restartAll()
			_ = r.serve(r.identified(deadly + 1))
		},
		"one that was served where its client pinned it": func(r *rig) {
			reached, _ := r.send(deadly, Broken, r.kill)
			r.restartAll()
			call := r.identified(deadly)
			call.Request().Pin = reached[0]
			_ = r.serve(call)
		},
		"a long stream that outlived many engines": func(r *rig) {
			call := r.identified(deadly)
			for n := 1; n <= 6; n++ {
				a := r.reserve(call)
				r.now = r.now.Add(steadyRun)
				r.kill(a.WorkerID())
				a.Fail(r.now, Failure{Begun: true, TextBytes: n * progressBytes})
				call.Continue(Sequel{Request: new(light)})
			}
			call.End(r.now, 499)
		},
	} {
		r := newRig(t, 8, DefaultLimits)
		story(r)
		r.restartAll()
		if err := r.serve(r.identified(deadly)); err != nil || len(r.watch.failing) != 0 {
			t.Errorf("%s got %v, and %d are still suspect", name, err, len(r.watch.failing))
		}
	}
}

func TestRequestsThatSharedTwoDeathsGoSeparateWays(t *testing.T) {
	r := newRig(t, 7, DefaultLimits)
	only := func(worker string) {
		for id, w := range r.workers {
			w.SetRoutable(id == worker)
		}
	}
	only("w6")
	var attempts []*Attempt
	for i := range uint64(3) {
		attempts = append(attempts, r.reserve(r.identified(deadly+i)))
	}
	r.kill("w6")
	only("w0")
	for i, a := range attempts {
		a.Fail(r.now, Failure{})
		a.leg.Retry()
		attempts[i] = r.reserve(a.leg.call)
	}
	r.kill("w0")
	for _, id := range []string{"w1", "w2", "w3", "w4", "w5"} {
		r.workers[id].SetRoutable(true)
	}
	for _, busy := range []string{"w2", "w3", "w4", "w5"} { // So that by load alone, all would go to w1.
		for range 4 {
			call := r.begin(new(light))
			call.Request().Pin = busy
			r.reserve(call)
			defer call.End(r.now, 200)
		}
	}
	var next []string
	for _, a := range attempts {
		a.Fail(r.now, Failure{})
		a.leg.Retry()
		next = append(next, r.reserve(a.leg.call).WorkerID())
		defer a.leg.call.End(r.now, 200)
	}
	if distinct(next) != len(next) {
		t.Errorf("they went to %v", next)
	}
}

func TestManyFailuresDoNotPushPoisonOutOfItsTable(t *testing.T) {
	r := newRig(t, 8, DefaultLimits)
	_, _ = r.send(deadly, Broken, r.kill)
	_ = r.serve(r.identified(deadly))
	for i := range uint64(2 * maxFailing) {
		_, _ = r.send(deadly+1+i, Abandoned, harmless)
	}
	if err := r.serve(r.identified(deadly)); !errors.Is(err, ErrPoison) || len(r.watch.failing) != maxFailing {
		t.Errorf("got %v, with %d remembered", err, len(r.watch.failing))
	}
}

// A wire keeps what a dispatcher tells its peers.
type wire struct{ messages [][]byte }

func (w *wire) Tell(message []byte) { w.messages = append(w.messages, message) }
func (w *wire) Turn() int           { return 1 }

func FuzzHear(f *testing.F) {
	told := &wire{}
	for kind := servedNews; kind <= lastNews; kind++ {
		(&watch{peers: told}).tell(news{kind: kind, fingerprint: deadly, age: time.Second, worker: "w0"})
	}
	for _, message := range told.messages {
		f.Add(message)
	}
	f.Fuzz(func(t *testing.T, message []byte) {
		r := newRig(t, 2, DefaultLimits)
		for range 5 {
			if err := r.Hear(r.now, message); (err == nil) != (len(message) >= newsHead && len(message) <= newsHead+maxWorkerID) {
				t.Fatalf("%d bytes gave %v", len(message), err)
			}
			if _, err := r.send(deadly, Declined, harmless); err != nil {
				t.Fatalf("news of one engine had a request refused: %v", err)
			}
		}
	})
}
