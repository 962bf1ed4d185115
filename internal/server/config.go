package server

import (
	"log/slog"
	"time"

	"github.com/stoker-llm/stoker/internal/bus"
	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/fleet/discovery"
	"github.com/stoker-llm/stoker/internal/fleet/kube"
	"github.com/stoker-llm/stoker/internal/observe/scale/live"
	"github.com/stoker-llm/stoker/internal/proxy"
	"github.com/stoker-llm/stoker/internal/proxy/picker"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/sim/workload"
)

// Config describes a router. Begin with DefaultConfig: in most fields, zero switches something off.
type Config struct {
	Listen, Admin string
	Workers       []engine.Spec
	Discovery     discovery.Config
	Kube          kube.Config
	Route         route.Config
	Fleet         fleet.Config
	Recovery      dispatch.Limits
	Proxy         proxy.Config
	Bus           bus.Config
	// Picker is off while its Address is empty.
	Picker picker.Config
	Scale  live.Config
	// WakeTimeout is the longest that a request is held for a model that has no worker.
	WakeTimeout time.Duration
	// RulesFile, if set, is followed with Files.
	RulesFile string
	// EngineKey is the API key of the engines that agents register and of those in pods, or empty.
	EngineKey string
	Security
	Drain
	// Recorder, if not nil, gets every generation that was served.
	Recorder *workload.Recorder
	// Observer, if not nil, gets the report of every request.
	Observer func(*dispatch.Report)
	Log      *slog.Logger
	// Closers run, last first, when the server has closed or has failed to start.
	Closers []func()
}

// DefaultConfig returns the router that `stoker serve` runs when it is given no
// flags. The flags take their defaults from here.
func DefaultConfig() Config {
	return Config{
		Listen: "127.0.0.1:8080", Admin: "127.0.0.1:8081",
		Route: route.Config{
			Policy: route.Policies()[0], PredictedTTL: 5 * time.Second, MaxHold: route.DefaultMaxHold,
			Objective: route.DefaultObjective, Disaggregate: route.SplitAuto,
		},
		Fleet:    fleet.Config{PromptCacheBytes: 64 << 20},
		Recovery: dispatch.DefaultLimits,
		Proxy:    proxy.Config{MaxBody: 64 << 20, MaxBodyMemory: 2 << 30, StreamIdleTimeout: dispatch.DefaultIdleTimeout, HoldToolCalls: time.Minute, UsageSample: 16},
		Bus:      bus.Config{Fleet: bus.DefaultFleet},
		Drain:    Drain{ShutdownDelay: 3 * time.Second},
		Log:      slog.Default(),
	}
}

// OnFreePorts returns the configuration with both ports on loopback, at numbers that the system chooses.
func (c Config) OnFreePorts() Config {
	c.Listen, c.Admin = "127.0.0.1:0", "127.0.0.1:0"
	return c
}
