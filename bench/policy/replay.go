package main

import (
	"context"
	"fmt"
	"math"
	"os"

	"github.com/stoker-llm/stoker/bench/internal/measure"
	"github.com/stoker-llm/stoker/internal/sim"
	"github.com/stoker-llm/stoker/internal/sim/model"
	"github.com/stoker-llm/stoker/internal/sim/workload"
)

// What the offline replay of Dynamo 1.6.1 gives on eight default mock workers.
var dynamoReplays = []struct {
	trace, policy string
	hitRate, ttft float64 // A TTFT of 0 was not recorded.
}{
	{conversation, "round-robin", 0.082, 321},
	{conversation, "dynamo", 0.198, 277},
	{codingAgents, "round-robin", 0.346, 0},
	{codingAgents, "dynamo", 0.73, 0},
}

// replay sets the simulator's results beside those of Dynamo's own, and times it.
func replay(traces map[string]workload.Trace) (rows []measure.Row, err error) {
	config := defaults()
	config.Profile = model.DynamoMocker
	for _, want := range dynamoReplays {
		config.Policy = want.policy
		name := want.trace + ", " + want.policy + " on dynamo-mocker"
		fmt.Fprintln(os.Stderr, "simulating", name)
		got, err := sim.Run(context.Background(), config, traces[want.trace])
		if err != nil {
			return nil, err
		}
		rows = append(rows, agreement(name+": hit rate v Dynamo's replay", "simulated share", got.HitRate, want.hitRate))
		if want.ttft > 0 {
			rows = append(rows, agreement(name+": mean TTFT v Dynamo's replay", "simulated ms", got.TTFT.Mean, want.ttft))
		}
	}

	config = defaults()
	config.Policy = "predictive"
	var seconds measure.Samples
	for range measure.Runs {
		start := measure.CPU()
		if _, err := sim.Run(context.Background(), config, traces[conversation]); err != nil {
			return nil, err
		}
		seconds = append(seconds, (measure.CPU() - start).Seconds())
	}
	return append(rows, measure.Cost("simulating the conversation trace v a limit", "CPU s", seconds, measure.Samples{3}, 1)), nil
}

// agreement makes a row whose ratio is 1 less the relative difference, in either direction.
func agreement(name, unit string, ours, theirs float64) measure.Row {
	return measure.Row{Name: name, Unit: unit, Ours: ours, Peer: theirs, Ratio: 1 - math.Abs(ours/theirs-1), Target: 0.85}
}
