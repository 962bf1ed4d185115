package follow

import (
	"context"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
)

// Hints is a queue between a router, which gives hints with its lock held, and a connection, which may stall.
type Hints struct{ queue chan queuedHint }

type queuedHint struct {
	gauge.Prefetch
	at   time.Time
	send func(gauge.Prefetch)
	gone chan struct{}
}

// NewHints returns a queue with room for so many.
func NewHints(room int) Hints { return Hints{make(chan queuedHint, room)} }

// Put has Run pass a hint to send. It never blocks. The channel that it returns is closed
// when the hint has been sent or dropped, and is nil if the queue was full.
func (h Hints) Put(hint gauge.Prefetch, send func(gauge.Prefetch)) (gone <-chan struct{}) {
	queued := queuedHint{hint, time.Now(), send, make(chan struct{})}
	select {
	case h.queue <- queued:
		return queued.gone
	default:
		return nil
	}
}

// Run sends hints until ctx ends. The time in the queue comes off a hint's Wait and then its Worth, and one with neither left is dropped.
func (h Hints) Run(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case hint := <-h.queue:
			left := hint.Wait - time.Since(hint.at).Seconds()
			hint.Wait, hint.Worth = max(left, 0), hint.Worth+min(left, 0)
			if hint.Worth > 0 {
				hint.send(hint.Prefetch)
			}
			close(hint.gone)
		}
	}
}
