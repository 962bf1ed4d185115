package index

import (
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/kv"
)

// A predictionModel is the naive Predictions: a list of prompts, and a block-by-block LRU for each source.
type predictionModel struct {
	recorded []*recorded
	lru      map[kv.Source][]kv.SequenceHash // the oldest first
	capacity map[kv.Source]int
}

type recorded struct {
	ticket   Ticket
	source   kv.Source
	blocks   []kv.SequenceHash
	deadline time.Time
	ended    bool
}

func (m *predictionModel) keep(source kv.Source, blocks []kv.SequenceHash) {
	used := map[kv.SequenceHash]bool{}
	for _, b := range blocks {
		used[b] = true
	}
	lru := slices.DeleteFunc(m.lru[source], func(b kv.SequenceHash) bool { return used[b] })
	for _, b := range slices.Backward(blocks) {
		lru = append(lru, b)
	}
	if capacity := m.capacity[source]; capacity > 0 {
		lru = lru[max(len(lru)-capacity, 0):]
	}
	m.lru[source] = lru
}

func (m *predictionModel) remove(match func(kv.Source) bool) {
	for _, r := range m.recorded {
		r.ended = r.ended || match(r.source)
	}
	maps.DeleteFunc(m.lru, func(s kv.Source, _ []kv.SequenceHash) bool { return match(s) })
	maps.DeleteFunc(m.capacity, func(s kv.Source, _ int) bool { return match(s) })
}

func (m *predictionModel) blocks(source kv.Source, now time.Time) map[kv.SequenceHash]bool {
	blocks := slices.Clone(m.lru[source])
	for _, r := range m.recorded {
		r.ended = r.ended || !r.deadline.IsZero() && !r.deadline.After(now)
		if !r.ended && r.source == source {
			blocks = append(blocks, r.blocks...)
		}
	}
	set := map[kv.SequenceHash]bool{}
	for _, b := range blocks {
		set[b] = true
	}
	return set
}

// step does one random thing to both p and the model.
func (m *predictionModel) step(w *world, p *Predictions, now time.Time) {
	source, hashes, r := w.source(), w.prompt().hashes, &recorded{ended: true}
	if n := len(m.recorded); n > 0 {
		r = m.recorded[n-1-w.IntN(min(n, 4))]
	}
	switch dice := w.IntN(100); {
	case dice < 35:
		hashes = hashes[:len(hashes)-w.IntN(2)*w.IntN(len(hashes)+1)]
		m.recorded = append(m.recorded, &recorded{ticket: p.Record(source, hashes), source: source, blocks: kv.AppendSequence(nil, hashes)})
	case dice < 65:
		if p.Keep(r.ticket); !r.ended {
			m.keep(r.source, r.blocks)
		}
		r.ended = true
	case dice < 78:
		r.deadline = now.Add(time.Duration(w.IntN(10)) * time.Second)
		p.Expire(r.ticket, r.deadline)
	case dice < 88:
		p.Drop(r.ticket)
		r.ended = true
	case dice < 98:
		m.capacity[source] = w.IntN(2 * len(hashes))
		p.SetCapacity(source, m.capacity[source])
		m.keep(source, nil)
	case dice < 99:
		p.RemoveRank(source)
		m.remove(func(s kv.Source) bool { return s == source })
	default:
		p.RemoveWorker(source.Worker)
		m.remove(func(s kv.Source) bool { return s.Worker == source.Worker })
	}
}

// Every third world has a small cap, where only the cap and the absence of leaks are checked.
func TestPredictionsEqualModel(t *testing.T) {
	for seed := range uint64(200) {
		var config Config
		if seed%3 == 2 {
			config.MaxBlocks = 1 + int(seed)%20
		}
		w, p := newWorld(seed), NewPredictions(config)
		m := &predictionModel{lru: map[kv.Source][]kv.SequenceHash{}, capacity: map[kv.Source]int{}}
		for step := range 150 {
			now := time.Unix(int64(step), 0)
			m.step(w, p, now)
			prompt := w.prompt().hashes
			got, sequence := p.Match(nil, now, prompt), kv.AppendSequence(nil, prompt)
			if n := p.Stats().Blocks; n > config.maxBlocks() {
				t.Fatalf("seed %d, step %d: %d blocks are over the cap", seed, step, n)
			}
			if config.MaxBlocks > 0 {
				continue
			}
			var want []Prediction
			for _, source := range w.sources {
				blocks, n := m.blocks(source, now), 0
				for n < len(sequence) && blocks[sequence[n]] {
					n++
				}
				if n > 0 {
					want = append(want, Prediction{source, n})
				}
				if got := p.Blocks(source); got != len(blocks) {
					t.Fatalf("seed %d, step %d: Blocks(%v) = %d, want %d", seed, step, source, got, len(blocks))
				}
			}
			if !slices.Equal(got, want) {
				t.Fatalf("seed %d, step %d: Match = %v, want %v", seed, step, got, want)
			}
		}
		for _, source := range w.sources {
			p.RemoveRank(source)
		}
		if s := p.Stats(); s.Blocks != 0 || s.Bytes != 0 || p.tree.edges.count != 0 || len(p.expiring) != 0 {
			t.Fatalf("seed %d: with no source left: %+v", seed, s)
		}
	}
}
