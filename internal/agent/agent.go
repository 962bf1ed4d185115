// Package agent runs beside one engine, and tells every router on the bus what
// the engine serves, what its cache holds and how loaded it is.
package agent

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"log/slog"
	"math"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"sync"
	"time"

	"github.com/stoker-llm/stoker/internal/agent/wire"
	"github.com/stoker-llm/stoker/internal/bus"
	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/kv"
)

// Config describes an agent.
type Config struct {
	Worker engine.Spec
	Bus    bus.Config
	// Listen is the address of the agent's own routes, or empty for none.
	Listen string
	// EngineTLS and PollInterval are as in fleet.Config.
	EngineTLS    *tls.Config
	PollInterval time.Duration
	Log          *slog.Logger
}

// An Agent is a running agent.
type Agent struct {
	// URL is that of the agent's own routes, or empty.
	URL string

	config    Config
	bus       *bus.Bus
	publisher *Publisher
	fleet     *fleet.Fleet
	worker    *fleet.Worker
	server    *http.Server
	changed   chan struct{}
	stop      context.CancelFunc
	tasks     sync.WaitGroup

	// These are guarded by the publisher's lock.
	registration    wire.Registration // As last made.
	serving         bool
	draining        bool
	pushedBlockSize int // 0 until the engine has pushed blocks.
	pushesLoad      bool
}

// Start returns at once: neither the engine nor the bus need be up yet.
func Start(cfg Config) (_ *Agent, err error) {
	a := &Agent{config: cfg, changed: make(chan struct{}, 1)}
	var ctx context.Context
	ctx, a.stop = context.WithCancel(context.Background())
	defer func() {
		if err != nil {
			a.Close()
		}
	}()
	if a.bus, err = bus.Open(cfg.Bus, "stoker agent "+cfg.Worker.ID, cfg.Log); err != nil {
		return nil, err
	}
	a.bus.OnConnect(a.checkAdvertised)
	if a.publisher, err = Publish(a.bus); err != nil {
		return nil, err
	}
	router, err := route.New(route.Config{})
	if err != nil {
		return nil, err
	}
	a.fleet = fleet.New(fleet.Config{Router: router, Relay: relay{a}, EngineTLS: cfg.EngineTLS, PollInterval: cfg.PollInterval, Log: cfg.Log})
	if a.worker, err = a.fleet.Add(cfg.Worker); err != nil {
		return nil, err
	}
	if cfg.Listen != "" {
		listener, err := net.Listen("tcp", cfg.Listen)
		if err != nil {
			return nil, fmt.Errorf("--listen: %w", err)
		}
		a.URL = "http://" + listener.Addr().String()
		a.server = &http.Server{Handler: a.routes(), ReadTimeout: time.Minute, MaxHeaderBytes: 64 << 10}
		a.tasks.Go(func() { _ = a.server.Serve(listener) }) // It ends with Close.
	}
	a.tasks.Go(func() { a.follow(ctx) })
	return a, nil
}

// checkAdvertised warns of a URL that routers on other machines would take for their own.
func (a *Agent) checkAdvertised() {
	server, err := netip.ParseAddrPort(a.bus.Conn().ConnectedAddr())
	advertised, _ := url.Parse(a.config.Worker.Advertise) // ParseSpec has checked it.
	if err != nil || server.Addr().IsLoopback() {
		return
	}
	if host := net.ParseIP(advertised.Hostname()); host.IsLoopback() || host.IsUnspecified() || advertised.Hostname() == "localhost" {
		a.config.Log.Warn("only routers on this machine can reach the worker; add advertise=URL to --worker", "url", a.config.Worker.Advertise)
	}
}

// Instance returns the id of this life of the agent.
func (a *Agent) Instance() wire.Instance { return a.publisher.Instance }

// follow keeps the worker registered, as it is now, for as long as it is healthy.
func (a *Agent) follow(ctx context.Context) {
	started := time.Now().UnixNano()
	for {
		select {
		case <-ctx.Done():
			return
		case <-a.changed:
		}
		status := a.worker.Status()
		info := status.Info
		info.BlockSize, info.Eagle = status.BlockSize, status.Eagle
		a.publisher.Update(func(r *Reporter) {
			if a.pushedBlockSize != 0 {
				info.BlockSize, info.Eagle, status.Events = a.pushedBlockSize, false, true
				info.Warnings, info.Feed = nil, engine.FeedHealth{}
			}
			if a.serving = status.State == fleet.Ready && !a.draining; a.serving {
				a.registration = wire.Register(a.config.Worker, info, status.Events)
				a.registration.Started = started
				r.Register(a.registration)
			} else {
				r.Withdraw()
			}
		})
	}
}

// Drain has the routers send no more requests, and waits until the engine has
// none or ctx ends. It reports whether the engine finished.
func (a *Agent) Drain(ctx context.Context) bool {
	var wasServing bool
	a.publisher.Update(func(r *Reporter) {
		wasServing, a.serving, a.draining = a.serving, false, true
		r.Withdraw()
	})
	// The first reading that counts is one begun after the routers have heard.
	settle := 2 * a.fleet.PollInterval
	for wait := settle; wasServing; wait = settle / 20 {
		select {
		case <-ctx.Done():
			return false
		case <-time.After(wait):
		}
		requests := 0
		for _, load := range a.loads() {
			requests += load.Running + load.Waiting
		}
		if requests == 0 || a.worker.Status().State != fleet.Ready {
			break
		}
	}
	return true
}

func (a *Agent) loads() (loads []gauge.Load) {
	a.publisher.Read(func(r *Reporter) { loads = r.Loads() })
	return loads
}

// Close stops the agent. Without Drain, routers keep the worker until its lease ends.
func (a *Agent) Close() {
	a.stop()
	if a.server != nil {
		a.server.Close()
	}
	a.tasks.Wait()
	if a.fleet != nil {
		a.fleet.Close()
	}
	if a.publisher != nil {
		a.publisher.Close()
	}
	if a.bus != nil {
		a.bus.Close()
	}
}

// relay takes what the fleet learns of the engine.
type relay struct{ *Agent }

func (a relay) Apply(events []kv.Event) { a.publisher.Update(func(r *Reporter) { r.Apply(events) }) }
func (a relay) Reset(rank uint32)       { a.publisher.Update(func(r *Reporter) { r.Reset(rank) }) }

func (a relay) Changed() {
	select {
	case a.changed <- struct{}{}:
	default:
	}
}

func (a relay) Load(load gauge.Load) {
	a.publisher.Update(func(r *Reporter) {
		if !a.pushesLoad {
			r.SetLoad(a.complete(load))
		}
	})
}

// complete fills in the fields of a load that follow from the others and from the registration.
func (a *Agent) complete(load gauge.Load) gauge.Load {
	load.Slots = cmp.Or(load.Slots, a.registration.Slots)
	load.TotalBlocks = cmp.Or(load.TotalBlocks, a.registration.CacheTokens/max(a.registration.BlockSize, 1))
	switch {
	case load.ActiveBlocks == 0 && load.KVUsage > 0:
		load.ActiveBlocks = int(math.Round(load.KVUsage * float64(load.TotalBlocks)))
	case load.ActiveBlocks > 0 && load.KVUsage < 0 && load.TotalBlocks > 0:
		load.KVUsage = min(float64(load.ActiveBlocks)/float64(load.TotalBlocks), 1)
	}
	return load
}
