package dispatch

import "time"

const ms = time.Millisecond

// PaceEdges are the upper bounds of all but the last of a Pace's counts.
var PaceEdges = [...]time.Duration{
	2 * ms, 5 * ms, 10 * ms, 15 * ms, 20 * ms, 30 * ms, 40 * ms, 50 * ms, 75 * ms, 100 * ms, 150 * ms, 250 * ms, 500 * ms, 1000 * ms, 2500 * ms, 10000 * ms,
}

// A Pace counts the times between a stream's arrivals of tokens, over all its attempts. Only its
// call's goroutine writes it, so a chunk costs no lock. Meters add it up when the call has ended.
type Pace struct {
	Counts      [len(PaceEdges) + 1]uint32
	first, last time.Time
}

// Sum returns the total of the times.
func (p *Pace) Sum() time.Duration { return p.last.Sub(p.first) }

// TokensCame says that one read of a stream has brought tokens, however many.
func (a *Attempt) TokensCame(now time.Time) {
	p := &a.leg.call.pace
	if p.last.IsZero() {
		p.first, p.last = now, now
		return
	}
	i, gap := 0, now.Sub(p.last)
	for i < len(PaceEdges) && gap > PaceEdges[i] {
		i++
	}
	p.Counts[i]++
	p.last = now
}
