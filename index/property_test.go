package index

import (
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stoker-llm/stoker/kv"
)

// A world makes random prompts that share prefixes, and random events about them.
type world struct {
	*rand.Rand
	sources []kv.Source
	prompts []prompt
	names   map[name]kv.EngineHash
	tiers   int
}

// A prompt has a variant for each block. Equal contents in another variant get another engine hash.
type prompt struct {
	hashes   []kv.LocalHash
	variants []int
}

type name struct {
	source   kv.Source
	parent   kv.EngineHash
	contents kv.LocalHash
	variant  int
}

func newWorld(seed uint64) *world {
	w := &world{Rand: rand.New(rand.NewPCG(seed, 1)), names: map[name]kv.EngineHash{}}
	w.tiers = 1 + w.IntN(tiers)
	for i := range 1 + w.IntN(6) {
		w.sources = append(w.sources, kv.Source{Worker: kv.WorkerID(i / 2), Rank: uint32(i % 2)})
	}
	stretch := 1 + w.IntN(8)
	if seed%16 == 0 {
		stretch = 2 * pageBlocks
	}
	w.prompts = []prompt{{}}
	for range 2 + w.IntN(12) {
		base := w.prompts[w.IntN(len(w.prompts))]
		n := min(w.IntN(2*len(base.hashes)+1), len(base.hashes))
		p := prompt{slices.Clone(base.hashes[:n]), slices.Clone(base.variants[:n])}
		if n > 0 && w.IntN(4) == 0 {
			p.variants[w.IntN(n)]++
		}
		for range 1 + w.IntN(stretch) {
			p.hashes, p.variants = append(p.hashes, kv.LocalHash(w.IntN(3))), append(p.variants, 0)
		}
		w.prompts = append(w.prompts, p)
	}
	w.prompts = w.prompts[1:]
	return w
}

func (w *world) source() kv.Source { return w.sources[w.IntN(len(w.sources))] }
func (w *world) prompt() prompt    { return w.prompts[w.IntN(len(w.prompts))] }

// engineHashes names a prompt's blocks with small consecutive integers.
func (w *world) engineHashes(source kv.Source, p prompt) (blocks []kv.EngineHash) {
	parent := ^kv.EngineHash(0)
	for i, contents := range p.hashes {
		key := name{source, parent, contents, p.variants[i]}
		if _, ok := w.names[key]; !ok {
			w.names[key] = kv.EngineHash(len(w.names))
		}
		parent = w.names[key]
		blocks = append(blocks, parent)
	}
	return blocks
}

func (w *world) events() []kv.Event {
	p := w.prompt()
	e := kv.Event{Source: w.source(), Tier: kv.Tier(w.IntN(w.tiers))}
	blocks := w.engineHashes(e.Source, p)
	from, to := w.IntN(2)*w.IntN(len(blocks)), len(blocks)
	to -= w.IntN(2) * w.IntN(to-from)
	e.Blocks = blocks[from:to]

	switch dice := w.IntN(100); {
	case dice < 5:
		return w.eviction(e.Source)
	case dice < 10: // A reply.
		var events []kv.Event
		for i := from; i < min(to, from+20); i++ {
			events = append(events, kv.Event{Source: e.Source, Repeat: true, HasParent: i > 0, Parent: blocks[max(i-1, 0)], Blocks: blocks[i : i+1], Hashes: p.hashes[i : i+1]})
		}
		return events
	case dice < 50:
		e.Repeat = w.IntN(2) == 0
		if dice >= 15 {
			e.Hashes = p.hashes[from:to]
		}
		if from > 0 {
			e.HasParent, e.Parent = true, blocks[from-1]
		}
	case dice < 75:
		var events []kv.Event
		for i := to - 1; i >= from; i-- {
			events = append(events, kv.Event{Source: e.Source, Tier: e.Tier, Kind: kv.Removed, Blocks: blocks[i : i+1]})
		}
		return events
	case dice < 98:
		w.Shuffle(len(e.Blocks), func(i, j int) { e.Blocks[i], e.Blocks[j] = e.Blocks[j], e.Blocks[i] })
		e.Kind, e.Blocks = kv.Removed, e.Blocks[:1+w.IntN(2)*w.IntN(len(e.Blocks))]
	default:
		e.Kind, e.Blocks = kv.Cleared, nil
	}
	return []kv.Event{e}
}

// eviction removes the ends of several prompts, child before parent or shuffled, in events of any size.
func (w *world) eviction(source kv.Source) (events []kv.Event) {
	var blocks []kv.EngineHash
	for range 1 + w.IntN(3) {
		names := w.engineHashes(source, w.prompt())
		slices.Reverse(names)
		blocks = append(blocks, names[:1+w.IntN(len(names))]...)
	}
	if w.IntN(2) == 0 {
		w.Shuffle(len(blocks), func(i, j int) { blocks[i], blocks[j] = blocks[j], blocks[i] })
	}
	for some := range slices.Chunk(blocks, 1+w.IntN(2)*w.IntN(len(blocks))) {
		events = append(events, kv.Event{Source: source, Kind: kv.Removed, Blocks: some})
	}
	return events
}

// plainEvents are those of an engine with one tier, which never leaves a hole.
// Their runs have no copies, and so take the fast paths.
func (w *world) plainEvents(m model) (events []kv.Event) {
	source, p := w.source(), w.prompt()
	if w.IntN(2) == 0 {
		blocks, from := w.engineHashes(source, p), 0
		for from < len(blocks) && m[source][blocks[from]] != nil {
			from++
		}
		for size, end := 1+w.IntN(2)*w.IntN(len(blocks)), len(blocks)-w.IntN(2)*w.IntN(len(blocks)); from < end; from += size {
			to := min(from+size, end)
			events = append(events, kv.Event{Source: source, HasParent: from > 0, Parent: blocks[max(from-1, 0)], Blocks: blocks[from:to], Hashes: p.hashes[from:to]})
		}
		return events
	}
	// A child's name is above its parent's.
	var blocks []kv.EngineHash
	spared := map[kv.EngineHash]bool{}
	for _, hash := range slices.Backward(slices.Sorted(maps.Keys(m[source]))) {
		if b := m[source][hash]; !spared[hash] && w.IntN(8) > 0 {
			blocks = append(blocks, hash)
		} else if b.hasParent {
			spared[b.parent] = true
		}
	}
	if w.IntN(2) == 0 {
		w.Shuffle(len(blocks), func(i, j int) { blocks[i], blocks[j] = blocks[j], blocks[i] })
	}
	for some := range slices.Chunk(blocks, 1+w.IntN(2)*w.IntN(len(blocks)+1)) {
		events = append(events, kv.Event{Source: source, Kind: kv.Removed, Blocks: some})
	}
	return events
}

func (w *world) batch() (events []kv.Event) {
	for range 1 + w.IntN(4) {
		events = append(events, w.events()...)
	}
	return events
}

func TestIndexEqualsModel(t *testing.T) {
	for seed := range uint64(200) {
		w, x, m := newWorld(seed), New(Config{}), model{}
		for step := range 100 {
			switch source := w.source(); w.IntN(60) {
			case 0:
				x.RemoveRank(source)
				delete(m, source)
			case 1:
				x.RemoveWorker(source.Worker)
				maps.DeleteFunc(m, func(s kv.Source, _ map[kv.EngineHash]*modelBlock) bool { return s.Worker == source.Worker })
			default:
				var batch []kv.Event
				if seed%3 == 1 && step < 80 {
					for range 1 + w.IntN(4) {
						batch = append(batch, m.applyAll(w.plainEvents(m))...)
					}
				} else {
					batch = m.applyAll(w.batch())
				}
				x.Apply(batch)
			}
			if expectModel(t, x, m, w.sources, w.prompt().hashes); t.Failed() {
				t.Fatalf("seed %d, step %d", seed, step)
			}
		}
		if expectNothingLeft(t, x, w.sources); t.Failed() {
			t.Fatalf("seed %d", seed)
		}
	}
}

func expectModel(t *testing.T, x *Index, m model, sources []kv.Source, prompt []kv.LocalHash) {
	t.Helper()
	want := m.match(prompt)
	if got := x.Match(nil, prompt); !slices.Equal(got, want) {
		t.Errorf("Match = %v, want %v", got, want)
	}
	total := 0
	for _, source := range sources {
		one := Match{Source: source}
		if i := slices.IndexFunc(want, func(m Match) bool { return m.Source == source }); i >= 0 {
			one = want[i]
		}
		if got := x.Overlap(source, prompt); got != one {
			t.Errorf("Overlap = %v, want %v", got, one)
		}
		if got := x.Blocks(source); got != len(m[source]) {
			t.Errorf("Blocks(%v) = %d, want %d", source, got, len(m[source]))
		}
		var fastest [tiers]int
		for _, b := range m[source] {
			fastest[slices.IndexFunc(b.copies[:], func(n int) bool { return n > 0 })]++
		}
		host, disk := x.Offloaded(source)
		if h, d := fastest[kv.Host]-host, fastest[kv.Disk]-disk; h < 0 || d < 0 || h+d > x.Stats().Orphans {
			t.Errorf("Offloaded(%v) = %d, %d, want %v but for orphans", source, host, disk, fastest[kv.Host:])
		}
		if got, _ := x.Digest(source); x.Stats().Orphans == 0 && got != m.digest(source) {
			t.Errorf("Digest(%v) = %x, want %x", source, got, m.digest(source))
		}
		total += len(m[source])
	}
	if got := x.Stats().Blocks; got != total {
		t.Errorf("Stats().Blocks = %d, want %d", got, total)
	}
}

// expectNothingLeft removes the sources, and checks that nothing has leaked.
func expectNothingLeft(t *testing.T, x *Index, sources []kv.Source) {
	t.Helper()
	for _, source := range sources {
		x.RemoveRank(source)
	}
	s := x.Stats()
	if s.Blocks != 0 || s.Bytes != 0 || x.total.entries != 0 || len(x.caches) != 0 || x.tree.edges.count+len(x.tree.states) != 0 || x.tree.root.children != 0 {
		t.Errorf("with no source left: %+v, %d entries, %d caches, %d edges", s, x.total.entries, len(x.caches), x.tree.edges.count)
	}
}

// At its cap the index may know less than the model, but never more.
func TestCappedIndexHasNoFalseMatch(t *testing.T) {
	for seed := range uint64(80) {
		limit := 1 + int(seed)%40
		w, x, m := newWorld(seed+1), New(Config{MaxBlocks: limit}), model{}
		for step := range 60 {
			batch := w.batch()
			x.Apply(batch)
			for _, e := range batch {
				m.apply(e)
			}
			if n := x.total.entries + x.total.orphans; n > limit {
				t.Fatalf("seed %d, step %d: %d entries", seed, step, n)
			}
			prompt := w.prompt().hashes
			truth := map[kv.Source]Match{}
			for _, match := range m.match(prompt) {
				truth[match.Source] = match
			}
			for _, got := range x.Match(nil, prompt) {
				want := truth[got.Source]
				if got.Device > want.Device || got.Device+got.Host > want.Device+want.Host ||
					got.Device+got.Host+got.Disk > want.Device+want.Host+want.Disk {
					t.Fatalf("seed %d, step %d: got %v, but the truth is %v", seed, step, got, want)
				}
			}
		}
		expectNothingLeft(t, x, w.sources)
	}
}

// expectCounts checks what each cache keeps count of against its runs.
func expectCounts(t *testing.T, x *Index) {
	t.Helper()
	for _, c := range x.all() {
		kept, _ := x.Digest(c.source)
		var want tally
		for r := range c.dir.runs {
			r.sum, r.summed = 0, 0
			want.entries += len(r.blocks)
			for i := range r.blocks {
				want.hold(block{r, int32(i)}.copies(), 1)
			}
		}
		if fresh, _ := x.Digest(c.source); kept != fresh || c.tally.entries != want.entries || c.tally.held != want.held {
			t.Fatalf("%v has %+v and digest %x, but its runs %+v and %x", c.source, c.tally, kept, want, fresh)
		}
	}
}

// An engine may break the rule that a hash names one block. Answers are then
// anyone's guess, but nothing may crash or leak.
func FuzzLawlessEvents(f *testing.F) {
	random := rand.NewChaCha8([32]byte{})
	for range 100 {
		data := make([]byte, 1000)
		_, _ = random.Read(data) // It never fails.
		f.Add(data)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		take := func(n int) int {
			if len(data) == 0 {
				return 0
			}
			v := int(data[0]) % n
			data = data[1:]
			return v
		}
		x, sources := New(Config{MaxBlocks: 4 * take(32)}), []kv.Source{a, b}
		var batch []kv.Event
		tiers := 1 + 6*take(2) // With the device alone, runs stay without copies.
		for len(data) > 0 {
			e := kv.Event{Source: sources[take(2)], Tier: kv.Tier(take(tiers) / 2), Repeat: take(4) == 0, HasParent: take(3) > 0, Parent: kv.EngineHash(take(12))}
			e.Kind = kv.EventKind(take(21) / 10)
			for range take(5) {
				e.Blocks, e.Hashes = append(e.Blocks, kv.EngineHash(take(12))), append(e.Hashes, kv.LocalHash(take(2)))
			}
			prompt := e.Hashes
			if e.Tier == kv.State {
				e.Hashes = nil
			}
			if batch = append(batch, e); take(2) == 0 {
				x.Apply(batch)
				batch = nil
				expectCounts(t, x)
				x.Resume([]Resume{{Source: a, Blocks: len(prompt), Window: take(3)}}, prompt)
				for _, m := range x.Match(nil, prompt) {
					if n := m.Device + m.Host + m.Disk; min(m.Device, m.Host, m.Disk) < 0 || n > len(prompt) || n > x.Blocks(m.Source) {
						t.Fatalf("impossible match %v", m)
					}
				}
			}
		}
		expectNothingLeft(t, x, sources)
	})
}
