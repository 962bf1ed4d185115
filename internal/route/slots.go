package route

import (
	"math"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/route/speed"
)

// Each reply that a target runs lengthens the steps of the others, by its own
// decoding and by the prefill of the request that will replace it. So the time
// between tokens grows in line with the requests in flight, and a limit on
// those holds it to the objective. What is over the limit waits in the router,
// where it can still be passed or refused. Short of overload that only trades late
// tokens for late first tokens, so it is then done only for an objective that is strict.
const (
	// The mean time between tokens is held to normalITLShare of the objective, or to
	// overloadITLShare in overload, so that most replies meet it and not just half.
	normalITLShare, overloadITLShare = 1, 0.7
	// An engine too slow for the objective may take slowSteps times its shortest step.
	slowSteps = 4
	// minNormalSlots is the least limit outside overload.
	minNormalSlots = 16
	// The batch cost is learned from about the last batchCostMemory replies. The model's
	// own figure weighs as much as one reply among batchCostPrior.
	batchCostMemory, batchCostPrior = 64, 16
	// slotGrowth is how fast, for each report, a full engine is tried with more.
	slotGrowth = 1.125
	// A full engine is sent what it will start within soonSeconds.
	soonSeconds = 0.25
)

// batchCost learns the seconds that one more request in flight adds to a step.
type batchCost struct {
	seconds, steps float64 // Sums over replies; a step counts once for each request that shared it.
	meanMaxTokens  float64 // The mean length of reply that requests allow.
	requests       int     // Those in that mean.
}

func (c *batchCost) addMaxTokens(maxTokens int) {
	if maxTokens <= 0 {
		maxTokens = typicalOutput
	}
	c.requests++
	c.meanMaxTokens += (float64(maxTokens) - c.meanMaxTokens) / float64(min(c.requests, meanMemory))
}

// learnBatchCost takes in the pace of a reply that has ended, and is still counted in flight.
func (res *Reservation) learnBatchCost(outcome Outcome) {
	r, t := res.Worker.router, res.target
	steps := float64(outcome.OutputTokens - 1)
	if t.worker.objective().ITL <= 0 || !outcome.Served || res.light || steps < 1 || res.half == DecodeHalf && !res.decodingIsTimed() {
		return
	}
	learned, pace := res.speed, t.prefillPace.Factor
	seconds := r.now - res.decodeFrom
	if !res.decodingIsTimed() {
		seconds = r.now - res.sentAt - (learned.Prefill(res.credit, float64(res.PromptTokens))+learned.Seconds[speed.PerRequest])*pace
	}
	// One stall must not close the fleet.
	step := min(seconds/steps, 4*t.longestStep(normalITLShare))
	c, weight := &res.space.batchCost, min(steps, typicalOutput)
	c.seconds += weight*(step-t.shortestStep())/pace - c.seconds/batchCostMemory
	c.steps += weight*float64(res.Occupancy+t.inFlight)/2 - c.steps/batchCostMemory
}

func (t *target) shortestStep() float64 {
	return t.speed.Seconds[speed.PerStep] * t.decodePace.Factor
}

func (t *target) longestStep(share float64) float64 {
	return share * max(t.worker.objective().ITL.Seconds(), slowSteps*t.shortestStep())
}

// setSlots works out how many requests the target may have at once.
func (t *target) setSlots() {
	s := t.space
	room := math.Inf(1)
	if t.engineSlots > 0 {
		room = t.engineSlots
	}
	c, output := &s.batchCost, s.batchCost.meanMaxTokens
	if s.traffic.finished >= batchCostMemory { // The first to finish are the shortest.
		output = s.traffic.outputTokens
	}
	o := t.worker.objective()
	paced := o.StrictITL || o.StrictTTFT && o.TTFT > 0 || t.tight
	if paced && t.role() != gauge.Prefill && o.ITL > 0 && t.speed.Samples > 0 && output >= 2 {
		prior := batchCostPrior * min(output, typicalOutput)
		modelled := s.traffic.work/output + t.speed.Seconds[speed.PerStepContext]*t.context/float64(max(t.inFlight, 1))
		each := (max(c.seconds, 0) + prior*modelled) / (c.steps + prior) * t.prefillPace.Factor
		share, least := float64(normalITLShare), float64(minNormalSlots)
		if t.tight {
			share, least = overloadITLShare, 2
		}
		room = min(room, max((t.longestStep(share)-t.shortestStep())/(each+1e-9), least))
	}
	t.slots = max(t.worker.config.Slots, 0)
	if room < math.MaxInt32 && (t.slots == 0 || int(room) < t.slots) {
		t.slots = int(room)
	}
}

// learnEngineSlots notes from an engine's report that its batch or its memory is full.
// It may then have what it runs, and as many more as it will start soon.
func (t *target) learnEngineSlots(load gauge.Load) {
	r := t.worker.router
	running, awaiting := float64(load.Running), 0
	if t.role().Decodes() {
		all, inEngine := t.awaiting()
		awaiting, load.Waiting = all, load.Waiting-inEngine
	}
	spare := min(max(running*soonSeconds/t.space.traffic.seconds, 2), running/4+1)
	// Requests that have only just been sent wait for the next step, not for room.
	stuck := load.Waiting > len(t.prefilling) || len(t.prefilling) > 0 && r.now-t.headSince > soonSeconds+2*t.headSeconds()
	switch {
	case load.Running <= 0:
		t.engineSlots = 0
	case load.Waiting > 0 && (stuck && float64(load.Waiting) > spare || t.engineSlots > 0):
		t.engineSlots = running + spare + float64(awaiting)
	case t.tight:
		t.engineSlots *= slotGrowth
	default:
		t.engineSlots = 0
	}
	t.setSlots()
}
