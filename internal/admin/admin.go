// Package admin serves the operator's routes: workers, explanations and metrics.
package admin

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/trace"
)

// Config holds what the admin routes show and change.
type Config struct {
	Fleet    *fleet.Fleet
	Recorder *trace.Recorder
	// Metrics is served, with the fleet's own added.
	Metrics *prometheus.Registry
	// MaxBody bounds the body of /explain, in bytes.
	MaxBody int64
}

type admin struct{ Config }

// New returns the handler of the admin port. It refuses changes that another
// site's page asks of a browser.
func New(cfg Config) http.Handler {
	a := admin{cfg}
	cfg.Metrics.MustRegister(collector{cfg.Fleet, cfg.Recorder})
	mux := http.NewServeMux()
	mux.Handle("GET /workers", handler(a.listWorkers))
	mux.Handle("POST /workers", handler(a.addWorker))
	mux.Handle("DELETE /workers/{id...}", handler(a.removeWorker))
	mux.Handle("POST /explain", handler(a.explain))
	mux.Handle("GET /metrics", promhttp.HandlerFor(cfg.Metrics, promhttp.HandlerOpts{}))
	for path, methods := range map[string]string{"/workers": "GET, POST", "/workers/{id...}": "DELETE", "/explain": "POST", "/metrics": "GET"} {
		mux.HandleFunc(path, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Allow", methods)
			handler(func(*http.Request) (int, any) {
				return http.StatusMethodNotAllowed, fmt.Errorf("this route takes %s", methods)
			}).ServeHTTP(w, r)
		})
	}
	mux.Handle("/", handler(func(r *http.Request) (int, any) {
		return http.StatusNotFound, fmt.Errorf("there is no route %.20s %.200q; the admin port has /workers, /explain and /metrics", r.Method, r.URL.Path)
	}))
	return http.NewCrossOriginProtection().Handler(mux)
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
