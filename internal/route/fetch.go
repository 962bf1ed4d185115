package route

import (
	"slices"

	"github.com/stoker-llm/stoker/index"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/kv"
)

// A worker's store can fetch a prefix from another's, or from its own disk, while the request waits
// for the worker. So each candidate is weighed together with its best source.

const (
	// A decision weighs fetches from maxSources stores to maxFetchers candidates, so that its time does not grow with the fleet.
	maxSources, maxFetchers = 4, 32
	// linkPrice is the least that a fetch must save for each second that it has the link.
	// Slower ones save little even while the request waits, and fill the link for others.
	linkPrice = 0.25
	// movingShare is the most that a fetch may take of the time that it saves, if it is to count in the choice
	// of a worker. A slower one keeps the worker waiting for about as long as computing would have kept it busy.
	movingShare = 0.5
	// pullSeconds is the time that a policy with a rule of its own gives a fetch.
	pullSeconds = 30
)

// A store is what the workers of one machine share: its link and its disk.
type store struct {
	id      string
	workers int
	// Each is when the bytes that have been promised to it will have passed.
	in, out, disk float64
}

// A source is a rank whose store holds the start of the surveyed prompt.
type source struct {
	*target
	host, blocks int32 // How many in its host tier, and how many in all.
}

// A fetch is a candidate's best way to a longer prefix. It is valid while its overlap's reach is not 0.
type fetch struct {
	from        *Worker // The candidate's own, for its disk.
	wait, worth float64 // As in gauge.Prefetch.
	// It has the link from start until end, in seconds from now.
	start, end float64
}

// A promise is a fetch that has been asked for.
type promise struct {
	to          *store
	from        *Worker
	held, reach int32   // The blocks that its target has without it, and with it.
	end, expiry float64 // When it should be over, and when the store gives up on it.
}

// joinStore makes the worker one of those of the store with this id, or of none.
func (w *Worker) joinStore(id string) {
	r := w.router
	if s := w.store; s != nil {
		if s.id == id {
			return
		}
		s.workers--
		if s.workers == 0 {
			delete(r.stores, s.id)
		}
	}
	w.store = r.stores[id]
	if w.store == nil && id != "" {
		w.store = &store{id: id}
		r.stores[id] = w.store
	}
	if w.store != nil {
		w.store.workers++
	}
}

// linkFrom returns the link by which the worker's store fetches from another's. Its Speed is 0 if it cannot.
func (w *Worker) linkFrom(other *Worker) gauge.Link {
	if other.store == w.store || other.report.Namespace != w.report.Namespace {
		return gauge.Link{}
	}
	link, _ := w.report.LinkFrom(other.store.id)
	return link
}

// findSources lists the stores that hold the most of a prompt, and of equal ones those whose links are free first.
// A worker that is no candidate, as one that drains, is still a source.
func (c *choice) findSources(prompt *surveyed) {
	sources := prompt.sources
	if c.router.now < c.router.trust[c.req.Model].distrustUntil {
		return
	}
	place := func(s source) int {
		at := len(sources)
		for ; at > 0; at-- {
			if other := sources[at-1]; other.blocks > s.blocks || other.blocks == s.blocks && other.worker.store.out <= max(s.worker.store.out, c.router.now) {
				break
			}
		}
		return at
	}
	for i := range c.matches {
		m := &c.matches[i]
		s := source{blocks: int32(m.Device + m.Host + m.Disk)} // At most.
		if len(sources) == maxSources {
			if last := &sources[maxSources-1]; last.blocks > s.blocks || last.blocks == s.blocks && last.worker.store.out <= c.router.now {
				continue
			}
		}
		s.target = c.router.target(m.Source)
		if s.target == nil || s.indexID != m.Worker || s.worker.store == nil || !s.worker.report.Serves || place(s) == maxSources {
			continue
		}
		s.host, s.blocks = s.stored(prompt)
		// The ranks and workers of one machine would crowd out the rest.
		if at := place(s); s.blocks > 0 && at < maxSources && !slices.ContainsFunc(sources[:at], func(other source) bool {
			return other.worker.store == s.worker.store && other.worker.report.Namespace == s.worker.report.Namespace
		}) {
			sources = slices.Insert(sources[:min(len(sources), maxSources-1)], at, s)
		}
	}
	prompt.sources = sources
}

// stored returns how many of a prompt's blocks the target's store has in its host tier,
// and how many in all. A match does not tell, where the device has them too.
func (t *target) stored(prompt *surveyed) (host, blocks int32) {
	query := [1]index.Resume{{Source: t.indexed(), Blocks: prompt.Exact}}
	prompt.space.index.Resume(query[:], prompt.Hashes[:prompt.Exact])
	return int32(query[0].Host), int32(query[0].Host + query[0].Disk)
}

// weighFetches lets fetches count in the choice among the candidates. In a large fleet it takes those that
// hold the most of the prompt, and some others that the prompt decides, so that every look finds the same.
func (c *choice) weighFetches() {
	// In a backlog no worker has time to spare, and each conversation that moves only takes room in a second cache.
	if c.pool.waiting > len(c.pool.targets) {
		return
	}
	n, start := len(c.targets), 0
	if hashes := c.holder.prompt.Hashes; n > maxFetchers && len(hashes) > 0 {
		start = int(uint64(hashes[len(hashes)-1]) % uint64(n))
		for _, s := range c.holder.prompt.sources {
			if slices.Contains(c.targets, s.target) {
				c.weighFetch(s.target, movingShare)
			}
		}
	}
	for i := range min(n, maxFetchers) {
		c.weighFetch(c.targets[(start+i)%n], movingShare)
	}
}

// settleFetch is weighFetch for a target that the request goes to anyway.
func (c *choice) settleFetch(t *target) { c.weighFetch(t, 1/linkPrice) }

// weighFetch gives a target that has no fetch yet the one that saves the most time, if any does.
// One from a peer may take at most this share of the prefill that it saves.
func (c *choice) weighFetch(t *target, share float64) {
	w, prompt, now := t.worker, t.prompt, c.router.now
	held := t.ownBlocks()
	if w.store == nil || t.reach > 0 || w.config.Prefetch == nil || c.req.Light ||
		t.disk == 0 && !slices.ContainsFunc(prompt.sources, func(s source) bool { return s.blocks > held }) {
		return
	}
	wait, _ := c.wait(t)
	_, stored := t.stored(prompt)
	best := offer{credit: t.credit}
	for _, s := range prompt.sources {
		link := w.linkFrom(s.worker)
		if s.blocks <= max(held, stored) || link.Speed <= 0 {
			continue
		}
		// A store takes no block without those before it, even if the device has them.
		o := offer{first: stored, reach: s.blocks, perToken: 1 / link.Speed, share: share}
		o.fetch = fetch{from: s.worker, wait: wait, start: max(w.store.in, s.worker.store.out, now) - now + link.Latency}
		if onDisk := s.blocks - max(s.host, stored); onDisk > 0 {
			o.perToken = max(o.perToken, s.diskSeconds()*float64(onDisk)/float64(s.blocks-stored))
		}
		if c.appraise(t, &o); o.saved > best.saved {
			best = o
		}
	}
	if best.reach == 0 && t.disk > 0 {
		o := offer{first: t.device + t.host, reach: held, perToken: t.diskSeconds()}
		o.fetch = fetch{from: w, wait: wait, start: max(w.store.disk-now, 0)}
		if c.appraise(t, &o); o.saved > 0 {
			best = o
		}
	}
	t.credit, t.reach, t.delay, t.fetch = best.credit, best.reach, max(best.end-wait, 0), best.fetch
}

// An offer is a fetch that is being weighed: of the blocks from first up to reach, at perToken seconds.
type offer struct {
	fetch
	first, reach    int32
	perToken, share float64
	credit, saved   float64 // The target's credit with it, and the seconds that the request would gain.
}

// appraise works out when an offer would end, and what it would save.
func (c *choice) appraise(t *target, o *offer) {
	own, with, learned := t.prefix(), t.prefixWith(o.reach), t.speed
	seconds := o.perToken * float64(t.prompt.upTo(int(o.reach))-t.prompt.upTo(int(o.first)))
	if p, now := &c.promised, c.router.now; p.to == t.worker.store && p.end > now {
		o.start = min(o.start, p.end-now-seconds) // Its own bytes do not stand in its way.
	}
	o.credit, o.end = t.savingOf(with), o.start+seconds
	o.worth = learned.Prefill(own[1+fromHost], with[1+fromHost]) * t.prefillPace.Factor
	gain, delay := learned.Prefill(t.credit, o.credit)*t.prefillPace.Factor, max(o.end-o.wait, 0)
	switch least, lead := c.router.policy.pullTokens, with[lowerTiers]-own[lowerTiers]; {
	case o.from == t.worker:
		o.saved = gain - delay
	case least > 0:
		if lead >= least {
			o.saved, o.worth = lead, pullSeconds
		}
	case seconds > o.share*gain:
	case delay == 0 || seconds < gain: // An engine does not wait for blocks that come slower than it computes them.
		o.saved = gain - delay - linkPrice*seconds
	}
}

// ownBlocks returns the blocks of the surveyed prompt that the target has, or will have, with no peer's help.
func (t *target) ownBlocks() int32 { return max(t.device+t.host+t.disk, t.predicted) }

// prefixWith returns a target's prefix once the blocks up to reach have come into its host tier.
// A fetch from a peer comes with one from its own disk.
func (t *target) prefixWith(reach int32) cachedPrefix {
	end := float64(t.prompt.upTo(int(reach)))
	return cachedPrefix{float64(t.cached()), end, end}
}

// prefetch asks the target's store for its fetch, unless that has been done, and books the time that it takes.
func (c *choice) prefetch(t *target) promise {
	w, now, p, f := t.worker, c.router.now, c.promised, &t.fetch
	if t.reach == 0 || p.to == w.store && p.reach >= t.reach && now < p.expiry {
		return p
	}
	end := now + f.end
	if f.from == w {
		w.store.disk = max(w.store.disk, end)
	} else {
		w.store.in, f.from.store.out = max(w.store.in, end), max(f.from.store.out, end)
	}
	if c.req.mirror == nil && t.disk > 0 {
		w.config.Prefetch(gauge.Prefetch{Tip: sequenceOf(t.prompt.Hashes[:t.device+t.host+t.disk]), OnDevice: uint32(t.device), Wait: f.wait, Worth: f.worth})
	}
	if c.req.mirror == nil && f.from != w {
		w.config.Prefetch(gauge.Prefetch{From: f.from.store.id, Tip: sequenceOf(t.prompt.Hashes[:t.reach]), Wait: f.wait, Worth: f.worth})
	}
	held := t.ownBlocks()
	if p.to == w.store {
		held = min(held, p.held)
	}
	return promise{to: w.store, from: f.from, held: held, reach: t.reach, end: end, expiry: now + f.wait + f.worth}
}

func sequenceOf(hashes []kv.LocalHash) kv.SequenceHash {
	sequence := kv.SequenceHash(hashes[0])
	for _, hash := range hashes[1:] {
		sequence = sequence.Next(hash)
	}
	return sequence
}

// beginFetch has the target's store fetch what it should for the request. What
// has already come for it while it waited counts as fetched, and not as held.
func (res *Reservation) beginFetch(c *choice) {
	t := res.target
	p := c.prefetch(t)
	if p.to == nil || p.to != t.worker.store || p.from == t.worker {
		return
	}
	held := max(min(res.prompt.upTo(int(p.held)), res.HeldTokens), res.ConfirmedTokens)
	if fetched := max(res.HeldTokens, res.prompt.upTo(int(t.reach))) - max(held, res.PredictedTokens); fetched > 0 {
		res.HeldTokens, res.FetchedTokens, res.FetchedFrom = held, fetched, p.from.id
		res.expectFetch(c)
	}
}
