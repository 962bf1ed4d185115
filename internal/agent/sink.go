package agent

import (
	"cmp"
	"math"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/engine/monitor"
	"github.com/stoker-llm/stoker/kv"
)

// A sink passes on to the reporter what the monitor finds.
type sink struct{ *Agent }

func (a sink) Apply(events []kv.Event) {
	a.publisher.Update(func(r *Reporter) {
		r.Apply(events)
		if !a.heard {
			a.heard = true
			a.register(r)
		}
	})
}

func (a sink) Reset(rank uint32) { a.publisher.Update(func(r *Reporter) { r.Reset(rank) }) }

func (a sink) Store(store gauge.Store) { a.publisher.Update(func(r *Reporter) { r.SetStore(store) }) }

func (a sink) Describe(d monitor.Description) {
	a.publisher.Update(func(r *Reporter) {
		a.description = d
		a.register(r)
	})
}

func (a sink) Health(health gauge.Health) {
	a.publisher.Update(func(r *Reporter) {
		if health.Fault != gauge.NoFault && a.health.Fault == gauge.NoFault {
			a.config.Log.Warn("worker is down, and requests avoid it", "worker", a.config.Worker.ID, "error", health.Problem)
		}
		a.health = health
		a.register(r)
	})
}

func (a sink) Load(load gauge.Load) {
	a.publisher.Update(func(r *Reporter) {
		if !a.pushesLoad {
			r.SetLoad(a.complete(load))
		}
	})
}

func (a sink) WantsLoad() (draining bool) {
	a.publisher.Read(func(*Reporter) { draining = a.draining })
	return draining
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
