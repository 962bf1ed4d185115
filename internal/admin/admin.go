// Package admin serves the operator's routes: workers, explanations and metrics.
package admin

import (
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/stoker-llm/stoker/internal/admin/openapi"
	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/fleet/rules"
	"github.com/stoker-llm/stoker/internal/observe/activity"
	"github.com/stoker-llm/stoker/internal/observe/diagnose"
	"github.com/stoker-llm/stoker/internal/observe/scale/live"
	"github.com/stoker-llm/stoker/internal/sim/workload"
	"github.com/stoker-llm/stoker/internal/util/httpjson"
)

// Config holds what the admin routes show and change.
type Config struct {
	Fleet    *fleet.Fleet
	Rules    *rules.Book
	Recorder *workload.Recorder
	Activity *activity.Log
	// Running returns the requests with an id that may not have ended.
	Running func(id string) []*dispatch.Call
	Doctor  *diagnose.Doctor
	Scaler  *live.Service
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
		{"POST /explain", httpjson.Handler(a.explain)},
		{"GET /profile", httpjson.Handler(a.profile)},
		{"GET /metrics", promhttp.HandlerFor(a.Metrics, promhttp.HandlerOpts{})},
		{"GET /openapi.json", openapi.Router},
	}
	return slices.Concat(own, a.workerRoutes(), a.missRoutes(), a.scaleRoutes(), a.dashboardRoutes())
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
			httpjson.Error(w, http.StatusMethodNotAllowed, fmt.Errorf("this route takes %s", allowed))
		})
	}
	mux.Handle("/", httpjson.Handler(func(r *http.Request) (int, any) {
		return http.StatusNotFound, fmt.Errorf("there is no route %.20s %.200q; /openapi.json lists those of the admin port", r.Method, r.URL.Path)
	}))
	return mux
}
