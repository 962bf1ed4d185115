package main

import (
	"fmt"
	"strings"
	"time"

	"github.com/alecthomas/kong"
	"github.com/dustin/go-humanize"

	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/store/wire"
)

// flagVariables gives the flags' tags the product's defaults, as a person would type them.
func flagVariables() kong.Vars {
	d := server.DefaultConfig()
	duration := func(d time.Duration) string { return strings.Replace(d.String(), "m0s", "m", 1) }
	size := func(bytes int64) string {
		return strings.NewReplacer(".0 ", "", " ", "").Replace(humanize.IBytes(uint64(bytes)))
	}
	return kong.Vars{
		"policies": strings.Join(route.Policies(), ", "),

		"listen":              d.Listen,
		"admin":               d.Admin,
		"policy":              d.Route.Policy,
		"disaggregate":        d.Route.Disaggregate,
		"predicted_ttl":       duration(d.Route.PredictedTTL),
		"max_hold":            duration(d.Route.MaxHold),
		"slo_ttft":            duration(d.Route.Objective.TTFT),
		"slo_itl":             duration(d.Route.Objective.ITL),
		"prompt_cache":        size(int64(d.Fleet.PromptCacheBytes)),
		"max_retries":         fmt.Sprint(d.Recovery.MaxRetries),
		"retry_budget":        fmt.Sprint(d.Recovery.RetryBudget),
		"max_migrations":      fmt.Sprint(d.Recovery.MaxMigrations),
		"hold_tool_calls":     duration(d.Proxy.HoldToolCalls),
		"max_body":            size(d.Proxy.MaxBody),
		"max_body_memory":     size(d.Proxy.MaxBodyMemory),
		"stream_idle_timeout": duration(d.Proxy.StreamIdleTimeout),
		"usage_sample":        fmt.Sprint(d.Proxy.UsageSample),
		"bus_fleet":           d.Bus.Fleet,
		"drain_grace":         duration(wire.DefaultDrainGrace),
		"shutdown_delay":      duration(d.ShutdownDelay),
	}
}
