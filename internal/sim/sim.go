// Package sim replays a trace in virtual time through the product's router,
// dispatcher and health rules, against modelled engines.
//
// It stands in for the proxy (request.go) and the fleet (view.go), and decides
// nothing itself. The router is told neither a reply's length before its end nor
// the engine's count of cached tokens, which a live stream seldom carries.
package sim

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/sim/model"
	"github.com/stoker-llm/stoker/internal/sim/report"
	"github.com/stoker-llm/stoker/internal/sim/workload"
	"github.com/stoker-llm/stoker/internal/store/pool"
)

const (
	// maxWorkers bounds a fleet, and maxBlocks its caches, which take about 100
	// bytes a block in the engines and the index.
	maxWorkers = 4096
	maxBlocks  = 1 << 26

	// DefaultEventLag, DefaultPredictedTTL and DefaultStartup are the defaults of the command's flags.
	DefaultStartup      = 2 * time.Minute
	DefaultEventLag     = 5 * time.Millisecond
	DefaultPredictedTTL = 5 * time.Second

	// DefaultMaxWorkers limits a fleet that scales, unless four times its first size is more.
	DefaultMaxWorkers = 64

	modelName = "model"
)

// A Config describes a fleet and its router.
type Config struct {
	Policy string
	// Weights are as in route.Config.
	Weights *route.Weights
	Workers int
	// CacheTokens and Speeds are dealt to the workers in turn. Either may be
	// empty, for the engine's default.
	CacheTokens []int
	Speeds      []float64
	BlockSize   int
	Profile     model.Profile
	// Hybrid gives the model linear layers, so that a prompt can be resumed only where their state was kept.
	Hybrid bool
	// Engines, if there are any, are dealt to the workers in place of Profile, which is then a typical one's. CacheTokens wins over their own.
	Engines []Engine
	// HostTokens, Eviction and HostSpeed describe each worker's host tier, as in model.Config.
	HostTokens int
	Eviction   pool.Eviction
	HostSpeed  float64
	// DiskTokens and DiskSpeed describe a disk tier below it.
	DiskTokens int
	DiskSpeed  float64
	// LinkSpeed, unless 0, has the host tiers fetch from each other, as in model.Network.
	LinkSpeed float64
	// PrefillWorkers of the Workers have the role prefill, and the rest decode. With 0 all have the role both, or none if
	// Disaggregate is empty or never. That and SplitTokens are as in route.Config, and AtOnce as in gauge.Build.
	PrefillWorkers, SplitTokens int
	Disaggregate                string
	AtOnce                      bool
	// TransferSpeed is the tokens a second that a machine sends to decoders, or takes from prefillers. It has a default.
	TransferSpeed float64
	// EventLag is how long cache events take to reach the router.
	EventLag, PredictedTTL time.Duration
	// NoEvents makes the engines publish nothing, and NoStream makes each reply
	// reach the router in one piece. TTFT is then still the engine's.
	NoEvents, NoStream bool
	// Routers is how many routers share the requests at random; 0 means 1. Their
	// messages to each other take RouterLag, and now and then up to RouterJitter more. With NoSharing they send none.
	Routers                 int
	RouterLag, RouterJitter time.Duration
	NoSharing               bool
	Seed                    uint64
	Objective               report.Objective
	// Shed has the routers keep to the Objective and refuse overload, as live ones do. The others are as in route.Objective.
	Shed, StrictTTFT, StrictITL bool
	// MaxHold and MaxQueue are as in route.Config.
	MaxHold  time.Duration
	MaxQueue int
	// Rules are the routers', and Classify, unless it is nil, gives the class and the priority of each request of the trace.
	Rules    route.Rules
	Classify func(*workload.Request) (class string, priority int)
	// Adapters is how many the workers all have. Prompts that begin alike use the same one.
	Adapters int
	// History is as for misses.New. With 0 the run has no miss account.
	History int

	// ClosedLoop holds each turn of a conversation until the reply to the turn before has ended.
	ClosedLoop bool
	Clients    Clients
	// Startup is how long a worker that joins takes to become ready.
	Startup time.Duration
	// Roll replaces the workers one at a time, from a quarter of the way through the trace.
	Roll bool
	// Autoscale, unless it is empty, is the one of AutoscaleRules that sizes the fleet from Workers on, up to MaxWorkers. That has a default.
	Autoscale  string
	MaxWorkers int
	// Script lists what else befalls the fleet.
	Script []Event
	// IdleTimeout is the routers' --stream-idle-timeout, or 0 for its default.
	IdleTimeout time.Duration
}

// Run replays the trace. One Config gives one result.
func Run(ctx context.Context, config Config, requests workload.Trace) (report.Run, error) {
	return replay(ctx, config, requests, 0)
}

// Reaches reports whether a run has this goodput. It stops once that is out of reach, as an overload is slow to simulate.
func Reaches(ctx context.Context, config Config, requests workload.Trace, goodput float64) (bool, error) {
	run, err := replay(ctx, config, requests, goodput)
	return run.Goodput >= goodput, err
}

// replay returns an empty run if its goodput is sure to be under the least.
func replay(ctx context.Context, config Config, requests workload.Trace, least float64) (report.Run, error) {
	s, err := newSimulation(config, requests)
	if err != nil {
		return report.Run{}, err
	}
	for steps := 0; !s.done(); steps++ {
		if steps%4096 == 0 && ctx.Err() != nil {
			return report.Run{}, ctx.Err()
		}
		if steps%4096 == 0 && least > 0 && float64(s.missed()) > (1-least)*float64(len(requests))+1 {
			return report.Run{}, nil
		}
		if !s.advance() {
			return report.Run{}, fmt.Errorf("%d requests never ended, which is a fault in Stoker", len(requests)-s.ended)
		}
	}
	return s.summary(), nil
}

// WouldRefuse returns how many requests live routers would have refused in a run
// that had no Shed. It replays the trace, unless the run was plainly no overload.
func WouldRefuse(ctx context.Context, config Config, requests workload.Trace, run *report.Run) (int, error) {
	// No overload is sure on the evidence of fewer requests than this.
	const fewest = 9
	backlog := route.SureBacklog
	if config.StrictTTFT {
		backlog = config.Objective.TTFT
	}
	if run.Delayed(backlog/2) < fewest && (!config.StrictTTFT && !config.StrictITL || run.ITL.P99 <= config.Objective.ITL.Seconds()*1000) {
		return 0, nil
	}
	config.Shed, config.History = true, 0
	live, err := Run(ctx, config, requests)
	return live.Refused, err
}

// Check reports what is wrong with the settings, if anything.
func (c Config) Check() error {
	switch {
	case c.Workers < 1 || c.Workers > maxWorkers:
		return fmt.Errorf("a fleet has 1 to %d workers, not %d", maxWorkers, c.Workers)
	case c.PrefillWorkers < 0 || c.PrefillWorkers >= c.Workers:
		return fmt.Errorf("a fleet of %d has 0 to %d prefill workers, not %d", c.Workers, c.Workers-1, c.PrefillWorkers)
	case c.AtOnce && c.PrefillWorkers == 0:
		return errors.New("SGLang's flow needs prefill workers, since no worker can have both roles")
	case c.Autoscale != "" && !slices.Contains(AutoscaleRules(), c.Autoscale):
		return fmt.Errorf("unknown rule for scaling %q: choose from %s", c.Autoscale, strings.Join(AutoscaleRules(), ", "))
	case c.MaxWorkers != 0 && (c.MaxWorkers < c.Workers || c.MaxWorkers > maxWorkers):
		return fmt.Errorf("the most workers is from the first size of %d to %d, not %d", c.Workers, maxWorkers, c.MaxWorkers)
	case c.BlockSize < 1:
		return fmt.Errorf("block size %d is not positive", c.BlockSize)
	case c.EventLag < 0 || c.EventLag > time.Hour:
		return fmt.Errorf("the event lag is from 0 to 1h, not %v", c.EventLag)
	case c.Startup < 0 || c.Startup > 24*time.Hour:
		return fmt.Errorf("a worker's start-up time is from 0 to 24h, not %v", c.Startup)
	case slices.ContainsFunc(c.Script, func(e Event) bool { return e.Worker < 0 || e.Action >= actions }):
		return errors.New("an event of the script has a negative worker or an unknown action")
	case c.Routers < 0 || c.Routers > maxRouters:
		return fmt.Errorf("a fleet has 1 to %d routers, not %d", maxRouters, c.Routers)
	case c.RouterLag < 0 || c.RouterLag > time.Hour:
		return fmt.Errorf("the router lag is from 0 to 1h, not %v", c.RouterLag)
	case c.Routers > 1 && c.FleetTokens()/c.BlockSize > maxBlocks/c.Routers:
		return fmt.Errorf("%d routers can be simulated with at most %d blocks of cache in all", c.Routers, maxBlocks/c.Routers)
	case c.FleetTokens()/c.BlockSize > maxBlocks:
		return fmt.Errorf("the fleet's caches have %d blocks in all, and at most %d can be simulated", c.FleetTokens()/c.BlockSize, maxBlocks)
	}
	for _, speed := range c.Speeds {
		if !(speed >= 1e-3 && speed <= 1e3) {
			return fmt.Errorf("a worker's speed is from 0.001 to 1000, not %v", speed)
		}
	}
	_, err := c.newRouter()
	return err
}

func (c Config) newRouter() (*route.Router, error) {
	config := route.Config{Policy: c.Policy, Weights: c.Weights, Seed: c.Seed, PredictedTTL: c.PredictedTTL, MaxIndexBlocks: maxBlocks, MaxHold: c.MaxHold, MaxQueue: c.MaxQueue}
	config.Disaggregate, config.SplitTokens, config.SplitObjective = c.Disaggregate, c.SplitTokens, route.Objective{TTFT: c.Objective.TTFT, ITL: c.Objective.ITL}
	if c.Shed {
		config.Objective = route.Objective{TTFT: c.Objective.TTFT, ITL: c.Objective.ITL, StrictTTFT: c.StrictTTFT, StrictITL: c.StrictITL}
	}
	return route.New(config)
}

func (c Config) maxWorkers() int {
	return cmp.Or(c.MaxWorkers, min(max(DefaultMaxWorkers, 4*c.Workers), maxWorkers))
}

func (c Config) idleTimeout() time.Duration {
	return cmp.Or(c.IdleTimeout, dispatch.DefaultIdleTimeout)
}

func (c Config) transferSpeed() float64 { return cmp.Or(c.TransferSpeed, model.DefaultLinkSpeed) }

// FleetTokens returns the size of all the caches together.
func (c Config) FleetTokens() (tokens int) {
	for i := range c.Workers {
		tokens += c.engine(i).CacheTokens + max(c.HostTokens, c.DiskTokens)
	}
	return tokens
}

func dealt[T any](values []T, i int, otherwise T) T {
	if len(values) == 0 {
		return otherwise
	}
	return values[i%len(values)]
}
