package index

import (
	"slices"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/kv"
)

// A stateModel counts the states of each block.
type stateModel map[kv.Source]map[kv.EngineHash]int

// apply is called before the model of the blocks has the event.
func (s stateModel) apply(e kv.Event, blocks model) {
	if s[e.Source] == nil || e.Kind == kv.Cleared && e.Tier == kv.Device {
		s[e.Source] = map[kv.EngineHash]int{}
	}
	for _, hash := range e.Blocks {
		switch n := s[e.Source][hash]; {
		case e.Tier != kv.State:
		case e.Kind == kv.Removed:
			s[e.Source][hash] = max(n-1, 0)
		case blocks[e.Source][hash] != nil && (n == 0 || !e.Repeat):
			s[e.Source][hash]++
		}
	}
}

func (s stateModel) resume(q Resume, blocks []kv.EngineHash) int {
	for end := q.Blocks / q.Stride * q.Stride; end > 0; end -= q.Stride {
		whole := true
		for i := 0; i < q.Window && i*q.Stride < end; i++ {
			whole = whole && s[q.Source][blocks[end-1-i*q.Stride]] > 0
		}
		if whole {
			return end
		}
	}
	return 0
}

func TestResumeEqualsModel(t *testing.T) {
	cut := 0
	for seed := range uint64(60) {
		w, x, m, states := newWorld(seed+1), New(Config{}), model{}, stateModel{}
		for _, p := range w.prompts {
			clear(p.variants)
		}
		for step := range 100 {
			batch := w.batch()
			for i := range batch {
				e := &batch[i]
				if e.Kind != kv.Cleared && w.IntN(2) == 0 {
					e.Tier, e.Hashes = kv.State, nil
				}
				if states.apply(*e, m); e.Tier != kv.State {
					m.apply(*e)
				}
			}
			x.Apply(batch)
			p := w.prompt()
			matches := m.match(p.hashes)
			if x.Stats().Orphans == 0 { // An orphan counts as a block for as long as it has a state.
				expectModel(t, x, m, w.sources, p.hashes)
			} else if got := x.Match(nil, p.hashes); !slices.Equal(got, matches) {
				t.Errorf("Match = %v, want %v", got, matches)
			}
			for _, match := range matches {
				q := Resume{Source: match.Source, Blocks: w.IntN(match.Device + 1), Window: 1 + w.IntN(3), Stride: 1 + w.IntN(2)}
				got, want := []Resume{q}, states.resume(q, w.engineHashes(q.Source, p))
				if x.Resume(got, p.hashes); got[0].Blocks != want {
					t.Errorf("%+v resumes at %d, want %d", q, got[0].Blocks, want)
				}
				if want > 0 && want < q.Blocks {
					cut++
				}
			}
			if t.Failed() {
				t.Fatalf("seed %d, step %d", seed, step)
			}
		}
		if expectNothingLeft(t, x, w.sources); t.Failed() {
			t.Fatalf("seed %d", seed)
		}
	}
	if cut < 100 {
		t.Errorf("only %d prefixes were cut back to a state", cut)
	}
}

func TestPredictionsResumeWhereAPromptEnded(t *testing.T) {
	p, prompt := NewPredictions(Config{}), []kv.LocalHash{1, 2, 3, 4, 5, 6}
	resume := func(limit int) int {
		p.Match(nil, time.Unix(1, 0), prompt)
		queries := []Resume{{Source: a, Blocks: limit}, {Source: b, Blocks: limit}}
		if p.Resume(queries, prompt); queries[1].Blocks != 0 {
			t.Errorf("a source with no prompt resumes at %d", queries[1].Blocks)
		}
		return queries[0].Blocks
	}
	p.Record(a, []kv.LocalHash{1, 2, 3, 9})
	short, long := p.Record(a, prompt[:2]), p.Record(a, prompt[:5])
	p.Keep(short)
	if got := []int{resume(6), resume(4), resume(1)}; !slices.Equal(got, []int{5, 2, 0}) {
		t.Errorf("got %v", got)
	}
	if p.Drop(long); resume(6) != 2 {
		t.Errorf("got %d without the long prompt", resume(6))
	}
}
