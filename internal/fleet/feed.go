package fleet

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/kv"
)

// maxDeafPolls is how many polls in a row may find every event socket
// unconnected before the worker is routed by prediction.
const maxDeafPolls = 3

// A feed carries a worker's events into the router. The zero feed has no streams.
type feed struct {
	worker    *Worker
	streams   []*engine.Stream
	stop      context.CancelFunc
	running   sync.WaitGroup
	deafPolls int

	// Guarded by the fleet's lock.
	live      bool // Events can be expected.
	blockSize int  // What the events have shown, or 0.
	eagle     bool
}

func (w *Worker) newFeed(sources []engine.EventSource) *feed {
	f := &feed{worker: w, live: len(sources) > 0}
	for _, source := range sources {
		f.streams = append(f.streams, engine.NewStream(engine.StreamConfig{
			Worker: w.route.IndexID(), Source: source, Spec: w.spec, Sink: f, Threads: w.fleet.threads, Log: w.log,
		}))
	}
	return f
}

func (f *feed) start(ctx context.Context) {
	ctx, f.stop = context.WithCancel(ctx)
	for _, stream := range f.streams {
		f.running.Go(func() { stream.Run(ctx) })
	}
}

func (f *feed) close() {
	if f.stop != nil {
		f.stop()
	}
	f.running.Wait()
}

func (f *feed) Apply(events []kv.Event) { f.worker.route.Apply(time.Now(), events) }

func (f *feed) Reset(rank uint32) { f.worker.resetRank(rank) }

// resetRank forgets a rank's blocks. Those in a store are still there, and so are announced again.
func (w *Worker) resetRank(rank uint32) {
	w.route.ResetRank(rank)
	w.store.Resync()
}

func (f *feed) Layout(blockSize int, eagle bool) {
	f.worker.change(func() { f.blockSize, f.eagle = blockSize, eagle })
}

// checkFeed switches between events and prediction as the sockets come and go.
func (w *Worker) checkFeed() {
	f := w.feed
	if len(f.streams) == 0 {
		return
	}
	f.deafPolls++
	if slices.ContainsFunc(f.streams, func(s *engine.Stream) bool { return s.Stats().Connected }) {
		f.deafPolls = 0
	}
	if f.deafPolls == maxDeafPolls {
		w.log.Warn("no event socket is connected, so the worker is routed by prediction; open the engine's event port, or name it with events=", "error", f.streams[0].Stats().Problem)
	}
	w.change(func() { f.live = f.deafPolls < maxDeafPolls })
}
