package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"time"

	"github.com/stoker-llm/stoker/internal/bus"
	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/fleet/discovery"
	"github.com/stoker-llm/stoker/internal/proxy"
	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/sim/workload"
)

// Addresses are the router's two ports.
type Addresses struct {
	Listen string `default:"${listen}" help:"Address of the OpenAI-compatible front door."`
	Admin  string `default:"${admin}" help:"Address of the dashboard, the metrics and the control routes."`
}

// Values of the repeatable flags hold commas, so their variables separate them with spaces.
type serveCommand struct {
	Addresses          `embed:""`
	Worker             []string `sep:"none" placeholder:"SPEC" help:"An engine's URL, with optional overrides: URL,id=NAME,role=prefill,events=tcp://HOST:PORT (repeatable). With dns+ before it, every address of its host is a worker."`
	Tokenizer          []string `sep:"none" placeholder:"[MODEL=]NAME_OR_DIR" help:"Hugging Face name or folder of a tokenizer (repeatable). The default is the one that the engine names."`
	ChatTemplateKwargs []string `sep:"none" placeholder:"[MODEL=]JSON" help:"The engines' --default-chat-template-kwargs (repeatable). It is needed only if they change more than the end of a prompt, and the engine does not show them."`
	Forward            []string `sep:"none" placeholder:"PATH" help:"A further route of the engines to let clients reach, by its exact path (repeatable)."`
	Record             string   `placeholder:"FILE" help:"Write traffic as a trace of lengths and keyed hashes, with no text."`

	WorkersFile string        `placeholder:"FILE" help:"File with one worker SPEC a line, which is watched for changes."`
	Rules       string        `placeholder:"FILE" help:"YAML file of objectives for models, classes of requests, and aliases, which is watched for changes."`
	WakeTimeout time.Duration `placeholder:"DURATION" help:"Let an idle model have no workers. A request then asks the autoscaler for one, and is held for up to this long."`

	Kube kubeFlags `embed:""`

	Bus       bus.Config `embed:""`
	BusListen string     `placeholder:"[USER:PASSWORD@]ADDR" help:"Run a NATS server here, for agents and other routers to join with --bus."`

	Policy       string        `default:"${policy}" enum:"${policies}" help:"How to choose a worker: ${enum}."`
	Disaggregate string        `default:"${disaggregate}" enum:"auto,always,never" help:"When to split a request between a prefill and a decode worker: auto (if that costs fewer seconds), always or never. Only workers with a role are paired, and SGLang's always are."`
	PredictedTTL time.Duration `name:"predicted-ttl" default:"${predicted_ttl}" help:"How long after prefill a routing decision stands in for the engine's events; 0 switches prediction off."`
	EventThreads int           `placeholder:"N" help:"Event streams that may be applied at once. The default is one for each CPU."`

	MaxIndexBlocks     int           `placeholder:"N" help:"Cap on the blocks in each model's index."`
	MaxPredictedBlocks int           `placeholder:"N" help:"Cap on the blocks in each model's predictions."`
	PromptCache        byteSize      `default:"${prompt_cache}" help:"Memory for the hashes of recent prompts, which saves tokenizing a history again."`
	StreamIdleTimeout  time.Duration `default:"${stream_idle_timeout}" help:"End a stream that has begun to give tokens and then stalls this long; 0 means never."`
	MaxRetries         int           `default:"${max_retries}" help:"Further workers to try for a request that fails with no new text; 0 switches retries off."`
	RetryBudget        float64       `default:"${retry_budget}" help:"Most retries, as a share of requests, beyond each request's first and those that end in an answer."`
	MaxMigrations      int           `default:"${max_migrations}" help:"Times that one stream may be continued on another worker; 0 switches migration off."`
	HoldToolCalls      time.Duration `default:"${hold_tool_calls}" help:"Longest that a reply's tool calls are held back, so that its stream can still move; 0 sends them as they come."`
	UsageSample        int           `default:"${usage_sample}" help:"Ask for usage on one in N streams that do not, to check the hit rate; 0 means never."`

	Picker    pickerFlags    `embed:""`
	Access    accessFlags    `embed:""`
	Overload  overloadFlags  `embed:""`
	Telemetry telemetryFlags `embed:""`
}

func (c *serveCommand) Run(ctx context.Context, log *slog.Logger) (err error) {
	config, err := c.config(ctx, log)
	if err != nil {
		return err
	}
	if c.Record != "" {
		config.Recorder, err = workload.OpenRecorder(c.Record)
		if err != nil {
			return fmt.Errorf("--record: %w", err)
		}
		defer func() { err = errors.Join(err, config.Recorder.Close()) }()
	}
	router, err := server.Start(config)
	if err != nil {
		return err
	}
	log.Info("serving", "url", router.URL, "admin", router.AdminURL, "policy", c.Policy)
	if router.Picker != nil {
		log.Info("picking endpoints", "address", router.Picker.Address, "tls", !config.Picker.Plaintext)
	}
	if len(config.Workers) == 0 && !config.Discovery.Enabled() && !config.Kube.Enabled() && !config.Bus.Enabled() {
		log.Warn("no workers yet; name them with --worker, or POST /workers on the admin port")
	}
	<-ctx.Done()
	drainWithin(c.Overload.ShutdownGrace, router.Shutdown, log)
	return nil
}

func (c *serveCommand) config(ctx context.Context, log *slog.Logger) (server.Config, error) {
	config := server.DefaultConfig()
	config.Listen, config.Admin, config.Log, config.Discovery.File = c.Listen, c.Admin, log, c.WorkersFile
	config.Route.Policy, config.Route.Seed, config.Route.PredictedTTL = c.Policy, rand.Uint64(), c.PredictedTTL
	config.Route.Disaggregate = c.Disaggregate
	config.Route.MaxIndexBlocks, config.Route.MaxPredictedBlocks = c.MaxIndexBlocks, c.MaxPredictedBlocks
	config.Fleet.EventThreads, config.Fleet.PromptCacheBytes = c.EventThreads, int(c.PromptCache)
	config.Proxy.StreamIdleTimeout, config.Proxy.HoldToolCalls, config.Proxy.UsageSample = c.StreamIdleTimeout, c.HoldToolCalls, c.UsageSample
	config.Recovery = dispatch.Limits{MaxRetries: c.MaxRetries, RetryBudget: c.RetryBudget, MaxMigrations: c.MaxMigrations}
	config.WakeTimeout, config.RulesFile = c.WakeTimeout, c.Rules
	config.Bus = c.Bus
	config.Bus.Listen = c.BusListen
	if err := config.Bus.Check(); err != nil {
		return config, err
	}
	if err := c.Kube.apply(&config); err != nil {
		return config, err
	}
	for flag, value := range map[string]int64{
		"predicted-ttl": int64(c.PredictedTTL), "wake-timeout": int64(c.WakeTimeout), "stream-idle-timeout": int64(c.StreamIdleTimeout),
		"event-threads": int64(c.EventThreads), "hold-tool-calls": int64(c.HoldToolCalls),
		"max-retries": int64(c.MaxRetries), "max-migrations": int64(c.MaxMigrations), "usage-sample": int64(c.UsageSample),
		"max-index-blocks": int64(c.MaxIndexBlocks), "max-predicted-blocks": int64(c.MaxPredictedBlocks),
	} {
		if value < 0 {
			return config, fmt.Errorf("--%s must not be negative", flag)
		}
	}
	if !(c.RetryBudget >= 0 && c.RetryBudget <= 10) {
		return config, errors.New("--retry-budget must be from 0 to 10, such as 0.2")
	}
	for _, text := range words(c.Worker) {
		entry, err := discovery.ParseEntry(text)
		if err != nil {
			return config, fmt.Errorf("--worker: %w", err)
		}
		if entry.Name == "" {
			config.Workers = append(config.Workers, entry.Spec)
		} else {
			config.Discovery.Entries = append(config.Discovery.Entries, entry)
		}
	}
	config.Proxy.Forward = words(c.Forward)
	for _, path := range config.Proxy.Forward {
		if err := proxy.CheckForward(path); err != nil {
			return config, fmt.Errorf("--forward: %w", err)
		}
	}
	var err error
	config.Fleet.TemplateDefaults, err = templateDefaults(c.ChatTemplateKwargs)
	if err != nil {
		return config, err
	}
	config.Fleet.Codecs, err = loadTokenizers(ctx, c.Tokenizer)
	if err != nil {
		return config, err
	}
	return config, errors.Join(c.Overload.apply(ctx, &config), c.Access.apply(ctx, &config), c.Picker.apply(&config), c.Telemetry.apply(ctx, &config))
}
