// Package proxy is the router's front door. It reads a request to choose a
// worker, forwards the client's own bytes, and relays the reply.
package proxy

import (
	"crypto/rand"
	"encoding/json"
	"log/slog"
	"net/http"
	"strings"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/sim/workload"
)

// Config holds a Proxy's parts and limits.
type Config struct {
	Fleet   *fleet.Fleet
	Metrics prometheus.Registerer
	Log     *slog.Logger
	// MaxBody is the largest request body, in bytes.
	MaxBody int64
	// MaxBodyMemory bounds the bytes of all bodies held at once. It is at least MaxBody.
	MaxBodyMemory int64
	// StreamIdleTimeout ends a stream that has begun to give tokens and then
	// stalls, at the engine or at the client. Zero means never.
	StreamIdleTimeout time.Duration
	Recovery
	// UsageSample, unless 0, makes one in this many streams ask its engine for usage that its client did not ask for.
	UsageSample int
	Access
	Tracing
	// Observers get the Report of every request, on its goroutine. They must be quick, and not keep it.
	Observers []func(*Report)
	// Recorder, if not nil, gets every generation that was served.
	Recorder *workload.Recorder
}

// A Proxy is the http.Handler of the front door.
type Proxy struct {
	Config
	mux     *http.ServeMux
	metrics *metrics
	holders *holders
	// via names this router in the Via header, by which it knows a request that has come round again.
	via        string
	bodyBytes  atomic.Int64
	streams    atomic.Uint64 // Those that could have been sampled for usage.
	budget     *budget
	recoveries *recoveryMetrics
	gate
	draining
}

// An endpoint is a route that is forwarded to a worker. Engines' control
// routes are absent from the list, and so cannot be reached.
type endpoint struct {
	pattern string
	api     prompt.API
	dialect dialect
}

var endpoints = []endpoint{
	{"POST /v1/chat/completions", prompt.Chat, openAI},
	{"POST /v1/completions", prompt.Completion, openAI},
	{"POST /v1/responses", prompt.Responses, openAI},
	{"POST /v1/messages", prompt.Messages, anthropic},
	{"POST /v1/embeddings", prompt.Embeddings, openAI},
	{"POST /v1/messages/count_tokens", prompt.Other, anthropic},
	{"POST /v1/responses/input_tokens", prompt.Other, openAI},
	{"POST /tokenize", prompt.Other, openAI},
	{"POST /v1/tokenize", prompt.Other, openAI},
	{"POST /detokenize", prompt.Other, openAI},
	{"POST /v1/detokenize", prompt.Other, openAI},
	{"POST /rerank", prompt.Other, openAI},
	{"POST /v1/rerank", prompt.Other, openAI},
	{"POST /v2/rerank", prompt.Other, openAI},
	{"POST /score", prompt.Other, openAI},
	{"POST /v1/score", prompt.Other, openAI},
	{"GET /v1/responses/{response}", prompt.Other, openAI},
	{"DELETE /v1/responses/{response}", prompt.Other, openAI},
	{"POST /v1/responses/{response}/cancel", prompt.Other, openAI},
	{"GET /v1/responses/{response}/input_items", prompt.Other, openAI},
}

// New returns a front door for the fleet.
func New(cfg Config) *Proxy {
	cfg.MaxBodyMemory = max(cfg.MaxBodyMemory, cfg.MaxBody)
	p := &Proxy{Config: cfg, via: "1.1 stoker-" + rand.Text()[:12], mux: http.NewServeMux(), metrics: newMetrics(cfg.Metrics), holders: newHolders()}
	p.budget, p.recoveries = &budget{share: cfg.RetryBudget}, newRecoveryMetrics(cfg.Metrics)
	p.openGate()
	for _, e := range endpoints {
		p.mux.HandleFunc(e.pattern, func(w http.ResponseWriter, r *http.Request) {
			x := exchange{Proxy: p, endpoint: e, w: w, r: r, arrived: time.Now()}
			x.serve()
		})
	}
	p.mux.HandleFunc("GET /v1/models", p.models)
	p.mux.HandleFunc("GET /v1/models/{model...}", p.models)
	p.mux.HandleFunc("GET /health", p.health)
	p.mux.HandleFunc("GET /live", func(http.ResponseWriter, *http.Request) {})
	p.mux.HandleFunc("/", p.unknownRoute)
	return p
}

func (p *Proxy) ServeHTTP(w http.ResponseWriter, r *http.Request) { p.mux.ServeHTTP(w, r) }

func (p *Proxy) models(w http.ResponseWriter, r *http.Request) {
	if _, f := p.authenticate(r.Header); f != nil {
		f.write(w, openAI)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	name, list := r.PathValue("model"), []json.RawMessage{}
	for _, model := range p.Fleet.Models() {
		if model.ID == name {
			_, _ = w.Write(model.JSON)
			return
		}
		list = append(list, model.JSON)
	}
	if name != "" {
		routingFailure(route.ErrUnknownModel, &route.Request{Model: name}).write(w, openAI)
		return
	}
	_, _ = w.Write(marshal(object{"object": "list", "data": list}))
}

func (p *Proxy) unknownRoute(w http.ResponseWriter, r *http.Request) {
	for _, e := range endpoints {
		if e.pattern == "POST "+r.URL.Path {
			w.Header().Set("Allow", http.MethodPost)
			fail(http.StatusMethodNotAllowed, "method_not_allowed", "%s takes POST", r.URL.Path).write(w, e.dialect)
			return
		}
	}
	d := openAI
	if strings.HasPrefix(r.URL.Path, "/v1/messages/") {
		d = anthropic
	}
	fail(http.StatusNotFound, "unknown_route", "there is no route %.20s %.200q", r.Method, r.URL.Path).write(w, d)
}
