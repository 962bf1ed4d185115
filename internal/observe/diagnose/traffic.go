package diagnose

import (
	"github.com/stoker-llm/stoker/internal/observe/misses"
	"github.com/stoker-llm/stoker/internal/proxy"
)

const (
	// A symptom covers about the last symptomMemory observations, and ends after idlePolls with none.
	symptomMemory, idlePolls = 256, 600
	// minPrefix is the shortest prefix, in tokens, that any engine would reuse.
	minPrefix = 64
)

// A threshold says when a symptom shows a fault.
type threshold struct {
	cases float64 // Observations with some harm.
	share float64 // Of the harm in the whole.
	// healthy is how many observations in a row with no harm mean that the fault is mended.
	healthy int
}

var (
	noReuse      = threshold{cases: 8, share: 0.95, healthy: 1}
	noCounts     = threshold{cases: 4, share: 0.95, healthy: 1}
	mispredicts  = threshold{cases: 10, share: 0.2, healthy: 32}
	promptsDrift = threshold{cases: 10, share: 0.03, healthy: 100}
	bytesRouted  = threshold{cases: 3, share: 0.5, healthy: 3}
)

// A symptom weighs the harm in recent observations.
type symptom struct {
	cases, harm, whole float64
	healthy, idle      int
	shown              bool
}

func (s *symptom) observe(t threshold, harm, whole float64) {
	const keep = 1 - 1.0/symptomMemory
	s.cases, s.harm, s.whole, s.idle = s.cases*keep, s.harm*keep+harm, s.whole*keep+whole, 0
	if harm > 0 {
		s.cases, s.healthy = s.cases+1, 0
		return
	}
	s.healthy++
	if s.healthy >= t.healthy {
		*s = symptom{}
	}
}

// shows is called once a poll. A symptom that has shown does so until it is half its threshold.
func (s *symptom) shows(t threshold) bool {
	s.idle++
	if s.idle > idlePolls {
		*s = symptom{}
	}
	margin := 1.0
	if s.shown {
		margin = 0.5
	}
	s.shown = s.cases > margin*(t.cases-1) && s.harm >= margin*t.share*s.whole
	return s.shown
}

func (s *symptom) share() float64 { return s.harm / max(s.whole, 1) }

func one(b bool) float64 {
	if b {
		return 1
	}
	return 0
}

// Observe takes a finished request. One that was sent more than once counts as
// its last attempt, and one that was not served does not count.
func (d *Doctor) Observe(report *proxy.Report) {
	res := report.Reservation
	if !report.Served || res == nil || report.Request.Light {
		return
	}
	r := misses.NewRequest(report.Request.Model, res)
	r.Placed, r.Ended, r.PromptTokens, r.CachedTokens = report.Placed, report.Ended, report.PromptTokens, report.CachedTokens
	for _, own := range report.Request.Prompts {
		if report.Migrations > 0 && own.Space == res.Prompt().Space { // The last attempt's prompt ends with part of the reply.
			r.Tokens, r.Hashes = own.Tokens, own.Hashes
		}
	}

	d.mu.Lock()
	known := d.models[r.Model] != nil
	w, p := d.ward(r.Model), d.patient(r.Worker)
	if p.noPrefixCache {
		r.Assumed = 0
	}
	d.mu.Unlock()
	if !known { // It has come before the first poll.
		d.measureCaches(d.takeCensus().ready)
	}
	d.ledger.Add(&r)

	d.mu.Lock()
	defer d.mu.Unlock()
	w.requests++
	w.drift.observe(&r, max(res.PredictedTokens, r.Held, r.Elsewhere))
	switch counted := r.CachedTokens >= 0; {
	case counted && res.ConfirmedTokens > 0:
		// A sound engine may compute its last block again, and may pass over a lower tier.
		p.mispredicts.observe(mispredicts, float64(max(res.ConfirmedTokens-r.BlockSize-r.CachedTokens, 0)), float64(res.ConfirmedTokens))
	case counted && (r.Assumed >= minPrefix || r.CachedTokens > 0):
		p.noReuse.observe(noReuse, one(r.CachedTokens == 0), 1)
	}
	// Some engines leave out a count of 0, so only a request that should have hit tells.
	if r.CachedTokens >= 0 || r.PromptTokens >= 0 && max(r.Held, r.Assumed) >= minPrefix {
		p.noCounts.observe(noCounts, one(r.CachedTokens < 0), 1)
	}
}
