package route

import (
	"slices"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/route/speed"
	"github.com/stoker-llm/stoker/kv"
)

const (
	// assumedCapacityTokens stands in for a cache of unknown size. It errs high:
	// returning to a worker that has lost the prefix costs no more than going elsewhere.
	assumedCapacityTokens = 1 << 20
	// reportSeconds is how long an engine's report of its load is believed.
	reportSeconds = 10
)

// A target is one rank of a worker: one cache and one batch. A decision reads
// every target, so the fields up to prefillPace.Factor, which rule most of them out, fill the first two cache lines.
// Past 888 bytes, targets would lie 1 KiB apart and compete for the same lines of the processor's cache.
type target struct {
	prompt  *surveyed
	indexID kv.WorkerID  // See bufferBit. It changes with both the worker's feed and the router's lock held.
	speed   *speed.Model // That of its space and role.
	overlap
	share
	context  float64 // Prompt tokens of the requests in flight.
	inFlight int

	prefillPace, decodePace speed.Pace
	prefills

	space    *space
	planned  float64 // Scratch: seconds of prefill that the queue means to send.
	slots    int
	capacity float64 // In tokens.
	held     float64 // Prompt tokens that requests in flight pin, shared ones counted once.

	// What the engine reports beyond this router's requests.
	foreign, foreignWaiting int
	foreignHeld             float64

	changedAt      float64 // When inFlight last changed.
	contextSeconds float64 // The integral of context up to then.
	peakInFlight   int     // Since the engine's last report.
	peakHeld       float64
	engineSlots    float64 // How many requests fit in an engine that is full, or 0.
	tight          bool    // It has the tighter limits of an overload.
	heard          bool    // It has published an event.
	reportTimer    timer

	// watched lists the requests whose blocks events have yet to confirm, oldest first.
	watched []*Reservation
	missRun
	delivery
	census
	turns []*turn // Those of its active conversations, and some that no longer are.

	wanted int // Waiters whose latest plan is this target.
	shared int // Scratch: blocks of the prompt that running requests hold.
	loads  loadSpeeds
	fetch  fetch // Scratch, as is part.
	part
	prefillShare  float64 // The part of its time that it has lately been given to prefill.
	prefillHalves int     // Those of inFlight that another worker decodes.
	worker        *Worker
	source        kv.Source // Names it in the predictions.
}

func newTarget(w *Worker, rank uint32) *target {
	t := &target{worker: w, indexID: w.indexID, source: kv.Source{Worker: w.indexID, Rank: rank}}
	t.reportTimer.fire = func() {
		t.foreign, t.foreignWaiting, t.foreignHeld, t.engineSlots = 0, 0, 0, 0
		t.counts, t.roomy = false, false
	}
	t.prefillTimer.fire = t.prefillDue
	return t
}

// configure takes up the worker's configuration.
func (t *target) configure() {
	config := &t.worker.config
	if learned := &t.worker.space.speeds[config.Pairing.Role]; t.speed != learned {
		// These are all relative to the other workers of a space and role.
		t.speed = learned
		t.worker.prefillTally, t.worker.decodeTally = speed.Tally{}, speed.Tally{}
		t.prefillPace, t.decodePace, t.share, t.prefillShare = speed.NewPace(), speed.NewPace(), share{}, 0
	}
	t.space, t.prompt, t.slots, t.capacity = t.worker.space, t.worker.prompt, max(config.Slots, 0), assumedCapacityTokens
	if config.CapacityTokens > 0 {
		t.capacity = float64(config.CapacityTokens)
	}
	t.boundPredictions()
}

// resetPredictions withdraws the target's predictions, and stops waiting for their events.
func (t *target) resetPredictions() {
	t.dropPredictions()
	t.missRun = missRun{}
	for len(t.watched) > 0 {
		t.watched[len(t.watched)-1].unwatch()
	}
}

func (t *target) boundPredictions() {
	blocks := max(1, max(int(t.capacity), t.worker.config.RecallTokens)/max(t.space.key.BlockSize, 1))
	t.space.predictions.SetCapacity(t.source, blocks)
	if t.worker.retention.hybrid {
		t.space.states.SetCapacity(t.source, blocks)
		t.space.states.SetCapacity(t.throughout(), blocks)
	}
}

// cacheTokens returns how much the target keeps on all its tiers. The size of a lower one is known only by what it holds.
func (t *target) cacheTokens() float64 {
	return max(t.capacity, float64(max(t.space.index.Blocks(t.indexed())*t.space.key.BlockSize, t.worker.config.RecallTokens)))
}

// requests returns how many requests the engine has, from any sender.
func (t *target) requests() int { return t.inFlight + t.foreign }

// full reports whether this router's requests take all of the target's slots.
func (t *target) full() bool { return t.slots > 0 && t.inFlight >= t.slots }

// report takes what the engine has beyond the most that this router had there
// since the last report, because the engine counted at some unknown moment between.
func (t *target) report(load gauge.Load) {
	t.foreign = max(0, load.Running+load.Waiting-t.peakInFlight)
	t.foreignWaiting, t.foreignHeld = min(t.foreign, max(load.Waiting, 0)), 0
	if t.foreign > 0 && load.KVUsage > 0 {
		t.foreignHeld = max(0, min(load.KVUsage, 1)*t.capacity-t.peakHeld)
	}
	t.peakInFlight, t.peakHeld = t.inFlight, t.held
	t.learnEngineSlots(load)
	t.noteReport(load)
	if t.role() != gauge.NoRole {
		t.takeCensus(load)
	}
	r := t.worker.router
	r.timers.set(&t.reportTimer, r.now+reportSeconds)
}

// remove takes an item out of a list, keeping the order.
func remove[T comparable](list []T, item T) []T {
	if i := slices.Index(list, item); i >= 0 {
		return slices.Delete(list, i, i+1)
	}
	return list
}
