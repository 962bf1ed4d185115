package main

import (
	"fmt"
	"time"

	"github.com/stoker-llm/stoker/bench/internal/measure"
	"github.com/stoker-llm/stoker/internal/sim/workload"
)

const (
	largeFleetSize = 1024
	decisions      = 4000
	// decisionLimit is in microseconds, for a large fleet with neither sharing nor roles.
	decisionLimit = 30
)

// decision times select-and-reserve, with its index queries, on busy fleets. It also times all the calls of a request
// that take the router's lock. No number of cores can take a router past one request in that time.
func decision(map[string]workload.Trace) (rows []measure.Row, err error) {
	for _, setup := range []fleetSetup{
		{workers: 8}, {workers: 64}, {workers: largeFleetSize},
		{workers: largeFleetSize, sharing: true}, {workers: largeFleetSize, roles: true}, {workers: largeFleetSize, sharing: true, roles: true},
	} {
		more, err := decide(setup)
		if err != nil {
			return nil, err
		}
		rows = append(rows, more...)
	}
	return rows, nil
}

func decide(setup fleetSetup) (rows []measure.Row, err error) {
	f, err := newBusyFleet(setup)
	if err != nil {
		return nil, err
	}
	var later, fresh, locked, ceiling measure.Samples
	for len(locked) < measure.Runs {
		var laterTurns, freshTurns measure.Samples
		var held time.Duration
		full := f.full()
		for i := range decisions {
			turns, history := &laterTurns, f.histories[f.random.IntN(len(f.histories))]
			if i%4 == 0 {
				turns, history = &freshTurns, history[:systemBlocks]
			}
			placing, rest, err := f.request(history)
			if err != nil {
				return nil, err
			}
			*turns, held = append(*turns, placing.Seconds()*1e6), held+placing+rest
		}
		if full { // A median leaves out the times that another process had the CPU, but a lock is bound by its mean.
			later, fresh = append(later, laterTurns.Median()), append(fresh, freshTurns.Median())
			locked, ceiling = append(locked, held.Seconds()*1e6/decisions), append(ceiling, decisions/held.Seconds())
		}
	}
	median := func(what string, micros measure.Samples) measure.Row {
		name := fmt.Sprintf("%v: median decision for %s", setup, what)
		if setup == (fleetSetup{workers: largeFleetSize}) {
			return measure.Cost(name+" v a limit", "µs", micros, measure.Samples{decisionLimit}, 1)
		}
		return measure.Alone(name, "µs", micros)
	}
	return []measure.Row{
		median("a later turn", later), median("a new conversation", fresh),
		measure.Alone(fmt.Sprintf("%v: a request's mean time under the lock, at most", setup), "µs", locked),
		measure.Alone(fmt.Sprintf("%v: rate at which the lock is always held", setup), "requests/s", ceiling),
	}, nil
}
