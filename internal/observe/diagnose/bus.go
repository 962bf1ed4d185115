package diagnose

import (
	"context"

	"github.com/stoker-llm/stoker/internal/agent/wire"
	"github.com/stoker-llm/stoker/internal/bus"
)

// fleetNames holds the router's own fleet, and another whose agents it hears, if any.
type fleetNames struct{ ours, other string }

// WatchBus listens for the agents of other fleets for as long as hasAgents
// reports false. It must not be called after Close.
func (d *Doctor) WatchBus(b *bus.Bus, hasAgents func() bool) {
	d.every(steadyPolls*d.fleet.PollInterval, func() {
		heard := fleetNames{ours: b.Fleet()}
		// A router with workers of its own may be on a shared bus only to meet its replicas.
		if !hasAgents() && (b.URL() != "" || len(d.fleet.Workers()) == 0) {
			ctx, cancel := context.WithTimeout(d.ctx, 2*wire.Heartbeat)
			defer cancel()
			if name := b.Overhear(ctx, wire.ReportSubject); name != heard.ours {
				heard.other = name
			}
		}
		d.mu.Lock()
		defer d.mu.Unlock()
		d.fleets = heard
	})
}
