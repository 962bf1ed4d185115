package monitor

import (
	"context"
	"reflect"
	"slices"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/util/pause"
)

// refreshChecks is how many times an engine's models are read for each time that all its
// pages are. Some of those are dear, and SGLang's waits for a step of every rank.
const refreshChecks = 15

// pollFacts keeps the description of a running engine current. It returns what a
// refresh has found once that needs adopting, and nil when ctx ends.
func (m *Monitor) pollFacts(ctx context.Context, broken bool) *engine.Info {
	// Out of step with the other polls, it needs no connection of its own.
	pause.For(ctx, m.config.Interval/2)
	// While something is in doubt the waits are shorter, and double up to the usual one.
	for waited, patience := 1, 1; pause.For(ctx, CheckIntervals*m.config.Interval); waited++ {
		if m.checker.fault() != gauge.NoFault {
			continue
		}
		doubted := broken || m.doubted.Load()
		if !doubted {
			patience = 1
		}
		if waited < refreshChecks && (!doubted || waited < patience) {
			m.refreshModels(ctx)
			continue
		}
		waited, patience = 0, min(2*patience, refreshChecks)
		m.doubted.Store(false)
		info, err := m.config.Client.Refresh(ctx, &m.probed)
		switch {
		case err != nil: // The health checks judge that.
		case !info.Started.Equal(m.probed.Started), !info.Lacks(&m.probed) && !sameFacts(info, m.probed):
			return &info
		default:
			broken = len(info.Broken) > 0
			m.change(func() { m.info.Models, m.info.Broken = info.Models, info.Broken })
		}
	}
	return nil
}

// sameFacts passes over the models, which need no adopting.
func sameFacts(a, b engine.Info) bool {
	a.Models, b.Models = nil, nil
	return reflect.DeepEqual(a, b)
}

// refreshModels picks up adapters that came or went. Other weights put the rest in doubt.
func (m *Monitor) refreshModels(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, CheckTimeout)
	defer cancel()
	models, err := m.config.Client.Models(ctx)
	if err != nil {
		return
	}
	m.change(func() {
		if !slices.ContainsFunc(models, m.info.Models[0].Same) {
			m.doubted.Store(true)
		}
		m.info.Models = models
	})
}
