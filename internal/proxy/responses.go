package proxy

import (
	"context"
	"errors"
	"hash/maphash"
	"net/http"
	"net/url"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/stoker-llm/stoker/internal/engine/upstream"
	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/route"
)

const (
	// The table remembers between one and two times this many responses.
	holdersPerGeneration = 1 << 17
	// A search asks the workers for a response that the table lacks.
	maxSearchCalls = 32 // At once, over all searches.
	searchTimeout  = 3 * time.Second
)

// A holder is where a response of the Responses API is stored.
type holder struct {
	worker, model string
	rank          *uint32 // Nil when unknown.
	owner         string  // The tenant whose key made it, or "" when that is not known.
}

// holders maps response ids to holders, and forgets the least recently used half when full.
type holders struct {
	seed  maphash.Seed
	calls *semaphore.Weighted

	mu         sync.Mutex
	young, old map[uint64]holder
}

func newHolders() *holders {
	return &holders{seed: maphash.MakeSeed(), calls: semaphore.NewWeighted(maxSearchCalls), young: map[uint64]holder{}}
}

func (h *holders) put(response string, at holder) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.young) >= holdersPerGeneration {
		h.young, h.old = map[uint64]holder{}, h.young
	}
	h.young[maphash.String(h.seed, response)] = at
}

func (h *holders) get(response string) (holder, bool) {
	key := maphash.String(h.seed, response)
	h.mu.Lock()
	defer h.mu.Unlock()
	at, ok := h.young[key]
	if !ok {
		at, ok = h.old[key]
	}
	return at, ok
}

// noteResponse records where a response lives, before the client can learn its id.
func (x *exchange) noteResponse() {
	if x.reader.response != "" {
		x.holders.put(x.reader.response, holder{x.worker.ID, x.request.Model, new(x.reservation.Rank), x.owner()})
		x.reader.response = ""
	}
}

// pinToHolder sends a request that names a stored response to the worker that has it.
func (x *exchange) pinToHolder(response string) *failure {
	at, ok := x.holders.get(response)
	owner, notFound := at.owner, fail(http.StatusNotFound, "response_not_found", "no worker holds the response %.200q", response)
	if owner != "" && owner != x.owner() {
		return notFound
	}
	if !ok || x.Fleet.Worker(at.worker) == nil {
		at, ok = x.search(response)
		at.owner = owner
	}
	if !ok {
		if x.request.Model != "" {
			return nil // An engine gives the answer, and may share a store with the others.
		}
		return notFound
	}
	x.holders.put(response, at)
	if x.request.Model == "" {
		x.request.Model = at.model
	}
	if x.request.Pin == "" {
		x.request.Pin, x.request.PinRank, x.held = at.worker, at.rank, true
	}
	return nil
}

// placementFailure is routingFailure, but does not blame the client for a pin that it never sent.
func (x *exchange) placementFailure(err error) *failure {
	switch {
	case x.r.Context().Err() != nil:
		return x.interrupted()
	case x.held && errors.Is(err, route.ErrUnknownPin):
		return fail(http.StatusBadRequest, "response_elsewhere", "the worker that holds the response does not serve the model %.200q", x.request.Model)
	case x.held && errors.Is(err, route.ErrPinNotRoutable):
		return fail(http.StatusServiceUnavailable, "worker_unavailable", "the worker that holds the response is down or draining")
	}
	return routingFailure(err, x.request)
}

// search finds a response that another router relayed, or this one before a restart.
func (x *exchange) search(response string) (holder, bool) {
	ctx, cancel := context.WithTimeout(x.r.Context(), searchTimeout)
	defer cancel()
	var found atomic.Pointer[holder]
	var calls sync.WaitGroup
	p := x.Proxy
	for _, worker := range p.Fleet.Workers() {
		status := worker.Status()
		if status.State != fleet.Ready {
			continue
		}
		if p.holders.calls.Acquire(ctx, 1) != nil {
			break
		}
		header := x.appendRequestHeader(nil, worker.Authorization, -1)
		calls.Go(func() {
			defer p.holders.calls.Release(1)
			reply, err := worker.Conns.Do(ctx, &upstream.Request{
				Method: http.MethodGet,
				Target: "/v1/responses/" + url.PathEscape(response),
				Header: header,
			})
			if err != nil {
				return
			}
			defer reply.Close()
			if reply.Status == http.StatusOK {
				found.Store(&holder{worker: worker.ID, model: status.Models[0]})
				cancel()
			}
		})
	}
	calls.Wait()
	if at := found.Load(); at != nil {
		return *at, true
	}
	return holder{}, false
}
