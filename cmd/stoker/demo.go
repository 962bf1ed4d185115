package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"time"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/lexicon"
	"github.com/stoker-llm/stoker/internal/loadgen"
	"github.com/stoker-llm/stoker/internal/mock"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/proxy"
	"github.com/stoker-llm/stoker/internal/report"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/trace"
)

const (
	demoEngines = 8
	// demoSpeedup is how much faster than real time the engines run.
	demoSpeedup = 12
)

var demoWorkload = trace.Params{Requests: 1000, Rate: 14, Seed: 1}

type demoCommand struct {
	Addresses `embed:""`
	Exit      bool `help:"Stop after the comparison."`
	JSON      bool `help:"Print JSON in place of the table."`
}

func (c *demoCommand) Run(ctx context.Context) error {
	requests, err := trace.Generate("chat", demoWorkload)
	if err != nil {
		return err
	}
	// The fleet that stays is started first, so that a port in use is reported at once.
	addresses := c.Addresses
	if c.Exit {
		addresses = freePorts
	}
	stays, err := startDemo(ctx, route.Policies()[0], addresses)
	if err != nil {
		return err
	}
	defer stays.close()
	baseline, err := startDemo(ctx, "round-robin", freePorts)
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
		Notes: []string{fmt.Sprintf("The engines ran %d times faster than real time; times are scaled back.", demoSpeedup)},
	}); err != nil || c.Exit {
		return err
	}

	invitation := os.Stdout
	if c.JSON {
		invitation = os.Stderr
	}
	fmt.Fprintf(invitation, `
The router is still serving; Ctrl-C stops it. Try:

  curl -i %s/v1/chat/completions -H 'Content-Type: application/json' -d '{"model":"%s","max_tokens":12,"messages":[{"role":"user","content":"Hello"}]}'
  curl %s/workers
`, stays.router.URL, lexicon.Model, stays.router.AdminURL)
	<-ctx.Done()
	return nil
}

var freePorts = Addresses{Listen: "127.0.0.1:0", Admin: "127.0.0.1:0"}

// A demoFleet is a router and its own mock engines.
type demoFleet struct {
	policy  string
	router  *server.Server
	engines []*mock.Server
}

func startDemo(ctx context.Context, policy string, at Addresses) (_ *demoFleet, err error) {
	d := &demoFleet{policy: policy}
	defer func() {
		if err != nil {
			d.close()
		}
	}()
	codec, err := prompt.Load(ctx, lexicon.Model)
	if err != nil {
		return nil, err
	}
	config := server.Config{
		Listen: at.Listen, Admin: at.Admin,
		Log:   slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn})),
		Route: route.Config{Policy: policy, PredictedTTL: 5 * time.Second},
		Proxy: proxy.Config{MaxBody: 64 << 20},
	}
	for range demoEngines {
		started, err := mock.Start(mock.Config{Codec: codec, Speedup: demoSpeedup, Coalesce: 25 * time.Millisecond})
		if err != nil {
			return nil, err
		}
		d.engines = append(d.engines, started)
		spec, err := engine.ParseSpec(started.URL())
		if err != nil {
			return nil, err
		}
		config.Workers = append(config.Workers, spec)
	}
	if d.router, err = server.Start(config); err != nil {
		return nil, err
	}
	deadline := time.Now().Add(10 * time.Second)
	for _, worker := range d.router.Fleet.Workers() {
		for status := worker.Status(); status.State != fleet.Ready; status = worker.Status() {
			if time.Now().After(deadline) {
				return nil, fmt.Errorf("simulated engine %s did not come up: %s", worker.ID, status.Problem)
			}
			time.Sleep(10 * time.Millisecond)
		}
	}
	return d, nil
}

func (d *demoFleet) replay(ctx context.Context, requests trace.Trace) (report.Run, error) {
	fmt.Fprintf(os.Stderr, "Sending %d requests under %s...\n", len(requests), d.policy)
	result, err := loadgen.Run(ctx, loadgen.Config{URL: d.router.URL, EngineSpeedup: demoSpeedup, Seed: 1}, requests)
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
