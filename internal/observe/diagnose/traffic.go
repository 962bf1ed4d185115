package diagnose

import (
	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/observe/misses"
)

const (
	// An indicator covers about the last indicatorMemory observations, and ends after idlePolls with none.
	indicatorMemory, idlePolls = 256, 600
	// minPrefix is the shortest prefix, in tokens, that any engine would reuse.
	minPrefix = 64
)

// A threshold says when an indicator shows a fault.
type threshold struct {
	bad   float64 // Observations with some loss.
	share float64 // Of the loss in the whole.
	// clean is how many observations in a row with no loss mean that the fault has cleared.
	clean int
}

// These raise prefix_cache_off, no_cached_counts, mispredicted, prompts_differ, cannot_share, handover_fails and the findings
// about tokens, in that order. The shares of mispredicts, promptsDrift and unfetched are of tokens, and the rest of requests.
var (
	noReuse      = threshold{bad: 8, share: 0.95, clean: 1}
	noCounts     = threshold{bad: 4, share: 0.95, clean: 1}
	mispredicts  = threshold{bad: 10, share: 0.2, clean: 32}
	promptsDrift = threshold{bad: 10, share: 0.03, clean: 100}
	unfetched    = threshold{bad: 10, share: 0.5, clean: 32}
	inexact      = threshold{bad: 3, share: 0.02, clean: 10}
)

// An indicator weighs the loss in recent observations.
type indicator struct {
	bad, loss, whole float64
	clean, idle      int
	shown            bool
}

func (s *indicator) observe(t threshold, loss, whole float64) {
	const keep = 1 - 1.0/indicatorMemory
	s.bad, s.loss, s.whole, s.idle = s.bad*keep, s.loss*keep+loss, s.whole*keep+whole, 0
	if loss > 0 {
		s.bad, s.clean = s.bad+1, 0
		return
	}
	s.clean++
	if s.clean >= t.clean {
		*s = indicator{}
	}
}

// shows is called once a poll. An indicator that has shown does so until it is half its threshold.
func (s *indicator) shows(t threshold) bool {
	s.idle++
	if s.idle > idlePolls {
		*s = indicator{}
	}
	margin := 1.0
	if s.shown {
		margin = 0.5
	}
	s.shown = s.bad > margin*(t.bad-1) && s.loss >= margin*t.share*s.whole
	return s.shown
}

func (s *indicator) share() float64 { return s.loss / max(s.whole, 1) }

func one(b bool) float64 {
	if b {
		return 1
	}
	return 0
}

// Observe takes a finished request. One that was sent more than once counts as
// its last attempt, one that was split as its prefiller's, and one that was not served in no account.
func (d *Doctor) Observe(report *dispatch.Report) {
	d.observeTrouble(report)
	if !report.Served || report.Reservation == nil || report.Request.Light {
		return
	}
	res := report.Reservation.Computes()
	r := misses.NewRequest(report.Request.Model, res)
	r.Placed, r.Ended, r.PromptTokens, r.CachedTokens = report.Placed, report.Ended, report.PromptTokens, report.CachedTokens
	for _, own := range report.Request.Prompts {
		if report.Migrations > 0 && own.Space == res.Prompt().Space { // The last attempt's prompt ends with part of the reply.
			r.Tokens, r.Hashes = own.Tokens, own.Hashes
		}
	}

	d.mu.Lock()
	known := d.models[r.Model] != nil
	w, p := d.modelRecord(r.Model), d.workerRecord(r.Worker)
	if p.noPrefixCache {
		r.Assumed = 0
	}
	d.mu.Unlock()
	if !known { // It has come before the first poll.
		d.measureCaches(d.viewFleet().ready)
	}
	account := d.ledger.Add(&r)

	d.mu.Lock()
	defer d.mu.Unlock()
	w.requests++
	p.computesUntil = d.polls + trafficPolls
	if res.AnyRank {
		p.anyRankUntil = d.polls + trafficPolls
	}
	w.drift.observe(&r, max(res.ExpectedTokens(), r.Elsewhere))
	switch counted := r.CachedTokens >= 0; {
	case counted && res.ConfirmedTokens > 0:
		// A sound engine may compute its last block again, and may pass over a lower tier.
		p.mispredicts.observe(mispredicts, float64(max(res.ConfirmedTokens-r.BlockSize-r.CachedTokens, 0)), float64(res.ConfirmedTokens))
	case counted && (r.Assumed >= minPrefix || r.CachedTokens > 0):
		p.noReuse.observe(noReuse, one(r.CachedTokens == 0), 1)
		if res.Blind && r.Assumed >= minPrefix {
			p.mispredicts.observe(mispredicts, float64(max(account.Mispredicted-int64(r.BlockSize), 0)), float64(account.Hit+account.Mispredicted))
		}
	}
	if r.CachedTokens >= 0 && account.HasFetches() {
		p.unfetched.observe(unfetched, float64(account.Unfetched), float64(account.Fetched+account.Unfetched))
	}
	// Some engines leave out a count of 0, so only a request that should have hit tells.
	if r.CachedTokens >= 0 || r.PromptTokens >= 0 && max(r.Held, r.Assumed) >= minPrefix {
		p.noCounts.observe(noCounts, one(r.CachedTokens < 0), 1)
	}
}
