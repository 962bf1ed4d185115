package main

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"time"

	"github.com/alecthomas/kong"

	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/server"
)

type overloadFlags struct {
	TTFT          time.Duration `name:"slo-ttft" default:"${slo_ttft}" help:"Objective for the time to first token. In a lasting overload, requests that would miss it get 429; 0 means that none do. If you set it, that begins within seconds, and otherwise after 20 s at the earliest."`
	ITL           time.Duration `name:"slo-itl" default:"${slo_itl}" help:"Objective for a reply's mean time between tokens. Requests wait at the router sooner than slow a worker beyond it; 0 means no limit. Unless you set it or --slo-ttft, that holds only in overload."`
	MaxQueue      int           `placeholder:"N" help:"Most requests that may wait at the router; more get 429. The default is 256 for each rank of each worker, and at least 4096."`
	MaxHold       time.Duration `default:"${max_hold}" help:"Longest that a conversation waits for room while caches thrash, so that the others keep theirs; 0 means never."`
	ShutdownGrace time.Duration `default:"30s" help:"How long running and queued requests may take to finish after SIGTERM."`
	ShutdownDelay time.Duration `default:"${shutdown_delay}" help:"How long after SIGTERM new requests are still served, while load balancers notice that /health fails. At most half of --shutdown-grace counts."`

	chosen chosenObjective
}

// chosenObjective says which of --slo-ttft and --slo-itl the operator has set, even if to its default.
type chosenObjective struct{ ttft, itl bool }

// AfterApply is kong's hook for when every flag has its value.
func (c *cli) AfterApply(command *kong.Context) error { //nolint:unparam // Kong asks for an error.
	chosen := func(name string) bool {
		return c.configured["--"+name] != "" || slices.ContainsFunc(command.Flags(), func(f *kong.Flag) bool { return f.Name == name && given(command, f) })
	}
	c.Serve.Overload.chosen = chosenObjective{ttft: chosen("slo-ttft"), itl: chosen("slo-itl")}
	c.Sim.given, c.Mock.given = chosen, chosen
	return nil
}

func (c *overloadFlags) apply(_ context.Context, config *server.Config) error {
	switch {
	case c.TTFT < 0 || c.ITL < 0:
		return errors.New("--slo-ttft and --slo-itl must not be negative")
	case c.MaxQueue < 0:
		return errors.New("--max-queue must not be negative")
	case c.MaxHold < 0:
		return errors.New("--max-hold must not be negative")
	case c.ShutdownGrace < 0:
		return errors.New("--shutdown-grace must not be negative")
	case c.ShutdownDelay < 0:
		return errors.New("--shutdown-delay must not be negative")
	}
	config.Route.MaxQueue, config.ShutdownDelay = c.MaxQueue, min(c.ShutdownDelay, c.ShutdownGrace/2)
	config.Route.MaxHold = c.MaxHold
	config.Route.Objective = route.Objective{TTFT: c.TTFT, ITL: c.ITL, StrictTTFT: c.chosen.ttft, StrictITL: c.chosen.itl}
	return nil
}

// drainWithin gives drain the grace to see requests to their end.
func drainWithin(grace time.Duration, drain func(context.Context) (finished bool), log *slog.Logger) {
	log.Info("draining", "grace", grace)
	ctx, cancel := context.WithTimeout(context.Background(), grace)
	defer cancel()
	if !drain(ctx) {
		log.Warn("requests were still running at the end of --shutdown-grace")
	}
}
