package route

import (
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/kv"
)

func hybrid(h gauge.Hybrid) func(*WorkerConfig) { return func(c *WorkerConfig) { c.Hybrid = h } }

var linear = gauge.Hybrid{Layers: gauge.Linear, Grain: testBlock, Reported: true}

// state announces that the last of these blocks has gained or lost its state.
func (f *fleet) state(w *Worker, kind kv.EventKind, hashes []kv.LocalHash) {
	last := kv.EngineHash(kv.AppendSequence(nil, hashes)[len(hashes)-1])
	w.Apply(f.clock, []kv.Event{{Source: kv.Source{Worker: w.IndexID()}, Kind: kind, Tier: kv.State, Blocks: []kv.EngineHash{last}}})
}

func (f *fleet) expected(req *Request) int {
	c := f.candidate("w0", req)
	return max(c.Device, c.Predicted)
}

func TestAHybridWorkerIsCreditedUpToItsLastState(t *testing.T) {
	f := newFleet(t, "", 2, hybrid(linear))
	f.store(f.w[0], text(1, 8000))
	f.state(f.w[0], kv.Stored, text(1, 1600))
	f.store(f.w[1], text(1, 6400))
	f.state(f.w[1], kv.Stored, text(1, 6400))
	res := f.mustReserve(ask(text(1, 8000), text(2, 160)))
	equal(t, "worker", res.Worker, f.w[1])
	equal(t, "predicted, elsewhere and stateless", [3]int{res.PredictedTokens, res.ElsewhereTokens, res.StatelessTokens}, [3]int{6400, 1600, 8000})
	res.Release(f.clock, failed)

	f.state(f.w[1], kv.Removed, text(1, 6400))
	res = f.mustReserve(pinned("w1", ask(text(1, 8000))))
	equal(t, "with the state evicted", res.PredictedTokens, 0)
	stored, _ := res.Stored()
	equal(t, "the raw overlap", stored, 6400/testBlock)
}

// These are the figures of real engines, which must be known before any event comes, or with none.
func TestForksArePredictedAsEnginesServeThem(t *testing.T) {
	window := gauge.Hybrid{Layers: gauge.Windowed, Window: 128, Grain: testBlock, Reported: true}
	dense := window
	dense.Interval = testBlock
	for name, c := range map[string]struct {
		hybrid gauge.Hybrid
		want   [4]int
	}{
		"linear":             {linear, [4]int{640, 0, 288, 288}},
		"window":             {window, [4]int{640, 0, 288, 288}},
		"a wide window":      {gauge.Hybrid{Layers: gauge.Windowed, Window: 1023}, [4]int{640, 288, 288, 448}},
		"SGLang's linear":    {gauge.Hybrid{Layers: gauge.Linear, Grain: 64}, [4]int{640, 0, 256, 256}},
		"latest states only": {gauge.Hybrid{Layers: gauge.Linear, Grain: 64, Latest: true}, [4]int{640, 0, 0, 0}},
		"states throughout":  {dense, [4]int{640, 288, 288, 448}},
	} {
		for _, events := range []bool{true, false} {
			f := newFleet(t, "", 1, hybrid(c.hybrid), func(c *WorkerConfig) { c.Events = events })
			send := func(req *Request) int {
				res := f.mustReserve(req)
				if !events {
					res.Release(f.clock, served)
					f.pass(time.Minute)
				}
				return res.PredictedTokens
			}
			send(ask(text(1, 640)))
			got := [4]int{
				send(ask(text(1, 640), text(2, 160))), send(ask(text(1, 288), text(3, 160))),
				send(ask(text(1, 288), text(4, 160))), send(ask(text(1, 448), text(5, 160))),
			}
			equal(t, name, got, c.want)
		}
	}
}

func TestAClaimOnAStateEndsAsOneOnBlocksDoes(t *testing.T) {
	f, req := newFleet(t, "", 1, hybrid(linear)), ask(text(1, 1600))
	f.store(f.w[0], text(1, 3200))
	f.mustReserve(req).Release(f.clock, failed)
	equal(t, "after a failure", f.expected(req), 0)

	res := f.mustReserve(req)
	equal(t, "during the prefill", f.expected(req), 1600)
	res.FirstToken(f.clock)
	res.Release(f.clock, served)
	f.pass(testTTL + time.Millisecond)
	equal(t, "with no event in time", f.expected(req), 0)

	res = f.mustReserve(req)
	f.state(f.w[0], kv.Stored, text(1, 1600))
	f.state(f.w[0], kv.Removed, text(1, 1600))
	equal(t, "confirmed and then evicted", f.expected(req), 0)
	res.Release(f.clock, served)
	f.checkIdle()
}

// SGLang's events tell nothing of a state in the middle of blocks that it already had.
func TestAStateThatNoEventTellsOfLastsWithItsBlocks(t *testing.T) {
	f, fork := newFleet(t, "", 1, hybrid(gauge.Hybrid{Layers: gauge.Windowed})), ask(text(1, 800), text(3, 160))
	f.store(f.w[0], text(1, 1600))
	f.run(ask(text(1, 800), text(2, 160)))
	f.pass(time.Minute)
	equal(t, "a second fork", f.expected(fork), 800)
	f.publish(f.w[0], 0, kv.Removed, kv.Device, text(1, 1600))
	equal(t, "without the blocks", f.expected(fork), 0)
}

func TestAStoreServesAForkThatTheDeviceHasNoStateFor(t *testing.T) {
	f, cached := newFleet(t, "", 1, hybrid(linear)), text(1, 3200)
	f.store(f.w[0], cached)
	f.state(f.w[0], kv.Stored, cached[:10])
	named := make([]kv.EngineHash, 80) // A store has its own names for blocks.
	for i := range named {
		named[i] = kv.EngineHash(1 + i)
	}
	source := kv.Source{Worker: f.w[0].IndexID()}
	f.w[0].Apply(f.clock, []kv.Event{
		{Source: source, Tier: kv.Disk, Blocks: named, Hashes: cached[:80]}, {Source: source, Tier: kv.Host, Blocks: named[:50]},
	})
	for shared, want := range map[int][3]int{100: {10, 40, 30}, 60: {10, 40, 10}, 5: {0, 5, 0}} {
		c := f.candidate("w0", ask(cached[:shared], text(2, 160)))
		equal(t, "blocks on each tier", [3]int{c.Device / testBlock, c.Host / testBlock, c.Disk / testBlock}, want)
	}
}

func TestAPromptIsStoredWholeOnceItsLastStateIs(t *testing.T) {
	f := newFleet(t, "", 1, hybrid(gauge.Hybrid{Layers: gauge.Linear, Grain: 64}))
	res := f.mustReserve(ask(text(1, 688)))
	f.store(f.w[0], text(1, 640))
	stored, _ := res.Stored()
	equal(t, "blocks", stored, 688/testBlock)
}
