package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/stoker-llm/stoker/internal/access"
	"github.com/stoker-llm/stoker/internal/agent"
	"github.com/stoker-llm/stoker/internal/bus"
	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/prompt"
)

type agentCommand struct {
	Worker        []string       `required:"" sep:"none" placeholder:"SPEC" help:"The engine's URL, with optional overrides: URL,advertise=URL,id=NAME,role=prefill,events=tcp://HOST:PORT."`
	Tokenizer     string         `placeholder:"NAME_OR_DIR" help:"Folder or Hugging Face name of the tokenizer to hand routers. The default is the one that the engine names."`
	Bus           bus.Config     `embed:""`
	EngineTLS     engineTLSFlags `embed:""`
	Listen        string         `placeholder:"ADDR" help:"Address of /health and /metrics, and of the routes to which an engine with no ZMQ pushes events and load. The default is none."`
	Token         *string        `name:"agent-token" placeholder:"TOKEN" help:"Bearer token that --listen needs, except on /health and /live. With none, it is open to all."`
	TokenFile     *string        `name:"agent-token-file" placeholder:"FILE" help:"File with one such token a line, which is watched for changes."`
	OpenMetrics   bool           `name:"agent-open-metrics" help:"Serve /metrics with no token."`
	ShutdownGrace time.Duration  `default:"30s" help:"How long to wait after SIGTERM for the engine to finish its requests."`
}

func (c *agentCommand) Run(ctx context.Context, log *slog.Logger) error {
	specs := words(c.Worker)
	switch {
	case len(specs) != 1:
		return errors.New("an agent takes one --worker; run one beside each engine")
	case c.ShutdownGrace < 0:
		return errors.New("--shutdown-grace must not be negative")
	}
	spec, err := engine.ParseSpec(specs[0])
	if err != nil {
		return fmt.Errorf("--worker: %w", err)
	}
	if c.Tokenizer != "" && prompt.IsPath(c.Tokenizer) {
		if _, err := prompt.ReadFiles(ctx, c.Tokenizer); err != nil {
			return fmt.Errorf("--tokenizer: %w", err)
		}
	}
	secure, err := c.EngineTLS.load()
	if err != nil {
		return err
	}
	// It is not --admin-token, which a file or an environment that is shared with routers may already set.
	tokens, err := loadTokens(c.EngineTLS.files, "--agent-token", c.Token, c.TokenFile)
	if err != nil {
		return err
	}
	guard := access.Admin{Tokens: tokens, OpenMetrics: c.OpenMetrics}
	go c.EngineTLS.files.Run(ctx, log)
	running, err := agent.Start(agent.Config{Worker: spec, Tokenizer: c.Tokenizer, EngineTLS: secure, Bus: c.Bus, Listen: c.Listen, Access: guard, Log: log})
	if err != nil {
		return err
	}
	defer running.Close()
	log.Info("agent started", "worker", spec.ID, "advertise", spec.Advertise, "instance", running.Instance(), "listen", running.URL)
	<-ctx.Done()
	drainWithin(c.ShutdownGrace, running.Drain, log)
	return nil
}
