package main

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/stoker-llm/stoker/bench/internal/measure"
	"github.com/stoker-llm/stoker/index"
	"github.com/stoker-llm/stoker/kv"
)

// These workloads are generated, and have no peer.
var growthJobs = []job{
	{"1,024 workers", manyWorkers},
	{"index size", func() ([]measure.Row, error) { return tenfold("%dM entries", 2, filledIndex) }},
	{"prompt length", func() ([]measure.Row, error) { return tenfold("%dk-token prompt", 100, longPrompt) }},
	{"queries under load", queriesUnderLoad},
}

const (
	systemBlocks = 256 // a system prompt that every conversation starts with
	ownBlocks    = 500
)

var errWrong = errors.New("an answer is wrong")

// A figure is one result of one run.
type figure struct {
	name, unit string
	value      float64
}

// floodLimit is how many times the calm figure a query's p99 may be under a flood of events.
const floodLimit = 2

// repeat runs a measurement several times, and makes a row of each of its figures.
func repeat(prefix string, run func() ([]figure, error)) (rows []measure.Row, err error) {
	var figures []figure
	samples := map[string]measure.Samples{}
	for range measure.Runs {
		if figures, err = run(); err != nil {
			return nil, err
		}
		for _, f := range figures {
			samples[f.name] = append(samples[f.name], f.value)
		}
	}
	for _, f := range figures {
		rows = append(rows, measure.Alone("generated, "+prefix+": "+f.name, f.unit, samples[f.name]))
	}
	return rows, nil
}

// tenfold repeats a measurement at one size and at ten times that.
func tenfold(format string, size int, run func(size int) ([]figure, error)) (rows []measure.Row, err error) {
	for _, n := range []int{size, 10 * size} {
		more, err := repeat(fmt.Sprintf(format, n), func() ([]figure, error) { return run(n) })
		if err != nil {
			return nil, err
		}
		rows = append(rows, more...)
	}
	return rows, nil
}

// conversation makes s the storing of a conversation of n blocks after the
// system prompt, on a worker that has the system prompt unless first is set.
func (s *step) conversation(id, worker, n int, first bool) {
	s.worker, s.prompt, s.stored, s.removed = kv.WorkerID(worker), s.prompt[:0], s.stored[:0], s.removed[:0]
	random := rand.NewPCG(0, 0)
	for i := range systemBlocks + n {
		if i == systemBlocks {
			random.Seed(uint64(id), 1)
		}
		s.prompt, s.stored = append(s.prompt, kv.LocalHash(random.Uint64())), append(s.stored, kv.EngineHash(random.Uint64()))
	}
	if !first {
		s.parent = s.stored[systemBlocks-1]
		s.stored = slices.Delete(s.stored, 0, systemBlocks)
	}
}

// eviction returns the events that undo the step's store, child before parent.
func (s *step) eviction() []kv.Event {
	undo := step{worker: s.worker, removed: slices.Clone(s.stored)}
	slices.Reverse(undo.removed)
	return undo.appendEvents(nil)
}

// fill deals conversations to workers in turn, and returns the index and the time spent in it.
func fill(workers, conversations int) (x *index.Index, spent time.Duration) {
	x = index.New(index.Config{})
	var s step
	var events []kv.Event
	for id := range conversations {
		s.conversation(id, id%workers, ownBlocks, id < workers)
		events = s.appendEvents(events[:0])
		spent += timed(func() { x.Apply(events) })
	}
	return x, spent
}

// query times n queries for the conversations of a filled index, in microseconds.
func query(x *index.Index, workers, conversations, n int) (micros []float64, err error) {
	var s step
	var matches []index.Match
	for range n {
		id := rand.IntN(conversations)
		s.conversation(id, 0, ownBlocks, true)
		micros = append(micros, timed(func() { matches = x.Match(matches[:0], s.prompt) }).Seconds()*1e6)
		if len(matches) != workers {
			return nil, errWrong
		}
		for i, m := range matches {
			if owner := i == id%workers; owner && m.Device != len(s.prompt) || !owner && m.Device != systemBlocks {
				return nil, errWrong
			}
		}
	}
	return micros, nil
}

func timed(f func()) time.Duration {
	start := time.Now()
	f()
	return time.Since(start)
}

func manyWorkers() ([]measure.Row, error) {
	const workers, conversations = 1024, 8192
	x, _ := fill(workers, conversations)
	return repeat("1,024 workers share a system prompt", func() ([]figure, error) {
		micros, err := query(x, workers, conversations, 10000)
		if err != nil {
			return nil, err
		}
		dropped, kept := predict(workers, (*index.Predictions).Drop), predict(workers, (*index.Predictions).Keep)
		return []figure{
			{"query mean", "µs", mean(micros)}, {"query p99", "µs", p99(micros)},
			{"match, record and drop a prediction", "µs", dropped}, {"match, record and keep a prediction", "µs", kept},
		}, nil
	})
}

// predict returns the mean microseconds that a request spends in Predictions,
// with one request in flight on each worker.
func predict(workers int, finish func(*index.Predictions, index.Ticket)) float64 {
	const rounds = 10
	p, tickets := index.NewPredictions(index.Config{}), make([]index.Ticket, workers)
	var s step
	var found []index.Prediction
	var spent time.Duration
	for id := range rounds * workers {
		source := kv.Source{Worker: kv.WorkerID(id % workers)}
		p.SetCapacity(source, rounds/2*ownBlocks)
		s.conversation(id, 0, ownBlocks, true)
		spent += timed(func() {
			finish(p, tickets[source.Worker])
			found = p.Match(found[:0], time.Time{}, s.prompt)
			tickets[source.Worker] = p.Record(source, s.prompt)
		})
	}
	return spent.Seconds() * 1e6 / float64(rounds*workers)
}

func filledIndex(millions int) ([]figure, error) {
	const workers = 128
	conversations, heap := millions*1e6/ownBlocks, measure.LiveHeap()
	x, spent := fill(workers, conversations)
	entries := float64(x.Stats().Blocks)
	heap = measure.LiveHeap() - heap

	const collections = 5
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	cpu := measure.CPU()
	for range collections {
		runtime.GC()
	}
	cpu = measure.CPU() - cpu
	runtime.ReadMemStats(&after)

	micros, err := query(x, workers, conversations, 10000)
	return []figure{
		{"store", "ns/block", float64(spent) / entries},
		{"query mean", "µs", mean(micros)},
		{"heap", "B/entry", heap / entries},
		{"collector pause", "µs", float64(after.PauseTotalNs-before.PauseTotalNs) / collections / 1e3},
		{"collector CPU", "ms/cycle", cpu.Seconds() * 1e3 / collections},
	}, err
}

func longPrompt(kiloTokens int) ([]figure, error) {
	const rounds, blockSize = 50, 16
	x, p, blocks := index.New(index.Config{}), index.NewPredictions(index.Config{}), kiloTokens*1000/blockSize
	var s step
	var store, match, remove, predict time.Duration
	for id := range rounds {
		s.conversation(id, 0, blocks-systemBlocks, true)
		stored, removed := s.appendEvents(nil), s.eviction()
		var matches []index.Match
		predict += timed(func() { p.Drop(p.Record(kv.Source{}, s.prompt)) })
		store += timed(func() { x.Apply(stored) })
		match += timed(func() { matches = x.Match(nil, s.prompt) })
		remove += timed(func() { x.Apply(removed) })
		if answer(matches) != answerTerm(0, blocks) || x.Stats().Blocks != 0 {
			return nil, errWrong
		}
	}
	n := float64(rounds * blocks)
	return []figure{
		{"store", "ns/block", float64(store) / n},
		{"query", "ns/block", float64(match) / n},
		{"remove", "ns/block", float64(remove) / n},
		{"record and drop a prediction", "ns/block", float64(predict) / n},
	}, nil
}

// queriesUnderLoad times queries while another thread stores and evicts as fast as it can.
func queriesUnderLoad() ([]measure.Row, error) {
	const workers, conversations = 128, 4096
	x, _ := fill(workers, conversations)
	rows, err := repeat("128 workers", func() (figures []figure, err error) {
		for _, load := range []struct {
			name   string
			blocks int
		}{{"with no events", 0}, {"under a flood of events", ownBlocks}, {"under a flood of 1M-token prompts", 62500}} {
			var batches [][]kv.Event
			for i := 0; load.blocks > 0 && i*load.blocks < 100000; i++ {
				var s step
				s.conversation(conversations+i, i%workers, load.blocks, false)
				batches = append(batches, s.appendEvents(nil), s.eviction())
			}
			var stop atomic.Bool
			var writer sync.WaitGroup
			before, start := x.Stats(), time.Now()
			writer.Go(func() {
				for len(batches) > 0 && !stop.Load() {
					for _, batch := range batches {
						x.Apply(batch)
					}
				}
			})
			micros, err := query(x, workers, conversations, 50000)
			stop.Store(true)
			if writer.Wait(); err != nil {
				return nil, err
			}
			figures = append(figures, figure{"query p99 " + load.name, "µs", p99(micros)})
			if after := x.Stats(); load.blocks > 0 {
				blocks := after.Stored - before.Stored + after.Removed - before.Removed
				figures = append(figures, figure{"applied " + load.name, "M blocks/s", float64(blocks) / 1e6 / time.Since(start).Seconds()})
			}
		}
		return figures, nil
	})
	for i, row := range rows {
		if strings.Contains(row.Name, "query p99 under") { // Its peer is the calm figure.
			calm := rows[0]
			rows[i].Peer, rows[i].PeerSpread, rows[i].Ratio, rows[i].Target = calm.Ours, calm.OursSpread, calm.Ours/row.Ours, 1.0/floodLimit
			rows[i].Name += ", v with none"
		}
	}
	return rows, err
}
