package main

import (
	"context"

	"github.com/stoker-llm/stoker/internal/server"
)

type telemetryFlags struct{}

func (*telemetryFlags) apply(context.Context, *server.Config) error { return nil }
