package diagnose

import (
	"slices"

	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/prompt"
)

const (
	// A worker under suspicion is asked for its tokens again after comparePolls.
	comparePolls = 5
	// maxCompared bounds the workers that one round asks.
	maxCompared = 64
)

// A comparison is the last answer of a worker that was asked for its tokens. The
// router's own checks go to any worker of a model, so they cannot say which differs.
type comparison struct {
	asked      bool
	difference prompt.Difference
	poll       int
	mismatches uint64 // The router's own count, then.
}

// checkTokens names the workers whose tokens differ, or else what the router's own checks have found.
func (e *exam) checkTokens() {
	hasher := e.fleet.Hasher(e.model)
	if hasher == nil {
		return
	}
	was, now := e.hashed, hasher.Stats()
	e.hashed = now
	if prompts := now.Local + now.Engine + now.Bytes - was.Local - was.Engine - was.Bytes; prompts > 0 {
		e.bytes.observe(bytesRouted, float64(now.Bytes-was.Bytes), float64(prompts))
	}
	differing := hasher.Differing()
	if differing != prompt.NoDifference && was.Mismatches > 0 && now.Engine+now.Bytes > was.Engine+was.Bytes {
		e.askedUntil = e.polls + latelyPolls
	}
	allAsked := true
	for _, c := range e.charts {
		answer := e.patient(c.worker.ID).tokens
		if allAsked = allAsked && answer.asked; answer.difference != prompt.NoDifference {
			e.name(c, tokensDiffer(answer.difference, false))
		}
	}
	switch byBytes := e.bytes.shows(bytesRouted); {
	case e.any(TokenizerDiffers, TemplateDiffers):
	case differing != prompt.NoDifference && e.polls < e.askedUntil:
		if allAsked {
			e.name(nil, tokensDiffer(differing, true))
		}
	case byBytes && slices.ContainsFunc(e.charts, func(c *chart) bool { return c.Events }):
		e.name(nil, noTokenizer())
	}
}

// compareTokens starts a round of asking the workers under suspicion, unless one
// is running. A healthy fleet is never asked. The caller holds the lock.
func (d *Doctor) compareTokens(models map[string][]*chart) {
	type question struct {
		worker *fleet.Worker
		hasher *prompt.Hasher
		answer *comparison
	}
	var questions []question
	for model, charts := range models {
		mismatches, hasher := d.ward(model).hashed.Mismatches, d.fleet.Hasher(model)
		for _, c := range charts {
			last := &d.patient(c.worker.ID).tokens
			suspect := mismatches != last.mismatches || last.difference != prompt.NoDifference || len(c.MismatchedRanks) > 0
			if suspect && hasher != nil && (!last.asked || d.polls-last.poll >= comparePolls) {
				questions = append(questions, question{c.worker, hasher, last})
			}
		}
	}
	if d.comparing || len(questions) == 0 {
		return
	}
	slices.SortFunc(questions, func(a, b question) int { return a.answer.poll - b.answer.poll })
	d.comparing = true
	d.tasks.Go(func() {
		mended := map[*prompt.Hasher]bool{}
		for _, q := range questions[:min(len(questions), maxCompared)] {
			mismatches := q.hasher.Stats().Mismatches
			difference, compared := q.worker.CompareTokens(d.ctx, q.hasher)
			d.mu.Lock()
			if !compared {
				difference = q.answer.difference
			} else if difference < q.answer.difference {
				mended[q.hasher] = true
			}
			*q.answer = comparison{true, difference, d.polls, mismatches}
			d.mu.Unlock()
		}
		for hasher := range mended { // By itself it would take minutes to trust its tokens again.
			hasher.Readopt(d.ctx)
		}
		d.mu.Lock()
		d.comparing = false
		d.mu.Unlock()
	})
}
