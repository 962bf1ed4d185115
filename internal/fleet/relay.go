package fleet

import (
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/kv"
)

// A Relay takes what a fleet learns of its engines, in an agent, which routes
// nothing itself. Its methods are called from several goroutines.
type Relay interface {
	// Apply and Reset are as in engine.Sink.
	Apply(events []kv.Event)
	Reset(rank uint32)
	Load(gauge.Load)
	// Changed says that a worker's Status has. It must not call the fleet.
	Changed()
}

// A record is the router's record of a worker, unless a relay diverts what is meant for it.
type record struct {
	*route.Worker
	relay Relay
}

func (r record) Apply(now time.Time, events []kv.Event) {
	if r.relay != nil {
		r.relay.Apply(events)
	} else {
		r.Worker.Apply(now, events)
	}
}

func (r record) ResetRank(rank uint32) {
	if r.relay != nil {
		r.relay.Reset(rank)
	} else {
		r.Worker.ResetRank(rank)
	}
}

func (r record) takeLoad(load gauge.Load) {
	if r.relay != nil {
		r.relay.Load(load)
	} else {
		r.ReportLoad(time.Now(), load)
	}
}
