// Package server puts a router together: fleet, dispatcher, front door and admin port.
package server

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"

	"github.com/stoker-llm/stoker/internal/access"
	"github.com/stoker-llm/stoker/internal/admin"
	"github.com/stoker-llm/stoker/internal/bus"
	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/dispatch/realtime"
	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/fleet/catalog"
	"github.com/stoker-llm/stoker/internal/fleet/discovery"
	"github.com/stoker-llm/stoker/internal/fleet/kube"
	"github.com/stoker-llm/stoker/internal/fleet/roster"
	"github.com/stoker-llm/stoker/internal/fleet/rules"
	"github.com/stoker-llm/stoker/internal/observe/activity"
	"github.com/stoker-llm/stoker/internal/observe/diagnose"
	"github.com/stoker-llm/stoker/internal/observe/metrics"
	"github.com/stoker-llm/stoker/internal/observe/scale/live"
	"github.com/stoker-llm/stoker/internal/proxy"
	"github.com/stoker-llm/stoker/internal/proxy/picker"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/route/replica"
	"github.com/stoker-llm/stoker/internal/sim/workload"
)

// A Server is a running router.
type Server struct {
	// URL is the front door's, and AdminURL the admin port's.
	URL, AdminURL string
	Fleet         *fleet.Fleet
	Doctor        *diagnose.Doctor
	// Bus is nil unless the configuration names one.
	Bus *bus.Bus
	// Roster follows the agents on the bus, and is nil without one.
	Roster *roster.Service
	// Picker is nil unless the configuration gives it an address.
	Picker *picker.Server
	// Pods is nil unless the configuration selects some.
	Pods *kube.Watcher

	drain        Drain
	proxy        *proxy.Proxy
	dispatcher   *realtime.Dispatcher
	closers      []func()
	front, admin *http.Server
	serving      sync.WaitGroup
	discovery    *discovery.Watcher
	link         *replica.Link
	scaler       *live.Service
}

// Start binds both ports and serves until Shutdown.
func Start(cfg Config) (_ *Server, err error) {
	s := &Server{drain: cfg.Drain, closers: slices.Clone(cfg.Closers)}
	defer func() {
		if err != nil {
			s.Close()
		}
	}()
	router, err := route.New(cfg.Route)
	if err != nil {
		return nil, err
	}
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	if cfg.Proxy.Keyring != nil {
		registry.MustRegister(cfg.Proxy.Keyring)
	}
	var shared *replica.Replica
	var peers dispatch.Peers
	if cfg.Bus.Enabled() {
		if err := s.joinBus(&cfg, router); err != nil {
			return nil, err
		}
		shared, peers = s.link.Replica, s.link
		registry.MustRegister(s.Bus, s.link)
	}
	settings := cfg.Fleet
	settings.FrozenTimeout, settings.Wake = cfg.Proxy.StreamIdleTimeout, cfg.wake()
	if s.Bus != nil {
		settings.Agents = roster.Agents(s.Bus)
	}
	s.Fleet = fleet.New(settings, router, cfg.Log)
	s.Fleet.SetEngineKey(cfg.EngineKey)
	if cfg.EngineKeyFile != "" {
		if err := cfg.Files.Secret("--engine-api-key-file", cfg.EngineKeyFile, s.Fleet.SetEngineKey); err != nil {
			return nil, err
		}
	}
	book := rules.NewBook(router, s.Fleet.Catalog)
	if cfg.RulesFile != "" {
		if err := book.Follow(cfg.Files, cfg.RulesFile); err != nil {
			return nil, err
		}
	}

	requests := metrics.New(registry, s.Fleet.Catalog.Serves)
	models := metrics.NewModels(s.Fleet.Catalog, router)
	registry.MustRegister(models)
	s.Doctor = diagnose.Start(s.Fleet, registry, cfg.Log)
	recent := activity.Watch(activity.Config{Policy: cfg.Route.Policy, Stats: router.Stats, Tokens: s.Doctor.Total, Expects: s.Fleet.Catalog.Expects})
	s.closers = append(s.closers, recent.Close, s.Doctor.Close)
	observers := []func(*dispatch.Report){requests.Observe, models.Observe, recent.Observe, catalog.Audit, s.Doctor.Observe, recordTo(cfg.Recorder, router)}
	if cfg.Observer != nil {
		observers = append(observers, cfg.Observer)
	}
	s.dispatcher = realtime.Start(dispatch.Config{
		Router: router, Replica: shared, Peers: peers, Catalog: s.Fleet.Catalog, Lives: s.Fleet.Lives, Limits: cfg.Recovery, Meter: requests, Log: cfg.Log,
		Observers: observers,
	})
	s.Doctor.WatchLacks(s.dispatcher.Lacks)
	s.Doctor.WatchRules(func() []rules.Problem { return book.Problems(cfg.Proxy.Keyring) })
	if s.link != nil {
		if err := s.link.Listen(s.Bus, func(message []byte) error { return s.dispatcher.Hear(time.Now(), message) }); err != nil {
			return nil, err
		}
	}
	cfg.Proxy.MaxReferred, cfg.Proxy.MaxConnections = cfg.MaxConnections, cmp.Or(cfg.MaxConnections, access.DefaultConnections())
	s.proxy = proxy.New(cfg.Proxy, proxy.Parts{Fleet: s.Fleet, Rules: book, Dispatcher: s.dispatcher, Log: cfg.Log})
	if err := s.listenFront(&cfg, s.proxy, registry); err != nil {
		return nil, fmt.Errorf("--listen: %w", err)
	}
	if err := s.listenPicker(&cfg); err != nil {
		return nil, fmt.Errorf("--picker: %w", err)
	}
	sources, err := s.openSources(&cfg)
	if err != nil {
		return nil, err
	}
	if err := s.startScaler(&cfg); err != nil {
		return nil, err
	}
	registry.MustRegister(s.scaler)
	routes := admin.New(admin.Config{Fleet: s.Fleet, Rules: book, Scaler: s.scaler, Recorder: cfg.Recorder, Activity: recent, Running: s.proxy.Running, Doctor: s.Doctor, Metrics: registry, MaxBody: cfg.Proxy.MaxBody})
	if err := s.listenAdmin(&cfg, routes); err != nil {
		return nil, fmt.Errorf("--admin: %w", err)
	}
	for _, spec := range cfg.Workers {
		if _, err := s.Fleet.Add(spec); err != nil {
			return nil, err
		}
	}
	if len(sources) > 0 {
		s.discovery = discovery.Start(sources, s.Fleet, cfg.Log)
		registry.MustRegister(s.discovery.Metrics())
	}
	if s.Bus != nil {
		s.Roster, err = roster.Start(s.Bus, s.Fleet, cfg.Log)
		if err != nil {
			return nil, err
		}
		registry.MustRegister(s.Roster)
		s.Doctor.WatchBus(s.Bus, func() bool { return s.Roster.Stats().Workers > 0 })
	}
	return s, nil
}

func (s *Server) joinBus(cfg *Config, router *route.Router) (err error) {
	s.Bus, err = bus.Open(cfg.Bus, "stoker router", cfg.Log)
	if err == nil {
		s.link, err = replica.Join(s.Bus, router)
	}
	return err
}

// recordTo returns the observer that writes served generations to a trace. A nil recorder writes none.
func recordTo(recorder *workload.Recorder, router *route.Router) func(*dispatch.Report) {
	return func(r *dispatch.Report) {
		if recorder == nil || !r.Served || r.Request.Light || len(r.Request.Prompts) == 0 {
			return
		}
		p := r.Request.Prompts[0]
		s := workload.Served{
			Arrival: r.Arrived, Model: p.Space.Model, Hashes: p.Hashes,
			InputTokens: p.Tokens, OutputTokens: r.OutputTokens, CachedTokens: r.CachedTokens,
		}
		s.BlockSize = p.Space.BlockSize
		s.Ranks, s.CacheTokens = router.Caches(p.Space)
		if res := r.Reservation; res != nil && r.Migrations == 0 {
			s.CachedTokens = max(s.CachedTokens, res.HeldTokens, res.ElsewhereTokens)
		}
		recorder.Record(s)
	}
}

// Close stops the router at once.
func (s *Server) Close() {
	for _, server := range []*http.Server{s.front, s.admin} {
		if server != nil {
			server.Close()
		}
	}
	s.Picker.Close()
	s.serving.Wait()
	if s.proxy != nil {
		s.proxy.Close()
	}
	if s.scaler != nil {
		s.scaler.Close()
	}
	if s.discovery != nil {
		s.discovery.Close()
	}
	if s.Roster != nil {
		s.Roster.Close()
	}
	if s.Fleet != nil {
		s.Fleet.Close()
	}
	if s.dispatcher != nil {
		s.dispatcher.Close()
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
