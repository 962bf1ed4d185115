package control

import (
	"bytes"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/stoker-llm/stoker/internal/admin/openapi"
	"github.com/stoker-llm/stoker/internal/util/httpjson"
)

// maxBody bounds a request. It holds some 180,000 hashes.
const maxBody = 4 << 20

// Handler returns the routes of the store's admin port, whose metrics include
// those of the collectors. It checks no caller: serve it on an access.Admin's port.
func (c *Controller) Handler(more ...prometheus.Collector) http.Handler {
	metrics := prometheus.NewRegistry()
	metrics.MustRegister(collector{c.Store}, s3Collector{c.S3}, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	metrics.MustRegister(more...)
	if c.Peers != nil {
		metrics.MustRegister(c.Peers)
	}
	mux := http.NewServeMux()
	for pattern, handler := range c.routes(metrics) {
		mux.Handle(pattern, handler)
	}
	mux.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		httpjson.Error(w, http.StatusNotFound, fmt.Errorf("there is no route %.20s %.200q; /openapi.json lists those of a store", r.Method, r.URL.Path))
	})
	return mux
}

func (c *Controller) routes(metrics prometheus.Gatherer) map[string]http.Handler {
	return map[string]http.Handler{
		"GET /live":                http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}),
		"GET /pools":               c.route(OpStatus),
		"GET /pools/{tier}":        c.route(OpStatus),
		"POST /pools/reset":        c.route(OpReset),
		"POST /pools/{tier}/reset": c.route(OpReset),
		"GET /metrics":             promhttp.HandlerFor(metrics, promhttp.HandlerOpts{}),
		"GET /openapi.json":        openapi.Store,
	}
}

// Patterns lists the routes of Handler, each as a method and a path.
func Patterns() []string { return slices.Sorted(maps.Keys(new(Controller).routes(nil))) }

func (c *Controller) route(operation string) httpjson.Handler {
	return func(r *http.Request) (int, any) {
		body, status, err := httpjson.ReadBody(r, maxBody)
		if err != nil {
			return status, err
		}
		hashes, err := parseHashes(body)
		if err != nil {
			return http.StatusBadRequest, err
		}
		reply, err := c.Do(r.Context(), Request{operation, r.PathValue("tier"), r.URL.Query().Get("worker"), hashes})
		if err != nil {
			return statusOf(err), err
		}
		return http.StatusOK, jsontext.Value(encode(reply))
	}
}

// parseHashes returns nil for no body. A mistyped one must not pass for that, and empty a whole pool.
func parseHashes(body []byte) ([]Hash, error) {
	if len(bytes.TrimSpace(body)) == 0 {
		return nil, nil
	}
	var fields *struct {
		Hashes Hashes `json:"sequence_hashes"`
	}
	if json.Unmarshal(body, &fields, json.RejectUnknownMembers(true)) != nil || fields == nil {
		return nil, errors.New(`the body must be empty, or JSON of the form {"sequence_hashes":["123",456]} with unsigned 64-bit hashes`)
	}
	return fields.Hashes, nil
}
