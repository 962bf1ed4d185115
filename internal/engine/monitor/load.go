package monitor

import (
	"cmp"
	"context"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/util/pause"
)

// pollLoad reads the engine's load until ctx ends, or a reading shows that it has restarted.
func (m *Monitor) pollLoad(ctx context.Context, info *engine.Info) {
	started, ranks := info.Started, info.Ranks
	var rest rest
	for pause.For(ctx, m.config.Interval) {
		if info.Naps && !m.disturbs(ctx, &rest) {
			continue
		}
		loads, err := m.config.Client.Loads(ctx)
		if err != nil && ctx.Err() == nil {
			m.config.Log.Debug("cannot read the load", "error", err) // The router's own counts still serve.
			m.doubted.Store(true)
		}
		if len(loads) > 0 && len(loads) != ranks {
			ranks = len(loads)
			m.doubted.Store(true)
		}
		for _, load := range loads {
			if started = cmp.Or(started, load.Started); !load.Started.IsZero() && !load.Started.Equal(started) {
				return
			}
			if load.Role != gauge.NoRole && load.Role != info.Pairing.Role {
				m.doubted.Store(true)
			}
			if load.Running+load.Waiting > 0 {
				rest.polls = 0
			}
			m.checker.note((*Checks).SignOfLife)
			if int(load.Rank) < info.Ranks {
				m.config.Sink.Load(load)
			}
		}
		m.checkFeed()
		if why, known := m.suspended(ctx, info); known {
			m.checker.update(func(c *Checks) { c.Suspended, c.alive = why, c.alive || why != "" })
		}
	}
}

// suspended is engine.Client.Suspended, with a wait that does not hold up the readings of the load for long.
func (m *Monitor) suspended(ctx context.Context, info *engine.Info) (why string, known bool) {
	ctx, cancel := context.WithTimeout(ctx, DefaultInterval)
	defer cancel()
	return m.config.Client.Suspended(ctx, info.Kind)
}

// longestRest bounds the polls between two readings of an idle engine: about an hour's.
const longestRest = 1 << 12

// A rest is a time in which an engine that may nap has had no work.
type rest struct {
	polls  int
	asleep bool
}

// disturbs reports whether to read the load of an engine for which that counts as work. It does
// not say after how long it sleeps, so the gaps between readings double until one is long enough.
func (m *Monitor) disturbs(ctx context.Context, r *rest) bool {
	asleep := m.config.Client.Asleep(ctx)
	if asleep && !r.asleep { // Its cache has gone with its model.
		m.resetRank(0)
	}
	r.asleep = asleep
	if asleep || m.config.Sink.WantsLoad() {
		r.polls = 0
		return !asleep
	}
	r.polls++
	return r.polls&(r.polls-1) == 0 || r.polls%longestRest == 0
}
