// Package proxy is the router's front door. It reads a request, has a
// dispatch.Call find it a worker, forwards the client's own bytes, and relays the reply.
// For a Gateway, which carries the bytes itself, it names the worker and follows the reply.
package proxy

import (
	"cmp"
	"context"
	"crypto/rand"
	"log/slog"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/stoker-llm/stoker/internal/dispatch/realtime"
	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/fleet/rules"
)

// Parts are what a Proxy works with.
type Parts struct {
	Fleet      *fleet.Fleet
	Rules      *rules.Book
	Dispatcher *realtime.Dispatcher
	Log        *slog.Logger
}

// Config holds a Proxy's settings.
type Config struct {
	// MaxBody is the largest request body, in bytes.
	MaxBody int64
	// MaxBodyMemory bounds the bytes of all bodies held at once. It is at least MaxBody.
	MaxBodyMemory int64
	// StreamIdleTimeout ends a stream that has begun to give tokens and then
	// stalls, at the engine or at the client. Zero means never.
	StreamIdleTimeout time.Duration
	// HoldToolCalls is the longest that a reply's tool calls are withheld, so that its stream can still move. Zero means not at all.
	HoldToolCalls time.Duration
	// UsageSample, unless 0, makes one in this many streams ask its engine for usage that its client did not ask for.
	UsageSample int
	// Fallbacks is how many further workers a gateway is given for each request.
	Fallbacks int
	// MaxReferred bounds the requests that gateways have open. Zero means a default.
	MaxReferred int
	// MaxConnections is the bound on those of the front door. Zero means none.
	MaxConnections int
	// Forward lists further paths to send to workers. Each has passed CheckForward.
	Forward []string
	Access
	Tracing
}

// A Proxy is the http.Handler of the front door.
type Proxy struct {
	Config
	Parts
	mux, referrals *http.ServeMux
	holders        *holders
	lobby          *lobby
	// via names this router in the Via header, by which it knows a request that has come round again.
	via       string
	bodyBytes atomic.Int64
	awaited   atomic.Int32  // Large bodies that are still arriving.
	streams   atomic.Uint64 // Those that could have been sampled for usage.
	referred  atomic.Int64  // Requests that gateways have open.
	draining  draining
	freeing   freeing
}

// New returns a front door for the fleet. The caller closes it.
func New(cfg Config, parts Parts) *Proxy {
	cfg.MaxBodyMemory = max(cfg.MaxBodyMemory, cfg.MaxBody)
	cfg.MaxReferred = cmp.Or(cfg.MaxReferred, defaultMaxReferred)
	p := &Proxy{Config: cfg, Parts: parts, via: "1.1 stoker-" + rand.Text()[:12], mux: http.NewServeMux(), holders: newHolders(parts.Fleet)}
	p.freeing.ctx, p.freeing.stop = context.WithCancel(context.Background())
	p.referrals, p.lobby = http.NewServeMux(), newLobby(&cfg)
	for _, e := range withForwarded(cfg.Forward) {
		serve := func(w http.ResponseWriter, r *http.Request) { p.serve(&e, w, r) }
		p.mux.HandleFunc(e.pattern, func(w http.ResponseWriter, r *http.Request) {
			if e.is(unknown) && (r.Method == http.MethodHead || wantsWebSocket(r)) { // A pattern for GET takes both.
				p.unknownRoute(w, r)
			} else {
				p.serve(&e, w, r)
			}
		})
		p.referrals.HandleFunc(e.pattern, serve)
	}
	p.referrals.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) { p.serve(&otherRoute, w, r) })
	p.mux.HandleFunc("GET /v1/models", p.models)
	p.mux.HandleFunc("GET /v1/models/{model...}", p.models)
	p.mux.HandleFunc("GET /health", p.health)
	p.mux.HandleFunc("GET /live", func(http.ResponseWriter, *http.Request) {})
	p.mux.HandleFunc("/", p.unknownRoute)
	return p
}

func (p *Proxy) ServeHTTP(w http.ResponseWriter, r *http.Request) { p.mux.ServeHTTP(w, r) }

func (p *Proxy) unknownRoute(w http.ResponseWriter, r *http.Request) {
	if wantsWebSocket(r) {
		errWebSocket.write(w, openAI)
		return
	}
	if slices.Contains(p.Forward, r.URL.Path) && !slices.Contains(forwardedMethods, r.Method) {
		w.Header().Set("Allow", strings.Join(forwardedMethods, ", "))
		fail(http.StatusMethodNotAllowed, "method_not_allowed", "%s does not take %.20s", r.URL.Path, r.Method).write(w, openAI)
		return
	}
	for _, e := range endpoints {
		if e.pattern == "POST "+r.URL.Path {
			w.Header().Set("Allow", http.MethodPost)
			fail(http.StatusMethodNotAllowed, "method_not_allowed", "%s takes POST", r.URL.Path).write(w, e.family)
			return
		}
	}
	d := openAI
	if strings.HasPrefix(r.URL.Path, "/v1/messages/") {
		d = anthropic
	}
	fail(http.StatusNotFound, "unknown_route", "there is no route %.20s %.200q; the router's --forward can add one", r.Method, r.URL.Path).write(w, d)
}
