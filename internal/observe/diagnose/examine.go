package diagnose

import (
	"cmp"
	"maps"
	"slices"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/observe/misses"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/route"
)

const (
	// assumedCacheTokens stands for a rank's cache of unknown size.
	assumedCacheTokens = 1 << 20
	// latelyPolls is how long an incident counts.
	latelyPolls = 30
	// absentPolls is how long a model with no worker is remembered. An agent withdraws its worker while the engine restarts.
	absentPolls = 1800
	// settlePolls is how long a block size that all of a model's workers have changed to is news.
	settlePolls = 120
	// A cache is too small when a larger one would add this much to the recent hit rate.
	worthwhileGain = 0.2
	// The recent hit rate covers at least minRequests. Past recentRequests, older ones fade at each poll.
	minRequests, recentRequests, recentFade = 50, 128, 0.95
)

// A patient is what is remembered of a worker.
type patient struct {
	noPrefixCache                  bool
	noReuse, noCounts, mispredicts symptom
	tokens                         comparison
}

// A ward is what is remembered of a base model.
type ward struct {
	absent   int // Polls in a row that found it with no worker.
	drift    drift
	requests float64 // In the ledger's recent account.
	tooSmall bool

	blockSize       int // The one that every worker last had for long, or 0.
	same, sameSince int // The one that they all have, or 0, and since which poll.
	hashed          prompt.HasherStats
	bytes           symptom
	// differed is set from when a worker's tokens differ until the router has checked its own afresh, which is due when all agree.
	differed, readoptDue bool
	askedUntil           int // The poll until which it counts that engines had to tokenize.
	dropped              uint64
	fullUntil            int // The same for the index being at its cap.
}

// patient and ward return a record, which they add if need be. The caller holds the lock.
func (d *Doctor) patient(id string) *patient { return record(d.workers, id) }
func (d *Doctor) ward(model string) *ward    { return record(d.models, model) }

func record[T any](records map[string]*T, name string) *T {
	if records[name] == nil {
		records[name] = new(T)
	}
	return records[name]
}

// A chart is a worker as one poll finds it.
type chart struct {
	fleet.Status
	worker *fleet.Worker
}

// A census is the fleet as one poll finds it.
type census struct {
	workers, models map[string]bool     // Ready or not.
	ready           map[string][]*chart // By base model.
}

func (d *Doctor) takeCensus() census {
	all := census{map[string]bool{}, map[string]bool{}, map[string][]*chart{}}
	for _, w := range d.fleet.Workers() {
		c := &chart{w.Status(), w}
		all.workers[w.ID] = true
		for _, model := range c.BaseModels() {
			all.models[model] = true
			if c.State == fleet.Ready {
				all.ready[model] = append(all.ready[model], c)
			}
		}
	}
	return all
}

// measureCaches tells the ledger what each model's caches hold. Lower tiers count
// for as much as has been seen in them.
func (d *Doctor) measureCaches(models map[string][]*chart) {
	for model, charts := range models {
		tokens := 0
		for _, c := range charts {
			tokens += max(c.Info.Ranks*cmp.Or(c.Info.CapacityTokens, assumedCacheTokens), c.IndexedBlocks*c.BlockSize)
		}
		d.ledger.SetCapacity(model, tokens)
	}
}

// examine returns the faults that show now.
func (d *Doctor) examine() map[caseKey]Finding {
	all, spaces := d.takeCensus(), d.fleet.Router.Stats().Spaces
	d.measureCaches(all.ready)
	d.ledger.KeepWorkers(func(id string) bool { return all.workers[id] })

	d.mu.Lock()
	defer d.mu.Unlock()
	d.polls++
	maps.DeleteFunc(d.workers, func(id string, _ *patient) bool { return !all.workers[id] })
	maps.DeleteFunc(d.models, func(model string, w *ward) bool {
		w.absent++
		if all.models[model] {
			w.absent = 0
		}
		return w.absent > absentPolls
	})
	faults := map[caseKey]Finding{}
	for model, charts := range all.ready {
		e := exam{Doctor: d, ward: d.ward(model), model: model, charts: charts, faults: faults, found: map[string]bool{}}
		e.run(spaces)
	}
	d.compareTokens(all.ready)
	if s := d.strangers; s.fleet != "" {
		faults[caseKey{kind: OtherFleet}] = otherFleet(s.ours, s.fleet)
	}
	return faults
}

// An exam is one poll's look at one model. Its steps go from causes to their
// effects, and an effect is named only when no cause of it was.
type exam struct {
	*Doctor
	*ward
	model  string
	charts []*chart
	faults map[caseKey]Finding
	found  map[string]bool // By kind.
}

// name records a fault of a worker, or of the whole model if c is nil.
func (e *exam) name(c *chart, f Finding) {
	key := caseKey{kind: f.Kind, model: e.model}
	f.Model = e.model
	if c != nil {
		key.worker, f.Workers = c.worker.ID, []string{c.worker.ID}
	}
	e.faults[key], e.found[f.Kind] = f, true
}

func (e *exam) any(kinds ...string) bool {
	return slices.ContainsFunc(kinds, func(kind string) bool { return e.found[kind] })
}

func (e *exam) run(spaces []route.SpaceStats) {
	orphans := e.checkIndex(spaces)
	e.checkTokens()
	e.checkBlockSizes()
	if e.drift.shows(promptsDrift) {
		e.name(nil, promptsDiffer(e.drift.at, e.drift.share()))
	}
	var mispredicting []*chart
	for _, c := range e.charts {
		p := e.patient(c.worker.ID)
		p.noPrefixCache = c.Info.NoPrefixCache
		reusesNothing, uncounted, wrong := p.noReuse.shows(noReuse), p.noCounts.shows(noCounts), p.mispredicts.shows(mispredicts)
		if p.noPrefixCache || reusesNothing {
			e.name(c, prefixCacheOff(c.Info.Kind, p.noPrefixCache))
			continue
		}
		if uncounted && c.Info.Kind.Traits().CachedCountFlag != "" {
			e.name(c, noCachedCounts(c.Info.Kind))
		}
		if f, faulty := e.checkEvents(c, p, orphans); faulty {
			e.name(c, f)
		} else if wrong {
			mispredicting = append(mispredicting, c)
		}
	}
	e.checkCacheSize()
	if !e.any(CacheTooSmall, TokenizerDiffers, TemplateDiffers) {
		for _, c := range mispredicting {
			e.name(c, mispredicted(c.worker.ID, e.patient(c.worker.ID).mispredicts.share()))
		}
	}
}

// checkEvents returns the first thing that is wrong on the way from an engine's events to the index.
func (e *exam) checkEvents(c *chart, p *patient, orphans bool) (_ Finding, faulty bool) {
	id, kind, feed := c.worker.ID, c.Info.Kind, c.Info.Feed
	unmatched := len(c.MismatchedRanks) > 0 && p.tokens.asked && !e.any(TokenizerDiffers, TemplateDiffers, IndexFull)
	switch {
	case feed.Off:
		return eventsOff(kind), true
	case len(feed.Unreachable) >= c.Info.Ranks:
		return eventsUnreachable(kind, id, feed.Cause), true
	case feed.Undecodable:
		return eventsUndecodable(), true
	case len(feed.Unreachable)+len(c.SilentRanks) > 0:
		return silentRanks(kind, id, slices.Compact(slices.Sorted(slices.Values(slices.Concat(feed.Unreachable, c.SilentRanks))))), true
	case feed.Lost || unmatched && orphans:
		return eventsLost(kind, feed.NoReplay), true
	case unmatched:
		return eventsUnmatched(), true
	}
	return Finding{}, false
}

// checkIndex reports whether the index has blocks whose parents it never heard of.
func (e *exam) checkIndex(spaces []route.SpaceStats) (orphans bool) {
	var dropped uint64
	var blocks, orphaned int
	for _, s := range spaces {
		if s.Space.Model == e.model {
			dropped, blocks, orphaned = dropped+s.Index.Dropped, blocks+s.Index.Blocks, orphaned+s.Index.Orphans
		}
	}
	if dropped > e.dropped && orphaned <= min(blocks/64, 1<<12) { // With more, it may be orphans that were dropped.
		e.fullUntil = e.polls + latelyPolls
	}
	e.dropped = dropped
	if e.polls < e.fullUntil {
		e.name(nil, indexFull(blocks))
	}
	return orphaned > 0 && !e.any(IndexFull)
}

// checkBlockSizes names the workers whose block size is not the stated one, or not the model's.
func (e *exam) checkBlockSizes() {
	counts, commonest := map[int]int{}, 0
	sized := slices.DeleteFunc(slices.Clone(e.charts), func(c *chart) bool {
		return c.Info.BlockSize == 0 || !c.Events && c.Info.Kind.Traits().BlockSizeFlag == "" // It is only Stoker's guess.
	})
	for _, c := range sized {
		if counts[c.BlockSize]++; counts[c.BlockSize] > counts[commonest] {
			commonest = c.BlockSize
		}
	}
	if len(counts) != 1 {
		e.same = 0
	} else if commonest != e.same {
		e.same, e.sameSince = commonest, e.polls
	}
	stated := slices.ContainsFunc(sized, func(c *chart) bool { return c.Info.Feed.StatedBlockSize != 0 })
	if len(counts) == 1 && (e.blockSize == 0 || stated || e.polls-e.sameSince >= settlePolls) {
		e.blockSize = commonest
	}
	usual := commonest
	if counts[e.blockSize] > 0 || len(counts) == 1 {
		usual = e.blockSize
	}
	for _, c := range sized {
		if was := c.Info.Feed.StatedBlockSize; was != 0 {
			e.name(c, blockSizeMisstated(c.worker.ID, was, c.BlockSize))
		} else if c.BlockSize != usual {
			e.name(c, blockSizeChanged(c.Info.Kind, c.worker.ID, usual, c.BlockSize, len(counts) > 1))
		}
	}
}

func (e *exam) checkCacheSize() {
	if e.requests > recentRequests {
		e.requests *= recentFade
		e.ledger.Fade(e.model, recentFade)
	}
	gain := worthwhileGain
	if e.tooSmall {
		gain /= 2
	}
	e.tooSmall = false
	if e.requests < minRequests || e.any(PrefixCacheOff, PromptsDiffer, IndexFull) {
		return
	}
	hitRate, larger := e.ledger.Recent(e.model)
	best := larger[len(larger)-1].HitRate - hitRate
	e.tooSmall = best >= gain
	if e.tooSmall {
		i := slices.IndexFunc(larger, func(l misses.Estimate) bool { return l.HitRate-hitRate >= 0.75*best })
		e.name(nil, cacheTooSmall(e.commonKind(), hitRate, larger[i]))
	}
}

// commonKind returns the kind of all the model's engines, or Generic if they differ.
func (e *exam) commonKind() engine.Kind {
	kind := e.charts[0].Info.Kind
	if slices.ContainsFunc(e.charts, func(c *chart) bool { return c.Info.Kind != kind }) {
		return engine.Generic
	}
	return kind
}
