package tracing

import (
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"
)

func TestWhereTracesGo(t *testing.T) {
	for _, entry := range os.Environ() {
		if name, _, _ := strings.Cut(entry, "="); strings.HasPrefix(name, "OTEL_") {
			t.Setenv(name, "")
		}
	}
	const base, traces = "OTEL_EXPORTER_OTLP_ENDPOINT=URL", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=URL/mine"
	for name, c := range map[string]struct{ flag, variables, want, logged string }{
		"nothing":              {},
		"flag":                 {flag: "URL", want: "/v1/traces"},
		"flag with a prefix":   {flag: "URL/otlp/", want: "/otlp/v1/traces"},
		"flag with the route":  {flag: "URL/v1/traces", want: "/v1/traces"},
		"flag over variables":  {flag: "URL", variables: traces + " OTEL_EXPORTER_OTLP_PROTOCOL=grpc", want: "/v1/traces"},
		"variable":             {variables: base, want: "/v1/traces"},
		"variable for traces":  {variables: base + " " + traces, want: "/mine"},
		"headers":              {variables: base + " OTEL_EXPORTER_OTLP_HEADERS=authorization=secret", want: "/v1/traces secret"},
		"malformed headers":    {variables: base + " OTEL_EXPORTER_OTLP_HEADERS=secret", want: "/v1/traces", logged: "malformed"},
		"disabled":             {variables: base + " OTEL_SDK_DISABLED=true"},
		"no exporter":          {variables: base + " OTEL_TRACES_EXPORTER=none"},
		"never sampled":        {variables: base + " OTEL_TRACES_SAMPLER=always_off", logged: "exporting"},
		"gRPC":                 {variables: base + " OTEL_EXPORTER_OTLP_PROTOCOL=grpc", logged: "tracing is off"},
		"variable that is bad": {variables: "OTEL_EXPORTER_OTLP_ENDPOINT=secret", logged: "tracing is off"},
	} {
		t.Run(name, func(t *testing.T) {
			var got string
			collector := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
				got = strings.TrimSpace(r.URL.Path + " " + r.Header.Get("Authorization"))
			}))
			for variable := range strings.FieldsSeq(c.variables) {
				name, value, _ := strings.Cut(variable, "=")
				t.Setenv(name, strings.Replace(value, "URL", collector.URL, 1))
			}
			var log strings.Builder
			tracer, stop, err := Start(t.Context(), strings.Replace(c.flag, "URL", collector.URL, 1), "v1", slog.New(slog.NewTextHandler(&log, nil)))
			if err != nil {
				t.Fatal(err)
			}
			if tracer != nil {
				_, span := tracer.Start(t.Context(), "work")
				span.End()
				stop()
			}
			collector.Close()
			if got != c.want || !strings.Contains(log.String(), c.logged) || strings.Contains(log.String(), "secret") {
				t.Errorf("the collector got %q, want %q; the log is %s", got, c.want, &log)
			}
		})
	}
}

func TestABadEndpointIsRefusedAndNotQuoted(t *testing.T) {
	for _, endpoint := range []string{"secret:4318", "grpc://secret", "http://", "http://u:secret@127.0.0.1:1", "http://127.0.0.1:1?key=secret", "http://%secret"} {
		if _, _, err := Start(t.Context(), endpoint, "v1", slog.Default()); err == nil || strings.Contains(err.Error(), "secret") {
			t.Errorf("%s: %v", endpoint, err)
		}
	}
}
