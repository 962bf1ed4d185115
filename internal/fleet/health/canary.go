package health

import (
	"cmp"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
)

const (
	defaultPatience = 2 * time.Second
	// canaryLife is for how many times the patience a canary is awaited, and its result counts.
	canaryLife = 5
	// canaryGap is how many intervals pass between one canary's end and the rank's next.
	canaryGap = 2
)

func (b *Board) patience() time.Duration { return cmp.Or(b.Patience, defaultPatience) }

// CanaryTimeout is how long the caller waits for the answer to a canary.
func (b *Board) CanaryTimeout() time.Duration { return canaryLife * b.patience() }

// A canary is the latest one that a rank was asked.
type canary struct {
	gauge.Canary        // Zero while it is awaited.
	askedAt, answeredAt time.Time
}

func (c *canary) awaited() bool { return !c.askedAt.IsZero() && c.Verdict == 0 }

// answeredSince reports whether it was asked at that time or later, and has a verdict.
func (c *canary) answeredSince(t time.Time) bool { return c.Verdict != 0 && !c.askedAt.Before(t) }

// ask has a canary sent to a rank of the worker or of a peer, unless that has only just had one.
func (w *Worker) ask(now time.Time, of *Worker, rank uint32) {
	c := &of.rank(rank).canary
	if !c.awaited() && now.Sub(c.answeredAt) >= canaryGap*w.board.Interval {
		*c = canary{askedAt: now}
		w.duties = append(w.duties, Duty{Task: Ask, Worker: of.route, Rank: rank})
	}
}

// Answered takes the result of a canary. Each Ask must get one.
func (w *Worker) Answered(now time.Time, rank uint32, result gauge.Canary) {
	c := &w.rank(rank).canary
	c.Canary, c.answeredAt = result, now
	if result.Verdict == gauge.Passed {
		w.passed = *c
	}
	// An engine that unstreamed replies have filled looks just like one that hangs with a full queue.
	full := result.Verdict == gauge.Busy && int(rank) < len(w.silences) && w.silences[rank].Unstreamed
	if result.Verdict == gauge.Passed || result.Verdict == gauge.Unfit || full {
		w.route.EndSilence(now, rank)
	}
}

// witness reports whether a peer has lately passed a canary that it was asked no
// earlier than since, and took no longer than so much over it. If not, it asks one.
func (w *Worker) witness(now, since time.Time, within time.Duration) bool {
	var next *Worker
	asking := false
	for peer := range w.peers() {
		p := &peer.passed
		if p.answeredSince(since) && p.answeredAt.Sub(p.askedAt) <= within && now.Sub(p.answeredAt) < w.board.patience() {
			return true
		}
		c := &peer.rank(peer.soundRank()).canary
		asking = asking || c.awaited() && now.Sub(c.askedAt) < w.board.patience()/2
		if !c.awaited() && (next == nil || c.askedAt.Before(next.rank(next.soundRank()).canary.askedAt)) {
			next = peer
		}
	}
	if next != nil && !asking {
		w.ask(now, next, next.soundRank())
	}
	w.wakeBy(now.Add(w.board.patience() / 10))
	return false
}

// soundRank returns the first rank that is not in doubt, or 0.
func (w *Worker) soundRank() uint32 {
	for n, r := range w.ranks {
		if !r.avoided {
			return uint32(n)
		}
	}
	return 0
}
