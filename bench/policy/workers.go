package main

import (
	"context"
	"fmt"
	"os"
	"runtime"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/stoker-llm/stoker/bench/internal/measure"
	"github.com/stoker-llm/stoker/internal/sim"
	"github.com/stoker-llm/stoker/internal/sim/model"
	"github.com/stoker-llm/stoker/internal/sim/workload"
	"github.com/stoker-llm/stoker/internal/store/pool"
)

const (
	// No fleet reaches 0.93 on either trace, since their longest prompts take over 2 s on an idle worker.
	sizingGoodput = 0.88
	// mostWorkers ends the search for a policy that may never get there.
	mostWorkers = 128
	sizingSeeds = 3
)

var cacheSetups = []struct {
	name       string
	hostTokens int
	linkSpeed  float64
}{{"no store", 0, 0}, {"a store each", 2 << 20, 0}, {"a shared cache", 2 << 20, model.DefaultLinkSpeed}}

// workersNeeded finds the smallest fleet with which each policy meets the default objective, as the median of the seeds.
func workersNeeded(traces map[string]workload.Trace) (rows []measure.Row, err error) {
	for _, c := range []struct {
		source  string
		speedup float64
	}{{codingAgents, 1}, {conversation, 2}} {
		requests := traces[c.source].Faster(c.speedup)
		for _, setup := range cacheSetups {
			name := fmt.Sprintf("%s x%g, %s: workers needed", c.source, c.speedup, setup.name)
			fmt.Fprintln(os.Stderr, "simulating", name)
			config := defaults()
			config.BlockSize, config.HostTokens, config.Eviction, config.LinkSpeed = 512, setup.hostTokens, pool.Learned, setup.linkSpeed
			policies := append([]string{"predictive", "round-robin"}, peers...)
			sizes := make([][sizingSeeds]float64, len(policies))
			var group errgroup.Group
			group.SetLimit(runtime.GOMAXPROCS(0))
			for i, policy := range policies {
				for seed := range sizingSeeds {
					config := config
					config.Policy, config.Seed = policy, uint64(seed+1)
					group.Go(func() error {
						size, err := fewestWorkers(config, requests)
						sizes[i][seed] = float64(size)
						return err
					})
				}
			}
			if err := group.Wait(); err != nil {
				return nil, err
			}
			if slices.Max(sizes[0][:]) > mostWorkers {
				return nil, fmt.Errorf("%s: %d are too few", name, mostWorkers)
			}
			for i := 1; i < len(policies); i++ {
				row := measure.Cost(name+" v "+policies[i], "simulated workers", sizes[0][:], sizes[i][:], 1)
				if row.Peer > mostWorkers {
					row.Name += ", which needs at least so many"
				}
				rows = append(rows, row)
			}
		}
	}
	return rows, nil
}

// fewestWorkers is sim.FewestWorkers without the cost of playing each overload to its end. If no fleet is enough, it returns one more than mostWorkers.
func fewestWorkers(config sim.Config, requests workload.Trace) (int, error) {
	few, enough := 0, mostWorkers+1
	for config.Workers = 8; enough-few > 1; {
		reaches, err := sim.Reaches(context.Background(), config, requests, sizingGoodput)
		if err != nil {
			return 0, err
		}
		if reaches {
			enough = config.Workers
		} else {
			few = config.Workers
		}
		config.Workers = (few + enough) / 2
		if enough > mostWorkers {
			config.Workers = min(2*few, mostWorkers)
		}
	}
	return enough, nil
}
