// Package tracing sets up the export of OpenTelemetry traces.
package tracing

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	"go.opentelemetry.io/otel/sdk/resource"
	sdk "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"
)

const (
	// flushTimeout is the most that a dead collector can delay the router's exit.
	flushTimeout = 2 * time.Second
	// warningInterval is the least time between two log lines about lost spans.
	warningInterval = time.Minute

	tracesPath = "/v1/traces"
)

// Start returns a tracer whose spans go to an OTLP/HTTP collector, and a
// function that sends the last of them and stops. The collector is at endpoint,
// or else where the OTEL_ variables say. With neither, both results are nil.
//
// Ending a span never waits: when the SDK's bounded queue is full, the span is lost.
func Start(ctx context.Context, endpoint, version string, log *slog.Logger) (_ trace.Tracer, stop func(), _ error) {
	var options []otlptracehttp.Option
	if endpoint != "" {
		target, err := parseEndpoint(endpoint)
		if err != nil {
			return nil, nil, err
		}
		if !strings.HasSuffix(target.Path, tracesPath) {
			target = target.JoinPath(tracesPath)
		}
		options = append(options, otlptracehttp.WithEndpointURL(target.String()))
	} else if !askedByEnvironment(log) {
		return nil, nil, nil
	}
	reports := &sdkLog{Handler: log.Handler(), log: log}
	otel.SetErrorHandler(otel.ErrorHandlerFunc(reports.lost))
	otel.SetLogger(logr.FromSlogHandler(reports))
	exporter, err := otlptracehttp.New(ctx, options...)
	if err != nil {
		return nil, nil, err
	}
	service, err := resource.New(ctx,
		resource.WithAttributes(attribute.String("service.name", "stoker"), attribute.String("service.version", version)),
		resource.WithHost(), resource.WithTelemetrySDK(), resource.WithFromEnv())
	if err != nil {
		log.Warn("some attributes are left out of traces", "error", err)
	}
	provider := sdk.NewTracerProvider(sdk.WithBatcher(exporter), sdk.WithResource(service))
	log.Info("exporting traces")
	return provider.Tracer("github.com/stoker-llm/stoker", trace.WithInstrumentationVersion(version)), func() {
		flush, cancel := context.WithTimeout(context.Background(), flushTimeout)
		defer cancel()
		if err := provider.Shutdown(flush); err != nil {
			reports.lost(fmt.Errorf("the collector did not take the last spans: %w", err))
		}
	}, nil
}

// parseEndpoint does not quote the text in an error, since it may hold credentials.
func parseEndpoint(text string) (*url.URL, error) {
	target, err := url.Parse(strings.TrimSpace(text))
	switch {
	case err != nil || target.Scheme != "http" && target.Scheme != "https" || target.Hostname() == "":
		return nil, errors.New("want the URL of an OTLP/HTTP collector, such as http://HOST:4318")
	case target.User != nil || target.RawQuery != "":
		return nil, errors.New("the URL cannot hold credentials or a query; put credentials in OTEL_EXPORTER_OTLP_HEADERS")
	}
	return target, nil
}

// askedByEnvironment reports whether the standard variables ask for traces that can be sent.
// A cluster may set them for every process, so those that do not suit are no reason to stop serving.
func askedByEnvironment(log *slog.Logger) bool {
	setting := func(name string) string {
		return cmp.Or(os.Getenv("OTEL_EXPORTER_OTLP_TRACES_"+name), os.Getenv("OTEL_EXPORTER_OTLP_"+name))
	}
	exporters := cmp.Or(strings.ToLower(os.Getenv("OTEL_TRACES_EXPORTER")), "otlp")
	if setting("ENDPOINT") == "" || strings.EqualFold(os.Getenv("OTEL_SDK_DISABLED"), "true") || !strings.Contains(exporters, "otlp") {
		return false
	}
	_, err := parseEndpoint(setting("ENDPOINT"))
	if strings.EqualFold(setting("PROTOCOL"), "grpc") {
		err = errors.New("gRPC is not spoken; give the collector's HTTP port, usually 4318, to --otlp-endpoint")
	}
	if err != nil {
		log.Warn("tracing is off, since the OTEL_EXPORTER_OTLP variables do not suit", "error", err)
	}
	return err == nil
}

// An sdkLog puts what the SDK has to say in the router's log.
type sdkLog struct {
	slog.Handler
	log  *slog.Logger
	last atomic.Pointer[time.Time] // Of a line about lost spans.
}

func (s *sdkLog) lost(err error) {
	if last := s.last.Load(); (last == nil || time.Since(*last) >= warningInterval) && s.last.CompareAndSwap(last, new(time.Now())) {
		s.log.Warn("some traces are lost; requests are not affected", "error", err)
	}
}

func (*sdkLog) Enabled(_ context.Context, level slog.Level) bool { return level >= slog.LevelError }

// Handle leaves out the attributes, in which the SDK quotes the headers that it cannot read.
func (s *sdkLog) Handle(_ context.Context, record slog.Record) error {
	s.log.Warn("an OTEL_ variable is malformed, and is ignored", "step", record.Message)
	return nil
}
