package main

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/sim"
	"github.com/stoker-llm/stoker/internal/sim/model"
	"github.com/stoker-llm/stoker/kv"
)

// Every prompt is a system prompt that all workers hold, the history of one of
// the conversations, and a new turn. Lengths are in blocks of 64 tokens.
const (
	systemBlocks, historyBlocks, turnBlocks = 32, 96, 8
	// Each worker has so many conversations, and as many requests in flight. About half are prefilling at any time.
	perWorker = 8
	// workerGap is the time between one worker's requests.
	workerGap = 102400 * time.Microsecond
)

var space = route.Space{Model: "model", BlockSize: 64}

type fleetSetup struct {
	workers int
	sharing bool // Each worker has a store, and those are peers.
	roles   bool // Each has the role both.
}

func (s fleetSetup) String() string {
	name := fmt.Sprint(s.workers, " busy workers")
	if s.sharing {
		name += ", a shared cache"
	}
	if s.roles {
		name += ", roles"
	}
	return name
}

// A busyFleet plays the engines behind a router.
type busyFleet struct {
	fleetSetup
	router    *route.Router
	random    *rand.Rand
	now       time.Time
	histories [][]kv.LocalHash
	flights   []flight // Oldest first.
}

type flight struct {
	*route.Reservation
	hashes []kv.LocalHash
}

func newBusyFleet(setup fleetSetup) (*busyFleet, error) {
	router, err := route.New(route.Config{PredictedTTL: sim.DefaultPredictedTTL})
	if err != nil {
		return nil, err
	}
	f := &busyFleet{fleetSetup: setup, router: router, random: rand.New(rand.NewPCG(1, 1)), now: time.Unix(0, 0)}
	system := f.extend(nil, systemBlocks)
	for i := range f.workers {
		config := route.WorkerConfig{
			ID: strconv.Itoa(i), Models: []string{space.Model}, Space: space, CapacityTokens: 1 << 20, Events: true, Prefetch: func(gauge.Prefetch) {},
		}
		if f.roles {
			config.Pairing.Role = gauge.Both
		}
		w, err := router.Add(config)
		if err != nil {
			return nil, err
		}
		w.SetRoutable(true)
		if f.sharing {
			w.ReportStore(f.now, gauge.Store{Host: model.DefaultHostSpeed, ID: w.ID(), Serves: true, Link: gauge.Link{Speed: model.DefaultLinkSpeed}})
		}
		for range perWorker {
			history := f.extend(system, historyBlocks)
			f.histories = append(f.histories, history)
			f.store(w, history)
		}
	}
	return f, nil
}

func (f *busyFleet) full() bool { return len(f.flights) == perWorker*f.workers }

func (f *busyFleet) extend(hashes []kv.LocalHash, blocks int) []kv.LocalHash {
	hashes = slices.Clone(hashes)
	for range blocks {
		hashes = append(hashes, kv.LocalHash(f.random.Uint64()))
	}
	return hashes
}

// store returns the time that the router took, of which only the end is under its lock.
func (f *busyFleet) store(w *route.Worker, hashes []kv.LocalHash) time.Duration {
	event := kv.Event{Source: kv.Source{Worker: w.IndexID()}, Kind: kv.Stored, Repeat: true, Hashes: hashes}
	for _, name := range kv.AppendSequence(nil, hashes) {
		event.Blocks = append(event.Blocks, kv.EngineHash(name))
	}
	events := []kv.Event{event}
	if f.sharing {
		event.Tier, event.Blocks = kv.Host, slices.Clone(event.Blocks)
		for i := range event.Blocks {
			event.Blocks[i]++ // A store has its own names for them.
		}
		events = append(events, event)
	}
	start := time.Now()
	w.Apply(f.now, events)
	return time.Since(start)
}

// request places one request and moves older ones on. It returns the time that placing took, and that of the router's other calls.
func (f *busyFleet) request(history []kv.LocalHash) (placing, rest time.Duration, err error) {
	hashes := f.extend(history, turnBlocks)
	req := &route.Request{Model: space.Model, Stream: true, Prompts: []route.Prompt{{
		Space: space, Tokens: len(hashes) * space.BlockSize, Counted: true, Hashes: hashes, Exact: len(hashes),
	}}}
	f.now = f.now.Add(workerGap / time.Duration(f.workers))
	start := time.Now()
	res, err := f.router.Reserve(f.now, req)
	placing = time.Since(start)
	if err != nil {
		return 0, 0, err
	}
	f.flights = append(f.flights, flight{res, hashes})
	var started flight
	if i := len(f.flights) - 1 - f.workers/2; i >= 0 {
		started = f.flights[i]
		rest = f.store(started.Computes().Worker, started.hashes)
	}
	start = time.Now()
	if started.Reservation != nil {
		started.Prefill.Release(f.now, route.Outcome{Served: true})
		started.FirstToken(f.now)
	}
	if len(f.flights) > perWorker*f.workers {
		f.flights[0].Release(f.now, route.Outcome{Served: true, OutputTokens: 64})
		f.flights = f.flights[1:]
	}
	return placing, rest + time.Since(start), nil
}
