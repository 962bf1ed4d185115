// Package server puts a router together: fleet, front door and admin port.
package server

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"

	"github.com/stoker-llm/stoker/internal/admin"
	"github.com/stoker-llm/stoker/internal/bus"
	"github.com/stoker-llm/stoker/internal/discovery"
	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/leanconn"
	"github.com/stoker-llm/stoker/internal/proxy"
	"github.com/stoker-llm/stoker/internal/replica"
	"github.com/stoker-llm/stoker/internal/roster"
	"github.com/stoker-llm/stoker/internal/route"
)

const (
	maxHeaderBytes = 64 << 10
	headerTimeout  = 30 * time.Second
	idleTimeout    = 5 * time.Minute
)

// Config describes a router. Start fills in the fields of Fleet and Proxy that join the parts.
type Config struct {
	Listen, Admin string
	Workers       []engine.Spec
	Discovery     discovery.Config
	Route         route.Config
	Fleet         fleet.Config
	Proxy         proxy.Config
	Bus           bus.Config
	// EngineKey is the API key of the engines that agents register, or empty.
	EngineKey string
	Log       *slog.Logger
}

// A Server is a running router.
type Server struct {
	// URL is the front door's, and AdminURL the admin port's.
	URL, AdminURL string
	Fleet         *fleet.Fleet
	// Bus is nil unless the configuration names one.
	Bus *bus.Bus
	// Roster follows the agents on the bus, and is nil without one.
	Roster *roster.Service

	front, admin *http.Server
	serving      sync.WaitGroup
	discovery    *discovery.Watcher
	link         *replica.Link
}

// Start binds both ports and serves until Shutdown.
func Start(cfg Config) (_ *Server, err error) {
	if cfg.Fleet.Router, err = route.New(cfg.Route); err != nil {
		return nil, err
	}
	cfg.Fleet.Log, cfg.Fleet.FrozenTimeout = cfg.Log, cfg.Proxy.StreamIdleTimeout
	s := &Server{}
	defer func() {
		if err != nil {
			s.Close()
		}
	}()
	metrics := prometheus.NewRegistry()
	metrics.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	if cfg.Bus.Enabled() {
		if s.Bus, err = bus.Open(cfg.Bus, "stoker router", cfg.Log); err != nil {
			return nil, err
		}
		if s.link, err = replica.Join(s.Bus, cfg.Fleet.Router); err != nil {
			return nil, err
		}
		cfg.Fleet.Replica = s.link.Replica
		metrics.MustRegister(s.Bus, s.link)
	}
	s.Fleet = fleet.New(cfg.Fleet)
	cfg.Proxy.Fleet, cfg.Proxy.Metrics, cfg.Proxy.Log = s.Fleet, metrics, cfg.Log
	if s.front, s.URL, err = s.listen(cfg.Listen, proxy.New(cfg.Proxy), cfg.Log); err != nil {
		return nil, fmt.Errorf("--listen: %w", err)
	}
	routes := admin.New(admin.Config{Fleet: s.Fleet, Recorder: cfg.Proxy.Recorder, Metrics: metrics, MaxBody: cfg.Proxy.MaxBody})
	if s.admin, s.AdminURL, err = s.listen(cfg.Admin, routes, cfg.Log); err != nil {
		return nil, fmt.Errorf("--admin: %w", err)
	}
	for _, spec := range cfg.Workers {
		if _, err := s.Fleet.Add(spec); err != nil {
			return nil, err
		}
	}
	if cfg.Discovery.Enabled() {
		if s.discovery, err = discovery.Start(cfg.Discovery, s.Fleet, cfg.Log); err != nil {
			return nil, fmt.Errorf("--workers-file: %w", err)
		}
		metrics.MustRegister(s.discovery.Metrics())
	}
	if s.Bus != nil {
		if s.Roster, err = roster.Start(s.Bus, s.Fleet, cfg.EngineKey, cfg.Log); err != nil {
			return nil, err
		}
		metrics.MustRegister(s.Roster)
	}
	return s, nil
}

func (s *Server) listen(address string, handler http.Handler, log *slog.Logger) (*http.Server, string, error) {
	if address == "" { // It would mean every interface.
		return nil, "", errors.New("the address is empty")
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, "", err
	}
	server := &http.Server{
		Handler: handler, ErrorLog: slog.NewLogLogger(log.Handler(), slog.LevelWarn),
		MaxHeaderBytes: maxHeaderBytes, ReadHeaderTimeout: headerTimeout, IdleTimeout: idleTimeout,
	}
	s.serving.Go(func() {
		if err := server.Serve(leanconn.Listener{Listener: listener}); err != http.ErrServerClosed {
			log.Error("stopped listening", "address", address, "error", err)
		}
	})
	return server, "http://" + listener.Addr().String(), nil
}

// Shutdown stops taking requests, lets those that have begun finish until ctx
// ends, and then closes everything. It reports whether all did finish.
func (s *Server) Shutdown(ctx context.Context) bool {
	defer s.Close()
	return s.front.Shutdown(ctx) == nil
}

// Close stops the router at once.
func (s *Server) Close() {
	for _, server := range []*http.Server{s.front, s.admin} {
		if server != nil {
			server.Close()
		}
	}
	s.serving.Wait()
	if s.discovery != nil {
		s.discovery.Close()
	}
	if s.Roster != nil {
		s.Roster.Close()
	}
	if s.Fleet != nil {
		s.Fleet.Close()
	}
	if s.link != nil {
		s.link.Close()
	}
	if s.Bus != nil {
		s.Bus.Close()
	}
}
