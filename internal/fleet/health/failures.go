package health

import (
	"sync"
	"time"
)

const (
	// A worker is suspect after minFailures that came in a row, or that make up
	// suspectShare of about its last failureMemory requests.
	minFailures, suspectShare, failureMemory = 5, 0.25, 32
	// relapse takes the place of minFailures for a worker that has just come back.
	relapse = 2
	// A worker that has failed nothing for forgiveAfter counts as sound.
	forgiveAfter = 30 * time.Second
)

// failureStats sums up how a worker's latest requests ended.
type failureStats struct {
	failures, requests  float64 // Older ones count for less.
	streak              int     // Failures since the last success.
	streakSince         time.Time
	failedAt, succeeded time.Time
}

func (t *failureStats) add(now time.Time, failed bool) {
	const keep = 1 - 1.0/failureMemory
	t.failures, t.requests = t.failures*keep, t.requests*keep+1
	if !failed {
		t.streak, t.succeeded = 0, now
		return
	}
	t.streak++
	if t.streak == 1 {
		t.streakSince = now
	}
	t.failures, t.failedAt = t.failures+1, now
}

// share returns the part of its requests that the worker fails now.
func (t failureStats) share(now time.Time) float64 {
	switch {
	case t.failures == 0 || now.Sub(t.failedAt) > forgiveAfter:
		return 0
	case t.streak >= minFailures:
		return 1
	}
	return t.failures / t.requests
}

func (t failureStats) suspect(now time.Time, recovering bool) bool {
	least := minFailures
	if recovering {
		least = relapse
	}
	return t.streak >= least || t.failures+0.5 >= float64(least) && t.share(now) >= suspectShare
}

// blamed reports whether a suspect's failures are its own, and not the fault of
// requests that would fail anywhere. Peers are the model's other ready workers,
// and ejected counts those that are out already.
//
// While half of the model's workers would stay, most peers must fail less than
// half as often. Beyond that, the suspect must have failed a long run of
// requests while some peer served others and failed none.
func (t failureStats) blamed(now time.Time, peers []failureStats, ejected int) bool {
	sound, witness := 0, false
	for _, peer := range peers {
		if peer.share(now) < t.share(now)/2 {
			sound++
		}
		witness = witness || peer.succeeded.After(t.streakSince) && peer.share(now) == 0
	}
	return ejected < len(peers) && 2*sound > len(peers) || witness && t.streak >= 2*minFailures
}

// lockedStats is failureStats that is safe for concurrent use.
type lockedStats struct {
	mu    sync.Mutex
	stats failureStats
}

func (c *lockedStats) add(now time.Time, failed bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.stats.add(now, failed)
}

func (c *lockedStats) get() failureStats {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.stats
}

func (c *lockedStats) clear() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.stats = failureStats{}
}
