package route

import (
	"errors"
	"fmt"
	"go/build"
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/kv"
)

func TestBadConfigNamesTheCause(t *testing.T) {
	for want, config := range map[string]Config{
		`"fastest"`: {Policy: "fastest"}, "TTL": {PredictedTTL: -1}, "queue -1": {MaxQueue: -1},
	} {
		if _, err := New(config); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v: got %v, want an error with %s", config, err, want)
		}
	}
	f := newFleet(t, "", 1)
	if _, err := f.Add(workerConfig("w0")); err == nil || !strings.Contains(err.Error(), "w0") {
		t.Errorf("a duplicate id gave %v", err)
	}
}

func TestConcurrentReservationsDifferByAtMostOne(t *testing.T) {
	f := newFleet(t, "least-loaded", 7)
	var group sync.WaitGroup
	occupancies := make([]int, 1000)
	for i := range occupancies {
		group.Go(func() {
			res, err := f.Reserve(f.clock, ask(text(1, 64)))
			if err != nil || res.Candidates != 7 {
				t.Errorf("got %+v, %v", res, err)
				return
			}
			occupancies[i] = res.Occupancy
		})
	}
	group.Wait()
	for _, w := range f.w {
		if n := w.Status().InFlight; n != 142 && n != 143 {
			t.Errorf("%s has %d of 1,000 requests", w.ID(), n)
		}
	}
	slices.Sort(occupancies)
	for i, got := range occupancies {
		equal(t, "occupancy", got, i/7+1)
	}
}

func TestOnlyTheFirstReleaseCounts(t *testing.T) {
	f := newFleet(t, "", 1)
	first, second := f.mustReserve(ask(text(1, 64))), f.mustReserve(ask(text(2, 64)))
	var group sync.WaitGroup
	for range 8 {
		group.Go(func() { first.Release(f.clock, served) })
	}
	group.Wait()
	first.FirstToken(f.clock)
	equal(t, "in flight", f.w[0].Status().InFlight, 1)
	second.Release(f.clock, failed)

	var none *Reservation
	none.FirstToken(f.clock)
	none.Progress(1)
	none.Release(f.clock, served)
	f.checkIdle()
}

func TestCountersOutliveARemovedWorker(t *testing.T) {
	f := newFleet(t, "", 1)
	old := f.w[0]
	f.store(old, text(1, 640))
	res := f.mustReserve(ask(text(1, 1280)))
	old.Remove()
	reborn := f.add(func(c *WorkerConfig) { c.ID = "w0" })
	f.store(old, text(1, 1280))
	equal(t, "the new worker", f.candidate("w0", ask(text(1, 1280))).Device, 0)
	f.mustReserve(ask())

	equal(t, "the old count", old.Status().InFlight, 1)
	res.FirstToken(f.clock)
	res.Release(f.clock, served)
	equal(t, "the old count", old.Status().InFlight, 0)
	equal(t, "the new count", reborn.Status().InFlight, 1)
	equal(t, "blocks left behind", reborn.Status().IndexedBlocks+reborn.Status().PredictedBlocks, 0)
}

func TestPinsAndErrors(t *testing.T) {
	f := newFleet(t, "", 2, func(c *WorkerConfig) { c.Ranks = 2 })
	f.add(func(c *WorkerConfig) { c.Models = []string{"other"} }).SetRoutable(false)
	f.w[1].SetRoutable(false)
	one, two := uint32(1), uint32(2)
	for _, c := range []struct {
		req  Request
		want error
	}{
		{Request{Model: "none"}, ErrUnknownModel},
		{Request{Model: "other"}, ErrNoWorker},
		{Request{Model: testModel, Pin: "none"}, ErrUnknownPin},
		{Request{Model: testModel, Pin: "w2"}, ErrUnknownPin},
		{Request{Model: testModel, Pin: "w0", PinRank: &two}, ErrUnknownPin},
		{Request{Model: testModel, Pin: "w1"}, ErrPinNotRoutable},
	} {
		_, err := f.Reserve(f.clock, &c.req)
		_, peekErr := f.Peek(f.clock, &c.req)
		if !errors.Is(err, c.want) || !errors.Is(peekErr, c.want) || !errors.Is(f.submit(&c.req).err, c.want) {
			t.Errorf("%+v: got %v and %v, want %v", c.req, err, peekErr, c.want)
		}
	}
	f.checkIdle()

	f.w[1].SetRoutable(true)
	for i := range 3 {
		req := pinned("w1", ask(text(i, 50_000)))
		req.PinRank = &one
		res := f.submit(req).res
		if res == nil || res.Worker != f.w[1] || res.Rank != 1 || res.Candidates != 1 || res.Occupancy != i+1 {
			t.Fatalf("pinned request %d got %+v", i, res)
		}
	}
	equal(t, "the rank chosen on a pinned worker", f.mustReserve(pinned("w1", ask(text(9, 64)))).Rank, 0)
}

func TestPeekChangesNoLaterChoice(t *testing.T) {
	for _, policy := range Policies() {
		t.Run(policy, func(t *testing.T) {
			play := func(peek bool) (chosen []string) {
				f, random := newFleet(t, policy, 5), rand.New(rand.NewPCG(1, 1))
				var flying []*Reservation
				for i := range 200 {
					req := ask(text(random.IntN(3), 1600), text(100+i, 16*random.IntN(200)))
					req.Stream = i%3 > 0
					var foretold Explanation
					if peek {
						_, _ = f.Peek(f.clock, ask(text(i%3, 1600))) // Only its side effects are of interest.
						foretold, _ = f.Peek(f.clock, req)
					}
					res := f.mustReserve(req)
					if peek {
						equal(t, "the worker foretold", foretold.Chosen, res.Worker.ID())
					}
					chosen, flying = append(chosen, res.Worker.ID()), append(flying, res)
					if len(flying) > 3 {
						f.prefill(flying[0], 10_000)
						flying[0].Release(f.clock, served)
						flying = flying[1:]
					}
				}
				return chosen
			}
			if !slices.Equal(play(false), play(true)) {
				t.Error("peeking changed the choices")
			}
		})
	}
}

func TestShortContextIsNoCandidate(t *testing.T) {
	f := newFleet(t, "round-robin", 1, func(c *WorkerConfig) { c.MaxContext = 1000 })
	f.add(func(c *WorkerConfig) { c.MaxContext = 4000 })
	for range 3 {
		res := f.mustReserve(ask(text(1, 2000)))
		equal(t, "worker", res.Worker.ID(), "w1")
		equal(t, "candidates", res.Candidates, 1)
	}
	long := ask(text(1, 8000))
	_, err := f.Reserve(f.clock, long)
	equal(t, "a counted prompt", err, ErrTooLong)
	long.Prompts[0].Counted = false
	equal(t, "candidates for an estimate", f.mustReserve(long).Candidates, 2)
}

func TestModelsAdaptersAndSpaces(t *testing.T) {
	f := newFleet(t, "", 2)
	wide := Space{Model: testModel, BlockSize: 64}
	config := workerConfig("w1")
	f.store(f.w[1], text(1, 640))
	config.Models = []string{testModel, "adapter", "adapter"}
	f.w[1].Update(config)
	equal(t, "blocks after a new adapter", f.w[1].Status().IndexedBlocks, 40)
	equal(t, "candidates for the adapter", f.mustReserve(&Request{Model: "adapter"}).Candidates, 1)

	config.Models, config.Space = []string{testModel}, wide
	f.w[1].Update(config)
	equal(t, "blocks after a new space", f.w[1].Status().IndexedBlocks, 0)
	_, err := f.Reserve(f.clock, &Request{Model: "adapter"})
	equal(t, "an unloaded adapter", err, ErrUnknownModel)

	req := ask(text(1, 640))
	req.Prompts = append(req.Prompts, Prompt{Space: wide, Tokens: 643, Hashes: text(2, 160), Exact: 10})
	f.store(f.w[0], text(1, 160))
	f.store(f.w[1], text(2, 160))
	equal(t, "tokens in narrow blocks", f.candidate("w0", req).Device, 160)
	equal(t, "tokens in wide blocks", f.candidate("w1", req).Device, 640)
	equal(t, "spaces", len(f.Stats().Spaces), 2)
	f.w[1].Remove()
	equal(t, "spaces", len(f.Stats().Spaces), 1)
}

// Every method is called in a random order, with the router's lock contended.
func TestRandomUseLeavesNothingBehind(t *testing.T) {
	for i, policy := range append(Policies(), "", "", "") {
		t.Run(policy, func(t *testing.T) {
			rule := []string{SplitAuto, SplitAlways, SplitThreshold}[i%3]
			f := newFleetWith(t, Config{Policy: policy, PredictedTTL: time.Second, MaxQueue: 8, Disaggregate: rule}, 3)
			var millis atomic.Int64
			var group sync.WaitGroup
			for seed := range uint64(4) {
				group.Go(func() {
					useAtRandom(f, seed, func(step int) time.Time {
						return f.clock.Add(time.Duration(millis.Add(int64(step))) * time.Millisecond)
					})
				})
			}
			group.Wait()
			f.clock = f.clock.Add(time.Duration(millis.Load()) * time.Millisecond)
			f.checkIdle()
		})
	}
}

func useAtRandom(f *fleet, seed uint64, advance func(millis int) time.Time) {
	random := rand.New(rand.NewPCG(seed, 2))
	var flying []*Reservation
	var waiters []*Waiter
	answers, owed := make(chan *Reservation, 600), 0
	for range cap(answers) {
		now, w := advance(random.IntN(20)), f.w[random.IntN(len(f.w))]
		req := ask(text(random.IntN(4), 16*random.IntN(100)), text(random.IntN(50), 16*random.IntN(200)))
		req.Stream, req.Light, req.Priority = random.IntN(2) == 0, random.IntN(9) == 0, random.IntN(2)
		req.Tenant, req.Prompts[0].Exact = fmt.Sprint(random.IntN(3)), random.IntN(900)-10
		if random.IntN(4) == 0 {
			req.Only = []string{w.ID(), fmt.Sprint("w", random.IntN(5))}
		}
		switch n := random.IntN(20); {
		case n < 6:
			res, waiter, _ := f.Submit(now, req, func(res *Reservation, _ error) { answers <- res })
			if flying = append(flying, res); waiter != nil {
				waiters, owed = append(waiters, waiter), owed+1
			}
		case n < 9 && len(flying) > 0:
			flying[random.IntN(len(flying))].FirstToken(now)
		case n < 14 && len(flying) > 0:
			if res := flying[0]; res != nil && res.Prefill != nil {
				res.HandOver(now)
				if flying = append(flying, res.Prefill); n == 9 {
					res.Unpaired(now)
				}
			}
			flying[0].Release(now, Outcome{Served: n > 9, Failed: n == 9, OutputTokens: random.IntN(50), CachedTokens: random.IntN(5000), HasCached: n%5 > 0})
			flying = flying[1:]
		case n == 14 && len(waiters) > 0 && waiters[len(waiters)-1].Cancel():
			owed--
		case n == 15:
			f.publish(w, uint32(random.IntN(3)), kv.EventKind(random.IntN(5)%3), kv.Tier(random.IntN(4)%3), req.Prompts[0].Hashes)
		case n == 16:
			w.ReportLoad(now, gauge.Load{Running: random.IntN(9), Waiting: random.IntN(3), KVUsage: 2*random.Float64() - 1})
		case n == 17:
			w.SetRoutable(random.IntN(4) > 0)
		case n == 18:
			config := workerConfig(w.ID())
			config.Ranks, config.Slots, config.Events, config.Space.Eagle = random.IntN(3), random.IntN(3), n%2 == 0, random.IntN(5) == 0
			if f.config.Policy == policies[0].name || seed == 0 {
				config.Pairing = gauge.Pairing{Role: gauge.Role(random.IntN(int(gauge.Roles))), Build: gauge.Build{AtOnce: random.IntN(4) == 0}}
			}
			w.Update(config)
			w.ResetRank(uint32(random.IntN(9)))
			rank := uint32(random.IntN(3))
			w.ReplaceRank(rank, snapshot(w, rank, 0, random.IntN(4)))
		default:
			f.Tick(now)
			e, _ := f.Peek(now, req)
			for _, c := range e.Workers {
				if !(c.CostMS >= 0) || math.IsInf(c.CostMS, 0) {
					f.Errorf("seed %d: a cost is %v", seed, c.CostMS)
				}
			}
		}
		for ; len(answers) > 0; owed-- {
			flying = append(flying, <-answers)
		}
	}
	for _, waiter := range waiters {
		if waiter.Cancel() {
			owed--
		}
	}
	for ; owed > 0; owed-- {
		flying = append(flying, <-answers)
	}
	for _, res := range flying {
		res.Release(advance(1), served)
		if res != nil {
			res.Prefill.Release(advance(1), served)
		}
	}
}

func TestDecisionsDoNoIO(t *testing.T) {
	pkg, err := build.ImportDir(".", 0)
	if err != nil {
		t.Fatal(err)
	}
	for _, path := range pkg.Imports {
		if first, _, _ := strings.Cut(path, "/"); slices.Contains([]string{"net", "os", "io", "log", "syscall"}, first) {
			t.Errorf("the package imports %s", path)
		}
	}
}

func TestATargetStaysInItsSizeClass(t *testing.T) {
	if size := reflect.TypeFor[target]().Size(); size > 888 {
		t.Errorf("a target has %d bytes, which slows a decision in a large fleet by a fifth", size)
	}
}
