package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/access"
	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/prompt/builtin"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/sim/loadgen"
	"github.com/stoker-llm/stoker/internal/sim/mock"
	"github.com/stoker-llm/stoker/internal/sim/report"
	"github.com/stoker-llm/stoker/internal/sim/workload"
)

const (
	demoEngines     = 4
	demoTokensPerID = 256
	// Each engine's caches hold all of the comparison, but fill within a minute of the traffic after it.
	demoCacheTokens, demoHostTokens = 112 << 10, 144 << 10
)

// demoWorkload is 24 conversations, each about its own document, whose six
// turns come a little over a second apart. It is short and sparse enough to
// run in real time on a small machine.
func demoWorkload() (requests workload.Trace) {
	random := rand.New(rand.NewPCG(1, 1))
	within := func(d time.Duration) time.Duration { return time.Duration(random.Int64N(int64(d))) }
	for range 24 {
		ids, arrival := []uint64{0}, within(3*time.Second) // All share a system prompt.
		for turn, more := 0, 8+random.IntN(16); turn < 6; turn, more = turn+1, 1 {
			for range more {
				ids = append(ids, random.Uint64())
			}
			requests = append(requests, workload.Request{
				Arrival: arrival, InputTokens: len(ids) * demoTokensPerID, OutputTokens: 16 + random.IntN(32), IDs: ids, TokensPerID: demoTokensPerID,
			})
			arrival += time.Second + within(400*time.Millisecond)
		}
	}
	slices.SortFunc(requests, func(a, b workload.Request) int { return cmp.Compare(a.Arrival, b.Arrival) })
	return requests
}

type demoCommand struct {
	Addresses `embed:""`
	Exit      bool       `help:"Stop after the comparison, in place of serving the dashboard with traffic."`
	JSON      bool       `help:"Print JSON in place of the table."`
	Access    adminFlags `embed:""`
}

func (c *demoCommand) Run(ctx context.Context) error {
	requests := demoWorkload()
	security := server.Security{Files: new(access.Files)}
	var err error
	security.AdminAccess, err = c.Access.load(security.Files)
	if err != nil {
		return err
	}
	// The fleet that stays is started first, so that a port in use is reported at once.
	addresses := c.Addresses
	if c.Exit {
		addresses = freePorts
	}
	stays, err := startDemo(ctx, route.Policies()[0], addresses, security)
	if err != nil {
		return err
	}
	defer stays.close()
	baseline, err := startDemo(ctx, "round-robin", freePorts, server.Security{})
	if err != nil {
		return err
	}
	first, err := baseline.replay(ctx, requests)
	baseline.close()
	if err != nil {
		return err
	}
	second, err := stays.replay(ctx, requests)
	if err != nil {
		return err
	}
	if err := (&report.Flags{JSON: c.JSON}).Write(os.Stdout, &report.Report{
		Title: fmt.Sprintf("Multi-turn chat through the real router, to %d simulated engines", demoEngines),
		Runs:  []report.Run{first, second},
	}); err != nil || c.Exit {
		return err
	}

	invitation := os.Stdout
	if c.JSON {
		invitation = os.Stderr
	}
	fmt.Fprintf(invitation, `
The dashboard is at %s/

Simulated clients keep the router busy. One of them has a timestamp in its system prompt,
which the dashboard will soon point out. Ctrl-C stops it all. Or send a request of your own:

  curl -i %s/v1/chat/completions -H 'Content-Type: application/json' -d '{"model":"%s","max_tokens":12,"messages":[{"role":"user","content":"Hello"}]}'
`, stays.router.AdminURL, stays.router.URL, builtin.Model)
	return stays.keepBusy(ctx)
}

var freePorts = Addresses{Listen: "127.0.0.1:0", Admin: "127.0.0.1:0"}

// A demoFleet is a router and its own mock engines.
type demoFleet struct {
	policy  string
	router  *server.Server
	engines []*mock.Server
}

func startDemo(ctx context.Context, policy string, at Addresses, security server.Security) (_ *demoFleet, err error) {
	d := &demoFleet{policy: policy}
	defer func() {
		if err != nil {
			d.close()
		}
	}()
	codec, err := prompt.Load(ctx, builtin.Model)
	if err != nil {
		return nil, err
	}
	config := server.DefaultConfig()
	config.Listen, config.Admin, config.Security, config.Route.Policy = at.Listen, at.Admin, security, policy
	config.Log = slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn}))
	for i := range demoEngines {
		started, err := mock.Start(mock.Config{Codec: codec, CacheTokens: demoCacheTokens, HostTokens: demoHostTokens, ReplayBatches: 500})
		if err != nil {
			return nil, err
		}
		d.engines = append(d.engines, started)
		spec, err := engine.ParseSpec(fmt.Sprintf("%s,id=simulated-%d", started.URL(), i+1))
		if err != nil {
			return nil, err
		}
		config.Workers = append(config.Workers, spec)
	}
	d.router, err = server.Start(config)
	if err != nil {
		return nil, err
	}
	deadline := time.Now().Add(10 * time.Second)
	for _, worker := range d.router.Fleet.Workers() {
		for status := worker.Status(); status.State != health.Ready; status = worker.Status() {
			if time.Now().After(deadline) {
				return nil, fmt.Errorf("simulated engine %s did not come up: %s", worker.ID, status.Problem)
			}
			time.Sleep(10 * time.Millisecond)
		}
	}
	return d, nil
}

func (d *demoFleet) replay(ctx context.Context, requests workload.Trace) (report.Run, error) {
	fmt.Fprintf(os.Stderr, "Sending %d requests under %s...\n", len(requests), d.policy)
	result, err := loadgen.Run(ctx, loadgen.Config{URL: d.router.URL, Seed: 1}, requests)
	if ctx.Err() != nil {
		return report.Run{}, errors.New("interrupted")
	}
	if err != nil {
		return report.Run{}, err
	}
	run := report.Summarize(d.policy, result.Samples, report.DefaultObjective)
	run.Simulated = true
	return run, nil
}

func (d *demoFleet) close() {
	if d.router != nil {
		d.router.Close()
	}
	for _, started := range d.engines {
		started.Close()
	}
}
