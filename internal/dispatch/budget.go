package dispatch

import (
	"container/list"
	"math"
	"sync"
	"time"
)

const (
	// A quiet router saves up retries at this rate, to this many.
	freeRetriesPerSecond, maxSavedRetries = 10, 100
	// debtSeconds is the time in which borrowed retries are forgiven, by a factor of e.
	debtSeconds = 10
	// The fleet is at work if it has served a request within servedLately,
	// or has one that has lasted for lasting without a retry.
	servedLately, lasting = 2 * time.Second, time.Second
)

// A budget keeps retries from multiplying the load on a fleet in which
// everything fails. Each request earns a share of a retry. An engine that dies
// fails all its requests at once, so as many as are in flight may be borrowed.
//
// While the fleet is at work, a first retry is free. A client whose requests
// always fail can then empty the budget, and still takes nothing that others need.
type budget struct {
	share float64

	mu       sync.Mutex
	running  int
	untried  list.List // Of the calls that have been neither retried nor served, oldest first.
	servedAt time.Time
	balance  float64
	at       time.Time
}

// An account is what the budget knows of one call.
type account struct {
	place *list.Element // In untried, or nil.
	spent float64
}

func (b *budget) begin(c *Call) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.running++
	b.balance = min(b.balance+b.share, maxSavedRetries)
	c.account.place = b.untried.PushBack(c)
}

func (b *budget) end(c *Call) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.running--
	b.unlist(c)
}

// served gives back what the call has spent, since those retries were no waste.
func (b *budget) served(now time.Time, c *Call) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.servedAt, b.balance, c.account.spent = now, min(b.balance+c.account.spent, maxSavedRetries), 0
	b.unlist(c)
}

func (b *budget) unlist(c *Call) {
	if c.account.place != nil {
		b.untried.Remove(c.account.place)
		c.account.place = nil
	}
}

// spend reports whether a retry may be made.
func (b *budget) spend(now time.Time, c *Call, first bool) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	defer b.unlist(c)
	if first && b.atWork(now) {
		return true
	}
	seconds := max(now.Sub(b.at).Seconds(), 0)
	if b.balance < 0 {
		b.balance *= math.Exp(-seconds / debtSeconds)
	}
	b.balance, b.at = min(b.balance+seconds*freeRetriesPerSecond, maxSavedRetries), now
	if b.balance-1 < -float64(b.running) {
		return false
	}
	b.balance--
	c.account.spent++
	return true
}

func (b *budget) atWork(now time.Time) bool {
	oldest := b.untried.Front()
	return now.Sub(b.servedAt) < servedLately || oldest != nil && now.Sub(oldest.Value.(*Call).Arrived) >= lasting
}
