package health

import (
	"math/bits"
	"sync"
	"time"
)

const (
	// remembered is how many of a worker's latest requests it is judged by.
	remembered = 16
	// forgiveAfter is how long a peer's misses make another's look normal.
	forgiveAfter = 30 * time.Second
)

// A record holds how a worker's latest requests ended, a bit for each.
type record struct {
	// missed marks those that it did not serve, whoever was at fault, and failed those that another worker then served.
	missed, failed uint16
	// missingSince is when the misses since its last success began, or zero.
	missingSince          time.Time
	missedAt, succeededAt time.Time
	rank                  uint32 // Of the latest miss.
	cause                 error  // Of the latest failure.
	clearedAt             time.Time
}

func (r record) misses() int   { return bits.OnesCount16(r.missed) }
func (r record) failures() int { return bits.OnesCount16(r.failed) }

// A lockedRecord is safe for concurrent use.
type lockedRecord struct {
	mu sync.Mutex
	record
}

func (r *lockedRecord) get() record {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.record
}

func (r *lockedRecord) clear(now time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.record = record{clearedAt: now}
}

// Succeeded notes that the engine served a request to its end.
func (w *Worker) Succeeded(now time.Time) {
	w.Heard(now)
	r := &w.record
	r.mu.Lock()
	defer r.mu.Unlock()
	r.missed, r.failed, r.missingSince, r.succeededAt = r.missed<<1, r.failed<<1, time.Time{}, now
}

// Missed notes that a rank gave a request an error of any kind, broke off or stalled. It reports whether Tick is due.
func (w *Worker) Missed(now time.Time, rank uint32) (due bool) {
	r := &w.record
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.missingSince.IsZero() {
		r.missingSince = now
	}
	r.missed, r.missedAt, r.rank = r.missed<<1|1, now, rank
	return r.misses() >= tooMany
}

// Failed notes that another worker has served a request which this one missed at that time.
// The engine may have been replaced since.
func (w *Worker) Failed(missedAt time.Time, cause error) {
	r := &w.record
	r.mu.Lock()
	defer r.mu.Unlock()
	if !missedAt.Before(r.clearedAt) {
		r.failed, r.cause = r.failed<<1|1, cause
	}
}
