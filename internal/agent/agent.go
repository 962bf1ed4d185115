// Package agent runs beside one engine, and tells every router on the bus what
// the engine's monitor finds: what it serves, how healthy and how loaded it is,
// and what its cache holds.
package agent

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"sync"
	"time"

	"github.com/stoker-llm/stoker/internal/access"
	"github.com/stoker-llm/stoker/internal/agent/wire"
	"github.com/stoker-llm/stoker/internal/bus"
	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/engine/monitor"
	"github.com/stoker-llm/stoker/internal/util/pause"
)

// stalledStore is how long a hint may take to reach the store before the next is taken up.
const stalledStore = 50 * time.Millisecond

// Config describes an agent.
type Config struct {
	Worker engine.Spec
	Bus    bus.Config
	// Listen is the address of the agent's own routes, or empty for none.
	Listen string
	// Access guards that port. With no tokens it is open to all.
	Access access.Admin
	// Tokenizer, if set, is the folder or hub name to hand routers in place of the one that the engine names.
	Tokenizer string
	// EngineTLS, if set, is used with an engine whose URL is https.
	EngineTLS *tls.Config
	// PollInterval is the monitor's Interval.
	PollInterval time.Duration
	Log          *slog.Logger
}

// An Agent is a running agent.
type Agent struct {
	// URL is that of the agent's own routes, or empty.
	URL string

	config    Config
	started   time.Time
	bus       *bus.Bus
	publisher *Publisher
	client    *http.Client
	monitor   *monitor.Monitor
	server    *http.Server
	stop      context.CancelFunc
	tasks     sync.WaitGroup

	// These are guarded by the publisher's lock.
	description     monitor.Description // It has no models until the engine has been healthy.
	health          gauge.Health
	registration    wire.Registration // As last made.
	draining        bool
	pushedBlockSize int // 0 until the engine has pushed blocks.
	pushesLoad      bool
	heard           bool // The monitor has passed on events.
	warned          bool // That the registration is too large.
}

// Start returns at once: neither the engine nor the bus need be up yet.
func Start(cfg Config) (_ *Agent, err error) {
	cfg.PollInterval = cmp.Or(cfg.PollInterval, monitor.DefaultInterval)
	a := &Agent{config: cfg, started: time.Now(), client: engine.NewHTTPClient(cfg.EngineTLS)}
	var ctx context.Context
	ctx, a.stop = context.WithCancel(context.Background())
	defer func() {
		if err != nil {
			a.Close()
		}
	}()
	a.bus, err = bus.Open(cfg.Bus, "stoker agent "+cfg.Worker.ID, cfg.Log)
	if err != nil {
		return nil, err
	}
	a.bus.OnConnect(a.checkAdvertised)
	a.publisher, err = Publish(a.bus)
	if err != nil {
		return nil, err
	}
	if err := a.lend(ctx); err != nil {
		return nil, err
	}
	a.monitor = monitor.New(monitor.Config{
		Client: engine.NewClient(cfg.Worker, a.client), Sink: sink{a},
		Interval: cfg.PollInterval, Threads: engine.NewThreads(0), Log: cfg.Log.With("worker", cfg.Worker.ID),
	})
	if cfg.Worker.Store != "" {
		if _, err := a.bus.Subscribe(a.bus.Subject(wire.PrefetchSubject, a.Instance().String()), a.prefetch); err != nil {
			return nil, err
		}
	}
	if cfg.Listen != "" {
		cfg.Access.Open = true
		port, err := cfg.Access.Listen(cfg.Listen, cfg.Log)
		if err != nil {
			return nil, fmt.Errorf("--listen: %w", err)
		}
		a.server, a.URL = port.Server, port.URL
		a.tasks.Go(func() { port.Serve(a.routes()) })
	}
	a.tasks.Go(func() { a.monitor.Run(ctx) })
	return a, nil
}

// prefetch passes a router's hint to the engine's store, and then gives the receipt for which the router holds the request.
func (a *Agent) prefetch(m bus.Message) error {
	hint, err := gauge.ParsePrefetch(m.Payload)
	if err != nil {
		return err
	}
	if gone := a.monitor.Prefetch(hint); gone != nil {
		pause.OrWake(context.Background(), stalledStore, gone)
	}
	if m.Reply != "" {
		_ = a.bus.Publish(m.Reply, nil) // The router does not wait long.
	}
	return nil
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

// registered reports whether routers should know of the worker. They judge its
// health themselves, but nothing can be served by one that takes no connections.
func (a *Agent) registered() bool {
	return len(a.description.Info.Models) > 0 && !a.draining && a.health.Fault != gauge.Closed
}

// register brings the reporter up to date with the engine.
func (a *Agent) register(r *Reporter) {
	if !a.registered() {
		r.Withdraw()
		return
	}
	d := a.description
	if a.pushedBlockSize != 0 {
		d.BlockSize, d.Eagle, d.Hybrid, d.Events = a.pushedBlockSize, false, gauge.Hybrid{}, true
		d.Info.Warnings, d.Info.Feed = nil, engine.FeedHealth{}
	}
	a.registration = wire.Register(a.config.Worker, d)
	a.registration.Started, a.registration.Health = a.started.UnixNano(), a.health
	a.registration.Partial = a.partialRanks(r, &d)
	a.registration.Guessed = d.Info.BlockSize == 0 && a.pushedBlockSize == 0 && !a.heard
	if err := r.Unsendable(); err != nil && !a.warned {
		a.config.Log.Error("routers cannot be told of the worker", "error", err)
		a.warned = true
	}
	r.Register(a.registration)
}

// partialRanks lists the ranks of which an earlier agent may have told routers more than this one knows.
func (a *Agent) partialRanks(r *Reporter, d *monitor.Description) (ranks []uint32) {
	for rank := range uint32(d.Info.Ranks) {
		if !a.monitor.Whole(rank) && r.Partial(rank, d.Info.CapacityTokens/d.BlockSize) {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

// Drain has the routers send no more requests, and waits until the engine has
// none or ctx ends. It reports whether the engine finished.
func (a *Agent) Drain(ctx context.Context) bool {
	var busy bool
	a.publisher.Update(func(r *Reporter) {
		busy, a.draining = a.registered() && a.health.Fault == gauge.NoFault, true
		a.register(r)
	})
	// The first reading that counts is one begun after the routers have heard.
	settle := 2 * a.config.PollInterval
	for wait := settle; busy; wait = settle / 20 {
		if !pause.For(ctx, wait) {
			return false
		}
		a.publisher.Read(func(r *Reporter) {
			requests := 0
			for _, load := range r.Loads() {
				requests += load.Running + load.Waiting
			}
			busy = requests > 0 && a.health.Fault == gauge.NoFault
		})
	}
	return true
}

func (a *Agent) loads() (loads []gauge.Load) {
	a.publisher.Read(func(r *Reporter) { loads = r.Loads() })
	return loads
}

// Close stops the agent. Without Drain, routers keep the worker for as long as its engine answers.
func (a *Agent) Close() {
	a.stop()
	if a.server != nil {
		a.server.Close()
	}
	a.tasks.Wait()
	a.client.CloseIdleConnections()
	if a.publisher != nil {
		a.publisher.Close()
	}
	if a.bus != nil {
		a.bus.Close()
	}
}
