package prompt

import (
	"sync"
	"sync/atomic"
	"time"
)

// A backoff is a pause that doubles each time it is taken.
type backoff struct {
	until atomic.Int64 // Unix nanoseconds, or 0
	mu    sync.Mutex
	began time.Time
	last  time.Duration
}

func (b *backoff) over() bool {
	until := b.until.Load()
	return until == 0 || time.Now().UnixNano() >= until
}

// admit reports whether the backoff is over, and if there was one lets no other
// caller in for a while: one trial at a time is enough.
func (b *backoff) admit(trial time.Duration) bool {
	until := b.until.Load()
	return until == 0 || b.over() && b.until.CompareAndSwap(until, time.Now().Add(trial).UnixNano())
}

func (b *backoff) take(shortest, longest time.Duration) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if now := time.Now(); now.Sub(b.began) >= b.last { // Failures that come together count as one.
		b.began, b.last = now, min(max(2*b.last, shortest), longest)
	}
	b.until.Store(b.began.Add(b.last).UnixNano())
}

func (b *backoff) end() {
	if b.until.Load() != 0 {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.last = 0
		b.until.Store(0)
	}
}
