package main

import (
	"context"
	"fmt"
	"math"
	"slices"

	"github.com/stoker-llm/stoker/bench/internal/measure"
	"github.com/stoker-llm/stoker/internal/sim"
	"github.com/stoker-llm/stoker/internal/sim/workload"
)

// saturation sets the tail of TTFT beside the best peer's, on short prompts
// with no reuse, at the rate at which the predictive policy's goodput falls to 0.89.
func saturation(traces map[string]workload.Trace) (rows []measure.Row, err error) {
	const goodput, limit = 0.89, 1.1
	add := func(name, source string, seed uint64, meanLimit float64) error {
		requests, err := load(traces, source, workload.Params{Seed: seed})
		if err != nil {
			return err
		}
		config := defaults()
		config.Policy = "predictive"
		speedup, err := speedupFor(config, requests, goodput)
		if err != nil {
			return err
		}
		ours, theirs, err := compare(name, config, requests.Faster(speedup), slices.Concat(peers, plain))
		name = fmt.Sprintf("%s x%.3g, goodput %.2f", name, speedup, ours.Goodput)
		rows = append(rows, against(name+": p99 TTFT", p99TTFT, ours, theirs, limit), against(name+": mean TTFT", meanTTFT, ours, theirs, meanLimit))
		return err
	}
	for seed := range uint64(3) {
		if err := add(fmt.Sprint("short prompts, seed ", seed+1), shortPrompts, seed+1, 1); err != nil {
			return nil, err
		}
	}
	if traces[azureCode] != nil {
		err = add("Azure code", azureCode, 0, 0.8) // Its replies are short, so the queue should gain much.
	}
	return rows, err
}

// speedupFor refines sim.HighestRate, whose steps of 2% span many points of goodput near saturation.
func speedupFor(config sim.Config, requests workload.Trace, goodput float64) (float64, error) {
	found, err := sim.HighestRate(context.Background(), config, requests, goodput)
	speedup := found.Speedup
	for step := 1.011; step > 1.002 && err == nil; step = math.Sqrt(step) {
		var reaches bool
		reaches, err = sim.Reaches(context.Background(), config, requests.Faster(speedup*step), goodput)
		if reaches {
			speedup *= step
		}
	}
	return speedup, err
}
