package main

import (
	"context"
	"fmt"

	"github.com/stoker-llm/stoker/internal/observe/tracing"
	"github.com/stoker-llm/stoker/internal/server"
)

type telemetryFlags struct {
	AccessLog    bool   `help:"Log a line for each request, with its id, worker, times and token counts."`
	OTLPEndpoint string `name:"otlp-endpoint" placeholder:"URL" help:"Send traces to this OTLP/HTTP collector, such as http://HOST:4318. The standard OTEL_* variables work too."`
}

func (f *telemetryFlags) apply(ctx context.Context, config *server.Config) error {
	tracer, stop, err := tracing.Start(ctx, f.OTLPEndpoint, buildVersion(), config.Log)
	if err != nil {
		return fmt.Errorf("--otlp-endpoint: %w", err)
	}
	if stop != nil {
		config.Closers = append(config.Closers, stop)
	}
	config.Proxy.Tracer, config.Proxy.AccessLog = tracer, f.AccessLog
	return nil
}
