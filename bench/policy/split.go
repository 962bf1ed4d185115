package main

import (
	"context"
	"fmt"
	"math"
	"os"
	"runtime"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/stoker-llm/stoker/bench/internal/measure"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/sim"
	"github.com/stoker-llm/stoker/internal/sim/model"
	"github.com/stoker-llm/stoker/internal/sim/report"
	"github.com/stoker-llm/stoker/internal/sim/workload"
)

const (
	// A fleet carries the highest rate at which it has splitGoodput. Rates are tried in steps of about 1%.
	splitGoodput, stepsPerDoubling = 0.85, 64
	// Shares of the best baseline's rate: the target on the headline case, and the least anywhere.
	splitGain, splitFloor = 1.1, 0.97
	// sweepRequests is the length of every case but the headline.
	sweepRequests = 4000
	// bothShare is the least that a fleet with no ratio to tune may carry of one with the best.
	bothShare = 0.95
)

var thresholds = []int{1024, 4096, 16384}

// A splitCase is traffic, an objective and a link.
type splitCase struct {
	source    string
	objective report.Objective
	link      float64
}

func splitCases(traces map[string]workload.Trace) (cases []splitCase) {
	tight := report.Objective{TTFT: 2 * time.Second, ITL: 25 * time.Millisecond}
	sources := workload.Workloads()
	if len(traces) > 0 {
		sources = append([]string{conversation, codingAgents}, sources...)
	}
	for _, source := range sources {
		cases = append(cases,
			splitCase{source, tight, model.DefaultLinkSpeed},
			splitCase{source, report.DefaultObjective, model.DefaultLinkSpeed},
			splitCase{source, report.Objective{TTFT: 10 * time.Second, ITL: 15 * time.Millisecond}, 1_000_000},
			splitCase{source, tight, 10_000})
	}
	return cases
}

// A carrier is the best of some fleets, and the level of speed-up that it carries.
type carrier struct {
	config sim.Config
	level  int
}

// lowestLevel stands for a fleet that meets the objective at no rate worth having.
const lowestLevel = -3 * stepsPerDoubling

func speedup(level int) float64 { return math.Exp2(float64(level) / stepsPerDoubling) }

func (c carrier) String() string {
	name := c.config.Disaggregate
	if name == route.SplitThreshold {
		name += fmt.Sprint(" ", c.config.SplitTokens)
	}
	if p := c.config.PrefillWorkers; p > 0 {
		name += fmt.Sprintf(" %d+%d", p, c.config.Workers-p)
	}
	return name
}

// bestCarrier searches only the fleets that carry more than the best before them.
func bestCarrier(configs []sim.Config, requests workload.Trace) (best carrier, err error) {
	carries := func(config sim.Config, level int) (yes bool) {
		if err == nil {
			yes, err = sim.Reaches(context.Background(), config, requests.Faster(speedup(level)), splitGoodput)
		}
		return yes
	}
	best = carrier{configs[0], lowestLevel}
	for _, config := range configs {
		good, bad, stride := best.level, best.level+1, stepsPerDoubling/16
		if good == lowestLevel {
			bad, stride = 0, stepsPerDoubling
		}
		for ; bad < -lowestLevel && carries(config, bad); stride = min(2*stride, stepsPerDoubling) {
			good, bad = bad, bad+stride
		}
		for bad-good > 1 {
			if middle := (good + bad) / 2; carries(config, middle) {
				good = middle
			} else {
				bad = middle
			}
		}
		if good > best.level {
			best = carrier{config, good}
		}
	}
	return best, err
}

// split compares the rules for disaggregation by the traffic that eight workers carry.
func split(traces map[string]workload.Trace) (rows []measure.Row, err error) {
	cases := splitCases(traces)
	results := make([][]measure.Row, len(cases))
	var group errgroup.Group
	group.SetLimit(runtime.GOMAXPROCS(0))
	for i, c := range cases {
		group.Go(func() (err error) {
			results[i], err = c.compare(traces[c.source], c.source == conversation && i == 0)
			return err
		})
	}
	err = group.Wait()
	for _, more := range results {
		rows = append(rows, more...)
	}
	return rows, err
}

func (c splitCase) compare(requests workload.Trace, headline bool) (rows []measure.Row, err error) {
	config := defaults()
	config.Policy, config.Objective, config.TransferSpeed = "predictive", c.objective, c.link
	if requests != nil {
		config.BlockSize = 512
		if !headline {
			requests = requests[:min(len(requests), sweepRequests)]
		}
	} else if requests, err = workload.Generate(c.source, workload.Params{Requests: sweepRequests, Seed: 1}); err != nil {
		return nil, err
	}
	fleet := func(rule string, prefillers, threshold int) sim.Config {
		config.Disaggregate, config.PrefillWorkers, config.SplitTokens = rule, prefillers, threshold
		return config
	}
	baselines, fixed := []sim.Config{fleet(route.SplitNever, 0, 0)}, []sim.Config{}
	for _, prefillers := range []int{4, 5, 3, 6, 2, 7, 1} {
		baselines, fixed = append(baselines, fleet(route.SplitAlways, prefillers, 0)), append(fixed, fleet(route.SplitAuto, prefillers, 0))
		for _, threshold := range thresholds {
			baselines = append(baselines, fleet(route.SplitThreshold, prefillers, threshold))
		}
	}
	var peer, ratio, both carrier
	for into, configs := range map[*carrier][]sim.Config{&peer: baselines, &ratio: fixed, &both: {fleet(route.SplitAuto, 0, 0)}} {
		if *into, err = bestCarrier(configs, requests); err != nil {
			return nil, err
		}
	}
	name := fmt.Sprintf("%s, %v and %v, link %.0f: ", c.source, c.objective.TTFT, c.objective.ITL, c.link)
	row := func(what string, ours, theirs carrier, share float64) {
		rate := func(c carrier) measure.Samples { return measure.Samples{requests.Rate() * speedup(c.level)} }
		rows = append(rows, measure.Rate(fmt.Sprintf("%s%s v %v", name, what, theirs), "simulated requests/s", rate(ours), rate(theirs), share))
	}
	fmt.Fprintf(os.Stderr, "%s%v carries x%.3f, %v x%.3f, and both x%.3f\n", name, peer, speedup(peer.level), ratio, speedup(ratio.level), speedup(both.level))
	if max(peer.level, ratio.level, both.level) == lowestLevel {
		return nil, nil
	}
	share, best := splitFloor, both
	if ratio.level > both.level {
		best = ratio
	}
	if headline {
		share = splitGain
		row("all both", both, ratio, bothShare)
	}
	row(best.String(), best, peer, share)
	row("all both", both, peer, splitFloor)
	return rows, nil
}
