package health

import (
	"fmt"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
)

// tooMany is by how many of its remembered requests a worker must miss more than its average peer to be
// suspect. Unless it misses all, it must also miss twice as many, or chance would single it out when all workers miss many.
const tooMany = 5

// An ejection lasts at least firstEjection intervals, and twice as long each time up to
// maxDoublings. A worker that then serves for cleanSlate intervals starts afresh.
const firstEjection, maxDoublings, cleanSlate = 5, 2, 120

type ejection struct {
	ejectedUntil time.Time // When it is first tested, or zero unless it is ejected.
	ejectedFor   string
	ejectedRank  uint32
	// testable says that a peer has passed the canary, so that a sound engine can.
	testable             bool
	ejections, doublings int
	heldBackAt           time.Time
}

// judgeRecord looks after a ready worker that misses clearly more requests than its peers.
func (w *Worker) judgeRecord(now time.Time) {
	own := w.record.get()
	if own.misses() < tooMany || now.Sub(own.missedAt) > w.board.CanaryTimeout() {
		return
	}
	peers, misses, outdone := 0, 0, false
	byRole := w.hasPeer(w.sameRole) // A client's bad requests may all end on the workers of one role.
	for peer := range w.peers() {
		if byRole && !w.sameRole(peer) {
			continue
		}
		theirs := peer.record.get()
		peers++
		if now.Sub(theirs.missedAt) < forgiveAfter {
			misses += theirs.misses()
		}
		outdone = outdone || !own.missingSince.IsZero() && !theirs.succeededAt.Before(own.missingSince)
	}
	all := own.misses() == remembered
	worse := (own.misses()-tooMany)*peers >= misses && (all || own.misses()*peers >= 2*misses)
	// A client that floods all workers with bad requests must not hide one that serves nobody.
	if peers == 0 || !worse && !all {
		return
	}
	w.wakeBy(now.Add(w.board.patience() / 4))
	c := &w.rank(own.rank).canary
	blamed := c.answeredSince(w.backAt) && now.Sub(c.answeredAt) < w.board.CanaryTimeout() && w.blames(c, worse)
	if worse && (blamed || own.missedAt.After(w.heldBackAt)) { // Or it would gain traffic by looking idle.
		part := 1 - float64(own.misses())/remembered
		if blamed {
			part = 0
		}
		w.heldBackAt = now
		w.route.HoldBack(now, part, slowStart*w.board.Interval)
	}
	switch {
	case worse && own.failures() >= tooMany:
		w.eject(now, own.rank, false, fmt.Sprintf("it fails requests that other workers serve: %v", own.cause))
	case blamed && w.witness(now, c.askedAt, w.board.CanaryTimeout()):
		w.eject(now, own.rank, true, "it fails requests, and a test request that another worker serves: "+c.Problem)
	case outdone && own.missedAt.After(c.askedAt):
		w.ask(now, w, own.rank)
	}
}

// blames reports whether a canary's result is one that a sound engine would not give.
func (w *Worker) blames(c *canary, worse bool) bool {
	if c.Verdict == gauge.Busy {
		status := w.route.Status()
		return worse && status.InFlight+status.Mirrored+status.Foreign == 0
	}
	return c.Verdict == gauge.Failed
}

func (w *Worker) eject(now time.Time, rank uint32, testable bool, why string) {
	w.doublings = min(w.doublings, maxDoublings)
	if now.Sub(w.backAt) > cleanSlate*w.board.Interval {
		w.doublings = 0
	}
	term := (firstEjection * w.board.Interval) << w.doublings
	w.ejections++
	w.ejectedUntil, w.ejectedFor, w.ejectedRank, w.testable = now.Add(term), why, rank, testable
	w.log.Warn("worker ejected, until it serves a test request", "for", term, "error", why)
	w.decide(now)
}

// judgeEjection ends an ejection that has run its term, once the worker passes a canary or none can be passed.
func (w *Worker) judgeEjection(now time.Time) {
	if now.Before(w.ejectedUntil) {
		w.wakeBy(w.ejectedUntil)
		return
	}
	c := &w.rank(w.ejectedRank).canary
	if c.answeredSince(w.ejectedUntil) && (c.Verdict == gauge.Passed || c.Verdict == gauge.Unfit || w.untestable(now)) {
		w.pardon()
		w.doublings++
		w.decide(now)
		return
	}
	w.ask(now, w, w.ejectedRank)
	w.wakeBy(now.Add(w.board.Interval))
}

// untestable reports whether the canary is shown to be no test, because the peers fail it too.
func (w *Worker) untestable(now time.Time) bool {
	if w.testable {
		return false
	}
	failed := !w.hasPeer(func(*Worker) bool { return true })
	for peer := range w.peers() {
		c := &peer.rank(peer.soundRank()).canary
		failed = failed || c.answeredSince(w.ejectedUntil) && c.Verdict != gauge.Busy
		w.testable = w.testable || peer.passed.answeredSince(w.ejectedUntil)
	}
	w.testable = w.testable || !failed && w.witness(now, w.ejectedUntil, w.board.CanaryTimeout())
	return failed && !w.testable
}

// Pardon ends an ejection whose cause the operator may have mended, as with a new key.
func (w *Worker) Pardon(now time.Time) {
	w.pardon()
	w.decide(now)
}

// pardon ends an ejection.
func (e *ejection) pardon() { e.ejectedUntil = time.Time{} }
