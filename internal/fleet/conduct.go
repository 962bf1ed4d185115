package fleet

import (
	"sync"
	"time"
)

const (
	// A worker is suspect after minFailures that came in a row, or that make up
	// suspectShare of about its last conductMemory requests.
	minFailures, suspectShare, conductMemory = 5, 0.25, 32
	// relapse takes the place of minFailures for a worker that has just come back.
	relapse = 2
	// A worker that has failed nothing for forgiveAfter counts as sound.
	forgiveAfter = 30 * time.Second
)

// A tally sums up how a worker's latest requests ended.
type tally struct {
	failures, requests  float64 // Older ones count for less.
	streak              int     // Failures since the last success.
	streakSince         time.Time
	failedAt, succeeded time.Time
}

func (t *tally) add(now time.Time, failed bool) {
	const keep = 1 - 1.0/conductMemory
	t.failures, t.requests = t.failures*keep, t.requests*keep+1
	if !failed {
		t.streak, t.succeeded = 0, now
		return
	}
	if t.streak++; t.streak == 1 {
		t.streakSince = now
	}
	t.failures, t.failedAt = t.failures+1, now
}

// share returns the part of its requests that the worker fails now.
func (t tally) share(now time.Time) float64 {
	switch {
	case t.failures == 0 || now.Sub(t.failedAt) > forgiveAfter:
		return 0
	case t.streak >= minFailures:
		return 1
	}
	return t.failures / t.requests
}

func (t tally) suspect(now time.Time, recovering bool) bool {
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
func (t tally) blamed(now time.Time, peers []tally, ejected int) bool {
	sound, witness := 0, false
	for _, peer := range peers {
		if peer.share(now) < t.share(now)/2 {
			sound++
		}
		witness = witness || peer.succeeded.After(t.streakSince) && peer.share(now) == 0
	}
	return ejected < len(peers) && 2*sound > len(peers) || witness && t.streak >= 2*minFailures
}

// A conduct is a tally that is safe for concurrent use.
type conduct struct {
	mu    sync.Mutex
	tally tally
}

func (c *conduct) add(now time.Time, failed bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.tally.add(now, failed)
}

func (c *conduct) get() tally {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.tally
}

func (c *conduct) clear() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.tally = tally{}
}
