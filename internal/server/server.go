// Package server puts a router together: fleet, front door and admin port.
package server

import (
	"fmt"
	"log/slog"
	"net/http"
	"slices"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"

	"github.com/stoker-llm/stoker/internal/admin"
	"github.com/stoker-llm/stoker/internal/bus"
	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/fleet/discovery"
	"github.com/stoker-llm/stoker/internal/fleet/roster"
	"github.com/stoker-llm/stoker/internal/observe/activity"
	"github.com/stoker-llm/stoker/internal/observe/diagnose"
	"github.com/stoker-llm/stoker/internal/proxy"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/route/replica"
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
	Security
	Drain
	Log *slog.Logger
	// Closers run, last first, when the server has closed or has failed to start.
	Closers []func()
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

	drain        Drain
	proxy        *proxy.Proxy
	closers      []func()
	front, admin *http.Server
	serving      sync.WaitGroup
	discovery    *discovery.Watcher
	link         *replica.Link
}

// Start binds both ports and serves until Shutdown.
func Start(cfg Config) (_ *Server, err error) {
	cfg.Fleet.Log, cfg.Fleet.FrozenTimeout = cfg.Log, cfg.Proxy.StreamIdleTimeout
	s := &Server{drain: cfg.Drain, closers: cfg.Closers}
	defer func() {
		if err != nil {
			s.Close()
		}
	}()
	if cfg.Fleet.Router, err = route.New(cfg.Route); err != nil {
		return nil, err
	}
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
	doctor := diagnose.Start(s.Fleet, metrics, cfg.Log)
	recent := activity.Watch(activity.Config{Policy: cfg.Route.Policy, Stats: cfg.Fleet.Router.Stats, Tokens: doctor.Total})
	s.closers = append(s.closers, recent.Close, doctor.Close)
	cfg.Proxy.Observers = append(cfg.Proxy.Observers, recent.Observe, doctor.Observe)
	s.proxy = proxy.New(cfg.Proxy)
	if err := s.listenFront(&cfg, s.proxy); err != nil {
		return nil, fmt.Errorf("--listen: %w", err)
	}
	routes := admin.New(admin.Config{Fleet: s.Fleet, Recorder: cfg.Proxy.Recorder, Activity: recent, Doctor: doctor, Metrics: metrics, MaxBody: cfg.Proxy.MaxBody})
	if err := s.listenAdmin(&cfg, routes); err != nil {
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
		doctor.WatchBus(s.Bus, func() bool { return s.Roster.Stats().Workers > 0 })
	}
	return s, nil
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
	for _, closer := range slices.Backward(s.closers) {
		closer()
	}
	s.closers = nil
}
