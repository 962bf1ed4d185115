package control

import (
	"bytes"
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"io"
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
)

// maxBody bounds a request. It holds some 180,000 hashes.
const maxBody = 4 << 20

// Handler returns the routes of the store's admin port. It refuses changes that
// another site's page asks of a browser.
func (c *Controller) Handler() http.Handler {
	metrics := prometheus.NewRegistry()
	metrics.MustRegister(collector{c.Store}, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	mux := http.NewServeMux()
	mux.Handle("GET /pools", c.route(opStatus))
	mux.Handle("GET /pools/{tier}", c.route(opStatus))
	mux.Handle("POST /pools/reset", c.route(opReset))
	mux.Handle("POST /pools/{tier}/reset", c.route(opReset))
	mux.Handle("GET /metrics", promhttp.HandlerFor(metrics, promhttp.HandlerOpts{}))
	mux.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		respond(w, nil, refuse(http.StatusNotFound, "there is no route %.20s %.200q; a store has /pools and /metrics", r.Method, r.URL.Path))
	})
	return http.NewCrossOriginProtection().Handler(mux)
}

// The operations.
const (
	opStatus = "status"
	opReset  = "reset"
)

// A Request is one operation, as it comes over HTTP or the bus. With no Tier it
// is for every pool, and with no SequenceHashes for the whole of a pool.
type Request struct {
	Operation      string `json:"operation"`
	Tier           string `json:"tier,omitzero"`
	Worker         string `json:"worker,omitzero"`
	SequenceHashes []Hash `json:"sequence_hashes,omitzero"`
}

// A PoolList is the status of every pool.
type PoolList struct {
	Pools []Pool `json:"pools"`
}

// Do returns a PoolList, a Pool, a PoolsReset or a BlocksReset.
func (c *Controller) Do(ctx context.Context, r Request) (any, error) {
	switch {
	case r.Operation != opStatus && r.Operation != opReset:
		return nil, refuse(http.StatusBadRequest, "there is no operation %.40q: want status or reset", r.Operation)
	case r.Tier == "" && (r.SequenceHashes != nil || r.Worker != ""):
		return nil, refuse(http.StatusBadRequest, "sequence hashes and a worker need a tier")
	case r.Tier == "" && r.Operation == opStatus:
		return PoolList{c.Pools(ctx)}, nil
	case r.Tier == "":
		return c.ResetAll(ctx)
	}
	tier, err := ParseTier(r.Tier)
	switch {
	case err != nil:
		return nil, err
	case r.Operation == opStatus:
		return c.Status(ctx, tier, r.Worker)
	case r.SequenceHashes == nil:
		return c.Reset(ctx, tier, r.Worker)
	}
	return c.ResetBlocks(ctx, tier, r.Worker, r.SequenceHashes)
}

func (c *Controller) route(operation string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		hashes, err := readHashes(http.MaxBytesReader(w, r.Body, maxBody))
		var reply any
		if err == nil {
			reply, err = c.Do(r.Context(), Request{operation, r.PathValue("tier"), r.URL.Query().Get("worker"), hashes})
		}
		respond(w, reply, err)
	}
}

// readHashes returns nil for no body. A mistyped one must not pass for that, and empty a whole pool.
func readHashes(r io.Reader) ([]Hash, error) {
	body, err := io.ReadAll(r)
	if _, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return nil, refuse(http.StatusRequestEntityTooLarge, "the request body is over the limit of %d bytes", maxBody)
	}
	var fields map[string][]Hash
	if err == nil && len(bytes.TrimSpace(body)) > 0 {
		err = json.Unmarshal(body, &fields)
	}
	const form = `the body must be empty, or JSON of the form {"sequence_hashes":["123",456]}`
	hashes := fields["sequence_hashes"]
	switch {
	case err != nil:
		return nil, refuse(http.StatusBadRequest, "%s: %v", form, err)
	case len(fields) > 1 || len(fields) == 1 && hashes == nil:
		return nil, refuse(http.StatusBadRequest, "%s", form)
	}
	return hashes, nil
}

// A failure is the reply to a request that was refused.
type failure struct {
	Error struct {
		Message string `json:"message"`
		Code    int    `json:"code,omitzero"`
	} `json:"error"`
}

func respond(w http.ResponseWriter, reply any, err error) {
	w.Header().Set("Content-Type", "application/json")
	if err != nil {
		var f failure
		f.Error.Message = err.Error()
		reply = f
		w.WriteHeader(statusOf(err))
	}
	_, _ = w.Write(encode(reply)) // A client that has left needs no reply.
}

func encode(reply any) []byte {
	text, _ := json.Marshal(reply, jsontext.AllowInvalidUTF8(true)) // Replies hold nothing else that could fail.
	return append(text, '\n')
}
