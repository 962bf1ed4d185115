package main

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/bench/internal/measure"
	"github.com/stoker-llm/stoker/internal/sim"
	"github.com/stoker-llm/stoker/internal/sim/report"
	"github.com/stoker-llm/stoker/internal/sim/workload"
)

const (
	// A fleet is sized for the peak if it keeps peakGoodput when the whole trace comes at that pace.
	peakGoodput = 0.9
	// Stoker's goodput may be fixedPoints under that fleet's. It may take hoursShare of the worker-hours
	// of that fleet, and of any peer's rule whose goodput is at most peerPoints under its own.
	fixedPoints, peerPoints, hoursShare = 3, 2, 0.85
)

// autoscale compares the rules for scaling with a fixed fleet. Each starts at that size, which is also its most, and gets a shape twice over.
func autoscale(traces map[string]workload.Trace) (rows []measure.Row, err error) {
	for _, source := range []string{conversation, codingAgents} {
		for _, name := range []string{"daily", "bursty"} {
			shape, config := workload.Shapes[name], defaults()
			config.BlockSize = 512
			peak, err := sim.FewestWorkers(context.Background(), config, traces[source].Faster(shape.Peak()), peakGoodput)
			if err != nil {
				return nil, err
			}
			config.Workers, config.MaxWorkers = peak.Workers, peak.Workers
			more, err := compareRules(source+", "+name, config, twice(traces[source].Bent(shape)))
			if err != nil {
				return nil, err
			}
			rows = append(rows, more...)
		}
	}
	return rows, nil
}

// twice returns a trace followed by one like it, which shares no prefix with the first.
func twice(first workload.Trace) workload.Trace {
	second := slices.Clone(first)
	for i := range second {
		r := &second[i]
		r.Arrival, r.IDs = r.Arrival+first.Duration(), slices.Clone(r.IDs)
		r.IDs[0] = ^r.IDs[0]
	}
	return slices.Concat(first, second)
}

func compareRules(name string, config sim.Config, requests workload.Trace) (rows []measure.Row, _ error) {
	fixed, err := sim.Run(context.Background(), config, requests)
	if err != nil {
		return nil, err
	}
	for _, config.Startup = range []time.Duration{30 * time.Second, 120 * time.Second, 300 * time.Second} {
		var runs []report.Run // Stoker's is the first.
		for _, config.Autoscale = range sim.AutoscaleRules() {
			run, err := sim.Run(context.Background(), config, requests)
			if err != nil {
				return nil, err
			}
			runs = append(runs, run)
		}
		ours, title := runs[0], fmt.Sprintf("%s, start %v: ", name, config.Startup)
		rows = append(rows, measure.Rate(title+fmt.Sprintf("goodput v %d workers", config.Workers), "simulated %",
			measure.Samples{100 * ours.Goodput}, measure.Samples{100 * fixed.Goodput}, 1-fixedPoints/(100*fixed.Goodput)))
		hours := func(rival string, run report.Run, target float64) {
			rows = append(rows, measure.Cost(title+fmt.Sprintf("hours v %s at %.1f%%", rival, 100*run.Goodput), "simulated worker-hours",
				measure.Samples{ours.WorkerHours}, measure.Samples{run.WorkerHours}, target))
		}
		hours(fmt.Sprintf("%d workers", config.Workers), fixed, 1/hoursShare)
		for _, peer := range runs[1:] {
			if 100*(ours.Goodput-peer.Goodput) <= peerPoints {
				hours(peer.Autoscale, peer, 1/hoursShare)
			} else {
				hours(peer.Autoscale, peer, 0)
			}
		}
	}
	return rows, nil
}
