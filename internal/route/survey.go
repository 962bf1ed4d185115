package route

import (
	"slices"

	"github.com/stoker-llm/stoker/index"
	"github.com/stoker-llm/stoker/kv"
)

// A choice is one decision: a request and the targets that could serve it. Each
// target's overlap and prompt are the request's until the next survey.
type choice struct {
	router  *Router
	req     *Request
	pool    *pool
	targets []*target
	able    []*target // Those, and the ones that narrow left out.

	outlook
	cast
	waited float64 // Seconds that the request has been in the router.
	// longest is of the prefixes that can be used, and lost of those on workers that are out of service.
	longest, lost prefixes
	// promised is the fetch that has been asked for while the request waited, if any.
	promised promise
	// stateless is the most tokens whose blocks a hybrid target holds, whether or not it can resume after them.
	stateless int

	listed, fitting, wanted []*target
	roomy, some             []*target
	matches                 []index.Match
	predicted               []index.Prediction
	hybrids                 []*target
	confirmed, expected     []index.Resume // One of each for each of hybrids.
}

// An overlap counts the blocks of a prompt that a target can reuse.
type overlap struct {
	device, host, disk, predicted int32
	// blocks is how many a hybrid target holds or will hold on its device, with a state or without.
	blocks int32
	// reach is how many its store would have after its fetch, or 0 if it has none.
	reach int32
	// credit is the tokens of prefill that they save, and delay the seconds that the request would wait for the fetch alone.
	credit, delay float64
}

// survey finds a request's candidates and what each holds of its prompt.
func (r *Router) survey(req *Request) (*choice, error) { return r.surveyAfter(req, promise{}) }

// surveyAfter is survey for a request that may have had a fetch asked for.
func (r *Router) surveyAfter(req *Request, promised promise) (*choice, error) {
	c := &r.choice
	c.promised = promised
	p := r.pools[req.Model]
	if p == nil {
		return nil, ErrUnknownModel
	}
	p.refresh()
	c.router, c.req, c.pool, c.targets = r, req, p, p.targets
	switch {
	case req.Pin != "":
		ranks, err := r.pinned(p, req)
		if err != nil {
			return nil, err
		}
		c.targets = ranks
	case req.Only != nil:
		c.targets = c.allowed()
	case len(req.Avoid) > 0 && !slices.ContainsFunc(p.targets, req.trusts):
		c.targets = slices.Concat(p.targets, p.standby)
	}
	if len(c.targets) == 0 {
		return nil, ErrNoWorker
	}
	longest := 0
	for _, prompt := range p.prompts {
		prompt.Prompt = req.promptFor(prompt.space.key, prompt.dialect)
		longest = max(longest, prompt.Tokens)
	}
	// Engines differ on a reply that would not fit: some refuse it and some cut it short. So if none has the room, the engine decides.
	if output := max(req.MaxTokens, 0); output > p.minContext-longest &&
		!c.fit(func(prompt *surveyed, limit int) bool { return output <= limit-prompt.Tokens }) &&
		!c.fit(func(prompt *surveyed, limit int) bool { return !prompt.Counted || prompt.Tokens <= limit }) {
		return nil, ErrTooLong
	}
	for _, t := range c.targets {
		t.overlap = overlap{}
	}
	for _, t := range p.hybrids {
		t.overlap = overlap{}
	}
	if c.hasParts() { // Any of them may make up a pair.
		for _, list := range [...][]*target{p.targets, p.standby} {
			for _, t := range list {
				t.overlap = overlap{}
			}
		}
	}
	c.longest, c.lost, c.stateless, c.waited, c.decoder = prefixes{}, prefixes{}, 0, 0, nil
	for _, prompt := range p.prompts {
		c.match(prompt)
	}
	c.able = c.targets
	if !c.hasParts() {
		c.narrow()
	} else if err := c.castParts(); err != nil {
		return nil, err
	}
	c.assess()
	return c, nil
}

// fit keeps the targets whose context is long enough, and reports whether there are any. If not, it keeps all.
func (c *choice) fit(fits func(prompt *surveyed, limit int) bool) bool {
	c.fitting = c.fitting[:0]
	for _, t := range c.targets {
		if limit := t.worker.config.MaxContext; limit <= 0 || fits(t.prompt, limit) {
			c.fitting = append(c.fitting, t)
		}
	}
	if len(c.fitting) > 0 {
		c.targets = c.fitting
	}
	return len(c.fitting) > 0
}

func (r *Router) pinned(p *pool, req *Request) ([]*target, error) {
	w := r.workers[req.Pin]
	switch {
	case w == nil || !w.serves(req.Model) || req.PinRank != nil && w.rank(*req.PinRank) == nil:
		return nil, ErrUnknownPin
	case req.Only != nil && !slices.Contains(req.Only, w.id):
		return nil, ErrNoWorker
	case !w.standing.Routable && !slices.Contains(p.targets, w.ranks[0]):
		return nil, ErrPinNotRoutable
	case req.PinRank != nil:
		return w.ranks[*req.PinRank:][:1], nil
	}
	return w.ranks, nil
}

// promptFor returns the request's prompt in a space and dialect, with its counts made
// consistent. Without one it returns a prompt of about the right length.
func (req *Request) promptFor(key Space, dialect Dialect) Prompt {
	tokens, media := 0, false
	for _, p := range req.Prompts {
		if p.Space == key && (p.Dialect == dialect || p.Dialect == 0) && key.BlockSize > 0 {
			p.Tokens, p.Exact = max(p.Tokens, 0), min(max(p.Exact, 0), len(p.Hashes))
			return p
		}
		tokens, media = max(tokens, p.Tokens), media || p.Media
	}
	return Prompt{Space: key, Tokens: tokens, Media: media}
}

func (c *choice) match(prompt *surveyed) {
	s, hashes, r := prompt.space, prompt.Hashes, c.router
	prompt.sources = prompt.sources[:0]
	if len(hashes) == 0 {
		return
	}
	dense := len(c.pool.hybrids) == 0
	c.matches = s.index.Match(c.matches[:0], hashes[:prompt.Exact])
	for i := range c.matches {
		m := &c.matches[i]
		// The index also has blocks that are on their way in or out.
		if t := r.target(m.Source); t != nil && t.indexID == m.Worker && t.prompt == prompt {
			t.device, t.host, t.disk = int32(m.Device), int32(m.Host), int32(m.Disk)
			// Most hold only what all share, and the rest of the hybrids are for resume.
			if tokens := prompt.upTo(m.Device + m.Host + m.Disk); tokens > c.longest.next &&
				(dense || !t.worker.retention.hybrid || !t.worker.standing.Routable && !t.worker.standing.Standby) {
				c.notePrefix(t, tokens)
			}
		}
	}
	if len(r.stores) > 0 {
		c.findSources(prompt)
	}
	c.predicted = s.predictions.Match(c.predicted[:0], r.clock(r.now), hashes)
	for i := range c.predicted {
		p := &c.predicted[i]
		if t := r.target(p.Source); t != nil && t.prompt == prompt {
			t.predicted = int32(p.Blocks)
			if tokens := prompt.upTo(p.Blocks); tokens > c.longest.next && t.blind() && !t.worker.retention.hybrid {
				c.notePrefix(t, tokens)
			}
		}
	}
	if !dense {
		c.resume(prompt)
	}
}

// A slot leads from an index entry to its target without a visit to the worker.
type slot struct {
	id    kv.WorkerID // 0 when the slot is free.
	first *target
	ranks []*target
}

// target returns the target that an index entry belongs to, or nil.
func (r *Router) target(source kv.Source) *target {
	if i := uint32(source.Worker); int(i) < len(r.slots) && r.slots[i].id == source.Worker&^bufferBit {
		if source.Rank == 0 {
			return r.slots[i].first
		} else if ranks := r.slots[i].ranks; int(source.Rank) < len(ranks) {
			return ranks[source.Rank]
		}
	}
	return nil
}

// cached returns the tokens of the surveyed prompt that the target is expected
// to find on its device.
func (t *target) cached() int {
	return t.prompt.upTo(int(max(t.device, t.predicted)))
}

// uncached returns the rest of the surveyed prompt's tokens.
func (t *target) uncached() int { return t.prompt.Tokens - t.cached() }
