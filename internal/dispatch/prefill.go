package dispatch

import (
	"sync/atomic"
	"time"

	"github.com/stoker-llm/stoker/internal/route"
)

// A Prefill is the half of a split attempt that computes the prompt. It ends with
// Done, with the decoder's first token, or with the attempt. It is safe for concurrent use.
type Prefill struct {
	Worker      Worker
	Reservation *route.Reservation

	decode *route.Reservation
	ended  atomic.Bool
	cached atomic.Int64 // One more than the engine's count, or 0.
}

// WorkerID returns the id of the prefiller.
func (p *Prefill) WorkerID() string { return p.Reservation.Worker.ID() }

// Done says that the prefiller has answered, with its count of cached tokens or -1, and frees it.
// It returns how long the decoder should now take to give a token, or 0 if the half had ended.
func (p *Prefill) Done(now time.Time, cached int) (transfer time.Duration) {
	if cached >= 0 {
		p.cached.Store(int64(cached) + 1)
	}
	if p.ended.Swap(true) {
		return 0
	}
	p.Reservation.FirstToken(now)
	p.Reservation.Release(now, route.Outcome{Served: true, OutputTokens: 1, CachedTokens: max(cached, 0), HasCached: cached >= 0})
	p.Worker.Heard(now)
	p.Worker.Succeeded(now)
	return p.decode.HandOver(now)
}

// Rejected is Attempt.Rejected for the prefiller.
func (p *Prefill) Rejected(now time.Time) {
	miss(now, p.Reservation)
	p.end(now, route.Outcome{Failed: true})
}

// Cached returns the count that Done was given, or -1.
func (p *Prefill) Cached() int { return int(p.cached.Load()) - 1 }

// end releases a half whose own end was not seen.
func (p *Prefill) end(now time.Time, outcome route.Outcome) {
	if !p.ended.Swap(true) {
		p.Reservation.Release(now, outcome)
	}
}

// withdraw releases both halves of a reservation that no attempt has taken. It may be nil.
func withdraw(now time.Time, reservation *route.Reservation) {
	for half := reservation; half != nil; half = half.Prefill {
		half.Release(now, route.Outcome{})
	}
}

// HandoverTimeout returns how long a decoder may take over a prompt's blocks, given what Done expects.
func HandoverTimeout(expected time.Duration) time.Duration { return 5*time.Second + 4*expected }

// Unmet returns a test of whether halves that were sent at once should be given up, which any goroutine may call.
// They never are if the request could not be tried again.
func (a *Attempt) Unmet() func(now time.Time) bool {
	failures, limit := a.leg.fruitless, a.leg.call.dispatcher.config.MaxRetries
	return func(now time.Time) bool { return failures < limit && a.Reservation.Unmet(now, failures) }
}
