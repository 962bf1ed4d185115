// Package realtime runs a dispatcher on the wall clock, for callers that can block.
package realtime

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/util/pause"
)

// A Dispatcher gives its queue the time whenever that is wanted. It is safe for concurrent use.
type Dispatcher struct {
	*dispatch.Dispatcher
	queued  chan struct{} // Wakes the clock when a request starts to wait.
	stop    context.CancelFunc
	ticking sync.WaitGroup
}

// Start returns a dispatcher that runs until Close.
func Start(config dispatch.Config) *Dispatcher {
	ctx, stop := context.WithCancel(context.Background())
	d := &Dispatcher{Dispatcher: dispatch.New(config), queued: make(chan struct{}, 1), stop: stop}
	d.ticking.Go(func() {
		for wait := time.Hour; pause.OrWake(ctx, wait, d.queued); {
			wait = time.Hour
			if next := d.Tick(time.Now()); !next.IsZero() {
				wait = time.Until(next)
			}
		}
	})
	return d
}

// Close stops the clock.
func (d *Dispatcher) Close() {
	d.stop()
	d.ticking.Wait()
}

// Reserve is leg.Reserve, but waits while the request is queued. If ctx ends first, the
// request keeps its place until its call is released or ended.
func (d *Dispatcher) Reserve(ctx context.Context, leg *dispatch.Leg) (*dispatch.Attempt, error) {
	if wait := leg.Pause(); wait > 0 && !pause.For(ctx, wait) {
		return nil, ctx.Err()
	}
	answered := make(chan struct{}, 1)
	wake := func() { pause.Wake(answered) }
	for {
		attempt, err := leg.Reserve(time.Now(), wake)
		if !errors.Is(err, dispatch.ErrQueued) {
			return attempt, err
		}
		pause.Wake(d.queued)
		select {
		case <-answered:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}
