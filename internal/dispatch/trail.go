package dispatch

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// MaxTries bounds the attempts that a Report lists. Past it, the latest takes the last place.
const MaxTries = 8

// A Stage is how far a request has come.
type Stage uint8

// The stages. A retry goes back to Queued or Sent.
const (
	Ended      Stage = iota
	Reading          // Its body is arriving.
	Waking           // It is held until its model has a worker.
	Tokenizing       // Its prompt is being hashed.
	Queued           // It waits in the router's queue.
	Sent             // A worker has it, and has given no token.
	Streaming
	Recovering // An attempt has failed, and the next has no worker yet.
)

// A Try is what a Report keeps of an Attempt.
type Try struct {
	// Prefiller is empty unless the attempt was split.
	Worker, Prefiller   string
	Rank, PrefillerRank uint32
	// Began and Ended count from the request's arrival. Ended is 0 while it runs.
	Began, Ended time.Duration
	Result       Result
	// These are from the Failure of one that has Failed.
	Fault           Fault
	Status          int
	PrefillerFailed bool
	// Retried and Migrated say how the request went on after that, if it did.
	Retried, Migrated bool
}

// Culprit returns the worker that failed.
func (t *Try) Culprit() string {
	if t.PrefillerFailed {
		return t.Prefiller
	}
	return t.Worker
}

// A Result is how an attempt ended.
type Result uint8

// The results.
const (
	Running Result = iota
	Served
	Unserved // The client left, or was given the engine's own refusal.
	Failed
	Diverted // The gateway sent the request to another worker.
)

// A trail is the part of a call that other goroutines may look at.
type trail struct {
	output atomic.Int64 // The reply's tokens so far.

	// The call's goroutine writes these under the lock, and may read them without.
	mu    sync.Mutex
	shown Report
	first [1]Try // Most requests need no more room than this.
}

// Enter says that the request has reached a stage, and shows its Origin and Model as they
// now are. The caller need only do so for the stages before Reserve.
func (c *Call) Enter(stage Stage) {
	c.trail.mu.Lock()
	defer c.trail.mu.Unlock()
	c.describe(&c.trail.shown, stage)
}

// Glance returns the Report so far. Any goroutine may call it.
func (c *Call) Glance(now time.Time) Report {
	c.trail.mu.Lock()
	defer c.trail.mu.Unlock()
	r := c.trail.shown
	r.Tries = slices.Clone(r.Tries)
	if r.Stage != Ended {
		r.Ended, r.OutputTokens = now, int(c.trail.output.Load())
	}
	return r
}

// addTry notes the call's new attempt.
func (c *Call) addTry(now time.Time) {
	a, r := c.attempt, &c.trail.shown
	try := Try{Worker: a.WorkerID(), Rank: a.Reservation.Rank, Began: now.Sub(c.Arrived)}
	if p := a.Prefill; p != nil {
		try.Prefiller, try.PrefillerRank = p.WorkerID(), p.Reservation.Rank
	}
	c.trail.mu.Lock()
	defer c.trail.mu.Unlock()
	r.Tries = append(r.Tries[:min(len(r.Tries), MaxTries-1)], try)
	r.Attempts++
	c.describe(r, Sent)
}

// editTry changes the note of the latest attempt.
func (c *Call) editTry(edit func(*Try)) {
	c.trail.mu.Lock()
	defer c.trail.mu.Unlock()
	edit(&c.trail.shown.Tries[len(c.trail.shown.Tries)-1])
}

func (c *Call) endTry(now time.Time, result Result) {
	c.editTry(func(t *Try) { t.Ended, t.Result = now.Sub(c.Arrived), result })
}

// dropTry forgets the latest attempt, which was never sent.
func (c *Call) dropTry() {
	c.trail.mu.Lock()
	defer c.trail.mu.Unlock()
	r := &c.trail.shown
	r.Tries, r.Attempts = r.Tries[:len(r.Tries)-1], r.Attempts-1
}
