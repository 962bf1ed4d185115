package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"time"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"

	"github.com/stoker-llm/stoker/internal/prompt/builtin"
	"github.com/stoker-llm/stoker/internal/sim/loadgen"
	"github.com/stoker-llm/stoker/internal/sim/report"
	"github.com/stoker-llm/stoker/internal/sim/workload"
)

type benchCommand struct {
	URL           string         `name:"url" required:"" help:"Base URL of an OpenAI-compatible endpoint."`
	Model         string         `help:"Model to ask for. The default is the first that the endpoint lists."`
	APIKey        string         `name:"api-key" placeholder:"KEY" help:"Bearer token for the endpoint."`
	API           string         `name:"api" enum:"chat,completions" default:"chat" help:"Route to call: chat or completions."`
	Source        workload.Flags `embed:""`
	IgnoreEOS     bool           `name:"ignore-eos" default:"true" negatable:"" help:"Ask the engine for each reply's full length."`
	Timeout       time.Duration  `default:"30m" help:"Give up on a request after this long."`
	EngineSpeedup float64        `default:"1" help:"The --speedup of the mock engines behind the URL: send that much faster, and report in their time."`
	Label         string         `default:"live" help:"Name of the run in the report."`
	Simulated     bool           `help:"Mark the engines as simulated. The built-in mock model and --engine-speedup imply it."`
	Output        report.Flags   `embed:""`
}

func (c *benchCommand) Run(ctx context.Context) error {
	if !(c.EngineSpeedup >= 1e-3 && c.EngineSpeedup <= 1000) {
		return fmt.Errorf("--engine-speedup must be from 0.001 to 1000, not %v", c.EngineSpeedup)
	}
	if c.Timeout <= 0 {
		return fmt.Errorf("--timeout must be above 0, not %v", c.Timeout)
	}
	if err := c.Output.Check(c.Source.Trace); err != nil {
		return err
	}
	source, err := c.Source.Load(c.Model)
	if err != nil {
		return err
	}
	requests := source.Requests
	if source.ClosedLoop {
		source.Notes = append(source.Notes, "The trace's delays count from the end of a reply, but bench waits for none: it counted them from the turn before, so turns came too soon.")
	}

	bar := progressbar.NewOptions(len(requests),
		progressbar.OptionSetWriter(os.Stderr), progressbar.OptionSetVisibility(term.IsTerminal(int(os.Stderr.Fd()))),
		progressbar.OptionSetDescription("requests"), progressbar.OptionShowCount(), progressbar.OptionSetWidth(30),
		progressbar.OptionThrottle(100*time.Millisecond), progressbar.OptionSetRenderBlankState(true), progressbar.OptionClearOnFinish())
	result, err := loadgen.Run(ctx, loadgen.Config{
		URL: c.URL, Model: c.Model, APIKey: c.APIKey, Completions: c.API == "completions", AllowEOS: !c.IgnoreEOS,
		EngineSpeedup: c.EngineSpeedup, Timeout: c.Timeout,
		Progress: func(ended, failed int) {
			if failed > 0 {
				bar.Describe(fmt.Sprintf("requests (%d failed)", failed))
			}
			_ = bar.Set(ended) // A bar that cannot be drawn is no reason to stop.
		},
	}, requests)
	_ = bar.Clear()
	if err != nil {
		return err
	}

	run := report.Summarize(c.Label, result.Samples, c.Output.Objective)
	run.Simulated = c.Simulated || c.EngineSpeedup != 1 || result.Model == builtin.Model
	out := &report.Report{
		Title: fmt.Sprintf("%s at speed-up %v, against %s", c.Source.Name(), c.Source.Speedup, result.Model),
		Runs:  []report.Run{run}, Notes: append(result.Notes(), source.Notes...),
	}
	var failure error
	if run.Errors == run.Requests {
		cause := cmp.Or(append(result.Causes(), "stopped early")...)
		out.Lead, failure = []string{"Every request failed: " + cause}, fmt.Errorf("no request succeeded: %s", cause)
	}
	return cmp.Or(c.Output.Write(os.Stdout, out), failure)
}
