package main

import (
	"context"
	"fmt"
	"math"
	"os"
	"reflect"
	"runtime"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/stoker-llm/stoker/bench/internal/measure"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/sim"
	"github.com/stoker-llm/stoker/internal/sim/model"
	"github.com/stoker-llm/stoker/internal/sim/report"
	"github.com/stoker-llm/stoker/internal/sim/workload"
)

const (
	ablationSeeds = 5
	// leastGain is what a term must earn in some case, beyond twice the standard error of its seeds.
	leastGain = 1.02
)

// A trial is some traffic on some fleet.
type trial struct {
	name, source string
	speedup      float64
	fleet        func(*sim.Config)
	reshape      func(workload.Trace) workload.Trace
	// heldOut says that no weight was chosen on it.
	heldOut bool
}

func firstHalf(t workload.Trace) workload.Trace { return t[:len(t)/2] }

func secondHalf(t workload.Trace) workload.Trace {
	t = slices.Clone(t[len(t)/2:])
	for i, start := 0, t[0].Arrival; i < len(t); i++ {
		t[i].Arrival -= start
	}
	return t
}

// lengths multiplies those of every prompt, by at most 1, and of every reply.
func lengths(prompts, replies float64) func(workload.Trace) workload.Trace {
	return func(t workload.Trace) workload.Trace {
		t = slices.Clone(t)
		for i := range t {
			r := &t[i]
			r.InputTokens, r.OutputTokens = int(math.Ceil(prompts*float64(r.InputTokens))), int(math.Ceil(replies*float64(r.OutputTokens)))
		}
		return t
	}
}

// slowDecoders has every second worker take twice as long over a step, as a GPU with slower memory would.
func slowDecoders(c *sim.Config) {
	timing := model.Timing{Request: 6, PrefillToken: 0.05, PrefillPair: 1e-6, Step: 6, StepToken: 4e-5}
	c.Engines = []sim.Engine{{Profile: model.Learned("fast", timing)}}
	timing.Step, timing.StepToken = 2*timing.Step, 2*timing.StepToken
	c.Engines = append(c.Engines, sim.Engine{Profile: model.Learned("slow", timing)})
}

func unequalSpeeds(c *sim.Config) { c.Speeds = []float64{1, 1, 0.4} }
func unequalCaches(c *sim.Config) { c.CacheTokens = []int{2 << 20, 384 << 10} }
func largeFleet(c *sim.Config)    { c.Workers = 64 }
func hybridModel(c *sim.Config)   { c.Hybrid = true }

var trials = []trial{
	{name: "conversation, first half", source: conversation, speedup: 2.5, reshape: firstHalf},
	{name: "conversation, unequal speeds", source: conversation, speedup: 2, reshape: firstHalf, fleet: unequalSpeeds},
	{name: "coding agents", source: codingAgents, speedup: 1},
	{name: "coding agents, unequal caches", source: codingAgents, speedup: 1, fleet: unequalCaches},
	{name: "short prompts", source: shortPrompts, speedup: 1},
	{name: "short prompts and replies", source: shortPrompts, speedup: 1.2, reshape: lengths(1, 0.1)},
	{name: "chat, slow decoders", source: "chat", speedup: 1, fleet: slowDecoders},
	{name: "agents", source: "agents", speedup: 1.4},
	{name: "agents, unequal caches", source: "agents", speedup: 1, fleet: unequalCaches},
	{name: "agents, long replies", source: "agents", speedup: 0.4, reshape: lengths(1, 12)},
	{name: "chat, a hybrid model", source: "chat", speedup: 1, fleet: hybridModel},
	{name: "tiny prompts", source: "no-reuse", speedup: 4, reshape: lengths(0.01, 3)},
	{name: "hot-prefix, 64 workers", source: "hot-prefix", speedup: 1, fleet: largeFleet},
	{name: "no-reuse", source: "no-reuse", speedup: 1.4},
	{name: "conversation, second half", source: conversation, speedup: 2.5, reshape: secondHalf, heldOut: true},
	{name: "Azure code", source: azureCode, speedup: 4, heldOut: true},
}

// run simulates the trial. The seed also moves the rate by up to 2%, since it changes little else in a trace's run.
func (t trial) run(traces map[string]workload.Trace, policy string, weights *route.Weights, seed int) (report.Run, error) {
	requests, err := load(traces, t.source, workload.Params{Seed: uint64(seed + 1)})
	if err != nil {
		return report.Run{}, err
	}
	if t.reshape != nil {
		requests = t.reshape(requests)
	}
	config := defaults()
	config.Policy, config.Weights, config.Seed, config.BlockSize = policy, weights, uint64(seed+1), 256
	if t.fleet != nil {
		t.fleet(&config)
	}
	return sim.Run(context.Background(), config, requests.Faster(t.speedup*(0.98+0.01*float64(seed%5))))
}

// runs simulates the trial with each seed.
func (t trial) runs(traces map[string]workload.Trace, policy string, weights *route.Weights) ([]report.Run, error) {
	runs := make([]report.Run, ablationSeeds)
	var group errgroup.Group
	group.SetLimit(runtime.GOMAXPROCS(0))
	for seed := range runs {
		group.Go(func() (err error) {
			runs[seed], err = t.run(traces, policy, weights, seed)
			return err
		})
	}
	return runs, group.Wait()
}

var figures = []struct {
	name string
	of   func(report.Run) float64
}{{"mean TTFT", meanTTFT}, {"p99 TTFT", p99TTFT}, {"mean latency", meanE2E}}

// gain returns how many times larger a figure is without a term than with it: the
// geometric mean over the seeds, and that less twice its standard error.
func gain(figure func(report.Run) float64, with, without []report.Run) (mean, sure float64) {
	var sum, squares float64
	for i := range with {
		x := math.Log(figure(without[i]) / figure(with[i]))
		sum, squares = sum+x, squares+x*x
	}
	n := float64(len(with))
	standardError := math.Sqrt(max(squares-sum*sum/n, 0) / (n - 1) / n)
	return math.Exp(sum / n), math.Exp(sum/n - 2*standardError)
}

// ablation switches off each of the policy's weights in turn. It gives the case in which that is surest
// to do harm, the one in which it does the most good, and the traffic that was kept out of the tuning.
func ablation(traces map[string]workload.Trace) (rows []measure.Row, err error) {
	trials := slices.DeleteFunc(slices.Clone(trials), func(t trial) bool { return traceFiles[t.source] != "" && traces[t.source] == nil })
	with := make([][]report.Run, len(trials))
	for i, t := range trials {
		if with[i], err = t.runs(traces, "predictive", nil); err != nil {
			return nil, err
		}
	}
	for term := range reflect.TypeFor[route.Weights]().Fields() {
		fmt.Fprintln(os.Stderr, "simulating without", term.Name)
		weights := route.DefaultWeights
		reflect.ValueOf(&weights).Elem().FieldByIndex(term.Index).SetZero()
		var best measure.Row
		worst := measure.Row{Ours: math.Inf(1)}
		var heldOut []measure.Row
		for i, t := range trials {
			without, err := t.runs(traces, "predictive", &weights)
			if err != nil {
				return nil, err
			}
			for _, f := range figures {
				mean, sure := gain(f.of, with[i], without)
				name := fmt.Sprintf("without %s, %s: %s", term.Name, t.name, f.name)
				if t.heldOut {
					heldOut = append(heldOut, measure.Alone(name+", held out", "simulated ratio", measure.Samples{mean}))
					continue
				}
				if sure > best.Ours {
					best = measure.Rate(name+", at least", "simulated ratio", measure.Samples{sure}, measure.Samples{1}, leastGain)
				}
				if mean < worst.Ours {
					worst = measure.Alone(name+", the lowest", "simulated ratio", measure.Samples{mean})
				}
			}
		}
		if len(traces) == 0 {
			best.Target = 0 // Some terms earn their place only on the traces.
		}
		rows = append(append(rows, best, worst), heldOut...)
	}
	return rows, nil
}
