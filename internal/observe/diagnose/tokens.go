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
	asked, answered bool
	difference      prompt.Difference
	poll            int
	mismatches      uint64 // The router's own count, then.
}

// checkTokens names the workers whose tokens differ, or else what the router's own checks have found.
func (m *modelCheck) checkTokens() {
	hasher := m.fleet.Catalog.Hasher(m.model)
	if hasher == nil {
		return
	}
	was, now := m.hashed, hasher.Stats()
	m.hashed = now
	if prompts := now.Local + now.Engine + now.Bytes - was.Local - was.Engine - was.Bytes; prompts > 0 {
		m.bytes.observe(bytesRouted, float64(now.Bytes-was.Bytes), float64(prompts))
	}
	differing := hasher.Differing()
	if differing != prompt.NoDifference && now.Engine+now.Bytes > was.Engine+was.Bytes {
		m.askedUntil = m.polls + latelyPolls
	}
	allAgree := true
	for _, c := range m.ready {
		answer := m.workerRecord(c.worker.ID).tokens
		if allAgree = allAgree && answer.answered; answer.difference != prompt.NoDifference {
			m.name(c, tokensDiffer(answer.difference, false))
		}
	}
	switch byBytes := m.bytes.shows(bytesRouted); {
	case m.any(TokenizerDiffers, TemplateDiffers):
		m.differed, m.readoptDue = true, false
	case m.differed:
		m.readoptDue, m.askedUntil = allAgree, 0
	case differing != prompt.NoDifference && m.polls < m.askedUntil:
		if allAgree {
			m.name(nil, tokensDiffer(differing, true))
		}
	case byBytes && slices.ContainsFunc(m.ready, func(c *workerView) bool { return c.Events }):
		m.name(nil, noTokenizer())
	}
}

// compareTokens starts a round of asking the workers under suspicion, unless one
// is running. A healthy fleet is never asked. The caller holds the lock.
func (d *Doctor) compareTokens(models map[string][]*workerView) {
	type question struct {
		worker *fleet.Worker
		hasher *prompt.Hasher
		answer *comparison
	}
	var questions []question
	cleared := map[*modelRecord]*prompt.Hasher{}
	for model, ready := range models {
		mismatches, hasher := d.modelRecord(model).hashed.Mismatches, d.fleet.Catalog.Hasher(model)
		if w := d.modelRecord(model); w.readoptDue && hasher != nil {
			cleared[w] = hasher
		}
		for _, c := range ready {
			last := &d.workerRecord(c.worker.ID).tokens
			suspect := mismatches != last.mismatches || last.difference != prompt.NoDifference || len(c.MismatchedRanks) > 0
			if suspect && hasher != nil && (!last.asked || d.polls-last.poll >= comparePolls) {
				questions = append(questions, question{c.worker, hasher, last})
			}
		}
	}
	if d.comparing || len(questions)+len(cleared) == 0 {
		return
	}
	slices.SortFunc(questions, func(a, b question) int { return a.answer.poll - b.answer.poll })
	d.comparing = true
	d.tasks.Go(func() {
		for w, hasher := range cleared {
			hasher.Readopt(d.ctx) // By itself it would take minutes to trust its tokens again.
			d.mu.Lock()
			w.differed, w.readoptDue, w.hashed = false, false, hasher.Stats()
			d.mu.Unlock()
		}
		for _, q := range questions[:min(len(questions), maxCompared)] {
			next := *q.answer // Only this goroutine writes it.
			mismatches := q.hasher.Stats().Mismatches
			if difference, answered := q.worker.CompareTokens(d.ctx, q.hasher); answered {
				next = comparison{answered: true, difference: difference, mismatches: mismatches}
			}
			d.mu.Lock()
			next.asked, next.poll = true, d.polls
			*q.answer = next
			d.mu.Unlock()
		}
		d.mu.Lock()
		d.comparing = false
		d.mu.Unlock()
	})
}
