// Package admin serves the operator's routes: workers, explanations and metrics.
package admin

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/stoker-llm/stoker/internal/admin/openapi"
	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/observe/activity"
	"github.com/stoker-llm/stoker/internal/observe/diagnose"
	"github.com/stoker-llm/stoker/internal/sim/workload"
)

// Config holds what the admin routes show and change.
type Config struct {
	Fleet    *fleet.Fleet
	Recorder *workload.Recorder
	Activity *activity.Log
	Doctor   *diagnose.Doctor
	// Metrics is served, with the fleet's own added.
	Metrics *prometheus.Registry
	// MaxBody bounds the body of /explain, in bytes.
	MaxBody int64
}

type admin struct{ Config }

// A resource is one method of one path.
type resource struct {
	pattern string // As http.ServeMux takes it, with a method.
	handler http.Handler
}

func (a admin) resources() []resource {
	own := []resource{
		{"POST /explain", handler(a.explain)},
		{"GET /metrics", promhttp.HandlerFor(a.Metrics, promhttp.HandlerOpts{})},
		{"GET /openapi.json", openapi.Router},
	}
	return slices.Concat(own, a.workerRoutes(), a.missRoutes(), a.dashboardRoutes())
}

// Patterns lists the routes, each as a method and a path.
func Patterns() (patterns []string) {
	for _, r := range (admin{}).resources() {
		patterns = append(patterns, r.pattern)
	}
	return patterns
}

// New returns the handler of the admin port.
func New(cfg Config) http.Handler {
	cfg.Metrics.MustRegister(collector{cfg.Fleet, cfg.Recorder})
	mux, methods := http.NewServeMux(), map[string][]string{}
	for _, r := range (admin{cfg}).resources() {
		mux.Handle(r.pattern, r.handler)
		method, path, _ := strings.Cut(r.pattern, " ")
		methods[path] = append(methods[path], method)
	}
	for path, list := range methods {
		allowed := strings.Join(list, ", ")
		mux.HandleFunc(path, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Allow", allowed)
			handler(func(*http.Request) (int, any) {
				return http.StatusMethodNotAllowed, fmt.Errorf("this route takes %s", allowed)
			}).ServeHTTP(w, r)
		})
	}
	mux.Handle("/", handler(func(r *http.Request) (int, any) {
		return http.StatusNotFound, fmt.Errorf("there is no route %.20s %.200q; /openapi.json lists those of the admin port", r.Method, r.URL.Path)
	}))
	return mux
}

// A handler returns a status and either an error or a value to send as JSON.
type handler func(*http.Request) (int, any)

func (h handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	status, reply := h(r)
	if err, ok := reply.(error); ok {
		reply = map[string]any{"error": map[string]string{"message": err.Error()}}
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(reply) // A client that has left needs no reply.
}

// readBody returns the body, or the status and error with which to refuse it.
func readBody(r *http.Request, limit int64) ([]byte, int, error) {
	body, err := io.ReadAll(http.MaxBytesReader(nil, r.Body, limit))
	if _, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return nil, http.StatusRequestEntityTooLarge, fmt.Errorf("the request body is over the limit of %d bytes", limit)
	}
	return body, http.StatusBadRequest, err
}
