package route

import (
	"slices"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/kv"
)

func TestTTLCountsFromTheEndOfPrefill(t *testing.T) {
	f, req := newFleet(t, "", 1), ask(text(1, 1600))
	res := f.mustReserve(req)
	f.pass(10 * testTTL)
	equal(t, "during a long prefill", f.candidate("w0", req).Predicted, 1600)
	res.FirstToken(f.clock)
	f.pass(testTTL - time.Millisecond)
	equal(t, "just inside the TTL", f.candidate("w0", req).Predicted, 1600)
	f.pass(2 * time.Millisecond)
	equal(t, "just past the TTL", f.candidate("w0", req).Predicted, 0)
}

func TestZeroTTLPredictsNothing(t *testing.T) {
	f, req := newFleetWith(t, Config{}, 1, noEvents), ask(text(1, 1600))
	f.mustReserve(req)
	equal(t, "predicted", f.candidate("w0", req).Predicted, 0)
}

func TestConfirmedAndPredictedMergeByMax(t *testing.T) {
	f := newFleet(t, "", 1)
	f.store(f.w[0], text(1, 320))
	f.mustReserve(ask(text(1, 1600)))
	res := f.mustReserve(ask(text(1, 3200)))
	equal(t, "confirmed", res.ConfirmedTokens, 320)
	equal(t, "predicted", res.PredictedTokens, 1600)
}

func TestEvictedBlocksEarnNothingOnceConfirmed(t *testing.T) {
	f, req := newFleet(t, "", 1), ask(text(1, 1600))
	f.mustReserve(req)
	f.store(f.w[0], text(1, 800))
	equal(t, "predicted after the first chunk", f.candidate("w0", req).Predicted, 1600)
	f.store(f.w[0], text(1, 1600))
	f.publish(f.w[0], 0, kv.Removed, kv.Device, text(1, 1600))
	c := f.candidate("w0", req)
	equal(t, "after eviction", c.Device+c.Predicted, 0)
}

func TestUnservedRequestLeavesNoPrediction(t *testing.T) {
	for _, events := range []bool{true, false} {
		for _, firstToken := range []bool{true, false} {
			f, req := newFleet(t, "", 1, func(c *WorkerConfig) { c.Events = events }), ask(text(1, 1600))
			res := f.mustReserve(req)
			if firstToken {
				res.FirstToken(f.clock)
			}
			res.Release(f.clock, failed)
			equal(t, "predicted", f.candidate("w0", req).Predicted, 0)
		}
	}
}

func TestWithoutEventsPredictionsStayWithinCapacity(t *testing.T) {
	for capacity, want := range map[int]int{160_000: 160_000, 0: assumedCapacityTokens} {
		f := newFleet(t, "", 1, noEvents, func(c *WorkerConfig) { c.CapacityTokens = capacity })
		for i := range 100 {
			f.run(ask(text(i, 16_000)))
		}
		f.pass(time.Hour)
		equal(t, "blocks", f.w[0].Status().PredictedBlocks, want/testBlock)
		equal(t, "the oldest prompt", f.candidate("w0", ask(text(0, 16_000))).Predicted, 0)
		equal(t, "the newest prompt", f.candidate("w0", ask(text(99, 16_000))).Predicted, 16_000)
	}
}

func TestPromptIsPredictedPastItsImage(t *testing.T) {
	f, req := newFleet(t, "", 2), ask(text(1, 160), text(2, 1600))
	req.Prompts[0].Exact = 10
	res := f.mustReserve(req)
	f.store(res.Worker, text(1, 160))
	res.Release(f.clock, served)
	f.pass(time.Hour)
	c := f.candidate(res.Worker.ID(), req)
	equal(t, "confirmed", c.Device, 160)
	equal(t, "predicted", c.Predicted, 1760)
}

func TestFaultEventLagKeepsSiblingsTogether(t *testing.T) {
	f, prefix := newFleet(t, "", 4), text(1, 8000)
	var siblings []*submission
	for i := range 8 {
		siblings = append(siblings, f.submit(ask(prefix, text(10+i, 64))))
		f.pass(time.Millisecond)
	}
	f.pass(800 * time.Millisecond)
	for _, s := range siblings {
		if s.res == nil || s.res.Worker != siblings[0].res.Worker {
			t.Fatalf("a sibling got %+v", s.res)
		}
		s.res.FirstToken(f.clock)
		f.pass(10 * time.Millisecond)
	}
	holder := siblings[0].res.Worker.ID()
	f.pass(500 * time.Millisecond)
	equal(t, "predicted while events lag", f.candidate(holder, ask(prefix)).Predicted, 8000)
	f.pass(testTTL)
	equal(t, "predicted when they never come", f.candidate(holder, ask(prefix)).Predicted, 0)
}

func TestFaultIndexDriftAndRestart(t *testing.T) {
	for name, lose := range map[string]func(*fleet){
		"cleared": func(f *fleet) { f.publish(f.w[0], 0, kv.Cleared, kv.Device, nil) },
		"reset":   func(f *fleet) { f.w[0].ResetRank(0) },
	} {
		f, req := newFleet(t, "", 2), ask(text(1, 3200))
		f.store(f.w[0], text(1, 1600))
		f.store(f.w[1], text(1, 1600))
		f.mustReserve(pinned("w0", ask(text(1, 3200)))).Release(f.clock, served)
		lose(f)
		c := f.candidate("w0", req)
		equal(t, name+": overlap", c.Device+c.Predicted, 0)
		equal(t, name+": the other's overlap", f.mustReserve(req).ConfirmedTokens, 1600)
	}
}

func TestFaultDPRanksHaveTheirOwnCaches(t *testing.T) {
	f := newFleet(t, "", 1, func(c *WorkerConfig) { c.Ranks = 2 })
	f.publish(f.w[0], 1, kv.Stored, kv.Device, text(1, 1600))
	f.publish(f.w[0], 0, kv.Cleared, kv.Device, nil)
	res := f.mustReserve(ask(text(1, 1600)))
	equal(t, "rank", res.Rank, 1)
	equal(t, "confirmed", res.ConfirmedTokens, 1600)
}

func TestFaultDPRanksThatStaySilentAreFlaggedAndUsed(t *testing.T) {
	f := newFleet(t, "", 1, func(c *WorkerConfig) { c.Ranks = 4 })
	var ranks []uint32
	counts := make([]int, 4)
	for i := range 40 {
		res := f.mustReserve(ask(text(i, 1600)))
		f.pass(170 * time.Millisecond)
		if res.Rank == 0 {
			f.store(res.Worker, text(i, 1600))
		}
		res.FirstToken(f.clock)
		res.Release(f.clock, served)
		f.pass(2 * testTTL)
		ranks = append(ranks, res.Rank)
		counts[res.Rank]++
	}
	if slices.Min(counts) < 8 {
		t.Errorf("requests by rank: %v", counts)
	}
	if got := f.w[0].Status().SilentRanks; !slices.Equal(got, []uint32{1, 2, 3}) {
		t.Errorf("silent ranks: %v", got)
	}
	for i := 36; i < 40; i++ {
		equal(t, "the rank of a second turn", f.mustReserve(ask(text(i, 1760))).Rank, ranks[i])
	}
}

func TestFaultHashMismatchIsFlaggedUntilEventsMatch(t *testing.T) {
	f := newFleet(t, "", 1)
	for i := range missesIfHeard {
		equal(t, "flagged early", len(f.w[0].Status().MismatchedRanks), 0)
		res := f.mustReserve(ask(text(i, 1600)))
		f.store(res.Worker, text(1000+i, 1600))
		res.Release(f.clock, served)
		f.pass(2 * testTTL)
	}
	equal(t, "flagged", len(f.w[0].Status().MismatchedRanks), 1)
	f.run(ask(text(50, 1600)))
	status := f.w[0].Status()
	equal(t, "flagged after a match", len(status.MismatchedRanks)+len(status.SilentRanks), 0)
	equal(t, "predicted blocks", status.PredictedBlocks, 0)
}

func TestLateEventsAreNoMismatch(t *testing.T) {
	f := newFleet(t, "", 1)
	f.run(ask(text(99, 1600)))
	serveUnheard := func(first int) {
		for i := range missesIfHeard {
			f.mustReserve(ask(text(first+i, 1600))).Release(f.clock, served)
		}
		f.pass(2 * testTTL)
	}
	serveUnheard(0)
	for i := range missesIfHeard {
		f.store(f.w[0], text(i, 1600))
	}
	equal(t, "flagged once the events have come", len(f.w[0].Status().MismatchedRanks), 0)

	serveUnheard(100)
	equal(t, "flagged while events are known to be late", len(f.w[0].Status().MismatchedRanks), 0)
	f.pass(lateSeconds * time.Second)
	serveUnheard(200)
	equal(t, "flagged when they never come", len(f.w[0].Status().MismatchedRanks), 1)
}

func TestEventsOfManyRequestsInOneBatchAreNoMismatch(t *testing.T) {
	f := newFleet(t, "", 1)
	var batch []kv.Event
	for i := range confirmWindow + missesIfHeard {
		f.mustReserve(ask(text(i, 160))).Release(f.clock, served)
		e := kv.Event{Source: kv.Source{Worker: f.w[0].IndexID()}, Kind: kv.Stored, Tier: kv.Device, Hashes: text(i, 160)}
		for _, h := range kv.AppendSequence(nil, e.Hashes) {
			e.Blocks = append(e.Blocks, kv.EngineHash(h))
		}
		batch = append(batch, e)
	}
	f.w[0].Apply(f.clock, batch)
	f.pass(2 * testTTL)
	equal(t, "flagged", len(f.w[0].Status().MismatchedRanks), 0)
	equal(t, "routed by prediction", f.mustReserve(ask(text(99, 160))).Blind, false)
}

// SGLang may hash all of such a prompt apart, so that its text is never confirmed.
func TestPromptsWithImagesDoNotDiscreditEvents(t *testing.T) {
	f := newFleet(t, "", 1)
	f.run(ask(text(1, 160)))
	for i := range 2 * missesIfHeard {
		req := ask(text(2+i, 1600))
		req.Prompts[0].Exact = 10
		res := f.mustReserve(req)
		res.FirstToken(f.clock)
		res.Release(f.clock, served)
		f.pass(2 * testTTL)
	}
	equal(t, "mismatched ranks", len(f.w[0].Status().MismatchedRanks), 0)
}
