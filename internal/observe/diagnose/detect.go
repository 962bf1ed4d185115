package diagnose

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/observe/misses"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/route"
)

const (
	// assumedCacheTokens stands for a rank's cache of unknown size.
	assumedCacheTokens = 1 << 20
	// latelyPolls is how long an incident counts.
	latelyPolls = 30
	// trafficPolls is how long one request that shows a lasting fault counts.
	trafficPolls = 600
	// absentPolls is how long a model with no worker is remembered. An agent withdraws its worker while the engine restarts.
	absentPolls = 1800
	// settlePolls is how long a block size that all of a model's workers have changed to is news.
	settlePolls = 120
	// A cache is too small when a larger one would add this much to the recent hit rate.
	worthwhileGain = 0.2
	// The recent hit rate covers at least minRequests. Past recentRequests, older ones fade at each poll.
	minRequests, recentRequests, recentFade = 50, 128, 0.95
)

// A workerRecord is what is remembered of a worker.
type workerRecord struct {
	noPrefixCache                  bool
	anyRankUntil                   int // The poll until which it counts that the engine chose a request's rank.
	computesUntil                  int // The poll until which it counts that the worker computed a prompt.
	noReuse, noCounts, mispredicts indicator
	unfetched                      indicator
	slowLink                       bool
	conduct
}

// A modelRecord is what is remembered of a base model.
type modelRecord struct {
	absent   int // Polls in a row that found it with no worker.
	drift    drift
	requests float64 // In the ledger's recent account.
	tooSmall bool
	sharing  sharingRecord

	blockSize       int // The one that every worker last had for long, or 0.
	same, sameSince int // The one that they all have, or 0, and since which poll.
	dialects        map[*prompt.Hasher]*dialectRecord
	dropped         uint64
	fullUntil       int // The poll until which it counts that the index was at its cap.
}

// workerRecord and modelRecord return a record, which they add if need be. The caller holds the lock.
func (d *Doctor) workerRecord(id string) *workerRecord  { return record(d.workers, id) }
func (d *Doctor) modelRecord(model string) *modelRecord { return record(d.models, model) }

func record[T any](records map[string]*T, name string) *T {
	if records[name] == nil {
		records[name] = new(T)
	}
	return records[name]
}

// A workerView is a worker as one poll finds it.
type workerView struct {
	fleet.Status
	worker *fleet.Worker
}

// A fleetView is the fleet as one poll finds it.
type fleetView struct {
	workers, models map[string]bool          // Ready or not.
	ready           map[string][]*workerView // By base model.
	// known has all workers by base model, whatever their state.
	known map[string][]*workerView
}

func (d *Doctor) viewFleet() fleetView {
	all := fleetView{map[string]bool{}, map[string]bool{}, map[string][]*workerView{}, map[string][]*workerView{}}
	for _, w := range d.fleet.Workers() {
		c := &workerView{w.Status(), w}
		all.workers[w.ID] = true
		for _, model := range c.BaseModels() {
			all.models[model], all.known[model] = true, append(all.known[model], c)
			if c.State == health.Ready {
				all.ready[model] = append(all.ready[model], c)
			}
		}
	}
	return all
}

// measureCaches tells the ledger what each model's caches hold. Lower tiers count
// for as much as has been seen in them. A decoder that computes no prompts holds only copies.
func (d *Doctor) measureCaches(models map[string][]*workerView) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for model, ready := range models {
		tokens := 0
		for _, c := range ready {
			if c.Info.Pairing.Role == gauge.Decode && d.polls >= d.workerRecord(c.worker.ID).computesUntil {
				continue
			}
			tokens += max(c.Info.Ranks*cmp.Or(max(c.Info.CapacityTokens, c.Info.RecallTokens), assumedCacheTokens), c.IndexedBlocks*c.BlockSize)
		}
		d.ledger.SetCapacity(model, tokens)
	}
}

// detect returns the faults that show now.
func (d *Doctor) detect() map[faultKey]Finding {
	all, spaces := d.viewFleet(), d.fleet.Router.Stats().Spaces
	overloads := d.fleet.Router.Overloads(time.Now())
	lost := d.lostModels(all)
	d.measureCaches(all.ready)
	d.ledger.KeepWorkers(func(id string) bool { return all.workers[id] })

	d.mu.Lock()
	defer d.mu.Unlock()
	d.polls++
	maps.DeleteFunc(d.workers, func(id string, _ *workerRecord) bool { return !all.workers[id] })
	maps.DeleteFunc(d.models, func(model string, w *modelRecord) bool {
		w.absent++
		if all.models[model] {
			w.absent = 0
		}
		return w.absent > absentPolls
	})
	d.ledger.KeepModels(func(model string) bool { return all.models[model] || d.models[model] != nil })
	faults := map[faultKey]Finding{}
	for model, ready := range all.ready {
		m := modelCheck{Doctor: d, modelRecord: d.modelRecord(model), model: model, faults: faults, found: map[string]bool{}}
		m.run(ready, spaces)
	}
	for _, o := range overloads {
		faults[faultKey{kind: Overloaded, model: o.Model, worker: o.Workers[0]}] = overloaded(o)
	}
	d.nameOutages(faults, all, lost)
	d.nameLacks(faults, all.workers)
	d.namePodProblems(faults)
	d.nameRuleProblems(faults)
	if s := d.fleets; s.other != "" {
		faults[faultKey{kind: OtherFleet}] = otherFleet(s.ours, s.other)
	}
	d.nameRefusals(faults, all)
	return faults
}

// A modelCheck is one poll's look at one model. Its steps go from causes to their
// effects, and an effect is named only when no cause of it was.
type modelCheck struct {
	*Doctor
	*modelRecord
	model  string
	ready  []*workerView // Those whose caches matter.
	faults map[faultKey]Finding
	found  map[string]bool // By kind.
}

// name records a fault of a worker, or of the whole model if c is nil.
func (m *modelCheck) name(c *workerView, f Finding) {
	key := faultKey{kind: f.Kind, model: m.model}
	f.Model = m.model
	if c != nil {
		key.worker, f.Workers = c.worker.ID, []string{c.worker.ID}
	}
	m.faults[key], m.found[f.Kind] = f, true
}

func (m *modelCheck) any(kinds ...string) bool {
	return slices.ContainsFunc(kinds, func(kind string) bool { return m.found[kind] })
}

func (m *modelCheck) run(ready []*workerView, spaces []route.SpaceStats) {
	m.checkPairs(ready)
	for _, c := range ready {
		if len(c.Info.Broken) > 0 {
			m.name(c, pageBroken(c.worker.ID, c.Info.Broken))
		}
		if !c.Info.OnlyDecodes() {
			m.ready = append(m.ready, c)
		}
	}
	if len(m.ready) > 0 {
		m.checkCaches(spaces)
	}
}

func (m *modelCheck) checkCaches(spaces []route.SpaceStats) {
	orphans := m.checkIndex(spaces)
	m.checkTokens()
	m.checkBlockSizes()
	if m.drift.shows(promptsDrift) {
		m.name(nil, promptsDiffer(m.drift.at, m.drift.share()))
	}
	var mispredicting []*workerView
	for _, c := range m.ready {
		p := m.workerRecord(c.worker.ID)
		p.noPrefixCache = c.Info.NoPrefixCache
		if m.polls < p.anyRankUntil && c.Info.ResponsesAnyRank() {
			m.name(c, rankIgnored(c.Info.Version))
		}
		reusesNothing, uncounted, wrong := p.noReuse.shows(noReuse), p.noCounts.shows(noCounts), p.mispredicts.shows(mispredicts)
		if p.noPrefixCache || reusesNothing {
			m.name(c, prefixCacheOff(c.Info.Kind, p.noPrefixCache))
			continue
		}
		if uncounted && c.Info.Kind.Traits().CachedCountFlag != "" {
			m.name(c, noCachedCounts(c.Info.Kind))
		}
		if f, faulty := m.checkEvents(c, orphans); faulty {
			m.name(c, f)
		} else if wrong {
			mispredicting = append(mispredicting, c)
		}
	}
	m.checkSharing()
	m.checkCacheSize()
	if !m.any(CacheTooSmall, TokenizerDiffers, TemplateDiffers, TokensUnconfirmed) {
		for _, c := range mispredicting {
			m.name(c, mispredicted(c.worker.ID, c.Events, m.workerRecord(c.worker.ID).mispredicts.share()))
		}
	}
}

// checkEvents returns the first thing that is wrong on the way from an engine's events to the index.
func (m *modelCheck) checkEvents(c *workerView, orphans bool) (_ Finding, faulty bool) {
	id, kind, feed := c.worker.ID, c.Info.Kind, c.Info.Feed
	unmatched := len(c.MismatchedRanks) > 0 && !m.any(TokenizerDiffers, TemplateDiffers, TokensUnconfirmed, IndexFull)
	switch {
	case feed.Off:
		return eventsOff(kind), true
	case len(feed.Unreachable) >= c.Info.Ranks:
		return eventsUnreachable(kind, id, feed.Cause), true
	case feed.Undecodable:
		return eventsUndecodable(), true
	case len(feed.Unreachable)+len(c.SilentRanks) > 0:
		return silentRanks(kind, id, slices.Compact(slices.Sorted(slices.Values(slices.Concat(feed.Unreachable, c.SilentRanks)))), feed.Elsewhere), true
	case feed.Lost || unmatched && orphans:
		return eventsLost(kind, feed.NoReplay), true
	case unmatched:
		return eventsUnmatched(), true
	}
	return Finding{}, false
}

// checkIndex reports whether the index has blocks whose parents it never heard of.
func (m *modelCheck) checkIndex(spaces []route.SpaceStats) (orphans bool) {
	var dropped uint64
	var blocks, orphaned int
	for _, s := range spaces {
		if s.Space.Model == m.model {
			dropped, blocks, orphaned = dropped+s.Index.Dropped, blocks+s.Index.Blocks, orphaned+s.Index.Orphans
		}
	}
	if dropped > m.dropped && orphaned <= min(blocks/64, 1<<12) { // With more, it may be orphans that were dropped.
		m.fullUntil = m.polls + latelyPolls
	}
	m.dropped = dropped
	if m.polls < m.fullUntil {
		m.name(nil, indexFull(m.commonKind(), blocks, m.ready[0].BlockSize))
	}
	return orphaned > 0 && !m.any(IndexFull)
}

// checkBlockSizes names the workers whose block size is not the stated one, or not the model's.
func (m *modelCheck) checkBlockSizes() {
	counts, commonest := map[int]int{}, 0
	sized := slices.DeleteFunc(slices.Clone(m.ready), func(c *workerView) bool {
		return c.Info.BlockSize == 0 || !c.Events && c.Info.Kind.Traits().BlockSizeFlag == "" // It is only Stoker's guess.
	})
	for _, c := range sized {
		if counts[c.BlockSize]++; counts[c.BlockSize] > counts[commonest] {
			commonest = c.BlockSize
		}
	}
	if len(counts) != 1 {
		m.same = 0
	} else if commonest != m.same {
		m.same, m.sameSince = commonest, m.polls
	}
	stated := slices.ContainsFunc(sized, func(c *workerView) bool { return c.Info.Feed.StatedBlockSize != 0 })
	if len(counts) == 1 && (m.blockSize == 0 || stated || m.polls-m.sameSince >= settlePolls) {
		m.blockSize = commonest
	}
	usual := commonest
	if counts[m.blockSize] > 0 || len(counts) == 1 {
		usual = m.blockSize
	}
	for _, c := range sized {
		if was := c.Info.Feed.StatedBlockSize; was != 0 {
			m.name(c, blockSizeMisstated(c.worker.ID, was, c.BlockSize))
		} else if c.BlockSize != usual {
			m.name(c, blockSizeChanged(c.Info.Kind, c.worker.ID, usual, c.BlockSize, len(counts) > 1))
		}
	}
}

func (m *modelCheck) checkCacheSize() {
	if m.requests > recentRequests {
		m.requests *= recentFade
		m.ledger.Fade(m.model, recentFade)
	}
	gain := worthwhileGain
	if m.tooSmall {
		gain /= 2
	}
	m.tooSmall = false
	if m.requests < minRequests || m.any(PrefixCacheOff, PromptsDiffer, IndexFull) {
		return
	}
	hitRate, larger := m.ledger.Recent(m.model)
	best := larger[len(larger)-1].HitRate - hitRate
	m.tooSmall = best >= gain
	if m.tooSmall {
		i := slices.IndexFunc(larger, func(l misses.Estimate) bool { return l.HitRate-hitRate >= 0.75*best })
		m.name(nil, cacheTooSmall(m.commonKind(), hitRate, larger[i]))
	}
}

// commonKind returns the kind of all the model's engines, or Generic if they differ.
func (m *modelCheck) commonKind() engine.Kind {
	kind := m.ready[0].Info.Kind
	if slices.ContainsFunc(m.ready, func(c *workerView) bool { return c.Info.Kind != kind }) {
		return engine.Generic
	}
	return kind
}
