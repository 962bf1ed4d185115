package engine

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/index"
	"github.com/stoker-llm/stoker/internal/engine/zmtp"
	"github.com/stoker-llm/stoker/internal/util/testenv"
	"github.com/stoker-llm/stoker/kv"
)

// Two prompts of three blocks of 4 tokens, and their stores.
var (
	promptP, promptQ = span(100, 12), span(200, 12)
	storeP, storeQ   = stored(0, 1, promptP, 4), stored(0, 11, promptQ, 4)
)

func polling(r *reader) {
	r.timing.firstPoll, r.timing.lastPoll = time.Millisecond, 10*time.Millisecond
}

func TestEngineRestartWithoutReplay(t *testing.T) {
	for name, restart := range map[string]func(*fakeRank){
		"new connection":  func(f *fakeRank) { f.whileAway(f.forget) },
		"through a relay": (*fakeRank).forget,
	} {
		t.Run(name, func(t *testing.T) {
			f := newFakeRank(t)
			r := f.read(noReplay)
			f.recordUpTo(50)
			f.publish(storeP)
			r.waitFor(StreamStats{Batches: 1, Gaps: 1, Losses: 1})
			r.wantOverlap(promptP, 3)
			restart(f)
			f.publish(storeQ)
			testenv.Await(t, "the new process's batch", func() bool { return r.Stats().Batches == 2 })
			r.wantOverlap(promptP, 0)
			r.wantOverlap(promptQ, 3)
			if n := r.Stats().Restarts; n != 1 {
				t.Errorf("%d restarts", n)
			}
		})
	}
}

func TestEngineRestartIsSeenWithNoLiveMessage(t *testing.T) {
	for _, batches := range []int{0, 1, 2, 9} { // Silent, behind the cursor, at it and past it.
		t.Run(fmt.Sprint(batches, " batches since"), func(t *testing.T) {
			f := newFakeRank(t)
			r := f.read()
			f.publish(storeP)
			f.publish()
			r.waitFor(StreamStats{Batches: 2})
			f.whileAway(func() {
				f.forget()
				for range batches {
					f.record(storeQ)
				}
			})
			r.waitFor(StreamStats{Batches: uint64(2 + batches), Restarts: 1, Replays: uint64(min(batches, 1))})
			r.wantOverlap(promptP, 0)
			r.wantOverlap(promptQ, 3*min(batches, 1))
		})
	}
}

// A reader that lags may find a gap in the old process's messages when the new
// process already answers replays.
func TestEngineRestartBehindAGap(t *testing.T) {
	f := newFakeRank(t)
	r := f.read()
	f.publish(storeP)
	r.waitFor(StreamStats{Batches: 1})
	f.record()
	f.record()
	late := f.history[2]
	f.forget()
	f.record(storeQ)
	f.recordUpTo(4)
	f.sendFrames(nil, sequenceFrame(2), late)
	r.waitFor(StreamStats{Batches: 6, Gaps: 1, Replays: 2, Restarts: 1})
	r.wantOverlap(promptP, 0)
	r.wantOverlap(promptQ, 3)
}

func TestLostConnection(t *testing.T) {
	start := func(t *testing.T, options ...option) (*fakeRank, *reader) {
		f := newFakeRank(t)
		r := f.read(options...)
		f.publish(storeP)
		testenv.Await(t, "the batch", func() bool { return r.Stats().Batches == 1 })
		return f, r
	}
	t.Run("replay vouches", func(t *testing.T) {
		f, r := start(t)
		f.whileAway(func() { f.record(removed(3)) })
		r.waitFor(StreamStats{Batches: 2, Replays: 1})
		r.wantOverlap(promptP, 2)
	})
	t.Run("replay buffer has moved on", func(t *testing.T) {
		f, r := start(t)
		f.whileAway(func() { f.set(faults{oldest: 1, eventsDown: true}); f.record(storeQ) })
		r.waitFor(StreamStats{Batches: 2, Replays: 1, Losses: 1})
		r.wantOverlap(promptP, 0)
		r.wantOverlap(promptQ, 3)
	})
	t.Run("replay is down, then back", func(t *testing.T) {
		f, r := start(t, polling)
		f.set(faults{replayDown: true})
		f.cut()
		testenv.Await(t, "the loss", func() bool { return r.Stats().Losses == 1 })
		r.wantOverlap(promptP, 0)
		f.set(faults{})
		testenv.Await(t, "the replay", func() bool { return r.Stats().Batches == 2 })
		r.wantOverlap(promptP, 3)
	})
	t.Run("no replay socket", func(t *testing.T) {
		f, r := start(t, noReplay)
		f.cut()
		r.waitFor(StreamStats{Batches: 1, Losses: 1})
		r.wantOverlap(promptP, 0)
	})
	t.Run("for too long", func(t *testing.T) {
		f, r := start(t, func(r *reader) { r.timing.grace = 10 * time.Millisecond })
		f.whileAway(func() {
			r.waitFor(StreamStats{Batches: 1, Losses: 1})
			r.wantOverlap(promptP, 0)
			if stats := r.Stats(); stats.Connected || stats.Problem == "" {
				t.Errorf("stats are %+v", stats)
			}
		})
		r.waitFor(StreamStats{Batches: 2, Losses: 1, Replays: 1})
		r.wantOverlap(promptP, 3)
	})
}

func TestLostEvents(t *testing.T) {
	for name, c := range map[string]struct {
		faults  faults
		options []option
		want    StreamStats
		overlap int
	}{
		"replay":            {want: StreamStats{Batches: 6, Gaps: 1, Replays: 1}, overlap: 2},
		"older framing":     {faults: faults{noTopic: true}, want: StreamStats{Batches: 6, Gaps: 1, Replays: 1}, overlap: 2},
		"buffer just holds": {faults: faults{oldest: 3}, want: StreamStats{Batches: 6, Gaps: 1, Replays: 1}, overlap: 2},
		"buffer too short":  {faults: faults{oldest: 4}, want: StreamStats{Batches: 5, Gaps: 1, Replays: 1, Losses: 1}},
		"replay is down":    {faults: faults{replayDown: true}, want: StreamStats{Batches: 4, Gaps: 1, Losses: 1}},
		"no replay socket":  {options: []option{noReplay}, want: StreamStats{Batches: 4, Gaps: 1, Losses: 1}},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFakeRank(t)
			r := f.read(c.options...)
			f.publish()
			f.publish(storeP)
			f.publish()
			r.waitFor(StreamStats{Batches: 3})
			f.set(c.faults)
			f.record(removed(3))
			f.record()
			f.publish(storeQ)
			r.waitFor(c.want)
			r.wantOverlap(promptP, c.overlap)
			r.wantOverlap(promptQ, 3)
			f.locked(func() {
				if c.want.Replays > 0 && !slices.Equal(f.requests, []uint64{0, 3}) {
					t.Errorf("replays were asked from %v", f.requests)
				}
			})
		})
	}
}

func TestReplayThatDropsReplies(t *testing.T) {
	for _, dropEnd := range []bool{false, true} {
		f := newFakeRank(t)
		f.set(faults{queue: 2, dropEnd: dropEnd})
		for i := range 5 {
			f.record(stored(i, i+1, span(4*i, 4), 4))
		}
		r := f.read(polling, func(r *reader) { r.timing.replayWait = 200 * time.Millisecond })
		testenv.Await(t, "the batches", func() bool { return r.Stats().Batches == 5 })
		r.wantOverlap(span(0, 20), 5)
		if n := r.Stats().Losses; n != 0 {
			t.Errorf("%d losses", n)
		}
	}
}

func TestLateJoin(t *testing.T) {
	for overlap, options := range map[int][]option{3: nil, 0: {noReplay}} {
		f := newFakeRank(t)
		f.record(stored(0, 1, promptP[:4], 4))
		r := f.read(options...)
		f.publish(stored(1, 2, promptP[4:8], 4))
		f.publish(stored(2, 3, promptP[8:], 4))
		if overlap > 0 {
			r.waitFor(StreamStats{Batches: 3, Replays: 1})
		} else {
			r.waitFor(StreamStats{Batches: 2, Gaps: 1, Losses: 1})
		}
		r.wantOverlap(promptP, overlap)
		r.wantOverlap(promptP[4:], 0)
	}
}

func TestSlowJoinerHealsWithNoLaterTraffic(t *testing.T) {
	f := newFakeRank(t)
	r := f.read(polling)
	f.record(storeP)
	r.waitFor(StreamStats{Batches: 1, Replays: 1})
	r.wantOverlap(promptP, 3)
}

func sharing(x *index.Index, worker kv.WorkerID, rank, ranks uint32) option {
	return func(r *reader) {
		r.index, r.config.Worker, r.config.Source.Rank, r.config.Source.Ranks = x, worker, rank, ranks
	}
}

func TestIndexDriftAndRanks(t *testing.T) {
	x := index.New(index.Config{})
	for name, pair := range map[string][2]option{
		"two workers": {sharing(x, 1, 0, 1), sharing(x, 2, 0, 1)},
		"two ranks":   {sharing(x, 3, 0, 2), sharing(x, 3, 1, 2)},
	} {
		t.Run(name, func(t *testing.T) {
			a, b := newFakeRank(t), newFakeRank(t)
			readA, readB := a.read(pair[0]), b.read(pair[1])
			b.publish(storeP)
			readB.waitFor(StreamStats{Batches: 1})
			a.publish(storeP)
			a.publish(cleared)
			readA.waitFor(StreamStats{Batches: 2})
			readA.wantOverlap(promptP, 0)
			readB.wantOverlap(promptP, 3)
		})
	}
}

func TestRanksOnOneSocket(t *testing.T) {
	f := newFakeRank(t)
	r := f.read(noReplay, func(r *reader) { r.config.Source.Ranks, r.config.Source.FirstRank = 2, 4 })
	f.sendFrames(nil, sequenceFrame(0), encode(nil, list{0, list{storeP}, 5}))
	f.sendFrames(nil, sequenceFrame(1), encode(nil, list{0, list{cleared}, 4}))
	f.sendFrames(nil, sequenceFrame(2), encode(nil, list{0, list{storeQ}, 99}))
	r.waitFor(StreamStats{Batches: 3})
	r.wantOverlap(promptP, 0)
	r.wantOverlap(promptQ, 3)
	second := kv.Source{Worker: 1, Rank: 1}
	if n := r.index.Blocks(second); n != 3 {
		t.Errorf("rank 1 holds %d blocks", n)
	}
	f.cut()
	testenv.Await(t, "rank 1 to be reset", func() bool { return r.index.Blocks(second) == 0 })
}

func TestOutOfOrderEvents(t *testing.T) {
	f := newFakeRank(t)
	f.recordUpTo(100)
	r := f.read()
	r.waitFor(StreamStats{Batches: 100, Replays: 1})
	f.recordUpTo(119)
	f.record(storeP)
	f.record()
	f.send(101)
	r.waitFor(StreamStats{Batches: 121, Gaps: 1, Replays: 2})
	f.record(storeQ)
	f.record(removed(3), removed(13))
	f.send(119, 121, 121, 119, 122)
	r.waitFor(StreamStats{Batches: 123, Gaps: 1, Replays: 2, Duplicates: 3})
	r.wantOverlap(promptP, 2)
	r.wantOverlap(promptQ, 2)
}

func TestDuplicateEvents(t *testing.T) {
	for repeats, overlaps := range map[bool][]int{false: {3, 2}, true: {2, 2}} {
		f := newFakeRank(t)
		f.record(storeP)
		r := f.read(func(r *reader) { r.config.Spec.Repeats = repeats })
		f.send(0) // The replay brought this one too.
		f.publish(storeP)
		for i, overlap := range overlaps {
			f.publish(removed(3))
			r.waitFor(StreamStats{Batches: uint64(3 + i), Replays: 1, Duplicates: 1})
			r.wantOverlap(promptP, overlap)
		}
	}
}

// Each engine also has a hash function of its own, as in the hash mismatch fault.
func TestWireFormatDrift(t *testing.T) {
	x := index.New(index.Config{})
	for worker, hash := range []func(int) any{
		func(n int) any { return id(n) },
		func(n int) any { return -int64(n) << 40 },
		func(n int) any { return n },
		func(n int) any { return binary.BigEndian.AppendUint64(make([]byte, 24), uint64(n)*77) },
	} {
		for form, events := range []list{
			{list{"BlockStored", list{hash(1)}, nil, promptP[:4], 4, nil}, list{"BlockStored", list{hash(2), hash(3)}, hash(1), promptP[4:], 4, nil}, list{"BlockRemoved", list{hash(3)}}},
			{stored(0, 1, promptP, 4, "block_hashes", list{hash(1), hash(2), hash(3)}, "new", list{1}), removed(0, "new", 1, "block_hashes", list{hash(3)})},
		} {
			f := newFakeRank(t)
			r := f.read(sharing(x, kv.WorkerID(2*worker+form), 0, 1))
			f.sendFrames([]byte("no sequence number"))
			f.publish(storeQ, object{"type", "BlockRemoved"})
			f.publish(events...)
			r.waitFor(StreamStats{Batches: 1, Undecodable: 2})
			r.wantOverlap(promptP, 2)
			r.wantOverlap(promptQ, 0)
			r.waitForLog("cannot be decoded")
		}
	}
}

func TestWireFormatDriftEagle(t *testing.T) {
	f := newFakeRank(t)
	r := f.read()
	f.publish(stored(0, 1, span(1, 4), 4, "token_ids", list{list{1, 2}, list{2, 3}, list{3, 4}, list{4, 5}}))
	r.waitFor(StreamStats{Batches: 1})
	r.wantOverlap(span(1, 6), 1)
	r.wantOverlap([]uint32{1, 2, 3, 4, 9}, 0)
}

func TestHybridModelsAndTiers(t *testing.T) {
	f := newFakeRank(t)
	r := f.read()
	f.publish(stored(0, 1, promptP, 4, inGroup(0, "sliding_window")...))
	f.publish(stored(0, 1, promptP, 4, inGroup(1, "full_attention")...))
	f.publish(removed(1, "group_idx", 0))
	r.waitFor(StreamStats{Batches: 3})
	r.wantOverlap(promptP, 3)
	f.publish(stored(0, 3, promptP[8:], 4, "medium", "CPU", "token_ids", list{}, "block_size", 0, "group_idx", 1), removed(3, "group_idx", 1))
	r.waitFor(StreamStats{Batches: 4})
	if got := r.overlap(promptP); got.Device != 2 || got.Host != 1 {
		t.Errorf("got %+v", got)
	}
}

func TestHybridModelsBlockSize(t *testing.T) {
	f := newFakeRank(t)
	r := f.read(func(r *reader) { r.config.Source.BlockSize = 16 })
	prompt := span(0, 3*528)
	f.publish(removed(9))
	f.publish(stored(0, 1, prompt, 528, append(inGroup(0, "mamba"), "block_hashes", list{id(3)})...), stored(0, 1, prompt, 528, inGroup(1, "full_attention")...))
	f.publish(removed(3, "group_idx", 0), stored(3, 4, span(9, 16), 16, inGroup(1, "full_attention")...))
	r.waitFor(StreamStats{Batches: 3, Ignored: 1})
	r.wantOverlap(prompt, 3)
	if want := []layout{{blockSize: 16}, {blockSize: 528}}; !slices.Equal(r.layouts, want) {
		t.Errorf("the layouts were %v", r.layouts)
	}
}

func TestCapturedVLLMSession(t *testing.T) {
	f, payloads := newFakeRank(t), captured(t)
	for _, name := range []string{"root", "child", "child-again", "salted", "decoded-block", "eviction", "cleared"} {
		f.history = append(f.history, payloads[name])
	}
	r := f.read(noReplay)
	f.send(0, 1, 2, 3, 4, 5)
	r.waitFor(StreamStats{Batches: 6})
	r.wantOverlap(span(1000, 300), 2)
	r.wantOverlap(span(1007, 133), 1)
	f.send(6)
	r.waitFor(StreamStats{Batches: 7})
	r.wantOverlap(span(1000, 300), 0)
}

// Whatever is dropped, repeated or cut, and however often the engine restarts,
// the index ends up with each of the last process's stores exactly once.
func TestRandomFaults(t *testing.T) {
	for seed := range uint64(8) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			random := rand.New(rand.NewPCG(seed, 0))
			f := newFakeRank(t)
			f.set(faults{queue: 5})
			r := f.read(polling)
			first, next := 1, 1
			for step := range 200 {
				if step%50 == 49 {
					f.whileAway(func() {
						if random.IntN(2) == 0 {
							f.forget()
							first = next
						}
					})
				}
				sequence := f.record(stored(0, next, span(4*next, 4), 4))
				next++
				for range random.IntN(3) {
					f.send(sequence)
				}
			}
			for block := first; block < next; block += 2 {
				f.record(removed(block))
			}
			f.publish(stored(0, 9000, span(9000, 4), 4))
			testenv.Await(t, "the last batch", func() bool {
				return r.index.Overlap(kv.Source{Worker: 1}, kv.Hasher{BlockSize: 4}.Append(nil, span(9000, 4))).Device == 1
			})
			for block := 1; block < next; block++ {
				r.wantOverlap(span(4*block, 4), max(block-first, 0)%2)
			}
		})
	}
}

// A slowSink counts how many calls overlap.
type slowSink struct {
	*reader
	busy, most *atomic.Int32
}

func (s slowSink) Apply([]kv.Event) {
	if n := s.busy.Add(1); n > s.most.Load() {
		s.most.Store(n)
	}
	time.Sleep(time.Millisecond)
	s.busy.Add(-1)
}

func TestThreadsBoundTheWork(t *testing.T) {
	var busy, most atomic.Int32
	var readers []*reader
	threads := NewThreads(2)
	for range 6 {
		f := newFakeRank(t)
		for range 30 {
			f.record(storeP)
		}
		readers = append(readers, f.read(func(r *reader) { r.config.Threads, r.config.Sink = threads, slowSink{r, &busy, &most} }))
	}
	for _, r := range readers {
		r.waitFor(StreamStats{Batches: 30, Replays: 1})
	}
	if most.Load() > 2 {
		t.Errorf("%d streams worked at once", most.Load())
	}
}

func TestTakenAddressIsExplained(t *testing.T) {
	f := newFakeRank(t)
	r := read(t, f.events, zmtp.Endpoint{}, func(r *reader) { r.config.Source.Mode = zmtp.Bind })
	r.waitForLog("the address is taken")
}

// libzmq's router drops most of a replay this long, and msgspec is the engines' encoder.
func TestLongReplayFromLibzmq(t *testing.T) {
	const batches = 6000
	cmd := exec.CommandContext(t.Context(), testenv.Python(t), "testdata/publisher.py", fmt.Sprint(batches))
	cmd.Stderr = os.Stderr
	out := bufio.NewScanner(must(cmd.StdoutPipe()))
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = cmd.Wait() })
	var sockets []zmtp.Endpoint
	for len(sockets) < 2 && out.Scan() {
		sockets = append(sockets, must(zmtp.ParseEndpoint(out.Text())))
	}
	r := read(t, sockets[0], sockets[1], polling, func(r *reader) { r.timing.replayWait = 500 * time.Millisecond })
	testenv.Await(t, "the batches", func() bool { return r.Stats().Batches == batches })
	r.wantOverlap(span(0, 256*batches), batches)
	if stats := r.Stats(); stats.Losses+stats.Restarts+stats.Undecodable > 0 {
		t.Errorf("stats are %+v", stats)
	}
}
