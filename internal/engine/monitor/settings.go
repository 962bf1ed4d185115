package monitor

import (
	"context"
	"slices"
	"sync"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/store/follow"
	"github.com/stoker-llm/stoker/internal/util/pause"
)

// Reconfigured says that the client has another spec than the old one. It does not wait.
func (m *Monitor) Reconfigured(old engine.Spec) {
	spec := m.config.Client.Spec()
	for _, stream := range *m.streams.Load() {
		stream.SetRepeats(spec.Repeats)
	}
	if spec.Store != old.Store || spec.URL != old.URL {
		pause.Wake(m.newStore)
	}
	if spec.URL != old.URL {
		m.Recheck()
	} else {
		m.doubted.Store(true)
	}
}

// followStore follows the store that the spec names, if it does, until ctx ends.
func (m *Monitor) followStore(ctx context.Context) {
	for ctx.Err() == nil {
		store := follow.New(m.config.Client.Spec(), m.config.Worker, m.config.Sink.Apply, m.config.Log)
		store.OnReport(m.config.Sink.Store)
		m.mu.Lock()
		store.Describe(m.layout.model, m.layout.ranks)
		m.store.Store(store)
		m.mu.Unlock()
		var following sync.WaitGroup
		untilChange, stop := context.WithCancel(ctx)
		following.Go(func() { store.Run(untilChange) })
		select {
		case <-m.newStore:
		case <-ctx.Done():
		}
		stop()
		following.Wait()
	}
}

// samePublishers reports whether the streams of one list can go on as those of the other.
func samePublishers(a, b []engine.EventSource) bool {
	return slices.EqualFunc(a, b, func(a, b engine.EventSource) bool {
		a.Replay = b.Replay
		return a == b
	})
}
