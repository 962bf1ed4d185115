package health

import (
	"fmt"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/route"
)

// stallAfter is how many times the patience a silence must last, beyond what the work explains, to be a stall.
const stallAfter = 3

// A rank is one of the worker's data-parallel ranks, each of which can hang alone.
type rank struct {
	canary canary
	// silentSince and doubtedAt are when its silence began and when it was first asked about that, or zero.
	silentSince, doubtedAt time.Time
	excusedAt              time.Time // When its work last explained the silence.
	avoided, stalled       bool
}

func (w *Worker) rank(n uint32) *rank {
	for int(n) >= len(w.ranks) {
		w.ranks = append(w.ranks, new(rank))
	}
	return w.ranks[n]
}

// judgeSilences looks after the ranks that have requests and deliver nothing.
func (w *Worker) judgeSilences(now time.Time) {
	w.silences = w.route.Silences(w.silences[:0], now, w.board.patience())
	w.ranks = w.ranks[:min(len(w.ranks), len(w.silences))]
	for n, s := range w.silences {
		w.judgeSilence(now, uint32(n), s)
	}
}

func (w *Worker) judgeSilence(now time.Time, n uint32, s route.Silence) {
	r, patience, asleep := w.rank(n), w.board.patience(), w.fault == gauge.Asleep
	due := patience
	if r.doubtedAt.IsZero() && !asleep {
		due += s.Expected
	}
	if s.Lasted < due || asleep && s.Waiting == 0 {
		w.trust(n)
		if s.Waiting > 0 {
			w.wakeBy(now.Add(min(due-s.Lasted, patience)))
		}
		return
	}
	w.wakeBy(now.Add(patience / 4))
	if asleep { // It has said why, and a request can crash a vLLM that sleeps.
		if w.replaceable() {
			w.duties = append(w.duties, Duty{Task: Move, Rank: n, Reason: "is asleep or paused"})
		}
		return
	}
	if r.doubtedAt.IsZero() {
		r.silentSince, r.doubtedAt = now.Add(-s.Lasted), now
	}
	w.ask(now, w, n)
	lasted, unanswered := now.Sub(r.silentSince), now.Sub(r.doubtedAt)
	if unanswered >= patience/2 && !r.avoided {
		r.avoided = true
		w.route.AvoidRank(n, true)
		w.log.Info("worker delivers no tokens and is late with a test request; new requests avoid it", "rank", n)
	}
	// The last part of the wait is counted apart, for an engine whose long request has just hung up.
	if lasted < (stallAfter-1)*patience+s.Explained {
		r.excusedAt = now
	}
	if min(unanswered, now.Sub(r.excusedAt)) < patience || r.stalled && s.Waiting == 0 || !w.witness(now, r.doubtedAt, unanswered/2) {
		return
	}
	reason := fmt.Sprintf("has delivered no token for %v, and does not answer a test request that another worker serves", lasted.Round(patience/2))
	w.duties = append(w.duties, Duty{Task: Move, Rank: n, Reason: reason})
	first := !r.stalled
	r.stalled = true
	switch whole := w.stalled(); {
	case whole && w.state == Ready:
		w.eject(now, n, true, "it "+reason)
	case first && !whole:
		w.log.Warn("a rank of the worker has stalled, and its requests move", "rank", n)
	}
}

// stalled reports whether every rank has.
func (w *Worker) stalled() bool {
	return len(w.ranks) == len(w.silences) && !slices.ContainsFunc(w.ranks, func(r *rank) bool { return !r.stalled })
}

// trust ends the doubt about a rank.
func (w *Worker) trust(n uint32) {
	r := w.rank(n)
	if r.avoided {
		w.route.AvoidRank(n, false)
	}
	*r = rank{canary: r.canary}
}
