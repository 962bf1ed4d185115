package dispatch

import (
	"math"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// A quiet router saves up retries at this rate, to this many.
	freeRetriesPerSecond, maxSavedRetries = 10, 100
	// debtSeconds is the time in which borrowed retries are forgiven, by a factor of e.
	debtSeconds = 10
)

// A budget keeps retries from multiplying the load on a fleet in which
// everything fails. Each request earns a share of a retry. An engine that dies
// fails all its requests at once, so as many as are in flight may be borrowed.
type budget struct {
	share          float64
	begun, running atomic.Int64

	mu      sync.Mutex
	balance float64
	counted int64 // Of begun.
	at      time.Time
}

func (b *budget) begin() { b.begun.Add(1); b.running.Add(1) }
func (b *budget) end()   { b.running.Add(-1) }

// spend reports whether a retry may be made.
func (b *budget) spend(now time.Time) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	seconds, begun := max(now.Sub(b.at).Seconds(), 0), b.begun.Load()
	if b.balance < 0 {
		b.balance *= math.Exp(-seconds / debtSeconds)
	}
	b.balance = min(b.balance+seconds*freeRetriesPerSecond+b.share*float64(begun-b.counted), maxSavedRetries)
	b.counted, b.at = begun, now
	if b.balance-1 < -float64(b.running.Load()) {
		return false
	}
	b.balance--
	return true
}
