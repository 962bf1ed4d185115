package sim

import (
	"slices"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/sim/report"
	"github.com/stoker-llm/stoker/internal/sim/workload"
)

func byWorkers(a, b report.Size) int { return a.Workers - b.Workers }

func largest(run report.Run) int { return slices.MaxFunc(run.Sizes, byWorkers).Workers }

// slowFleet has engines a tenth as fast as usual, so that an hour takes few requests.
func slowFleet(workers int) Config {
	config := fleet("predictive", workers)
	config.Speeds, config.Objective, config.Startup = []float64{0.1}, report.Objective{TTFT: 20 * time.Second, ITL: time.Second}, time.Minute
	return config
}

func TestEachRuleFollowsADay(t *testing.T) {
	t.Parallel()
	requests := generate(t, "no-reuse", 2500, 0.7).Bent(workload.Shapes["daily"])
	config := slowFleet(6)
	fixed := mustRun(t, config, requests)
	config.Workers, config.MaxWorkers = 2, 12
	for _, config.Autoscale = range AutoscaleRules() {
		run := mustRun(t, config, requests)
		t.Logf("%s: goodput %.3f in %.1f hours, against %.3f in %.1f", run.Name(), run.Goodput, run.WorkerHours, fixed.Goodput, fixed.WorkerHours)
		onlyGrew := slices.IsSortedFunc(run.Sizes[1:], byWorkers)
		if most := largest(run); run.Errors > 0 || most < 3 || most > 12 || onlyGrew {
			t.Errorf("%s: %d errors, with sizes %v", run.Name(), run.Errors, run.Sizes)
		}
		if config.Autoscale == "stoker" && (run.Goodput < fixed.Goodput-0.05 || run.WorkerHours > 0.85*fixed.WorkerHours) {
			t.Error("it should be nearly as good as the fixed fleet, and cheaper")
		}
	}
}

// One worker serves about 0.3 of these requests a second. It is sent five times as many, and refused ones come back twice.
func TestASwampedFleetGrowsBeforeAnyReplyEnds(t *testing.T) {
	t.Parallel()
	requests := generate(t, "no-reuse", 1200, 1.5)
	for routers := 1; routers <= 2; routers++ {
		config := slowFleet(1)
		config.Autoscale, config.Routers, config.Shed, config.StrictTTFT, config.Clients.Retries = "stoker", routers, true, true, 2
		config.Startup = 5 * time.Minute
		run := mustRun(t, config, requests)
		if most := largest(run); run.Refused < 100 || run.Sizes[1].Seconds > 120 || most < 5 || most > 10 {
			t.Errorf("with %d routers, %d were refused, and the sizes were %v", routers, run.Refused, run.Sizes)
		}
	}
}

func TestEachRoleIsScaledByItself(t *testing.T) {
	t.Parallel()
	config := slowFleet(2)
	config.Autoscale, config.PrefillWorkers, config.Disaggregate = "stoker", 1, route.SplitAlways
	s, err := newSimulation(config, generate(t, "no-reuse", 600, 1))
	if err != nil {
		t.Fatal(err)
	}
	for !s.done() && s.advance() {
	}
	roles := map[string]int{}
	for _, w := range s.workers {
		roles[w.pairing.Role.String()]++
	}
	if run := s.summary(); roles["prefill"] < 3 || roles["decode"] > 2 || run.Errors > 0 {
		t.Errorf("prompts are the work, but the roles are %v, with %d errors", roles, run.Errors)
	}
}

func TestAnAutoscalerKeepsToItsBehavior(t *testing.T) {
	for name, c := range map[string]struct {
		behavior    behavior
		size, asked int
		want        []int // At 0, 15, 30, 60, 180 and 300 s.
	}{
		"the chart's, up":   {chartBehavior, 2, 30, []int{6, 12, 24, 30, 30, 30}},
		"the chart's, down": {chartBehavior, 9, 2, []int{9, 9, 2, 2, 2, 2}},
		"tokens, up":        {tokensBehavior, 2, 30, []int{3, 3, 3, 3, 4, 4}},
		"tokens, down":      {tokensBehavior, 9, 2, []int{9, 9, 9, 9, 9, 8}},
		"latency, up":       {latencyBehavior, 2, 30, []int{2, 2, 6, 6, 24, 30}},
		"latency, down":     {latencyBehavior, 9, 2, []int{9, 9, 9, 9, 8, 7}},
	} {
		var got []int
		polls, size := []poll{{0, c.size, c.size}}, c.size
		for at := time.Duration(0); at <= 5*time.Minute; at += hpaPeriod {
			polls = append(polls, poll{at, c.asked, size})
			size += c.behavior.up.limit(polls, 1) + c.behavior.down.limit(polls, -1)
			if slices.Contains([]float64{0, 15, 30, 60, 180, 300}, at.Seconds()) {
				got = append(got, size)
			}
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}
