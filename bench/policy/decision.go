package main

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"time"

	"github.com/stoker-llm/stoker/bench/internal/measure"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/sim"
	"github.com/stoker-llm/stoker/internal/sim/model"
	"github.com/stoker-llm/stoker/internal/sim/workload"
	"github.com/stoker-llm/stoker/kv"
)

// Every prompt is a system prompt that all workers hold, the history of one of
// the conversations, and a new turn. Lengths are in blocks of 64 tokens.
const (
	fleetSize, conversations                = 1024, 8 * fleetSize
	systemBlocks, historyBlocks, turnBlocks = 32, 96, 8
	// About half of the workers are prefilling at any time, and each has eight requests in flight.
	prefilling, inFlight = fleetSize / 2, 8 * fleetSize
	arrivalGap           = 100 * time.Microsecond
	decisions            = 10_000
)

var space = route.Space{Model: "model", BlockSize: 64}

// A busyFleet plays the engines behind a router.
type busyFleet struct {
	router    *route.Router
	sharing   bool // Each worker has a store, and those are peers.
	random    *rand.Rand
	now       time.Time
	histories [][]kv.LocalHash
	flights   []flight // Oldest first.
}

type flight struct {
	*route.Reservation
	hashes []kv.LocalHash
}

// decision times select-and-reserve, with its index queries, on a large busy fleet.
func decision(map[string]workload.Trace) ([]measure.Row, error) {
	apart, err := decide(false)
	if err != nil {
		return nil, err
	}
	shared, err := decide(true)
	return append(apart, shared...), err
}

func decide(sharing bool) ([]measure.Row, error) {
	f, err := newBusyFleet(sharing)
	if err != nil {
		return nil, err
	}
	var medians [2]measure.Samples
	for range 1 + measure.Runs {
		var micros [2]measure.Samples
		for i := range decisions {
			kind, history := 0, f.histories[f.random.IntN(conversations)]
			if i%4 == 0 {
				kind, history = 1, history[:systemBlocks]
			}
			took, err := f.request(history)
			if err != nil {
				return nil, err
			}
			micros[kind] = append(micros[kind], took.Seconds()*1e6)
		}
		for kind := range micros { // The median leaves out the times that another process had the CPU.
			medians[kind] = append(medians[kind], micros[kind].Median())
		}
	}
	var rows []measure.Row
	for kind, what := range []string{"a later turn", "a new conversation"} {
		if sharing {
			what += ", with a shared cache,"
		}
		name := fmt.Sprintf("median decision for %s at %d busy workers v a limit", what, fleetSize)
		rows = append(rows, measure.Cost(name, "µs", medians[kind][1:], measure.Samples{50}, 1)) // The first run fills the fleet.
	}
	return rows, nil
}

func newBusyFleet(sharing bool) (*busyFleet, error) {
	router, err := route.New(route.Config{PredictedTTL: sim.DefaultPredictedTTL})
	if err != nil {
		return nil, err
	}
	f := &busyFleet{router: router, sharing: sharing, random: rand.New(rand.NewPCG(1, 1)), now: time.Unix(0, 0)}
	system := f.extend(nil, systemBlocks)
	for i := range fleetSize {
		w, err := router.Add(route.WorkerConfig{
			ID: strconv.Itoa(i), Models: []string{space.Model}, Space: space, CapacityTokens: 1 << 20, Events: true, Prefetch: func(gauge.Prefetch) {},
		})
		if err != nil {
			return nil, err
		}
		w.SetRoutable(true)
		if sharing {
			w.ReportStore(f.now, gauge.Store{Host: model.DefaultHostSpeed, ID: w.ID(), Serves: true, Link: gauge.Link{Speed: model.DefaultLinkSpeed}})
		}
		for range conversations / fleetSize {
			history := f.extend(system, historyBlocks)
			f.histories = append(f.histories, history)
			f.store(w, history)
		}
	}
	return f, nil
}

func (f *busyFleet) extend(hashes []kv.LocalHash, blocks int) []kv.LocalHash {
	hashes = slices.Clone(hashes)
	for range blocks {
		hashes = append(hashes, kv.LocalHash(f.random.Uint64()))
	}
	return hashes
}

func (f *busyFleet) store(w *route.Worker, hashes []kv.LocalHash) {
	event := kv.Event{Source: kv.Source{Worker: w.IndexID()}, Kind: kv.Stored, Repeat: true, Hashes: hashes}
	for _, name := range kv.AppendSequence(nil, hashes) {
		event.Blocks = append(event.Blocks, kv.EngineHash(name))
	}
	w.Apply(f.now, []kv.Event{event})
	if f.sharing {
		for i := range event.Blocks {
			event.Blocks[i]++ // A store has its own names for them.
		}
		event.Tier = kv.Host
		w.Apply(f.now, []kv.Event{event})
	}
}

// request places one request and moves older ones on. It returns the time that placing took.
func (f *busyFleet) request(history []kv.LocalHash) (time.Duration, error) {
	hashes := f.extend(history, turnBlocks)
	req := &route.Request{Model: space.Model, Stream: true, Prompts: []route.Prompt{{
		Space: space, Tokens: len(hashes) * space.BlockSize, Counted: true, Hashes: hashes, Exact: len(hashes),
	}}}
	f.now = f.now.Add(arrivalGap)
	start := time.Now()
	res, err := f.router.Reserve(f.now, req)
	took := time.Since(start)
	if err != nil {
		return 0, err
	}
	f.flights = append(f.flights, flight{res, hashes})
	if i := len(f.flights) - 1 - prefilling; i >= 0 {
		f.store(f.flights[i].Worker, f.flights[i].hashes)
		f.flights[i].FirstToken(f.now)
	}
	if len(f.flights) > inFlight {
		f.flights[0].Release(f.now, route.Outcome{Served: true, OutputTokens: 64})
		f.flights = f.flights[1:]
	}
	return took, nil
}
