package prompt

import (
	"sync"
	"sync/atomic"
	"time"
)

const (
	// After this many requests that the engine read otherwise, a shape's hashes are in doubt.
	strikesToDoubt = 3
	// eventsDelay is how long after a reply its last events may take.
	eventsDelay = 2 * time.Second
)

// An audit holds a shape's tokens to what engines reported and stored for clients'
// own requests. Unlike a comparison, it passes through no reading of ours.
type audit struct {
	// trust is positive once the engine has counted no fewer tokens than we did, and has not counted fewer lately.
	trust   atomic.Int32
	strikes atomic.Int32
	looks   backoff

	mu     sync.Mutex
	passes int // in a row
}

func (a *audit) doubted() bool { return a.strikes.Load() >= strikesToDoubt }

// count takes our count of a request's tokens, and the engine's.
func (a *audit) count(ours, theirs int) {
	if trust := a.trust.Load(); ours > theirs {
		a.trust.Store(1 - agreementsToRecover)
	} else if trust <= 0 {
		a.trust.CompareAndSwap(trust, trust+1)
	}
}

// judge notes whether the engine read a request as we did.
func (a *audit) judge(passed bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.passes++
	if !passed {
		a.passes = 0
		a.strikes.Store(min(a.strikes.Load()+1, strikesToDoubt))
		a.looks.end()
	} else if a.passes >= agreementsToRecover {
		a.strikes.Store(0)
	}
}

// due reports whether to judge a request: often while there are strikes, and else ever more seldom.
func (a *audit) due() bool {
	if !a.looks.admit(shortestPause) {
		return false
	}
	longest := longestPause
	if a.strikes.Load() > 0 {
		longest = shortestPause
	}
	a.looks.take(shortestPause, longest)
	return true
}

// A Receipt remembers how a prompt was hashed, until an engine has served it. It holds none of its text.
type Receipt struct {
	hasher *Hasher
	audit  *audit // Nil unless the engine should make just our tokens of the request.
	fault  Fault
	// tokens is 0 if the engine's count is no measure of ours. It has mediaTokens for each image.
	tokens int
	blocks int // The hashes that the engine must store.
	images []image
}

// Served takes what became of the request. Reported is the engine's count of its
// prompt, or -1. Stored returns how many of its hashes the engine's events have
// confirmed, if the engine publishes any; it may be called a little later.
func (r *Receipt) Served(reported int, stored func() (blocks int, known bool)) {
	r.hasher.served[r.fault].Add(1)
	counted := reported > 0 && r.tokens > 0
	if counted && len(r.images) > 0 {
		r.hasher.images.learn(r.images, reported-r.tokens+mediaTokens*len(r.images))
	}
	a := r.audit
	if a == nil {
		return
	}
	if counted {
		a.count(r.tokens, reported)
	}
	if !a.due() { // Faults are sampled as passes are, so that a rare one weighs no more than its share.
		return
	}
	switch blocks, known := stored(); {
	case counted && max(r.tokens-reported, reported-r.tokens) > tailTokens:
		a.judge(false)
	case r.blocks == 0:
	case !known && counted, known && blocks >= r.blocks:
		a.judge(true)
	case known:
		time.AfterFunc(eventsDelay, func() {
			// With the right count and nothing stored at all, it is likelier the events that are at fault.
			if blocks, known := stored(); known && (blocks > 0 || counted && reported != r.tokens) {
				a.judge(blocks >= r.blocks)
			}
		})
	}
}
