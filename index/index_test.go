package index

import (
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/kv"
)

var (
	a = kv.Source{Worker: 1}
	b = kv.Source{Worker: 2}
)

// A text is a prompt, with an engine's names for its blocks.
type text struct {
	hashes []kv.LocalHash
	names  []kv.EngineHash
}

// then returns t with n more blocks, which id tells apart from those of other texts.
func (t text) then(id, n int) text {
	t = text{slices.Clone(t.hashes), slices.Clone(t.names)}
	for i := range n {
		t.hashes, t.names = append(t.hashes, kv.LocalHash(id<<24+i)), append(t.names, kv.EngineHash(id<<24+i))
	}
	return t
}

func (t text) renamed() text {
	t.names = slices.Clone(t.names)
	for i := range t.names {
		t.names[i] = ^t.names[i]
	}
	return t
}

func (t text) store(source kv.Source, from, to int) kv.Event {
	e := kv.Event{Source: source, Blocks: t.names[from:to], Hashes: t.hashes[from:to]}
	if from > 0 {
		e.HasParent, e.Parent = true, t.names[from-1]
	}
	return e
}

func (t text) remove(source kv.Source, from, to int) kv.Event {
	return kv.Event{Source: source, Kind: kv.Removed, Blocks: t.names[from:to]}
}

// evict removes blocks as vLLM does: one an event, child before parent.
func (t text) evict(source kv.Source, from, to int) (events []kv.Event) {
	for i := to - 1; i >= from; i-- {
		events = append(events, t.remove(source, i, i+1))
	}
	return events
}

func on(tier kv.Tier, e kv.Event) kv.Event { e.Tier = tier; return e }
func repeated(e kv.Event) kv.Event         { e.Repeat = true; return e }
func byName(e kv.Event) kv.Event           { e.Hashes, e.HasParent = nil, false; return e }
func cleared(source kv.Source) kv.Event    { return kv.Event{Source: source, Kind: kv.Cleared} }
func device(source kv.Source, n int) Match { return Match{Source: source, Device: n} }

func TestScenarios(t *testing.T) {
	p, rank1 := text{}.then(1, 10), kv.Source{Worker: a.Worker, Rank: 1}
	other, fork := p.renamed(), text{}.then(1, 4).then(2, 1)
	reused := text{hashes: text{}.then(1, 3).then(3, 1).hashes, names: p.names}
	type events = []kv.Event
	for _, tc := range []struct {
		name   string
		events events
		query  []kv.LocalHash // p unless set
		want   []Match
	}{
		{name: "unknown parent", events: events{p.store(a, 4, 8)}},
		{name: "orphans do not start a prompt", events: events{p.store(a, 4, 8)}, query: p.hashes[4:]},
		{name: "children before their parent", events: events{p.store(a, 4, 8), p.store(a, 0, 4)}, want: []Match{device(a, 8)}},
		{name: "late join", events: events{p.store(a, 2, 3), p.store(a, 3, 4), repeated(p.store(a, 0, 4)), p.remove(a, 3, 4)}, want: []Match{device(a, 3)}},
		{name: "an orphan is removed", events: events{p.store(a, 4, 8), p.remove(a, 6, 7), p.store(a, 0, 4)}, want: []Match{device(a, 6)}},
		{name: "middle removed", events: events{p.store(a, 0, 8), p.remove(a, 3, 4)}, want: []Match{device(a, 3)}},
		{name: "middle stored again", events: events{p.store(a, 0, 8), p.remove(a, 3, 4), p.store(a, 3, 4)}, want: []Match{device(a, 8)}},
		{name: "middle stored again, then append", events: events{p.store(a, 0, 8), p.remove(a, 3, 4), p.store(a, 3, 4), p.store(a, 8, 10)}, want: []Match{device(a, 10)}},
		{name: "a removed hash names other contents", events: events{p.store(a, 0, 8), p.remove(a, 3, 4), reused.store(a, 3, 4)}, query: slices.Concat(reused.hashes, p.hashes[4:]), want: []Match{device(a, 4)}},
		{name: "duplicate events, one removal", events: events{p.store(a, 0, 8), p.store(a, 0, 8), p.remove(a, 7, 8)}, want: []Match{device(a, 8)}},
		{name: "duplicate events, two removals", events: events{p.store(a, 0, 8), p.store(a, 0, 8), p.remove(a, 7, 8), p.remove(a, 7, 8)}, want: []Match{device(a, 7)}},
		{name: "a repeat adds no copy", events: events{p.store(a, 0, 8), repeated(p.store(a, 0, 8)), p.remove(a, 7, 8)}, want: []Match{device(a, 7)}},
		{name: "a removal lists an unknown hash", events: events{p.store(a, 0, 8), {Source: a, Kind: kv.Removed, Blocks: []kv.EngineHash{12345, p.names[7]}}}, want: []Match{device(a, 7)}},
		{name: "hash mismatch", events: events{p.store(a, 0, 8), other.store(b, 0, 8)}, want: []Match{device(a, 8), device(b, 8)}},
		{name: "hash mismatch, one removes all", events: events{p.store(a, 0, 8), other.store(b, 0, 8), other.remove(b, 0, 8)}, want: []Match{device(a, 8)}},
		{name: "hash mismatch, one appends", events: events{p.store(a, 0, 8), other.store(b, 0, 8), other.store(b, 8, 10)}, want: []Match{device(a, 8), device(b, 10)}},
		{name: "two names in one source", events: events{p.store(a, 0, 8), other.store(a, 0, 6), p.remove(a, 2, 8)}, want: []Match{device(a, 6)}},
		{name: "a fork is not credited with another's blocks", events: events{p.store(b, 0, 8), fork.store(a, 0, 5), p.remove(b, 0, 1)}, want: []Match{device(a, 4)}},
		{name: "index drift", events: events{p.store(a, 0, 8), p.store(b, 0, 8), cleared(a)}, want: []Match{device(b, 8)}},
		{name: "DP ranks", events: events{p.store(a, 0, 8), p.store(rank1, 0, 8), cleared(a)}, want: []Match{device(rank1, 8)}},
		{name: "tiers add up", events: events{p.store(a, 0, 2), on(kv.Host, p.store(a, 0, 5)), on(kv.Disk, p.store(a, 5, 9))}, want: []Match{{a, 2, 3, 4}}},
		{name: "tiers need not nest", events: events{on(kv.Disk, p.store(a, 0, 2)), p.store(a, 2, 6)}, want: []Match{{a, 0, 0, 6}}},
		{name: "offload by name", events: events{p.store(a, 0, 8), on(kv.Host, byName(p.store(a, 0, 6))), p.remove(a, 2, 8)}, want: []Match{{a, 2, 4, 0}}},
		{name: "a clear is of one tier", events: events{p.store(a, 0, 8), on(kv.Host, p.store(a, 0, 6)), cleared(a)}, want: []Match{{a, 0, 6, 0}}},
		{name: "many copies do not spill into another tier", events: slices.Repeat(events{on(kv.Host, p.store(a, 0, 1))}, 256), want: []Match{{a, 0, 1, 0}}},
		{name: "empty prompt", events: events{p.store(a, 0, 8)}, query: []kv.LocalHash{}},
	} {
		if tc.query == nil {
			tc.query = p.hashes
		}
		for _, batchSize := range []int{1, len(tc.events)} {
			x := New(Config{})
			for batch := range slices.Chunk(tc.events, batchSize) {
				x.Apply(batch)
			}
			if got := x.Match(nil, tc.query); !slices.Equal(got, tc.want) {
				t.Errorf("%s, in batches of %d: got %v, want %v", tc.name, batchSize, got, tc.want)
			}
		}
	}
}

func TestStatsCountWhatIsSkipped(t *testing.T) {
	x, p := New(Config{}), text{}.then(1, 10)
	x.Apply([]kv.Event{
		p.store(a, 0, 4), p.store(a, 8, 10), p.remove(a, 3, 6), on(kv.Host, byName(p.store(a, 2, 4))),
		{Source: a}, {Source: a, Kind: 9}, on(9, p.store(a, 0, 1)), {Source: a, Blocks: p.names, Hashes: p.hashes[:1]},
	})
	got := x.Stats()
	if want := (Stats{Blocks: 5, Orphans: 2, Bytes: got.Bytes, Stored: 7, Removed: 1, Unknown: 3, Invalid: 3}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestSlicesAreNotRetained(t *testing.T) {
	x, predictions, p, scratch := New(Config{}), NewPredictions(Config{}), text{}.then(1, 8), text{}.then(1, 8)
	x.Apply([]kv.Event{scratch.store(a, 4, 8), scratch.store(a, 0, 2)})
	predictions.Record(a, scratch.hashes)
	clear(scratch.hashes)
	clear(scratch.names)
	x.Apply([]kv.Event{p.store(a, 2, 4)})
	if got, want := x.Match([]Match{device(a, 1)}, p.hashes), []Match{device(a, 1), device(a, 8)}; !slices.Equal(got, want) {
		t.Errorf("Index.Match = %v, want %v", got, want)
	}
	if got, want := predictions.Match([]Prediction{{a, 1}}, time.Time{}, p.hashes), []Prediction{{a, 1}, {a, 8}}; !slices.Equal(got, want) {
		t.Errorf("Predictions.Match = %v, want %v", got, want)
	}
}

func TestLateJoinOrphansAreBounded(t *testing.T) {
	x, system := New(Config{MaxBlocks: 1000}), text{}.then(1, 4)
	x.Apply([]kv.Event{system.store(b, 2, 4)})
	for id := 2; id <= 500; id++ {
		x.Apply([]kv.Event{system.then(id, 10).store(a, 4, 14)})
		if s := x.Stats(); s.Orphans > 250 || s.Orphans+int(s.Dropped) != int(s.Stored) {
			t.Fatalf("after %d stores: %+v", id, s)
		}
	}
	x.Apply([]kv.Event{system.store(a, 0, 4), system.store(b, 0, 2)})
	if got, want := x.Match(nil, system.then(500, 10).hashes), []Match{device(a, 14), device(b, 4)}; !slices.Equal(got, want) {
		t.Errorf("the newest orphans and a quiet source's: got %v, want %v", got, want)
	}
}

func TestMemoryGrowthCapKeepsHotPrefixes(t *testing.T) {
	const limit, length = 10000, 50
	x, p, hot := New(Config{MaxBlocks: limit}), NewPredictions(Config{MaxBlocks: limit}), text{}.then(1, 100)
	x.Apply([]kv.Event{hot.store(a, 0, 100)})
	p.Keep(p.Record(a, hot.hashes))
	for id := 2; id < 10*limit/length; id++ {
		source, unique := kv.Source{Worker: kv.WorkerID(id % 4)}, text{}.then(id, length)
		x.Apply([]kv.Event{unique.store(source, 0, length)})
		if ticket := p.Record(source, unique.hashes); id%2 == 0 {
			p.Keep(ticket)
		}
		if x.Stats().Blocks > limit || p.Stats().Blocks > limit {
			t.Fatalf("over the cap: %+v and %+v", x.Stats(), p.Stats())
		}
		if x.Overlap(source, unique.hashes).Device != length || !slices.Equal(p.Match(nil, time.Time{}, unique.hashes), []Prediction{{source, length}}) {
			t.Fatalf("the newest prompt, %d, does not match", id)
		}
		if id%20 == 0 {
			request := hot.then(id, 5).hashes
			if !slices.Equal(x.Match(nil, request), []Match{device(a, 100)}) || !slices.Equal(p.Match(nil, time.Time{}, request), []Prediction{{a, 100}}) {
				t.Fatalf("the hot prefix is lost after %d prompts", id)
			}
			p.Keep(p.Record(a, request))
		}
	}
	for _, s := range []Stats{x.Stats(), p.Stats()} {
		if s.Blocks < limit*9/10 || s.Blocks+int(s.Dropped) != int(s.Stored) {
			t.Errorf("at the end: %+v", s)
		}
	}
}

func TestPromptLongerThanTheCap(t *testing.T) {
	x, p, long := New(Config{MaxBlocks: 160}), NewPredictions(Config{MaxBlocks: 160}), text{}.then(1, 1000)
	x.Apply([]kv.Event{long.store(a, 0, 1000)})
	p.Record(a, long.hashes)
	if got := x.Overlap(a, long.hashes).Device; got < 150 || got > 160 {
		t.Errorf("the index has %d leading blocks", got)
	}
	if got := p.Match(nil, time.Time{}, long.hashes); !slices.Equal(got, []Prediction{{a, 160}}) {
		t.Errorf("predicted %v", got)
	}
}

func TestTicketsAreBounded(t *testing.T) {
	p, prompt := NewPredictions(Config{MaxBlocks: 100}), text{}.then(1, 3).hashes
	for range 1000 {
		p.Expire(p.Record(a, prompt), time.Unix(1, 0))
	}
	if p.all.Len() != 100 || len(p.expiring) != 100 {
		t.Errorf("%d predictions, of which %d expire", p.all.Len(), len(p.expiring))
	}
}

func liveHeap() int {
	runtime.GC()
	runtime.GC() // What a sync.Pool holds takes two.
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

func TestMemoryGrowthLevelsOffUnderChurn(t *testing.T) {
	const live, length, system = 400, 100, 64
	base := liveHeap()
	x, p, shared := New(Config{}), NewPredictions(Config{}), text{}.then(1, system)
	x.Apply([]kv.Event{shared.store(a, 0, system)})
	p.SetCapacity(a, live*length)
	// Conversations fork all along the system prompt, and half are evicted head first.
	conversation := func(id int) (text, int) { return text{}.then(1, 1+id%system).then(2+id, length), 1 + id%system }
	var heaps []int
	for id := range 20000 {
		c, from := conversation(id)
		x.Apply([]kv.Event{c.store(a, from, from+length)})
		p.Keep(p.Record(a, c.hashes))
		if id >= live {
			if c, from = conversation(id - live); id%2 == 0 {
				x.Apply(c.evict(a, from, from+length))
			} else {
				x.Apply([]kv.Event{c.remove(a, from, from+length)})
			}
		}
		if id%4000 == 3999 {
			heaps = append(heaps, liveHeap()-base)
		}
	}
	if got := x.Blocks(a); got != system+live*length {
		t.Errorf("%d blocks are left", got)
	}
	// The table comes and goes with the order of events, at up to 16 bytes a block.
	if slices.Max(heaps) > heaps[0]+16*live*length {
		t.Errorf("the heap grows: %v", heaps)
	}
	if bytes, heap := x.Stats().Bytes+p.Stats().Bytes, heaps[len(heaps)-1]; bytes < heap*3/4 || bytes > heap*5/4 {
		t.Errorf("Stats says %d bytes, and the heap has %d", bytes, heap)
	}
}

// A block that is stored and removed again and again must not slow the table down.
func TestFlappingBlockStaysInOneGroup(t *testing.T) {
	x, big, flap := New(Config{}), text{}.then(1, 10000), text{}.then(2, 1)
	x.Apply([]kv.Event{big.store(a, 0, 10000)})
	x.Apply(slices.Repeat([]kv.Event{flap.remove(a, 0, 1)}, 100)) // Misses get every block entered.
	x.Apply(slices.Repeat([]kv.Event{flap.store(a, 0, 1), flap.remove(a, 0, 1)}, 5000))
	full := 0
	for _, g := range x.caches[a].dir.groups {
		if g.tags[countTag] == groupSize {
			full++
		}
	}
	if groups := len(x.caches[a].dir.groups); groups < 1000 || full > groups/25 {
		t.Errorf("%d of %d groups are full", full, groups)
	}
}

// Entering every block costs time and memory, so the usual orders of events must not lead to it.
func TestUsualEventsEnterFewBlocks(t *testing.T) {
	const live, length = 100, 200
	conversation := func(id int) text { return text{}.then(1, 10).then(2+id, length) }
	random := rand.New(rand.NewPCG(1, 1))
	for name, events := range map[string]func(id int) []kv.Event{
		"shuffled evictions": func(id int) []kv.Event {
			events := slices.Concat(conversation(id-live).evict(a, 10, 10+length/2), conversation(id-live+1).evict(a, 10+length/2, 10+length))
			random.Shuffle(len(events), func(i, j int) { events[i], events[j] = events[j], events[i] })
			return events
		},
		"turns that rewrite the end of the last": func(id int) []kv.Event {
			turn := text{}.then(1, 10).then(2+id-live, length-3).then(1e6+id, 2)
			return []kv.Event{turn.store(a, 7+length, 9+length)}
		},
	} {
		x := New(Config{})
		x.Apply([]kv.Event{conversation(0).store(a, 0, 10)})
		for id := range 5 * live {
			x.Apply([]kv.Event{conversation(id).store(a, 10, 10+length)})
			if id == 0 && name == "shuffled evictions" { // Each batch then ends one conversation, and halves the next.
				x.Apply(conversation(0).evict(a, 10+length/2, 10+length))
			}
			if id >= live {
				x.Apply(events(id))
			}
		}
		entered := 0
		for r := range x.caches[a].dir.runs {
			entered += int(r.entered)
		}
		if entered > 2*length {
			t.Errorf("%s: %d of %d blocks are entered", name, entered, x.Blocks(a))
		}
	}
}

func TestEdgesEqualAMap(t *testing.T) {
	random, parent := rand.New(rand.NewPCG(1, 1)), new(node)
	table, want := edges{}.fitted(), map[edge]*node{}
	for step := range 60000 {
		e := edge{parent, kv.LocalHash(random.IntN(100)), random.Int32N(10)}
		n, filling := table.find(e), step/10000%2 == 0
		if n != want[e] {
			t.Fatalf("step %d: found %p, want %p", step, n, want[e])
		}
		if table = table.fitted(); n == nil && filling {
			want[e] = &node{from: e, key: e.key()}
			table.add(edgeSlot{e.key(), want[e]})
		} else if n != nil && (!filling || step%2 == 0) {
			table.delete(n)
			delete(want, e)
		}
	}
	if table.count != len(want) || len(table.slots) != leastEdgeSlots {
		t.Errorf("%d edges in %d slots, want %d", table.count, len(table.slots), len(want))
	}
}

// Holders dawdle, so that the others run out of spins and must be woken.
func TestSpinLockExcludesAndWakes(t *testing.T) {
	var lock spinLock
	var threads sync.WaitGroup
	var halves [2]int
	dawdle := func(i int) {
		if i%50 == 0 {
			time.Sleep(2 * time.Millisecond)
		}
	}
	for range 3 {
		threads.Go(func() {
			for i := range 500 {
				lock.RLock()
				first := halves[0]
				if dawdle(i); first != halves[1] {
					t.Errorf("a reader saw %d and %d", first, halves[1])
				}
				lock.RUnlock()
			}
		})
	}
	for i := range 500 {
		lock.Lock()
		halves[0]++
		dawdle(i)
		halves[1]++
		lock.Unlock()
	}
	threads.Wait()
}

// Each thread has its own sources, and all share one tree, so every source must
// equal its model at all times, whatever the others are doing.
func TestConcurrentEventsAndQueries(t *testing.T) {
	for seed := range uint64(12) {
		x, steady := New(Config{}), kv.Source{Worker: 100}
		first := newWorld(seed).prompts[0].hashes
		x.Apply([]kv.Event{{Source: steady, Blocks: text{}.then(1, len(first)).names, Hashes: first}})
		var stop atomic.Bool
		var writers, readers sync.WaitGroup
		for range 2 {
			readers.Go(func() {
				for !stop.Load() {
					if got := x.Match(nil, first); len(got) == 0 || got[len(got)-1] != device(steady, len(first)) {
						t.Errorf("seed %d: the steady source is wrong in %v", seed, got)
						return
					}
					x.Stats()
					runtime.Gosched()
				}
			})
		}
		for thread := range 4 {
			writers.Go(func() {
				w, m, source := newWorld(seed), model{}, kv.Source{Worker: kv.WorkerID(thread)}
				w.sources = []kv.Source{source}
				for step := range 100 {
					if step%(31+thread) == 0 {
						x.RemoveWorker(source.Worker)
						clear(m)
					}
					batch := w.batch()
					x.Apply(batch)
					for _, e := range batch {
						m.apply(e)
					}
					prompt := w.prompt().hashes
					if got, want := x.Overlap(source, prompt), append(m.match(prompt), Match{Source: source})[0]; got != want {
						t.Errorf("seed %d, step %d: got %v, want %v", seed, step, got, want)
						return
					}
				}
			})
		}
		writers.Wait()
		stop.Store(true)
		readers.Wait()
	}
}

func TestConcurrentSheddingAndRemoval(t *testing.T) {
	for seed := range uint64(12) {
		x, p := New(Config{MaxBlocks: 20}), NewPredictions(Config{MaxBlocks: 20})
		var threads sync.WaitGroup
		for thread := range 4 {
			threads.Go(func() {
				w := newWorld(seed)
				for step := range 200 {
					x.Apply(w.batch())
					x.Match(nil, w.prompt().hashes)
					ticket := p.Record(w.source(), w.prompt().hashes)
					p.Match(nil, time.Time{}, w.prompt().hashes)
					p.Keep(ticket)
					if step%(7+thread) == 0 {
						x.RemoveRank(w.source())
						p.RemoveRank(w.source())
					}
				}
			})
		}
		threads.Wait()
		if x.Stats().Blocks > 20 || p.Stats().Blocks > 20 {
			t.Errorf("seed %d: over the cap: %+v and %+v", seed, x.Stats(), p.Stats())
		}
		expectNothingLeft(t, x, newWorld(seed).sources)
	}
}

func TestMemoryFollowsAShrinkingCache(t *testing.T) {
	x, p := New(Config{}), text{}.then(1, 100000)
	x.Apply([]kv.Event{p.store(a, 0, 100000)})
	full := x.Stats().Bytes
	x.Apply([]kv.Event{p.remove(a, 100, 100000)})
	if bytes := x.Stats().Bytes; bytes > full/50 || x.Overlap(a, p.hashes) != device(a, 100) {
		t.Errorf("%d bytes for %v", bytes, x.Overlap(a, p.hashes))
	}
}
