package admin

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/util/httpjson"
	"github.com/stoker-llm/stoker/internal/util/pause"
)

const maxSpecBody = 64 << 10

// undrainTimeout is how long a worker's source may take to bring it back, and undrainPoll how often that is checked.
const undrainTimeout, undrainPoll = 5 * time.Second, 10 * time.Millisecond

// A Worker is one entry of GET /workers.
type Worker struct {
	ID            string       `json:"id"`
	URL           string       `json:"url"`
	Models        []string     `json:"models"`
	State         health.State `json:"state"`
	InFlight      int          `json:"in_flight"`
	IndexedBlocks int          `json:"indexed_blocks"`
	Index         string       `json:"index"`

	Engine          engine.Kind `json:"engine,omitempty"`
	Role            string      `json:"role,omitempty"`
	TransferSpeed   float64     `json:"transfer_tokens_per_second,omitempty"`
	Ranks           int         `json:"ranks,omitempty"`
	BlockSize       int         `json:"block_size,omitempty"`
	CacheTokens     int         `json:"cache_tokens,omitempty"`
	HostBlocks      int         `json:"host_blocks,omitempty"`
	DiskBlocks      int         `json:"disk_blocks,omitempty"`
	ServesPeers     bool        `json:"serves_peers,omitempty"`
	FetchSpeed      float64     `json:"fetch_tokens_per_second,omitempty"`
	Silent          bool        `json:"silent,omitempty"`
	Cordoned        bool        `json:"cordoned,omitempty"`
	Recovering      bool        `json:"recovering,omitempty"`
	Ejections       int         `json:"ejections,omitempty"`
	Errors          int         `json:"errors,omitempty"`
	Retries         int         `json:"retries,omitempty"`
	Migrations      int         `json:"migrations,omitempty"`
	Problem         string      `json:"problem,omitempty"`
	Warnings        []string    `json:"warnings,omitempty"`
	SilentRanks     []uint32    `json:"silent_ranks,omitempty"`
	MismatchedRanks []uint32    `json:"mismatched_ranks,omitempty"`
}

func (a admin) workerRoutes() []resource {
	return []resource{
		{"GET /workers", httpjson.Handler(a.listWorkers)},
		{"POST /workers", httpjson.Handler(a.addWorker)},
		{"DELETE /workers/{id...}", httpjson.Handler(a.removeWorker)},
		{"POST /undrain/{id...}", httpjson.Handler(a.undrainWorker)},
	}
}

func (a admin) describe(w *fleet.Worker) Worker {
	s := w.Status()
	worker := Worker{
		ID: w.ID, URL: w.URL(), Models: append([]string{}, s.Models...), State: s.State, InFlight: s.InFlight,
		IndexedBlocks: s.IndexedBlocks, Index: "events",
		Engine: s.Info.Kind, Ranks: s.Info.Ranks, CacheTokens: s.Info.CapacityTokens,
		HostBlocks: s.HostBlocks, DiskBlocks: s.DiskBlocks, Silent: s.Silent, Recovering: s.Recovering, Ejections: s.Ejections,
		Problem: s.Problem, Warnings: s.Info.Warnings, SilentRanks: s.SilentRanks, MismatchedRanks: s.MismatchedRanks,
		ServesPeers: s.Store.Serves, FetchSpeed: s.Store.Link.Speed, Cordoned: s.Cordoned,
		Role: s.Info.Pairing.Role.String(), TransferSpeed: s.TransferTokensPerSecond,
	}
	setbacks := a.Doctor.Setbacks(w.ID)
	worker.Errors, worker.Retries, worker.Migrations = setbacks.Errors, setbacks.Retries, setbacks.Migrations
	if s.Info.Kind != "" {
		worker.BlockSize = s.BlockSize
	}
	if !s.Events {
		worker.IndexedBlocks, worker.Index = s.PredictedBlocks, "predicted"
		worker.HostBlocks, worker.DiskBlocks = 0, 0
	}
	return worker
}

func (a admin) listWorkers(*http.Request) (int, any) {
	workers := []Worker{}
	for _, w := range a.Fleet.Workers() {
		workers = append(workers, a.describe(w))
	}
	return http.StatusOK, map[string][]Worker{"workers": workers}
}

func (a admin) addWorker(r *http.Request) (int, any) {
	body, status, err := httpjson.ReadBody(r, maxSpecBody)
	if err != nil {
		return status, err
	}
	var req struct {
		Spec string `json:"spec"`
	}
	if json.Unmarshal(body, &req) != nil || req.Spec == "" {
		return http.StatusBadRequest, errors.New(`the body must be JSON of the form {"spec":"http://HOST:PORT"}`)
	}
	spec, err := engine.ParseSpec(req.Spec)
	if err != nil {
		return http.StatusBadRequest, err
	}
	if w := a.Fleet.Worker(spec.ID); w != nil {
		status := http.StatusOK
		if w.Status().State == health.Draining {
			status = http.StatusCreated
		}
		if w.Amend(spec) {
			return status, a.describe(w)
		}
	}
	w, err := a.Fleet.Add(spec)
	switch {
	case errors.Is(err, fleet.ErrDuplicate):
		return http.StatusConflict, err
	case err != nil:
		return http.StatusServiceUnavailable, err
	}
	return http.StatusCreated, a.describe(w)
}

// removeWorker answers 200 when the worker has gone, and 202 while it drains.
// With ?grace=, requests that outlast that time are broken off.
func (a admin) removeWorker(r *http.Request) (int, any) {
	w := a.Fleet.Worker(r.PathValue("id"))
	if w == nil {
		return http.StatusNotFound, fmt.Errorf("there is no worker %.200q", r.PathValue("id"))
	}
	if query := r.URL.Query(); query.Has("grace") {
		grace, err := time.ParseDuration(query.Get("grace"))
		if err != nil || grace < 0 {
			return http.StatusBadRequest, fmt.Errorf("grace is %.40q, and not a time such as 30s", query.Get("grace"))
		}
		w.DrainWithin(grace)
	}
	gone := w.TakeOut()
	worker := a.describe(w)
	if worker.InFlight > 0 {
		return http.StatusAccepted, worker
	}
	select {
	case <-gone:
		worker.State = "removed"
		return http.StatusOK, worker
	case <-time.After(time.Second): // Discovery or an agent has brought it back.
		return http.StatusAccepted, a.describe(w)
	}
}

func (a admin) undrainWorker(r *http.Request) (int, any) {
	id := r.PathValue("id")
	if err := a.Fleet.Undrain(id); errors.Is(err, fleet.ErrNotDrained) {
		return http.StatusNotFound, err
	} else if err != nil {
		return http.StatusConflict, err
	}
	ctx, cancel := context.WithTimeout(r.Context(), undrainTimeout)
	defer cancel()
	for waiting := true; waiting; waiting = pause.For(ctx, undrainPoll) {
		if w := a.Fleet.Worker(id); w != nil && w.Status().State != health.Draining {
			return http.StatusOK, a.describe(w)
		}
	}
	return http.StatusServiceUnavailable, fmt.Errorf("worker %q has been asked for, but is not back yet; the router's log may say why", id)
}
