package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"golang.org/x/sync/errgroup"

	"github.com/stoker-llm/stoker/internal/observe/misses"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/sim"
	"github.com/stoker-llm/stoker/internal/sim/report"
	"github.com/stoker-llm/stoker/internal/sim/workload"
)

type simCommand struct {
	Load   workload.Flags `embed:""`
	Output report.Flags   `embed:""`
	Host   hostFlags      `embed:""`
	Split  splitFlags     `embed:""`

	Policy       []string      `default:"predictive" help:"Policies to compare, or all: ${policies}."`
	Workers      int           `default:"8" help:"Number of workers."`
	CacheTokens  []tokenCount  `default:"1Mi" help:"Size of each worker's KV cache, such as 500k. A list is dealt to the workers in turn."`
	WorkerSpeed  []float64     `default:"1" help:"How many times faster than the profile each worker is. A list is dealt to the workers in turn."`
	BlockSize    int           `default:"64" help:"Tokens in a KV block."`
	Profile      string        `default:"reference" placeholder:"NAME_OR_FILE" help:"Engine timing: reference, dynamo-mocker, or a file from a router's GET /profile. The workers and sizes in a file, or else in a recording, replace the defaults of other flags."`
	Events       bool          `default:"true" negatable:"" help:"Engines publish KV events."`
	EventLag     time.Duration `default:"5ms" help:"Time for an event to reach the router."`
	Stream       bool          `default:"true" negatable:"" help:"Replies are streamed, so the router sees each first token."`
	PredictedTTL time.Duration `name:"predicted-ttl" default:"${predicted_ttl}" help:"How long after its prefill a routing decision stands in for events; 0 switches prediction off."`
	Routers      int           `default:"1" help:"Number of routers. Each request goes to one at random."`
	RouterLag    time.Duration `default:"1ms" help:"Time for one router's message to reach the others."`
	Sharing      bool          `default:"true" negatable:"" help:"Routers tell each other of their requests, as on a bus."`
	Shed         bool          `help:"Routers refuse requests in an overload, as live ones do. Without it, a note says how many they would have refused."`
	MaxHold      time.Duration `default:"${max_hold}" help:"Longest that a conversation waits for room while caches thrash, so that the others keep theirs; 0 means never."`
	ClosedLoop   bool          `help:"Send no turn of a conversation before the reply to its last turn has ended. Later turns slip with it."`
	Startup      time.Duration `default:"120s" help:"How long a new worker takes to become ready. It starts empty."`
	Roll         bool          `help:"Replace the workers one at a time, from a quarter of the way through the trace. Each new one is ready before an old one drains."`
	Autoscale    []string      `placeholder:"RULE" help:"Rules to compare that size the fleet as it runs, from --workers on, or all: stoker, llm-d-tokens, llm-d-latency or dynamo."`
	MaxWorkers   int           `placeholder:"N" help:"Most workers that --autoscale may have. The default is 64, or four times --workers."`
	ExactMisses  bool          `help:"Keep every block in the miss account's history, in place of a router's sample."`
	Find         string        `enum:",rate,workers" default:"" placeholder:"rate|workers" help:"Search for the highest arrival rate, or the fewest workers, that reaches --goodput. With --prefill-workers, it finds the workers of each role."`
	Goodput      float64       `default:"0.9" help:"Share of requests that --find must keep inside the objective."`

	given chosenFlags
}

// A tokenCount is a number of tokens, which may have a unit: 500k, 1Mi.
type tokenCount int

func (n *tokenCount) UnmarshalText(text []byte) error {
	tokens, err := humanize.ParseBytes(string(text))
	if err != nil || tokens < 1 || tokens > 1<<40 {
		return fmt.Errorf("%q is not a number of tokens from 1 to 1Ti, such as 1048576 or 500k", text)
	}
	*n = tokenCount(tokens)
	return nil
}

func (c *simCommand) Run(ctx context.Context) error {
	if err := c.Output.Check(c.Load.Trace); err != nil {
		return err
	}
	fleet, err := openHardware(c.Profile)
	if err != nil {
		return err
	}
	if err := c.Output.Spare("the profile", c.Profile); err != nil {
		return err
	}
	source, err := c.Load.Load(fleet.file.Model)
	if err != nil {
		return err
	}
	requests, notes := source.Requests, slices.Concat(source.Notes, c.adopt(&fleet, &source))
	configs, err := c.configs(&fleet)
	if err != nil {
		return err
	}
	if len(fleet.file.Workers) > 0 || source.BlockSize > 0 {
		notes = append(notes, fmt.Sprintf("The fleet of %d has blocks of %d tokens, and %s tokens of cache in all.", c.Workers, c.BlockSize, humanize.Comma(int64(configs[0].FleetTokens()))))
	}
	result := &report.Report{Runs: make([]report.Run, len(configs))}
	sizings := make([]sim.Sizing, len(configs))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(runtime.GOMAXPROCS(0))
	for i, config := range configs {
		group.Go(func() (err error) {
			switch c.Find {
			case "rate":
				sizings[i], err = sim.HighestRate(ctx, config, requests, c.Goodput)
			case "workers":
				sizings[i], err = sim.FewestWorkers(ctx, config, requests, c.Goodput)
			default:
				sizings[i].Run, err = sim.Run(ctx, config, requests)
			}
			if err == nil && c.Find == "" && !c.Shed {
				sizings[i].Run.WouldRefuse, err = sim.WouldRefuse(ctx, config, requests, &sizings[i].Run)
			}
			result.Runs[i] = sizings[i].Run
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	name := c.Load.Name()
	if source.Model != "" {
		name += " (" + source.Model + ")"
	}
	result.Title = fmt.Sprintf("%s at speed-up %g, %d workers, profile %s", name, c.Load.Speedup, c.Workers, fleet.typical)
	if c.Find != "" {
		result.Title = fmt.Sprintf("%s, profile %s, each policy at its answer to --find %s", name, fleet.typical, c.Find)
		c.addSizings(result, sizings)
	}
	if c.ClosedLoop || c.Roll || len(c.Autoscale) > 0 {
		c.addThroughput(result, sizings, requests)
	}
	for _, run := range result.Runs {
		if configs[0].Disaggregate != route.SplitNever || run.Split > 0 {
			result.Notes = append(result.Notes, fmt.Sprintf("%s split %s of the requests between two workers, and gave up %s handovers.",
				run.Name(), humanize.Comma(int64(run.Split)), humanize.Comma(int64(run.Unpaired))))
		}
		if run.WouldRefuse > 0 {
			result.Notes = append(result.Notes, fmt.Sprintf("This load is an overload for %s: a live router would have refused %s of the requests with 429. --shed shows that run.",
				run.Name(), humanize.Comma(int64(run.WouldRefuse))))
		}
	}
	result.Notes = append(result.Notes, notes...)
	failure := addFailures(result, configs[0], requests)
	return cmp.Or(c.Output.Write(os.Stdout, result), failure)
}

// addFailures says why requests failed, unless the table and the other notes do. It returns an error if none succeeded in any run.
func addFailures(result *report.Report, config sim.Config, requests workload.Trace) error {
	var tooLong, cause string
	failed := 0
	for _, run := range result.Runs {
		if run.TooLong > 0 && tooLong == "" {
			longest := slices.MaxFunc(requests, func(a, b workload.Request) int {
				return a.InputTokens + a.OutputTokens - b.InputTokens - b.OutputTokens
			})
			tooLong = fmt.Sprintf("%s of the requests are too long for the workers, which take at most %s tokens of prompt and reply. The longest has %s. Raise --cache-tokens, or a profile's max_context",
				humanize.Comma(int64(run.TooLong)), humanize.Comma(int64(config.MaxContext())), humanize.Comma(int64(longest.InputTokens+longest.OutputTokens)))
		}
		if run.Errors < run.Requests {
			continue
		}
		switch failed++; {
		case run.TooLong > 0:
			cause = tooLong
		case run.Refused > 0:
			cause = "the router refused them as an overload"
		default:
			cause = "the router gave up on their workers, which were too slow to answer within its timeouts"
		}
		if len(result.Runs) > 1 && run.TooLong < run.Requests {
			result.Lead = append(result.Lead, fmt.Sprintf("Every request failed under %s: %s.", run.Name(), cause))
		}
	}
	if failed == len(result.Runs) {
		result.Lead, result.Search = []string{"Every request failed: " + cause + "."}, nil
		return errors.New("no request succeeded: " + cause)
	}
	if tooLong != "" {
		result.Notes = append(result.Notes, tooLong+".")
	}
	return nil
}

// configs returns the simulation's settings for each policy.
func (c *simCommand) configs(fleet *hardware) ([]sim.Config, error) {
	if slices.Equal(c.Policy, []string{"all"}) {
		c.Policy = route.Policies()
	}
	if len(c.Policy) == 0 {
		return nil, errors.New("--policy is empty: choose from " + strings.Join(route.Policies(), ", "))
	}
	if c.Routers < 1 {
		return nil, errors.New("--routers must be at least 1")
	}
	if err := c.Host.check(); err != nil {
		return nil, err
	}
	config := sim.Config{
		Workers: c.Workers, Speeds: c.WorkerSpeed, BlockSize: c.BlockSize, Profile: fleet.typical, Engines: fleet.ranks,
		EventLag: c.EventLag, PredictedTTL: c.PredictedTTL, NoEvents: !c.Events, NoStream: !c.Stream,
		HostTokens: int(c.Host.HostTokens), Eviction: c.Host.Eviction, HostSpeed: float64(c.Host.HostSpeed),
		DiskTokens: int(c.Host.DiskTokens), DiskSpeed: float64(c.Host.DiskSpeed), LinkSpeed: c.Host.sharedSpeed(),
		Routers: c.Routers, RouterLag: c.RouterLag, NoSharing: !c.Sharing,
		ClosedLoop: c.ClosedLoop, Startup: c.Startup, Roll: c.Roll,
		Seed: c.Load.Seed, Objective: c.Output.Objective, History: misses.Live,
		Shed: c.Shed, MaxHold: c.MaxHold, StrictTTFT: c.given("slo-ttft"), StrictITL: c.given("slo-itl"),
	}
	if err := c.Split.apply(&config, float64(c.Host.LinkSpeed)); err != nil {
		return nil, err
	}
	if c.ExactMisses {
		config.History = misses.Exact
	}
	for _, tokens := range c.CacheTokens {
		config.CacheTokens = append(config.CacheTokens, int(tokens))
	}
	rules, err := c.scalingRules()
	if err != nil {
		return nil, err
	}
	var configs []sim.Config
	for _, policy := range c.Policy {
		for _, rule := range rules {
			config.Policy, config.Autoscale, config.MaxWorkers = policy, rule, c.MaxWorkers
			if err := config.Check(); err != nil {
				return nil, err
			}
			configs = append(configs, config)
		}
	}
	return configs, nil
}

// scalingRules returns each value of sim.Config.Autoscale to run.
func (c *simCommand) scalingRules() ([]string, error) {
	switch {
	case len(c.Autoscale) == 0 && c.MaxWorkers != 0:
		return nil, errors.New("--max-workers is for --autoscale")
	case len(c.Autoscale) == 0:
		return []string{""}, nil
	case c.Find != "" || c.Roll:
		return nil, errors.New("--autoscale sizes the fleet by itself, so it goes with neither --find nor --roll")
	case slices.Equal(c.Autoscale, []string{"all"}):
		return sim.AutoscaleRules(), nil
	}
	return c.Autoscale, nil
}

// addThroughput says what each policy served and what that cost, which differ only in a closed loop, or a fleet that changes.
func (c *simCommand) addThroughput(result *report.Report, sizings []sim.Sizing, requests workload.Trace) {
	if c.ClosedLoop {
		later := slices.DeleteFunc(requests.PreviousTurns(), func(previous int) bool { return previous < 0 })
		result.Notes = append(result.Notes, fmt.Sprintf("%s of the requests continue an earlier one's prompt, and so wait for its reply.", humanize.Comma(int64(len(later)))))
	}
	for _, s := range sizings {
		run := s.Run
		note := fmt.Sprintf("%s served %s turns an hour, in %.2f worker-hours.", run.Name(), humanize.Comma(int64(run.TurnsPerHour+0.5)), run.WorkerHours)
		if len(run.Sizes) > 0 {
			byWorkers := func(a, b report.Size) int { return cmp.Compare(a.Workers, b.Workers) }
			note += fmt.Sprintf(" It had %d to %d workers.", slices.MinFunc(run.Sizes, byWorkers).Workers, slices.MaxFunc(run.Sizes, byWorkers).Workers)
		}
		if workers := cmp.Or(s.Workers, c.Workers); c.Roll && run.Replaced < workers {
			note += fmt.Sprintf(" The trace ended with only %d of %d workers replaced, so this is not the cost of a whole roll: use a longer trace or a shorter --startup.", run.Replaced, workers)
		}
		result.Notes = append(result.Notes, note)
	}
}

// addSizings puts the answer for each policy into the report.
func (c *simCommand) addSizings(result *report.Report, sizings []sim.Sizing) {
	result.Search = &report.Search{Goal: c.Goodput, Workers: c.Find == "workers"}
	goal := fmt.Sprintf("%.4g%% of requests inside the objective", 100*c.Goodput)
	for i := range sizings {
		s := &sizings[i]
		s.Speedup *= c.Load.Speedup
		load := fmt.Sprintf("%.3g requests/s (--speedup %.3g)", s.Rate, s.Speedup)
		answer, fleet := "", fmt.Sprint("--workers ", s.Workers)
		if s.PrefillWorkers > 0 {
			fleet += fmt.Sprint(" --prefill-workers ", s.PrefillWorkers)
		}
		switch {
		case !s.Found:
			answer = fmt.Sprintf("cannot keep %s, even with %s at %s", goal, fleet, load)
		case c.Find == "workers":
			answer = fmt.Sprintf("needs %s to keep %s at %s", fleet, goal, load)
		case s.AtLimit && c.ClosedLoop:
			answer = fmt.Sprintf("keeps %s at every speed-up tried, since clients that wait for their replies send only %.3g requests/s", goal, s.Rate)
		case s.AtLimit:
			answer = fmt.Sprintf("keeps %s at every rate tried, up to %s; the trace is too short to fill the fleet", goal, load)
		default:
			answer = fmt.Sprintf("keeps %s up to %s with %s", goal, load, fleet)
		}
		result.Lead = append(result.Lead, s.Policy+" "+answer+".")
		result.Search.Outcomes = append(result.Search.Outcomes, report.Outcome{Found: s.Found, AtLimit: s.AtLimit, Tried: s.Tried})
		if c.Find == "rate" {
			result.Sweep = append(result.Sweep, s.Tried...)
		}
	}
	result.Extra = map[string]any{"sizing": sizings}
}
