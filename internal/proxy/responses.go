package proxy

import (
	"context"
	"hash/maphash"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tidwall/gjson"
	"golang.org/x/sync/semaphore"

	"github.com/stoker-llm/stoker/internal/engine/upstream"
	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/route"
)

const (
	// The table remembers between one and two times this many responses.
	holdersPerGeneration = 1 << 17
	// A search asks the workers for a response that the table lacks.
	maxSearchCalls = 32        // At once, over all searches.
	maxSearchBytes = 256 << 10 // Of the response, to learn its model.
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
	fleet *fleet.Fleet
	seed  maphash.Seed
	calls *semaphore.Weighted

	mu         sync.Mutex
	young, old map[uint64]holder
}

func newHolders(f *fleet.Fleet) *holders {
	return &holders{fleet: f, seed: maphash.MakeSeed(), calls: semaphore.NewWeighted(maxSearchCalls), young: map[uint64]holder{}}
}

func (h *holders) put(response string, at holder) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.young) >= holdersPerGeneration {
		h.young, h.old = map[uint64]holder{}, h.young
	}
	h.young[maphash.String(h.seed, response)] = at
}

func (h *holders) forget(response string) {
	key := maphash.String(h.seed, response)
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.young, key)
	delete(h.old, key)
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

// pin sends a request that names a stored response to the worker that has it, and reports whether it did.
// Header returns the header lines with which to ask a worker for the response.
func (h *holders) pin(ctx context.Context, req *route.Request, response, owner string, header func(*fleet.Worker) []byte) (bool, *failure) {
	if at, _ := h.get(response); at.owner != "" && at.owner != owner {
		return false, responseNotFound(response)
	}
	at, ok := h.find(ctx, response, header)
	if !ok {
		if req.Model != "" {
			return false, nil // An engine gives the answer, and may share a store with the others.
		}
		return false, responseNotFound(response)
	}
	if req.Model == "" {
		req.Model = at.model
	}
	if req.Pin != "" {
		return false, nil
	}
	req.Pin, req.PinRank = at.worker, at.rank
	return true, nil
}

// find looks in the table, and then asks the workers.
func (h *holders) find(ctx context.Context, response string, header func(*fleet.Worker) []byte) (holder, bool) {
	at, ok := h.get(response)
	if !ok || h.fleet.Worker(at.worker) == nil {
		maker := at.owner
		at, ok = h.search(ctx, response, header)
		at.owner = maker
	}
	if ok {
		h.put(response, at)
	}
	return at, ok
}

func responseNotFound(response string) *failure {
	return fail(http.StatusNotFound, "response_not_found", "no worker holds the response %.200q", response)
}

// search finds a response that another router relayed, or this one before a restart.
func (h *holders) search(ctx context.Context, response string, headerFor func(*fleet.Worker) []byte) (holder, bool) {
	if strings.ContainsAny(response, `/\`) || response == ".." { // A proxy before the engine might take it for a way to another route.
		return holder{}, false
	}
	ctx, cancel := context.WithTimeout(ctx, searchTimeout)
	defer cancel()
	var found atomic.Pointer[holder]
	var calls sync.WaitGroup
	for _, worker := range h.fleet.Workers() {
		status := worker.Status()
		if status.State != health.Ready {
			continue
		}
		if h.calls.Acquire(ctx, 1) != nil {
			break
		}
		header := headerFor(worker)
		calls.Go(func() {
			defer h.calls.Release(1)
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
				start, _ := io.ReadAll(io.LimitReader(reply, maxSearchBytes)) // Without its model, the worker's first will do.
				named := slices.Index(status.Models, gjson.GetBytes(start, "model").Str)
				found.Store(&holder{worker: worker.ID, model: status.Models[max(named, 0)]})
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
