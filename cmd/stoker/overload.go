package main

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/stoker-llm/stoker/internal/server"
)

type overloadFlags struct {
	MaxQueue      int           `placeholder:"N" help:"Most requests that may wait at the router; more get 429."`
	ShutdownGrace time.Duration `default:"30s" help:"How long running requests may take to finish after SIGTERM."`
}

func (c *overloadFlags) apply(_ context.Context, config *server.Config) error {
	switch {
	case c.MaxQueue < 0:
		return errors.New("--max-queue must not be negative")
	case c.ShutdownGrace < 0:
		return errors.New("--shutdown-grace must not be negative")
	}
	config.Route.MaxQueue = c.MaxQueue
	return nil
}

func (c *overloadFlags) shutDown(router *server.Server, log *slog.Logger) {
	log.Info("shutting down", "grace", c.ShutdownGrace)
	grace, cancel := context.WithTimeout(context.Background(), c.ShutdownGrace)
	defer cancel()
	if !router.Shutdown(grace) {
		log.Warn("requests were still running at the end of --shutdown-grace")
	}
}
