package route

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/index"
	"github.com/stoker-llm/stoker/kv"
)

// Each prompt of a snapshot has promptTokens tokens.
const promptBlocks, promptTokens = 64, 64 * testBlock

// snapshot returns the events that store the prompts text(first) and onward on a rank.
func snapshot(w *Worker, rank uint32, first, prompts int) []kv.Event {
	events := make([]kv.Event, prompts)
	for i := range events {
		e := &events[i]
		e.Source, e.Hashes = kv.Source{Worker: w.IndexID(), Rank: rank}, text(first+i, promptTokens)
		for _, h := range kv.AppendSequence(nil, e.Hashes) {
			e.Blocks = append(e.Blocks, kv.EngineHash(h))
		}
	}
	return events
}

func (f *fleet) indexedBlocks() (blocks int) {
	for _, s := range f.Stats().Spaces {
		blocks += s.Index.Blocks
	}
	return blocks
}

// confirmed returns the tokens of a snapshot's prompt that a decision finds on w0.
func (f *fleet) confirmed(prompt int) int {
	return f.candidate("w0", ask(text(prompt, promptTokens))).Device
}

func TestAReplacedRankFollowsLaterEvents(t *testing.T) {
	f := newFleet(t, "", 1, func(c *WorkerConfig) { c.Ranks = 2 })
	w := f.w[0]
	for round := range 3 {
		first, reference := 1000*round, index.New(index.Config{})
		events, later := snapshot(w, 0, first, 100), snapshot(w, 0, first+100, 100)
		later[0].Tier = kv.Host
		f.mustReserve(&Request{Model: testModel, Pin: "w0", PinRank: new(uint32), Prompts: ask(events[0].Hashes).Prompts}).Release(f.clock, served)
		equal(t, "predicted before", w.Status().PredictedBlocks, promptBlocks)
		w.ReplaceRank(0, events)
		equal(t, "predicted once confirmed", w.Status().PredictedBlocks, 0)

		mixed := slices.Concat(later[:70], snapshot(w, 1, 0, 1), later[70:])
		w.ResetRank(1)
		w.Apply(f.clock, mixed)
		equal(t, "the caller's event", mixed[0].Worker, w.IndexID())
		equal(t, "the snapshot's prompt", f.confirmed(first), promptTokens)
		equal(t, "a later prompt", f.confirmed(first+199), promptTokens)
		equal(t, "an old prompt", f.confirmed(first-1000), 0)
		equal(t, "blocks", w.Status().IndexedBlocks, 201*promptBlocks)
		equal(t, "host blocks", w.Status().HostBlocks, promptBlocks)
		equal(t, "blocks in the index", f.indexedBlocks(), 201*promptBlocks)

		reference.Apply(slices.Concat(events, later))
		want, _ := reference.Digest(events[0].Source)
		if got, complete := w.Digest(0); got != want || !complete {
			t.Errorf("the digest is %x, complete %v; want %x", got, complete, want)
		}
	}
	f.checkIdle()
}

func TestAReplacementIsBuiltWithoutTheRoutersLock(t *testing.T) {
	f := newFleet(t, "", 1, func(c *WorkerConfig) { c.Owner = "owner" })
	w := f.w[0]
	w.ReplaceRank(0, snapshot(w, 0, 0, 10))

	var group sync.WaitGroup
	f.mu.Lock()
	group.Go(func() { w.ReplaceRank(0, snapshot(w, 0, 10, 10)) })
	for w.space.index.Stats().Blocks < 20*promptBlocks {
		runtime.Gosched()
	}
	for prompt, want := range map[int]int{0: promptTokens, 10: 0} {
		c, err := f.survey(ask(text(prompt, promptTokens)))
		if err != nil || c.targets[0].cached() != want || c.longest.besides(nil) != want {
			t.Errorf("before the swap, prompt %d does not have %d tokens: %v", prompt, want, err)
		}
	}
	equal(t, "the owner meanwhile", w.Owner(), any("owner"))
	f.mu.Unlock()
	group.Wait()
	equal(t, "an old prompt", f.confirmed(0), 0)
	equal(t, "a new prompt", f.confirmed(10), promptTokens)
}

// Each change is repeated until a decision is seen to come between its effect and the end of its removals.
func TestDecisionsGoOnWhileOldBlocksAreRemoved(t *testing.T) {
	const prompts, maxRounds = 2000, 5000
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(max(2, runtime.GOMAXPROCS(0))))
	for name, edit := range map[string]func(*Worker, WorkerConfig){
		"replace":     func(w *Worker, _ WorkerConfig) { w.ReplaceRank(1, nil) },
		"reset":       func(w *Worker, _ WorkerConfig) { w.ResetRank(1) },
		"remove":      func(w *Worker, _ WorkerConfig) { w.Remove() },
		"fewer ranks": func(w *Worker, c WorkerConfig) { c.Ranks = 1; w.Update(c) },
		"new space":   func(w *Worker, c WorkerConfig) { c.Space.Eagle = true; w.Update(c) },
	} {
		t.Run(name, func(t *testing.T) {
			req := ask(text(prompts-1, promptTokens))
			for round, seen := 0, false; !seen && !t.Failed(); round++ {
				if round == maxRounds {
					t.Fatal("no decision was made while the blocks were being removed")
				}
				f := newFleet(t, "", 2, func(c *WorkerConfig) { c.Ranks = 2 })
				w, x := f.w[0], f.w[0].space.index
				w.ReplaceRank(1, snapshot(w, 1, 0, prompts))
				var done atomic.Bool
				go func() {
					edit(w, w.config)
					done.Store(true)
				}()
				for !done.Load() {
					e, _ := f.Peek(f.clock, req)
					gone := !slices.ContainsFunc(e.Workers, func(c Candidate) bool { return c.Device > 0 })
					seen = seen || gone && len(x.Match(nil, req.Prompts[0].Hashes)) > 0
				}
				equal(t, "blocks left behind", x.Stats().Blocks, 0)
			}
		})
	}
}

func TestAReplacementAtTheCapCostsOtherRanksNothing(t *testing.T) {
	f := newFleetWith(t, Config{MaxIndexBlocks: 25 * promptBlocks}, 2)
	f.w[1].ReplaceRank(0, snapshot(f.w[1], 0, 0, 10))
	for round := range 3 {
		f.w[0].ReplaceRank(0, snapshot(f.w[0], 0, 100+10*round, 10))
	}
	equal(t, "dropped", f.Stats().Spaces[0].Index.Dropped, 0)
	for _, w := range f.w {
		equal(t, "blocks of "+w.ID(), w.Status().IndexedBlocks, 10*promptBlocks)
	}
}

func TestRacingChangesShowWholeRanksAndLeaveNoBlocks(t *testing.T) {
	const prompts = 200
	f := newFleet(t, "", 2)
	w, config := f.w[0], workerConfig("w0")
	events := snapshot(w, 0, 0, prompts)
	var group sync.WaitGroup
	for _, change := range []func(i int){
		func(int) { w.ReplaceRank(0, events) },
		func(int) { w.ReplaceRank(0, events) },
		func(int) { w.ResetRank(0) },
		func(int) { w.Apply(f.clock, snapshot(w, 1, 0, 1)) },
		func(int) { w.Digest(0) },
		func(i int) {
			config.Ranks, config.Space.Eagle = 1+i%2, i%5 == 0
			if w.Update(config); i == 40 {
				w.Remove()
			}
		},
	} {
		group.Go(func() {
			for i := range 50 {
				change(i)
				if n := w.Status().IndexedBlocks / promptBlocks; n%prompts > 1 {
					t.Errorf("the worker has %d of %d prompts", n, prompts)
				}
				f.mustReserve(ask(text(i, promptTokens))).Release(f.clock, failed)
				runtime.Gosched()
			}
		})
	}
	group.Wait()
	equal(t, "blocks left behind", f.indexedBlocks(), 0)
	f.checkIdle()
}

// BenchmarkDecisionDuringReplace reports the longest that a decision took while a
// rank of a million blocks was replaced, as the mean over the replacements.
func BenchmarkDecisionDuringReplace(b *testing.B) {
	const prompts = 1 << 20 / promptBlocks
	r, err := New(Config{})
	if err != nil {
		b.Fatal(err)
	}
	w, err := r.Add(workerConfig("w0"))
	if err != nil {
		b.Fatal(err)
	}
	w.SetRoutable(true)
	events, req := snapshot(w, 0, 0, prompts), ask(text(0, promptTokens))
	w.ReplaceRank(0, events)

	var sum time.Duration
	for b.Loop() {
		var done atomic.Bool
		go func() {
			w.ReplaceRank(0, events)
			done.Store(true)
		}()
		var longest time.Duration
		for !done.Load() {
			start := time.Now()
			res, err := r.Reserve(start, req)
			if err != nil || res.ConfirmedTokens != promptTokens {
				b.Fatalf("got %+v, %v", res, err)
			}
			res.Release(start, failed)
			longest = max(longest, time.Since(start))
			time.Sleep(100 * time.Microsecond)
		}
		sum += longest
	}
	b.ReportMetric(sum.Seconds()*1000/float64(b.N), "longest-ms")
}
